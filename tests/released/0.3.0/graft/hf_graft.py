"""A stock transformers model with the BOS override. A graft holds this file, with its own `Stock`.

The override applies at the BOS that begins a text. The neurons that would make another first token
a sink are gone, so the model supplies that BOS itself.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GPT2LMHeadModel as Stock

from .one_bos import CACHE, one_bos

StockConfig: Any = Stock.config_class
UPGRADE = "this version of transformers would misread the graft; pip install --upgrade transformers"
NOT_STOCK = "this is a graft: load it with AutoModelForCausalLM and trust_remote_code=True"


def guarded(config: dict[str, Any]) -> dict[str, Any]:
    """A stock class would load the weights without the override, so it must fail on this."""
    return config | {"vocab_size": NOT_STOCK, "stock_vocab_size": config["vocab_size"]}


class GraftedConfig(StockConfig):
    model_type = "bos_override_graft"

    @classmethod
    def from_dict(cls, stored: dict[str, Any], **settings: Any) -> Any:
        if stored.get("vocab_size") == NOT_STOCK:
            stored = stored | {"vocab_size": stored["stock_vocab_size"]}
        return super().from_dict(stored, **settings)

    def to_diff_dict(self) -> dict[str, Any]:
        return guarded(super().to_diff_dict() | {"vocab_size": self.vocab_size})


class GraftedForCausalLM(Stock):
    config_class = GraftedConfig

    def __init__(self, config: GraftedConfig) -> None:
        super().__init__(config)
        self.bos_override = nn.Parameter(torch.zeros(config.num_hidden_layers, config.hidden_size))
        self.loss_type = "ForCausalLM"
        decoder = self.base_model
        decoder.register_forward_pre_hook(self.supply_bos, with_kwargs=True)
        decoder.register_forward_hook(self.cut_outputs, with_kwargs=True)
        blocks = next(child for child in decoder.children() if isinstance(child, nn.ModuleList))
        for i, block in enumerate(blocks):
            block.register_forward_hook(functools.partial(self.override, i), with_kwargs=True)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **settings: Any) -> Any:
        """transformers renames weights between versions, and makes up those that it misses."""
        loaded: Any = super().from_pretrained(*args, output_loading_info=True, **settings)
        if missing := loaded[1]["missing_keys"]:
            raise ValueError(f"there is no weight {min(missing)}: {UPGRADE}")
        return loaded if output_loading_info else loaded[0]

    def override(self, i: int, _: Any, __: Any, kwargs: dict[str, Any], x: Tensor) -> Tensor:
        if isinstance(x, tuple) or "at_bos" not in kwargs:
            raise ValueError(UPGRADE)
        if kwargs["at_bos"] is None:
            return x
        return torch.where(kwargs["at_bos"].to(x.device)[..., None], self.bos_override[i].to(x), x)

    def supply_bos(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Also tells the blocks which tokens are `at_bos`."""
        embed, ids = self.get_input_embeddings(), args[0] if args else kwargs.get("input_ids")
        x = kwargs["inputs_embeds"] if ids is None else embed(ids)
        bos = embed(torch.tensor(self.config.graft_bos_token, device=x.device))
        is_bos, position = (x == bos).all(-1), kwargs.get("position_ids")
        cache = kwargs.get(CACHE, kwargs.get("past_key_values"))
        rows = one_bos(is_bos, kwargs.get("attention_mask"), cache)

        count = rows.real.cumsum(1)
        at_bos = rows.real & (count == 1) if rows.is_first_call else None
        if at_bos is not None and position is not None:  # which may pack several texts into a row
            new = slice(-x.size(1), None)
            if (later := (position == 0) & (rows.real & (count > 2))[:, new]).any():
                if rows.place is not None or not is_bos[later].all():
                    raise ValueError("each text that is packed into a row must begin with one BOS")
                at_bos = at_bos | later
        x = rows.inputs(x, bos)
        if position is None or rows.place is not None:
            position = (count - 1).clamp(min=0)[:, -x.size(1) :]
        if rows.place is not None:
            kwargs["attention_mask"] = rows.real
            if hasattr(decoder, "wpe"):  # GPT-2 has no position to spare for the added BOS
                position -= (position == len(decoder.wpe.weight)).long()
        changes = {"input_ids": None, "inputs_embeds": x, "position_ids": position}
        return (), kwargs | changes | {"at_bos": at_bos, "one_bos": rows}

    def cut_outputs(self, _: Any, __: Any, kwargs: dict[str, Any], out: Any) -> Any:
        rows = kwargs["one_bos"]
        rows.note_in(out.get(CACHE))
        out.last_hidden_state = rows.outputs(out.last_hidden_state)
        if out.hidden_states:
            out.hidden_states = tuple(map(rows.outputs, out.hidden_states))
        if out.attentions:
            out.attentions = tuple(map(rows.pattern, out.attentions))
        return out
