"""The LM head fused with the cross-entropy, so that float32 logits are never materialized."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import Mask
from model import GPT

MAX_LOGIT_GAP = 60.0  # the sum of 50,000 terms of exp(60) is still finite in float32


def center_head(head: Tensor) -> Tensor:
    """Subtract the mean row, which shifts all logits equally and so changes no probability.

    Released GPT-2's logits are near -100, where bfloat16's spacing is 0.5 and adds 0.01 to the
    loss. Centered, they are near zero.
    """
    return head - head.mean(0)


def get_matmul_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def compute_head_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, grad_scale: Tensor, chunk_size: int
) -> Tensor:
    return HeadLoss.apply(hidden, head, targets, grad_scale, chunk_size, get_matmul_dtype(hidden))


def compute_training_loss(
    model: GPT,
    batch: Tensor,
    mask: Mask,
    chunk_size: int,
    grad_scale: Tensor,
    head_loss_fn: Any = compute_head_loss,
) -> Tensor:
    """Return the mean loss on `batch` (B, T + 1). Pass `grad_scale` to `loss.backward` too."""
    hidden, targets = model.hidden(batch[:, :-1], mask).flatten(0, 1), batch[:, 1:].flatten()
    return head_loss_fn(hidden, model.head, targets, grad_scale, chunk_size)


class HeadLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, a chunk of tokens at a time, and saves no logits.

    In float16 they are scaled before any matmul sums them, so that loss scaling covers them too.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        grad_scale: Tensor,
        chunk_size: int,
        dtype: torch.dtype,
    ) -> Tensor:
        V, token_scale = weight.size(0), grad_scale / len(targets)
        head = F.pad(center_head(weight).to(dtype), (0, 0, 0, -V % 64))  # for faster matmuls
        losses, d_hidden, d_head = [], [], weight.new_zeros(())
        for x, y in zip(hidden.to(dtype).split(chunk_size), targets.split(chunk_size), strict=True):
            exp_logits, non_target_sum, loss = compute_exp_logits(x, head, y, V)
            # The logits' gradient is `scale * exp_logits`, with -non_target_sum at the target.
            scale = token_scale / (1 + non_target_sum)
            if dtype == torch.float16:  # in which the unscaled exponentials would overflow
                exp_logits, non_target_sum = exp_logits * scale, non_target_sum * scale
                scale = torch.ones_like(scale)
            exp_logits = exp_logits.to(dtype)
            exp_logits[torch.arange(len(y), device=y.device), y] = -non_target_sum[:, 0].to(dtype)
            losses.append(loss)
            d_hidden.append(((exp_logits @ head) * scale).to(dtype))
            d_head = d_head + (exp_logits.T @ (x * scale).to(dtype)).to(weight.dtype)
        ctx.save_for_backward(torch.cat(d_hidden), d_head[:V], grad_scale)
        return torch.cat(losses).mean()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight, grad_scale = ctx.saved_tensors
        factor = d_loss / grad_scale
        return d_hidden.to(d_weight.dtype) * factor, d_weight * factor, None, None, None, None


def compute_exp_logits(x: Tensor, head: Tensor, y: Tensor, V: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return exp(logit - target logit) for the non-target tokens, its row sums, and the losses.

    A softmax subtracts the largest logit, and so reads the logits twice. The logit of the target
    `y` is known beforehand, so subtracting it takes one read.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    token_ids = torch.arange(len(head), device=x.device, dtype=torch.int32)
    target_logit = (x.to(dtype) * head[y].to(dtype)).sum(-1, keepdim=True)
    non_target_mask = (token_ids < V) & (token_ids != y.int()[:, None])
    logit_gaps = torch.where(non_target_mask, (x @ head.T).to(dtype) - target_logit, -torch.inf)
    exp_logits = logit_gaps.clamp(max=MAX_LOGIT_GAP).exp()  # (chunk, padded V)
    non_target_sum = exp_logits.sum(-1, keepdim=True)
    clamped_excess = (logit_gaps.amax(-1, keepdim=True) - MAX_LOGIT_GAP).relu()
    return exp_logits, non_target_sum, non_target_sum.log1p() + clamped_excess


@torch.no_grad()
def compute_loss_sum(model: GPT, batch: Tensor) -> Tensor:
    """Return the summed loss on `batch` (B, T + 1), for evaluation, which is not compiled."""
    hidden, targets = model.hidden(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    head = center_head(model.head).to(get_matmul_dtype(hidden))
    chunk_size = 4096 if batch.is_cuda else 512
    losses = [
        F.cross_entropy(F.linear(x, head).float(), y, reduction="sum")
        for x, y in zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True)
    ]
    return torch.stack(losses).double().sum()
