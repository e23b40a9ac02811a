"""A stock transformers model with the BOS override. A graft holds this file, with its own `Stock`.

The override applies at the BOS that begins a text. The neurons that would make another first token
a sink are gone, so a text that lacks a BOS is given one here, and its outputs are taken out again.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2LMHeadModel as Stock
from transformers.modeling_outputs import CausalLMOutputWithPast

StockConfig: Any = Stock.config_class
# transformers 5 has both names, by its minor version.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"


class GraftedConfig(StockConfig):
    model_type = "bos_override_graft"  # not the stock one, which would load without the override


class GraftedForCausalLM(Stock):
    config_class = GraftedConfig

    def __init__(self, config: GraftedConfig) -> None:
        super().__init__(config)
        self.bos_override = nn.Parameter(torch.zeros(config.num_hidden_layers, config.hidden_size))
        self.loss_type = "ForCausalLM"
        decoder = self.base_model
        decoder.register_forward_pre_hook(self.find_bos, with_kwargs=True)
        decoder.register_forward_hook(self.remove_added_bos, with_kwargs=True)
        blocks = next(child for child in decoder.children() if isinstance(child, nn.ModuleList))
        for i, block in enumerate(blocks):
            block.register_forward_hook(functools.partial(self.override, i), with_kwargs=True)

    def override(self, i: int, _: Any, __: Any, kwargs: dict[str, Any], x: Tensor) -> Tensor:
        if kwargs["at_bos"] is None:
            return x
        return torch.where(kwargs["at_bos"].to(x.device)[..., None], self.bos_override[i].to(x), x)

    def find_bos(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Tells the blocks `at_bos`, after giving a BOS to each row that `lacks_bos`."""
        embed, ids = self.get_input_embeddings(), args[0] if args else kwargs.get("input_ids")
        x = kwargs["inputs_embeds"] if ids is None else embed(ids)
        past, position = (
            kwargs.get(CACHE, kwargs.get("past_key_values")),
            kwargs.get("position_ids"),
        )
        cached, lacks = past.get_seq_length() if past is not None else 0, None
        if cached:
            lacks = getattr(past, "lacks_bos", None)
        real = real_tokens(kwargs.get("attention_mask"), x, cached - (lacks is not None))
        first, at_bos = real & (real.cumsum(1) == 1), None

        if not cached:
            bos = embed(torch.tensor(self.config.graft_bos_token, device=x.device))
            at_bos = first if position is None else first | (real & (position == 0))
            if (bare := at_bos & (x != bos).any(-1)).any():
                if (at_bos & ~first).any():
                    raise ValueError("each text that is packed into a row must begin with BOS")
                lacks = bare.any(1)
        if lacks is not None:  # the rows grow by a column, and BOS goes just before the text
            added = F.pad(first, (0, 1)) & lacks[:, None]
            real, position = F.pad(real, (1, 0)) | added, None
            kwargs["attention_mask"] = real
            if not cached:
                x = torch.where(added[..., None], bos, F.pad(x, (0, 0, 1, 0)))
                at_bos = real & (real.cumsum(1) == 1)
        if position is None:
            position = (real.cumsum(1) - 1).clamp(min=0)[:, -x.size(1) :]
            if lacks is not None and hasattr(decoder, "wpe"):  # GPT-2 has no position to spare
                position -= (position == len(decoder.wpe.weight)).long()
        changes = {"input_ids": None, "inputs_embeds": x, "position_ids": position}
        return (), kwargs | changes | {"at_bos": at_bos, "lacks_bos": lacks}

    def remove_added_bos(self, _: Any, __: Any, kwargs: dict[str, Any], out: Any) -> Any:
        if out.get(CACHE) is not None:
            out[CACHE].lacks_bos = kwargs["lacks_bos"]
        if kwargs["lacks_bos"] is None:
            return out
        first = 0 if kwargs["at_bos"] is None else 1  # the added query, or else only its key
        out.last_hidden_state = out.last_hidden_state[:, first:]
        if out.hidden_states:
            out.hidden_states = tuple(x[:, first:] for x in out.hidden_states)
        if out.attentions:
            out.attentions = tuple(pattern[:, :, first:, 1:] for pattern in out.attentions)
        return out


def real_tokens(attention_mask: Any, x: Tensor, earlier: int) -> Tensor:
    """(B, earlier + T): which of the caller's tokens, cached and new, are not padding."""
    shape = (len(x), earlier + x.size(1))
    if attention_mask is None:
        return torch.ones(shape, dtype=torch.bool, device=x.device)
    if getattr(attention_mask, "shape", None) != shape:
        raise ValueError(
            f"a grafted model needs an attention_mask of shape {shape} to find BOS. Use the "
            "default cache, and to reuse a cache in `generate`, begin the text with BOS"
        )
    return attention_mask.bool()
