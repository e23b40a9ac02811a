"""The dataset manifest, which records a job's inputs, options and progress for resuming."""

import re
from pathlib import Path
from typing import Any

from common.errors import UserError

from data.shards import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    Manifest,
    get_manifest_tokenizer,
    read_manifest,
)

SHARD_FILE_PATTERN = re.compile(r"(?P<stem>(?:train|val)_\d{6})\.(?P<type>bin|(idx|hashes)\.npy)")


def create_manifest(preprocessing: dict[str, Any], fingerprints: list[str]) -> Manifest:
    return {
        "format": FORMAT_VERSION,
        "complete": False,
        "recipe": preprocessing,
        "stamps": fingerprints,
        "vocab_size": preprocessing["vocab_size"],
        "next": [0, 0],  # the source index and chunk index to resume from
        "one_copy": False,  # whether the train split is deduplicated
        "characters": {"train": 0, "val": 0, "repeated": 0},  # the last in duplicate train chunks
        "skipped": 0,  # empty documents
        "copies": 0,  # duplicates skipped
        "train": [],
        "val": [],
    }


def open_manifest(
    directory: Path, preprocessing: dict[str, Any], fingerprints: list[str]
) -> Manifest:
    """Return the manifest in `directory` if it belongs to the same job, or else a new one."""
    saved = read_manifest(directory)
    if saved is None and any(directory.glob("*.bin")):
        raise UserError(f"{directory} already contains shards; choose another name")
    if saved is None or not saved["train"]:
        return create_manifest(preprocessing, fingerprints)
    vocab_size = get_manifest_tokenizer(saved).vocab_size
    saved_options = saved.get("recipe", {"sources": None}) | {"vocab_size": vocab_size}
    changed = [name for name, value in saved_options.items() if value != preprocessing.get(name)]
    unchanged = [
        old == new for old, new in zip(saved.get("stamps", []), fingerprints, strict=False)
    ]
    if changed or (saved["complete"] and not all(unchanged)):
        difference = ", ".join(changed) or "file contents"
        raise UserError(
            f"{directory} contains a dataset prepared with different {difference}; choose another "
            "name, or delete that directory"
        )
    if not saved["complete"] and "characters" not in saved:
        print("an earlier release began this dataset with another split; restarting from scratch")
        return create_manifest(preprocessing, fingerprints)
    if all(unchanged[: saved["next"][0] + 1]):
        return saved | {"stamps": fingerprints}
    print("input that was already read has changed; restarting from scratch")
    return create_manifest(preprocessing, fingerprints)


def sum_shard_field(manifest: Manifest, split: str, field: str = "tokens") -> int:
    return sum(entry[field] for entry in manifest[split])


def is_output_file(name: str) -> bool:
    return name == MANIFEST_FILE or bool(SHARD_FILE_PATTERN.fullmatch(name))


def remove_stale_files(directory: Path, manifest: Manifest) -> None:
    """Delete shards that `manifest` does not list, and the hash files once it is complete."""
    listed_stems = {Path(entry["file"]).stem for entry in manifest["train"] + manifest["val"]}
    for path in directory.iterdir():
        if match := SHARD_FILE_PATTERN.fullmatch(path.name):
            is_unused_hashes = manifest["complete"] and match["type"] == "hashes.npy"
            if match["stem"] not in listed_stems or is_unused_hashes:
                path.unlink()
