"""Stream a Hugging Face dataset, retrying through Hub outages."""

import functools
import hashlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from common.errors import UserError, is_network_error, iter_causes

import numpy as np
from tqdm import tqdm

from data.prepare.input_file import (
    Document,
    Source,
    extract_text,
    find_column,
    get_file_fingerprint,
)

RETRY_DELAYS_SECONDS = (5, 15, 30, 60, 120, *[300] * 72)  # six hours in total


def make_hub_sources(name: str, config_name: str, split: str, column: str) -> list[Source]:
    """Return one source per data file, all at the revision that `datasets` pins when it opens."""
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    for failure_count in itertools.count():
        try:
            builder = datasets.load_dataset_builder(name, config_name or None)
            dataset = builder.as_streaming_dataset(split)
            fingerprint = compute_data_files_fingerprint(builder)
            break
        except Exception as error:
            # A connection error this early is not retried: the machine is probably offline.
            if not any(map(is_transient_http_error, iter_causes(error))):
                raise UserError(f"cannot open the dataset {name}: {error}") from None
            wait_before_retry(name, error, failure_count)
    readers = make_shard_readers(dataset, name, column)
    return [
        Source(f"{name} {config_name} {split} {i}", fingerprint, reader)
        for i, reader in enumerate(readers)
    ]


def make_shard_readers(
    dataset: Any, name: str, column: str
) -> list[Callable[[], Iterator[Document]]]:
    """Return a reader for each data file of `dataset`, in order.

    shard() iterates over all the files, so it is called lazily, and in two levels.
    """
    group_count = math.isqrt(dataset.num_shards)
    get_group = functools.cache(lambda index: dataset.shard(group_count, index))

    def read_shard(group_index: int, index: int) -> Iterator[Document]:
        group = get_group(group_index)
        return read_with_retry(group.shard(group.num_shards, index), name, column)

    # Like shard(), array_split gives the remainder to the first groups.
    groups = np.array_split(range(dataset.num_shards), group_count)
    return [
        functools.partial(read_shard, group_index, index)
        for group_index, group in enumerate(groups)
        for index in range(len(group))
    ]


def compute_data_files_fingerprint(builder: Any) -> str:
    """Hash the identities of the data files. The revision would also change with the README."""
    import datasets
    from huggingface_hub import HfFileSystem

    if not builder.config.data_files:  # a cached copy, whose directory is named by its revision
        return Path(builder.cache_dir).name
    filesystem = HfFileSystem(endpoint=datasets.config.HF_ENDPOINT, token=None)
    digest = hashlib.sha256()

    @functools.cache  # a query per file would search the whole directory listing each time
    def list_blob_ids(directory: str) -> dict[str, str]:
        entries: list[Any] = filesystem.ls(directory)
        return {Path(entry["name"]).name: entry.get("blob_id") for entry in entries}

    for split, files in builder.config.data_files.items():
        for file, origin in zip(files, files.origin_metadata, strict=True):
            if file.startswith("hf://datasets/"):
                identity = list_blob_ids(file.rpartition("/")[0])[Path(file).name]
            else:
                identity = get_file_fingerprint(Path(file)) if os.path.isfile(file) else origin
            digest.update(f"{split} {Path(file).name} {identity}\n".encode())
    return digest.hexdigest()[:16]


def read_with_retry(shard: Any, name: str, column: str) -> Iterator[Document]:
    """Yield the documents of `shard`. After an outage, reread it and skip those already yielded."""
    yielded_count = failure_count = 0
    while True:
        try:
            for text in itertools.islice(iter_texts(shard, name, column), yielded_count, None):
                yielded_count, failure_count = yielded_count + 1, 0
                yield text
            return
        except UserError:
            raise
        except Exception as error:  # from the network, or from any parser that `datasets` uses
            if not (
                is_network_error(error) or any(map(is_transient_http_error, iter_causes(error)))
            ):
                raise UserError(f"reading {name} failed: {error}; run again to resume") from None
            wait_before_retry(name, error, failure_count)
            failure_count += 1


def iter_texts(shard: Any, name: str, column: str) -> Iterator[Document]:
    for batch in shard.iter(256):
        key = find_column(batch, column, name)
        yield from (extract_text(text, key, name) for text in batch[key])


def is_transient_http_error(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status in (408, 429) or status >= 500


def wait_before_retry(name: str, error: Exception, failure_count: int) -> None:
    if failure_count == len(RETRY_DELAYS_SECONDS):
        raise UserError(f"{name} has been unavailable for hours: {error}; run again to resume")
    reason, delay = str(error).partition("\n")[0], RETRY_DELAYS_SECONDS[failure_count]
    tqdm.write(f"{name} is unavailable on the Hub ({reason}); retrying in {delay} s")
    time.sleep(delay)
