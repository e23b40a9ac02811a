"""GPT-2 or Llama's block, with the BOS override and its alternatives. See docs/extending.md.

Shapes: B sequences, T tokens, C = n_embd, H heads, D head size.
"""

import math
import zlib
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attention import Attend, Kernel, KVCache, Mask, Slot, add_rotary, apply_rotary_emb, make_mask

SlotKind = Literal["none", "kv_bias", "k_bias", "softmax1", "sink_logit"]


@dataclass(frozen=True)
class RuntimeConfig:
    """Settings that leave the weights valid. Each field is a flag, with its comment as the help."""

    # The model
    block_size: int = 1024  # sequence length, in tokens
    doc_mask: bool = False  # a token attends only within its own document
    reset_positions: bool = False
    dropout: float = 0.0  # above 0, attention runs on SDPA: FlexAttention has no dropout


@dataclass(frozen=True)
class Backbone(RuntimeConfig):
    """The architecture, which an arm shares with its control and a run with its initial weights."""

    # The model
    vocab_size: int = 50257
    bos_token: int = 50256
    n_layer: int = 12  # number of blocks
    n_head: int = 12  # attention heads per block
    n_embd: int = 768  # width of the residual stream
    bias: bool = False  # biases in the linear layers and norms
    gelu: Literal["tanh", "none"] = "tanh"  # GELU's approximation: tanh as in GPT-2, or none
    rope: bool = False  # rotary position embeddings instead of learned ones
    rms_norm: bool = False  # RMSNorm instead of LayerNorm
    swiglu: bool = False  # a SwiGLU MLP instead of GELU's, with as many parameters
    tied_head: bool = True  # the LM head shares the token embedding's weights


@dataclass(frozen=True)
class GPTConfig(Backbone):
    """Each field here is a mechanism. It is off by default, and a run that sets it is a new arm."""

    # The mechanisms
    bos_override: bool = False  # a learned vector replaces each block's output at BOS
    override_blocks: int = 0  # the override, in only this many blocks from the first
    override_frozen: bool = False  # the override, with random vectors that are never trained
    bos_detach: bool = False  # no gradient passes through a block's output at BOS
    bos_value_detach: bool = False  # no gradient passes through the attention's values at BOS
    slot: SlotKind = "none"  # an extra attention key: kv_bias, k_bias, softmax1 or sink_logit
    gated_attention: bool = False  # a sigmoid gate on each head's output
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys, as in Qwen3
    sandwich_norm: bool = False  # a norm on the attention's and the MLP's output, as in Gemma-2
    xsa: bool = False  # remove each head's output component along the token's own value
    gated_norm: bool = False  # a low-rank sigmoid gate after each norm of the residual stream


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, seed: int = 0) -> None:
        super().__init__()
        self.config = config
        V, C = config.vocab_size, config.n_embd
        self.wte = make_embedding(V, C, lr_field="embedding_lr")
        self.wpe = None if config.rope else make_embedding(config.block_size, C)
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.ln_f, self.gate_f = norm(config), make_norm_gate(config)
        self.lm_head = None if config.tied_head else make_embedding(V, C, lr_field="head_lr")
        if not self.wte.weight.is_meta:  # a model built on "meta" is about to be loaded
            self.init_weights(seed)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.wte).weight

    def forward(self, idx: Tensor, mask: Mask | None = None) -> Tensor:
        """Map token ids (B, T) to logits (B, T, vocab_size)."""
        return F.linear(self.hidden(idx, mask), self.head)

    def hidden(
        self, idx: Tensor, mask: Mask | None = None, cache: list[KVCache] | None = None
    ) -> Tensor:
        """Return the final hidden states (B, T, C) of the tokens that are not yet in `cache`."""
        if mask is None and self.wpe is not None and idx.size(1) > self.config.block_size:
            raise ValueError(f"the learned positions end at block_size={self.config.block_size}")
        cached = cache[0].length if cache else 0
        mask = mask or self.mask(idx, cached=cached)
        idx = idx[:, cached:]
        is_bos = (idx == self.config.bos_token)[..., None]  # (B, T, 1)

        x = self.wte(idx)
        if self.wpe is not None:
            x = x + self.wpe(mask.position)
        x = self.drop(x)
        for i, block in enumerate(self.h):
            x = block(x, mask, is_bos, cache[i] if cache else None)
        return self.gate_f(self.ln_f(x))

    def mask(self, idx: Tensor, kernel: Kernel = "sdpa", cached: int = 0) -> Mask:
        cfg = self.config
        mask = make_mask(idx == cfg.bos_token, cfg.doc_mask, cfg.reset_positions, kernel, cached)
        return add_rotary(mask, cfg.n_embd // cfg.n_head, self.head.dtype) if cfg.rope else mask

    @torch.no_grad()
    def init_weights(self, seed: int) -> None:
        """Seed each parameter by its name, so that arms start from the same common weights."""
        for name, p in self.named_parameters():
            if (spec := getattr(p, "spec", None)) is None:
                raise ValueError(
                    f"{name} declares no initialization or weight decay; "
                    "create it with parameter(), linear() or norm() from model.py"
                )
            rng = torch.Generator(p.device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            p.normal_(spec.mean, spec.std, generator=rng)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, index: int) -> None:
        super().__init__()
        self.ln_1, self.gate_1 = norm(config), make_norm_gate(config)
        self.attn = SelfAttention(config)
        self.ln_2, self.gate_2 = norm(config), make_norm_gate(config)
        self.mlp = MLP(config)
        self.bos_override = make_override(config) if has_override(config, index) else None
        self.bos_detach = config.bos_detach

    def forward(self, x: Tensor, mask: Mask, is_bos: Tensor, cache: KVCache | None) -> Tensor:
        x = x + self.attn(self.gate_1(self.ln_1(x)), mask, cache)
        x = x + self.mlp(self.gate_2(self.ln_2(x)))
        if self.bos_detach:
            x = torch.where(is_bos, x.detach(), x)
        if self.bos_override is not None:
            x = torch.where(is_bos, self.bos_override, x)  # the experiment
        return x


class SelfAttention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        C, H = config.n_embd, config.n_head
        self.n_head, self.xsa, self.bos_value_detach = H, config.xsa, config.bos_value_detach
        self.c_attn = linear(C, 3 * C, config.bias, matrices=3)
        self.q_norm = RMSNorm(C // H) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(C // H) if config.qk_norm else nn.Identity()
        self.attend = Attend(config.dropout)
        self.c_proj = linear(C, C, config.bias, std=get_residual_std(config))
        self.post_norm = norm(config) if config.sandwich_norm else nn.Identity()
        self.drop = nn.Dropout(config.dropout)
        self.slot = ExtraSlot(config) if config.slot != "none" else None
        self.gate = linear(C, H, std=0.0, matrices=0) if config.gated_attention else None

    def forward(self, x: Tensor, mask: Mask, cache: KVCache | None) -> Tensor:
        B, T, C = x.shape
        qkv = self.c_attn(x).view(B, T, 3, self.n_head, -1)
        q, k, v = (t.transpose(1, 2) for t in qkv.unbind(2))  # each (B, H, T, D)
        q, k = apply_rotary_emb(self.q_norm(q), mask), apply_rotary_emb(self.k_norm(k), mask)
        if self.bos_value_detach:
            v = torch.where(mask.is_first[:, None, :, None], v.detach(), v)
        if cache:
            k, v = cache.extend(k, v)
        slot = self.slot() if self.slot is not None else None
        y = self.attend(q, k, v, mask, slot).transpose(1, 2)  # (B, T, H, D)
        if self.xsa:
            v_unit = F.normalize(qkv[:, :, 2].to(x.dtype), dim=-1)  # each token's own value
            y = y - (y * v_unit).sum(-1, keepdim=True) * v_unit
        if self.gate is not None:
            y = y * torch.sigmoid(self.gate(x))[..., None]
        return self.drop(self.post_norm(self.c_proj(y.reshape(B, T, C))))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        C = config.n_embd
        hidden_size = 8 * math.ceil(C / 3) if config.swiglu else 4 * C
        self.c_fc = linear(C, hidden_size, config.bias)
        self.activation = nn.SiLU() if config.swiglu else nn.GELU(config.gelu)
        self.c_up = linear(C, hidden_size, config.bias) if config.swiglu else None
        self.c_proj = linear(hidden_size, C, config.bias, std=get_residual_std(config))
        self.post_norm = norm(config) if config.sandwich_norm else nn.Identity()
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.c_fc(x))
        if self.c_up is not None:
            y = y * self.c_up(x)
        return self.drop(self.post_norm(self.c_proj(y)))


class ExtraSlot(nn.Module):
    """An extra key that every query can attend to. Four arms differ only in what it learns.

    kv_bias: a key and a value.   k_bias: a key.   sink_logit: a logit.   softmax1: nothing.
    """

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        H, D = config.n_head, config.n_embd // config.n_head
        self.key = parameter(H, 1, D, std=0.02) if config.slot in ("kv_bias", "k_bias") else None
        self.value = parameter(H, 1, D, std=0.02) if config.slot == "kv_bias" else None
        self.logit = parameter(H, 1, 1) if config.slot == "sink_logit" else None

    def forward(self) -> Slot:
        return Slot(self.key, self.value, self.logit)


class NormGate(nn.Module):
    """Rescales each dimension per token, which a norm otherwise needs an outlier to do."""

    def __init__(self, width: int, rank: int = 16) -> None:
        super().__init__()
        self.down = linear(width, rank, matrices=0)
        self.up = linear(rank, width, matrices=0)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.up(F.silu(self.down(x))))


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = parameter(width, mean=1.0)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), eps=1e-5)


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter's normal initialization, and how the optimizer treats it."""

    mean: float = 0.0
    std: float = 0.0
    decays: bool = False  # whether weight decay applies
    matrices: int = 0  # number of stacked matrices for Muon to orthogonalize; 0 selects AdamW
    lr_field: str = "learning_rate"  # the config field with its peak learning rate under AdamW


def parameter(*shape: int, **spec: Any) -> nn.Parameter:
    """Create a parameter with a `ParameterSpec`. By default it is zero, with no weight decay."""
    p = nn.Parameter(torch.empty(shape))
    p.spec = ParameterSpec(**spec)  # type: ignore[attr-defined]
    return p


def linear(
    n_in: int, n_out: int, bias: bool = False, std: float = 0.02, matrices: int = 1
) -> nn.Linear:
    layer = nn.Linear(n_in, n_out, bias=False, device="meta")
    layer.weight = parameter(n_out, n_in, std=std, decays=True, matrices=matrices)
    if bias:
        layer.bias = parameter(n_out)
    return layer


def make_embedding(count: int, width: int, **spec: Any) -> nn.Embedding:
    layer = nn.Embedding.from_pretrained(torch.empty(count, width, device="meta"))
    layer.weight = parameter(count, width, std=0.02, decays=True, **spec)
    return layer


def norm(config: GPTConfig) -> nn.Module:
    if config.rms_norm:
        return RMSNorm(config.n_embd)
    layer = nn.LayerNorm(config.n_embd, bias=False)
    layer.weight = parameter(config.n_embd, mean=1.0)
    if config.bias:
        layer.bias = parameter(config.n_embd)
    return layer


def has_override(config: GPTConfig, index: int) -> bool:
    if config.override_blocks:
        return index < config.override_blocks
    return config.bos_override or config.override_frozen


def make_override(config: GPTConfig) -> Tensor:
    if config.override_frozen:
        return parameter(config.n_embd, std=1.0).requires_grad_(False)
    return parameter(config.n_embd)


def make_norm_gate(config: GPTConfig) -> nn.Module:
    return NormGate(config.n_embd) if config.gated_norm else nn.Identity()


def get_residual_std(config: GPTConfig) -> float:
    """Return GPT-2's initial std of the residual projections: 0.02 / sqrt(their number)."""
    return 0.02 / math.sqrt(2 * config.n_layer)
