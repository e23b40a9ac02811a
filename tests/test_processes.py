"""Tests with real processes: ranks, nodes and signals. All traffic is on the loopback interface."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    COMMANDS,
    DEVICE,
    ROOT,
    TINY,
    TORCHRUN,
    assert_same_run,
    count_records,
    list_saved_steps,
    read_metrics,
    run_process,
    run_tiny,
    start_process,
    wait_until,
)

import sample
from runs.model_loading import load_model
from runs.model_source import resolve_model_source
from tools.bench.inputs import write_token_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds workers through /proc")


def make_train_args(directory, *flags):
    return "train.py", "bos_override", *TINY, f"--out_dir={directory}", *flags


def find_free_port():
    with socket.socket() as s:
        s.bind(("127.0.0.1", 0))
        return s.getsockname()[1]


def make_torchrun(rank_count, *options):
    rendezvous = "--master_addr=127.0.0.1", f"--master_port={find_free_port()}"
    return *TORCHRUN, f"--nproc_per_node={rank_count}", *rendezvous, *options


def list_worker_pids(process):
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for path in children for pid in path.read_text().split()]


def restore_sigint():
    """A background job ignores SIGINT, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def assert_close_runs(actual, expected):
    records = [pytest.approx(record, rel=2e-3, abs=1e-6) for record in read_metrics(expected)]
    assert read_metrics(actual) == records


def test_world_size_does_not_affect_metrics_across_resume(tmp_path):
    """Nine validation sequences in micro-batches of three do not divide between two ranks."""
    args, log = make_train_args(tmp_path / "distributed"), tmp_path / "log"
    run_process(*make_torchrun(2), *args, "--max_iters=5", log=log)
    run_process(*make_torchrun(3), *args, log=log)
    assert_close_runs(tmp_path / "distributed", run_tiny(tmp_path / "single"))


def test_two_nodes_resume_and_match_single_process(tmp_path):
    torchrun, log = make_torchrun(1, "--nnodes=2"), tmp_path / "log"
    second_args = make_train_args(tmp_path / "no shared disk")
    run_tiny(tmp_path / "nodes", "--max_iters=5")
    with start_process(*torchrun, "--node_rank=1", *second_args, log=log) as second_node:
        run_process(*torchrun, "--node_rank=0", *make_train_args(tmp_path / "nodes"), log=log)
        assert second_node.wait(60) == 0
    assert_close_runs(tmp_path / "nodes", run_tiny(tmp_path / "single"))
    assert not (tmp_path / "no shared disk").exists()


RANK_1_OOM_SCRIPT = """import itertools, os, sys, torch, train
backward, calls = torch.Tensor.backward, itertools.count()
def backward_with_oom(*args):
    backward(*args)
    if os.environ["RANK"] == "1" and next(calls) == 3:
        raise torch.OutOfMemoryError
torch.Tensor.backward = backward_with_oom
train.main(sys.argv[1:])"""


def test_all_ranks_retry_after_oom_on_one_rank(tmp_path):
    command = (
        sys.executable,
        "-c",
        RANK_1_OOM_SCRIPT,
        *make_train_args(tmp_path / "distributed")[1:],
    )
    run_process(*make_torchrun(2, "--no-python"), *command, log=tmp_path / "log")
    assert "retrying with a micro-batch size of 1" in (tmp_path / "log").read_text()
    assert_close_runs(tmp_path / "distributed", run_tiny(tmp_path / "single"))


def test_run_of_killed_sweep_saves_and_next_sweep_resumes_it(tmp_path):
    flags = "--arms=k_bias", "--seeds=1", "--eval_interval=100000", f"--out_dir={tmp_path}"
    command, run = (sys.executable, "-m", "tools.sweep", *TINY, *flags), tmp_path / "k_bias-seed1"
    with start_process(*command, "--max_iters=100000", log=tmp_path / "log") as sweep:
        wait_until(lambda: count_records(run) > 5)
        sweep.kill()
        wait_until(lambda: list_saved_steps(run), 30)
        run_process(*command, f"--max_iters={list_saved_steps(run)[0] + 2}", log=tmp_path / "log")
    assert "1 finished, 0 diverged, 0 failed" in (tmp_path / "log").read_text()


PEAK_MEMORY_SCRIPT = """import resource, sys, train
train.main(sys.argv[1:])
print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"""


def test_resume_does_not_raise_peak_memory_of_other_ranks(tmp_path):
    def measure_second_node(steps):
        torchrun, log = make_torchrun(1, "--nnodes=2", "--no-python"), tmp_path / f"{steps}.log"
        _, *args = make_train_args(tmp_path / "run", "--n_embd=768", "--block_size=8")
        command = sys.executable, "-c", PEAK_MEMORY_SCRIPT, *args, f"--max_iters={steps}"
        with start_process(*torchrun, "--node_rank=1", *command, log=log) as second_node:
            run_process(*torchrun, "--node_rank=0", *command, log=tmp_path / "log")
            assert second_node.wait(60) == 0
        return int(log.read_text().split("peak ")[1].split()[0])

    start_bytes, resume_bytes = measure_second_node(1), measure_second_node(2)
    assert resume_bytes < start_bytes + (tmp_path / "run/ckpt_000002.pt").stat().st_size / 2


@pytest.mark.parametrize("command", COMMANDS)
def test_sigint_during_imports_exits_silently(tmp_path, command):
    for module in ("numpy", "torch"):  # every command imports at least one of them
        (tmp_path / f"{module}.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    result = subprocess.run(
        [sys.executable, "-m", command, "--help"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        preexec_fn=restore_sigint,
    )
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")


def test_max_restarts_recovers_from_killed_worker(tmp_path):
    expected, actual, log = tmp_path / "uninterrupted", tmp_path / "killed", tmp_path / "log"
    flags = "--max_iters=150", "--dropout=0.1"
    run_process(*make_torchrun(2), *make_train_args(expected, *flags), log=log)
    torchrun = make_torchrun(2, "--max-restarts=1")
    with start_process(*torchrun, *make_train_args(actual, *flags), log=log) as process:
        wait_until(lambda: count_records(actual) > 20)
        os.kill(list_worker_pids(process)[1], signal.SIGKILL)
        assert process.wait(120) == 0, log.read_text()
    assert log.read_text().count("from step") == 3
    assert_same_run(actual, expected)


@pytest.mark.parametrize(
    ("target", "signal_name"),
    [("torchrun", "SIGTERM"), ("worker", "SIGTERM"), ("python", "SIGINT"), ("torchrun", "SIGKILL")],
)
def test_signal_saves_checkpoint_and_exits(tmp_path, target, signal_name):
    directory, log = tmp_path / "run", tmp_path / "log"
    args = make_train_args(directory, "--max_iters=100000", "--eval_interval=100000")
    launcher = (sys.executable,) if target == "python" else make_torchrun(2)
    with start_process(*launcher, *args, log=log, preexec_fn=restore_sigint) as process:
        wait_until(lambda: count_records(directory) > 5)
        pid = list_worker_pids(process)[1] if target == "worker" else process.pid
        os.kill(pid, signal.Signals[signal_name])
        process.wait(30)
        wait_until(lambda: list_saved_steps(directory), 30)
    assert list_saved_steps(directory) == read_metrics(directory, "iter")[-1:]
    assert f"stopped at step {list_saved_steps(directory)[0]}" in log.read_text()


def test_signal_saves_checkpoint_when_stdout_pipe_is_closed(tmp_path):
    args = make_train_args(tmp_path, "--max_iters=100000", "--eval_interval=100000")
    with subprocess.Popen([sys.executable, *args], cwd=ROOT, stdout=subprocess.PIPE) as process:
        wait_until(lambda: count_records(tmp_path) > 5)
        process.stdout.close()
        process.terminate()
    assert list_saved_steps(tmp_path) == read_metrics(tmp_path, "iter")[-1:]


def test_killed_rank_fails_run_promptly(tmp_path):
    args = make_train_args(tmp_path, "--max_iters=100000")
    with start_process(*make_torchrun(2), *args, log=tmp_path / "log") as process:
        wait_until(lambda: count_records(tmp_path) > 5)
        os.kill(list_worker_pids(process)[1], signal.SIGKILL)
        assert process.wait(30) != 0


def test_run_resumes_exactly_after_sigkill_at_random_times(tmp_path):
    """Set KILLS=50 for a longer test."""
    kill_count, rng = int(os.environ.get("KILLS", 5)), random.Random(0)
    expected, actual, log = tmp_path / "uninterrupted", tmp_path / "killed", tmp_path / "log"
    flags = f"--max_iters={60 * kill_count}", "--dropout=0.1", "--checkpoint_minutes=0.0002"
    run_process(sys.executable, *make_train_args(expected, *flags), log=log)
    for i in range(kill_count):
        with start_process(sys.executable, *make_train_args(actual, *flags), log=log) as process:
            if rng.random() < 0.2:  # during startup
                time.sleep(rng.uniform(1, 3))
            else:
                wait_until(lambda i=i: count_records(actual) > 30 * i)
                time.sleep(rng.uniform(0, 0.05))
            assert process.poll() is None, log.read_text()
    run_process(sys.executable, *make_train_args(actual, *flags), log=log)
    assert_same_run(actual, expected)
    assert len(list(actual.iterdir())) <= 7  # three checkpoints, and no temporary files


@pytest.mark.gpu
@pytest.mark.parametrize("overlays", [[], ["config/llama.py", "config/fast.py"]])
def test_default_command_trains_resumes_and_samples(tmp_path, overlays):
    """Runs at full size under NCCL on a GPU, and scaled down on a CPU."""
    flags = [f"--dataset={write_token_files(tmp_path / 'data')}", f"--out_dir={tmp_path / 'run'}"]
    flags += ["--lr_decay_iters=100", "--warmup_iters=2", "--eval_iters=1", "--wandb_log=false"]
    if DEVICE == "cpu":
        flags += "--n_layer=1 --n_embd=48 --block_size=16 --batch_size=1 --compile=false".split()
    command = *make_torchrun(1), "train.py", "config/bos_override.py", *overlays, *flags
    for steps in (2, 4):
        run_process(*command, f"--max_iters={steps}", log=tmp_path / "log")
    before, _, after = read_metrics(tmp_path / "run", "val/loss")
    assert after < before
    assert_greedy_decoding_matches_forward(tmp_path / "run")


@torch.no_grad()
def assert_greedy_decoding_matches_forward(run_directory):
    """Compare cached decoding with uncached forward passes of a second copy of the model."""
    source = resolve_model_source(str(run_directory))
    model, reference = load_model(source).to(DEVICE), load_model(source).to(DEVICE)
    input_ids = torch.randint(50256, (8, 6), device=DEVICE)
    input_ids[:, 0] = 50256
    head = Mock(wraps=sample.prepare_for_sampling(model, 50257, len(input_ids)))
    for tokens in sample.generate(model, head, input_ids, 5, temperature=0, top_k=0):
        expected = reference(input_ids)[:, -1, :50257]
        chosen_logits = expected.gather(1, tokens[:, None])[:, 0]
        assert (expected.amax(-1) - chosen_logits).max() < 1e-3  # a tie may go either way
        # After four steps the argmax may not depend on the context, so compare all logits too.
        torch.testing.assert_close(head(*head.call_args.args), expected, rtol=0, atol=1e-3)
        input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
    assert input_ids.size(1) == 6 + 5
