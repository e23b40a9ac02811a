"""Tests of the Llama architecture, in addition to those parametrized over every arm."""

import json
import re

from common.errors import UserError

import pytest
import reference
import torch
from helpers import (
    BOS,
    assert_same_run,
    load_last_weights,
    make_packed_batch,
    make_random_model,
    run_tiny,
)
from torch.testing import assert_close

import sample
from analyze import evaluate, figures
from config.parse import parse_config
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from model import GPTConfig
from runs.model_loading import build_empty_model, load_model
from runs.model_source import resolve_model_source
from runs.resolve_config import resolve_command


@pytest.mark.parametrize(
    ("field", "value"), [("rope", True), ("rms_norm", True), ("swiglu", True), ("tied_head", False)]
)
def test_single_llama_feature_matches_reference_and_changes_logits(field, value):
    model = make_random_model("bos_override", **{field: value}).double()
    batch = make_packed_batch(30, [0, 11])
    assert_close(model(batch[:, :-1]), reference.compute_loss_and_gradients(model, batch)[0])

    # The control has the same weights, zero-padded, so only the feature can change its logits.
    control, weights = make_random_model("bos_override").double(), model.state_dict()
    for name, tensor in control.state_dict().items():
        tensor.zero_()
        if name in weights:
            tensor[tuple(map(slice, weights[name].shape))] = weights[name]
    assert not torch.allclose(model(batch), control(batch), atol=1e-3)


def test_swiglu_and_gelu_mlps_have_equal_parameter_counts():
    mlps = [build_empty_model(GPTConfig(swiglu=swiglu)).h[0].mlp for swiglu in (False, True)]
    assert {sum(p.numel() for p in mlp.parameters()) for mlp in mlps} == {8 * 768 * 768}


@pytest.mark.parametrize(("tied_head", "expected_lrs"), [(False, [0.05, 0.001]), (True, [0.001])])
def test_embedding_and_head_use_configured_learning_rates(tmp_path, tied_head, expected_lrs):
    flags = ["llama", f"--tied_head={tied_head}", "--embedding_lr=0.05", "--head_lr=0.001"]
    flags += ["--decay_lr=false", "--weight_decay=0"]
    before, after = (
        load_last_weights(run_tiny(tmp_path / str(n), *flags, f"--max_iters={n}")) for n in (0, 1)
    )
    names = [name for name in ("wte.weight", "lm_head.weight") if name in after]
    max_updates = [(after[name] - before[name]).abs().max().item() for name in names]
    # The magnitude of Adam's first update equals the learning rate.
    assert max_updates == pytest.approx(expected_lrs, rel=0.01)


def test_llama_run_supports_resume_sampling_and_figures(tmp_path, capsys):
    flags = "llama", "fast", "--lr_decay_iters=10", "--sandwich_norm"
    run_tiny(tmp_path / "resumed", *flags, "--max_iters=5")
    run = run_tiny(tmp_path / "uninterrupted", *flags)
    assert_same_run(run, run_tiny(tmp_path / "resumed", *flags))

    model, input_ids = load_model(resolve_model_source(str(run))), torch.tensor([[BOS, 5]])
    for _ in range(6):
        input_ids = torch.cat([input_ids, model(input_ids)[:, -1:].argmax(-1)], dim=1)
    capsys.readouterr()
    sample.main([f"--out_dir={run}", "--start=5", "--temperature=0", "--max_new_tokens=6"])
    sampled_tokens = capsys.readouterr().out.replace("<BOS>", str(BOS)).split()
    assert sampled_tokens == list(map(str, input_ids[0, 1:].tolist()))

    figures.main([str(run), f"--out_dir={tmp_path}/figures", "--figures=1,4,7,9,10,11"])
    assert "Skipped" not in (tmp_path / "figures/index.html").read_text()


def test_init_from_rejects_different_architecture(tmp_path):
    source = run_tiny(tmp_path / "gpt2", "--max_iters=1")
    with pytest.raises(UserError, match="have rope=False"):
        run_tiny(tmp_path / "from_gpt2", "llama", f"--init_from={source}")
    source = run_tiny(tmp_path / "llama", "llama", "--max_iters=1")
    with pytest.raises(UserError, match="have swiglu=True"):
        run_tiny(tmp_path / "from_llama", "llama", f"--init_from={source}", "--swiglu=false")


def test_branch_unfreezes_tied_embedding(tmp_path):
    source = run_tiny(tmp_path, "--embedding_lr=0", "--max_iters=1")
    cfg = resolve_command([f"--init_from={source}", "--embedding_lr=1e-4"]).cfg
    assert cfg.get_effective_values()["embedding_lr"] == 1e-4


def test_pilot_config_matches_token_budget():
    cfg = parse_config(["bos_override", "llama", "fast", "pilot"])
    assert 1.5e9 < cfg.max_iters * cfg.global_batch_size * cfg.block_size < 1.7e9
    assert cfg.lr_decay_iters == cfg.max_iters and cfg.global_batch_size % 8 == 0


def test_commands_require_rope_to_exceed_training_length(tmp_path, capsys):
    rotary, learned = (run_tiny(tmp_path / x, x, "--block_size=16") for x in ("llama", "toy"))
    model, csv_path = load_model(resolve_model_source(str(rotary))), tmp_path / "table.csv"
    evaluate_flags = "--block_size=48", "--rows=3", "--conditions=window"
    evaluate.main([str(rotary), *evaluate_flags, f"--picture={tmp_path}/loss", f"--csv={csv_path}"])
    batch = torch.tensor(load_evaluation_set(open_corpus("toy"), 3, 48).token_ids).long()
    expected_loss = reference.compute_loss_and_gradients(model, batch)[1].item()
    actual_loss = float(re.search(r"val/loss,(.*)", csv_path.read_text())[1])
    assert actual_loss == pytest.approx(expected_loss, abs=1e-5)

    input_ids = batch[:1, :20]
    prompt = " ".join(map(str, input_ids[0, 1:].tolist()))
    sample_flags = "--block_size=48", f"--start={prompt}", "--temperature=0", "--max_new_tokens=1"
    capsys.readouterr()
    sample.main([f"--out_dir={rotary}", *sample_flags])
    assert capsys.readouterr().out.split()[-1] == str(model(input_ids)[0, -1].argmax().item())

    directory = tmp_path / "figures"
    figures.main([str(rotary), f"--prompt={prompt}", "--figures=2", f"--out_dir={directory}"])
    expected_loss = reference.compute_loss_and_gradients(model, input_ids)[1].item()
    summary = json.loads((directory / "summary.json").read_text())
    assert summary["prompt_loss"] == pytest.approx(expected_loss, abs=1e-5)
    assert (directory / "02_norm.png").exists()

    with pytest.raises(UserError, match=r"at most 16, where .*learned positions"):
        evaluate.main([str(learned), *evaluate_flags])
    with pytest.raises(UserError, match=r"at most 16, where .*learned positions"):
        sample.main([f"--out_dir={learned}", *sample_flags])
