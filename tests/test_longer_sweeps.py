"""A sweep that extends another is the same experiment, only longer."""

import shlex
import shutil
from pathlib import Path

from common.errors import UserError

import pytest
from helpers import TINY, read_metrics, run_tiny

import train
from tools.sweep import __main__ as sweep

ONE_RUN = "--arms=bos_override", "--seeds=1"


@pytest.fixture
def run_sweep(capsys):
    """A function that runs a sweep's commands in this process."""

    def run_commands(*arguments):
        capsys.readouterr()
        sweep.main([*arguments, "--print_commands"])
        for command in capsys.readouterr().out.splitlines():
            train.main(shlex.split(command)[3:])

    Path("small.py").write_text("extends = ['toy', 'fast']\nn_layer = 1\nlog_interval = 1")
    return run_commands


def test_repeated_overlay_keeps_swept_values(run_sweep):
    for name, steps in (("short", 4), ("whole", 8)):
        flags = "--muon_lr=0.005,0.05", f"--max_iters={steps}", f"--out_dir={name}"
        run_sweep("small.py", *ONE_RUN, *flags)
    run_sweep("small.py", "--init_from=short", "--max_iters=8", "--out_dir=longer")
    for name in ("bos_override-muon_lr=0.005-seed1", "bos_override-muon_lr=0.05-seed1"):
        expected = read_metrics(Path("whole", name), "train/loss")[2:]
        assert read_metrics(Path("longer", name), "train/loss") == expected


def test_overlay_that_would_change_experiment_is_rejected(run_sweep):
    run_sweep("small.py", *ONE_RUN, "--muon_lr=0.05", "--max_iters=2", "--out_dir=short")
    with pytest.raises(UserError, match=r"would change muon_lr from 0\.05 to 0\.01"):
        run_sweep("small.py", "--init_from=short", "--max_iters=8")


def test_run_that_began_from_weights_only_extends_before_its_cooldown(tmp_path, run_sweep):
    start = "fast", f"--init_from={run_tiny(tmp_path / 'weights')}", "--branch=false"
    run_tiny(Path("short/run-seed1337"), *start, "--max_iters=6")
    run_sweep("--init_from=short", "--max_iters=10", "--out_dir=longer")
    expected = read_metrics(run_tiny(Path("whole"), *start), "train/loss")[3:]
    assert read_metrics(Path("longer/run-seed1337"), "train/loss") == expected


def test_missing_checkpoint_before_cooldown_is_rejected(run_sweep):
    (run_tiny(Path("it's short/run"), "fast", "--max_iters=6") / "ckpt_000003.pt").unlink()
    with pytest.raises(UserError, match="no checkpoint of step 3") as error:
        run_sweep("--init_from=it's short", "--max_iters=10")
    flag = str(error.value).partition("the cooldown with ")[2]
    assert shlex.split(flag) == ["--init_from=it's short/run/ckpt_000006.pt"]


def test_moved_and_renamed_parent_changes_nothing(run_sweep):
    run_sweep("small.py", *ONE_RUN, "--max_iters=4", "--out_dir=short")
    run_sweep("--init_from=short", "--max_iters=8", "--out_dir=longer")
    run_directory = Path("longer/bos_override-seed1")
    expected = read_metrics(run_directory)
    (run_directory / "ckpt_000008.pt").unlink()
    shutil.move(shutil.move("short", "moved") + "/bos_override-seed1", "moved/renamed")
    run_sweep("--init_from=moved", "--max_iters=8", "--out_dir=longer")
    assert list(Path("longer").iterdir()) == [run_directory]
    assert read_metrics(run_directory) == expected and (run_directory / "ckpt_000008.pt").exists()


def test_huge_job_count_starts_only_pending_runs(capsys):
    sweep.main([*TINY, *ONE_RUN, "--max_iters=1", f"--jobs={10**18}"])
    assert "1 of 1 runs pending, 1 at a time" in capsys.readouterr().out


def test_sweep_under_wandb_agent_is_rejected(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    with pytest.raises(UserError, match=r"wandb agent.*train\.py"):
        sweep.main([*TINY, *ONE_RUN])
    assert not Path("out").exists()
