"""Datasets that need no preparation: Python's standard library, and a toy task."""

import re
import sysconfig
from pathlib import Path

import numpy as np

from data.tokenizer import NumberTokenizer, Tokenizer, Tokens

TokenizedDataset = tuple[Tokenizer, Tokens, Tokens]  # tokenizer, train split, validation split
STDLIB_PACKAGES = """asyncio collections concurrent/futures email html http importlib json logging
multiprocessing re unittest urllib wsgiref xml/dom xml/etree xml/sax xmlrpc""".split()
TOY_TOKENIZER = NumberTokenizer(65)
TRIGGER_COUNT = 3  # the triggers are tokens 0, 1 and 2, the most frequent
TOY_DOCUMENT_LENGTH = 64  # in tokens, excluding BOS


def build_stdlib_dataset() -> TokenizedDataset:
    """Make a document of each module's docstrings and comments, and hold out every tenth.

    The code itself is excluded: a model of it forms almost no attention sink in a short run.
    """
    root, tokenizer = Path(sysconfig.get_path("stdlib")), Tokenizer(2048)
    paths = list(root.glob("[a-z]*.py"))
    paths += [path for package in STDLIB_PACKAGES for path in (root / package).glob("*.py")]
    documents = []
    for path in sorted(paths):
        matches = re.findall(r'(?s)"""(.*?)"""|#([^\n]*)', path.read_text("utf-8", "replace"))
        words = " ".join(docstring + comment for docstring, comment in matches).split()
        documents.append(np.insert(tokenizer.encode(" ".join(words)), 0, tokenizer.bos))
    train = [document for i, document in enumerate(documents) if i % 10]
    return tokenizer, np.concatenate(train), np.concatenate(documents[::10])


def build_toy_dataset() -> TokenizedDataset:
    train, val = generate_toy_documents(65536, seed=1), generate_toy_documents(2048, seed=2)
    return TOY_TOKENIZER, train, val


def generate_toy_documents(count: int, seed: int) -> Tokens:
    """Generate `count` concatenated documents of Bigram-Backcopy (Guo et al., arXiv 2410.13835).

    It is the smallest task known to form an attention sink. A trigger token is followed by a copy
    of the token before it. Any other token is followed by a sample from a bigram table that does
    not depend on `seed`, so attention is not needed at those positions.
    """
    bos = V = TOY_TOKENIZER.bos  # V: the vocabulary size, excluding BOS
    zipf = 1 / np.arange(1, V + 1)
    # RandomState, unlike numpy's newer generators, guarantees the same stream in every release.
    bigrams = np.random.RandomState(0).dirichlet(20 * zipf / zipf.sum(), size=V + 1)  # (V + 1, V)
    bigrams[bos] = np.where(np.arange(V) < TRIGGER_COUNT, 0, zipf)  # no trigger starts a document
    cdf = bigrams.cumsum(axis=1) / bigrams.sum(axis=1, keepdims=True)
    # Row i is shifted to span (i, i + 1], so that one searchsorted samples from any mix of rows.
    flat_cdf = (cdf + np.arange(V + 1)[:, None]).ravel()

    rng = np.random.RandomState(seed)
    tokens = np.full((TOY_DOCUMENT_LENGTH + 1, count), bos)
    for i in range(1, TOY_DOCUMENT_LENGTH + 1):
        previous = tokens[i - 1]
        flat_index = np.searchsorted(flat_cdf, previous + rng.random_sample(count), "right")
        sampled = (flat_index - previous * V).clip(0, V - 1)
        tokens[i] = np.where(previous < TRIGGER_COUNT, tokens[i - 2], sampled)
    return tokens.T.astype(np.uint16).ravel()


BUILTIN_DATASETS = {"stdlib": build_stdlib_dataset, "toy": build_toy_dataset}
