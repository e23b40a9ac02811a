"""Override vectors from a model's activations, and pruning of the neurons that they replace."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from analyze.inside.measure import make_batches
from analyze.subject import Subject, install_override
from analyze.trace import BlockTrace, reduce_blocks
from tools.graft.calibration_data import compute_sequence_losses

MIN_BOS_RATIO = 10  # of a BOS-specific neuron's activation at BOS to its RMS at non-BOS positions
MIN_OUTPUT_RATIO = 5  # of its output norm at BOS to the block's largest RMS neuron output
VECTOR_SCALES = (1.0, 0.3, 0.1)  # candidates for a vector's RMS; below these, norm epsilons matter


@dataclass(frozen=True)
class Neuron:
    block: int
    index: int
    at_bos: float  # its absolute activation at BOS
    elsewhere: float  # the RMS of its activation at non-BOS positions


@dataclass(frozen=True)
class ActivationStats:
    """Statistics of the MLP activations at non-BOS positions."""

    rms: Tensor  # (blocks, M)
    max_abs: Tensor  # (blocks,): the median sequence's maximum, which sets a quantizer's range


def measure_activation_stats(subject: Subject, input_ids: Tensor) -> ActivationStats:
    def measure_block(block: BlockTrace) -> Tensor:
        x = block.activation[:, 1:]
        return torch.stack([x.square().mean(1), x.abs().amax(1)])  # (2, B, M)

    per_batch = [
        torch.stack(reduce_blocks(subject, x, measure_block)) for x in make_batches(input_ids)
    ]
    mean_squares, maxima = torch.cat(per_batch, dim=2).unbind(1)  # each (blocks, sequences, M)
    return ActivationStats(mean_squares.mean(1).sqrt(), maxima.amax(2).median(1).values)


def trace_bos(subject: Subject, field: str) -> Tensor:
    """Return `field` of each block's trace at BOS, (blocks, size).

    BOS attends only to itself, so the result does not depend on the text.
    """
    return torch.stack(
        reduce_blocks(subject, subject.tokens(""), lambda block: getattr(block, field)[0, 0])
    )


def compute_override_vectors(subject: Subject) -> Tensor:
    """Return each block's output at BOS, scaled to unit RMS if only norm layers read it."""
    vectors = trace_bos(subject, "resid_out")
    if not subject.family.attn_norm:
        return vectors
    return vectors / vectors.square().mean(1, keepdim=True).sqrt()


def find_bos_neurons(subject: Subject, stats: ActivationStats) -> list[Neuron]:
    """Return the neurons that fire strongly and almost only at BOS, the most specific first."""
    activation = trace_bos(subject, "activation").abs()
    projections = [subject.part(i, "mlp_out") for i in range(len(subject.blocks))]
    column_norms = torch.stack([layer.weight.float().norm(dim=0) for layer in projections])
    max_rms_output = (stats.rms * column_norms).amax(1, keepdim=True)
    has_large_output = activation * column_norms > MIN_OUTPUT_RATIO * max_rms_output
    exceeds_range = activation > stats.max_abs[:, None]
    selected = (activation > MIN_BOS_RATIO * stats.rms) & (has_large_output | exceeds_range)
    neurons = [
        Neuron(block, index, activation[block, index].item(), stats.rms[block, index].item())
        for block, index in selected.nonzero().tolist()
    ]
    return sorted(neurons, key=lambda neuron: neuron.elsewhere / neuron.at_bos)


def iter_neuron_weights(subject: Subject, neurons: list[Neuron]) -> Iterator[Tensor]:
    """Yield views of each neuron's input weights, bias and output weights."""
    for neuron in neurons:
        mlp_in, mlp_out = (subject.part(neuron.block, name) for name in ("mlp_in", "mlp_out"))
        yield from (parameter[neuron.index] for parameter in mlp_in.parameters())
        yield mlp_out.weight[:, neuron.index]


@contextmanager
def ablate_neurons(subject: Subject, neurons: list[Neuron]) -> Iterator[None]:
    """Zero the weights of `neurons`, and restore them on exit."""
    saved = [(view, view.clone()) for view in iter_neuron_weights(subject, neurons)]
    prune_neurons(subject, neurons)
    try:
        yield
    finally:
        for view, original in saved:
            view.copy_(original)


def prune_neurons(subject: Subject, neurons: list[Neuron]) -> None:
    for view in iter_neuron_weights(subject, neurons):
        view.zero_()


def select_within_budget(
    subject: Subject, neurons: list[Neuron], input_ids: Tensor, budget: float
) -> list[Neuron]:
    """Bisect for the longest prefix of `neurons` whose ablation adds at most `budget` of loss."""

    def compute_ablated_loss(count: int) -> float:
        with ablate_neurons(subject, neurons[:count]):
            losses = compute_sequence_losses(subject, input_ids, f"without {count} neurons")
            return statistics.fmean(losses)

    max_loss = compute_ablated_loss(0) + budget
    low, high, count = 0, len(neurons) + 1, len(neurons)
    while high - low > 1:
        low, high = (count, high) if compute_ablated_loss(count) <= max_loss else (low, count)
        count = (low + high) // 2
    return neurons[:low]


def rescale_vectors(subject: Subject, vectors: Tensor, stats: ActivationStats) -> Tensor:
    """Scale each vector down if that brings the next MLP's BOS activations toward `stats.max_abs`.

    The MLP reads the vector plus the attention output, so its activations are all that depends on
    the vector's scale. The MLP output at BOS is overridden.
    """
    if not subject.family.attn_norm:
        return vectors
    range_ratios = []
    for scale in VECTOR_SCALES:  # each block reads only one vector, so all can vary at once
        with install_override(subject, scale * vectors):
            range_ratios.append(trace_bos(subject, "activation").abs().amax(1) / stats.max_abs)
    best_indices = torch.stack(range_ratios).clamp(min=1).argmin(0)[1:].tolist()
    return vectors * vectors.new_tensor([*(VECTOR_SCALES[i] for i in best_indices), 1.0])[:, None]
