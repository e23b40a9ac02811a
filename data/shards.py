"""The shard format, which is llm.c's: a header of 256 int32 values, then uint16 tokens.

data.prepare writes two sidecar files for each shard: NAME.idx.npy, the offsets of its BOS tokens,
and NAME.hashes.npy, the hashes of its chunks, which is deleted once the dataset is complete.
"""

import bisect
import mmap
import zlib
from array import array
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import check_format, read_json, write_atomically

import numpy as np

from data.tokenizer import GPT2, Tokenizer, Tokens, get_tokenizer

FORMAT_VERSION = 1  # of the manifest and the index files
MANIFEST_FILE = "manifest.json"
SHARD_MAGIC, SHARD_VERSION, HEADER_BYTES = 20240520, 1, 1024
LLAMA3_MAGIC = 20240801
Manifest = dict[str, Any]


def read_manifest(directory: Path) -> Manifest | None:
    path = directory / MANIFEST_FILE
    if not path.exists():
        return None
    manifest = read_json(path)
    check_format(manifest.get("format"), FORMAT_VERSION, path)
    return manifest


def get_manifest_tokenizer(manifest: Manifest) -> Tokenizer:
    return get_tokenizer(manifest.get("vocab_size", GPT2.vocab_size))


def get_index_path(shard_path: Path) -> Path:
    return shard_path.with_suffix(".idx.npy")


def get_hashes_path(shard_path: Path) -> Path:
    return shard_path.with_suffix(".hashes.npy")


def read_hashes(shard_path: Path) -> list[int]:
    path = get_hashes_path(shard_path)
    try:
        return np.load(path).tolist()
    except (OSError, ValueError, EOFError):
        raise UserError(
            f"{path} is missing or corrupt; delete its directory and prepare the dataset again"
        ) from None


def make_shard_header(token_count: int) -> bytes:
    header = np.array([SHARD_MAGIC, SHARD_VERSION, token_count], "<i4")
    return header.tobytes().ljust(HEADER_BYTES, b"\0")


def read_shard(path: Path) -> Tokens:
    """Memory-map the tokens of a shard, or of nanoGPT's headerless train.bin or val.bin."""
    file_size = path.stat().st_size
    header = np.fromfile(path, "<i4", count=3).tolist()  # magic, version, token count
    has_header = header[:1] == [SHARD_MAGIC]
    if header[:1] == [LLAMA3_MAGIC] or (has_header and header[1:2] != [SHARD_VERSION]):
        raise UserError(f"{path} is not a shard of GPT-2 tokens")
    offset = HEADER_BYTES if has_header else 0
    if file_size % 2 or (has_header and header[2:] != [(file_size - offset) // 2]):
        raise UserError(f"{path} is truncated or corrupt; prepare or copy it again")
    if not has_header and has_wide_tokens(path):
        raise UserError(
            f"{path} contains 32- or 64-bit tokens, but uint16 is required. If they are GPT-2 "
            "tokens, convert it: np.fromfile(OLD, np.uint32).astype(np.uint16).tofile(NEW)"
        )
    if file_size == offset:
        return np.empty(0, np.uint16)
    with path.open("rb") as file:
        return np.frombuffer(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "<u2", offset=offset
        )


def has_wide_tokens(path: Path) -> bool:
    """Detect 32- or 64-bit ids: read as uint16, every second value is high bits, and near 0."""
    head = np.fromfile(path, "<u2", count=2**14)
    return len(head) >= 32 and bool(head[1::2].max() < 8 <= head[::2].max())


def prefetch_tokens(tokens: Tokens, start: int, length: int) -> None:
    """Ask the kernel to load `length` tokens from `start`. A page fault would read far more."""
    mapping = getattr(tokens.base, "obj", None)
    if isinstance(mapping, mmap.mmap):
        byte_offset = len(mapping) - tokens.nbytes + 2 * start
        page_offset = byte_offset % mmap.PAGESIZE
        mapping.madvise(mmap.MADV_WILLNEED, byte_offset - page_offset, page_offset + 2 * length)


class ShardWriter:
    """An in-memory buffer for one shard, so that the shard is written atomically."""

    def __init__(self, bos: int) -> None:
        self.bos = bos
        self.tokens = array("H")
        self.bos_offsets = array("I")
        self.hashes = array("Q")

    def add_chunk(self, tokens: Tokens, starts_document: bool, chunk_hash: int) -> None:
        self.hashes.append(chunk_hash)
        if starts_document:
            self.bos_offsets.append(len(self.tokens))
            self.tokens.append(self.bos)
        self.tokens.frombytes(tokens.data.cast("B"))

    def move_tail(self, offset: int, destination: "ShardWriter", starts_document: bool) -> None:
        """Move `tokens[offset:]` to the end of `destination`, BOS-prefixed if `starts_document`."""
        tail = self.tokens[offset:]
        if starts_document and tail and tail[0] != self.bos:
            tail.insert(0, self.bos)
        bos_offsets = np.flatnonzero(np.array(tail) == self.bos) + len(destination.tokens)
        destination.bos_offsets.extend(bos_offsets.tolist())
        destination.tokens.extend(tail)
        del self.tokens[offset:], self.bos_offsets[bisect.bisect_left(self.bos_offsets, offset) :]

    def write(self, path: Path) -> dict[str, Any]:
        """Write the shard and its sidecar files, and return its manifest entry."""
        with write_atomically(get_index_path(path)) as file:
            np.save(file, np.array(self.bos_offsets, "<u4"))
        with write_atomically(get_hashes_path(path)) as file:
            np.save(file, np.array(self.hashes, "<u8"))
        with write_atomically(path) as file:
            file.write(make_shard_header(len(self.tokens)))
            file.write(self.tokens)
        return {
            "file": path.name,
            "tokens": len(self.tokens),
            "documents": len(self.bos_offsets),
            "crc32": zlib.crc32(self.tokens),
        }
