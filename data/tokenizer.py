"""GPT-2's BPE tokenizer, optionally truncated to its first merges, and the toy task's tokenizer."""

import functools
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from common.errors import UserError
from common.hub import fetch_model_file

import numpy as np
import tiktoken
from numpy.typing import NDArray

Tokens = NDArray[np.uint16]
END_OF_TEXT = "<|endoftext|>"  # the text form of BOS
GPT2_SHA256 = {
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
}

# GPT-2's pre-tokenization regex. Grouping the alternatives that need no lookahead lets tiktoken
# match them in one step, 25% faster. The bound on a whitespace run prevents a regex stack overflow.
PRETOKENIZE_PATTERN = (
    r"(?:'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)|\s{1,65536}(?!\S)|\s"
)


@dataclass(frozen=True)
class Tokenizer:
    """GPT-2's first `vocab_size - 1` tokens, which can encode any text, followed by BOS."""

    vocab_size: int

    @property
    def bos(self) -> int:
        return self.vocab_size - 1

    def encode(self, text: str) -> Tokens:
        """Tokenize `text`, treating a literal <|endoftext|> as ordinary text."""
        try:
            tokens = load_gpt2_encoding(self.bos).encode_to_numpy(text, disallowed_special=())
        except UnicodeEncodeError:  # a lone surrogate
            return self.encode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        return tokens.astype(np.uint16)

    def load_vocabulary(self) -> dict[str, int]:
        """Return each token's id, with the token spelled as in Hugging Face's vocab.json."""
        vocab = json.loads(fetch_gpt2_file("vocab.json").read_bytes())
        return {token: i for token, i in vocab.items() if i < self.bos} | {END_OF_TEXT: self.bos}

    def to_bytes(self, tokens: Iterable[int]) -> bytes:
        return load_gpt2_encoding(self.bos).decode_bytes(list(tokens))

    def decode(self, tokens: Iterable[int]) -> str:
        return self.to_bytes(tokens).decode(errors="replace")


class NumberTokenizer(Tokenizer):
    """The toy task's tokenizer, whose text is token ids separated by whitespace."""

    def encode(self, text: str) -> Tokens:
        if not all(word.isdecimal() and int(word) < self.bos for word in text.split()):
            raise UserError(
                f"this model's input must be numbers from 0 to {self.bos - 1}, as in '5 0 5 12'"
            )
        return np.array([int(word) for word in text.split()], np.uint16)

    def to_bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join(b"<BOS> " if token == self.bos else b"%d " % token for token in tokens)


GPT2 = Tokenizer(50257)


def get_tokenizer(vocab_size: int) -> Tokenizer:
    """Return the tokenizer for `vocab_size`. Any excess over GPT-2's vocabulary is padding."""
    if vocab_size <= 256:  # too small for the 256 byte tokens and BOS
        return NumberTokenizer(vocab_size)
    return Tokenizer(min(vocab_size, GPT2.vocab_size))


def fetch_gpt2_file(name: str) -> Path:
    """Fetch and verify a tokenizer file from the Hub, since many clusters block tiktoken's host."""
    path = fetch_model_file("openai-community/gpt2", name)
    if not path or hashlib.sha256(path.read_bytes()).hexdigest() != GPT2_SHA256[name]:
        raise UserError(
            f"{path or name} is not GPT-2's {name}; download it again with "
            f"`hf download openai-community/gpt2 {name} --force-download`"
        )
    return path


def load_gpt2_merge_ranks() -> dict[bytes, int]:
    """Return a mapping from each token's bytes to its id, which is also its merge rank.

    tiktoken's own loader is avoided: it caches files by path in the shared temporary directory.
    """
    vocab = json.loads(fetch_gpt2_file("vocab.json").read_bytes())
    # vocab.json writes the n-th unprintable byte as chr(256 + n), and any other byte as itself.
    unprintable = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    byte_decoder = dict(enumerate(unprintable, 256))
    del vocab[END_OF_TEXT]
    return {token.translate(byte_decoder).encode("latin-1"): rank for token, rank in vocab.items()}


@functools.cache
def load_gpt2_encoding(bos: int) -> tiktoken.Encoding:
    ranks = {token: rank for token, rank in load_gpt2_merge_ranks().items() if rank < bos}
    return tiktoken.Encoding(
        "gpt2",
        pat_str=PRETOKENIZE_PATTERN,
        mergeable_ranks=ranks,
        special_tokens={END_OF_TEXT: bos},
    )
