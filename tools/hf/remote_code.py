"""The source files that a model directory includes, which `trust_remote_code=True` loads."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from model import GPT, GPTConfig
from runs.huggingface import EXPORT_MODEL_TYPE
from tools.hf.convert_to_hf import ModelFiles, get_gpt2_dimensions

PROJECT_ROOT = Path(__file__).parents[2]


def copy_remote_code(source_files: list[str], directory: Path) -> None:
    """Copy `source_files` and one_bos.py to `directory`.

    Imports among them become relative, as transformers requires.
    """
    paths = [PROJECT_ROOT / name for name in (*source_files, "tools/hf/one_bos.py")]
    import_pattern = rf"^from (?:[\w.]+\.)?({'|'.join(path.stem for path in paths)}) import"
    for path in paths:
        source = re.sub(import_pattern, r"from .\1 import", path.read_text("utf-8"), flags=re.M)
        (directory / path.name).write_text(source, "utf-8")


def add_wrapper(config: GPTConfig, directory: Path) -> dict[str, Any]:
    """Copy BosOverrideForCausalLM to `directory`, and return the config entries that load it."""
    files = ["attention.py", "model.py", "runs/native_weights.py", "tools/hf/hf_wrapper.py"]
    copy_remote_code(files, directory)
    auto_map = {
        "AutoConfig": "hf_wrapper.BosOverrideConfig",
        "AutoModelForCausalLM": "hf_wrapper.BosOverrideForCausalLM",
    }
    return {"auto_map": auto_map, "gpt": asdict(config)}


def convert_to_wrapper(model: GPT, directory: Path) -> ModelFiles:
    """Return `model` as a BosOverrideForCausalLM, and copy that class's code to `directory`."""
    hf_config = get_gpt2_dimensions(model.config) | {
        "model_type": EXPORT_MODEL_TYPE,
        "architectures": ["BosOverrideForCausalLM"],
        "num_hidden_layers": model.config.n_layer,
        "hidden_size": model.config.n_embd,
    }
    weights = {f"transformer.{name}": tensor for name, tensor in model.state_dict().items()}
    return hf_config | add_wrapper(model.config, directory), weights
