"""Exactly one BOS before each text, whatever the caller passes. Exports and grafts hold this file.

If any text has no BOS or several, the rows grow by a column. BOS goes just before each text, all
that precedes it is masked, and the outputs are cut back to the shape that the caller expects.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

# transformers 5 has both names, by its minor version.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"


@dataclass(frozen=True)
class OneBos:
    real: Tensor  # (B, S): the tokens, cached and new, that the model may attend to
    place: Tensor | None  # (B, 1): where BOS is in the grown rows; None if they have not grown
    is_first_call: bool  # later calls find BOS in the cache

    def inputs(self, x: Tensor, bos: Tensor | int) -> Tensor:
        """Tokens (B, T) or their embeddings (B, T, C), as the model is to see them."""
        if self.place is None or not self.is_first_call:
            return x
        at_bos = torch.arange(x.size(1) + 1, device=x.device) == self.place
        grown = torch.cat([x[:, :1], x], dim=1)
        return torch.where(at_bos if x.dim() == 2 else at_bos[..., None], bos, grown)

    def outputs(self, y: Tensor) -> Tensor:
        """(B, T, ...) for the caller's tokens. Each BOS that it passed gets the output of ours."""
        if self.place is None or not self.is_first_call:
            return y
        index = torch.arange(1, y.size(1), device=y.device).maximum(self.place.to(y.device))
        return y[torch.arange(len(y), device=y.device)[:, None], index]

    def pattern(self, weights: Tensor) -> Tensor:
        """Attention weights (B, H, T, S), for the caller's queries and keys."""
        if self.place is None:
            return weights
        return self.outputs(weights.transpose(1, 2)).transpose(1, 2)[..., 1:]

    def note_in(self, cache: Any) -> None:
        if cache is not None:
            cache.place_of_bos = self.place


def one_bos(is_bos: Tensor, attention_mask: Any, cache: Any, needs_bos: bool = True) -> OneBos:
    """`is_bos` (B, T) is of the caller's new tokens."""
    if getattr(cache, "is_compileable", False):
        raise ValueError("this model takes no static cache; use transformers' default, dynamic one")
    cached = 0 if cache is None else cache.get_seq_length()
    place = getattr(cache, "place_of_bos", None) if cached else None
    real = real_tokens(attention_mask, is_bos, earlier=cached if place is None else cached - 1)
    if needs_bos and not cached:
        leading = real & is_bos & ((real & ~is_bos).cumsum(1) == 0)
        if (leading.sum(1) != 1).any():
            after_leading = leading.cumsum(1).argmax(1) + 1
            place = torch.where(leading.any(1), after_leading, real.int().argmax(1))[:, None]
    if place is not None:
        index = torch.arange(real.size(1) + 1, device=real.device)
        real = (F.pad(real, (1, 0)) & (index > place)) | (index == place)
    return OneBos(real, place, not cached)


def real_tokens(attention_mask: Any, new: Tensor, earlier: int) -> Tensor:
    """(B, earlier + T): which of the caller's tokens are not padding."""
    shape = (len(new), earlier + new.size(1))
    if attention_mask is None:
        return torch.ones(shape, dtype=torch.bool, device=new.device)
    if getattr(attention_mask, "shape", None) != shape:
        raise ValueError(
            f"this model needs an attention_mask of shape {shape} to find BOS. To reuse a cache in "
            "`generate`, begin the text with one BOS"
        )
    return attention_mask.bool()
