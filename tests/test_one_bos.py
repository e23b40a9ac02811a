"""Exports and grafts normalize each input sequence to exactly one leading BOS."""

import pytest
import torch
from helpers import BOS, make_random_model, save_tiny_hf_model
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from analyze.subject import load_subject
from tools.graft import __main__ as graft
from tools.hf.model_directory import export_model

TOKENS = [5, 9, 33, 7, 21, 9]


@pytest.fixture(scope="module", params=["export", "rotary export", "graft", "rotary graft"])
def model_pair(request, tmp_path_factory):
    """One model as loaded by transformers, and as a `Subject`, which does not normalize BOS."""
    directory, is_rotary = tmp_path_factory.mktemp("model"), "rotary" in request.param
    if "export" in request.param:
        arm = "bos_override llama" if is_rotary else "bos_override"
        export_model(make_random_model(arm), directory)
    else:
        source = tmp_path_factory.mktemp("native")
        if is_rotary:
            save_tiny_hf_model("mistral", source, sliding_window=4)
        else:
            export_model(make_random_model("baseline"), source)
        flags = "--rows=2", "--block_size=8", "--conditions=W3"
        graft.main([str(source), f"--out_dir={directory}", *flags])
    hf_model = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    return hf_model.requires_grad_(False), load_subject(str(directory))


def pad_batch(sequences, side, pad_token):
    """Return the padded token ids and their attention mask."""
    tensors = [torch.tensor(sequence) for sequence in sequences]
    masks = [torch.ones_like(tensor) for tensor in tensors]
    return pad_sequence(tensors, True, pad_token, side), pad_sequence(masks, True, 0, side)


@pytest.mark.parametrize("side", ["left", "right"])
def test_leading_bos_count_does_not_change_logits(model_pair, side):
    hf_model, subject = model_pair
    sequences = [TOKENS, [subject.bos, *TOKENS], [subject.bos] * 3 + TOKENS, [subject.bos] * 2]
    input_ids, mask = pad_batch(sequences, side, subject.bos)
    batch_logits = hf_model(input_ids, attention_mask=mask).logits
    one_bos_logits = subject.logits(torch.tensor([sequences[1]]))[0]
    for i, positions in enumerate([range(1, 7), range(7), [0, 0, *range(7)], [0, 0]]):
        expected = one_bos_logits[list(positions)]
        assert_close(batch_logits[i, mask[i].bool()], expected, atol=1e-4, rtol=0)
        assert_close(hf_model(torch.tensor([sequences[i]])).logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_leading_bos_count_does_not_change_generated_tokens(model_pair, num_beams):
    hf_model, subject = model_pair
    input_ids, mask = pad_batch([TOKENS[:2], [subject.bos] * 2 + TOKENS], "left", subject.bos)
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "num_beams": num_beams, "pad_token_id": 1}
    generated = hf_model.generate(input_ids, attention_mask=mask, **options)[:, -5:]
    for tokens, actual in zip([TOKENS[:2], TOKENS], generated, strict=True):
        prompt = torch.tensor([[subject.bos, *tokens]])
        expected = hf_model.generate(prompt, use_cache=False, **options)[0, -5:]
        assert actual.tolist() == expected.tolist()


def test_generate_rejects_static_cache(model_pair):
    hf_model, _ = model_pair
    with pytest.raises(ValueError, match="does not support a static cache"):
        hf_model.generate(torch.tensor([TOKENS]), max_new_tokens=2, cache_implementation="static")


def test_export_without_needs_bos_leaves_input_unchanged(tmp_path):
    model = make_random_model("baseline", slot="kv_bias")
    input_ids = torch.tensor([TOKENS, [BOS, BOS, *TOKENS[2:]]])
    export_model(model, tmp_path, needs_bos=False)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert_close(exported(input_ids).logits, model(input_ids))
