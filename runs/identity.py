"""Whether a command describes the run that a directory already holds."""

import os
import shlex
from pathlib import Path

from common.errors import UserError

from data.corpus import get_dataset_directory
from runs.model_source import resolve_model_source
from runs.run_info import RunInfo


def require_same_run(old: RunInfo, new: RunInfo, check_origin: bool = True) -> None:
    cfg, differences = new.config, describe_differences(old, new)
    if not differences and check_origin and not has_origin(old, cfg.init_from):
        differences = f"it started from other weights than init_from={cfg.init_from} now has"
    if differences:
        raise UserError(
            f"{cfg.out_dir} contains a different run ({differences}). Choose another --out_dir, "
            f"and add --init_from={shlex.quote(cfg.out_dir)} to branch from this one"
        )


def describe_differences(old: RunInfo, new: RunInfo) -> str:
    """List the values that must match for `old` to resume as `new`, and do not."""
    before, after = old.get_resume_critical_fields(), new.get_resume_critical_fields()
    changed = [name for name in after if before[name] != after[name]]
    text = "; ".join(f"{name} was {before[name]}, is now {after[name]}" for name in changed)
    old_python, new_python = ((x.code[-1]["versions"] or {}).get("python") for x in (old, new))
    uses_stdlib = old.config.dataset == new.config.dataset == "stdlib"
    if "dataset" in changed and uses_stdlib and old_python != new_python:
        text += (
            f": the stdlib text changes with the interpreter, which was Python {old_python} and is "
            f"now {new_python}; to finish the run, use that Python and the code that began it"
        )
    return text


def has_origin(run: RunInfo, init_from: str) -> bool:
    """Return whether `run` started from `init_from`: by content if that is local, else by name."""
    is_same_name = os.path.normpath(run.config.init_from) == os.path.normpath(init_from)
    if not (run.origin and run.origin.weights and Path(init_from).expanduser().exists()):
        return is_same_name
    source, parent = resolve_model_source(init_from), run.origin.run
    # A run directory denotes its run, which may have been moved or trained further.
    is_parent = bool(parent and source.info and source.info.id == parent.id)
    if is_parent and (is_same_name or source.is_directory):
        return True
    return source.weights_digest == run.origin.weights


def require_unchanged_dataset(run: RunInfo | None, dataset: str, fingerprint: str) -> None:
    """Raise if `run` or an ancestor was trained on an earlier version of `dataset`."""
    directory = get_dataset_directory(dataset).resolve()
    while run:
        is_same_directory = get_dataset_directory(run.config.dataset).resolve() == directory
        if is_same_directory and run.dataset_fingerprint != fingerprint:
            raise UserError(
                f"the dataset {dataset} has changed since {run.config.wandb_run_name} was trained "
                "on it, so its validation split may now hold that run's training text. Restore "
                "it, or give a --dataset of another name whose validation text the run has not seen"
            )
        run = run.origin.run if run.origin else None
