import ast
import itertools
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from helpers import ROOT, TINY, Fork, read_metrics

from tools import demo, gpu_check
from tools.bench import __main__ as bench


def test_bench_reports_speedup_and_writes_profile(tmp_path, capsys):
    flags = "--n_layer=1 --n_embd=24 --block_size=16 --compile=false --device=cpu --max_iters=4"
    output = [f"--json={tmp_path}/b.json", f"--profile={tmp_path}/trace.json"]
    bench.main(["train", "loader", *flags.split(), *output])
    first, second, _ = json.loads((tmp_path / "b.json").read_text())["results"]
    assert second["ratio"] == pytest.approx(first["tokens_per_sec"] / second["tokens_per_sec"])
    assert "HeadLoss" in (tmp_path / "trace.json").read_text()
    assert "first batch after" in capsys.readouterr().out


def test_modules_do_not_import_higher_layers():
    layers = "common attention model config data engine runs analyze train sample tools".split()
    for index, layer in enumerate(layers):
        for path in [*ROOT.glob(f"{layer}.py"), *ROOT.glob(f"{layer}/**/*.py")]:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    assert node.module.split(".")[0] not in layers[index + 1 :], path
                elif isinstance(node, ast.Import):  # the wheel's build rewrites only `from` lines
                    packages = {alias.name.split(".")[0] for alias in node.names}
                    assert packages.isdisjoint(layers), path


def run_command(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def make_git_repository(directory):
    """Commit a copy of the source to a new repository in `directory`."""
    Fork(directory)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    for args in ("init -q", "add .", "-c user.name=test -c user.email= commit -qm test"):
        run_command("git", *args.split(), cwd=directory)
    return directory


def install_in_venv(directory, requirement):
    """Install `requirement` offline in a new venv, and return the command `python -m` of it."""
    venv.create(directory)
    (site_packages,) = directory.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = directory / "bin/python", "-m"
    offline_flags = "--no-index", "--no-deps", "--no-build-isolation"
    run_command(*python, "pip", "install", *offline_flags, requirement)
    return python


def test_wheel_runs_outside_checkout(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    run_command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"bos_override"}

    python = install_in_venv(tmp_path / "env", wheel)
    torchrun = *python, "torch.distributed.run", "--standalone"
    run_command(*torchrun, "-m", "bos_override.train", "bos_override", *TINY)
    sweep_flags = "--arms=baseline_doc_mask", "--seeds=1337", "--out_dir=out"
    run_command(*python, "bos_override.tools.sweep", *TINY, *sweep_flags)
    run_command(*python, "bos_override.analyze.report", "out")
    run_directory = "out/bos_override-toy-seed1337"
    run_command(*python, "bos_override.tools.export", run_directory, "--out_dir=hf")
    assert "differences from the baseline" in (tmp_path / "out/report/index.html").read_text()
    assert "from .attention import" in (tmp_path / "hf/model.py").read_text()


def test_install_from_git_url_trains(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    repository = make_git_repository(tmp_path / "repository")
    python = install_in_venv(tmp_path / "env", f"git+{repository.as_uri()}")
    shutil.rmtree(repository)
    run_command(*python, "bos_override.train", "bos_override", *TINY, f"--out_dir={tmp_path}/run")
    assert read_metrics(tmp_path / "run", "iter")[-1] == 10


def test_gpu_check_jobs_interleave_with_exclusive_device_access(tmp_path, english):
    flags = "--only=defaults,steps of bos", f"--text={english}/../all.jsonl", "--jobs=2"
    gpu_check.main([*flags, f"--json={tmp_path}/check.json"])
    results = json.loads((tmp_path / "check.json").read_text())["results"]
    intervals = sorted((*span, result["job"]) for result in results for span in result["turns"])
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(intervals))
    assert len(list(itertools.groupby(job for *_, job in intervals))) > 2  # the jobs alternate
    assert "aten::mm" in results[0]["kernel_ms"]
    assert read_metrics(tmp_path / "check/bos_override", "iter")[-1] == 4


def test_demo_prints_logged_losses(tmp_path, capsys):
    demo.main([f"--out_dir={tmp_path}", "--max_iters=3", "--compile=false", "--val_rows=2"])
    arms = "baseline_doc_mask", "bos_override"
    control, override = (read_metrics(tmp_path / f"{arm}-seed1", "val/loss")[-1] for arm in arms)
    assert f"{control:.3f} in the control, and {override:.3f} with" in capsys.readouterr().out
    assert (tmp_path / "demo.png").exists()
