"""Verification that transformers computes the expected logits from a model directory."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def matches_logits(directory: Path, input_ids: Tensor, expected_logits: Tensor) -> bool:
    """Return whether `directory` has all its weights and gives `expected_logits` on `input_ids`.

    The model is loaded as a user would load it.
    """
    import transformers  # slow to import

    from analyze.inside.hf_models import convert_weights

    auto_class: Any = transformers.AutoModelForCausalLM
    model, loading_info = auto_class.from_pretrained(
        directory,
        trust_remote_code=True,  # this process has just written that code
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    logits = convert_weights(model, input_ids.device, expected_logits.dtype)(input_ids).logits
    expected, actual = (
        x.float() - x.float().mean(-1, keepdim=True) for x in (expected_logits, logits)
    )
    tolerance = 1e-3 if expected_logits.dtype == torch.float32 else 0.2
    is_close = bool((actual - expected).norm() <= tolerance * expected.norm())
    return is_close and not any(loading_info.values())
