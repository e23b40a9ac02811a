"""A dataset opened for reading: one from data.prepare, nanoGPT or llm.c, or a built-in one."""

import functools
import hashlib
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from common.errors import UserError
from common.files import write_atomically

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from data.builtin_datasets import BUILTIN_DATASETS
from data.shards import (
    MANIFEST_FILE,
    Manifest,
    get_index_path,
    get_manifest_tokenizer,
    prefetch_tokens,
    read_manifest,
    read_shard,
)
from data.tokenizer import GPT2, Tokenizer, Tokens

Positions = NDArray[np.int64]
SCAN_CHUNK_TOKENS = 2**26  # searched for BOS at a time; a larger shard's index is cached
VOCABULARY_SAMPLE_TOKENS = 2**22


@dataclass(frozen=True)
class Shard:
    path: Path
    tokens: Tokens
    document_count: int | None = None  # known if data.prepare wrote the shard and its index
    crc32: int | None = None


class Split:
    """Concatenated shards, as one circular array of tokens.

    Wrapping around puts a BOS after the last document too, and makes nanoGPT's end-of-text token
    after each document equivalent to a BOS before it.
    """

    def __init__(self, name: str, shards: list[Shard], tokenizer: Tokenizer) -> None:
        self.name, self.tokenizer = name, tokenizer
        self.shards = [shard for shard in shards if len(shard.tokens)]
        self.offsets = np.cumsum([0] + [len(shard.tokens) for shard in self.shards])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def read(self, starts: Positions, length: int, force_bos: bool = False) -> Tokens:
        """Return `length` tokens from each of `starts`, as (len(starts), length).

        `force_bos` replaces each sequence's first token by BOS, which changes none of its targets.
        """
        sequences = np.empty((len(starts), length), np.uint16)
        shard_indices = np.searchsorted(self.offsets, starts, "right") - 1
        offsets = starts - self.offsets[shard_indices]
        locations = list(zip(shard_indices.tolist(), offsets.tolist(), strict=True))
        for i, offset in locations:
            prefetch_tokens(self.shards[i].tokens, offset, length)
        for unfilled, (i, offset) in zip(sequences, locations, strict=True):
            while len(unfilled):
                chunk = self.shards[i].tokens[offset : offset + len(unfilled)]
                unfilled[: len(chunk)] = chunk
                unfilled, i, offset = unfilled[len(chunk) :], (i + 1) % len(self.shards), 0
        if sequences.max(initial=0) >= self.tokenizer.vocab_size:
            raise UserError(
                f"{self.name} holds token id {sequences.max()}, beyond the vocabulary of "
                f"{self.tokenizer.vocab_size}; it is corrupt or was made with another tokenizer"
            )
        if force_bos:
            sequences[:, 0] = self.tokenizer.bos
        return sequences

    @functools.cached_property
    def document_starts(self) -> Positions:
        """The position of each BOS, in document order."""
        indexes = [find_bos_positions(shard, self.tokenizer.bos) for shard in self.shards]
        starts = np.concatenate(
            [x + offset for x, offset in zip(indexes, self.offsets[:-1], strict=True)]
        )
        if len(starts) and starts[-1] == len(self) - 1:  # that BOS begins the first document
            return np.roll(starts, 1)
        return starts

    def find_sequence_starts(self, block_size: int, keep_tails: bool) -> Positions:
        """Return each document's start and, with `keep_tails`, each `block_size` tokens into it."""
        starts = np.sort(self.document_starts, kind="stable")
        if not len(starts):
            starts = np.zeros(1, np.int64)  # text with no BOS is one document
        if not keep_tails:
            return starts
        lengths = np.diff(starts, append=starts[0] + len(self)) - 1  # without BOS
        counts = np.maximum(1, -(-lengths // block_size))  # of sequences in each document
        index_in_document = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        return (np.repeat(starts, counts) + index_in_document * block_size) % len(self)

    def require_one_sequence(self, block_size: int) -> None:
        if len(self) <= block_size:
            raise UserError(
                f"{self.name} has {len(self)} tokens, and one sequence needs {block_size + 1}; "
                "lower block_size, or prepare more text (--val and --val_fraction set the val "
                "split)"
            )


@dataclass(frozen=True)
class Corpus:
    name: str  # the value of --dataset
    train: Split
    val: Split
    tokenizer: Tokenizer

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every shard's size, its checksum if recorded, and a sample of its tokens."""
        digest = hashlib.sha256()
        for shard in self.train.shards + self.val.shards:
            size = len(shard.tokens)
            digest.update(f"{size} {shard.crc32}".encode())
            stride, length = (size // 16, 2048) if size > 2**22 else (size, size)
            for start in range(0, size, stride):
                prefetch_tokens(shard.tokens, start, length)
                digest.update(shard.tokens[start : start + length].data)
        return digest.hexdigest()[:16]


def get_dataset_directory(dataset: str) -> Path:
    """Resolve a bare name under data/, unless only the working directory has such shards."""
    path = Path(dataset).expanduser()
    is_path = os.sep in dataset or dataset in (".", "..")
    is_in_working_directory = not ("data" / path).is_dir() and any(path.glob("*.bin"))
    return path if is_path or is_in_working_directory else "data" / path


def open_corpus(dataset: str) -> Corpus:
    directory = get_dataset_directory(dataset)
    if dataset == "toy" or (dataset in BUILTIN_DATASETS and not directory.is_dir()):
        tokenizer, *token_arrays = BUILTIN_DATASETS[dataset]()
        train, val = ([Shard(Path(dataset), tokens)] for tokens in token_arrays)
    elif manifest := read_manifest(directory):
        tokenizer = get_manifest_tokenizer(manifest)
        train, val = (load_prepared_shards(directory, manifest, x) for x in ("train", "val"))
    else:
        tokenizer = GPT2
        train, val = (load_external_shards(directory, split) for split in ("train", "val"))
        require_gpt2_tokens(train[:1] + val[:1])
    if not train and not val:
        arguments = shlex.quote(dataset) + ("" if dataset == "openwebtext" else " FILE...")
        raise UserError(
            f"no prepared data in {directory}. Run `python -m data.prepare {arguments}`, or add "
            "the laptop overlay, whose text is built in"
        )
    return Corpus(
        dataset,
        Split(f"the train split of {dataset}", train, tokenizer),
        Split(f"the val split of {dataset}", val, tokenizer),
        tokenizer,
    )


def load_prepared_shards(directory: Path, manifest: Manifest, split: str) -> list[Shard]:
    if not manifest["complete"]:
        raise UserError(f"{directory} is only partly prepared; run its prepare command again")
    shards = []
    for entry in manifest[split]:
        path = directory / entry["file"]
        shards.append(Shard(path, read_shard(path), entry["documents"], entry["crc32"]))
        if len(shards[-1].tokens) != entry["tokens"]:
            raise UserError(f"{path} is not the shard that {MANIFEST_FILE} lists; prepare it again")
    return shards


def load_external_shards(directory: Path, split: str) -> list[Shard]:
    """Load nanoGPT's train.bin or val.bin, or shards named like fineweb_train_000001.bin."""
    if (directory / "meta.pkl").exists():
        raise UserError(
            f"{directory} has its own tokenizer (meta.pkl), and this trainer reads GPT-2's tokens; "
            f"prepare its text with `python -m data.prepare NAME FILE`"
        )
    pattern = re.compile(rf"([^.].*_)?{split}(_\d+)?")
    paths = [path for path in sorted(directory.glob("*.bin")) if pattern.fullmatch(path.stem)]
    return [Shard(path, read_shard(path)) for path in paths]


def require_gpt2_tokens(shards: list[Shard]) -> None:
    """Reject external `shards` whose first tokens show that another tokenizer made them."""
    samples = [shard.tokens[:VOCABULARY_SAMPLE_TOKENS] for shard in shards]
    if not samples or any((sample == GPT2.bos).any() for sample in samples):
        return
    # llm.c's format always has BOS. nanoGPT's may have none, but any text has some of GPT-2's ids
    # above 2**15, and a smaller tokenizer has none.
    has_header = shards[0].path.stat().st_size > shards[0].tokens.nbytes
    max_id = samples[0].max(initial=0)
    if has_header or (len(samples[0]) >= 4096 and max_id < 2**15):
        raise UserError(
            f"{shards[0].path} was not made with GPT-2's tokenizer: its first tokens have ids up "
            f"to {max_id}, and no {GPT2.bos} between documents. Prepare its text with "
            "`python -m data.prepare NAME FILE`"
        )


def find_bos_positions(shard: Shard, bos: int) -> Positions:
    """Read them from the shard's index file, or scan its tokens. A long scan is cached."""
    if shard.document_count is not None:
        with suppress(OSError, ValueError, EOFError):  # the scan below replaces a missing index
            if len(index := np.load(get_index_path(shard.path))) == shard.document_count:
                return index.astype(np.int64)
    if len(shard.tokens) <= SCAN_CHUNK_TOKENS:
        return np.flatnonzero(shard.tokens == bos)
    stat = shard.path.stat()
    key = hashlib.sha256(f"{shard.path.resolve()!r} {stat.st_size} {stat.st_mtime_ns}".encode())
    cache_root = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    cache_path = cache_root / "bos-override" / f"{key.hexdigest()[:32]}.npy"
    if cache_path.exists():
        return np.load(cache_path)
    offsets = range(0, len(shard.tokens), SCAN_CHUNK_TOKENS)
    positions = np.concatenate(
        [
            np.flatnonzero(shard.tokens[offset : offset + SCAN_CHUNK_TOKENS] == bos) + offset
            for offset in tqdm(offsets, f"indexing {shard.path.name}", delay=1, disable=None)
        ]
    )
    with suppress(OSError):  # a read-only cache costs only another scan
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(cache_path) as file:
            np.save(file, positions)
    return positions
