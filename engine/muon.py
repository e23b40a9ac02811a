"""Muon (Jordan et al., 2024), as `torch.optim.Muon` computes it, but batched over matrices."""

import functools
from collections import defaultdict

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5


class Muon:
    """Matrices of one shape are stacked, so a step is a few dozen kernels at any depth."""

    def __init__(
        self, matrices: dict[str, Tensor], weight_decay: float, dtype: torch.dtype
    ) -> None:
        self.weight_decay, self.dtype = weight_decay, dtype
        by_shape: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)
        for name, matrix in matrices.items():
            by_shape[matrix.shape][name] = matrix
        self.stacks: list[tuple[list[Tensor], Tensor]] = []  # the matrices, and their momentum
        self.momentum: dict[str, Tensor] = {}  # views of the stacked momentum, by name
        for shape, group in by_shape.items():
            weights = list(group.values())
            momentum = weights[0].new_zeros(len(weights), *shape)
            self.stacks.append((weights, momentum))
            self.momentum |= dict(zip(group, momentum, strict=True))

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for weights, momentum in self.stacks:
            grads = torch.stack([w.grad for w in weights if w.grad is not None])
            momentum.lerp_(grads, 1 - MOMENTUM)
            updates = orthogonalize(grads.lerp_(momentum, MOMENTUM), self.dtype)  # Nesterov
            rows, columns = weights[0].shape
            step_size = lr * max(1, rows / columns) ** 0.5
            torch._foreach_mul_(weights, 1 - lr * self.weight_decay)
            torch._foreach_sub_(weights, updates.to(momentum.dtype).unbind(), alpha=step_size)


def orthogonalize(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of each matrix in `x` (N, rows, columns) close to one."""
    (a, b, c), is_wide = NEWTON_SCHULZ_COEFFICIENTS, x.size(1) <= x.size(2)
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    if dtype == torch.float32 and max(x.shape[1:]) >= 2 * min(x.shape[1:]):
        factor = iterate_on_gram(x @ x.mT if is_wide else x.mT @ x)
        return factor @ x if is_wide else x @ factor.mT
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT if is_wide else x.mT @ x  # the smaller Gram matrix
        poly = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, poly, x, beta=a) if is_wide else torch.baddbmm(x, x, poly, beta=a)
    return x


def iterate_on_gram(gram: Tensor) -> Tensor:
    """Return the product of the iteration's factors, computed from the Gram matrix alone.

    This needs fewer FLOPs for a rectangular matrix. It squares the condition number, which
    float32 tolerates and bfloat16 does not.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    factors = []
    for step in range(NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
        if step < NEWTON_SCHULZ_STEPS - 1:
            gram = factor @ gram @ factor.mT
    return functools.reduce(lambda product, factor: factor @ product, factors)
