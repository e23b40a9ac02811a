"""Measure one model's loss under each stress condition, its metrics and its outliers."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from analyze.inside.massive_activations import is_massive
from analyze.inside.outliers import Outlier, find_largest_outliers
from analyze.inside.stress import CONDITIONS, StressInputs
from analyze.metrics import measure_block, merge_samples, summarize_samples
from analyze.subject import Subject
from analyze.trace import BlockTrace, capture_traces
from engine.allocator import release_freed_memory

TOKENS_PER_BATCH = 1024  # fewer underutilize a CPU, and more only use more memory
Losses = list[Tensor]  # the per-token losses of each sequence


@dataclass(frozen=True)
class Measurement:
    clean_losses: Losses  # with no condition applied
    condition_losses: dict[str, Losses]  # by condition name
    metrics: dict[str, float]
    outliers: list[Outlier]
    massive_per_sequence: float


def make_batches(sequences: Iterable[Tensor]) -> list[Tensor]:
    """Stack `sequences`, each (T,), into batches of equal-length sequences, the longest first."""
    groups = itertools.groupby(sorted(sequences, key=len, reverse=True), key=len)
    stacks = (torch.stack(list(group)) for _, group in groups)
    return [batch for x in stacks for batch in x.split(max(1, TOKENS_PER_BATCH // (x.size(1) - 1)))]


def wrap_with_progress(batches: list[Tensor], description: str) -> Iterable[Tensor]:
    return tqdm(batches, description, leave=False, delay=1, disable=None)


@torch.no_grad()
def compute_token_losses(subject: Subject, batches: Iterable[Tensor]) -> Losses:
    return [
        F.cross_entropy(logits.float(), sequence[1:], reduction="none").cpu()
        for batch in batches
        for logits, sequence in zip(subject.logits(batch[:, :-1]), batch, strict=True)
    ]


def compute_mean_loss(losses: Losses) -> float:
    return torch.cat(losses).double().mean().item()


def compute_loss_by_position(losses: Losses) -> list[float]:
    """Return the mean loss at each position, over the sequences that are long enough."""
    padded = torch.nn.utils.rnn.pad_sequence(losses, padding_value=torch.nan)
    return [round(x, 4) for x in padded.nanmean(1).tolist()]


@torch.no_grad()
def measure_model(subject: Subject, inputs: StressInputs, conditions: list[str]) -> Measurement:
    def reduce_block(block: BlockTrace) -> Any:
        x = block.resid_out
        abs_max, dims = x.abs().flatten(0, 1).max(-1)
        return measure_block(block), abs_max.cpu(), dims.cpu(), int(is_massive(x).sum())

    with capture_traces(subject, reduce_block) as captured:  # ordered by batch, then by block
        clean_losses = compute_token_losses(subject, wrap_with_progress(inputs.batches, "loss"))
    n_layer = len(subject.blocks)
    samples, abs_max, dims, massive_counts = zip(*captured, strict=True)
    batch_samples = [list(samples[i : i + n_layer]) for i in range(0, len(samples), n_layer)]
    metrics = summarize_samples(merge_samples(batch_samples))
    maxima = (
        torch.stack([torch.cat(x[i::n_layer]) for i in range(n_layer)]) for x in (abs_max, dims)
    )
    outliers = find_largest_outliers(subject, [batch[:, :-1] for batch in inputs.batches], *maxima)

    release_freed_memory()
    losses = {}
    for name in conditions:
        with CONDITIONS[name](subject, inputs):
            label = name.replace(" N,", f" {inputs.window},")
            losses[label] = compute_token_losses(subject, wrap_with_progress(inputs.batches, label))
    massive_per_sequence = sum(massive_counts) / len(clean_losses)
    return Measurement(clean_losses, losses, metrics, outliers, massive_per_sequence)
