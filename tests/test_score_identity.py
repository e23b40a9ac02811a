"""A score is stored under, and labeled with, the weights that produced it."""

import csv
import json
from pathlib import Path

import pytest
from helpers import read_metrics, run_tiny

import train
from analyze import evaluate, report, scoring
from analyze.compare import curves
from runs.model_source import resolve_model_source

QUICK = "--conditions=window", "--rows=2"


def read_stored_scores(run_directory):
    return json.loads((run_directory / "stress.json").read_text())["scores"]


def test_scores_keep_their_checkpoint_while_run_trains_on(tmp_path, monkeypatch):
    run_tiny(tmp_path, "--max_iters=2")
    digest, measure_model = (
        resolve_model_source(str(tmp_path)).weights_digest,
        scoring.measure_model,
    )

    def measure_while_training(*args):
        run_tiny(tmp_path, "--max_iters=20")
        assert not (tmp_path / "ckpt_000002.pt").exists()
        return measure_model(*args)

    monkeypatch.setattr(scoring, "measure_model", measure_while_training)
    evaluate.main([str(tmp_path), *QUICK])
    assert [(x["tokens"], x["weights"]) for x in read_stored_scores(tmp_path)] == [(1152, digest)]


def test_sweep_scores_same_checkpoint_as_its_run(tmp_path, monkeypatch):
    losses = iter([9.0, 1.0, 5.0])
    monkeypatch.setattr(train, "evaluate", lambda *_: {"val/loss": next(losses), "val/rows": 1})
    run = run_tiny(tmp_path / "sweep/run", "--always_save_checkpoint=false")
    for path in (run, run.parent):
        evaluate.main([str(path), *QUICK])
    assert [score["tokens"] for score in read_stored_scores(run)] == [5 * 576]


def test_unwritable_scores_are_reported(tmp_path, monkeypatch, capsys):
    def fail_write(*_):
        raise PermissionError("Permission denied")

    monkeypatch.setattr("runs.scores.write_json", fail_write)
    evaluate.main([str(run_tiny(tmp_path, "--max_iters=1")), *QUICK])
    output = capsys.readouterr().out
    assert "the report will lack these scores" in output and "| val/loss" in output


def test_runs_with_one_name_stay_apart_in_metrics_csv(tmp_path):
    runs = [run_tiny(tmp_path / f"{steps}/run", f"--max_iters={steps}") for steps in (2, 3)]
    report.main([*map(str, runs), "--metrics=val/loss"])
    rows = list(csv.DictReader(Path("out/report/metrics.csv").read_text().splitlines()))
    for run in runs:
        losses = [float(x["val/loss"]) for x in rows if x["run"] == str(run) and x["val/loss"]]
        assert losses == pytest.approx(read_metrics(run, "val/loss"))


def test_checkpoints_with_one_file_name_get_one_curve_each(tmp_path, monkeypatch):
    plot, figures = curves.plot_loss_by_position, []
    monkeypatch.setattr(
        curves, "plot_loss_by_position", lambda *x: figures.append(plot(*x)) or figures[0]
    )
    runs = [run_tiny(tmp_path / str(seed), f"--seed={seed}", "--max_iters=2") for seed in (1, 2)]
    evaluate.main([*(f"{run}/ckpt_000002.pt" for run in runs), *QUICK])
    assert len(figures[0].axes[0].lines) == 2
