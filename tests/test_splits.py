"""No validation text is trained on."""

import gzip
import random

from common.errors import UserError

import pytest
from prepare_helpers import (
    DOCS,
    encode_documents,
    interrupt_prepare,
    read_dataset_files,
    read_documents,
    read_tokens,
    run_prepare,
    to_jsonl,
    to_parquet,
    write_files,
)

from data.prepare import tokenization, writer

SHORT_DOCS = [f"This is document number {i}." for i in range(200)]


def test_train_split_excludes_val_duplicates_in_compressed_copy(tmp_path, capsys):
    content = to_jsonl(SHORT_DOCS)
    write_files(tmp_path / "in", {"c.jsonl": content, "c.jsonl.gz": gzip.compress(content)})
    dataset = run_prepare(tmp_path / "out", tmp_path / "in")
    val = read_documents(dataset, "val")
    assert len(val) == 10
    assert read_documents(dataset) == [doc for doc in SHORT_DOCS if doc not in val] * 2
    assert "skipped 10 duplicates" in capsys.readouterr().out


@pytest.mark.parametrize("commit_count", [1, 4, 9])
def test_train_split_excludes_val_duplicates_across_resume(tmp_path, monkeypatch, commit_count):
    docs = random.Random(0).choices(SHORT_DOCS, k=600)
    path = write_files(tmp_path, {"a.jsonl": to_jsonl(docs)}) / "a.jsonl"
    args = path, "--val_fraction=0.1", "--shard_tokens=300"
    dataset = run_prepare(tmp_path / "out", *args)
    val = read_documents(dataset, "val")
    assert len(val) == len(set(val)) > 20
    assert read_documents(dataset) == [doc for doc in docs if doc not in val]
    with interrupt_prepare(monkeypatch, commit_count):
        run_prepare(tmp_path / "resumed", *args)
    run_prepare(tmp_path / "resumed", *args)
    assert read_dataset_files(tmp_path / "resumed") == read_dataset_files(dataset)
    assert not list(dataset.glob("*.hashes.npy"))


def test_saturated_bloom_filter_loses_no_document(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BLOOM_FILTER_BITS", 256)
    write_files(tmp_path / "in", {"a.jsonl": to_jsonl(SHORT_DOCS)})
    dataset = run_prepare(tmp_path / "out", tmp_path / "in")
    assert sorted(read_documents(dataset) + read_documents(dataset, "val")) == sorted(SHORT_DOCS)


def test_train_split_excludes_documents_in_val_file(tmp_path):
    train, val = SHORT_DOCS[:150], SHORT_DOCS[150:]
    write_files(tmp_path, {"a.jsonl": to_jsonl(train + val), "b.parquet": to_parquet(val)})
    dataset = run_prepare(tmp_path / "out", tmp_path / "a.jsonl", f"--val={tmp_path}/b.parquet")
    assert (read_documents(dataset), read_documents(dataset, "val")) == (train, val)
    with pytest.raises(UserError, match="every training document is also in --val"):
        run_prepare(tmp_path / "same", tmp_path / "a.jsonl", f"--val={tmp_path}/a.jsonl")


@pytest.fixture
def long_doc(monkeypatch):
    """A document that spans several chunks."""
    for module in (tokenization, writer):
        monkeypatch.setattr(module, "CHUNK_LENGTH", 1000)
    return "\n".join(SHORT_DOCS)


def test_train_split_excludes_multi_chunk_val_document(tmp_path, long_doc, capsys):
    docs = ["first", long_doc, "last"]
    write_files(tmp_path, {"a.jsonl": to_jsonl(docs), "b.txt": f"\n\n{long_doc}\n"})
    dataset = run_prepare(tmp_path / "out", tmp_path / "a.jsonl", f"--val={tmp_path}/b.txt")
    assert read_documents(dataset) == ["first", "last"]
    assert read_documents(dataset, "val") == [long_doc]
    assert "skipped 1 duplicates" in capsys.readouterr().out


@pytest.mark.parametrize("commit_count", [1, 6])
def test_tail_holdout_deduplicates_repeated_document(tmp_path, long_doc, monkeypatch, commit_count):
    write_files(tmp_path / "in", {"a.txt": long_doc, "b.txt": long_doc})
    args = tmp_path / "in", "--shard_tokens=400"
    dataset = run_prepare(tmp_path / "out", *args)
    train, val = read_tokens(dataset), read_tokens(dataset, "val")
    assert val and train + val == encode_documents(long_doc)
    with interrupt_prepare(monkeypatch, commit_count):
        run_prepare(tmp_path / "resumed", *args)
    run_prepare(tmp_path / "resumed", *args)
    assert read_dataset_files(tmp_path / "resumed") == read_dataset_files(dataset)


def test_val_split_excludes_readme(tmp_path, long_doc):
    directory = write_files(tmp_path / "in", {"input.txt": long_doc, "readme.md": "About this."})
    dataset = run_prepare(tmp_path / "out", directory)
    assert read_tokens(dataset) + read_tokens(dataset, "val") == encode_documents(long_doc)
    assert len(read_tokens(dataset, "val")) == len(encode_documents(long_doc)) // 10


def test_prepare_adds_tail_holdout_when_val_split_is_too_small(tmp_path, long_doc):
    write_files(tmp_path / "in", {"input.txt": long_doc, "note.md": "A note."})
    dataset = run_prepare(tmp_path / "out", tmp_path / "in")
    (head,), (note, tail) = read_documents(dataset), read_documents(dataset, "val")
    assert note == "A note." and head + tail == long_doc and len(tail) > len(long_doc) / 20


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl validation.jsonl test.jsonl",
        "wiki.train.jsonl wiki.valid.jsonl wiki.test.jsonl",
        "Train_data.jsonl Dev_data.jsonl Test_data.jsonl",
        "train-00000-of-00009.jsonl val-00000-of-00001.jsonl test-00000-of-00002.jsonl",
        "train/a.jsonl val/b.jsonl test/c.jsonl",
    ],
)
def test_prepare_detects_splits_from_file_names(tmp_path, names):
    contents = {name: to_jsonl([doc]) for name, doc in zip(names.split(), DOCS, strict=True)}
    directory = write_files(tmp_path / "in", contents)
    for i, inputs in enumerate([[directory], [directory / name for name in contents]]):
        dataset = run_prepare(tmp_path / str(i), *inputs)
        assert (read_documents(dataset), read_documents(dataset, "val")) == ([DOCS[0]], [DOCS[1]])


@pytest.mark.parametrize(
    ("names", "flags"),
    [("test.txt train.txt", ["--all_files"]), ("test_cricket.txt train_stations.txt", [])],
)
def test_prepare_trains_on_all_files_without_split_detection(tmp_path, names, flags):
    directory = write_files(tmp_path / "in", dict(zip(names.split(), DOCS, strict=False)))
    val_path = write_files(tmp_path, {"held.txt": "held out"}) / "held.txt"
    run_prepare(tmp_path / "out", directory, f"--val={val_path}", *flags)
    assert read_documents(tmp_path / "out") == DOCS[:2]


def test_prepare_rejects_unquoted_glob_after_val(tmp_path):
    write_files(tmp_path, dict(zip(["a.txt", "val1.txt", "val2.txt"], DOCS, strict=True)))
    args = tmp_path / "out", tmp_path / "a.txt", "--val"
    message = r"val2\.txt could be for validation or for training.*--val='val"
    with pytest.raises(UserError, match=message):
        run_prepare(*args, tmp_path / "val1.txt", tmp_path / "val2.txt")
    assert read_documents(run_prepare(*args, tmp_path / "val*.txt"), "val") == DOCS[1:]
