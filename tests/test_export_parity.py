"""With trust_remote_code=True, every arm's export computes what its run does."""

import json
import math
from types import SimpleNamespace

from common.errors import UserError

import lm_eval
import pytest
import torch
from helpers import make_packed_batch, make_random_model, run_tiny
from lm_eval.tasks import TaskManager
from prepare_helpers import run_prepare
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

from analyze.inside.benchmarks import SubjectLM, run_benchmarks
from analyze.subject import load_subject
from tools import export
from tools.hf.model_directory import export_model

ARMS = ["baseline_doc_mask", "bos_override", "baseline_doc_mask llama", "qk_norm llama"]


def make_task_manager(directory, docs, definition):
    directory.mkdir()
    (directory / "docs.jsonl").write_text("\n".join(map(json.dumps, docs)))
    kwargs = {"data_files": {"test": f"{directory}/docs.jsonl"}, "cache_dir": f"{directory}/cache"}
    (directory / "task.yaml").write_text(
        f"task: task\ndataset_path: json\ndataset_kwargs: {json.dumps(kwargs)}\n"
        f"test_split: test\noutput_type: {definition}"
    )
    return TaskManager(include_path=str(directory), include_defaults=False)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, english):
    """The control and the override on GPT-2's block, whose positions are learned."""
    directory = tmp_path_factory.mktemp("runs")
    dataset = run_prepare(directory / "data", f"{english}/../all.jsonl", "--vocab_size=2048")
    flags = f"--dataset={dataset}", "--learning_rate=0.02"
    return {arm: run_tiny(directory / arm, *flags, arm=arm) for arm in ARMS[:2]}


@pytest.mark.parametrize("arm", ARMS[:2])
def test_lm_eval_perplexity_of_export_matches_run(runs, texts, tmp_path, arm):
    definition = "loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text"
    manager = make_task_manager(tmp_path / "task", [{"text": texts[0][:1500]}], definition)
    export.main([str(runs[arm]), f"--out_dir={tmp_path}/hf"])
    model_args = {"pretrained": f"{tmp_path}/hf", "trust_remote_code": True}
    output = lm_eval.simple_evaluate(
        "hf", model_args, ["task"], task_manager=manager, device="cpu", bootstrap_iters=0
    )
    (score,) = run_benchmarks(load_subject(str(runs[arm])), ["task"], manager)
    actual = output["results"]["task"]["bits_per_byte,none"]
    assert actual == pytest.approx(score.values["task bits_per_byte"], rel=1e-6)


def test_control_export_still_loads_as_native_class(runs, tmp_path):
    export.main([str(runs["baseline_doc_mask"]), f"--out_dir={tmp_path}"])
    model, tokenizer = (x.from_pretrained(tmp_path) for x in (AutoModelForCausalLM, AutoTokenizer))
    subject = load_subject(str(runs["baseline_doc_mask"]))
    assert type(model).__name__ == "GPT2LMHeadModel"
    actual = model(**tokenizer("A short text", return_tensors="pt")).logits
    assert_close(actual, subject.logits(subject.tokens("A short text")), atol=1e-4, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("arm", ARMS)
def test_export_masks_documents_and_separates_packed_texts(tmp_path, arm):
    model, batch = make_random_model(arm, bias=False), make_packed_batch(40, [0, 15])
    export_model(model, tmp_path / "hf")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    exported.save_pretrained(tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    for logits in (exported(batch).logits, saved(batch).logits):
        assert_close(logits, model(batch), atol=1e-4, rtol=0)
    assert_close(load_subject(f"{tmp_path}/hf").logits(batch), model(batch), atol=1e-4, rtol=0)

    texts = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10]]
    inputs = DataCollatorWithFlattening()([{"input_ids": text} for text in texts])
    expected = torch.cat([model(torch.tensor([[64, *text]]))[0, 1:] for text in texts])
    output = exported(**inputs, output_hidden_states=True)
    assert_close(output.logits[0], expected, atol=1e-4, rtol=0)
    expected_loss = torch.nn.functional.cross_entropy(expected[:-1], inputs["labels"][0, 1:])
    assert output.loss.item() == pytest.approx(expected_loss.item(), rel=1e-4)
    assert [x.shape for x in output.hidden_states] == [(1, 10, 32)] * 3


@torch.no_grad()
@pytest.mark.parametrize(("context", "answer"), [("th", "e"), ("in th", "e end"), ("a " * 99, "b")])
def test_benchmark_scores_whole_answer_at_distinct_positions(runs, context, answer):
    subject = load_subject(str(runs["bos_override"]))
    ((actual, _),) = SubjectLM(subject).loglikelihood([SimpleNamespace(args=(context, answer))])
    answer_ids = subject.encode(context[len(context.rstrip()) :] + answer).tolist()
    token_ids = [subject.bos, *(subject.encode(context.rstrip()).tolist() + answer_ids)[-96:]]
    log_probs = subject.model(torch.tensor([token_ids[:-1]]))[0, -len(answer_ids) :].log_softmax(-1)
    assert math.isclose(actual, log_probs[range(len(answer_ids)), answer_ids].sum(), rel_tol=1e-5)
    with pytest.raises(UserError, match="a continuation has 0 tokens"):
        SubjectLM(subject).loglikelihood([SimpleNamespace(args=("context", ""))])


def test_tasks_that_differ_only_in_choices_have_different_digests(runs, tmp_path):
    docs = [{"question": "It is", "first": ["good", "bad"], "second": ["good", "red"], "answer": 0}]
    definition = "multiple_choice\ndoc_to_text: question\ndoc_to_target: answer\ndoc_to_choice: "
    subject, texts = load_subject(str(runs["bos_override"])), []
    for number, choices in enumerate(["first", "first", "second"]):
        manager = make_task_manager(tmp_path / str(number), docs, definition + choices)
        texts += [score.text for score in run_benchmarks(subject, ["task"], manager)]
    assert texts[0] == texts[1] != texts[2]
