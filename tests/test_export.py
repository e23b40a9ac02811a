"""Exports, as loaded and run by transformers."""

import errno

from common.errors import UserError
from common.lock import stage_directory

import pytest
import torch
from helpers import ARMS, BOS, make_packed_batch, make_random_model, read_files, run_tiny
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import sample
from analyze.subject import wrap_gpt
from analyze.trace import trace
from data.tokenizer import GPT2, Tokenizer
from runs.model_loading import load_model
from runs.model_source import resolve_model_source
from tools import export
from tools.hf import model_directory

NATIVE_CLASSES = {
    "baseline": "GPT2LMHeadModel",
    "baseline_doc_mask": "GPT2LMHeadModel",
    "baseline llama": "LlamaForCausalLM",
    "baseline_doc_mask llama": "LlamaForCausalLM",
    "qk_norm llama": "Qwen3ForCausalLM",
}
WRAPPED_ARMS = ["bos_override", "kv_bias llama", "as_published"]


def export_and_load(model, directory, trust_remote_code=True):
    model_directory.export_model(model, directory)
    return AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=trust_remote_code)


@pytest.mark.parametrize("arm", ARMS)
def test_export_reproduces_logits(tmp_path, arm):
    model, is_native = make_random_model(arm, bias=False), arm in NATIVE_CLASSES
    exported = export_and_load(model, tmp_path, trust_remote_code=not is_native)
    assert type(exported).__name__ == NATIVE_CLASSES.get(arm, "BosOverrideForCausalLM")
    input_ids = make_packed_batch(30, [0], [0] if is_native else [0, 11])
    expected = model(input_ids)
    assert_close(exported(input_ids).logits, expected, atol=1e-4, rtol=0)
    if not is_native or "llama" not in arm:
        assert_close(load_model(resolve_model_source(str(tmp_path)))(input_ids), expected)


@pytest.mark.parametrize("arm", WRAPPED_ARMS)
@pytest.mark.parametrize("num_beams", [1, 3])
def test_padding_and_kv_cache_preserve_generated_tokens(tmp_path, arm, num_beams):
    exported = export_and_load(make_random_model(arm), tmp_path)
    batch = make_packed_batch(12, [0, 6], [0, 1, 2, 3, 4, 9])
    mask = torch.ones_like(batch)
    mask[1, :4] = 0  # left-padded with BOS, as is usual for GPT-2
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    options |= {"num_beams": num_beams, "pad_token_id": BOS}
    lengths = []
    exported.transformer.ln_f.register_forward_hook(lambda _, __, x: lengths.append(x.size(1)))
    actual = exported.generate(batch, attention_mask=mask, **options)
    assert lengths == [12] + [1] * 7
    for i, start in enumerate([0, 4]):
        sequence, token_mask = batch[i : i + 1, start:], mask[i : i + 1, start:]
        expected = exported.generate(
            sequence, attention_mask=token_mask, use_cache=False, **options
        )
        assert torch.equal(actual[i, start:], expected[0])


@pytest.mark.parametrize("arm", WRAPPED_ARMS)
def test_export_accepts_embeddings_and_returns_hidden_states_and_attentions(tmp_path, arm):
    model, input_ids = make_random_model(arm), make_packed_batch(20, [0, 7], [0])
    exported, blocks = export_and_load(model, tmp_path), trace(wrap_gpt(model), input_ids)
    embeddings = exported.get_input_embeddings()(input_ids)
    output = exported(inputs_embeds=embeddings, output_hidden_states=True, output_attentions=True)
    assert_close(output.logits, model(input_ids))
    assert_close(output.hidden_states, (*(x.resid_in for x in blocks), model.hidden(input_ids)))
    assert_close(output.attentions, tuple(block.pattern for block in blocks))
    perturbed = embeddings + (input_ids != BOS)[..., None] * torch.randn(32)
    assert (exported(inputs_embeds=perturbed).logits - output.logits).abs().max() > 0.1


@pytest.mark.parametrize(("arm", "overlays"), [("bos_override", []), ("qk_norm", ["llama"])])
def test_export_writes_model_and_tokenizer_through_symlink(tmp_path, english, arm, overlays):
    run = run_tiny(tmp_path / "run", *overlays, f"--dataset={english}", "--max_iters=1", arm=arm)
    (tmp_path / "target").mkdir()
    (directory := tmp_path / "run-hf").symlink_to(tmp_path / "target")
    export.main([str(run)])
    with pytest.raises(UserError, match="not empty"):
        export.main([str(run)])
    exported = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    text = "In 2019 they'd   sold 1234567 cafés.\n\n"
    input_ids = torch.tensor([tokenizer.encode(text)])
    with_bos = torch.tensor([[GPT2.bos, *GPT2.encode(text).tolist()]])
    assert torch.equal(input_ids, with_bos[:, 1:])  # the model inserts BOS in its forward pass
    logits = load_model(resolve_model_source(str(run)))(with_bos)[0, -input_ids.size(1) : -1]
    expected_loss = torch.nn.functional.cross_entropy(logits, input_ids[0, 1:])
    assert_close(exported(input_ids, labels=input_ids).loss, expected_loss)
    assert len({path.stat().st_mode for path in directory.iterdir()}) == 1


def test_export_fails_without_tokenizer_files(tmp_path, english, monkeypatch):
    run = run_tiny(tmp_path / "run", f"--dataset={english}", "--max_iters=0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    with pytest.raises(UserError, match=r"vocab\.json"):
        export.main([str(run)])
    assert not read_files(tmp_path / "run-hf")


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space"), Exception("No space left on device (os error 28)")]
)
def test_full_disk_leaves_no_partial_export(tmp_path, monkeypatch, error):
    def raise_error(*_):
        raise error

    run = run_tiny(tmp_path / "run", "--max_iters=0")
    monkeypatch.setattr(model_directory, "save_file", raise_error)
    with pytest.raises(UserError, match="is the disk full"):
        export.main([str(run)])
    assert not read_files(tmp_path / "run-hf")


def test_export_rejects_locked_directory_and_removes_stale_files(tmp_path, monkeypatch):
    monkeypatch.setattr("common.lock.LOCK_TIMEOUT_SECONDS", 0)
    run, directory = run_tiny(tmp_path / "run", "--max_iters=0"), tmp_path / "run-hf"
    with stage_directory(directory), pytest.raises(UserError, match="in use by"):
        export.main([str(run)])
    (directory / ".partial").mkdir()
    (directory / ".partial/model.safetensors").write_text("from a killed export")
    export.main([str(run)])
    assert len(list(directory.rglob("*.safetensors"))) == 1 and not list(directory.glob(".*"))


def test_native_tokenizer_omits_bos_for_model_trained_without_bos_prefix(tmp_path, english):
    run = run_tiny(tmp_path / "run", f"--dataset={english}", "--max_iters=0", arm="baseline")
    export.main([str(run)])
    assert AutoTokenizer.from_pretrained(f"{run}-hf").encode("a") == GPT2.encode("a").tolist()


def test_small_vocabulary_encodes_and_decodes_text(tmp_path, texts, capsys):
    run = run_tiny(tmp_path / "run", "--dataset=stdlib", "--max_iters=0")
    export.main([str(run)])
    tokenizer = AutoTokenizer.from_pretrained(f"{run}-hf", trust_remote_code=True)
    assert tokenizer.encode(texts[0]) == Tokenizer(2048).encode(texts[0]).tolist()
    assert tokenizer.eos_token_id == 2047
    capsys.readouterr()
    sample.main([f"--out_dir={run}", "--start=The café", "--max_new_tokens=3"])
    assert capsys.readouterr().out.startswith("The café")


def test_export_requires_rope_to_exceed_block_size(tmp_path):
    rotary = make_random_model("bos_override llama", block_size=16)
    input_ids = make_packed_batch(32, [0])
    assert_close(export_and_load(rotary, tmp_path / "rotary")(input_ids).logits, rotary(input_ids))
    learned = export_and_load(
        make_random_model("bos_override", block_size=16), tmp_path / "learned"
    )
    assert learned(input_ids[:, 1:17]).logits.size(1) == 16
    with pytest.raises(ValueError, match="exceeds this model's 16 learned positions"):
        learned(input_ids[:, :17])


def test_loss_uses_num_items_in_batch(tmp_path):
    exported = export_and_load(make_random_model("bos_override"), tmp_path)
    batch = make_packed_batch(9, [0], [0])
    losses = [exported(x, labels=x, num_items_in_batch=16).loss for x in batch.split(1)]
    assert_close(sum(losses), exported(batch, labels=batch).loss)
