"""A native transformers model with the BOS override. A graft includes an exact copy of this file.

The graft's config.json selects the base classes by name: `GraftedLlamaForCausalLM` is
`GraftedForCausalLM` mixed into transformers' `LlamaForCausalLM`, and `GraftedLlamaConfig` is
`GraftedConfig` mixed into `LlamaConfig`.

The override applies at the BOS that begins a text. The neurons that would turn another first token
into an attention sink are pruned, so the model inserts that BOS itself.
"""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .one_bos import CACHE_KEY, compute_bos_layout

CLASS_PREFIX = "Grafted"
VERSION_ERROR = (
    "this version of transformers is incompatible with the graft; "
    "run `pip install --upgrade transformers`"
)
# This text is stored in config.json, so it must not change.
VOCAB_SIZE_GUARD = "this is a graft: load it with AutoModelForCausalLM and trust_remote_code=True"
Mixin: Any = object  # tells type checkers that the other base class is known only at run time


def add_vocab_size_guard(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with an invalid vocab_size, on which a native class fails.

    It would otherwise load the weights without the override.
    """
    return config | {"vocab_size": VOCAB_SIZE_GUARD, "stock_vocab_size": config["vocab_size"]}


class GraftedConfig(Mixin):
    model_type = "bos_override_graft"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if config_dict.get("vocab_size") == VOCAB_SIZE_GUARD:
            config_dict = config_dict | {"vocab_size": config_dict["stock_vocab_size"]}
        return super().from_dict(config_dict, **kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        return add_vocab_size_guard(super().to_diff_dict() | {"vocab_size": self.vocab_size})


class GraftedForCausalLM(Mixin):
    def __init__(self, config: GraftedConfig) -> None:
        super().__init__(config)
        self.bos_override = nn.Parameter(torch.zeros(config.num_hidden_layers, config.hidden_size))
        self.loss_type = "ForCausalLM"
        decoder = self.base_model
        decoder.register_forward_pre_hook(self.insert_bos, with_kwargs=True)
        decoder.register_forward_hook(self.restore_outputs, with_kwargs=True)
        blocks = next(child for child in decoder.children() if isinstance(child, nn.ModuleList))
        for i, block in enumerate(blocks):
            block.register_forward_hook(functools.partial(self.apply_override, i), with_kwargs=True)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Load the model, and reject missing weights, which transformers initializes randomly.

        Weights can go missing because transformers renames them between versions.
        """
        model, loading_info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        if missing_keys := loading_info["missing_keys"]:
            raise ValueError(f"the weight {min(missing_keys)} is missing: {VERSION_ERROR}")
        return (model, loading_info) if output_loading_info else model

    def apply_override(self, i: int, _: Any, __: Any, kwargs: dict[str, Any], x: Tensor) -> Tensor:
        """Return the output `x` of block `i`, with the block's override vector at BOS."""
        if isinstance(x, tuple) or "at_bos" not in kwargs:
            raise ValueError(VERSION_ERROR)
        if kwargs["at_bos"] is None:
            return x
        return torch.where(kwargs["at_bos"].to(x.device)[..., None], self.bos_override[i].to(x), x)

    def insert_bos(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Give each sequence exactly one BOS, and pass the mask `at_bos` to the blocks."""
        embedding = self.get_input_embeddings()
        input_ids = args[0] if args else kwargs.get("input_ids")
        x = kwargs["inputs_embeds"] if input_ids is None else embedding(input_ids)
        bos_embedding = embedding(torch.tensor(self.config.graft_bos_token, device=x.device))
        is_bos, position_ids = (x == bos_embedding).all(-1), kwargs.get("position_ids")
        cache = kwargs.get(CACHE_KEY, kwargs.get("past_key_values"))
        layout = compute_bos_layout(is_bos, kwargs.get("attention_mask"), cache)

        token_count = layout.token_mask.cumsum(1)
        at_bos = layout.token_mask & (token_count == 1) if layout.is_first_call else None
        if at_bos is not None and position_ids is not None:  # they may pack several texts
            can_start_text = (layout.token_mask & (token_count > 2))[:, -x.size(1) :]
            if (packed_starts := (position_ids == 0) & can_start_text).any():
                if layout.bos_index is not None or not is_bos[packed_starts].all():
                    raise ValueError("each text in a packed sequence must begin with one BOS")
                at_bos = at_bos | packed_starts
        x = layout.insert_bos(x, bos_embedding)
        if position_ids is None or layout.bos_index is not None:
            position_ids = (token_count - 1).clamp(min=0)[:, -x.size(1) :]
        if layout.bos_index is not None:
            kwargs["attention_mask"] = layout.token_mask
            if hasattr(decoder, "wpe"):  # GPT-2 has no extra position embedding for an inserted BOS
                position_ids -= (position_ids == len(decoder.wpe.weight)).long()
        inputs = {"input_ids": None, "inputs_embeds": x, "position_ids": position_ids}
        return (), kwargs | inputs | {"at_bos": at_bos, "bos_layout": layout}

    def restore_outputs(self, _: Any, __: Any, kwargs: dict[str, Any], output: Any) -> Any:
        """Restore the decoder's `output` to the shape of the caller's input."""
        layout = kwargs["bos_layout"]
        layout.store_in_cache(output.get(CACHE_KEY))
        output.last_hidden_state = layout.restore_output(output.last_hidden_state)
        if output.hidden_states:
            output.hidden_states = tuple(map(layout.restore_output, output.hidden_states))
        if output.attentions:
            output.attentions = tuple(map(layout.restore_attention, output.attentions))
        return output


@functools.cache  # transformers and pickle compare classes by identity
def build_grafted_class(native_class: Any) -> type:
    """Return the grafted subclass of `native_class`, a config or model class of transformers."""
    name = CLASS_PREFIX + native_class.__name__
    attributes: dict[str, Any] = {"__module__": __name__}  # save_pretrained copies this module
    if issubclass(native_class, transformers.PreTrainedConfig):
        return type(name, (GraftedConfig, native_class), attributes)
    attributes["config_class"] = build_grafted_class(native_class.config_class)
    return type(name, (GraftedForCausalLM, native_class), attributes)


def __getattr__(name: str) -> type:
    """Resolve a class `name` from config.json's auto_map, such as GraftedLlamaForCausalLM."""
    if not name.startswith(CLASS_PREFIX):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return build_grafted_class(getattr(transformers, name.removeprefix(CLASS_PREFIX)))
