import json
import os
import re
import shlex
import shutil

from common.errors import UserError

import pytest
from helpers import TINY, read_metrics, run_tiny

from config.arms import get_arm_name
from config.parse import list_masked_arms, parse_config
from tools.sweep import __main__ as sweep
from tools.sweep import resources
from tools.sweep.jobs import Job


def test_sweep_continues_after_failed_runs_then_raises_and_resumes(tmp_path, capsys):
    args = [*TINY, "--arms=k_bias", "--seeds=1", f"--out_dir={tmp_path}"]
    args += ["--learning_rate=1e-3,1e30", "--kernel=sdpa,flex"]  # flex cannot train on a CPU
    with pytest.raises(UserError, match=r"2 of 4 runs failed.*no backward pass"):
        sweep.main(args)
    assert "1 finished, 1 diverged, 2 failed" in capsys.readouterr().out
    run = tmp_path / "k_bias-learning_rate=1e-3-kernel=sdpa-seed1"
    assert json.loads((run / "config.json").read_text())["config"]["wandb_group"] == tmp_path.name
    with pytest.raises(UserError):
        sweep.main(args)
    assert "2 of 4 runs pending" in capsys.readouterr().out and read_metrics(run, "iter")[-1] == 10


def test_sweep_rejects_finished_run_after_dataset_change(english, tmp_path):
    dataset = shutil.copytree(english, tmp_path / "data")
    args = [*TINY, "--arms=k_bias", "--seeds=1", "--max_iters=1", f"--dataset={dataset}"]
    sweep.main([*args, f"--out_dir={tmp_path}/sweep"])
    manifest = json.loads((dataset / "manifest.json").read_text())
    (dataset / "manifest.json").write_text(json.dumps(manifest | {"train": manifest["val"]}))
    with pytest.raises(UserError, match=r"contains a different run \(dataset was"):
        sweep.main([*args, f"--out_dir={tmp_path}/sweep"])


def test_status_shows_step_loss_and_remaining_time(tmp_path):
    run_tiny(tmp_path, "--max_iters=4")
    metrics_path, loss = tmp_path / "metrics.jsonl", read_metrics(tmp_path, "train/loss")[-1]
    # A step has 576 tokens, so it takes 10 seconds at this throughput.
    text = re.sub(r'"tokens_per_sec": [\d.]+', '"tokens_per_sec": 57.6', metrics_path.read_text())
    metrics_path.write_text(text + '{"iter": 5, "truncated')
    job = Job(parse_config(["bos_override", *TINY, f"--out_dir={tmp_path}"]), [])
    sweep_status, job_status = sweep.format_status([job], [job, job]).splitlines()
    assert job_status.endswith(f"step 4 of 10, loss {loss:.4f}, 01:00 left")
    assert sweep_status == "1 running, 2 waiting, about 04:20 of training left"


def test_sweep_prints_shell_quoted_commands(tmp_path, capsys):
    directory = tmp_path / "it's $(here); ok"
    sweep.main(["toy", "--seeds=1,2", f"--out_dir={directory}", "--print_commands"])
    configs = [parse_config(shlex.split(line)[3:]) for line in capsys.readouterr().out.splitlines()]
    assert [get_arm_name(cfg) for cfg in configs] == 2 * list_masked_arms()
    assert configs[0].out_dir == str(directory / "baseline_doc_mask-seed1")
    assert not directory.exists()


@pytest.mark.parametrize(
    ("visible_devices", "device_list", "expected"),
    [
        (None, "", ["GPU-aaaa", "GPU-cccc"]),
        ("0,1", "", ["0"]),
        ("GPU-b,GPU-c", "", ["GPU-c"]),
        ("MIG-x,MIG-y", "", ["MIG-x", "MIG-y"]),
        (None, "GPU 0: A100 (UUID: GPU-aaaa)\\n  MIG 1g.5gb Device 0: (UUID: MIG-x)\\n", ["MIG-x"]),
    ],
)
def test_sweep_allocates_one_free_visible_gpu_per_run(
    tmp_path, monkeypatch, visible_devices, device_list, expected
):
    gpu_csv = "".join(
        f"{index}, GPU-{4 * letter}, {used_mib}, 580.1, A100\\n"
        for index, letter, used_mib in [(0, "a", 3), (1, "b", 40000), (2, "c", "[N/A]")]
    )
    script = f"#!/bin/sh\nif [ $1 = -L ]; then printf '{device_list}'; else printf '{gpu_csv}'; fi"
    (tmp_path / "nvidia-smi").write_text(script)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    allocations = [{"CUDA_VISIBLE_DEVICES": gpu_id} for gpu_id in expected]
    assert list(resources.allocate_resources("auto", 1, None)) == allocations
    assert list(resources.allocate_resources("auto", 1, None, runs_per_gpu=3)) == 3 * allocations
    with pytest.raises(UserError, match=f"{len(expected)} are free"):
        list(resources.allocate_resources("auto", 4, None))


def test_cpu_allocation_preserves_omp_num_threads(monkeypatch):
    monkeypatch.setattr(resources, "count_usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert list(resources.allocate_resources("cpu", 1, 2)) == [{"OMP_NUM_THREADS": "4"}] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert list(resources.allocate_resources("cpu", 1, None)) == [{}, {}]
