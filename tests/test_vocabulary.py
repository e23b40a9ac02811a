"""Weights and shards from elsewhere are given their own tokens, or are rejected."""

import json

from common.errors import UserError

import numpy as np
import pytest
import torch
from helpers import run_tiny, save_tiny_hf_model
from prepare_helpers import load_reference_tokenizer, run_prepare, to_jsonl, write_files
from transformers import GPT2Config, GPT2LMHeadModel

from analyze.subject import load_subject
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from runs.nanogpt import convert_nanogpt_checkpoint


def save_gpt2(directory, **overrides):
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, **overrides)).eval()
    model.save_pretrained(directory)
    load_reference_tokenizer().save_pretrained(directory)
    return model


def edit_json(path, edit):
    edit(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


def swap_two_ids(content):
    vocab = content["model"]["vocab"]
    vocab["Ġcat"], vocab["Ġdog"] = vocab["Ġdog"], vocab["Ġcat"]


@pytest.mark.parametrize(
    ("file_name", "edit", "message"),
    [
        ("tokenizer.json", swap_two_ids, "its id for 'Ġdog' is 3797, and not 3290"),
        ("config.json", lambda x: x.update(bos_token_id=50257), "bos_token_id is 50257"),
        ("tokenizer_config.json", lambda x: x.update(bos_token="<s>"), "bos_token is <s>"),
    ],
)
def test_gpt2_with_other_tokenizer_is_rejected(tmp_path, english, file_name, edit, message):
    save_gpt2(tmp_path / "hf", vocab_size=50258)
    assert load_subject(f"{tmp_path}/hf").bos == 50256  # an added padding token is harmless
    edit_json(tmp_path / "hf" / file_name, edit)
    with pytest.raises(UserError, match=message):
        load_subject(f"{tmp_path}/hf")
    with pytest.raises(UserError, match=message):
        run_tiny(tmp_path / "run", f"--init_from={tmp_path}/hf", f"--dataset={english}")


def test_nanogpt_checkpoint_with_larger_vocabulary_is_rejected():
    with pytest.raises(UserError, match="vocab_size=65536"):
        convert_nanogpt_checkpoint({"model_args": {"vocab_size": 65536}})


def test_gpt2_loads_from_sharded_bin_files(tmp_path):
    model = save_gpt2(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    weight_map = {name: f"{i % 2}.bin" for i, name in enumerate(model.state_dict())}
    for shard in ("0.bin", "1.bin"):
        weights = {k: v for k, v in model.state_dict().items() if weight_map[k] == shard}
        torch.save(weights, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    input_ids = torch.tensor([[50256, 5, 6]])
    actual = load_subject(str(tmp_path)).logits(input_ids)
    torch.testing.assert_close(actual, model(input_ids).logits)


@pytest.mark.parametrize("has_header", [True, False])
def test_shards_of_smaller_tokenizer_are_rejected(tmp_path, has_header):
    tokens = np.random.RandomState(0).randint(2, 1024, 5000).astype("<u2")
    tokens[::100] = 1
    header = np.array([20240520, 1, 5000] + [0] * 253, "<i4").tobytes() if has_header else b""
    write_files(tmp_path, dict.fromkeys(["train.bin", "val.bin"], header + tokens.tobytes()))
    with pytest.raises(UserError, match="ids up to 1023, and no 50256"):
        open_corpus(str(tmp_path))


def test_sequences_cut_inside_character_gain_no_replacement_character(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x5200)))
    write_files(tmp_path, {"train.txt": "text", "val.jsonl": to_jsonl([text])})
    run_prepare(tmp_path / "data", tmp_path / "train.txt", f"--val={tmp_path}/val.jsonl")
    evaluation_set = load_evaluation_set(open_corpus(f"{tmp_path}/data"), 20, 20)
    assert "\ufffd" in evaluation_set.tokenizer.decode(evaluation_set.token_ids.ravel().tolist())
    subject = load_subject(save_tiny_hf_model("llama", tmp_path / "llama"))
    sequences = subject.encode_sequences(evaluation_set)
    assert len(sequences) == 20
    for sequence in sequences:  # whose tokens are bytes, so that 18 are six whole characters
        assert subject.decode(sequence[0, 1:19].tolist()) in text
