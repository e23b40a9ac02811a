"""Expand the command line's files, directories and globs into the files of each split."""

import glob
from collections.abc import Iterable
from pathlib import Path

from common.errors import UserError
from common.files import read_json

from data.prepare.input_file import FILE_FORMATS, InputFile
from data.prepare.readers import ReadOptions, should_read_file
from data.prepare.split_detection import SplitDetector


def find_files(patterns: Iterable[str], options: ReadOptions) -> list[Path]:
    """Return the files that match `patterns`, without duplicates, in a deterministic order."""
    files = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if path.is_file():
            files.append(path)
            continue
        matches = [path] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        candidates = dict.fromkeys(file for match in matches for file in list_files(Path(match)))
        selected = [
            file for file in candidates if should_read_file(InputFile(file, str(file)), options)
        ]
        if not selected:
            raise UserError(
                f"no .{', .'.join(FILE_FORMATS)} file at '{pattern}'; for files with another "
                "suffix, pass --format"
            )
        files += selected
    return list(dict.fromkeys(file.parent.resolve() / file.name for file in files))


def list_files(path: Path) -> list[Path]:
    """List the files at or under `path` recursively, skipping hidden entries."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    if saved_files := list_saved_dataset_files(path):
        return saved_files
    children = (child for child in sorted(path.iterdir()) if not child.name.startswith("."))
    return [file for child in children for file in list_files(child)]


def list_saved_dataset_files(directory: Path) -> list[Path]:
    """List the data files of a `save_to_disk` directory, without any cache files from `map`."""
    if not all((directory / name).is_file() for name in ("state.json", "dataset_info.json")):
        return []
    entries = read_json(directory / "state.json").get("_data_files", [])
    return [directory / entry["filename"] for entry in entries]


def list_saved_split_files(directory: Path, split: str) -> list[Path]:
    """List the data files of `split`, or none if `save_to_disk` did not write `directory`."""
    if not (directory / "dataset_dict.json").is_file():
        return list_saved_dataset_files(directory)
    splits = read_json(directory / "dataset_dict.json")["splits"]
    if split not in splits:
        raise UserError(f"{directory} has no split '{split}'; --hf_split must be one of {splits}")
    return list_saved_dataset_files(directory / split)


def partition_by_split(paths: list[Path], detect_val: bool) -> tuple[list[Path], list[Path]]:
    """Return the validation paths and the training paths, according to the split names in `paths`.

    Test files are skipped, and so are validation files unless `detect_val` is true.
    """
    detector = SplitDetector()
    for path in paths:
        detector.register_path(str(path))
    val_paths, train_paths = [], []
    for path in paths:
        split = detector.get_split(str(path))
        if split == "train":
            train_paths.append(path)
        elif split == "val" and detect_val:
            print(f"validating on {path}")
            val_paths.append(path)
        else:
            print(f"not training on {path}: it is in a {split} split (--all_files includes it)")
    return val_paths, train_paths
