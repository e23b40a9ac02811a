"""Shared by the tests of data.prepare: small inputs, and an independent shard reader."""

import csv
import functools
import io
import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from data.prepare import __main__ as prepare
from data.prepare.writer import DatasetWriter

DOCS = ['Première ligne,\n\n"quoted" 😀', "second; document", "a third\tone"]


@functools.cache
def load_reference_tokenizer():
    """Return transformers' GPT-2 tokenizer, as an independent reference."""
    return AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)


def encode_documents(*docs):
    encode = load_reference_tokenizer().encode
    return [token for doc in docs for token in [50256, *encode(doc, split_special_tokens=True)]]


def read_documents(directory, split="train"):
    tokens = read_tokens(directory, split)
    text = load_reference_tokenizer().decode(tokens, clean_up_tokenization_spaces=False)
    return text.split("<|endoftext|>")[1:]


def run_prepare(directory, *arguments):
    prepare.main([str(directory), *map(str, arguments), "--workers=1"])
    return directory


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def interrupt_prepare(monkeypatch, commit_count):
    """Raise KeyboardInterrupt in the next job after `commit_count` commits of shards."""
    commit, counter = DatasetWriter.commit, itertools.count(1)

    def commit_and_interrupt(self, **progress):
        commit(self, **progress)
        if next(counter) == commit_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(DatasetWriter, "commit", commit_and_interrupt)
    return pytest.raises(KeyboardInterrupt)


def read_tokens(directory, split="train"):
    """Read the shards of `split` as llm.c does."""
    tokens = []
    for path in sorted(directory.glob(f"{split}_*.bin")):
        header, body = np.fromfile(path, "<i4", 256), np.fromfile(path, "<u2", offset=1024)
        assert header.tolist() == [20240520, 1, len(body)] + [0] * 253
        tokens += body.tolist()
    return tokens


def prepare_tokens(tmp_path, name, content, *flags):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "val.txt").write_text("held out")
    run_prepare(tmp_path / "out", tmp_path / name, f"--val={tmp_path}/val.txt", *flags)
    return read_tokens(tmp_path / "out")


def to_jsonl(docs, key="text"):
    return "".join(json.dumps({"id": 1, key: doc}) + "\n" for doc in docs).encode()


def to_csv(key="text", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n", **dialect).writerows([["id", key], *enumerate(DOCS)])
    return buffer.getvalue().encode()


def to_parquet(docs, key="text"):
    pq.write_table(pa.table({key: docs}), buffer := io.BytesIO())
    return buffer.getvalue()


def to_windows_text(content):
    return b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")


def read_dataset_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}
