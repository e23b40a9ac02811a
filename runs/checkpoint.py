"""The checkpoint file: tensors and plain values only, with a format version and checksums."""

import pickle
import re
import zipfile
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import check_format, write_atomically

import torch
from torch import Tensor

from model import GPTConfig
from runs.run_info import FORMAT_VERSION, RunInfo


class CorruptCheckpointError(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """Weights from any source and, if train.py saved them, the state that resuming needs."""

    model_config: GPTConfig
    model: dict[str, Tensor]
    optimizer: dict[str, Any] = field(default_factory=dict)
    iter: int = 0
    tokens: int = 0
    info: RunInfo | None = None  # the run's config.json when it was saved
    witness: dict[str, Any] = field(default_factory=dict)  # see `compute_reference_output`

    @classmethod
    def from_stored(cls, content: dict[str, Any], path: Path) -> "Checkpoint":
        """Load the `content` of the file `path`, in any format version."""
        check_format(content.pop("format", None), FORMAT_VERSION, path)
        model_config = parse_model_config(content.pop("model_config"))
        return cls(model_config, info=RunInfo.from_stored(content.pop("record"), path), **content)


def get_checkpoint_path(run_directory: Path, step: int) -> Path:
    return run_directory / f"ckpt_{step:06d}.pt"


def list_checkpoints(run_directory: Path) -> dict[int, Path]:
    """Return the run's checkpoint files by step, oldest first."""
    matches = (re.fullmatch(r"ckpt_(\d+)\.pt", x.name) for x in run_directory.glob("ckpt_*.pt"))
    return dict(sorted((int(match[1]), run_directory / match[0]) for match in matches if match))


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    content = vars(checkpoint) | {
        "format": FORMAT_VERSION,
        "model_config": asdict(checkpoint.model_config),
        "record": checkpoint.info and checkpoint.info.to_dict(),
    }
    del content["info"]
    try:
        with write_atomically(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        raise UserError(
            f"could not write {path} ({error.__context__ or error}). Earlier checkpoints are "
            "intact: free some disk space, and run the same command again"
        ) from None


def parse_model_config(stored: dict[str, Any]) -> GPTConfig:
    """Give newer fields their defaults. If a removed one mattered, the reference output differs."""
    return GPTConfig(**{f.name: stored[f.name] for f in fields(GPTConfig) if f.name in stored})


def load_tensors(path: Path, is_zip: bool = True, verify: bool = True) -> dict[str, Any]:
    """Call torch.load without running code. `verify` tests the checksums, which torch ignores."""
    with path.open("rb") as file:  # outside `try`: a file that cannot be opened is not corrupt
        try:
            if is_zip and verify and (member := zipfile.ZipFile(file).testzip()):
                raise ValueError(f"bad checksum in {member}")
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip))
        except pickle.UnpicklingError:
            raise UserError(
                f"{path} holds more than tensors, so loading it could run code; save it again "
                "with tensors and plain values only"
            ) from None
        except (zipfile.BadZipFile, ValueError, RuntimeError, EOFError, TypeError) as error:
            others = [x.name for x in list_checkpoints(path.parent).values() if x != path]
            hint = f"; the directory also has {', '.join(others)}" if others else ""
            raise CorruptCheckpointError(
                f"{path} is corrupt or is not a checkpoint ({error}){hint}"
            ) from None
