"""Synthetic benchmark inputs, which need neither a network nor a prepared dataset."""

import itertools
import json
from pathlib import Path

from common.files import write_json

import numpy as np

from analyze.metrics import METRICS
from config.parse import list_masked_arms, parse_config
from data.prepare.readers import ReadOptions, read_documents
from data.shards import (
    FORMAT_VERSION,
    HEADER_BYTES,
    MANIFEST_FILE,
    get_index_path,
    make_shard_header,
)
from data.tokenizer import GPT2
from runs.code_version import get_code_version
from runs.run_info import RunInfo


def sample_document_offsets(token_count: int, rng: np.random.RandomState) -> np.ndarray:
    """Return start offsets for log-normal lengths with OpenWebText's mean of 1,130 tokens."""
    lengths = np.maximum(2, rng.lognormal(6.62, 0.9, token_count // 500 + 9)).astype(np.int64)
    ends = lengths.cumsum()
    return np.concatenate([[0], ends[ends < token_count - 1]])


def write_token_files(directory: Path) -> Path:
    """Write Zipf-distributed tokens in nanoGPT's format, which every implementation can read."""
    directory.mkdir()
    rng = np.random.RandomState(0)
    for split, token_count in (("train", 4_000_000), ("val", 100_000)):
        tokens = (GPT2.bos ** rng.random_sample(token_count)).astype(np.uint16) - 1
        tokens[sample_document_offsets(token_count, rng)] = GPT2.bos
        tokens.tofile(directory / f"{split}.bin")
    return directory


def write_sparse_dataset(directory: Path) -> Path:
    """Write 9B tokens in 8M documents, as sparse shard files with real document indexes."""
    directory.mkdir()
    rng, shard_tokens = np.random.RandomState(0), 100_000_000
    shards = []
    for i in range(91):
        path, offsets = directory / f"shard_{i}.bin", sample_document_offsets(shard_tokens, rng)
        with path.open("wb") as file:
            file.write(make_shard_header(shard_tokens))
            file.truncate(HEADER_BYTES + 2 * shard_tokens)
        np.save(get_index_path(path), offsets.astype("<u4"))
        shards.append(
            {"file": path.name, "tokens": shard_tokens, "documents": len(offsets), "crc32": 0}
        )
    write_json(
        directory / MANIFEST_FILE,
        {"format": FORMAT_VERSION, "complete": True, "train": shards[1:], "val": shards[:1]},
    )
    return directory


def write_text_files(directory: Path, source: str, megabytes: int, file_count: int) -> list[str]:
    """Write `file_count` JSON Lines files, `megabytes` in total, repeating `source`'s documents."""
    from pydoc_data.topics import topics

    texts = read_documents(Path(source), ReadOptions()) if source else topics.values()
    documents = itertools.cycle([text for text in texts if isinstance(text, str)])
    # Number the documents, because data.prepare skips duplicates of a validation document.
    lines = (json.dumps({"text": f"{i} {text}"}) + "\n" for i, text in enumerate(documents))
    directory.mkdir()
    for i in range(file_count):
        with (directory / f"{i:03}.jsonl").open("w") as file:
            file_size = 0
            while file_size < megabytes * 1e6 / file_count:
                file_size += file.write(next(lines))
    return sorted(map(str, directory.iterdir()))


def write_synthetic_runs(directory: Path, run_count: int, step_count: int) -> Path:
    """Write runs over arms and seeds, each with random GPT-2 small metrics and 31 evaluations."""
    rng, arms = np.random.RandomState(0), list_masked_arms()
    train_keys = "grad_norm", "lr", "epoch", "tokens_per_sec"
    eval_keys = [key + suffix for key in METRICS for suffix in ["", *(f"/L{i}" for i in range(12))]]
    eval_keys += [f"attn/bos/L{layer}/H{head}" for layer in range(12) for head in range(12)]
    for run_index in range(run_count):
        seed, arm_index = divmod(run_index, len(arms))
        arm = arms[arm_index]
        cfg = parse_config([arm, f"--seed={seed}", f"--max_iters={step_count}"])
        (run_directory := directory / f"{arm}-seed{seed}").mkdir()
        RunInfo(arm, cfg, "random", code=[get_code_version(0)]).write(run_directory)
        with (run_directory / "metrics.jsonl").open("w") as file:
            for step in range(step_count + 1):
                progress = {"iter": step, "tokens": step * 491_520}
                loss = 3 + 8 / (1 + step) + rng.rand() / 9
                values = dict(zip(train_keys, rng.rand(len(train_keys)).tolist(), strict=True))
                print(json.dumps(progress | {"train/loss": loss} | values), file=file)
                if step % max(1, step_count // 30) == 0 or step == step_count:
                    values = dict(zip(eval_keys, rng.rand(len(eval_keys)).tolist(), strict=True))
                    record = progress | {"val/loss": loss, "val/rows": 9} | values
                    print(json.dumps(record), file=file)
    return directory
