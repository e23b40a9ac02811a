"""The document mask, rotary embeddings, the attention kernels and the KV cache.

Shapes: B sequences, H heads, T queries, S keys, D head size.
"""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

Kernel = Literal["sdpa", "flex", "bands"]
TILE_SIZE = 128  # FlexAttention skips work in tiles of this many queries and keys
BAND_COUNT = 4  # the `bands` kernel splits a sequence's queries into this many chunks
ROPE_BASE = 10_000.0


class Mask(NamedTuple):
    """The keys that each query attends to, in the representation that `kernel` needs."""

    kernel: Kernel
    start: Tensor  # (B, S): the first position that each token can attend to
    position: Tensor  # (B, T): position ids
    dense: Tensor | None = None  # (B, 1, T, S), True where attention is allowed
    blocks: BlockMask | None = None
    causal: bool = False  # `dense` is the plain lower triangle, so SDPA can use is_causal
    rotation: Tensor | None = None  # (2, B, 1, T, D / 2): rotary cosines and sines
    flex_options: Any = None  # FlexAttention's `kernel_options`

    @property
    def is_first(self) -> Tensor:
        """(B, T), True at each query that is its own `start`: BOS, with the document mask."""
        index = torch.arange(self.start.size(1), device=self.start.device)
        return (self.start == index)[:, -self.position.size(1) :]


class Slot(NamedTuple):
    """An extra key and value for every query. Its attention logit is `q . key / sqrt(D) + logit`.

    A field that is None counts as zero.
    """

    key: Tensor | None  # (H, 1, D)
    value: Tensor | None  # (H, 1, D)
    logit: Tensor | None  # (H, 1, 1)


def make_mask(
    is_bos: Tensor, doc_mask: bool, reset_positions: bool, kernel: Kernel, cached: int = 0
) -> Mask:
    """Build the mask for sequences in which `is_bos` (B, S) marks each document's first token.

    The first `cached` tokens are in the KV cache, so they are keys but not queries.
    """
    index = torch.arange(is_bos.size(1), device=is_bos.device)
    start = torch.where(is_bos & doc_mask, index, 0).cummax(dim=1).values
    position = (index - start if reset_positions else index.expand_as(start))[:, cached:]
    if kernel == "flex":
        return Mask(kernel, start, position, blocks=make_block_mask(start))
    dense = (index <= index[cached:, None]) & (index >= start[:, cached:, None])
    return Mask(kernel, start, position, dense[:, None], causal=not doc_mask and cached == 0)


def make_block_mask(start: Tensor) -> BlockMask:
    """Build FlexAttention's BlockMask for each sequence directly from the document starts."""
    T = start.size(1)
    # Each tile's first and last position.
    first = torch.arange(0, T, TILE_SIZE, device=start.device)
    last = first + TILE_SIZE - 1
    # `start` never decreases, so a tile's first query has its minimum, and its last its maximum
    nonempty = (first <= first[:, None]) & (last >= start[:, first, None])  # (B, q tile, k tile)
    full = (first < first[:, None]) & (first >= start[:, last.clamp(max=T - 1), None])
    # The kernel indexes in int32, and evaluates the mask on the whole of a partial last tile.
    padded = F.pad(start, (0, -T % TILE_SIZE)).int()

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (k >= padded[b, q])

    def to_indices(tiles: Tensor) -> tuple[Tensor, Tensor]:
        tiles = tiles[:, None].int()  # broadcast over heads
        return tiles.sum(-1).int(), tiles.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(
        *to_indices(nonempty & ~full), *to_indices(full), TILE_SIZE, mask_mod, seq_lengths=(T, T)
    )


def add_rotary(mask: Mask, head_size: int, dtype: torch.dtype) -> Mask:
    """Precompute the rotary cosines and sines, which the compiler would recompute per head."""
    even_dims = torch.arange(0, head_size, 2, dtype=torch.float64, device=mask.position.device)
    angle = mask.position[:, None, :, None] * ROPE_BASE ** (-even_dims / head_size)
    return mask._replace(rotation=torch.stack([angle.cos(), angle.sin()]).to(dtype))


def apply_rotary_emb(x: Tensor, mask: Mask) -> Tensor:
    """Rotate each pair of coordinates i and i + D / 2 of `x` (B, H, T, D) by its position."""
    if mask.rotation is None:
        return x
    (a, b), (cos, sin) = x.chunk(2, dim=-1), mask.rotation
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class Attend(nn.Module):
    """softmax(q k / sqrt(D)) v on the mask's kernel. It is a module so that hooks can attach."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, slot: Slot | None) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if mask.kernel == "sdpa":
            return sdpa(q, k, v, mask, slot, dropout)
        if dropout:
            raise ValueError(f"the {mask.kernel} kernel has no attention dropout; use sdpa")
        out, lse = (flex if mask.kernel == "flex" else bands)(q, k, v, mask, slot is not None)
        if slot is None:
            return out
        # With the slot's logit z, the tokens get sigmoid(lse - z) of the attention weight.
        z = 0.0 if slot.key is None else (q * slot.key).sum(-1, keepdim=True) * q.size(-1) ** -0.5
        token_weight = torch.sigmoid(lse - (z if slot.logit is None else z + slot.logit))
        out = token_weight * out
        return (out if slot.value is None else out + (1 - token_weight) * slot.value).to(v.dtype)

    def pattern(self, q: Tensor, k: Tensor, mask: Mask, slot: Slot | None) -> Tensor:
        """Return the attention weights (B, H, T, S), by attending to one-hot values."""
        one_hot = torch.eye(k.size(2)).to(k).expand(*k.shape[:2], -1, -1)
        return self.forward(q, k, one_hot, mask, slot and slot._replace(value=None))


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Mask, slot: Slot | None, dropout: float) -> Tensor:
    """Attend with SDPA. It returns no log-sum-exp, so a slot is a prepended key and value."""
    if slot is None:
        dense = None if mask.causal else mask.dense
        return F.scaled_dot_product_attention(q, k, v, dense, dropout, is_causal=mask.causal)
    assert mask.dense is not None
    scale, width = q.size(-1) ** -0.5, v.size(-1)
    key = torch.zeros_like(k[0, :, :1]) if slot.key is None else slot.key
    value = torch.zeros_like(v[0, :, :1]) if slot.value is None else slot.value
    if slot.logit is not None:
        # An attn_mask with gradients would disable the fused kernel, so extra head dimensions
        # hold the logit. CUDA's kernels need a head size divisible by 8.
        q = F.pad(q, (0, 8), value=1.0)
        key = torch.cat([key, F.pad(slot.logit / scale, (0, 7))], dim=-1)
        k, v, value = (F.pad(t, (0, 8)) for t in (k, v, value))
    k = torch.cat([key.to(k.dtype).expand(k.size(0), -1, -1, -1), k], dim=2)
    v = torch.cat([value.to(v.dtype).expand(v.size(0), -1, -1, -1), v], dim=2)
    dense = F.pad(mask.dense, (1, 0), value=True)
    return F.scaled_dot_product_attention(q, k, v, dense, dropout, scale=scale)[..., :width]


def flex(q: Tensor, k: Tensor, v: Tensor, mask: Mask, need_lse: bool) -> tuple[Tensor, Tensor]:
    """Return FlexAttention's output and, with `need_lse`, the log-sum-exp (B, H, T, 1)."""
    out, aux = flex_attention(
        q,
        k,
        v,
        block_mask=mask.blocks,
        kernel_options=mask.flex_options,
        return_aux=AuxRequest(lse=need_lse),
    )
    return out, q.new_empty(0) if aux.lse is None else aux.lse[..., None]


def bands(q: Tensor, k: Tensor, v: Tensor, mask: Mask, need_lse: bool) -> tuple[Tensor, Tensor]:
    """Attend with plain matmuls over chunks (bands) of queries, skipping each one's future keys.

    Compiled for a CPU, this takes about half of SDPA's time. It returns the same as `flex`.
    """
    assert mask.dense is not None
    outs, lses = [], []
    size = max(64, -(-q.size(2) // BAND_COUNT))  # narrower matmuls are slow
    for first in range(0, q.size(2), size):
        band, keys = slice(first, first + size), slice(first + size)
        logits = (q[:, :, band] @ k[:, :, keys].mT).to(torch.promote_types(q.dtype, torch.float))
        logits = logits * q.size(-1) ** -0.5 + torch.where(mask.dense[..., band, keys], 0, -1e30)
        weights = logits.softmax(-1)
        outs.append((weights.to(v.dtype) @ v[:, :, keys]).transpose(1, 2))
        lses.append(logits.logsumexp(-1, keepdim=True) if need_lse else logits[..., :0])
    return torch.cat(outs, dim=1).transpose(1, 2), torch.cat(lses, dim=2)


class KVCache:
    """One block's keys and values so far, for sampling."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append the new tokens' keys and values, and return those of all tokens."""
        if self.length == 0:
            self.k, self.v = k.new_empty(2, k.size(0), k.size(1), self.capacity, k.size(3))
        new = slice(self.length, self.length + k.size(2))
        self.k[:, :, new], self.v[:, :, new], self.length = k, v, new.stop
        return self.k[:, :, : self.length], self.v[:, :, : self.length]
