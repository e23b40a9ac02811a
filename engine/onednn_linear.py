"""Linear layers for inference through oneDNN, up to twice as fast on a CPU as torch's default."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.loss import center_head
from model import GPT


def apply_fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute F.linear, through oneDNN where that needs no gradient and no packed `weight`."""
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if needs_gradient or weight.dtype != torch.float32 or not has_onednn(x.device, weight.dtype):
        return F.linear(x, weight, bias)
    return call_onednn(x, weight.contiguous(), bias)  # a strided weight is 900 times slower


def call_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class FastLinear(nn.Linear):
    """A replacement for `layer` that shares its parameters and calls `apply_fast_linear`."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return apply_fast_linear(x, self.weight, self.bias)


class PackedLinear(nn.Module):
    """A linear layer with a copy of `weight` in oneDNN's layout for `batch_size` inputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None, batch_size: int) -> None:
        super().__init__()
        self.matrix, self.bias = weight.detach().contiguous(), bias
        if batch_size > 1 or weight.dtype != torch.float32:  # otherwise packing gains nothing
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(self.matrix, batch_size)

    def forward(self, x: Tensor) -> Tensor:
        return call_onednn(x, self.matrix, self.bias)


def replace_linear_layers(model: nn.Module, make_layer: Callable[[Any], nn.Module]) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, make_layer(module))


def prepare_for_sampling(
    model: GPT, vocab_size: int, batch_size: int
) -> Callable[[Tensor], Tensor]:
    """Pack `model`'s linear layers in place if oneDNN is available, and return its LM head."""
    head = model.head[:vocab_size].detach()
    if head.dtype != torch.float32:
        head = center_head(head)
    if not has_onednn(head.device, head.dtype):
        return functools.partial(F.linear, weight=head)
    replace_linear_layers(model, lambda layer: PackedLinear(layer.weight, layer.bias, batch_size))
    return PackedLinear(head, None, batch_size)


@functools.cache
def has_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Try the operators: they are private to torch, and depend on the build, CPU and dtype."""
    if device.type != "cpu":
        return False
    try:
        weight = torch.ones(64, 64, dtype=dtype)
        PackedLinear(weight, None, batch_size=2)(weight[:2])
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True
