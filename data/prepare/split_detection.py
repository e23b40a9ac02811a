"""Infer from a file's path whether it is metadata, or which dataset split it belongs to."""

import re
from collections import defaultdict
from pathlib import PurePath

METADATA_FILE_PATTERN = re.compile(
    r"(readme|licen[cs]e|copying)(\.\w+)?"
    r"|(.*[-_.])?(meta|metadata|infos?|manifest|stats|config|dataset_dict)\.json"
    r"|state\.json|cache-[0-9a-f]{16}.*\.arrow",  # found in a `save_to_disk` directory
    re.IGNORECASE,
)
SPLIT_NAME_PATTERN = re.compile(
    r"(?<![a-z])(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev)"
    r"|(?P<test>test|testing|eval))(?![a-z])(?=(?P<suffix>[^./\d]*))"
)
GroupKey = tuple[str, str]  # the path before a split name, and the words after it


def is_metadata_file(path: str) -> bool:
    return bool(METADATA_FILE_PATTERN.fullmatch(PurePath(path).name))


class SplitDetector:
    """Groups of paths that differ in a split name, such as wiki.train.raw and wiki.test.raw.

    A split name in one path alone is not evidence: test_cricket.txt can be an ordinary article.
    """

    def __init__(self) -> None:
        self.splits_by_group: defaultdict[GroupKey, set[str]] = defaultdict(set)

    def register_path(self, path: str) -> bool:
        """Record `path`, and return whether one of its groups now has train and held-out splits."""
        for group, split in find_split_names(path):
            self.splits_by_group[group].add(split)
        return any(self.has_train_and_holdout(group) for group, _ in find_split_names(path))

    def has_train_and_holdout(self, group: GroupKey) -> bool:
        return self.splits_by_group[group] > {"train"}

    def get_split(self, path: str) -> str:
        """Return "train", "val" or "test" for `path`, given the paths registered so far."""
        names = find_split_names(path)
        splits = [split for group, split in names if self.has_train_and_holdout(group)]
        return next((split for split in splits if split != "train"), "train")


def find_split_names(path: str) -> list[tuple[GroupKey, str]]:
    """Return (group key, split) for each split name in `path`."""
    path = path.lower()
    return [
        ((path[: match.start()], match["suffix"].strip("-_ ")), split)
        for match in SPLIT_NAME_PATTERN.finditer(path)
        for split in ("train", "val", "test")
        if match[split]
    ]
