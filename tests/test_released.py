"""Backward compatibility: each release's files load, resume, and pair with new runs."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import RELEASED, TINY, make_packed_batch, read_metrics
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from transformers import AutoModelForCausalLM

import train
from analyze.compare.groups import group_runs, pair_with_baseline
from analyze.compare.runs import load_runs
from analyze.subject import load_subject
from data.corpus import open_corpus
from runs.model_loading import load_model
from runs.model_source import resolve_model_source
from tools.graft import compare
from tools.graft.effects import read_effects
from tools.graft.plots import AFTER_COLOR
from tools.sweep import __main__ as sweep

RUN_ARGUMENTS = {  # the arguments of train.py that wrote each run directory
    "0.1.0/override": ["bos_override"],
    "0.1.0/muon": ["kv_bias", "fast", "--lr_decay_iters=10"],
    "0.2.0/llama_muon": ["bos_override", "llama", "fast"],
    "0.3.0/override": ["bos_override", "--wandb_log=true"],
}


def run_training(run_directory, *args):
    train.main([*args, *TINY, "--n_embd=16", f"--out_dir={run_directory}"])
    return run_directory


def load_gpt(directory):
    return load_model(resolve_model_source(str(directory)))


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", RUN_ARGUMENTS)
@pytest.mark.parametrize("start", ["resume", "scratch"])
def test_training_reproduces_released_metrics(tmp_path, name, start):
    if start == "resume":
        (shutil.copytree(RELEASED / name, tmp_path / name) / "ckpt_000010.pt").unlink()
    flags = ["--val_sampling=leading"] if start == "scratch" else []
    records = read_metrics(run_training(tmp_path / name, *RUN_ARGUMENTS[name], *flags))
    tolerance = 0.05 if "muon" in name else 1e-4  # Muon's dtype depends on the CPU
    for actual, expected in zip(records, read_metrics(RELEASED / name), strict=True):
        expected.pop("epoch", None)  # it counted sequences, and now counts tokens
        shared = {key: actual[key] for key in expected}
        assert shared == pytest.approx(expected, rel=tolerance, abs=tolerance / 100)
        assert actual.get("train/loss") == pytest.approx(expected.get("train/loss"), abs=1e-3)


def test_resume_keeps_run_id_and_first_commit(tmp_path, capsys):
    released_run = RELEASED / "0.1.0/override"
    run_directory = shutil.copytree(released_run, tmp_path / "run")
    train.main(["--init_from=resume", f"--out_dir={run_directory}", "--max_iters=11"])
    old, new = read_json(released_run / "config.json"), read_json(run_directory / "config.json")
    assert (new["id"], new["commit"]) == (old["id"], old["commit"])
    assert [version["from_step"] for version in new["code"]] == [0, 10]
    assert "the code has changed since step 10: it was commit 6e188da" in capsys.readouterr().out


@pytest.mark.parametrize("resumed_step", [5, 10])
def test_format_3_offline_wandb_run_resumes_without_resending_records(
    tmp_path, monkeypatch, resumed_step
):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    wandb.init.return_value.offline = True
    run_directory = shutil.copytree(RELEASED / "0.3.0/override", tmp_path / "run")
    old_info = read_json(run_directory / "config.json")
    if resumed_step == 5:  # steps 6 to 10 are repeated, and wandb already has their records
        (run_directory / "ckpt_000010.pt").unlink()
    for max_iters in (11, 12):  # the upload state is read from config.json, then from wandb.json
        train.main(["--init_from=resume", f"--out_dir={run_directory}", f"--max_iters={max_iters}"])
    assert (old_info["format"], read_json(run_directory / "config.json")["format"]) == (3, 4)
    assert [call.kwargs["id"] for call in wandb.init.call_args_list] == [old_info["id"]] * 2
    records = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    logged = [(record["iter"], "val/loss" in record) for record in records]
    assert logged == [(11, False), (11, True), (12, False), (12, True)]


@pytest.mark.parametrize(
    ("name", "dataset"), [("baseline", "toy"), ("text", RELEASED / "0.1.0/dataset")]
)
def test_new_run_pairs_with_released_run(tmp_path, name, dataset):
    released_run = RELEASED / "0.1.0" / name
    # Without --val_rows, long documents yield more validation sequences than in 0.1.0.
    sequence_count = read_metrics(released_run, "val/rows")[0]
    flags = f"--dataset={dataset}", f"--val_rows={sequence_count}", "--val_sampling=leading"
    new_run = run_training(tmp_path, "k_bias", *flags)
    groups = group_runs(load_runs([str(released_run), str(new_run)]))
    pairing = pair_with_baseline(groups[1], groups)
    actual = [(run.directory, baseline.directory) for run, baseline in pairing.pairs]
    assert actual == [(new_run, released_run)], pairing.unpaired_reason


@pytest.mark.parametrize(
    ("release", "run_name"),
    [("0.1.0", "override"), ("0.2.0", "llama_muon"), ("0.3.0", "override")],
)
def test_released_export_matches_its_checkpoint(release, run_name):
    input_ids = make_packed_batch(50, [0, 20])
    exported, trained = (load_gpt(RELEASED / release / name) for name in ("export", run_name))
    assert torch.equal(exported(input_ids), trained(input_ids))


def test_run_predating_embedding_lr_resumes_with_original_command(tmp_path):
    run_directory = shutil.copytree(RELEASED / "0.1.0/high_rate", tmp_path / "run")
    flags = "--n_layer=1 --n_embd=16 --max_iters=5 --learning_rate=0.05".split()
    train.main(["bos_override", "fast", *TINY, *flags, f"--out_dir={run_directory}"])
    assert read_metrics(run_directory) == read_metrics(RELEASED / "0.1.0/high_rate")


def test_released_sweep_keeps_scores_and_accepts_new_arm(tmp_path):
    sweep_directory = shutil.copytree(RELEASED / "0.2.0/sweep", tmp_path / "sweep")
    flags = "--n_layer=1 --n_embd=16 --max_iters=5 --arms=softmax1,xsa --seeds=1".split()
    sweep.main([*TINY, *flags, f"--out_dir={sweep_directory}"])
    groups = group_runs(load_runs([str(sweep_directory)]))
    assert [len(pair_with_baseline(group, groups).pairs) for group in groups[1:]] == [2, 1]
    (expected,) = read_json(sweep_directory / "softmax1-seed2/stress.json")["scores"].values()
    (score,) = groups[1].runs[1].scores
    assert list(score.values.values()) == list(expected.values())


def test_released_branch_and_small_vocabulary_run_resume(tmp_path):
    small_dataset = RELEASED / "0.2.0/small_vocabulary"
    assert open_corpus(str(small_dataset)).tokenizer.vocab_size == 300
    for name, dataset in (("branch", "toy"), ("small_run", small_dataset)):
        run_directory = shutil.copytree(RELEASED / "0.2.0" / name, tmp_path / name)
        flags = f"--dataset={dataset}", f"--out_dir={run_directory}", "--max_iters=8"
        train.main(["--init_from=resume", *flags])
        old_records, records = read_metrics(RELEASED / "0.2.0" / name), read_metrics(run_directory)
        assert records[: len(old_records)] == old_records and records[-1]["iter"] == 8


def test_released_extended_sweep_reproduces_pairs_and_keeps_scores():
    shutil.copytree(RELEASED / "0.3.0", "out")  # the relative path in its config.json files
    train.main(["out/longer/bos_override-seed1/config.json", "--out_dir=reproduced"])
    expected = read_metrics(Path("out/longer/bos_override-seed1"), "val/loss")
    assert read_metrics(Path("reproduced"), "val/loss") == pytest.approx(expected, abs=0.01)
    groups = group_runs(load_runs(["out/longer"]))
    ((run, _),) = pair_with_baseline(groups[1], groups).pairs
    stored = read_json(run.directory / "stress.json")["scores"]
    assert [score.values for score in run.scores] == [score["values"] for score in stored] != []


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_released_graft_matches_its_remote_code(release):
    directory, input_ids = RELEASED / release / "graft", make_packed_batch(20, [0])
    hf_model = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    for compute_logits in (load_gpt(directory), load_subject(str(directory)).logits):
        torch.testing.assert_close(compute_logits(input_ids), hf_model(input_ids).logits)
    stored = read_json(directory / "graft.json")["after"]
    expected = stored.get("w8a8") or stored["under"]["W8A8 per tensor"]
    assert read_effects(directory).after.under["W8A8 per tensor"] == expected


def test_compare_prints_and_plots_released_grafts(tmp_path, capsys):
    directories = [str(RELEASED / release / "graft") for release in ("0.2.0", "0.3.0")]
    figure_path = tmp_path / "grafts.png"
    compare.main([*directories, f"--picture={figure_path}"])
    *table_lines, text_line, last_line = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table_lines]
    assert rows[0][:4] == ["model", "max at BOS", "after", "non-BOS max, after"]
    assert [row[:-1] for row in rows[2:4]] == [
        ["baseline_doc_mask-seed1", "0.07867", "1.932", "0.1186", "0", "+0.00001 ± 0.00010"],
        ["baseline", "0.06535", "2.079", "0.1140", "0", "0.00000 ± 0.00002"],
    ]
    header, _, *degradation_rows = rows[-4:]
    assert header[1:] == ["W8A8 per tensor", "W8A8 per tensor, BOS exact", "W4", "W4, BOS exact"]
    assert degradation_rows == [
        ["baseline_doc_mask-seed1", *["0.000, 0.000"] * 2, "", ""],  # 0.2.0 did not measure W4
        ["baseline", *["0.000, 0.000"] * 4],
    ]
    assert "2 rows of 8 tokens" in text_line and "4 rows of 32 tokens" in text_line
    assert last_line == f"wrote {figure_path}"
    pixels = imread(figure_path)[..., :3]
    below_legend = pixels[len(pixels) // 4 :]
    assert (abs(below_legend - to_rgb(AFTER_COLOR)) < 0.01).all(-1).any()  # the grafts' markers
    assert pixels.mean() > 0.5  # on a light background
