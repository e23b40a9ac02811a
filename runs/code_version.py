"""Which code trained a run, and whether the current model.py still computes the same function."""

import functools
import hashlib
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common.files import write_atomically

import numpy as np
import torch
from torch import Tensor

from engine.consistency_checks import make_fixed_input, set_exact_eval_mode
from model import GPT

ROOT = Path(__file__).parents[1]
MODEL_FILES = ("model.py", "attention.py")
TRAINER_FILES = ("train.py", "config/schema.py", "engine/*.py", "runs/*.py", "data/*.py")
# Read on import, because the files may be edited while a run is in progress.
SOURCES = {
    str(path.relative_to(ROOT)): path.read_bytes()
    for pattern in MODEL_FILES + TRAINER_FILES
    for path in sorted(ROOT.glob(pattern))
}
TOLERANCE = 3e-5  # relative; float32 rounding differs by about a tenth of this between devices


def hash_sources(names: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(SOURCES[name] for name in names)).hexdigest()[:12]


MODEL_SOURCE_PATH = f"code/{hash_sources(MODEL_FILES)}"  # within a run directory


def get_code_version(from_step: int) -> dict[str, Any]:
    """Return an entry of config.json's `code`."""
    return {
        "from_step": from_step,
        "digest": hash_sources(SOURCES),
        "model_source": MODEL_SOURCE_PATH,
        "commit": get_git_commit(),
        "versions": {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        },
    }


@functools.cache
def get_git_commit() -> str | None:
    """Return this checkout's commit, with -dirty if it was edited, or None outside git."""
    if not (ROOT / ".git").exists():
        return None
    command = "git describe --always --dirty --abbrev=40 --exclude='*'"
    result = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return result.stdout.strip()


def describe_code_version(version: dict[str, Any]) -> str:
    short_commit = re.sub(r"(?<=^\w{7})\w+", "", version["commit"] or "unknown")
    digest = f" ({version['digest']})" if version["digest"] else ""
    return f"commit {short_commit}{digest}, torch {(version['versions'] or {}).get('torch')}"


def save_model_source(run_directory: Path) -> None:
    (run_directory / MODEL_SOURCE_PATH).mkdir(parents=True, exist_ok=True)
    for name in MODEL_FILES:
        with write_atomically(run_directory / MODEL_SOURCE_PATH / name) as file:
            file.write(SOURCES[name])


def compute_reference_output(model: GPT) -> dict[str, Any]:
    """Return a checkpoint's `witness`, with which later code checks that it computes the same."""
    return {"model_source": MODEL_SOURCE_PATH, "output": compute_fixed_output(model)}


def matches_reference_output(model: GPT, reference: dict[str, Any]) -> bool:
    if not reference or reference["model_source"] == MODEL_SOURCE_PATH:
        return True
    actual, expected = compute_fixed_output(model), reference["output"]
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= TOLERANCE * expected.norm())


def compute_fixed_output(model: GPT) -> Tensor:
    """Return the final hidden states at a few positions of a fixed sequence."""
    T = model.config.block_size
    with set_exact_eval_mode(model):
        hidden = model.hidden(make_fixed_input(model, T))[0]
    return hidden[[0, T // 4, *range(T - 1, 0, -max(1, T // 8))]].cpu()
