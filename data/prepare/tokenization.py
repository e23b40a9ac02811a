"""Convert sources to an ordered token stream, with one reader and a pool of tokenizer processes."""

import itertools
import multiprocessing
import os
import re
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from data.prepare.input_file import Document, Source, check_record_length
from data.tokenizer import Tokenizer, Tokens

CHUNK_LENGTH = 2**20  # a longer document is tokenized in chunks of about this many characters
WORD_END = re.compile(r"\S(?=[ \n])")  # no token spans this boundary
BATCH_LENGTH = 2**19  # characters per worker task


class Chunk(NamedTuple):
    """A whole document, or one segment of a long document."""

    source_index: int
    chunk_index: int  # within its source
    starts_document: bool
    text: str  # "" represents an empty document


def read_chunks(sources: list[Source], start_source: int, start_chunk: int) -> Iterator[Chunk]:
    """Yield the chunks of `sources`, from chunk `start_chunk` of source `start_source` onward."""
    for source_index, source in enumerate(sources[start_source:], start_source):
        chunk_indexes = itertools.count()
        for document in source.read():
            texts = iter(split_into_chunks(document, source.name))
            for i, text in enumerate(itertools.chain([next(texts, "")], texts)):
                chunk_index = next(chunk_indexes)
                if chunk_index >= start_chunk or source_index > start_source:
                    yield Chunk(source_index, chunk_index, i == 0, text)


def split_into_chunks(document: Document, source_name: str) -> Iterable[str]:
    """Split `document` without changing its tokenization. An empty document has no chunks."""
    if isinstance(document, str):
        check_record_length(len(document), source_name)
        if len(document) <= CHUNK_LENGTH:
            return [document] if document else []
        parts = (document[i : i + CHUNK_LENGTH] for i in range(0, len(document), CHUNK_LENGTH))
        return split_at_word_ends(parts, source_name)
    return split_at_word_ends(document or [], source_name)


def split_at_word_ends(parts: Iterable[str], source_name: str) -> Iterator[str]:
    """Regroup `parts` into chunks that depend only on the text, so duplicates have equal chunks."""
    buffer, search_start = "", CHUNK_LENGTH
    for part in parts:
        buffer += part
        while match := WORD_END.search(buffer, search_start):
            yield buffer[: match.end()]
            buffer, search_start = buffer[match.end() :], CHUNK_LENGTH
        search_start = max(CHUNK_LENGTH, len(buffer) - 1)
        check_record_length(len(buffer), f"{source_name}, in text without a space")
    if buffer:
        yield buffer


def tokenize_chunks(
    chunks: Iterable[Chunk], tokenizer: Tokenizer, worker_count: int
) -> Iterator[tuple[Chunk, Tokens]]:
    """Yield each of `chunks` with its tokens, in order, with a bounded number of pending batches.

    Workers are processes: tiktoken releases the GIL, but threads contend for its regex's memory.
    """
    pending: deque[tuple[list[Chunk], Future[tuple[Tokens, list[int]]]]] = deque()
    max_pending = 8 + 3 * worker_count  # keeps the workers busy during a shard write

    def collect_oldest_batch() -> Iterator[tuple[Chunk, Tokens]]:
        batch, future = pending.popleft()
        tokens, end_offsets = future.result()
        spans = itertools.pairwise([0, *end_offsets])
        return zip(batch, (tokens[start:end] for start, end in spans), strict=True)

    with ProcessPoolExecutor(worker_count, initializer=init_worker) as pool:
        for batch in iter_batches(chunks):
            texts = [chunk.text for chunk in batch]
            pending.append((batch, pool.submit(encode_batch, tokenizer, texts)))
            while pending and (pending[0][1].done() or len(pending) > max_pending):
                yield from collect_oldest_batch()
        while pending:
            yield from collect_oldest_batch()


def iter_batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    batch, length = [], 0
    for chunk in chunks:
        batch.append(chunk)
        length += len(chunk.text) + 64  # the overhead bounds the size of a batch of tiny chunks
        if length >= BATCH_LENGTH:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


def encode_batch(tokenizer: Tokenizer, texts: list[str]) -> tuple[Tokens, list[int]]:
    """Return one array of tokens, which is faster to send than many, and each text's end offset."""
    encoded = [tokenizer.encode(text) for text in texts]
    return np.concatenate(encoded), list(itertools.accumulate(map(len, encoded)))


def init_worker() -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent does, even on SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent

    def terminate_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=terminate_with_parent, daemon=True).start()
