import json
import os
from pathlib import Path
from pydoc_data.topics import topics

# Disable telemetry and uploads in every test.
os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86400:  # httpcore2 overflows above 24 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import pytest
import torch

from data.prepare import __main__ as prepare


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp()))
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))  # commands write there by default
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # for subprocesses
    torch.manual_seed(0)
    yield
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(scope="session")
def texts():
    """About 80 English documents of varied length, from Python's pydoc topics."""
    return [text[:9000] for text in dict.fromkeys(topics.values())]


@pytest.fixture(scope="session")
def english(texts, tmp_path_factory):
    """The directory of a dataset prepared from `texts`."""
    directory = tmp_path_factory.mktemp("english")
    (directory / "all.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    prepare.main([str(directory / "data"), str(directory / "all.jsonl"), "--val_fraction=0.1"])
    return str(directory / "data")
