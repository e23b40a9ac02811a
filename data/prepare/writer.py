"""Assign tokens to the train and val splits. After each shard, save the position to resume from."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import write_json

import xxhash
from tqdm import tqdm

from data.prepare.input_file import Source
from data.prepare.manifest import create_manifest, remove_stale_files, sum_shard_field
from data.prepare.tokenization import CHUNK_LENGTH, Chunk, read_chunks, tokenize_chunks
from data.shards import MANIFEST_FILE, Manifest, ShardWriter, get_manifest_tokenizer, read_hashes
from data.tokenizer import Tokens

BLOOM_FILTER_BITS = 2**28


def write_dataset(
    directory: Path, manifest: Manifest, sources: list[Source], worker_count: int
) -> Manifest:
    write_json(directory / MANIFEST_FILE, manifest)
    remove_stale_files(directory, manifest)
    writer = DatasetWriter(directory, manifest)
    writer.write_sources(sources, worker_count)
    if writer.needs_tail_holdout():
        if writer.has_duplicate_in_tail() and not manifest["one_copy"]:
            print("the text to hold out has a duplicate; restarting with deduplication")
            manifest = create_manifest(manifest["recipe"], manifest["stamps"]) | {"one_copy": True}
            del writer  # free its shard buffers
            return write_dataset(directory, manifest, sources, worker_count)
        writer.move_tail_to_val()
    writer.commit(next=[len(sources), 0], complete=True)
    return manifest


class DatasetWriter:
    def __init__(self, directory: Path, manifest: Manifest) -> None:
        self.directory, self.manifest = directory, manifest
        options = manifest["recipe"]
        self.val_source_count, self.val_fraction = options["val_sources"], options["val_fraction"]
        self.max_tokens, self.shard_tokens = options["max_tokens"], options["shard_tokens"]
        self.tokenizer = get_manifest_tokenizer(manifest)
        self.shards = {split: ShardWriter(self.tokenizer.bos) for split in ("train", "val")}
        self.token_counts = {split: sum_shard_field(manifest, split) for split in self.shards}
        self.train_hashes = BloomFilter(self.iter_saved_hashes("train"))
        self.excluded_hashes = set(self.iter_saved_hashes("val"))  # chunks to skip if they recur
        if manifest["one_copy"]:
            self.excluded_hashes.update(self.iter_saved_hashes("train"))
        self.last_duplicate_end = 0  # an offset in the current train shard
        self.skipped_previous_chunk = False

    def iter_saved_hashes(self, split: str) -> Iterator[int]:
        for entry in self.manifest[split]:
            yield from read_hashes(self.directory / entry["file"])

    def write_sources(self, sources: list[Source], worker_count: int) -> None:
        counts = self.token_counts
        chunks = read_chunks(sources, *self.manifest["next"])
        bar = tqdm(total=self.max_tokens, initial=counts["train"], unit=" tok", unit_scale=True)
        with bar:
            for chunk, tokens in tokenize_chunks(chunks, self.tokenizer, worker_count):
                self.assign_split(chunk, tokens)
                if bar.update(counts["train"] - bar.n):
                    postfix = f"file {chunk.source_index + 1} of {len(sources)}"
                    bar.set_postfix_str(postfix, refresh=False)
                if counts["train"] == self.max_tokens:
                    break
        if not counts["train"] and self.manifest["copies"]:
            raise UserError("every training document is also in --val; omit --val, or change it")
        if not counts["train"] or (self.val_source_count and not counts["val"]):
            raise UserError(f"the {'validation ' if counts['train'] else ''}input has no text")

    def assign_split(self, chunk: Chunk, tokens: Tokens) -> None:
        """Append the `tokens` of `chunk` to one split, unless the chunk is empty or excluded."""
        if not chunk.text:
            self.manifest["skipped"] += 1
            return
        chunk_hash = hash_text(chunk.text)
        is_val_source = chunk.source_index < self.val_source_count
        if chunk_hash in self.excluded_hashes and not is_val_source:
            if chunk.starts_document or not self.skipped_previous_chunk:
                self.manifest["copies"] += 1
            self.skipped_previous_chunk = True
            return
        is_duplicate = chunk_hash in self.train_hashes
        is_val = is_val_source or (not is_duplicate and self.should_hold_out(chunk))
        split = "val" if is_val else "train"
        add_bos = chunk.starts_document or self.skipped_previous_chunk
        self.skipped_previous_chunk = False
        # skipped_previous_chunk is not saved, so no shard may start at a BOS that is due to it.
        if len(self.shards[split].tokens) >= self.shard_tokens and add_bos == chunk.starts_document:
            self.commit(next=[chunk.source_index, chunk.chunk_index])
        if split == "train":
            self.train_hashes.add(chunk_hash)
            if self.max_tokens:
                tokens = tokens[: self.max_tokens - self.token_counts[split] - add_bos]
        if split == "val" or self.manifest["one_copy"]:
            self.excluded_hashes.add(chunk_hash)
        self.shards[split].add_chunk(tokens, add_bos, chunk_hash)
        self.token_counts[split] += len(tokens) + add_bos
        self.manifest["characters"][split] += len(chunk.text)
        if is_duplicate:
            self.manifest["characters"]["repeated"] += len(chunk.text)
            self.last_duplicate_end = len(self.shards["train"].tokens)

    def get_target_val_size(self, character_count: int) -> float:
        """Return the val split's part of a text, in characters so that vocab_size has no effect."""
        if self.val_fraction is None:
            return max(0.0005 * character_count, min(0.05 * character_count, 1_000_000))
        return self.val_fraction * character_count

    def should_hold_out(self, chunk: Chunk) -> bool:
        """Return whether the val split is below its target size and `chunk` is a short document."""
        train_size, val_size = (self.manifest["characters"][split] for split in ("train", "val"))
        if self.val_source_count or val_size >= self.get_target_val_size(train_size + val_size):
            return False
        return chunk.starts_document and len(chunk.text) <= min(CHUNK_LENGTH // 2 - 1, train_size)

    def needs_tail_holdout(self) -> bool:
        """Return whether the val split has at most half its target size, as with a single book."""
        sizes = self.manifest["characters"]
        target_size = self.get_target_val_size(sizes["train"] + sizes["val"] - sizes["repeated"])
        return not self.val_source_count and sizes["val"] <= target_size / 2

    def get_tail_offset(self) -> int:
        """Return the offset, in the current train shard, of the tail to hold out."""
        length = len(self.shards["train"].tokens)
        if self.val_fraction is None:
            return length - min(length // 10, 250_000)
        return length - int(self.val_fraction * length)

    def has_duplicate_in_tail(self) -> bool:
        return self.last_duplicate_end > self.get_tail_offset()

    def move_tail_to_val(self) -> None:
        train, val, offset = self.shards["train"], self.shards["val"], self.get_tail_offset()
        length = len(train.tokens) - offset
        print(f"too few whole documents to hold out; validating on the last {length:,} tokens")
        train.move_tail(offset, val, starts_document=bool(self.token_counts["val"]))

    def commit(self, **progress: Any) -> None:
        """Write the current shards, then the manifest updated with `progress`."""
        for split, shard in self.shards.items():
            if shard.tokens:
                name = f"{split}_{len(self.manifest[split]):06d}.bin"
                self.manifest[split].append(shard.write(self.directory / name))
        self.shards = {split: ShardWriter(self.tokenizer.bos) for split in self.shards}
        self.last_duplicate_end = 0
        self.manifest.update(progress)
        write_json(self.directory / MANIFEST_FILE, self.manifest)


def hash_text(text: str) -> int:
    """Hash `text` without its white space, which differs between file formats and platforms."""
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass").translate(None, b" \t\r\n"))


class BloomFilter:
    """A set of hashes in a fixed 32 MB, with one bit per hash.

    The only cost of a false positive is that the next document is held out instead. The false
    positive rate is 3% after 8M documents.
    """

    def __init__(self, hashes: Iterable[int]) -> None:
        self.bits = bytearray(BLOOM_FILTER_BITS // 8)
        for key in hashes:
            self.add(key)

    def add(self, key: int) -> None:
        self.bits[key % BLOOM_FILTER_BITS // 8] |= 1 << key % 8

    def __contains__(self, key: int) -> bool:
        return bool(self.bits[key % BLOOM_FILTER_BITS // 8] & 1 << key % 8)
