"""Load transformers models, adding to each block a hookable `attend` module like model.py's."""

import copy
import sys
from typing import Any

from common.errors import UserError
from common.hub import normalize_model_name

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface, eager_mask

from analyze.families import Family
from attention import Mask
from engine.allocator import release_pages
from runs.model_source import ModelSource

ATTN_IMPLEMENTATION = "probed"
transformers.logging.set_verbosity_error()  # load_native_model checks the loading info instead
transformers.logging.disable_progress_bar()


class EagerAttend(nn.Module):
    """The model family's eager attention, with its grouped heads, scaling and soft-capping."""

    call_args: tuple[nn.Module, dict[str, Any]]  # the attention module and kwargs of the last call

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, slot: None) -> Tensor:
        return self.run_eager(q, k, v, mask)[0].transpose(1, 2)

    def pattern(self, q: Tensor, k: Tensor, mask: Mask, slot: None) -> Tensor:
        return self.run_eager(q, k, k[..., :1], mask)[1]

    def run_eager(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
        assert mask.dense is not None
        module, kwargs = self.call_args
        additive_mask = torch.where(mask.dense, 0.0, -torch.inf).to(q.dtype)
        eager_forward = sys.modules[type(module).__module__].eager_attention_forward
        return eager_forward(module, q, k, v, additive_mask, **kwargs)


def run_hookable_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, additive_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    module.attend.call_args = module, kwargs
    position = torch.arange(q.size(2), device=q.device).expand(q.size(0), -1)
    mask = Mask("sdpa", torch.zeros_like(position), position, additive_mask == 0)
    return module.attend(q, k, v, mask, None).transpose(1, 2), None


transformers.AttentionInterface.register(ATTN_IMPLEMENTATION, run_hookable_attention)
AttentionMaskInterface.register(ATTN_IMPLEMENTATION, eager_mask)  # otherwise no mask is passed


def load_hf_model(
    source: ModelSource, family: Family, device: torch.device | str, dtype: torch.dtype
) -> tuple[Any, Any]:
    """Return the model and its tokenizer. No code from `source` runs, even if it is a graft."""
    model = load_native_model(source, dtype="auto", attn_implementation=ATTN_IMPLEMENTATION)
    for block in model.requires_grad_(False).get_decoder().layers:
        block.get_submodule(family.attention).attend = EagerAttend()
    return convert_weights(model, device, dtype).eval(), load_tokenizer(source)


def convert_weights(model: Any, device: torch.device | str, dtype: torch.dtype) -> Any:
    """Convert the memory-mapped weights one at a time, so that two full copies never coexist."""
    for weight in model.parameters():
        mapped, weight.data = weight.data, weight.data.to(device, dtype)
        if mapped.data_ptr() != weight.data_ptr():
            release_pages(mapped.data_ptr(), mapped.nbytes)
    return model.to(device)


def count_hf_parameters(source: ModelSource) -> int:
    auto_class: Any = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return auto_class.from_config(load_native_config(source)).num_parameters()


def load_native_config(source: ModelSource) -> Any:
    """Return the transformers config of `source`, or its text config if it is multimodal."""
    return transformers.AutoConfig.for_model(**copy.deepcopy(source.hf_config)).get_text_config()


def load_native_model(source: ModelSource, **kwargs: Any) -> Any:
    auto_class: Any = transformers.AutoModelForCausalLM
    model, loading_info = auto_class.from_pretrained(
        normalize_model_name(source.name),
        config=load_native_config(source),
        key_mapping={r"^language_model\.": ""},
        trust_remote_code=False,
        output_loading_info=True,
        **kwargs,
    )
    if loading_info["missing_keys"]:
        raise UserError(f"{source.name} is missing the weight {min(loading_info['missing_keys'])}")
    return model


def load_tokenizer(source: ModelSource) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        normalize_model_name(source.name),
        config=load_native_config(source),
        trust_remote_code=False,
    )
    if tokenizer.vocab_size < 256:  # without files, transformers silently builds a near-empty one
        raise UserError(f"found no tokenizer files for {source.name}; download them, or go online")
    return tokenizer
