"""Hugging Face datasets, from local directories and from a mock hub on loopback."""

import hashlib
import json
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from common.errors import UserError, run_command
from common.hub import fetch_model_file

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants, hf_hub_download
from prepare_helpers import (
    interrupt_prepare,
    load_reference_tokenizer,
    read_dataset_files,
    read_documents,
    run_prepare,
    to_parquet,
    write_files,
)
from tiktoken.load import data_gym_to_mergeable_bpe_ranks

from data import tokenizer
from data.prepare import read_hub

DATASET_CARD = """---
configs:
- config_name: news
  data_files:
  - {split: train, path: news-a.parquet}
  - {split: extra, path: news-b.parquet}
- config_name: poems
  data_files:
  - {split: train, path: poems-a.parquet}
  - {split: extra, path: poems-b.parquet}
---
"""


def make_revision(word):
    """Return documents that contain `word`, and their files: three parquet files and a README."""
    docs = [f"This is {word} document {i}." for i in range(1800)]
    parts = {f"train-{i}.parquet": to_parquet(docs[600 * i : 600 * i + 600]) for i in range(3)}
    return docs, parts | {"README.md": b"About this."}


class MockHub(BaseHTTPRequestHandler):
    """Serves me/set. `server.get_fault(path)` returns an HTTP error status, "drop" or None."""

    def handle_request(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if fault := self.server.get_fault(path):
            return None if fault == "drop" else self.send_reply(fault)
        revision = next(iter(re.findall("[0-9a-f]{40}", path)), list(self.server.revisions)[-1])
        files = self.server.revisions[revision]
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        if "me/set" not in path:
            return self.send_reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if re.search(r"/tree/\w+/?$", path):
            return self.send_reply(200, json.dumps(listing).encode())
        if "/paths-info/" in path:
            matches = [entry for entry in listing if entry["path"] in parse_qs(body)["paths"]]
            return self.send_reply(200, json.dumps(matches).encode())
        if path.startswith("/api/") and "/tree/" not in path:
            return self.send_reply(200, json.dumps({"id": "me/set", "sha": revision}).encode())
        headers, data = {"X-Repo-Commit": revision}, files.get(path.rpartition("/")[2])
        if data is None:
            return self.send_reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send_reply(206, data[int(span[1]) : int(span[2]) + 1], headers)
        return self.send_reply(200, data, headers)

    do_GET = do_HEAD = do_POST = handle_request

    def send_reply(self, status, data=b"", headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(b"" if self.server.truncates_bodies else data)

    def log_message(self, *args):
        pass


def publish_revision(server, files):
    server.revisions[f"{len(server.revisions):040x}"] = files
    HfFileSystem.clear_instance_cache()  # as a new process would


@pytest.fixture
def server(tmp_path, monkeypatch):
    load_reference_tokenizer()  # cache it before the endpoint is mocked
    cached_gpt2 = tokenizer.fetch_gpt2_file("vocab.json").parents[2]
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / cached_gpt2.name).symlink_to(cached_gpt2)
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHub)
    server.revisions, server.get_fault, server.delays = {}, lambda path: None, []
    server.truncates_bodies = False
    url, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    monkeypatch.setattr(time, "sleep", server.delays.append)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # it uses another host
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    HfFileSystem.clear_instance_cache()


@pytest.fixture
def flags(tmp_path):
    val_path = write_files(tmp_path, {"held.txt": "held out"}) / "held.txt"
    return f"--val={val_path}", "--shard_tokens=2000"


@pytest.mark.parametrize(
    ("pattern", "fault"),
    [("train-1.parquet", 503), ("train-1.parquet", "drop"), ("README.md", 503), ("/tree/", 502)],
)
def test_prepare_retries_through_outage(tmp_path, server, flags, capsys, pattern, fault):
    docs, files = make_revision("a")
    publish_revision(server, files)
    # The outage lasts until prepare's second retry delay, 15 s, regardless of library retries.
    server.get_fault = lambda path: fault if pattern in path and 15 not in server.delays else None
    assert read_documents(run_prepare(tmp_path / "out", "--hf_dataset=me/set", *flags)) == docs
    assert capsys.readouterr().out.count("; retrying in") == 2


def test_retry_after_partial_read_yields_each_document_once(monkeypatch):
    class MockShard:
        failure_indices = iter([1, 2, None])

        def iter(self, size):
            failure_index = next(self.failure_indices)
            for i in range(3):
                if i == failure_index:
                    raise ConnectionError
                yield {"text": [f"{i}a", f"{i}b"]}

    # One retry suffices only if progress resets the failure count.
    monkeypatch.setattr(read_hub, "RETRY_DELAYS_SECONDS", (0,))
    actual = list(read_hub.read_with_retry(MockShard(), "me/set", "text"))
    assert actual == "0a 0b 1a 1b 2a 2b".split()


def test_prepare_reports_permanent_errors_and_exhausted_retries(
    tmp_path, server, flags, monkeypatch
):
    publish_revision(server, make_revision("a")[1] | {"train-1.parquet": b"not parquet"})
    with pytest.raises(UserError, match="cannot open the dataset me/typo"):
        run_prepare(tmp_path / "out", "--hf_dataset=me/typo", *flags)
    with pytest.raises(UserError, match="reading me/set failed"):
        run_prepare(tmp_path / "out", "--hf_dataset=me/set", *flags)
    assert not server.delays
    monkeypatch.setattr(read_hub, "RETRY_DELAYS_SECONDS", (0,))
    server.get_fault = lambda path: 503 if "train-1.parquet" in path else None
    with pytest.raises(UserError, match="me/set has been unavailable"):
        run_prepare(tmp_path / "out", "--hf_dataset=me/set", *flags)


def test_resume_never_mixes_revisions(tmp_path, server, flags, monkeypatch):
    args = tmp_path / "out", "--hf_dataset=me/set", *flags
    publish_revision(server, make_revision("old")[1])
    with interrupt_prepare(monkeypatch, commit_count=3):
        run_prepare(*args)
    docs, files = make_revision("new")
    publish_revision(server, files)
    assert read_documents(run_prepare(*args)) == docs
    publish_revision(server, make_revision("newer")[1])
    with pytest.raises(UserError, match="prepared with different file contents"):
        run_prepare(*args)


def test_resume_keeps_shards_after_readme_change(tmp_path, server, flags, monkeypatch):
    args = tmp_path / "out", "--hf_dataset=me/set", *flags
    docs, files = make_revision("a")
    publish_revision(server, files)
    with interrupt_prepare(monkeypatch, commit_count=3):
        run_prepare(*args)
    mtime_ns = (tmp_path / "out/train_000000.bin").stat().st_mtime_ns
    publish_revision(server, files | {"README.md": b"More about this."})
    assert read_documents(run_prepare(*args)) == docs
    assert (tmp_path / "out/train_000000.bin").stat().st_mtime_ns == mtime_ns


def test_hub_sources_call_shard_lazily(server, monkeypatch):
    publish_revision(
        server, {f"train-{i:03}.parquet": to_parquet([f"number {i}"]) for i in range(50)}
    )
    shard, calls = datasets.IterableDataset.shard, []
    monkeypatch.setattr(datasets.IterableDataset, "shard", lambda *x: calls.append(x) or shard(*x))
    sources = read_hub.make_hub_sources("me/set", "", "train", "text")
    assert len(sources) == 50 and list(sources[7].read()) == ["number 7"]
    assert [count for _, count, _ in calls] == [7, 8]  # one group of the 7, then one of its 8 files


def test_prepare_detects_changed_local_directory(tmp_path, flags):
    args = tmp_path / "out", f"--hf_dataset={tmp_path}/set", *flags
    write_files(tmp_path / "set", make_revision("old")[1])
    before = read_dataset_files(run_prepare(*args))
    assert read_dataset_files(run_prepare(*args)) == before
    write_files(tmp_path / "set", make_revision("newer")[1])
    with pytest.raises(UserError, match="prepared with different file contents"):
        run_prepare(*args)


def test_many_data_files_are_each_read_once_in_order(tmp_path, flags):
    names = [f"train-{i:02}" for i in range(11)]  # in groups of 4, 4 and 3
    write_files(tmp_path / "set", {f"{name}.parquet": to_parquet([name]) for name in names})
    dataset = run_prepare(tmp_path / "out", f"--hf_dataset={tmp_path}/set", *flags)
    assert read_documents(dataset) == names


def test_hf_config_and_hf_split_select_files(tmp_path, flags):
    names = "news-a news-b poems-a poems-b".split()
    files = {f"{name}.parquet": to_parquet([name]) for name in names}
    write_files(tmp_path / "set", files | {"README.md": DATASET_CARD})
    args = f"--hf_dataset={tmp_path}/set", *flags
    assert read_documents(run_prepare(tmp_path / "0", *args, "--hf_config=poems")) == ["poems-a"]
    run_prepare(tmp_path / "1", *args, "--hf_config=news", "--hf_split=extra")
    assert read_documents(tmp_path / "1") == ["news-b"]
    with pytest.raises(UserError, match="prepared with different sources"):
        run_prepare(tmp_path / "1", *args, "--hf_config=news")
    with pytest.raises(UserError, match=r"(?s)news.*poems"):
        run_prepare(tmp_path / "2", *args)
    with pytest.raises(UserError, match=r"Bad split: test.*extra"):
        run_prepare(tmp_path / "2", *args, "--hf_config=news", "--hf_split=test")


def test_interrupted_model_download_reports_one_message(server):
    publish_revision(server, {"model.safetensors": bytes(1000)})
    server.truncates_bodies = True
    with pytest.raises(UserError, match=r"model\.safetensors was interrupted"):
        fetch_model_file("me/set", "model.safetensors")
    with pytest.raises(SystemExit, match="error: a download was interrupted"):
        run_command(lambda _: hf_hub_download("me/set", "model.safetensors"))


def test_replaced_tokenizer_file_is_rejected_and_never_cached(tmp_path, monkeypatch):
    original = {
        name: tokenizer.fetch_gpt2_file(name).read_bytes() for name in tokenizer.GPT2_SHA256
    }
    monkeypatch.setattr(tokenizer, "fetch_model_file", lambda _, name: tmp_path / name)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "cache"))
    write_files(tmp_path, original)
    assert tokenizer.load_gpt2_merge_ranks()[b" the"] == 262 and not (tmp_path / "cache").exists()
    for name, content in original.items():
        write_files(tmp_path, {name: content[:-10]})
        with pytest.raises(UserError, match=f"is not GPT-2's {name}"):
            tokenizer.fetch_gpt2_file(name)


def test_token_ranks_match_tiktoken_loader(monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    paths = [str(tokenizer.fetch_gpt2_file(name)) for name in ("merges.txt", "vocab.json")]
    assert tokenizer.load_gpt2_merge_ranks() == data_gym_to_mergeable_bpe_ranks(*paths)
