"""Normalization of each sequence to exactly one leading BOS. Exports and grafts include this file.

If any sequence has no leading BOS or several, the batch is extended by one column. BOS is inserted
just before each text, all earlier positions are masked, and the outputs are restored to the shape
of the caller's input.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

# The name depends on the minor version of transformers 5.
CACHE_KEY = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"


@dataclass(frozen=True)
class BosLayout:
    """The location of BOS and of the padding in one forward call."""

    token_mask: Tensor  # (B, S): the tokens, cached and new, that the model may attend to
    bos_index: Tensor | None  # (B, 1): the index of the inserted BOS; None if none is inserted
    is_first_call: bool  # in later calls, BOS is in the KV cache

    def insert_bos(self, x: Tensor, bos: Tensor | int) -> Tensor:
        """Return the token ids (B, T) or embeddings (B, T, C) `x`, with `bos` at `bos_index`."""
        if self.bos_index is None or not self.is_first_call:
            return x
        at_bos = torch.arange(x.size(1) + 1, device=x.device) == self.bos_index
        extended = torch.cat([x[:, :1], x], dim=1)
        return torch.where(at_bos if x.dim() == 2 else at_bos[..., None], bos, extended)

    def restore_output(self, x: Tensor) -> Tensor:
        """Return `x` at the caller's tokens, (B, T, ...).

        Each leading BOS that the caller passed gets the output of the inserted BOS.
        """
        if self.bos_index is None or not self.is_first_call:
            return x
        index = torch.arange(1, x.size(1), device=x.device).maximum(self.bos_index.to(x.device))
        return x[torch.arange(len(x), device=x.device)[:, None], index]

    def restore_attention(self, weights: Tensor) -> Tensor:
        """Return the attention `weights` at the caller's queries and keys, (B, H, T, S)."""
        if self.bos_index is None:
            return weights
        return self.restore_output(weights.transpose(1, 2)).transpose(1, 2)[..., 1:]

    def store_in_cache(self, cache: Any) -> None:
        if cache is not None:
            cache.inserted_bos_index = self.bos_index


def compute_bos_layout(
    is_bos: Tensor, attention_mask: Any, cache: Any, needs_bos: bool = True
) -> BosLayout:
    """Return the layout for the caller's new tokens, of which `is_bos` (B, T) marks each BOS."""
    if getattr(cache, "is_compileable", False):
        raise ValueError(
            "this model does not support a static cache; use transformers' default, DynamicCache"
        )
    cache_length = 0 if cache is None else cache.get_seq_length()
    bos_index = getattr(cache, "inserted_bos_index", None) if cache_length else None
    past_length = cache_length if bos_index is None else cache_length - 1
    token_mask = get_token_mask(attention_mask, is_bos, past_length)
    if needs_bos and not cache_length:
        leading_bos = token_mask & is_bos & ((token_mask & ~is_bos).cumsum(1) == 0)
        if (leading_bos.sum(1) != 1).any():
            after_leading_bos = leading_bos.cumsum(1).argmax(1) + 1
            first_token = token_mask.int().argmax(1)
            bos_index = torch.where(leading_bos.any(1), after_leading_bos, first_token)[:, None]
    if bos_index is not None:
        index = torch.arange(token_mask.size(1) + 1, device=token_mask.device)
        token_mask = (F.pad(token_mask, (1, 0)) & (index > bos_index)) | (index == bos_index)
    return BosLayout(token_mask, bos_index, not cache_length)


def get_token_mask(attention_mask: Any, new_tokens: Tensor, past_length: int) -> Tensor:
    """Return which of the caller's tokens are not padding, (B, past_length + T)."""
    shape = (len(new_tokens), past_length + new_tokens.size(1))
    if attention_mask is None:
        return torch.ones(shape, dtype=torch.bool, device=new_tokens.device)
    if getattr(attention_mask, "shape", None) != shape:
        raise ValueError(
            f"attention_mask must have shape {shape} for this model to locate BOS. To reuse a "
            "cache in `generate`, begin the text with exactly one BOS"
        )
    return attention_mask.bool()
