"""Validation is a fair sample of text that the model was not trained on."""

import csv
import itertools
import json
import shlex
import shutil
from pathlib import Path

from common.errors import UserError

import numpy as np
import pytest
from helpers import RELEASED, TINY, read_metrics, read_summary, run_tiny
from prepare_helpers import interrupt_prepare, read_documents, run_prepare, to_jsonl, write_files

import train
from analyze import evaluate, figures, report
from config.parse import parse_config
from data.corpus import Corpus, Shard, Split, open_corpus
from data.evaluation_set import load_evaluation_set
from data.loader import Loader
from data.tokenizer import GPT2, get_tokenizer

BOS = GPT2.bos


def make_corpus(lengths, bos_last=False):
    """Return a corpus whose token ids, other than BOS, are their own positions."""
    tokens = np.arange(sum(lengths) + len(lengths), dtype=np.uint16)
    ends = np.cumsum(np.add(lengths, 1))
    tokens[ends - 1 if bos_last else [0, *ends[:-1]]] = BOS
    split = Split("positions", [Shard(Path(), tokens)], GPT2)
    return Corpus("positions", split, split, GPT2)


@pytest.mark.parametrize("seed", range(40))
def test_validation_targets_are_distinct_and_spread(seed):
    rng = np.random.RandomState(seed)
    block_size, count = rng.choice([8, 33, 128]), rng.choice([4, 9, 32, 1000])
    parts = [rng.geometric(1 / mean, 8000 // mean) for mean in rng.choice([2, 20, 130, 900], 3)]
    corpus = make_corpus(np.concatenate(parts).tolist(), bos_last=seed % 2)
    token_ids = load_evaluation_set(corpus, count, block_size).token_ids
    targets, size = token_ids[:, 1:][token_ids[:, 1:] != BOS], len(corpus.val)
    assert len(set(targets.tolist())) == len(targets) and (token_ids[:, 0] == BOS).all()
    assert min(count, size // (2 * block_size)) <= len(token_ids) <= count
    # Bisection leaves gaps of up to twice the mean, and skipped document ends up to twice that.
    assert np.diff(np.sort([0, *targets.tolist(), size])).max() < 4 * size / len(token_ids)
    assert (load_evaluation_set(corpus, 3, block_size).token_ids == token_ids[:3]).all()


@pytest.mark.parametrize("seed", range(3))
def test_prepared_validation_targets_are_absent_from_training(tmp_path, seed):
    rng, numbers = np.random.RandomState(seed), itertools.count(10**6)
    docs = [
        " ".join(f"w{next(numbers)}" for _ in range(length))
        for length in rng.geometric(1 / rng.choice([3, 30, 200], 300))
    ]
    copies = [f"{docs[i]}\n" for i in rng.permutation(300)]
    write_files(tmp_path, {"a.jsonl": to_jsonl(docs), "b.jsonl": to_jsonl(copies)})
    directory = run_prepare(tmp_path / "data", tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    token_ids = load_evaluation_set(open_corpus(str(directory)), 1000, 32).token_ids
    texts = [GPT2.decode(x[1:].tolist()).replace("<|endoftext|>", " ") for x in token_ids]
    words = [word for text in texts for word in text.split() if len(word) == 8]
    assert len(words) == len(set(words)) > 50
    assert not set(words) & set(" ".join(read_documents(directory)).split())


def test_validation_samples_both_input_files_in_proportion(tmp_path, texts):
    logs = [f"GET /item/{i} 200 {i * 7919 % 1000} ms\n" * 30 for i in range(1200)]
    write_files(tmp_path, {"a.jsonl": to_jsonl(texts), "b.jsonl": to_jsonl(logs)})
    directory = run_prepare(tmp_path / "data", tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    corpus = open_corpus(str(directory))
    sizes = {doc: len(GPT2.encode(doc)) for doc in read_documents(directory)}
    expected = sum(size for doc, size in sizes.items() if "GET /" in doc) / sum(sizes.values())
    sequences = load_evaluation_set(corpus, 32, 64).token_ids
    actual = np.mean(["GET /" in GPT2.decode(x.tolist()) for x in sequences])
    assert 0.6 < expected < 0.9 and actual == pytest.approx(expected, abs=0.12)


@pytest.mark.parametrize(("length", "keep_tails"), [(8, True), (500, True), (500, False)])
def test_epoch_counts_how_often_tokens_are_targets(length, keep_tails):
    cfg = parse_config(["bos_override", *TINY, f"--keep_tails={keep_tails}"])
    loader = Loader(make_corpus([length] * (4000 // length)).train, cfg)
    targets = np.concatenate([loader[step][:, 1:].ravel() for step in range(200)])
    counts = np.unique(targets[targets != BOS], return_counts=True)[1]
    assert loader.count_epochs(200) == pytest.approx(counts.mean(), rel=0.02)


def test_copy_with_other_white_space_is_not_trained_on(tmp_path):
    docs = ["One line.\r\nAnother.\n", "\nHeld out too.", "Training text."]
    files = {"a.jsonl": to_jsonl(docs), "val/1.txt": docs[0], "val/2.txt": docs[1]}
    write_files(tmp_path, files)
    run_prepare(tmp_path / "data", tmp_path / "a.jsonl", f"--val={tmp_path}/val")
    assert read_documents(tmp_path / "data") == docs[2:]


def test_held_out_documents_do_not_depend_on_vocab_size(tmp_path, texts):
    docs = [paragraph for text in texts for paragraph in text.split("\n\n")]
    write_files(tmp_path, {"a.jsonl": to_jsonl(docs)})
    held_out = []
    for size in (300, 2048, 50257):
        directory = run_prepare(tmp_path / str(size), tmp_path / "a.jsonl", f"--vocab_size={size}")
        (shard,) = open_corpus(str(directory)).val.shards
        held_out.append(get_tokenizer(size).decode(shard.tokens.tolist()))
    assert held_out[0] == held_out[1] == held_out[2] and held_out[0].count("<|endoftext|>") > 20


@pytest.mark.parametrize("flags", [["--val_fraction=0"], ["--val_fraction=0.1", "--val=a.txt"]])
def test_prepare_rejects_val_fraction_that_it_cannot_meet(tmp_path, flags):
    with pytest.raises(UserError, match=flags[0]):
        run_prepare(tmp_path / "data", "a.txt", *flags)


def test_unfinished_dataset_with_token_hashes_restarts(tmp_path, texts, monkeypatch, capsys):
    arguments = (
        write_files(tmp_path, {"a.jsonl": to_jsonl(texts)}) / "a.jsonl",
        "--shard_tokens=9000",
    )
    expected = read_documents(run_prepare(tmp_path / "whole", *arguments))
    with interrupt_prepare(monkeypatch, 2):
        run_prepare(tmp_path / "data", *arguments)
    manifest = json.loads((path := tmp_path / "data/manifest.json").read_text())
    del manifest["characters"]
    path.write_text(json.dumps(manifest))
    assert read_documents(run_prepare(tmp_path / "data", *arguments)) == expected
    assert "an earlier release began this dataset" in capsys.readouterr().out


def prepare_small_dataset(directory, docs):
    shutil.rmtree(directory, ignore_errors=True)
    (source := directory.with_suffix(".jsonl")).write_bytes(to_jsonl(docs))
    return f"--dataset={run_prepare(directory, source, '--vocab_size=300')}"


def test_run_is_not_scored_on_dataset_that_was_prepared_again(tmp_path, texts):
    dataset_flag = prepare_small_dataset(tmp_path / "data", texts[20:])
    run = run_tiny(tmp_path / "run", dataset_flag, "--max_iters=1")
    branch = run_tiny(tmp_path / "branch", f"--init_from={run}", dataset_flag, "--max_iters=2")
    prepare_small_dataset(tmp_path / "data", texts)
    for command, arguments in [
        (evaluate, [run]),
        (evaluate, [branch, dataset_flag]),
        (figures, [run, dataset_flag]),
        (train, [f"--init_from={run}", "--eval_only"]),
    ]:
        with pytest.raises(UserError, match="has changed since"):
            command.main(list(map(str, arguments)))


def test_each_run_of_sweep_is_scored_on_its_own_dataset(tmp_path, texts):
    for name, docs in {"first": texts[:40], "second": texts[40:]}.items():
        run_tiny(tmp_path / "sweep" / name, prepare_small_dataset(tmp_path / name, docs))
    evaluate.main([f"{tmp_path}/sweep", "--conditions=W3", "--rows=2", "--csv=scores.csv"])
    rows = csv.DictReader(Path("scores.csv").read_text().splitlines())
    scored = [row["group"] + row["key"] for row in rows if row["mean"]]
    assert [(x.count("first"), x.count("second")) for x in scored] == [(2, 0), (0, 2)]


def test_released_run_keeps_its_sequences_until_reported_command_rescores_it(tmp_path, capsys):
    old = shutil.copytree(RELEASED / "0.3.0/override", tmp_path / "runs/old")
    (old / "ckpt_000010.pt").unlink()
    expected = read_metrics(old, "val/loss")
    assert read_metrics(run_tiny(old, "--n_embd=16"), "val/loss") == pytest.approx(expected)
    new = run_tiny(tmp_path / "runs/new", "--n_embd=16", arm="baseline_doc_mask")
    assert read_summary(old, new)["bos_override"]["pairs"] == 0
    report.main([str(tmp_path / "runs"), "--metrics=val/loss"])
    train.main(
        shlex.split(capsys.readouterr().out.split("run: python train.py ")[1].split("\n")[0])
    )
    assert read_summary(old, new)["bos_override"]["pairs"] == 1
    repeated = run_tiny(tmp_path / "repeated", "--n_embd=16")
    assert read_metrics(old, "val/loss")[-1] == pytest.approx(
        read_metrics(repeated, "val/loss")[-1]
    )
    assert read_metrics(old, "val/loss")[-1] != pytest.approx(expected[-1])
