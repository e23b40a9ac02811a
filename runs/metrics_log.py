"""A run directory's metrics.jsonl, which has a record for each logged step and each evaluation."""

import json
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import write_atomically

METRICS_FILE = "metrics.jsonl"
Record = dict[str, Any]


def find_run_directories(path: Path) -> list[Path]:
    """Return `path` if it is a run directory, and otherwise those in it, as in a sweep's."""
    if (path / METRICS_FILE).exists():
        return [path]
    return [match.parent for match in sorted(path.glob(f"*/{METRICS_FILE}"))]


def read_metrics(run_directory: Path) -> Iterator[Record]:
    """Yield every complete record. A run that is in progress, or was killed, may end mid-line."""
    if not (run_directory / METRICS_FILE).exists():
        return
    with (run_directory / METRICS_FILE).open("rb") as file:
        for line_number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except ValueError:
                if line.endswith(b"\n"):
                    message = f"{file.name}, line {line_number} is corrupt; delete it"
                    raise UserError(message) from None


def get_sort_key(record: Record) -> list[int]:
    """Order records as a run writes them: a step's training record, then its evaluation."""
    return [record["iter"], int("train/loss" not in record)]


def find_best_steps(records: Iterable[Record], steps: Container[int]) -> list[int]:
    """Return which of `steps` has the lowest loss on each validation set, the latest set last."""
    by_validation_set: dict[Any, list[Record]] = defaultdict(list)
    for record in records:
        if record.get("val/loss") is not None and record["iter"] in steps:
            by_validation_set[record["val/rows"], record.get("val/spread")].append(record)
    groups = sorted(by_validation_set.values(), key=lambda group: group[-1]["iter"])
    return [min(group, key=lambda record: record["val/loss"])["iter"] for group in groups]


class MetricsLog:
    """The file is closed after every record, because Colab's Drive uploads only closed files."""

    def __init__(self, run_directory: Path, resumed_step: int | None) -> None:
        """Keep the records up to `resumed_step`; later steps are about to be repeated."""
        self.evaluations: list[Record] = []  # their losses only
        self.path = run_directory / METRICS_FILE
        with write_atomically(self.path) as file:
            if resumed_step is not None:
                records = (x for x in read_metrics(run_directory) if x["iter"] <= resumed_step)
                file.writelines(map(self.encode_and_track, records))

    def write(self, record: Record) -> None:
        with self.path.open("ab") as file:
            file.write(self.encode_and_track(record))

    def encode_and_track(self, record: Record) -> bytes:
        if "val/loss" in record:
            keys = ("iter", "val/loss", "val/rows", "val/spread")
            self.evaluations.append({key: record.get(key) for key in keys})
        return json.dumps(record).encode() + b"\n"

    def sync(self) -> None:
        """Call fsync, so that a power failure cannot leave a checkpoint ahead of the log."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())
