"""analyze.evaluate's scores of a run's checkpoints, stored in its directory for the report."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from common.files import check_format, read_json, replace_non_finite, write_json

from runs.migrations import upgrade_scores
from runs.run_info import RunInfo, read_run_info

SCORES_FILE, FORMAT_VERSION = "stress.json", 2


@dataclass(frozen=True)
class Score:
    """One checkpoint on one evaluation set. Scores are compared only if their `text` is equal."""

    kind: Literal["stress", "benchmark"]
    text: str  # describes the sequences or the task, and ends with a digest of their content
    values: dict[str, float]
    by_position: dict[str, list[float]] = field(default_factory=dict)  # the loss, by condition
    tokens: int = 0  # the number that the checkpoint was trained on
    weights: str | None = None  # the digest of its weights


def read_scores(run_directory: Path, info: RunInfo) -> list[Score]:
    """Return the scores of the run `info`, in the order in which they were first saved."""
    if not (path := run_directory / SCORES_FILE).exists():
        return []
    stored = upgrade_scores(read_json(path), info.id, info.config)
    check_format(stored["format"], FORMAT_VERSION, path)
    if stored["run"] != info.id:  # they belong to an earlier run in this directory
        return []
    return [Score(**score) for score in stored["scores"]]


def save_scores(run_directory: Path, new_scores: list[Score]) -> None:
    """Add `new_scores`, keeping earlier values of other conditions on the same weights and text."""
    info = read_run_info(run_directory)
    assert info
    entries = {(x.tokens, x.text): asdict(x) for x in read_scores(run_directory, info)}
    for score in new_scores:
        entry = asdict(score) | {"values": replace_non_finite(score.values)}
        old = entries.get((score.tokens, score.text))
        if old and old["weights"] == score.weights:
            entry |= {key: old[key] | entry[key] for key in ("values", "by_position")}
        entries[score.tokens, score.text] = entry
    content = {"format": FORMAT_VERSION, "run": info.id, "scores": list(entries.values())}
    write_json(run_directory / SCORES_FILE, content)
