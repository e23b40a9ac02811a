"""Round-to-nearest fake quantization, for the blocks' linear layers and the KV cache."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from analyze.subject import Subject
from engine.onednn_linear import apply_fast_linear

InputRanges = dict[nn.Linear, Tensor]  # each layer's maximum absolute input
WeightQuantizer = Callable[[Tensor], Tensor]
InputQuantizer = Callable[[Tensor, Tensor], Tensor]  # takes x and abs_max
GROUP_SIZE = 64  # input channels whose weights share a scale, below 8 bits


def quantize_int8(x: Tensor, abs_max: Tensor) -> Tensor:
    """Round `x` to 255 levels from -abs_max to abs_max."""
    scale = abs_max.float().clamp(min=1e-30) / 127
    return (x / scale).round_().clamp_(-127, 127).mul_(scale)


def quantize_fp8(x: Tensor, abs_max: Tensor) -> Tensor:
    """Round `x` to e4m3, scaled so that `abs_max` is the largest representable value."""
    scale = abs_max.float().clamp(min=1e-30) / 448
    # Adding 2^20 times a value's power of two shifts all but three bits out of float32's mantissa.
    # On a CPU that is several times faster than casting. Values below 2^-6 are subnormal in e4m3.
    x = (x / scale).clamp_(-448, 448)
    power_of_two = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    offset = power_of_two.clamp_(min=2**-6).mul_(1.5 * 2**20)
    return x.add_(offset).sub_(offset).mul_(scale)


def quantize_asymmetric(x: Tensor, bits: int) -> Tensor:
    """Round `x` to 2^bits uniform levels that span its last axis's range and include 0."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = (high.float() - low).clamp(min=1e-30) / (2**bits - 1)
    min_level = (low / scale).round()
    return (x / scale).round_().clamp_(min_level, min_level + 2**bits - 1).mul_(scale)


def make_group_quantizer(bits: int) -> WeightQuantizer:
    def quantize_groups(weight: Tensor) -> Tensor:
        in_features = weight.size(1)
        padding = -in_features % GROUP_SIZE
        groups = (F.pad(weight, (0, padding)) if padding else weight).unflatten(1, (-1, GROUP_SIZE))
        return quantize_asymmetric(groups, bits).flatten(1)[:, :in_features]

    return quantize_groups


def quantize_int8_per_channel(weight: Tensor) -> Tensor:
    return quantize_int8(weight, compute_abs_max(weight))


def quantize_fp8_per_tensor(weight: Tensor) -> Tensor:
    return quantize_fp8(weight, compute_abs_max(weight).amax(0, keepdim=True))


def compute_abs_max(x: Tensor) -> Tensor:
    """Return the maximum absolute value along the last axis, without allocating `x.abs()`."""
    return torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))


def get_linear_layers(subject: Subject) -> dict[str, nn.Linear]:
    modules = subject.blocks.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, nn.Linear)}


@torch.no_grad()
def calibrate_input_ranges(subject: Subject, batches: Iterable[Tensor]) -> InputRanges:
    """Return each linear layer's maximum absolute input over `batches`."""
    ranges: InputRanges = {}

    def update_range(layer: Any, args: tuple[Tensor, ...]) -> None:
        abs_max = args[0].abs().max()
        ranges[layer] = abs_max.maximum(ranges.get(layer, abs_max))

    with ExitStack() as hooks:
        for layer in get_linear_layers(subject).values():
            hooks.enter_context(layer.register_forward_pre_hook(update_range))
        for batch in batches:
            subject.hidden(batch)
    return ranges


class QuantizedLinear(nn.Module):
    """A fake-quantized replacement for `layer`. `quantize_linear_layers` describes the options."""

    def __init__(
        self,
        layer: nn.Linear,
        quantize_weight: WeightQuantizer,
        quantize_input: InputQuantizer | None,
        scale: Literal["sequence", "token"] | InputRanges,
        get_bos_mask: Callable[[], Tensor] | None,  # None unless BOS is computed exactly
    ) -> None:
        super().__init__()
        self.layer, self.weight, self.bias = layer, layer.weight, layer.bias
        self.quantize_weight, self.quantize_input = quantize_weight, quantize_input
        self.scale, self.get_bos_mask = scale, get_bos_mask
        # Share the layer's forward hooks, so that an intervention on it still applies.
        vars(self).update({key: x for key, x in vars(layer).items() if key.startswith("_forward")})

    def compute_input_range(self, x: Tensor) -> Tensor:
        if isinstance(self.scale, dict):
            return self.scale[self.layer][None]
        abs_max = compute_abs_max(x)  # (B, T, 1)
        if self.get_bos_mask:
            abs_max[self.get_bos_mask()] = 0
        return abs_max if self.scale == "token" else abs_max.amax(1, keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        inputs = x
        if self.quantize_input:
            inputs = self.quantize_input(x, self.compute_input_range(x)).to(x.dtype)
        # Quantize the weight on every call, since caching it would double the memory.
        y = apply_fast_linear(
            inputs, self.quantize_weight(self.weight.detach()).to(x.dtype), self.bias
        )
        if self.get_bos_mask:
            is_bos = self.get_bos_mask()
            y[is_bos] = F.linear(x[is_bos], self.weight, self.bias)
        return y


@contextmanager
def quantize_linear_layers(
    subject: Subject,
    quantize_weight: WeightQuantizer,
    quantize_input: InputQuantizer | None = None,
    scale: Literal["sequence", "token"] | InputRanges = "sequence",
    exact_bos: bool = False,
) -> Iterator[None]:
    """Replace each linear layer of the blocks with a `QuantizedLinear`, and restore it on exit.

    The inputs' `scale` is per sequence, per token, or static from `calibrate_input_ranges`.
    `exact_bos` is the known mitigation (IntactKV, CushionCache): BOS is not quantized, so its keys
    and values are exact constants, and it is excluded from dynamic scales.
    """
    is_bos = torch.empty(0)

    def record_bos_mask(_: Any, args: tuple[Tensor, ...]) -> None:
        nonlocal is_bos
        is_bos = subject.is_bos(args[0])

    get_bos_mask = (lambda: is_bos) if exact_bos else None
    with ExitStack() as stack:
        stack.enter_context(subject.embedding.register_forward_pre_hook(record_bos_mask))
        for name, layer in get_linear_layers(subject).items():
            quantized = QuantizedLinear(layer, quantize_weight, quantize_input, scale, get_bos_mask)
            subject.blocks.set_submodule(name, quantized)
            stack.callback(subject.blocks.set_submodule, name, layer)
        yield
