"""Runs and scores are pooled, paired and reused by their content and their config fields' roles."""

import csv
import itertools
import json
import shlex
import shutil
from dataclasses import fields
from pathlib import Path

from common.errors import UserError

import pytest
from helpers import TINY, load_last_weights, read_metrics, read_summary, run_tiny
from torch.testing import assert_close

import train
from analyze import evaluate, report
from analyze.compare import results
from analyze.compare.groups import group_runs
from analyze.compare.runs import load_runs
from analyze.output.tables import format_text_table
from config import schema
from tools.sweep import __main__ as sweep

CONTROL, PAIRED_ARMS = "baseline_doc_mask", ("baseline_doc_mask", "bos_override")
WINDOW_FLAGS = "--conditions=window", "--rows=2"


def run_two_steps(directory, *flags, arm="bos_override"):
    return run_tiny(directory, "--max_iters=2", *flags, arm=arm)


def format_tables(*directories):
    """Return the text of each summary and score table for `directories`, by table name."""
    groups = group_runs(load_runs(list(map(str, directories))))
    comparison = results.compare_groups(groups, groups)
    sections = [
        *results.build_result_sections(comparison, ["val/loss", "attn/bos"]),
        *results.build_score_sections(comparison),
    ]
    return {name: format_text_table(table) for x in sections for name, table in x.tables.items()}


def test_each_config_field_has_exactly_one_role():
    names = [field.name for field in fields(schema.SystemConfig)]
    names += schema.MECHANISM_FIELDS + schema.ARCHITECTURE_FIELDS
    names += schema.HYPERPARAMETER_FIELDS + schema.EVAL_FIELDS
    assert sorted(names) == sorted(schema.ALL_FIELDS)


@pytest.mark.parametrize("seed_flag", ["--seed=1337", "--seed=5"], ids=["same seed", "other seed"])
def test_runs_are_paired_by_initial_weights_not_by_path(tmp_path, seed_flag):
    parent = run_two_steps(tmp_path / "parent", seed_flag, arm=CONTROL)
    flags = f"--init_from={parent}", "--branch=false"
    control, early = (run_two_steps(tmp_path / arm, *flags, arm=arm) for arm in PAIRED_ARMS)
    copy = shutil.copytree(parent, tmp_path / "copy")
    run_tiny(parent, seed_flag, arm=CONTROL)
    late = run_two_steps(tmp_path / "late", *flags)
    from_copy = run_two_steps(tmp_path / "from_copy", f"--init_from={copy}", "--branch=false")
    rows = [read_summary(control, run)["bos_override"] for run in (early, late, from_copy)]
    assert [row["pairs"] for row in rows] == [1, 0, 1]


def test_sweep_rejects_finished_run_after_initial_weights_change(tmp_path):
    source = run_two_steps(tmp_path / "source", arm=CONTROL)
    flags = "--branch=false", "--arms=k_bias", "--seeds=1", f"--out_dir={tmp_path}/sweep"
    sweep.main([*TINY, "--max_iters=1", f"--init_from={source}", *flags])
    shutil.rmtree(source)
    run_two_steps(source, "--seed=5", arm=CONTROL)
    with pytest.raises(UserError, match="it started from other weights"):
        sweep.main([*TINY, "--max_iters=1", f"--init_from={source}", *flags])


def test_extended_sweep_matches_full_length_run_and_is_paired(tmp_path):
    for arm, seed in itertools.product(PAIRED_ARMS, (1, 2)):
        flags = f"--seed={seed}", "--max_iters=6", "--warmup_iters=0"
        run_tiny(tmp_path / f"short/{arm}-seed{seed}", "fast", *flags, arm=arm)
    sweep.main([f"--init_from={tmp_path}/short", "--max_iters=10", f"--out_dir={tmp_path}/long"])
    expected = run_tiny(tmp_path / "expected", "fast", "--seed=2", "--warmup_iters=0")
    extended = tmp_path / "long/bos_override-seed2"
    assert read_metrics(extended, "lr") == read_metrics(expected, "lr")[3:]
    assert_close(load_last_weights(extended), load_last_weights(expected), atol=1e-3, rtol=0)
    row = read_summary(tmp_path / "long")["bos_override"]
    assert (row["seeds"], row["pairs"]) == (2, 2)


def test_stored_config_reproduces_run_with_one_override(tmp_path):
    original = run_two_steps(tmp_path / "original", "--learning_rate=0.01")
    train.main([f"{original}/config.json", "--seed=4", f"--out_dir={tmp_path}/rerun"])
    expected = run_two_steps(tmp_path / "expected", "--learning_rate=0.01", "--seed=4")
    assert read_metrics(tmp_path / "rerun") == read_metrics(expected) != read_metrics(original)


def test_mechanism_without_doc_mask_has_separate_arm_and_baseline(tmp_path):
    run_two_steps(tmp_path / "a", arm=CONTROL)
    run_two_steps(tmp_path / "b", arm="softmax1")
    run_two_steps(tmp_path / "c", "--slot=softmax1", "--seed=2", arm="baseline")
    rows = read_summary(tmp_path)
    assert (rows["softmax1"]["seeds"], rows["softmax1_no_mask"]["pairs"]) == (1, 0)
    run_two_steps(tmp_path / "d", "--seed=2", arm="baseline")
    assert read_summary(tmp_path)["softmax1_no_mask"]["baseline"] == "baseline"
    assert f"| softmax1         | {CONTROL} |" in format_tables(tmp_path)["summary_paired"]


@pytest.mark.parametrize("arm", ["softmax1", "xsa", "bos_detach"])
def test_dropping_parameterless_mechanism_requires_flag(tmp_path, arm):
    init_flag = f"--init_from={run_two_steps(tmp_path / 'a', arm=arm)}"
    with pytest.raises(UserError, match=f"has {arm}, a mechanism that this run lacks"):
        run_tiny(tmp_path / "b", init_flag, arm=CONTROL)
    run = run_tiny(tmp_path / "b", init_flag, "--drop_mechanisms", arm=CONTROL)
    assert read_metrics(run, "iter")[-1] == 10


def test_branch_inherits_every_architecture_field(tmp_path):
    parent = run_two_steps(tmp_path / "a", "llama", "--bias", "--gelu=none")
    branch = run_tiny(tmp_path / "b", f"--init_from={parent}")
    old, new = (json.loads((x / "config.json").read_text())["config"] for x in (parent, branch))
    for name in schema.ARCHITECTURE_FIELDS:
        assert new[name] == old[name], name


def test_scores_are_paired_only_on_same_sequences(tmp_path):
    control, override = (run_two_steps(tmp_path / f"sweep/{arm}", arm=arm) for arm in PAIRED_ARMS)
    evaluate.main([str(control), "--conditions=W4", "--rows=4", "--block_size=64"])
    evaluate.main([str(override), "--conditions=W4", "--rows=16", "--block_size=16"])
    assert not [x for x in format_tables(control, override) if "stress" in x and "paired" in x]
    evaluate.main([str(tmp_path / "sweep"), "--conditions=W4", "--rows=4", "--block_size=64"])
    expected = format_tables(control, override)["stress_paired"]
    evaluate.main([str(tmp_path / "sweep"), *WINDOW_FLAGS])
    assert format_tables(control, override)["stress_paired"] == expected


def test_evaluate_scores_named_checkpoints_instead_of_latest(tmp_path):
    runs = [run_tiny(tmp_path / str(seed), f"--seed={seed}", "--keep_iters=5") for seed in (1, 2)]
    evaluate.main([*map(str, runs), *WINDOW_FLAGS])
    checkpoints = [f"{run}/ckpt_000005.pt" for run in runs]
    evaluate.main([*checkpoints, "--conditions=W4", "--rows=9", "--csv=table.csv"])
    with open("table.csv") as file:
        losses = next(row[1:] for row in csv.reader(file) if row[0] == "val/loss")
    assert list(map(float, losses)) == pytest.approx([read_metrics(x, "val/loss")[1] for x in runs])


def test_metric_mean_excludes_seeds_without_metric(tmp_path):
    for seed in range(4):
        metrics_path = run_two_steps(tmp_path / str(seed), f"--seed={seed}") / "metrics.jsonl"
        if seed % 2:
            metrics_path.write_text(metrics_path.read_text().replace('"attn/bos"', '"other"'))
    assert read_summary(tmp_path, key="attn/bos")["bos_override"]["counted"] == 2
    assert format_tables(tmp_path)["summary"].count("(n=2)") == 1


def test_checkpoint_keeps_its_config_in_another_run_directory(tmp_path):
    original = run_two_steps(tmp_path / "original", "--optimizer=muon")
    other = run_two_steps(tmp_path / "other")
    copy = shutil.copy(original / "ckpt_000002.pt", other)
    for name, source in (("a", original), ("b", copy)):
        train.main([f"--init_from={source}", "--max_iters=4", f"--out_dir={tmp_path / name}"])
    assert read_metrics(tmp_path / "a") == read_metrics(tmp_path / "b")
    with pytest.raises(UserError, match="belongs to a different run"):
        run_tiny(other)


def test_report_prints_command_that_makes_runs_comparable(tmp_path, capsys):
    control = run_two_steps(tmp_path / "runs/a", arm=CONTROL)
    batch_flags = "--batch_size=2", "--gradient_accumulation_steps=3"
    override = run_two_steps(tmp_path / "runs/b", *batch_flags)
    assert read_summary(control, override)["bos_override"]["pairs"] == 0
    report.main([str(tmp_path / "runs"), "--metrics=val/loss"])
    command = capsys.readouterr().out.partition("run: python train.py ")[2].splitlines()[0]
    train.main(shlex.split(command))
    assert read_summary(control, override)["bos_override"]["pairs"] == 1


def test_size_overlays_are_paired_and_plotted_against_cost(tmp_path, capsys):
    for name, (n_layer, n_embd) in {"small": (1, 16), "large": (2, 32)}.items():
        (tmp_path / f"{name}.py").write_text(f"n_layer = {n_layer}\nn_embd = {n_embd}")
    flags = "--max_iters=3", "--log_interval=1", f"--arms={','.join(PAIRED_ARMS)}", "--seeds=1"
    sweep.main(["toy", f"{tmp_path}/small.py,{tmp_path}/large.py", *flags, "--print_commands"])
    for command in capsys.readouterr().out.splitlines():
        train.main(shlex.split(command)[3:])
    assert [row["pairs"] for row in read_summary("out/sweep").values()] == [0, 0, 1, 1]
    report.main(["out/sweep", "--metrics=val/loss", f"--out_dir={tmp_path}"])
    weights = load_last_weights(Path("out/sweep/bos_override-large-seed1"))
    parameter_count = sum(x.numel() for x in weights.values())
    assert f"{parameter_count:,}" in (tmp_path / "compute.tex").read_text()
    assert (tmp_path / "loss_by_size.pdf").exists()
