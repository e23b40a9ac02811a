"""analyze.evaluate's lm-eval tasks, against log-likelihoods computed with transformers."""

import csv
import itertools
import json
import math

from common.errors import UserError

import lm_eval
import pytest
import torch
from helpers import run_tiny
from lm_eval.tasks import TaskManager
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

from analyze import evaluate, report
from analyze.inside.benchmarks import run_benchmarks
from analyze.subject import load_subject
from data.prepare import __main__ as prepare
from tools import export
from tools.graft import __main__ as graft

CHOICES = ["the", "of", "function", "object", "returns", "and"]
QUESTIONS = [{"q": f"A {x} is", "choices": CHOICES, "answer": i} for i, x in enumerate(CHOICES)]
TASKS = {
    "choice": "multiple_choice\ndoc_to_text: q\ndoc_to_choice: choices\ndoc_to_target: answer",
    "cloze": "loglikelihood\ndoc_to_text: q\ndoc_to_target: ' {{choices[answer]}}'",
    "rolling": "loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text",
}


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory, texts):
    directory = tmp_path_factory.mktemp("tasks")
    for name, definition in TASKS.items():
        docs = [{"text": texts[0][:700]}, {"text": "Short."}] if name == "rolling" else QUESTIONS
        data_path = directory / f"{name}.jsonl"
        data_path.write_text("\n".join(map(json.dumps, docs)))
        kwargs = {"data_files": {"test": str(data_path)}, "cache_dir": f"{directory}/cache"}
        (directory / f"{name}.yaml").write_text(
            f"task: {name}\ndataset_path: json\ndataset_kwargs: {json.dumps(kwargs)}\n"
            f"test_split: test\noutput_type: {definition}"
        )
    return directory


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, english):
    directory = tmp_path_factory.mktemp("sweep")
    prepare.main([f"{directory}/data", f"{english}/../all.jsonl", "--vocab_size=600"])
    for arm, seed in itertools.product(("baseline_doc_mask", "bos_override"), (1, 2)):
        flags = f"--dataset={directory}/data", f"--seed={seed}", "--learning_rate=0.02"
        run_tiny(directory / f"{arm}{seed}", "llama", *flags, arm=arm)
    return directory


def compute_task_scores(run_directory, task_directory):
    manager = TaskManager(include_path=str(task_directory), include_defaults=False)
    scores = run_benchmarks(load_subject(str(run_directory)), list(TASKS), manager)
    return {key: value for score in scores for key, value in score.values.items()}


@torch.no_grad()
def test_scores_match_bos_prefixed_log_likelihoods(sweep, task_directory, texts, tmp_path):
    export.main([f"{sweep}/baseline_doc_mask1", f"--out_dir={tmp_path}"])  # a native Llama
    model, tokenizer = (x.from_pretrained(tmp_path) for x in (AutoModelForCausalLM, AutoTokenizer))

    def encode_text(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def compute_log_prob(context, target):
        logits = model(torch.tensor([[599, *context, *target]])).logits[0, len(context) : -1]
        return logits.log_softmax(-1)[range(len(target)), target].sum().item()

    log_probs = [
        [compute_log_prob(encode_text(question["q"]), encode_text(f" {x}")) for x in CHOICES]
        for question in QUESTIONS
    ]
    total_log_prob = compute_log_prob([], encode_text("Short."))
    tokens = encode_text(texts[0][:700])
    assert len(tokens) > 3 * 96
    for start in range(0, len(tokens), 96):  # each window gets as much context as block_size allows
        end = min(start + 96, len(tokens))
        total_log_prob += compute_log_prob(tokens[max(0, end - 97) : start], tokens[start:end])
    actual = compute_task_scores(sweep / "baseline_doc_mask1", task_directory)
    assert actual["choice acc"] == sum(x.index(max(x)) == i for i, x in enumerate(log_probs)) / 6
    mean_loss = -torch.tensor(log_probs).diag().mean()
    assert math.log(actual["cloze perplexity"]) == pytest.approx(mean_loss)
    byte_count = len(texts[0][:700].encode()) + len("Short.")
    bits_per_byte = -total_log_prob / byte_count / math.log(2)
    assert actual["rolling bits_per_byte"] == pytest.approx(bits_per_byte)


def test_export_and_graft_match_run_under_lm_eval_defaults(sweep, task_directory, tmp_path):
    export.main([f"{sweep}/bos_override1", f"--out_dir={tmp_path}/export"])
    flags = "--rows=2", "--block_size=8", "--budget=0", "--conditions=W3"
    graft.main([f"{sweep}/baseline_doc_mask1", f"--out_dir={tmp_path}/graft", *flags])
    for model_name, run_name, tolerance in (
        ("export", "bos_override1", 1e-5),
        ("graft", "baseline_doc_mask1", 1e-3),
    ):
        results = lm_eval.simple_evaluate(
            "hf",
            {"pretrained": f"{tmp_path}/{model_name}", "trust_remote_code": True},
            tasks=list(TASKS),
            task_manager=TaskManager(include_path=str(task_directory), include_defaults=False),
            device="cpu",
            batch_size=2,
            bootstrap_iters=0,
        )["results"]
        for key, expected in compute_task_scores(sweep / run_name, task_directory).items():
            task, metric = key.split()
            actual = results[task][f"{metric},none"]
            assert math.log1p(actual) == pytest.approx(math.log1p(expected), rel=tolerance), key


def test_sweep_task_scores_are_stored_paired_and_reported(sweep, task_directory, tmp_path):
    flags = f"--include_path={task_directory}", f"--csv={tmp_path}/table.csv"
    evaluate.main([str(sweep), "--tasks=rolling,choice", *flags])
    key = "rolling bits_per_byte"
    scores_by_arm = [
        [compute_task_scores(sweep / f"{arm}{seed}", task_directory)[key] for seed in (1, 2)]
        for arm in ("bos_override", "baseline_doc_mask")
    ]
    rows = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    (row,) = [x for x in rows if x["group"] == "bos_override" and "bits" in x["key"]]
    interval = stats.ttest_rel(*scores_by_arm).confidence_interval()
    assert float(row["difference"]) + float(row["difference_ci95"]) == pytest.approx(interval.high)
    report.main([str(sweep), "--metrics=val/loss", f"--out_dir={tmp_path}"])
    assert "choice" in (tmp_path / "benchmarks_paired.tex").read_text()
    with pytest.raises(UserError, match="--rows=3 is for the stress tests"):
        evaluate.main([str(sweep), "--tasks=rolling", "--rows=3", *flags])
