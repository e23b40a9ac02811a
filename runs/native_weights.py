"""From a native transformers state dict to model.py's layout. An export includes this file."""

import torch
from torch import Tensor

LLAMA_MODULE_NAMES = {
    "wte": "embed_tokens",
    "h": "layers",
    "ln_1": "input_layernorm",
    "attn": "self_attn",
    "ln_2": "post_attention_layernorm",
    "c_fc": "gate_proj",
    "c_up": "up_proj",
    "ln_f": "norm",
}


def transpose_linears(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert between torch's Linear and GPT-2's Conv1D layout, in either direction, as views."""
    suffixes = ("c_attn.weight", "c_fc.weight", "c_proj.weight")
    return {name: w.T if name.endswith(suffixes) else w for name, w in weights.items()}


def convert_from_native(state_dict: dict[str, Tensor], tied_head: bool) -> dict[str, Tensor]:
    """Convert the `state_dict` of a GPT-2, Llama or Qwen3 that tools.export wrote."""
    module_names = {native: name for name, native in LLAMA_MODULE_NAMES.items()}
    module_names |= {"o_proj": "c_proj", "down_proj": "c_proj"}
    weights = {}
    for name, tensor in state_dict.items():
        parts = name.removeprefix("transformer.").removeprefix("model.").split(".")
        weights[".".join(module_names.get(part, part) for part in parts)] = tensor
    if tied_head:
        weights.pop("lm_head.weight", None)
    if "wpe.weight" in weights:
        return {name: w.contiguous() for name, w in transpose_linears(weights).items()}
    for name in [name for name in weights if ".q_proj." in name]:
        projections = [weights.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        weights[name.replace("q_proj", "c_attn")] = torch.cat(projections)
    return weights
