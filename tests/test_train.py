"""The training loop and its run directory, in a single process."""

import errno
import fcntl
import itertools
import json
import math
import os
import re
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

from common.errors import UserError
from common.lock import lock_directory

import pytest
import torch
from helpers import (
    DEVICE,
    TINY,
    assert_same_run,
    list_saved_steps,
    load_last_weights,
    read_files,
    read_metrics,
    run_tiny,
)
from reference import compute_loss_and_gradients

import train
from config.parse import parse_config
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from data.loader import Loader
from engine import kernels, throughput
from engine.device import to_device
from engine.distributed import DistributedContext
from engine.memory import MicroBatch
from engine.optimizer import Optimizer
from engine.signals import SignalHandler
from model import GPT, GPTConfig
from runs import writer
from runs.model_source import resolve_model_source
from runs.resolve_config import resolve_command
from runs.state import TrainState


def build_toy_model(cfg):
    tokenizer = open_corpus("toy").tokenizer
    base = GPTConfig(vocab_size=tokenizer.vocab_size, bos_token=tokenizer.bos)
    return GPT(cfg.to_model_config(base), cfg.seed)


def mock_val_losses(monkeypatch, *losses):
    """Make successive evaluations return `losses`."""
    remaining = iter(losses)
    monkeypatch.setattr(
        train, "evaluate", lambda cfg, *_: {"val/loss": next(remaining), "val/rows": cfg.val_rows}
    )


def assert_close_metrics(actual_run, expected_run):
    expected = [pytest.approx(record, rel=1e-3) for record in read_metrics(expected_run)]
    assert read_metrics(actual_run) == expected


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """The directory of an uninterrupted run of 10 steps, which retains the checkpoint of step 3."""
    return run_tiny(tmp_path_factory.mktemp("reference"), "--keep_iters=3")


@pytest.mark.parametrize("arm", ["baseline", "bos_override", "kv_bias"])
def test_training_loop_matches_reference_implementation(tmp_path, arm):
    cfg, corpus = parse_config([arm, *TINY]), open_corpus("toy")
    model, loader = build_toy_model(cfg).double(), Loader(corpus.train, cfg)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.dim() == 2)} for p in model.parameters()]
    optimizer, losses, grad_norms = torch.optim.AdamW(groups, betas=(0.9, 0.95)), [], []
    for step in range(10):
        _, loss, gradients = compute_loss_and_gradients(model, torch.tensor(loader[step]).long())
        for (name, p), group in zip(model.named_parameters(), optimizer.param_groups, strict=True):
            p.grad, group["lr"] = gradients[name], 3e-3 * min(1, (step + 1) / 3)
        grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7).item())
        optimizer.step()
        losses.append(loss.item())
    val_ids = torch.tensor(load_evaluation_set(corpus, 9, 96).token_ids).long()
    run_tiny(tmp_path, "--grad_clip=0.7", arm=arm)
    assert read_metrics(tmp_path, "train/loss") == pytest.approx(losses, abs=1e-4)
    assert read_metrics(tmp_path, "grad_norm") == pytest.approx(grad_norms, rel=1e-3)
    assert max(grad_norms) > 0.8  # so clipping took effect
    expected = compute_loss_and_gradients(model, val_ids)[1].item()
    assert read_metrics(tmp_path, "val/loss")[-1] == pytest.approx(expected, abs=1e-4)


def test_run_directory_contains_metrics_and_run_info(reference_run, tmp_path):
    records = read_metrics(run_tiny(tmp_path, "--max_iters=7", "--log_interval=3"))
    kinds = [(record["iter"], "val/loss" in record) for record in records]
    assert kinds == [(0, True), (1, False), (3, False), (5, True), (6, False), (7, True)]
    assert all(record["tokens"] == record["iter"] * 6 * 96 for record in records)
    keys = """resid/max_bos resid/max_other resid/norm_bos resid/norm_other resid/kurtosis attn/bos
    attn/sink_rate attn/value_ratio mlp/w_out_norm_max""".split()
    assert {key + suffix for key in keys for suffix in ("", "/L0", "/L1")} < set(records[-1])
    info = json.loads((reference_run / "config.json").read_text())
    assert (info["format"], info["arm"], info["config"]["n_layer"]) == (4, "bos_override", 2)


@pytest.mark.parametrize(
    "flags",
    [
        "--dropout=0.1",
        "--dropout=0.1 --compile=true --n_layer=1",
        "--dtype=bfloat16 --compile=true --n_layer=1",
        "--optimizer=muon --dtype=float16",
    ],
)
def test_resume_is_bit_identical(tmp_path, flags):
    torch.compiler.reset()
    expected_run = run_tiny(tmp_path / "uninterrupted", *flags.split())
    run_tiny(tmp_path / "resumed", *flags.split(), "--max_iters=5")
    torch.manual_seed(99)
    assert_same_run(expected_run, run_tiny(tmp_path / "resumed", *flags.split()))


def test_resume_neither_loses_nor_duplicates_records(reference_run, tmp_path):
    run_tiny(tmp_path)
    (tmp_path / "ckpt_000010.pt").unlink()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iter": 11, "tok')
    assert_same_run(reference_run, run_tiny(tmp_path))
    assert_same_run(reference_run, run_tiny(tmp_path))  # resuming a finished run is a no-op


def test_init_from_resume_restores_saved_config(reference_run, tmp_path):
    with pytest.raises(UserError, match="nothing to resume"):
        run_tiny(tmp_path, "--init_from=resume")
    run_tiny(tmp_path, "--max_iters=5")
    train.main(["--init_from=resume", f"--out_dir={tmp_path}", "--max_iters=10"])
    assert_same_run(reference_run, tmp_path)
    # The checkpoint's n_layer overrides the flag.
    run_tiny(tmp_path, "--init_from=resume", "--n_layer=9", "--max_iters=11")
    assert list_saved_steps(tmp_path)[-1] == 11


def test_branch_continues_from_retained_checkpoint(reference_run, tmp_path):
    files_before = read_files(reference_run)
    init_flag = f"--init_from={reference_run}/ckpt_000003.pt"
    train.main([init_flag, f"--out_dir={tmp_path}/unchanged"])
    assert read_metrics(tmp_path / "unchanged") == read_metrics(reference_run)[4:]
    modified = run_tiny(tmp_path / "modified", init_flag, "--learning_rate=1e-4", "--slot=kv_bias")
    assert read_metrics(modified, "lr")[0] == pytest.approx(1e-4)
    assert read_metrics(modified, "iter")[0] == 4
    weights_only = run_tiny(tmp_path / "weights_only", init_flag, "--branch=false")
    assert read_metrics(weights_only, "iter")[0] == 0
    with pytest.raises(UserError, match="a mechanism that this run lacks"):
        run_tiny(tmp_path / "control", init_flag, arm="baseline_doc_mask")
    assert read_files(reference_run) == files_before


def test_branch_changes_only_explicit_fields(tmp_path):
    parent = run_tiny(tmp_path / "parent", "as_published", "--max_iters=2", arm="baseline_doc_mask")
    flags = "--bos_override=true", "--block_size=32", "--max_iters=3"
    train.main([f"--init_from={parent}", f"--out_dir={tmp_path}/branch", *flags])
    saved = torch.load(tmp_path / "branch/ckpt_000003.pt")
    assert saved["model_config"]["bos_override"] and not saved["model_config"]["reset_positions"]
    assert saved["optimizer"]["adamw:wpe.weight"]["exp_avg"].shape == (32, 32)


@pytest.mark.parametrize(
    "setting", ["n_layer=1", "seed=2", "learning_rate=1", "batch_size=2", "slot=k_bias"]
)
def test_resume_rejects_and_names_changed_field(reference_run, setting):
    files_before = read_files(reference_run)
    with pytest.raises(UserError, match=f"contains a different run .*{setting.split('=')[0]}"):
        run_tiny(reference_run, f"--{setting}")
    assert read_files(reference_run) == files_before


def test_train_rejects_changed_dataset_and_locked_or_foreign_directory(
    reference_run, english, tmp_path
):
    with pytest.raises(UserError, match="dataset was"):
        run_tiny(reference_run, f"--dataset={english}")
    message = f"in use by process {os.getpid()}"
    with lock_directory(reference_run), pytest.raises(UserError, match=message):
        run_tiny(reference_run)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="did not write it"):
        run_tiny(tmp_path)


def test_run_with_deleted_checkpoints_keeps_metrics(reference_run, tmp_path):
    for path in run_tiny(tmp_path).glob("*.pt"):
        path.unlink()
    with pytest.raises(UserError, match="checkpoints are gone"):
        run_tiny(tmp_path)
    assert read_metrics(tmp_path) == read_metrics(reference_run)


def test_eval_only_neither_trains_nor_modifies_run(reference_run, tmp_path, capsys):
    with pytest.raises(UserError, match="nothing to evaluate"):
        run_tiny(tmp_path / "mistyped", "--eval_only")
    assert not (tmp_path / "mistyped").exists()
    run_tiny(tmp_path, "--eval_only", f"--init_from={reference_run}")
    assert read_metrics(tmp_path) == read_metrics(reference_run)[-1:]
    assert list_saved_steps(tmp_path) == []
    files_before = read_files(reference_run)
    with pytest.raises(UserError, match="already at step 10"):
        run_tiny(reference_run, "--max_iters=2")
    capsys.readouterr()
    with lock_directory(reference_run):  # eval_only takes no lock, so the run may be read-only
        train.main(["--eval_only", f"--out_dir={reference_run}"])
    val_loss = read_metrics(reference_run, "val/loss")[-1]
    assert f"step 10 of 10: val loss {val_loss:.4f}" in capsys.readouterr().out
    assert read_files(reference_run) == files_before


def test_micro_batch_size_does_not_affect_metrics(reference_run, tmp_path):
    run_tiny(tmp_path, "--batch_size=1", "--gradient_accumulation_steps=6", "--eval_iters=9")
    assert_close_metrics(tmp_path, reference_run)


@pytest.mark.parametrize("always_save", [True, False])
def test_pruning_keeps_latest_best_and_retained_checkpoints(tmp_path, monkeypatch, always_save):
    mock_val_losses(monkeypatch, 9.0, 8.0, 1.0, *[5.0] * 8)
    flags = "--eval_interval=1", "--keep_iters=4", f"--always_save_checkpoint={always_save}"
    run_tiny(tmp_path, *flags)
    assert list_saved_steps(tmp_path) == ([2, 4, 9, 10] if always_save else [2, 4, 10])
    default_path = resolve_model_source(str(tmp_path)).path
    assert default_path.name == f"ckpt_{10 if always_save else 2:06}.pt"


def test_checkpoint_minutes_triggers_save(tmp_path):
    run_tiny(tmp_path, "--eval_interval=100", "--checkpoint_minutes=1e-9")
    assert list_saved_steps(tmp_path)[-2:] == [9, 10]


@pytest.mark.parametrize("log_interval", [1, 100])
def test_nan_stops_run_and_preserves_checkpoints(tmp_path, monkeypatch, log_interval):
    monkeypatch.setattr(train, "get_lr", lambda _, step: 1e-3 if step < 6 else math.inf)
    flags = f"--log_interval={log_interval}", "--checkpoint_minutes=1e-9"
    with pytest.raises(UserError, match=r"diverged.*last good checkpoint is of step 6"):
        run_tiny(tmp_path, *flags)
    assert all(weight.isfinite().all() for weight in load_last_weights(tmp_path).values())
    assert read_metrics(tmp_path)[-1]["diverged"]


def test_full_disk_preserves_last_checkpoint(reference_run, tmp_path):
    run_tiny(tmp_path, "--max_iters=5")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, original_limits[1]))
    try:
        with pytest.raises(UserError, match=r"could not write .*ckpt_000010"):
            run_tiny(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)
    assert list_saved_steps(tmp_path) == [5] and not list(tmp_path.glob("*.partial"))
    assert_same_run(reference_run, run_tiny(tmp_path))


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: data[:-999], lambda data: data[:90_000] + b"bad" + data[90_003:]],
    ids=["truncated", "overwritten"],
)
def test_resume_reports_corrupt_checkpoint_and_loads_older_one(
    reference_run, tmp_path, capsys, corrupt_bytes
):
    path = run_tiny(tmp_path) / "ckpt_000010.pt"
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    assert_same_run(reference_run, run_tiny(tmp_path))
    assert "ckpt_000010.pt is corrupt" in capsys.readouterr().out
    for path in tmp_path.glob("*.pt"):
        path.write_bytes(corrupt_bytes(path.read_bytes()))
    files_before = read_files(tmp_path)
    with pytest.raises(UserError, match="is corrupt"):
        run_tiny(tmp_path)
    assert read_metrics(tmp_path) == read_metrics(reference_run)
    assert read_files(tmp_path).keys() == files_before.keys()


def test_checkpoint_cannot_execute_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"format": 1, "model": Payload()}, tmp_path / "untrusted.pt")
    with pytest.raises(UserError, match="could run code"):
        run_tiny(tmp_path / "run", f"--init_from={tmp_path}/untrusted.pt")
    assert not (tmp_path / "executed").exists()


def test_oom_error_names_field_to_lower(tmp_path, monkeypatch):
    monkeypatch.setattr(
        kernels, "compute_training_loss", lambda *_: torch.empty(2**60, dtype=torch.uint8)
    )
    with pytest.raises(UserError, match=r"out of memory\. Lower block_size"):
        run_tiny(tmp_path)


@pytest.mark.parametrize(
    ("target", "name", "failing_call"),
    [
        (kernels, "compute_training_loss", 8),
        (torch.Tensor, "backward", 8),
        (train, "compute_loss_sum", 5),
    ],
    ids=["forward", "backward", "evaluation"],
)
def test_oom_retries_with_smaller_micro_batch(
    reference_run, tmp_path, monkeypatch, capsys, target, name, failing_call
):
    original, call_counter = getattr(target, name), itertools.count(1)

    def raise_oom_once(*args):
        result = original(*args)
        if next(call_counter) == failing_call:  # the second micro-batch; the first is accumulated
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return result

    monkeypatch.setattr(target, name, raise_oom_once)
    assert_close_metrics(run_tiny(tmp_path), reference_run)
    assert "out of memory; retrying with a micro-batch size of 1\n" in capsys.readouterr().out


def test_metrics_log_is_closed_during_checkpoint_save(tmp_path, monkeypatch):
    """Colab's Drive uploads only closed files."""
    save_checkpoint, open_paths = writer.save_checkpoint, []

    def record_open_paths_and_save(checkpoint, path):
        open_paths.extend(os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())
        save_checkpoint(checkpoint, path)

    monkeypatch.setattr(writer, "save_checkpoint", record_open_paths_and_save)
    run_tiny(tmp_path, "--max_iters=5")
    assert open_paths and not [path for path in open_paths if "metrics.jsonl" in path]


def test_resume_reports_truncated_metrics_log(tmp_path, capsys):
    log_path = run_tiny(tmp_path, "--max_iters=5") / "metrics.jsonl"
    log_path.write_text("".join(log_path.read_text().splitlines(keepends=True)[:3]))
    run_tiny(tmp_path)
    assert "metrics.jsonl lacks its records from step 2 to 5" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_matches_eager_float32_across_resume(tmp_path, dtype):
    torch.compiler.reset()
    flags = f"--device={DEVICE}", "--n_layer=1", "--max_iters=40"
    expected = read_metrics(run_tiny(tmp_path / "float32", *flags), "train/loss")
    flags += f"--dtype={dtype}", f"--compile={DEVICE == 'cuda' or dtype == 'bfloat16'}"
    run_tiny(tmp_path / dtype, *flags, "--max_iters=20")
    actual = read_metrics(run_tiny(tmp_path / dtype, *flags), "train/loss")
    assert actual == pytest.approx(expected, abs=0.02) and actual[-1] < actual[0] - 0.5


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
def test_train_step_never_synchronizes_with_gpu():
    cfg = parse_config(["bos_override", *TINY, "--n_layer=1", "--compile=true", "--dtype=bfloat16"])
    context = DistributedContext(torch.device("cuda", 0))
    model, loader = build_toy_model(cfg).to(context.device), Loader(open_corpus("toy").train, cfg)
    state = TrainState(model, Optimizer(model, cfg, context))
    train_step = train.make_train_step(cfg, state, MicroBatch(cfg, context), SignalHandler(context))
    first_loss, _ = train_step(to_device(loader[0], context.device))
    torch.cuda.set_sync_debug_mode("error")
    try:
        second_loss, _ = train_step(to_device(loader[0], context.device))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second_loss < first_loss


def test_eval_only_loads_best_checkpoint_without_always_save(tmp_path, monkeypatch, capsys):
    mock_val_losses(monkeypatch, 9.0, 1.0, 5.0, 0.0)
    run_tiny(tmp_path, "--always_save_checkpoint=false")
    run_tiny(tmp_path, "--always_save_checkpoint=false", "--eval_only")
    assert capsys.readouterr().out.splitlines()[-1] == "step 5 of 10: val loss 0.0000"


def test_resume_with_smaller_micro_batch_keeps_validation_set(reference_run, tmp_path):
    run_tiny(tmp_path, "--max_iters=5")
    run_tiny(tmp_path, "--batch_size=1", "--gradient_accumulation_steps=6")
    assert read_metrics(tmp_path, "val/rows") == [9, 9, 9]
    expected = read_metrics(reference_run, "val/loss")
    assert read_metrics(tmp_path, "val/loss") == pytest.approx(expected, abs=1e-4)


def test_pruning_keeps_best_checkpoint_of_each_validation_set(tmp_path, monkeypatch):
    mock_val_losses(monkeypatch, 9.0, 1.0, 5.0, 5.0, 6.0, 3.0, 4.0, 4.0, 4.0)
    run_tiny(tmp_path, "--eval_interval=1", "--max_iters=3")
    run_tiny(tmp_path, "--eval_interval=1", "--max_iters=7", "--eval_iters=1")
    assert read_metrics(tmp_path, "val/rows")[-1] == 3
    assert list_saved_steps(tmp_path) == [1, 4, 6, 7]


@pytest.mark.parametrize("batch_size", [1, 15])
def test_branch_with_different_batch_size_continues_at_parent_data_offset(
    reference_run, tmp_path, monkeypatch, batch_size
):
    batches = []

    def record_batch(batch):
        batches.append(batch)
        return torch.ones(2)  # the loss and the gradient norm

    monkeypatch.setattr(train, "make_train_step", lambda *_: record_batch)
    flags = f"--batch_size={batch_size}", "--gradient_accumulation_steps=1"
    for max_iters in (11, 12):  # the second command resumes the branch
        run_tiny(tmp_path, f"--init_from={reference_run}", *flags, f"--max_iters={max_iters}")
    parent_loader = Loader(open_corpus("toy").train, parse_config(["bos_override", *TINY]))
    expected = [sequence for step in range(10, 15) for sequence in parent_loader[step].tolist()]
    assert torch.cat(batches).tolist() == expected[: 2 * batch_size]


def test_branch_inherits_config_of_standalone_checkpoint_and_resumes_without_it(
    reference_run, tmp_path
):
    checkpoint_path = shutil.copy(reference_run / "ckpt_000003.pt", tmp_path)
    flags = [f"--init_from={checkpoint_path}", f"--out_dir={tmp_path}/branch"]
    train.main([*flags, "--max_iters=5"])
    os.remove(checkpoint_path)
    train.main([*flags, "--max_iters=10"])
    expected = read_metrics(reference_run, "train/loss")[3:]
    assert read_metrics(tmp_path / "branch", "train/loss") == expected


def test_branch_name_contains_its_own_seed(tmp_path):
    parent = run_tiny(tmp_path / "parent", "--seed=7", "--max_iters=1")
    assert resolve_command([f"--init_from={parent}"]).cfg.out_dir == "out/run-seed7"
    assert resolve_command([f"--init_from={parent}", "--seed=8"]).cfg.wandb_run_name == "run-seed8"


def test_throughput_excludes_evaluation_time(tmp_path, monkeypatch):
    """Only optimizer steps and evaluations advance the mock clock."""
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)

    def add_duration(function, seconds):
        def advance_clock_and_call(*args):
            clock.seconds += seconds
            return function(*args)

        return advance_clock_and_call

    monkeypatch.setattr(throughput, "time", clock)
    monkeypatch.setattr(throughput, "get_peak_flops", lambda _: 1e9)
    monkeypatch.setattr(Optimizer, "step", add_duration(Optimizer.step, 2))
    monkeypatch.setattr(train, "evaluate", add_duration(train.evaluate, 100))
    run_tiny(tmp_path, "--log_interval=3", arm="baseline")
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    actual = [(record["tokens_per_sec"], record["mfu"]) for record in records if "mfu" in record]
    # PaLM's formula: 6 per parameter outside wpe, plus 12 * n_layer * n_embd * block_size.
    flops_per_token = 6 * (2 * (12 * 32 * 32 + 2 * 32) + 32 + 65 * 32) + 12 * 2 * 32 * 96
    assert actual == [pytest.approx((6 * 96 / 2, 6 * 96 / 2 * flops_per_token / 1e9))] * 4


def test_run_prints_plan_and_progress(tmp_path, capsys):
    run_tiny(tmp_path)
    output = capsys.readouterr().out
    assert "from step 0 to 10, which is 5.76k tokens" in output
    printed_bytes = 1000 * float(re.findall(r"a checkpoint takes ([\d.]+)kB", output)[-1])
    assert printed_bytes == pytest.approx((tmp_path / "ckpt_000010.pt").stat().st_size, rel=0.1)
    assert re.search(r"step 9 of 10: loss .* epoch 0.00, .* left", output)
    assert f"saved {tmp_path}/ckpt_000005.pt" in output
    assert read_metrics(tmp_path, "epoch")[-1] == pytest.approx(
        5760 / len(open_corpus("toy").train)
    )


@pytest.mark.parametrize("setting", ["n_layer=100000000", "n_embd=1000000", "block_size=10000000"])
def test_memory_check_rejects_and_names_oversized_field(tmp_path, setting):
    with pytest.raises(UserError, match=f"with {setting} this needs over"):
        run_tiny(tmp_path, f"--{setting}")


def test_train_supports_file_system_without_flock(reference_run, tmp_path, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    run_tiny(tmp_path, "--max_iters=5")
    assert_same_run(reference_run, run_tiny(tmp_path))
    with lock_directory(tmp_path), pytest.raises(UserError, match="in use by"):
        run_tiny(tmp_path)
