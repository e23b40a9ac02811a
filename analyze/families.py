"""The module names within a block, by model family. To add a family, add an entry to FAMILIES."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor


def select_all_rows(weight: Tensor, head_size: int) -> Tensor:
    return weight


def select_concatenated_keys(weight: Tensor, head_size: int) -> Tensor:
    """Return the key rows of a fused QKV projection whose layout is (3, H, D)."""
    return weight.chunk(3)[1]


def select_interleaved_keys(weight: Tensor, head_size: int) -> Tensor:
    """Return the key rows of a fused QKV projection whose layout is (H, 3, D)."""
    return weight.unflatten(0, (-1, 3, head_size))[:, 1].flatten(0, 1)


@dataclass(frozen=True)
class Family:
    """Submodule paths within a block. The defaults are Llama's, and "" marks an absent module."""

    attn_norm: str = "input_layernorm"
    attention: str = "self_attn"  # its `attend` receives q, k and v after any QK norm and RoPE
    keys: str = "self_attn.k_proj"  # the key projection
    key_rows: Callable[[Tensor, int], Tensor] = select_all_rows  # selects the keys from its outputs
    attn_write: str = "self_attn"  # its output is added to the residual stream
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: str = "mlp.gate_proj"  # the linear layer whose output enters the activation function
    mlp_out: str = "mlp.down_proj"
    mlp_write: str = "mlp"  # its output is added to the residual stream
    gain_offset: float = 0.0  # a norm's gain is weight + gain_offset


LLAMA = Family()
POST_NORMS = Family(attn_write="post_attention_layernorm", mlp_write="post_feedforward_layernorm")
GEMMA = replace(POST_NORMS, mlp_norm="pre_feedforward_layernorm", gain_offset=1)
FAMILIES = {  # keyed by the model_type in a Hugging Face config.json
    "gpt2": Family(  # the module names in model.py
        attn_norm="ln_1",
        attention="attn",
        keys="attn.c_attn",
        key_rows=select_concatenated_keys,
        attn_write="attn",
        mlp_norm="ln_2",
        mlp_in="mlp.c_fc",
        mlp_out="mlp.c_proj",
    ),
    "gpt_neox": Family(
        attention="attention",
        keys="attention.query_key_value",
        key_rows=select_interleaved_keys,
        attn_write="attention",
        mlp_in="mlp.dense_h_to_4h",
        mlp_out="mlp.dense_4h_to_h",
    ),
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
    "olmo2": replace(POST_NORMS, attn_norm="", mlp_norm=""),
}
