"""The config and weights of a Hugging Face model, read without importing transformers."""

import zipfile
from typing import Any

from common.errors import UserError
from common.files import check_format, read_json
from common.hub import fetch_model_file

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from model import GPTConfig
from runs.checkpoint import Checkpoint, load_tensors
from runs.migrations import upgrade_graft_config
from runs.nanogpt import normalize_state_dict
from runs.native_weights import transpose_linears
from runs.vocabulary import require_gpt2_vocabulary

GELU_NAMES = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}
EXPORT_FORMAT_VERSION = 2  # of exports and grafts
EXPORT_MODEL_TYPE = "bos_override"  # of an export that no native transformers class can load
GRAFT_MODEL_TYPE = "bos_override_graft"


def read_hf_config(model_name: str) -> dict[str, Any]:
    """Return the model's config.json. For a graft, return that of the underlying native model."""
    if (path := fetch_model_file(model_name, "config.json")) is None:
        raise UserError(
            f"found no checkpoint and no Hugging Face config.json at '{model_name}'; check the "
            "name, and for a gated model accept its terms and `hf auth login`"
        )
    config = read_json(path)
    if "model_type" not in config and "n_embd" not in config:
        raise UserError(f"{model_name} holds no checkpoint yet, and is not a Hugging Face model")
    check_format(config.get("bos_override_format", 1), EXPORT_FORMAT_VERSION, path)
    if config.get("model_type") == GRAFT_MODEL_TYPE:
        config = upgrade_graft_config(config)
        del config["auto_map"]
        config |= {"model_type": config["stock_type"], "vocab_size": config["stock_vocab_size"]}
    return {"model_type": "gpt2"} | config


def load_native_gpt2(model_name: str, hf_config: dict[str, Any]) -> Checkpoint:
    """Convert a GPT2LMHeadModel to model.py's layout, without any graft's override vectors."""
    config = convert_gpt2_config(model_name, hf_config)
    require_gpt2_vocabulary(model_name, hf_config)
    weights = transpose_linears(normalize_state_dict(read_weights(model_name)))
    weights.pop("bos_override", None)
    head_size = config.n_embd // config.n_head
    for i in range(config.n_layer):  # fold any other scale of the attention logits into the queries
        scale = 1.0 if hf_config.get("scale_attn_weights", True) else head_size**0.5
        scale /= i + 1 if hf_config.get("scale_attn_by_inverse_layer_idx") else 1
        if scale == 1:
            continue
        for name in (f"h.{i}.attn.c_attn.weight", f"h.{i}.attn.c_attn.bias"):
            weights[name] = weights[name].float()
            weights[name][: config.n_embd] *= scale
    return Checkpoint(config, weights)


def convert_gpt2_config(model_name: str, hf_config: dict[str, Any]) -> GPTConfig:
    if hf_config["model_type"] != "gpt2":
        raise UserError(f"{model_name} is a {hf_config['model_type']} model; this needs a GPT-2")
    supported_values: dict[str, list[Any]] = {
        "activation_function": list(GELU_NAMES),
        "layer_norm_epsilon": [1e-5],
        "n_inner": [None, 4 * hf_config["n_embd"]],
    }
    for key, values in supported_values.items():
        if hf_config.get(key, values[0]) not in values:
            raise UserError(f"{model_name} has {key}={hf_config[key]}; model.py supports {values}")
    shape = {key: hf_config[key] for key in ("n_layer", "n_head", "n_embd", "vocab_size")}
    shape["gelu"] = GELU_NAMES[hf_config.get("activation_function", "gelu_new")]
    bos = min(hf_config["vocab_size"] - 1, GPTConfig.bos_token)
    return GPTConfig(**shape, bias=True, block_size=hf_config["n_positions"], bos_token=bos)


def read_weights(model_name: str) -> dict[str, Tensor]:
    """Read a state dict in safetensors or torch's format, from one file or from shards."""
    for file_name in ("model.safetensors", "pytorch_model.bin"):
        if fetch_model_file(model_name, file_name):
            return read_weight_file(model_name, file_name)
        if index_path := fetch_model_file(model_name, f"{file_name}.index.json"):
            weights: dict[str, Tensor] = {}
            for shard_name in sorted(set(read_json(index_path)["weight_map"].values())):
                weights |= read_weight_file(model_name, shard_name)
            return weights
    raise UserError(f"{model_name} has no model.safetensors or pytorch_model.bin")


def read_weight_file(model_name: str, file_name: str) -> dict[str, Tensor]:
    if (path := fetch_model_file(model_name, file_name)) is None:
        raise UserError(f"{model_name} has no {file_name}")
    if not file_name.endswith(".safetensors"):
        return load_tensors(path, is_zip=zipfile.is_zipfile(path))
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is corrupt ({error}); download it again") from None
