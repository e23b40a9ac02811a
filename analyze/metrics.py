"""The attention sink metrics, shared by training and the figures. docs/metrics.md defines them.

To add a metric, add an entry to METRICS. The metrics log, wandb and the report then include it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from analyze.subject import Subject
from analyze.trace import BlockTrace, compute_value_gradients, reduce_blocks

Reduction = Callable[[Tensor], Tensor]
Samples = dict[str, Tensor]  # by metric key
SINK_QUERY_COUNT, SINK_THRESHOLD = 64, 0.3  # Gu et al., arXiv 2410.10781
MIN_SINK_DISTANCE, MIN_SINK_QUERY_COUNT = 8, 16  # for a sink that is not BOS


@dataclass(frozen=True)
class Metric:
    label: str
    measure: Callable[[BlockTrace], Tensor | None]  # samples along axis 0; None if not applicable
    pool: Reduction  # reduces the samples of all batches to one value per block
    aggregate: Reduction  # reduces the per-block values to one


class Magnitude(Metric):
    """A positive, heavy-tailed metric. Reports use its geometric mean, ratios and a log axis."""


def compute_abs_max(x: Tensor) -> Tensor:
    return x.abs().amax(-1)


def compute_spike(x: Tensor) -> Tensor:
    """Return each token's ratio of maximum to median magnitude, which is scale-invariant."""
    return compute_abs_max(x) / x.abs().median(-1).values


def compute_l2_norm(x: Tensor) -> Tensor:
    return x.norm(dim=-1)


def compute_kurtosis(block: BlockTrace) -> Tensor:
    x = block.resid_out
    squares = (x - x.mean(dim=(1, 2), keepdim=True)).square()
    return (squares / squares.mean(dim=(1, 2), keepdim=True)).square().mean(dim=(1, 2))


def is_sink(block: BlockTrace) -> Tensor:
    return (block.attention_mass[0][..., :SINK_QUERY_COUNT].mean(-1) > SINK_THRESHOLD).float()


def has_non_bos_sink(block: BlockTrace) -> Tensor:
    """Return whether each head has a sink at some non-BOS key, (B, H).

    Nearby queries are skipped: they favor recent tokens, and early in a document have few keys.
    """
    index = torch.arange(block.is_bos.size(1), device=block.is_bos.device)
    offset = index[:, None] - index - MIN_SINK_DISTANCE  # (queries, keys)
    is_counted = block.visible & (offset >= 0) & (offset < SINK_QUERY_COUNT)
    query_counts = is_counted.sum(-2)  # (B, 1, keys)
    is_candidate = (query_counts >= MIN_SINK_QUERY_COUNT) & ~block.is_bos[:, None]
    exceeds_threshold = (block.pattern * is_counted).sum(-2) > SINK_THRESHOLD * query_counts
    return (is_candidate & exceeds_threshold).any(-1).float()


def compute_bos_attention(block: BlockTrace) -> Tensor:
    """Return each non-BOS query's attention weight on BOS, (queries, H)."""
    return block.attention_mass[0].mT[~block.is_bos]


def compute_slot_attention(block: BlockTrace) -> Tensor | None:
    return 1 - block.attention_mass[1].mT[~block.is_bos] if block.has_slot else None


def compute_entropy(block: BlockTrace) -> Tensor:
    """Return each non-BOS query's entropy in nats, (queries, H). A slot counts as one more key."""
    weights = block.pattern
    entropy = -(weights.clamp(min=1e-30).log_().mul_(weights)).sum(-1)
    if block.has_slot:
        entropy += torch.special.entr((1 - weights.sum(-1)).clamp(min=0))
    return entropy.mT[~block.is_bos]


def compute_token_norms(x: Tensor, is_bos: Tensor) -> Tensor:
    """Return (tokens, 2): the mean norm of a token's heads in `x` (B, H, T, D), and `is_bos`."""
    return torch.stack([x.norm(dim=-1).mean(1), is_bos], dim=-1).flatten(0, 1)


def compute_value_norms(block: BlockTrace) -> Tensor:
    return compute_token_norms(block.v, block.is_bos)


def compute_value_gradient_norms(block: BlockTrace) -> Tensor | None:
    return None if block.v_grad is None else compute_token_norms(block.v_grad, block.is_bos)


def compute_bos_ratio(samples: Tensor) -> Tensor:
    norms, is_bos = samples[:, 0], samples[:, 1].bool()
    return norms[is_bos].mean() / norms[~is_bos].mean()


def measure_at_bos(reduce: Reduction) -> Callable[[BlockTrace], Tensor]:
    return lambda block: reduce(block.resid_out[block.is_bos])


def measure_at_non_bos(reduce: Reduction) -> Callable[[BlockTrace], Tensor]:
    return lambda block: reduce(block.resid_out[~block.is_bos])


MAX, MEAN, MIN = torch.max, torch.mean, torch.min
METRICS = {
    "resid/max_bos": Magnitude("max at BOS", measure_at_bos(compute_abs_max), MAX, MAX),
    "resid/max_other": Magnitude("non-BOS max", measure_at_non_bos(compute_abs_max), MAX, MAX),
    "resid/spike_bos": Magnitude("spike at BOS", measure_at_bos(compute_spike), MAX, MAX),
    "resid/spike_other": Magnitude("non-BOS spike", measure_at_non_bos(compute_spike), MAX, MAX),
    "resid/norm_bos": Magnitude("norm at BOS", measure_at_bos(compute_l2_norm), MEAN, MAX),
    "resid/norm_other": Magnitude("non-BOS norm", measure_at_non_bos(compute_l2_norm), MEAN, MAX),
    "resid/kurtosis": Magnitude("kurtosis", compute_kurtosis, MEAN, MAX),
    "attn/bos": Metric("attention to BOS", compute_bos_attention, MEAN, MEAN),
    "attn/sink_rate": Metric("sink rate", is_sink, MEAN, MEAN),
    "attn/sink_rate_other": Metric("non-BOS sink rate", has_non_bos_sink, MEAN, MEAN),
    "attn/entropy": Metric("attention entropy", compute_entropy, MEAN, MEAN),
    "attn/value_ratio": Magnitude("value ratio", compute_value_norms, compute_bos_ratio, MIN),
    "attn/slot": Metric("attention to slot", compute_slot_attention, MEAN, MEAN),
    "mlp/max_bos": Magnitude(
        "MLP output at BOS", lambda block: compute_abs_max(block.mlp_out[block.is_bos]), MAX, MAX
    ),
    "mlp/neuron_max_bos": Magnitude(
        "neuron at BOS", lambda block: compute_abs_max(block.activation[block.is_bos]), MAX, MAX
    ),
    "mlp/w_out_norm_max": Magnitude(
        "W_out norm", lambda block: compute_l2_norm(block.w_out), MAX, MAX
    ),
    "grad/value_bos_ratio": Magnitude(
        "value gradient ratio", compute_value_gradient_norms, compute_bos_ratio, MAX
    ),
}


def sink_metrics(subject: Subject, batches: Iterable[Tensor]) -> dict[str, float]:
    """Return each metric over all `batches`: per block as KEY/L0, ..., and aggregated as KEY."""
    return summarize_samples(collect_samples(subject, batches))


def collect_samples(
    subject: Subject, batches: Iterable[Tensor], with_gradients: bool = False
) -> list[Samples]:
    """Measure each block on `batches`. The grad/ metrics need `with_gradients`."""

    def measure_batch(tokens: Tensor) -> list[Samples]:
        if not with_gradients:
            return reduce_blocks(subject, tokens, measure_block)
        v_grads = compute_value_gradients(subject, tokens)
        return reduce_blocks(
            subject,
            tokens,
            lambda block: measure_block(replace(block, v_grad=v_grads[block.index])),
        )

    return merge_samples(list(map(measure_batch, batches)))


def measure_block(block: BlockTrace) -> Samples:
    samples = {key: metric.measure(block) for key, metric in METRICS.items()}
    return {key: torch.atleast_1d(value) for key, value in samples.items() if value is not None}


def merge_samples(batches: list[list[Samples]]) -> list[Samples]:
    """Concatenate `batches[batch][block]` across batches, giving one entry per block."""
    blocks = zip(*batches, strict=True)
    return [{key: torch.cat([part[key] for part in parts]) for key in parts[0]} for parts in blocks]


def summarize_samples(blocks: list[Samples]) -> dict[str, float]:
    metrics = {}
    for key, metric in METRICS.items():
        values = {i: metric.pool(x[key]) for i, x in enumerate(blocks) if len(x.get(key, ()))}
        if values:
            # Exclude NaN, such as the spike of an all-zero vector, from the aggregate.
            stacked = torch.stack(list(values.values()))
            defined = stacked if stacked.isnan().all() else stacked[~stacked.isnan()]
            metrics[key] = metric.aggregate(defined).item()
            metrics |= {f"{key}/L{i}": value.item() for i, value in values.items()}
    return metrics


def summarize_attention_by_head(blocks: list[Samples]) -> dict[str, float]:
    """Return `attn/bos` for each head, as attn/bos/L0/H0, ..."""
    means = [block["attn/bos"].mean(0).tolist() for block in blocks]
    return {
        f"attn/bos/L{i}/H{head}": x for i, heads in enumerate(means) for head, x in enumerate(heads)
    }
