"""Locate a model's largest activations by token, position, block and dimension."""

from dataclasses import dataclass

import torch
from torch import Tensor

from analyze.output.tables import Table
from analyze.subject import Subject

MAX_OUTLIERS = 8


@dataclass(frozen=True)
class Outlier:
    """A (token, dimension) pair, at the block and position where its `times_usual` is highest."""

    token: str
    block: int
    dim: int
    peak: float  # the absolute activation
    position: int | None = None
    times_usual: float | None = None  # `peak` divided by the block's median per-token maximum
    blocks: str = ""  # the first and last block in which that ratio is at least times_usual / 2
    count: int | None = None  # the number of token positions at which the ratio is that high


def find_largest_outliers(
    subject: Subject, batches: list[Tensor], abs_max: Tensor, dims: Tensor
) -> list[Outlier]:
    """Rank outliers by each token's `abs_max` and its dimension `dims`, both (blocks, tokens)."""
    tokens = torch.cat([x.masked_fill(subject.is_bos(x), -1).flatten() for x in batches]).cpu()
    positions = torch.cat([torch.arange(x.size(1)).repeat(len(x)) for x in batches])
    # Normalize by the block's median, since the last blocks' activations are large at every token.
    ratios = (abs_max / abs_max.median(1, keepdim=True).values).nan_to_num(0)
    outliers: list[Outlier] = []
    while len(outliers) < MAX_OUTLIERS and ratios.max() > 0:
        block, i = divmod(int(ratios.argmax()), ratios.size(1))
        is_same_pair = (tokens == tokens[i]) & (dims == dims[block, i])
        is_large = is_same_pair & (ratios >= ratios[block, i] / 2)
        first, last = is_large[:, i].nonzero()[[0, -1], 0].tolist()
        outlier = Outlier(
            token="BOS" if tokens[i] < 0 else format_token(subject, int(tokens[i])),
            block=block,
            dim=int(dims[block, i]),
            peak=abs_max[block, i].item(),
            position=int(positions[i]),
            times_usual=ratios[block, i].item(),
            blocks=f"{first} to {last}" if last > first else str(first),
            count=int(is_large.any(0).sum()),
        )
        outliers.append(outlier)
        ratios[is_same_pair] = 0
    return outliers


def format_token(subject: Subject, token: int) -> str:
    """Return the quoted text of `token`, or its id if it is an incomplete UTF-8 sequence."""
    text = subject.decode([token])
    return f"token {token}" if "\ufffd" in text else repr(text)


def build_outlier_table(outliers: list[Outlier]) -> Table:
    header = [
        "token",
        "position",
        "dimension",
        "block",
        "peak",
        "times usual",
        "in blocks",
        "places",
    ]
    rows = [
        [x.token, x.position, x.dim, x.block, x.peak, x.times_usual, x.blocks, x.count]
        for x in outliers
    ]
    return [header, *rows]
