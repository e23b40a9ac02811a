"""Load run directories, with each stored config parsed by the current Config."""

import functools
import hashlib
import os
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.hub import GPT2_NAMES

import numpy as np
from tqdm import tqdm

from config.schema import ARCHITECTURE_FIELDS, EVAL_FIELDS, HYPERPARAMETER_FIELDS, Config
from runs.metrics_log import Record, find_run_directories, read_metrics
from runs.run_info import Origin, RunInfo, read_run_info
from runs.scores import Score, read_scores

Series = dict[int, float]  # training token count -> metric value
# A loss has diverged if it ends above its minimum by both this ratio and this margin.
DIVERGENCE_RATIO, DIVERGENCE_MARGIN = 1.2, 0.5


@dataclass(frozen=True, eq=False)
class Run:
    name: str  # its wandb_run_name or, if another loaded run has that too, its directory
    directory: Path
    info: RunInfo
    records: list[Record]
    evaluations: dict[int, Record]  # keyed by training token count
    scores: list[Score]
    initialization: str = ""  # see `describe_initialization`

    @property
    def config(self) -> Config:
        return self.info.config

    @property
    def last_evaluation(self) -> Record:
        return self.evaluations[max(self.evaluations)]

    @functools.cached_property
    def training_records(self) -> list[Record]:
        return [record for record in self.records if "train/loss" in record]

    @functools.cached_property
    def scores_by_tokens(self) -> dict[int, dict[str, float]]:
        """The score values, keyed by training token count and then by `make_score_key`."""
        by_tokens: dict[int, dict[str, float]] = {}
        for score in sorted(self.scores, key=lambda score: score.tokens):
            values = {make_score_key(name, score.text): x for name, x in score.values.items()}
            by_tokens.setdefault(score.tokens, {}).update(values)
        return by_tokens

    def compute_costs(self, tokens: int) -> dict[str, float]:
        """Return the costs of training up to `tokens`, excluding compilation and evaluation."""
        records = self.training_records[1:]
        throughputs = [x["tokens_per_sec"] for x in records if x.get("tokens_per_sec")]
        if not (self.info.parameters and self.info.flops_per_token and throughputs):
            return {}
        return {
            "cost/parameters": self.info.parameters,
            "cost/flops": self.info.flops_per_token * tokens,
            "cost/minutes": tokens / statistics.median(throughputs) / 60,
        }

    def get_value(self, key: str, tokens: int) -> float | None:
        if key.startswith("cost/"):
            return self.compute_costs(tokens).get(key)
        return self.evaluations[tokens].get(key, self.scores_by_tokens.get(tokens, {}).get(key))

    def get_series(self, key: str) -> Series:
        if key == "train/loss":
            return {x["tokens"]: x[key] for x in self.training_records if x[key] is not None}
        records = [*self.evaluations.items(), *self.scores_by_tokens.items()]
        return {tokens: record[key] for tokens, record in records if record.get(key) is not None}

    @functools.cached_property
    def diverged_at(self) -> int | None:
        """The token count at a NaN, or at which the training loss diverged.

        The validation loss must have diverged too: one loss alone indicates noise or overfitting.
        """
        train_start = find_divergence_start(self.get_series("train/loss"))
        val_start = find_divergence_start(self.get_series("val/loss"))
        if train_start is not None and val_start is not None:
            return train_start
        return self.records[-1]["tokens"] if self.records[-1].get("diverged") else None

    @functools.cached_property
    def status(self) -> str:
        if self.diverged_at is not None:
            return "diverged"
        return (
            "finished" if self.config.is_finished_at(self.last_evaluation["iter"]) else "unfinished"
        )

    @functools.cached_property
    def effective_config(self) -> dict[str, Any]:
        return self.config.get_effective_values()

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The values that two runs must share to be pooled as seeds or paired across arms."""
        eval_settings = {field: self.effective_config[field] for field in EVAL_FIELDS}
        # The dataset may have had fewer validation sequences than --val_rows requested.
        eval_settings["val_rows"] = self.last_evaluation["val/rows"]
        return get_training_settings(self.info) | eval_settings | {"start": self.initialization}


def make_score_key(name: str, eval_set: str) -> str:
    """Return a key that includes `eval_set`, so that only scores on the same data are compared."""
    return f"{name} | {eval_set}"


def get_training_settings(info: RunInfo) -> dict[str, Any]:
    config, values = info.config, info.config.get_effective_values()
    settings = {
        field: values[field]
        for field in (*ARCHITECTURE_FIELDS, *HYPERPARAMETER_FIELDS)
        if field != "seed"
    }
    for field in ("reset_positions", "bos_rows", "embedding_lr", "head_lr"):
        if (
            settings[field] == config.get_derived_values()[field]
        ):  # derived from the arm or the learning rate
            settings[field] = "auto"
    data_settings = {"dataset": info.dataset_fingerprint, "row_offset": info.row_offset}
    return settings | data_settings | {"rows_per_step": config.global_batch_size}


def iter_lineage(info: RunInfo) -> Iterator[Origin]:
    """Yield the origin of the run's initial weights, then that of its parent's, and so on."""
    if info.origin:
        yield info.origin
        if info.origin.run:
            yield from iter_lineage(info.origin.run)


def describe_initialization(info: RunInfo, all_infos: list[RunInfo], first_step: int) -> str:
    """Return a string that is equal for runs with the same initial weights or equivalent parents.

    Parents are equivalent if they have the same training settings and each has its child's seed.
    """
    stages: list[str] = []
    for origin in iter_lineage(info):
        if not origin.weights:
            return describe_legacy_initialization(info, all_infos, first_step)
        descendants = [
            other
            for other in all_infos
            if any(origin.weights == ancestor.weights for ancestor in iter_lineage(other))
        ]
        parent = origin.run
        if not parent or {other.config.seed for other in descendants} != {parent.config.seed}:
            return " after ".join([*stages, f"weights {origin.weights[:6]}"])
        arm = "its own arm" if {other.arm for other in descendants} == {parent.arm} else parent.arm
        digest = hashlib.sha256(repr(get_training_settings(parent)).encode()).hexdigest()[:6]
        stages.append(f"step {origin.step} of {arm} (recipe {digest})")
    return " after ".join(stages) or "scratch"


def describe_legacy_initialization(info: RunInfo, all_infos: list[RunInfo], first_step: int) -> str:
    """Describe the initial weights of a run from an earlier release, which stored no digest.

    Only `init_from` is known. For a pretrained GPT-2, that name identifies the weights exactly.
    """
    name = info.config.init_from
    for other in all_infos:
        is_gpt2 = name.removeprefix("openai-community/") in GPT2_NAMES
        if is_gpt2 and other.config.init_from == name and other.origin and other.origin.weights:
            return f"weights {other.origin.weights[:6]}"
    return f"{os.path.normpath(name)} at step {first_step}"


def find_divergence_start(losses: Series) -> int | None:
    """Return the token count from which the smoothed `losses` stay far above their minimum."""
    if not losses:
        return None
    window = max(1, len(losses) // 20)
    cumulative = np.cumsum([0, *losses.values()])
    smoothed = (cumulative[window:] - cumulative[:-window]) / window
    running_min = np.minimum.accumulate(smoothed)
    threshold = np.maximum(DIVERGENCE_RATIO * running_min, running_min + DIVERGENCE_MARGIN)
    last_valid = np.flatnonzero(smoothed <= threshold)[-1]
    return None if last_valid == len(smoothed) - 1 else list(losses)[last_valid + window]


def load_runs(paths: list[str]) -> list[Run]:
    directories: dict[Path, Path] = {}
    for path in (Path(path).expanduser() for path in paths):
        matches = find_run_directories(path)
        # A glob such as out/* also matches paths that are not runs, and those are skipped.
        if not matches and (len(paths) == 1 or not path.exists()):
            raise UserError(f"{path} is not a run directory and does not contain one")
        directories |= {directory.resolve(): directory for directory in matches}
    runs = []
    for directory in tqdm(directories.values(), "reading runs", leave=False, delay=1, disable=None):
        info, records = read_run_info(directory), list(read_metrics(directory))
        if info and (evaluations := {x["tokens"]: x for x in records if "val/loss" in x}):
            name, scores = info.config.wandb_run_name, read_scores(directory, info)
            runs.append(Run(name, directory, info, records, evaluations, scores))
        else:
            print(f"skipping {directory}, which has no evaluation yet, or no config.json")
    if not runs:
        raise UserError("pass at least one run directory that has an evaluation; see --help")
    infos, name_counts = [run.info for run in runs], Counter(run.name for run in runs)
    return [
        replace(
            run,
            name=run.name if name_counts[run.name] == 1 else str(run.directory),
            initialization=describe_initialization(run.info, infos, run.records[0]["iter"]),
        )
        for run in runs
    ]
