"""Conversion of a GPT to the config and weight names of a native transformers class."""

from typing import Any

import torch
from torch import Tensor, nn

from attention import ROPE_BASE
from config.arms import get_mechanisms
from model import GPT, GPTConfig
from runs.native_weights import LLAMA_MODULE_NAMES, transpose_linears

ModelFiles = tuple[dict[str, Any], dict[str, Tensor]]  # config.json and the state dict


def convert_to_native(model: GPT) -> ModelFiles | None:
    """Return `model` as a native transformers model, or None if no class has its architecture."""
    config, enabled_mechanisms = model.config, set(get_mechanisms(model.config))
    llama_features = config.rope, config.rms_norm, config.swiglu
    if all(llama_features) and enabled_mechanisms <= {"qk_norm"}:
        return convert_to_llama(model)
    if not any(llama_features) and config.tied_head and not enabled_mechanisms:
        return convert_to_gpt2(model)
    return None


def get_gpt2_dimensions(config: GPTConfig) -> dict[str, Any]:
    dimensions = {name: getattr(config, name) for name in ("n_layer", "n_head", "n_embd")}
    return dimensions | {"n_positions": config.block_size}


def convert_to_gpt2(model: GPT) -> ModelFiles:
    weights = transpose_linears(model.state_dict())
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.LayerNorm):  # GPT2LMHeadModel always has biases
            weights.setdefault(f"{name}.bias", torch.zeros(len(module.weight)))
    hf_config = get_gpt2_dimensions(model.config) | {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "activation_function": "gelu_new" if model.config.gelu == "tanh" else "gelu",
    }
    hf_config |= {f"{part}_pdrop": model.config.dropout for part in ("attn", "embd", "resid")}
    return hf_config, {f"transformer.{name}": tensor for name, tensor in weights.items()}


def convert_to_llama(model: GPT) -> ModelFiles:
    """Convert `model` to Llama, or to Qwen3, which is Llama with QK normalization."""
    config, weights = model.config, {}
    for name, tensor in model.state_dict().items():
        name = ".".join(LLAMA_MODULE_NAMES.get(part, part) for part in name.split("."))
        name = name if name.startswith("lm_head") else f"model.{name}"
        name = name.replace("attn.c_proj", "attn.o_proj").replace("mlp.c_proj", "mlp.down_proj")
        if "c_attn" in name:
            for projection, chunk in zip("qkv", tensor.chunk(3), strict=True):
                weights[name.replace("c_attn", f"{projection}_proj")] = chunk.clone()
        else:
            weights[name] = tensor
    family = "Qwen3" if config.qk_norm else "Llama"
    hf_config = {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.n_head,
        "head_dim": config.n_embd // config.n_head,
        "hidden_size": config.n_embd,
        "intermediate_size": len(model.get_parameter("h.0.mlp.c_fc.weight")),
        "max_position_embeddings": config.block_size,
        "rope_theta": ROPE_BASE,
        "rms_norm_eps": 1e-5,
        "attention_bias": config.bias,
        "mlp_bias": config.bias,
        "tie_word_embeddings": config.tied_head,
    }
    return hf_config, weights
