"""The sequences on which a model is scored, in training and in the analyses alike."""

import functools
import hashlib
from dataclasses import dataclass

import numpy as np

from config.schema import ValSampling
from data.corpus import Corpus, Positions, Split
from data.tokenizer import Tokenizer, Tokens


@dataclass(frozen=True, eq=False)
class EvaluationSet:
    token_ids: Tokens  # (sequences, block_size + 1): the inputs and their targets
    tokenizer: Tokenizer
    dataset: str  # the value of --dataset
    dataset_fingerprint: str

    @functools.cached_property
    def digest(self) -> str:
        """A hash of `token_ids`, under which scores on them are stored."""
        return hashlib.sha256(repr(self.token_ids.tolist()).encode()).hexdigest()[:6]


def load_evaluation_set(
    corpus: Corpus,
    count: int,
    block_size: int,
    force_bos: bool = True,
    sampling: ValSampling = "spread",
    split_name: str = "val",
) -> EvaluationSet:
    """Read up to `count` sequences. With `force_bos`, the first input of each is BOS."""
    split: Split = getattr(corpus, split_name)
    split.require_one_sequence(block_size)
    choose_starts = choose_spread_starts if sampling == "spread" else choose_leading_starts
    token_ids = split.read(choose_starts(split, count, block_size), block_size + 1, force_bos)
    return EvaluationSet(token_ids, corpus.tokenizer, corpus.name, corpus.fingerprint)


def choose_spread_starts(split: Split, count: int, block_size: int) -> Positions:
    """Return up to `count` of training's sequence starts, such that no target occurs twice.

    Every prefix of the result is spread over the split, so a smaller `count` gives a subset.
    """
    candidates = np.sort(split.find_sequence_starts(block_size, keep_tails=True))
    candidates = candidates[candidates + block_size < candidates[0] + len(split)]
    successors = np.searchsorted(candidates, candidates + block_size).tolist()
    disjoint = [0]
    while successors[disjoint[-1]] < len(candidates):
        disjoint.append(successors[disjoint[-1]])
    fractions = np.zeros(1)  # the van der Corput sequence: 0, 1/2, 1/4, 3/4, 1/8, ...
    while len(fractions) < len(disjoint):
        fractions = np.concatenate([fractions, fractions + 0.5 / len(fractions)])
    order = list(dict.fromkeys((fractions * len(disjoint)).astype(int).tolist()))
    return candidates[disjoint][order[:count]]


def choose_leading_starts(split: Split, count: int, block_size: int) -> Positions:
    """Return the starts of the first `count` documents, or fixed windows if there is no BOS.

    If there are too few documents, and most tokens lie beyond the first `block_size` of their
    document, as in a book, evenly spaced continuations make up the number. A sequence continues
    into the next documents, so targets may repeat.
    """
    starts = split.document_starts
    if not len(starts):
        return np.arange(0, len(split) - block_size, block_size)[:count]
    lengths = np.diff(np.sort(starts), append=starts.min() + len(split))
    if len(starts) < count and np.minimum(lengths, block_size).sum() < len(split) / 2:
        continuations = np.setdiff1d(split.find_sequence_starts(block_size, True), starts)
        extra_count = min(len(continuations), count - len(starts))
        indices = np.linspace(len(continuations) - 1, 0, extra_count).round().astype(int)
        starts = np.concatenate([starts, continuations[np.sort(indices)]])
    return starts[:count]
