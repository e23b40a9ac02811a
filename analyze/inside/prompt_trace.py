"""Measurements of one model on one prompt, cached for use by all the figures."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from analyze.inside.massive_activations import (
    Intervention,
    MassiveActivation,
    compute_alignment,
    compute_sequence_losses,
    find_massive_activation,
    has_additive_residual,
    has_linear_keys,
    run_intervention,
)
from analyze.metrics import sink_metrics
from analyze.subject import Subject
from analyze.trace import BlockTrace, reduce_blocks, trace


@dataclass(frozen=True)
class PromptTrace:
    subject: Subject
    tokens: Tensor  # the prompt, (1, T)
    long_tokens: Tensor  # a longer prompt, to show that the results generalize
    sequences: list[Tensor]  # the data that averages are taken over: a dataset's, or the prompt
    data_description: str  # describes `sequences` in captions
    block: int  # the block and head of the detail figures
    head: int
    dim: int | None = None  # the residual dimension to plot (default: the largest at BOS)
    requested_blocks: tuple[int, ...] = ()  # the blocks to plot (default: see `plotted_blocks`)

    @functools.cached_property
    def blocks(self) -> list[BlockTrace]:
        return trace(self.subject, self.tokens)

    @functools.cached_property
    def massive(self) -> MassiveActivation:
        return find_massive_activation(self.blocks, self.dim)

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        return sink_metrics(
            self.subject, tqdm(self.sequences, "metrics", leave=False, delay=2, disable=None)
        )

    @functools.cached_property
    def intervention(self) -> Intervention:
        return run_intervention(self.subject, self.tokens, self.massive)

    @functools.cached_property
    def alignment(self) -> dict[str, float]:
        """The alignment of non-BOS queries and keys with W_K[dim], from `first_deep_block` on."""
        sums = torch.zeros(4, dtype=torch.float64)
        reduce = functools.partial(compute_alignment, self.subject, massive=self.massive)
        for sequence in tqdm(self.sequences, "alignment", leave=False, delay=2, disable=None):
            for cosines in reduce_blocks(self.subject, sequence, reduce)[self.first_deep_block :]:
                q, k = cosines["queries"], cosines["keys"]
                sums += torch.tensor([q.numel(), (q > 0).sum(), q.sum(), (k < 0).sum()])
        names = ("queries_positive", "query_cosine", "keys_negative")
        return dict(zip(names, (sums[1:] / sums[0]).tolist(), strict=True))

    # Each check returns the reason to skip the figures that assume its property, or None.
    def check_attention_norm(self) -> str | None:
        if self.subject.family.attn_norm:
            return None
        return "this model's attention reads the residual stream without a norm"

    def check_linear_keys(self) -> str | None:
        if has_linear_keys(self.subject, self.blocks):
            return self.check_attention_norm()
        return (
            "this model's keys are not a linear map of the attention's input, as with QK norm, so "
            "W_K[dim] does not determine the change in the BOS key"
        )

    def check_additive_residual(self) -> str | None:
        if has_additive_residual(self.blocks):
            return None
        return "this model's block output is not the sum of its input, attention and MLP outputs"

    @property
    def first_deep_block(self) -> int:
        """The first of the last two thirds of the blocks: the post's "from layer 4 on"."""
        return len(self.subject.blocks) // 3

    @property
    def example_positions(self) -> tuple[int, int]:
        """Two non-BOS positions: the post's 5 and 9, if the prompt is long enough."""
        last = self.tokens.size(1) - 1
        return min(5, last - 1), min(9, last)

    @property
    def token_labels(self) -> list[str]:
        texts = (self.subject.decode([token]) for token in self.tokens[0, 1:].tolist())
        return ["BOS", *(text.strip()[:12] or repr(text)[1:-1] for text in texts)]

    @property
    def plotted_blocks(self) -> list[int]:
        """The blocks with a panel: by default the first, `creator_block`, `block` and the last."""
        last = len(self.blocks) - 1
        candidates = dict.fromkeys([0, self.massive.creator_block, self.block, last, *range(last)])
        return sorted(self.requested_blocks or list(candidates)[:4])

    def select_plotted(self, values: Iterable[Any]) -> dict[int, Any]:
        """Return the per-block `values` of `plotted_blocks`, keyed by block index."""
        return {block: value for block, value in enumerate(values) if block in self.plotted_blocks}

    def get_metric_by_block(self, key: str) -> list[float]:
        return [self.metrics[f"{key}/L{i}"] for i in range(len(self.blocks))]

    def build_summary(self) -> dict[str, Any]:
        alignment = {} if self.check_linear_keys() else self.alignment
        loss = compute_sequence_losses(self.subject.logits(self.tokens), self.tokens)
        return (
            self.metrics
            | {f"alignment/{name}": value for name, value in alignment.items()}
            | {
                "massive_dims": self.massive.dims,
                "massive_by_threshold": self.massive.exceeds_threshold,
                "creator_block": self.massive.creator_block,
                "prompt_loss": loss.item(),
            }
        )
