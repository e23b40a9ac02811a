"""Runs the Colab notebook's cells at toy size, before and after a simulated disconnect."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import Mock

from helpers import ROOT, TINY, read_metrics
from IPython.core.interactiveshell import InteractiveShell
from test_tools import make_git_repository

from config.parse import parse_config


def test_notebook_trains_resumes_and_reports(tmp_path, english, monkeypatch, capfd):
    source, runs = make_git_repository(tmp_path / "source"), tmp_path / "My Drive"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "google.colab", Mock())
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    for option, value in {"DRY_RUN": "1", "NO_INDEX": "1", "NO_BUILD_ISOLATION": "0"}.items():
        monkeypatch.setenv(f"PIP_{option}", value)  # pip only checks the installed versions
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    cells = json.loads((ROOT / "docs/colab.ipynb").read_text())["cells"]
    settings, *commands = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")

    shell = InteractiveShell()
    shell.run_cell(settings).raise_error()
    cfg = parse_config(["bos_override", *shell.user_ns["SETTINGS"].split()[:2]])
    max_tokens = int(shell.user_ns["DATA"].partition("--max_tokens=")[2].split()[0])
    assert 0.9 * max_tokens < cfg.max_iters * cfg.tokens_per_step <= max_tokens

    results = []
    for steps in (2, 4):  # the second iteration simulates a new VM, with only the files on Drive
        shell.user_ns |= {
            "SOURCE": source,
            "CODE": tmp_path / f"machine{steps}",
            "RUNS": runs,
            "DATA": f"text {Path(english).parent}/all.jsonl",
            "SETTINGS": f"llama {' '.join(TINY)} --dataset=text --max_iters={steps} --seeds=1",
        }
        for cell in commands[: None if steps == 4 else -2]:
            results.append(shell.run_cell(cell))
            results[-1].raise_error()
            assert shell.user_ns["_exit_code"] == 0, capfd.readouterr()
    assert "from step 2 to 4" in (runs / "bos_override-seed1.log").read_text()
    assert read_metrics(runs / "baseline_doc_mask-seed1", "iter")[-1] == 4
    assert "differences from the baseline" in results[-2].result.data
