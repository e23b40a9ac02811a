"""Checks that two implementations of one computation agree, so an edit to only one is rejected."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from common.errors import UserError

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import Kernel, KVCache
from model import GPT


@contextmanager
def set_exact_eval_mode(model: GPT) -> Iterator[None]:
    """Disable dropout, gradients and TF32 inside the context."""
    was_training, precision = model.training, torch.get_float32_matmul_precision()
    model.eval()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        model.train(was_training)


def make_fixed_input(model: GPT, max_length: int) -> Tensor:
    """Return one deterministic sequence (1, T) that holds two documents of arbitrary tokens."""
    bos, length = model.config.bos_token, min(max_length, model.config.block_size)
    input_ids = torch.arange(length, device=model.head.device) * 7919 % bos
    input_ids[[0, length // 4]] = bos
    return input_ids[None]


def is_different(actual: Tensor, expected: Tensor) -> bool:
    """Return whether the tensors differ by more than float32 rounding error."""
    return bool((actual - expected).norm() > 1e-3 * expected.norm())


def check_model_interface(model: GPT) -> None:
    """Check that the loss may bypass `GPT.forward`, and that hooks can read block outputs."""

    def check_output(_module: Any, _args: Any, output: Any) -> None:
        if not isinstance(output, Tensor):
            raise UserError(
                "Block.forward must return the residual stream alone; docs/extending.md shows how "
                "to pass more from block to block"
            )

    input_ids = make_fixed_input(model, 1)
    with set_exact_eval_mode(model), model.h[0].register_forward_hook(check_output):
        actual, expected = model(input_ids), F.linear(model.hidden(input_ids), model.head)
    if not torch.allclose(actual, expected, rtol=0, atol=0, equal_nan=True):
        raise UserError(
            "GPT.forward does more than multiply `hidden` by `head`, and training would not; move "
            "the change into one of those two, or make it in engine/loss.py too and drop this check"
        )


def check_kernels_agree(model: GPT, kernel: Kernel) -> None:
    """Compare the training `kernel` with SDPA, which evaluation uses."""
    if kernel == "sdpa":
        return
    # A parameter that is initialized to a constant could hide the code that reads it.
    generator, input_ids = torch.Generator().manual_seed(0), make_fixed_input(model, 160)
    perturbed = {
        name: p + 0.3 * torch.randn(p.shape, generator=generator).to(p)
        for name, p in model.named_parameters()
        if not p.spec.std  # type: ignore[attr-defined]
    }
    # FlexAttention warns when it is not compiled.
    with set_exact_eval_mode(model), warnings.catch_warnings(action="ignore"):
        actual, expected = (
            torch.func.functional_call(model, perturbed, (input_ids, model.mask(input_ids, name)))
            for name in (kernel, "sdpa")
        )
    if is_different(*(logits - logits.mean(-1, keepdim=True) for logits in (actual, expected))):
        raise UserError(
            f"the {kernel} kernel, which this run would train on, and sdpa, which evaluation uses, "
            "give different outputs; make your change to both in attention.py, or set --kernel=sdpa"
        )


def check_kv_cache_agrees(model: GPT) -> None:
    """Compare incremental decoding through the KV cache with a pass over the whole sequence."""
    input_ids = make_fixed_input(model, 8)
    length = input_ids.size(1)
    cache = [KVCache(length) for _ in model.h]
    with set_exact_eval_mode(model):
        ends = sorted({-(-length // 2), length})
        actual = torch.cat([model.hidden(input_ids[:, :end], cache=cache) for end in ends], dim=1)
        expected = model.hidden(input_ids)
    if is_different(actual, expected):
        raise UserError(
            "the model gives other outputs from its KV cache than on a whole sequence, so "
            "generated text would be wrong; in model.py, change only the new tokens, and do it "
            "before `cache.extend`"
        )
