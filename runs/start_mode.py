"""How a run starts, resolved once from `init_from`, `out_dir` and `branch`."""

import shlex
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from common.errors import UserError

from config.schema import ARCHITECTURE_FIELDS, Config
from engine.distributed import print_rank0
from runs.checkpoint import CorruptCheckpointError, list_checkpoints
from runs.model_source import ModelSource, resolve_model_source


class StartKind(Enum):
    SCRATCH = auto()
    RESUME = auto()  # the run's own checkpoint
    BRANCH = auto()  # another run's weights, step and optimizer state
    WEIGHTS_ONLY = auto()  # other weights, at step 0
    EXTEND = auto()  # a branch from the parent's `cooldown_start`, with a larger `lr_decay_iters`


@dataclass(frozen=True)
class StartMode:
    kind: StartKind
    source: ModelSource | None = None


def resolve_start_mode(cfg: Config, dataset_fingerprint: str) -> StartMode:
    """Call this with the lock of `cfg.out_dir` held, unless `cfg.eval_only` is set."""
    run_directory = Path(cfg.out_dir)
    if cfg.eval_only and list_checkpoints(run_directory):
        return StartMode(StartKind.RESUME, resolve_model_source(cfg.out_dir))
    if own_source := find_latest_valid_checkpoint(run_directory):
        return StartMode(StartKind.RESUME, own_source)
    if not cfg.has_initial_weights:
        return StartMode(StartKind.SCRATCH)
    source = resolve_model_source(cfg.init_from)
    if not (cfg.branch and source.info):
        return StartMode(StartKind.WEIGHTS_ONLY, source)
    if earlier_source := find_extension_source(cfg, dataset_fingerprint, source):
        return StartMode(StartKind.EXTEND, earlier_source)
    return StartMode(StartKind.BRANCH, source)


def raise_if_checkpoint_required(cfg: Config) -> None:
    """Raise if the command needs a checkpoint in `cfg.out_dir`, which has none."""
    if cfg.has_initial_weights or not (cfg.eval_only or cfg.requires_resume):
        return
    message = f"nothing to {'evaluate' if cfg.eval_only else 'resume'}: {cfg.out_dir} has no "
    if Path(cfg.out_dir, "ckpt.pt").exists():
        raise UserError(f"{message}checkpoint in our format; give nanoGPT's path as --init_from")
    raise UserError(f"{message}checkpoint; check --out_dir")


def find_latest_valid_checkpoint(run_directory: Path) -> ModelSource | None:
    """Rename any newer, corrupt checkpoints. If all are corrupt, raise and rename none."""
    errors: dict[Path, CorruptCheckpointError] = {}
    for path in reversed(list_checkpoints(run_directory).values()):
        try:
            source = resolve_model_source(str(path))
        except CorruptCheckpointError as error:
            errors[path] = error
            continue
        for corrupt, reason in errors.items():
            print_rank0(
                f"{reason}\nrenaming it to {corrupt.name}.damaged; resuming from {path.name}"
            )
            corrupt.replace(f"{corrupt}.damaged")
        return source
    if errors:
        raise next(iter(errors.values()))
    return None


def find_extension_source(
    cfg: Config, dataset_fingerprint: str, source: ModelSource
) -> ModelSource | None:
    """Return the checkpoint before the cooldown, if `cfg` only lengthens `source`'s schedule."""
    if not (source.info and source.path and source.is_directory) or cfg.eval_only:
        return None
    parent, directory = source.info.config, source.path.parent
    # The architecture comes from the weights, and `branch` only describes how the parent began.
    ignored = (*ARCHITECTURE_FIELDS, "lr_decay_iters", "branch")
    fields = cfg.get_resume_critical_fields() | {"dataset": dataset_fingerprint}
    only_extends_schedule = cfg.lr_decay_iters > parent.lr_decay_iters and all(
        fields[name] == value
        for name, value in source.info.get_resume_critical_fields().items()
        if name not in ignored
    )
    if (
        not only_extends_schedule
        or parent.cooldown_start is None
        or source.step <= parent.cooldown_start
    ):
        return None
    if not (path := list_checkpoints(directory).get(parent.cooldown_start)):
        raise UserError(
            f"{directory} has no checkpoint of step {parent.cooldown_start}, where its cooldown "
            "began, so it cannot be extended. Train the longer run from its start, or continue "
            f"after the cooldown with --init_from={shlex.quote(str(source.path))}"
        )
    print_rank0(f"continuing from step {parent.cooldown_start:,}, before {directory}'s cooldown")
    return resolve_model_source(str(path))
