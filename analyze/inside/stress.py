"""Stress tests: the conditions under which massive activations are reported to degrade the loss.

Each entry of CONDITIONS returns a context manager that modifies the model and restores it on exit.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from common.errors import UserError, format_suggestion

import torch
from torch import Tensor

from analyze.inside.massive_activations import is_massive
from analyze.inside.quantization import (
    calibrate_input_ranges,
    make_group_quantizer,
    quantize_asymmetric,
    quantize_fp8,
    quantize_fp8_per_tensor,
    quantize_int8,
    quantize_int8_per_channel,
    quantize_linear_layers,
)
from analyze.subject import Subject

Condition = AbstractContextManager[None]


@dataclass(frozen=True)
class StressInputs:
    """The data and settings that a condition may need besides the model."""

    batches: list[Tensor]  # the evaluation data
    calibration: list[Tensor]  # batches of different text, for static scales
    window: int


def quantize_w8a8(subject: Subject, **options: Any) -> Condition:
    return quantize_linear_layers(subject, quantize_int8_per_channel, quantize_int8, **options)


def quantize_weights(subject: Subject, bits: int, exact_bos: bool = False) -> Condition:
    return quantize_linear_layers(subject, make_group_quantizer(bits), exact_bos=exact_bos)


CONDITIONS: dict[str, Callable[[Subject, StressInputs], Condition]] = {
    "W8A8 static": lambda subject, inputs: quantize_w8a8(
        subject, scale=calibrate_input_ranges(subject, inputs.calibration)
    ),
    "W8A8 per tensor": lambda subject, _: quantize_w8a8(subject),
    "W8A8 per tensor, BOS exact": lambda subject, _: quantize_w8a8(subject, exact_bos=True),
    "W8A8 per token": lambda subject, _: quantize_w8a8(subject, scale="token"),
    "FP8": lambda subject, _: quantize_linear_layers(
        subject, quantize_fp8_per_tensor, quantize_fp8
    ),
    "W4": lambda subject, _: quantize_weights(subject, bits=4),
    "W4, BOS exact": lambda subject, _: quantize_weights(subject, bits=4, exact_bos=True),
    "W3": lambda subject, _: quantize_weights(subject, bits=3),
    "KV4": lambda subject, _: quantize_kv_cache(subject, bits=4),
    "window of N, BOS kept": lambda subject, inputs: apply_sliding_window(
        subject, inputs.window, keep_bos=True
    ),
    "window of N, BOS evicted": lambda subject, inputs: apply_sliding_window(
        subject, inputs.window, keep_bos=False
    ),
    "massive zeroed": lambda subject, _: zero_massive_activations(subject),
    "massive set to mean": lambda subject, inputs: set_massive_to_mean(subject, inputs.batches),
}


def select_conditions(text: str) -> list[str]:
    """Return the condition names that start with any of the comma-separated prefixes in `text`."""
    prefixes = [prefix.strip().lower() for prefix in text.split(",")]
    for prefix in prefixes:
        if not any(name.lower().startswith(prefix) for name in CONDITIONS):
            hint = format_suggestion(prefix, [name.lower() for name in CONDITIONS])
            raise UserError(f"--conditions: no condition's name begins with '{prefix}'; {hint}")
    return [name for name in CONDITIONS if name.lower().startswith(tuple(prefixes))]


@contextmanager
def transform_attention_inputs(
    subject: Subject, transform: Callable[..., tuple[Any, ...]]
) -> Iterator[None]:
    """Replace each block's attention inputs with `transform(q, k, v, mask, slot)`."""
    with ExitStack() as hooks:
        for i in range(len(subject.blocks)):
            attend = subject.part(i, "attention").attend
            hooks.enter_context(attend.register_forward_pre_hook(lambda _, args: transform(*args)))
        yield


def quantize_kv_cache(subject: Subject, bits: int) -> Condition:
    """Quantize the keys and values to `bits` bits, with a scale per token and head."""

    def quantize_kv(q: Tensor, k: Tensor, v: Tensor, *other_args: Any) -> tuple[Any, ...]:
        return q, *(quantize_asymmetric(x, bits).to(x.dtype) for x in (k, v)), *other_args

    return transform_attention_inputs(subject, quantize_kv)


def apply_sliding_window(subject: Subject, window: int, keep_bos: bool) -> Condition:
    """Limit each query to the last `window` tokens, itself included, plus its BOS if `keep_bos`."""

    def mask_keys(q: Tensor, k: Tensor, v: Tensor, mask: Any, slot: Any) -> tuple[Any, ...]:
        position = torch.arange(q.size(2), device=q.device)
        is_bos = position == mask.start[..., None]
        visible = (position[:, None] - position < window) | (keep_bos & is_bos)
        return q, k, v, mask._replace(dense=mask.dense & visible[:, None], causal=False), slot

    return transform_attention_inputs(subject, mask_keys)


@contextmanager
def replace_massive_activations(
    subject: Subject, get_replacement: Callable[[int, Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """Replace each block's massive outputs with `get_replacement(index, output, massive_mask)`."""

    def hook(index: int, _: Any, __: Any, x: Tensor) -> Tensor:
        massive_mask = is_massive(x)
        return torch.where(massive_mask, get_replacement(index, x, massive_mask), x)

    with ExitStack() as hooks:
        for i, block in enumerate(subject.blocks):
            hooks.enter_context(block.register_forward_hook(functools.partial(hook, i)))
        yield


def zero_massive_activations(subject: Subject) -> Condition:
    return replace_massive_activations(subject, lambda _, x, __: 0 * x)


def set_massive_to_mean(subject: Subject, batches: list[Tensor]) -> Condition:
    """Replace massive activations with their mean over `batches`, per block and dimension."""
    totals: dict[int, Tensor] = {}  # by block index, (2, C): sums and counts

    def accumulate_totals(index: int, x: Tensor, massive_mask: Tensor) -> Tensor:
        batch_totals = torch.stack([x.float() * massive_mask, massive_mask]).sum((1, 2))
        totals[index] = batch_totals + totals.get(index, 0)
        return x

    def get_mean(index: int, x: Tensor, massive_mask: Tensor) -> Tensor:
        total, count = totals[index]
        return torch.where(count > 0, total / count, x).to(x.dtype)

    with replace_massive_activations(subject, accumulate_totals):
        for batch in batches:
            subject.hidden(batch[:, :-1])
    return replace_massive_activations(subject, get_mean)
