"""nanoGPT's ckpt.pt, and the parameter names that it shares with Hugging Face's GPT-2."""

from typing import Any

from common.errors import UserError

import torch
from torch import Tensor

from data.tokenizer import GPT2
from model import GPTConfig
from runs.checkpoint import Checkpoint


def convert_nanogpt_checkpoint(content: dict[str, Any]) -> Checkpoint:
    args = content["model_args"]
    padded_sizes = range(50304, 51200 + 1, 64)  # multiples of 64, up to the next one of 1,024
    if args["vocab_size"] not in (GPT2.vocab_size, *padded_sizes):
        raise UserError(
            f"this nanoGPT model has vocab_size={args['vocab_size']} and so a tokenizer of its "
            "own; only GPT-2's is supported"
        )
    shape = {key: args[key] for key in ("n_layer", "n_head", "n_embd", "block_size", "bias")}
    weights = normalize_state_dict(content["model"])
    weights["wte.weight"] = weights["wte.weight"][: GPT2.vocab_size]  # without its padding
    return Checkpoint(GPTConfig(**shape, gelu="none"), weights)


def normalize_state_dict(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drop the wrappers' prefixes, the causal mask buffers, and the tied LM head."""
    weights = {
        name.removeprefix("_orig_mod.").removeprefix("transformer."): tensor
        for name, tensor in state_dict.items()
        if not name.endswith((".attn.bias", ".attn.masked_bias"))
    }
    head = weights.pop("lm_head.weight", None)
    if head is not None and not torch.equal(head, weights.setdefault("wte.weight", head)):
        raise UserError("this model's head is not tied to its embedding, as GPT-2's is")
    return weights
