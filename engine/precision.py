"""Mixed precision. The matmuls run in 16 bits; the weights and the residual stream stay float32."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from model import GPT


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    return torch.bfloat16 if has_cpu_bfloat16() else torch.float32


def has_cpu_bfloat16() -> bool:
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # see ATEN_CPU_CAPABILITY
    return uses_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def make_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


class MixedPrecisionModel:
    """A copy of the model for the training step, with less memory traffic than autocast alone.

    Its linear weights are cast once per step instead of once per micro-batch, and their 16-bit
    gradients are added to the float32 ones. Every other parameter is shared with the original.
    """

    def __init__(self, model: GPT, dtype: torch.dtype) -> None:
        weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
        self.casts = {w: cast_parameter(w, dtype) for w in weights if w.dtype != dtype}
        tensors = [*model.parameters(), *model.buffers()]
        self.model = copy.deepcopy(model, {id(t): self.casts.get(t, t) for t in tensors})
        for name, module in list(self.model.named_modules()):
            if self.casts and type(module) is nn.LayerNorm and len(module.normalized_shape) == 1:
                self.model.set_submodule(name, LowMemoryLayerNorm(module))

    @torch.no_grad()
    def refresh_weights(self) -> None:
        for weight, cast in self.casts.items():
            cast.copy_(weight)


def cast_parameter(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of `weight` in `dtype`, whose gradient accumulates into `weight.grad`."""

    def accumulate_gradient(cast: Tensor) -> None:
        assert weight.grad is not None and cast.grad is not None
        weight.grad.add_(cast.grad)
        cast.grad = None

    cast = nn.Parameter(weight.detach().to(dtype))
    cast.register_post_accumulate_grad_hook(accumulate_gradient)
    return cast


class LowMemoryLayerNorm(nn.Module):
    """A replacement for `layer` that shares its parameters, and saves 16-bit activations."""

    def __init__(self, layer: nn.LayerNorm) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = layer.weight, layer.bias, layer.eps

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype(x.device.type)
        y = Standardize.apply(x.float(), self.eps, dtype) * self.weight
        return y if self.bias is None else y + self.bias


class Standardize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        inverse_std = (variance + eps).rsqrt()
        y = ((x - mean) * inverse_std).to(dtype)
        ctx.save_for_backward(y, inverse_std)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        y, inverse_std = ctx.saved_tensors
        y, d_y = y.float(), d_y.float()
        d_x = d_y - d_y.mean(-1, keepdim=True) - y * (d_y * y).mean(-1, keepdim=True)
        return d_x * inverse_std, None, None


@dataclass
class LossScaler:
    """Dynamic loss scaling, which keeps float16 gradients in range.

    torch's GradScaler skips a step that overflows. Here the step is repeated at half the scale,
    so that every batch is trained on.
    """

    scale: float = 1.0
    growth_tracker: int = 0  # steps since the scale last changed

    INITIAL_SCALE, MIN_SCALE, GROWTH_INTERVAL = 2.0**16, 2.0**-8, 2000

    def decrease_scale(self) -> bool:
        """Halve the scale after an overflow, and return whether it is still at least MIN_SCALE."""
        self.scale, self.growth_tracker = self.scale / 2, 0
        return self.scale >= self.MIN_SCALE

    def record_finite_step(self) -> None:
        self.growth_tracker += 1
        if self.growth_tracker >= self.GROWTH_INTERVAL:
            self.scale, self.growth_tracker = self.scale * 2, 0
