"""The scores of one model: under the stress conditions, or on benchmarks."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from analyze.inside.measure import (
    compute_loss_by_position,
    compute_mean_loss,
    make_batches,
    measure_model,
)
from analyze.inside.outliers import build_outlier_table
from analyze.inside.stress import StressInputs
from analyze.metrics import METRICS
from analyze.output.tables import Table
from analyze.subject import Subject
from data.evaluation_set import EvaluationSet
from runs.model_source import ModelSource
from runs.scores import Score, save_scores


class Result(NamedTuple):
    scores: list[Score]  # what is stored in a run directory
    column: dict[str, Any]  # the model's column in a table of models
    outliers: Table = ()


def run_stress_tests(
    subject: Subject,
    evaluation_set: EvaluationSet,
    calibration_set: EvaluationSet,
    conditions: list[str],
    window: int,
) -> Result:
    """Measure the loss that each of `conditions` adds on `evaluation_set`."""
    batches = make_batches(x[0] for x in subject.encode_sequences(evaluation_set))
    calibration = [x[:, :-1] for x in subject.encode_sequences(calibration_set)]
    measurement = measure_model(subject, StressInputs(batches, calibration, window), conditions)
    clean_losses, condition_losses = measurement.clean_losses, measurement.condition_losses

    # Stored scores are keyed by this description, so its wording is part of the format.
    length, dataset = evaluation_set.token_ids.shape[1] - 1, Path(evaluation_set.dataset).name
    precision = "" if subject.dtype == torch.float32 else " in bfloat16"
    eval_set_key = f"{len(clean_losses):,} rows of {length:,} tokens from {dataset}{precision}"
    eval_set_key += f" ({evaluation_set.digest})"
    clean_loss = compute_mean_loss(clean_losses)
    mean_losses = {name: compute_mean_loss(x) for name, x in condition_losses.items()}
    curves = {"whole context": clean_losses}
    curves |= {name: x for name, x in condition_losses.items() if "window" in name}
    score = Score(
        "stress",
        eval_set_key,
        {name: loss - clean_loss for name, loss in mean_losses.items()},
        {name: compute_loss_by_position(x) for name, x in curves.items()},
    )
    column = {"rows": eval_set_key, "tokens": sum(map(len, clean_losses)), "val/loss": clean_loss}
    column |= {f"loss, {name}": loss for name, loss in mean_losses.items()}
    column["massive activations per sequence"] = measurement.massive_per_sequence
    column |= {key: value for key, value in measurement.metrics.items() if key in METRICS}
    return Result([score], column, build_outlier_table(measurement.outliers))


def save_result(source: ModelSource, weights_digest: str, result: Result) -> Result:
    """Label the scores with `source`'s weights, and store them in its run directory."""
    assert source.run_directory
    scores = [replace(x, tokens=source.tokens, weights=weights_digest) for x in result.scores]
    try:
        save_scores(source.run_directory, scores)
    except OSError as error:  # return the result even if the run directory is read-only
        directory = shlex.quote(str(source.run_directory))
        print(f"warning: the report will lack these scores: cannot write to {directory} ({error})")
    return result._replace(scores=scores)
