import json
import os
import random
import shutil
import sys

from common.errors import UserError

import pytest
from helpers import ROOT, run_process, start_process, wait_until
from prepare_helpers import (
    DOCS,
    encode_documents,
    interrupt_prepare,
    load_reference_tokenizer,
    prepare_tokens,
    read_dataset_files,
    read_tokens,
    run_prepare,
    to_jsonl,
    to_parquet,
    write_files,
)
from tokenizers import Tokenizer

from data.corpus import open_corpus
from data.prepare import __main__ as prepare
from data.prepare import tokenization
from data.tokenizer import GPT2


def test_prepare_accepts_edge_case_documents(tmp_path, capsys):
    docs = ["a <|endoftext|> b", "lone \ud800 half", None, "", " " * 1_100_000 + "x"]
    expected = encode_documents(docs[0], "lone \ufffd half", docs[4])
    assert prepare_tokens(tmp_path, "a.jsonl", to_jsonl(docs)) == expected
    assert expected.count(50256) == 3 and "skipped 2 empty" in capsys.readouterr().out


def test_tokenizer_and_chunking_match_reference_on_random_text(monkeypatch):
    monkeypatch.setattr(tokenization, "CHUNK_LENGTH", 7)
    rng = random.Random(0)
    fragments = [*" \n\t\r\xa0\x1c\u3000'.,-é字😀٣", "  ", "\n\n"]
    fragments += ["'s", "'ll", "'S", "the", "The", "42"]
    for _ in range(300):
        text = "".join(rng.choices(fragments, k=60))
        assert [50256, *GPT2.encode(text)] == encode_documents(text)
        parts = (text[i : i + 7] for i in range(0, len(text), 7))
        chunks = tokenization.split_at_word_ends(parts, "")
        tokens = [token for chunk in chunks for token in GPT2.encode(chunk)]
        assert [50256, *tokens] == encode_documents(text)


def test_single_large_document_spans_shards_with_tail_holdout(tmp_path, texts, capsys):
    text = "".join(texts).strip() * 8
    (tmp_path / "book.txt").write_text(text)
    prepare.main([str(tmp_path / "out"), str(tmp_path / "book.txt"), "--shard_tokens=400000"])
    train, val = read_tokens(tmp_path / "out"), read_tokens(tmp_path / "out", "val")
    assert train + val == encode_documents(text) and val
    assert len(list(tmp_path.glob("out/train*.bin"))) > 1
    assert "too few whole documents" in capsys.readouterr().out


def test_directory_and_glob_inputs_exclude_val_file(tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    for name, text in zip(["a.txt", "deep/b.TXT", "val.txt"], DOCS, strict=True):
        (tmp_path / "in" / name).write_text(text)
    for i, pattern in enumerate(["in", "in/**/*"]):
        prepare.main(
            [str(tmp_path / str(i)), f"{tmp_path}/{pattern}", f"--val={tmp_path}/in/val.txt"]
        )
        assert read_tokens(tmp_path / str(i)) == encode_documents(*DOCS[:2])
        assert read_tokens(tmp_path / str(i), "val") == encode_documents(DOCS[2])


@pytest.mark.parametrize("document_count", [2, 3, 60])
def test_split_is_lossless_and_independent_of_worker_count(tmp_path, texts, document_count):
    (tmp_path / "a.jsonl").write_bytes(to_jsonl(texts[:document_count]))
    for worker_count in (1, 3):
        prepare.main(
            [f"{tmp_path}/{worker_count}", f"{tmp_path}/a.jsonl", f"--workers={worker_count}"]
        )
    assert read_dataset_files(tmp_path / "1") == read_dataset_files(tmp_path / "3")
    train, val = read_tokens(tmp_path / "1"), read_tokens(tmp_path / "1", "val")
    assert val and sorted(train + val) == sorted(encode_documents(*texts[:document_count]))


def test_prepare_resumes_after_sigkill(tmp_path, texts):
    for i in range(3):
        (tmp_path / f"{i}.jsonl").write_bytes(to_jsonl([*texts, ""] * 12))
    args = [f"{tmp_path}/*.jsonl", "--shard_tokens=100000"]
    prepare.main([str(tmp_path / "expected"), *args])
    command = sys.executable, "-m", "data.prepare", tmp_path / "resumed", *args
    with start_process(*command, log=tmp_path / "log"):
        wait_until((tmp_path / "resumed/train_000012.bin").exists)
    with pytest.raises(UserError, match="partly prepared"):
        open_corpus(str(tmp_path / "resumed"))
    mtime_ns = (tmp_path / "resumed/train_000011.bin").stat().st_mtime_ns
    prepare.main([str(tmp_path / "resumed"), *args])
    assert read_dataset_files(tmp_path / "resumed") == read_dataset_files(tmp_path / "expected")
    assert (tmp_path / "resumed/train_000011.bin").stat().st_mtime_ns == mtime_ns


def test_prepare_rejects_arguments_that_would_drop_a_file(tmp_path):
    (path := tmp_path / "a.txt").write_text("text")
    with pytest.raises(UserError, match="name comes before"):
        prepare.main([str(path), str(path)])
    with pytest.raises(UserError, match="--val once"):
        prepare.main([str(tmp_path / "out"), str(path), f"--val={path}", "--val=b.txt"])


def test_prepare_never_overwrites_dataset(tmp_path):
    prepare_tokens(tmp_path, "a.jsonl", to_jsonl(DOCS))
    before = read_dataset_files(tmp_path / "out")
    for name in ("b.jsonl", "a.jsonl"):
        with pytest.raises(UserError, match="prepared with different"):
            prepare_tokens(tmp_path, name, to_jsonl(DOCS[:2]))
    assert read_dataset_files(tmp_path / "out") == before


def test_prepare_reads_hub_layout_and_stops_at_max_tokens(tmp_path, texts):
    (tmp_path / "hub/plain_text").mkdir(parents=True)
    for i in range(3):
        path = tmp_path / f"hub/plain_text/train-0000{i}-of-00003.parquet"
        path.write_bytes(to_parquet(texts[20 * i : 20 * i + 20]))
    (tmp_path / "val.txt").write_text("held out")
    args = [f"--hf_dataset={tmp_path}/hub", f"--val={tmp_path}/val.txt"]
    prepare.main([str(tmp_path / "all"), *args])
    assert read_tokens(tmp_path / "all") == encode_documents(*texts[:60])
    limited_args = "-m", "data.prepare", tmp_path / "limited", *args, "--max_tokens=5000"
    run_process(sys.executable, *limited_args, log=tmp_path / "log", timeout=60)
    assert read_tokens(tmp_path / "limited") == read_tokens(tmp_path / "all")[:5000]


def test_openwebtext_resolves_to_hub_dataset(monkeypatch):
    monkeypatch.setattr(prepare, "make_hub_sources", lambda *args: [args])
    sources = prepare.find_sources("openwebtext", [], prepare.Options())
    assert sources == ([], [("Skylion007/openwebtext", "", "train", "text")])


def test_restart_after_input_change_discards_earlier_output(tmp_path, texts, monkeypatch):
    args = write_files(tmp_path, {"a.jsonl": to_jsonl(texts)}) / "a.jsonl", "--shard_tokens=3000"
    with interrupt_prepare(monkeypatch, commit_count=8):
        run_prepare(tmp_path / "restarted", *args)
    write_files(tmp_path, {"a.jsonl": to_jsonl(texts[40:45])})
    expected = read_dataset_files(run_prepare(tmp_path / "expected", *args))
    assert read_dataset_files(run_prepare(tmp_path / "restarted", *args)) == expected


@pytest.fixture
def released_args(tmp_path):
    """The arguments that prepared the first release's dataset, starting with a copy of it."""
    directory = shutil.copytree(ROOT / "tests/released/0.1.0/dataset", tmp_path / "dataset")
    input_path = shutil.copy(ROOT / "tests/released/0.1.0/manual.jsonl", tmp_path)
    mtime_ns = int(json.loads((directory / "manifest.json").read_text())["stamps"][0].split()[1])
    os.utime(input_path, ns=(mtime_ns, mtime_ns))
    return directory, input_path, "--val_fraction=0.2", "--shard_tokens=2000"


def test_released_dataset_opens_and_is_complete(released_args, capsys):
    before = read_dataset_files(released_args[0])
    assert read_dataset_files(run_prepare(*released_args)) == before
    assert "train: 3,557 tokens, 20 documents" in capsys.readouterr().out
    config = json.loads((ROOT / "tests/released/0.1.0/text/config.json").read_text())
    assert open_corpus(str(released_args[0])).fingerprint == config["dataset_fingerprint"]


def test_prepare_reproduces_released_shards(released_args, tmp_path):
    expected = read_dataset_files(released_args[0])
    actual = read_dataset_files(run_prepare(tmp_path / "new", *released_args[1:]))
    del expected["manifest.json"], actual["manifest.json"]
    assert actual == expected


def test_small_vocabulary_uses_first_gpt2_merges(tmp_path, texts):
    backend = json.loads(load_reference_tokenizer().backend_tokenizer.to_str())
    model = backend["model"]
    model["vocab"] = {token: i for token, i in model["vocab"].items() if i < 999}
    model["merges"], backend["added_tokens"] = model["merges"][: 999 - 256], []
    reference = Tokenizer.from_str(json.dumps(backend))
    docs = [*DOCS, *texts[:5]]
    actual = prepare_tokens(tmp_path, "a.jsonl", to_jsonl(docs), "--vocab_size=1000")
    assert actual == [token for doc in docs for token in [999, *reference.encode(doc).ids]]
    text = open_corpus(str(tmp_path / "out")).tokenizer.decode(actual)
    assert text.split("<|endoftext|>")[1:] == docs
    with pytest.raises(UserError, match="prepared with different vocab_size"):
        run_prepare(tmp_path / "out", tmp_path / "a.jsonl", f"--val={tmp_path}/val.txt")
