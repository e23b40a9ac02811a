"""transformers' interface over model.py. An export holds this file and a copy of the model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from .attention import Mask, with_rotation
from .model import GPT, GPTConfig
from .one_bos import CACHE, one_bos


class BosOverrideConfig(PretrainedConfig):
    model_type = "bos_override"


class BlockCache:
    """One layer of transformers' cache, as model.py expects its own."""

    def __init__(self, cache: Any, layer: int) -> None:
        self.cache, self.layer, self.length = cache, layer, cache.get_seq_length(layer)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.update(k, v, self.layer)


def within_learned_positions(mask: Mask, count: int, bos_was_added: bool) -> Mask:
    """If the added BOS takes a full row one past them, its last two tokens share a position."""
    if mask.position.max() > (count if bos_was_added else count - 1):
        raise ValueError(f"this model has learned positions, which end at {count}")
    return mask._replace(position=mask.position.clamp(max=count - 1))


class BosOverrideForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = BosOverrideConfig
    base_model_prefix = "transformer"

    def __init__(self, config: BosOverrideConfig) -> None:
        super().__init__(config)
        self.transformer = GPT(GPTConfig(**config.gpt))
        self.loss_type = "ForCausalLM"
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """GPT initialises itself."""

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.transformer.wte

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        cache: Any = None,  # the later name of past_key_values
        **for_loss: Any,
    ) -> CausalLMOutputWithPast:
        """Positions follow from the mask and the documents, so position_ids are not read."""
        model, past = self.transformer, past_key_values if cache is None else cache
        if input_ids is None:  # all that the model needs of the tokens is which are BOS
            assert inputs_embeds is not None, "give input_ids or inputs_embeds"
            is_bos = (inputs_embeds == model.wte.weight[model.config.bos_token]).all(-1)
            input_ids = torch.where(is_bos, model.config.bos_token, 0)
        if past is None and use_cache is not False:
            past = DynamicCache(config=self.config)
        bos = model.config.bos_token
        rows = one_bos(input_ids == bos, attention_mask, past, self.config.needs_bos)
        rows.note_in(past)
        new = rows.inputs(input_ids, bos)
        if inputs_embeds is not None:
            inputs_embeds = rows.inputs(inputs_embeds, model.wte.weight[bos])
        layers: Any = None if past is None else [BlockCache(past, i) for i in range(len(model.h))]
        idx = new if past is None else self.with_earlier_tokens(new, past)
        mask = self.mask(idx, rows.real, cached=idx.size(1) - new.size(1))
        if model.wpe is not None:
            mask = within_learned_positions(mask, model.config.block_size, rows.place is not None)

        states: Any = [] if output_hidden_states or self.config.output_hidden_states else None
        patterns: Any = [] if output_attentions or self.config.output_attentions else None
        with self.hooked(inputs_embeds, states, patterns):
            hidden = rows.outputs(model.hidden(idx, mask, layers))
        logits, loss = F.linear(hidden[:, -logits_to_keep:], model.head), None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.size(-1), **for_loss)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=None if states is None else (*map(rows.outputs, states), hidden),
            attentions=None if patterns is None else tuple(map(rows.pattern, patterns)),
            **{CACHE: past},
        )

    def with_earlier_tokens(self, new: Tensor, past: Any) -> Tensor:
        """The mask needs them. They ride in one more layer of the cache, and so follow beams."""
        layer = len(self.transformer.h)
        while len(past.layers) <= layer:
            past.layers.append(DynamicLayer())
        return past.update(new[:, None, :, None], new[:, None, :, None], layer)[0][:, 0, :, 0]

    def mask(self, idx: Tensor, real: Tensor, cached: int) -> Mask:
        """No token sees padding, which opens no document and takes no position."""
        model = self.transformer
        if real.all():
            return model.mask(idx, cached=cached)
        index = torch.arange(idx.size(1), device=idx.device)
        mask = model.mask(idx.where(real, 0), cached=cached)
        assert mask.dense is not None
        count = (real.cumsum(1) - 1).clamp(min=0)
        position = count - count.gather(1, mask.start) if model.config.reset_positions else count
        dense = mask.dense & (real[:, None, None] | (index == index[cached:, None]))
        mask = mask._replace(dense=dense, position=position[:, cached:], causal=False)
        if mask.rotation is None:
            return mask
        return with_rotation(mask, 2 * mask.rotation.size(-1), mask.rotation.dtype)

    @contextmanager
    def hooked(self, embeds: Tensor | None, states: Any, patterns: Any) -> Iterator[None]:
        """Feed the model `embeds`, and fill the lists that are given."""

        def note_pattern(attend: Any, args: Any, _: Tensor) -> None:
            q, k, _, mask, slot = args
            patterns.append(attend.pattern(q, k, mask, slot))

        with ExitStack() as hooks:
            if embeds is not None:
                hooks.enter_context(self.transformer.wte.register_forward_hook(lambda *_: embeds))
            for block in self.transformer.h:
                if states is not None:
                    hooks.enter_context(
                        block.register_forward_pre_hook(lambda _, x: states.append(x[0]))
                    )
                if patterns is not None:
                    hooks.enter_context(
                        block.get_submodule("attn.attend").register_forward_hook(note_pattern)
                    )
            yield
