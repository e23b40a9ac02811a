"""A run directory's config.json: the run's settings, its origin, and the code that trained it."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from common.files import check_format, read_json, write_json

from config.schema import Config
from runs.migrations import upgrade_run_info

FORMAT_VERSION = 4  # of a run directory and its checkpoints
RUN_INFO_FILE = "config.json"


@dataclass(frozen=True)
class Origin:
    """The weights that a run started from."""

    weights: str | None  # their digest; None if the run's release stored none
    step: int  # the number of steps that `run` had trained them for
    run: "RunInfo | None"  # the parent run, if there is one


@dataclass(frozen=True)
class RunInfo:
    """The content of config.json, which docs/formats.md describes."""

    arm: str
    config: Config
    dataset_fingerprint: str
    id: str = ""
    origin: Origin | None = None  # None if it was trained from scratch
    row_offset: int = 0  # sequences that a branch's parent read, beyond step * global_batch_size
    parameters: int | None = None
    flops_per_token: int | None = None
    milestones: list[int] = field(default_factory=list)  # steps whose checkpoints are retained
    checkpointed: bool = False  # whether it has ever saved a checkpoint
    commit: str | None = None  # with `versions`, of the code that began the run
    versions: dict[str, str] = field(default_factory=dict)
    code: list[dict[str, Any]] = field(default_factory=list)  # each version that has trained it
    predates: list[str] = field(default_factory=list)  # config fields that its release lacked

    @classmethod
    def from_stored(cls, stored: dict[str, Any], path: Path) -> "RunInfo":
        """Load the content of the file `path`, in any format version."""
        version = stored.get("format")
        check_format(version, FORMAT_VERSION, path)
        stored = upgrade_run_info(stored)
        values: dict[str, Any] = {f.name: stored[f.name] for f in fields(cls) if f.name in stored}
        values["config"] = Config.from_stored(stored["config"])
        if origin := stored.get("origin"):
            parent = origin["run"] and cls.from_stored(origin["run"] | {"format": version}, path)
            values["origin"] = Origin(origin["weights"], origin["step"], parent)
        return cls(**values)

    def get_resume_critical_fields(self) -> dict[str, Any]:
        """Return the values that must match for a run to resume, besides its origin."""
        return self.config.get_resume_critical_fields() | {"dataset": self.dataset_fingerprint}

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION} | asdict(self)

    def write(self, run_directory: Path) -> None:
        write_json(run_directory / RUN_INFO_FILE, self.to_dict())


def read_run_info(run_directory: Path) -> RunInfo | None:
    path = run_directory / RUN_INFO_FILE
    return RunInfo.from_stored(read_json(path), path) if path.is_file() else None
