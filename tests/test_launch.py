"""The interpreter version, and every subset of the launcher's environment variables."""

import itertools
import json
import shutil
import socket
import subprocess
import sys
from unittest.mock import Mock

from common.errors import UserError

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, TINY, assert_same_run, run_tiny

from config.parse import parse_config
from engine import device as device_module
from engine.distributed import init_distributed
from tools.sweep import __main__ as sweep

VARIABLES = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "{}", "LOCAL_RANK": "1"}
SUBSETS = [names for size in range(5) for names in itertools.combinations(VARIABLES, size)]
SRUN_VARIABLES = {"SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture
def set_variables(monkeypatch):
    """A function that sets environment variables, with a reserved port in place of `{}`."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        yield lambda variables: [
            monkeypatch.setenv(k, v.format(port)) for k, v in variables.items()
        ]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return run_tiny(tmp_path_factory.mktemp("reference"), "--max_iters=2")


@pytest.mark.parametrize("names", SUBSETS, ids="+".join)
def test_process_without_rank_trains_on_global_batch(tmp_path, reference_run, set_variables, names):
    set_variables({name: VARIABLES[name] for name in names})
    assert_same_run(run_tiny(tmp_path, "--max_iters=2"), reference_run)


@pytest.mark.parametrize("exported", [{}, VARIABLES])
def test_srun_without_torchrun_trains_in_single_process(
    tmp_path, reference_run, set_variables, capsys, exported
):
    set_variables(SRUN_VARIABLES | exported)
    assert_same_run(run_tiny(tmp_path, "--max_iters=2"), reference_run)
    assert "so this process trains alone" in capsys.readouterr().out


@pytest.mark.parametrize("names", [x for x in SUBSETS if x[:3] != SUBSETS[-1][:3]], ids="+".join)
def test_launch_rejects_rank_with_incomplete_rendezvous(tmp_path, set_variables, names):
    set_variables({"RANK": "1"} | {name: VARIABLES[name] for name in names})
    missing = next(name for name in VARIABLES if name not in names)
    with pytest.raises(UserError, match=f"RANK=1 is set without {missing}"):
        run_tiny(tmp_path)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (VARIABLES | {"RANK": "2"}, "RANK=2 must be less than WORLD_SIZE=2"),
        ({"RANK": "first"}, "RANK=first must be a non-negative integer"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "without MASTER_ADDR, MASTER_PORT"),
    ],
)
def test_launch_error_names_invalid_variable(tmp_path, set_variables, variables, message):
    set_variables(variables)
    with pytest.raises(UserError, match=message):
        run_tiny(tmp_path)


def test_sweep_runs_do_not_inherit_launcher_variables(tmp_path, reference_run, set_variables):
    set_variables(VARIABLES | {"RANK": "1"})
    flags = "--max_iters=2", "--arms=bos_override", "--seeds=1337", f"--out_dir={tmp_path}"
    sweep.main([*TINY, *flags])
    losses = [
        json.loads((directory / "metrics.jsonl").read_text().splitlines()[-1])["val/loss"]
        for directory in (tmp_path / "bos_override-seed1337", reference_run)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(device_module, "has_gpu", lambda: True)
    monkeypatch.setattr(device_module, "check_gpu_architecture", Mock())
    for name, value in {"is_available": True, "device_count": 2, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))


def test_process_group_is_bound_to_chosen_device(two_gpus, set_variables, monkeypatch):
    set_variables(VARIABLES | {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"})
    monkeypatch.setattr(dist, "rendezvous", lambda _: iter([(dist.HashStore(), 0, 1)]))
    monkeypatch.setattr(dist, "init_process_group", init_process_group := Mock())
    with init_distributed(parse_config([]), device_module.choose_device("cuda:1")):
        assert init_process_group.call_args.kwargs["device_id"] == torch.device("cuda", 1)


def test_ranks_without_local_rank_cannot_share_gpu_zero(two_gpus, set_variables):
    set_variables(VARIABLES | {"RANK": "1", "LOCAL_RANK": ""})
    with pytest.raises(UserError, match="without LOCAL_RANK"):
        device_module.choose_device("auto")
    assert device_module.choose_device("cuda:1").index == 1


def test_stdlib_run_from_other_interpreter_names_cause(tmp_path, monkeypatch):
    flags = "--dataset=stdlib", "--max_iters=1"
    with monkeypatch.context() as patch:
        patch.setattr("data.builtin_datasets.STDLIB_PACKAGES", [])
        patch.setattr("platform.python_version", lambda: "3.12.1")
        run_tiny(tmp_path, *flags)
    with pytest.raises(UserError, match=r"changes with the interpreter, which was Python 3\.12\.1"):
        run_tiny(tmp_path, *flags)


def test_setup_rejects_old_python_and_rebuilds_foreign_venv(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "requirements.txt").touch()
    (tmp_path / ".venv").mkdir()
    (stale_file := tmp_path / ".venv/.installed").touch()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 12, 1)")

    def run_setup(python):
        command = ["make", "setup", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    result = run_setup(f"PYTHONPATH={tmp_path} {sys.executable}")
    assert result.returncode and "is Python 3.12, and bos-override needs 3.15" in result.stderr
    assert list((tmp_path / ".venv").iterdir()) == [stale_file]
    (foreign_file := tmp_path / ".venv/foreign").touch()
    assert run_setup(sys.executable).returncode == 0
    assert not foreign_file.exists() and (tmp_path / ".venv/bin/pip").exists()
