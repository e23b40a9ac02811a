"""Plan a sweep's jobs, and track the command, progress and outcome of each."""

import itertools
import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from common.cli import validate_fields
from common.errors import UserError
from common.files import read_json, write_json

from config.arms import get_arm_name
from config.parse import (
    WANDB_VARIABLES,
    Settings,
    list_masked_arms,
    parse_config,
    read_config_files,
)
from config.schema import ALL_FIELDS, EVAL_FIELDS, Config
from runs.identity import has_origin
from runs.metrics_log import METRICS_FILE, Record, find_run_directories
from runs.resolve_config import resolve_command
from runs.run_info import RUN_INFO_FILE, read_run_info
from tools import MODULE_PREFIX

TAIL_BYTES = 2**17  # enough of the end of metrics.jsonl to contain the last training record


@dataclass(frozen=True, eq=False)
class Job:
    cfg: Config
    args: list[str]  # for train.py

    @property
    def run_directory(self) -> Path:
        return Path(self.cfg.out_dir)

    @property
    def log_path(self) -> Path:
        return Path(self.cfg.out_dir + ".log")

    @property
    def outcome_path(self) -> Path:
        return Path(self.cfg.out_dir + ".json")

    def build_command(self, world_size: int) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={world_size}"]
        launcher = torchrun if world_size > 1 else []
        return [sys.executable, *launcher, "-m", f"{MODULE_PREFIX}train", *self.args]

    def get_previous_outcome(self, fingerprint: str) -> str | None:
        """Return the stored "finished" or "diverged" outcome if a rerun would reproduce it.

        That requires the same config, dataset `fingerprint` and initial weights.
        """
        info = read_run_info(self.run_directory)
        if not self.outcome_path.exists() or not info or info.dataset_fingerprint != fingerprint:
            return None
        result = read_json(self.outcome_path)
        moved = {"init_from": self.cfg.init_from, "out_dir": self.cfg.out_dir}  # paths may change
        stored = Config.from_stored({"val_sampling": "leading"} | result["config"] | moved)
        is_reusable = stored == self.cfg and result["outcome"] != "failed"
        return result["outcome"] if is_reusable and has_origin(info, self.cfg.init_from) else None

    def get_metrics_mtime(self) -> int:
        path = self.run_directory / METRICS_FILE
        return path.stat().st_mtime_ns if path.exists() else 0

    def read_recent_metrics(self) -> list[Record]:
        """Return the last records of metrics.jsonl, which may be large and still growing."""
        records = []
        with suppress(OSError), (self.run_directory / METRICS_FILE).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            for line in file:
                with suppress(ValueError):  # the first and last lines may be truncated
                    records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict)]

    def record_outcome(self, exit_code: int, wrote_metrics: bool) -> str:
        """Save and return the outcome. Without `wrote_metrics`, the log may be another run's."""
        records = self.read_recent_metrics()
        record = records[-1] if records and wrote_metrics else {}
        finished = (
            exit_code == 0 and "val/loss" in record and self.cfg.is_finished_at(record["iter"])
        )
        outcome = "finished" if finished else "diverged" if record.get("diverged") else "failed"
        write_json(self.outcome_path, {"outcome": outcome, "config": asdict(self.cfg)})
        return outcome


def plan_jobs(
    directory: Path, arms: list[str], seeds: list[str], overlays: list[str], flags: dict[str, str]
) -> list[Job]:
    """Return every job, ordered by seed so that an interrupted sweep still has paired runs."""
    if {cfg.val_sampling for cfg in read_sweep_configs(str(directory)).values()} == {"leading"}:
        flags = {"val_sampling": "leading"} | flags  # so that new runs pair with the existing ones
    axes = {
        field: [text] if field == "keep_iters" else text.split(",") for field, text in flags.items()
    }
    overlay_axes = [overlay.split(",") for overlay in overlays]
    group = os.environ.get(WANDB_VARIABLES["wandb_group"]) or directory.resolve().name
    parents = read_sweep_configs(flags.get("init_from", ""))
    templates = (
        make_branch_templates(parents, arms, seeds) if parents else make_arm_templates(arms, seeds)
    )
    parent_axes = find_swept_fields(list(parents.values()))
    jobs: dict[str, Job] = {}
    for template, overlay_files, values in itertools.product(
        templates, itertools.product(*overlay_axes), itertools.product(*axes.values())
    ):
        overrides = dict(zip(axes, values, strict=True))
        if parent := template.parent_config:
            # An overlay that is an axis, like a flag, selects the parents that have its values.
            axis_files = [
                x for x, axis in zip(overlay_files, overlay_axes, strict=True) if axis[1:]
            ]
            selection = read_config_files(axis_files) | validate_fields(Config, overrides)
            if any(selection[x] != getattr(parent, x) for x in parent_axes if x in selection):
                continue
        overlay_choices = zip(overlay_files, overlay_axes, strict=True)
        labels = [Path(file).stem for file, axis in overlay_choices if len(axis) > 1]
        labels += [f"{field}={value}" for field, value in overrides.items() if len(axes[field]) > 1]
        name_parts = [template.name, *(label for label in labels if label not in template.name)]
        name = re.sub(r"[^\w.=+-]", "_", "-".join([*name_parts, f"seed{template.flags['seed']}"]))
        if name in jobs:
            raise UserError(f"two runs would be named {name}; list each arm and value only once")
        overrides = {"wandb_group": group} | overrides | template.flags
        overrides["out_dir"] = str(directory / name)
        if parent:
            overlay_settings = read_config_files(list(overlay_files))
            overrides = keep_parent_settings(parent, parent_axes, overlay_settings, overrides)
        args = [template.config_file, *overlay_files]
        args += [f"--{field}={value}" for field, value in overrides.items()]
        jobs[name] = Job(resolve_command(args).cfg, args)
    if not jobs:
        raise UserError(
            f"no run in {flags['init_from']} matches these flags; use values from that sweep's grid"
        )
    return list(jobs.values())


class JobTemplate(NamedTuple):
    """An arm and a seed, to which the sweep's overlays and flags are added."""

    name: str
    config_file: str
    flags: dict[str, str]
    parent_config: Config | None = None


def make_arm_templates(arms: list[str], seeds: list[str]) -> list[JobTemplate]:
    pairs = itertools.product(seeds or ["1", "2", "3"], arms or list_masked_arms())
    return [JobTemplate(Path(arm).stem, arm, {"seed": seed}) for seed, arm in pairs]


def read_sweep_configs(source: str) -> dict[Path, Config]:
    """Return the config of each run in the sweep `source`, or {} if `source` is not a sweep."""
    path = Path(source).expanduser()
    directories = [run for run in find_run_directories(path) if run != path] if source else []
    return {
        directory: info.config for directory in directories if (info := read_run_info(directory))
    }


def make_branch_templates(
    parents: dict[Path, Config], arms: list[str], seeds: list[str]
) -> list[JobTemplate]:
    """Return a template that continues each selected run of `parents`, with that run's config."""
    requested_arms = {get_arm_name(parse_config([arm])) for arm in arms}
    names = {directory: Path(cfg.out_dir).name for directory, cfg in parents.items()}  # as created
    if len(set(names.values())) < len(names):
        names = {directory: directory.name for directory in parents}
    templates, matches = [], set()
    for directory, cfg in sorted(parents.items(), key=lambda item: item[1].seed):
        arm, seed = get_arm_name(cfg), str(cfg.seed)
        if (not arms or arm in requested_arms) and (not seeds or seed in seeds):
            flags = {"seed": seed, "init_from": str(directory)}
            name = names[directory].removesuffix(f"-seed{seed}")
            templates.append(JobTemplate(name, str(directory / RUN_INFO_FILE), flags, cfg))
            matches |= {arm, seed}
    if missing := sorted({*requested_arms, *seeds} - matches):
        raise UserError(
            f"{directory.parent} has no run with the arm or seed {missing[0]};"
            " remove it from --arms or --seeds"
        )
    return templates


def find_swept_fields(configs: list[Config]) -> list[str]:
    """Return the fields in which the runs of a sweep differ, other than their names and origins."""
    names = [x for x in ALL_FIELDS if x not in ("out_dir", "wandb_run_name", "init_from")]
    return [name for name in names if len({getattr(cfg, name) for cfg in configs}) > 1]


def keep_parent_settings(
    parent: Config, parent_axes: list[str], overlay_settings: Settings, flags: dict[str, str]
) -> dict[str, str]:
    """Return `flags`, plus those that stop the overlays from making `parent` another experiment."""
    kept = {"branch": "true"}
    protected = {*parent.get_resume_critical_fields(), *EVAL_FIELDS, "dataset"} - {
        "lr_decay_iters",
        "branch",
    }
    protected |= {"batch_size", "gradient_accumulation_steps"}
    for name, value in overlay_settings.items():
        if name in flags or value == (parent_value := getattr(parent, name)):
            continue
        if name in parent_axes and name != "max_iters":
            kept[name] = str(parent_value)
        elif name in protected:
            raise UserError(
                f"an overlay would change {name} from {parent_value} to {value} in the runs of "
                f"--init_from. Omit the overlay, since they keep their settings, or pass --{name}"
            )
    return kept | flags
