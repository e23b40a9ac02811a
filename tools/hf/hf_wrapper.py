"""The transformers interface to model.py. An export includes this file and a copy of model.py."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    DynamicCache,
    GenerationMixin,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from attention import Mask, add_rotary
from model import GPT, GPTConfig
from runs.native_weights import convert_from_native
from tools.hf.one_bos import CACHE_KEY, compute_bos_layout

HUB_ARGUMENTS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


class BosOverrideConfig(PretrainedConfig):
    model_type = "bos_override"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Also read a native export, whose config.json has a native class's `model_type`."""
        stored, gpt = config_dict, config_dict["gpt"]
        if stored["model_type"] != cls.model_type:
            kept = ("auto_map", "gpt", "needs_bos", "dtype", "vocab_size", "bos_override_format")
            stored = {key: stored[key] for key in (*kept, "bos_token_id", "eos_token_id")}
            stored |= {"num_hidden_layers": gpt["n_layer"], "hidden_size": gpt["n_embd"]}
        # lm-eval cuts its windows to this length, and the inserted BOS takes a learned position.
        n_positions = gpt["block_size"] - (stored["needs_bos"] and not gpt["rope"])
        return super().from_dict(stored | {"n_positions": n_positions}, **kwargs)


class BlockCache:
    """One layer of transformers' cache, with the interface of model.py's `KVCache`."""

    def __init__(self, cache: Any, layer_index: int) -> None:
        self.cache, self.layer_index = cache, layer_index
        self.length = cache.get_seq_length(layer_index)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.update(k, v, self.layer_index)


def clamp_positions(mask: Mask, block_size: int, bos_inserted: bool) -> Mask:
    """Return `mask` with its positions limited to the `block_size` learned position embeddings.

    If the inserted BOS makes a sequence one token too long, its last two tokens share a position.
    """
    if mask.position.max() > (block_size if bos_inserted else block_size - 1):
        raise ValueError(
            f"the sequence exceeds this model's {block_size} learned positions; shorten it"
        )
    return mask._replace(position=mask.position.clamp(max=block_size - 1))


def find_packed_spans(
    position_ids: Tensor | None, attention_mask: Tensor | None, batch_size: int
) -> list[tuple[slice, slice]]:
    """Return the index of each text in the batch, or [] unless some sequence packs several."""
    if position_ids is None or (attention_mask is not None and attention_mask.dim() != 2):
        return []
    is_start, length = (position_ids == 0).expand(batch_size, -1), position_ids.size(1)
    if attention_mask is not None:
        is_start = is_start & attention_mask[:, -length:].bool()
    if is_start.sum(1).max() < 2:
        return []
    return [
        (slice(i, i + 1), slice(start, end))
        for i, row in enumerate(is_start)
        for start, end in itertools.pairwise([0, *row.nonzero()[1:, 0].tolist(), length])
    ]


class BosOverrideForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = BosOverrideConfig
    base_model_prefix = "transformer"

    def __init__(self, config: BosOverrideConfig) -> None:
        super().__init__(config)
        self.transformer = GPT(GPTConfig(**config.gpt))
        self.loss_type = "ForCausalLM"
        self.post_init()

    @classmethod
    def from_pretrained(cls, name: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Load the weights of a native export through their native class, and convert them."""
        hub_kwargs = {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs}
        stored, _ = PretrainedConfig.get_config_dict(name, **hub_kwargs)
        if stored["model_type"] == BosOverrideConfig.model_type:
            return super().from_pretrained(name, *args, **kwargs)
        auto_class: Any = AutoModelForCausalLM
        native = auto_class.from_pretrained(name, trust_remote_code=False, **hub_kwargs)
        weights = convert_from_native(native.state_dict(), stored["gpt"]["tied_head"])
        kwargs["state_dict"] = {f"transformer.{key}": tensor for key, tensor in weights.items()}
        kwargs["config"] = kwargs.get("config") or BosOverrideConfig.from_dict(stored)
        return super().from_pretrained(None, *args, **kwargs)

    def _init_weights(self, module: torch.nn.Module) -> None:
        """Do nothing, because GPT initializes its own weights."""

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
        cache: Any = None,  # the name of past_key_values in later versions of transformers
        position_ids: Tensor | None = None,
        **loss_kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Run the model. `position_ids` only marks where each of several packed texts begins."""
        model, cache = self.transformer, past_key_values if cache is None else cache
        bos_token = model.config.bos_token
        if input_ids is None:  # given embeddings, the model reads the ids only to locate BOS
            assert inputs_embeds is not None, "pass input_ids or inputs_embeds"
            is_bos = (inputs_embeds == model.wte.weight[bos_token]).all(-1)
            input_ids = torch.where(is_bos, bos_token, 0)
        if spans := find_packed_spans(position_ids, attention_mask, len(input_ids)):
            if output_attentions or (cache is not None and cache.get_seq_length()):
                raise ValueError("packed texts support neither output_attentions nor a KV cache")
            inputs = {"input_ids": input_ids, "inputs_embeds": inputs_embeds}
            inputs["attention_mask"] = attention_mask
            output = self.run_packed(spans, inputs, output_hidden_states)
            output.logits = logits = output.logits[:, -logits_to_keep:]
            if labels is None:
                return output
            loss = self.loss_function(logits, labels, logits.size(-1), **loss_kwargs)
            return CausalLMOutputWithPast(loss=loss, **output)
        if cache is None and use_cache is not False:
            cache = DynamicCache(config=self.config)
        is_bos = input_ids == bos_token
        layout = compute_bos_layout(is_bos, attention_mask, cache, self.config.needs_bos)
        layout.store_in_cache(cache)
        new_ids = layout.insert_bos(input_ids, bos_token)
        if inputs_embeds is not None:
            inputs_embeds = layout.insert_bos(inputs_embeds, model.wte.weight[bos_token])
        caches: Any = None if cache is None else [BlockCache(cache, i) for i in range(len(model.h))]
        all_ids = new_ids if cache is None else self.extend_cached_ids(new_ids, cache)
        mask = self.build_mask(all_ids, layout.token_mask, all_ids.size(1) - new_ids.size(1))
        if model.wpe is not None:
            mask = clamp_positions(mask, model.config.block_size, layout.bos_index is not None)

        states: Any = [] if output_hidden_states or self.config.output_hidden_states else None
        attentions: Any = [] if output_attentions or self.config.output_attentions else None
        with self.attach_hooks(inputs_embeds, states, attentions):
            hidden = layout.restore_output(model.hidden(all_ids, mask, caches))
        logits, loss = F.linear(hidden[:, -logits_to_keep:], model.head), None
        if labels is not None:
            loss = self.loss_function(logits, labels, logits.size(-1), **loss_kwargs)
        if states is not None:
            states = (*map(layout.restore_output, states), hidden)
        if attentions is not None:
            attentions = tuple(map(layout.restore_attention, attentions))
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=states,
            attentions=attentions,
            **{CACHE_KEY: cache},
        )

    def run_packed(
        self, spans: list[tuple[slice, slice]], inputs: dict[str, Any], output_states: bool | None
    ) -> Any:
        """Run each of `spans` as a text of its own, and join the outputs in the inputs' shape."""
        outputs = [
            self.forward(
                **{name: x[span] for name, x in inputs.items() if x is not None},
                use_cache=False,
                output_hidden_states=output_states,
            )
            for span in spans
        ]

        def join_spans(parts: Any) -> Any:
            return torch.cat(list(parts), dim=1)[0].unflatten(0, inputs["input_ids"].shape)

        states: Any = zip(*(output.hidden_states or () for output in outputs), strict=True)
        return CausalLMOutputWithPast(
            logits=join_spans(output.logits for output in outputs),
            hidden_states=tuple(map(join_spans, states)) or None,
        )

    def extend_cached_ids(self, new_ids: Tensor, cache: Any) -> Tensor:
        """Append `new_ids` to the token ids in `cache`, and return all of them for the mask.

        They are stored as an extra cache layer, so that beam search reorders them too.
        """
        layer_index = len(self.transformer.h)
        while len(cache.layers) <= layer_index:
            cache.layers.append(DynamicLayer())
        entry = new_ids[:, None, :, None]
        return cache.update(entry, entry, layer_index)[0][:, 0, :, 0]

    def build_mask(self, input_ids: Tensor, token_mask: Tensor, cache_length: int) -> Mask:
        """Return a mask in which padding is hidden, starts no document and takes no position."""
        model = self.transformer
        if token_mask.all():
            return model.mask(input_ids, cached=cache_length)
        index = torch.arange(input_ids.size(1), device=input_ids.device)
        mask = model.mask(input_ids.where(token_mask, 0), cached=cache_length)
        assert mask.dense is not None
        position = (token_mask.cumsum(1) - 1).clamp(min=0)
        if model.config.reset_positions:
            position = position - position.gather(1, mask.start)
        dense = mask.dense & (token_mask[:, None, None] | (index == index[cache_length:, None]))
        mask = mask._replace(dense=dense, position=position[:, cache_length:], causal=False)
        if mask.rotation is None:
            return mask
        return add_rotary(mask, 2 * mask.rotation.size(-1), mask.rotation.dtype)

    @contextmanager
    def attach_hooks(
        self, inputs_embeds: Tensor | None, hidden_states: Any, attentions: Any
    ) -> Iterator[None]:
        """Substitute `inputs_embeds` for the token embeddings, and append to the two lists.

        An argument that is None is skipped.
        """

        def record_attention(attend: Any, args: Any, _: Tensor) -> None:
            q, k, _, mask, slot = args
            attentions.append(attend.pattern(q, k, mask, slot))

        model = self.transformer
        with ExitStack() as hooks:
            if inputs_embeds is not None:
                hooks.enter_context(model.wte.register_forward_hook(lambda *_: inputs_embeds))
            for block in model.h:
                if hidden_states is not None:
                    hooks.enter_context(
                        block.register_forward_pre_hook(lambda _, x: hidden_states.append(x[0]))
                    )
                if attentions is not None:
                    hooks.enter_context(
                        block.get_submodule("attn.attend").register_forward_hook(record_attention)
                    )
            yield
