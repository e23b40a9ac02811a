"""Atomic writes and versioned JSON, so that a crash or a full disk cannot corrupt a file."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from common.errors import UserError


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `path` once all of its content is on disk."""
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that `write_atomically` left when its process was killed."""
    for path in directory.glob(".*.[0-9]*.partial"):
        path.unlink()


def to_file_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", text).strip("._")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is corrupt: {error}") from None


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def replace_non_finite(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with None for each NaN and infinity, which JSON cannot represent."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in values.items()
    }


def check_format(version: Any, latest_version: int, path: Path) -> None:
    """Raise unless the format `version` of `path` is between 1 and `latest_version`."""
    if version not in range(1, latest_version + 1):
        is_newer = isinstance(version, int)
        hint = "update bos-override" if is_newer else "bos-override did not write it"
        raise UserError(
            f"{path} has format version {version}, and this code reads up to {latest_version}; "
            f"{hint}"
        )
