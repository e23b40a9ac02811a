"""A subject: a model under analysis, of any family, with uniform access to its modules."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

from common.errors import UserError

import torch
from torch import Tensor, nn

from analyze.families import FAMILIES, Family
from data.evaluation_set import EvaluationSet
from data.tokenizer import NumberTokenizer, Tokenizer, get_tokenizer
from engine.device import to_device
from engine.loss import center_head
from engine.memory import get_total_memory, require_memory
from engine.onednn_linear import FastLinear, apply_fast_linear, replace_linear_layers
from model import GPT
from runs.huggingface import load_native_gpt2
from runs.identity import require_unchanged_dataset
from runs.model_loading import load_model, restore_model
from runs.model_source import ModelSource, SourceKind, resolve_model_source
from runs.run_info import RunInfo

Precision = Literal["auto", "float32", "bfloat16"]
MEMORY_OVERHEAD = 1.15  # times the weights, for activations and one layer's quantized copy


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    family: Family
    embedding: nn.Module
    blocks: nn.ModuleList
    hidden: Callable[[Tensor], Any]  # runs the blocks without the LM head
    logits: Callable[[Tensor], Tensor]
    encode: Callable[[str], Iterable[int]]  # adds no BOS
    decode: Callable[[list[int]], str]
    bos: int  # the document separator, in a model that has no BOS
    block_size: int  # the sequence length that it was trained on
    has_rope: bool  # and can therefore read longer sequences
    tokenizer: Tokenizer | None = None  # None if it has a transformers tokenizer
    run: RunInfo | None = None  # the run that trained it

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    @property
    def is_toy(self) -> bool:
        """Whether it is a model of the toy task, whose tokens are numbers and not text."""
        return isinstance(self.tokenizer, NumberTokenizer)

    def part(self, block: int, name: str) -> Any:
        """Return the module of `block` that the `Family` field `name` refers to, or None."""
        path = getattr(self.family, name)
        return self.blocks[block].get_submodule(path) if path else None

    def get_norm_gain(self, block: int, norm_name: str) -> Tensor:
        return self.part(block, norm_name).weight.detach() + self.family.gain_offset

    def is_bos(self, tokens: Tensor) -> Tensor:
        """Return a mask (B, T) of the first position that each token can attend to."""
        index = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
        return index == (self.model.mask(tokens).start if isinstance(self.model, GPT) else 0)

    def tokens(self, text: str) -> Tensor:
        """Return BOS and the token ids of `text`, as (1, T)."""
        return torch.tensor([[self.bos, *map(int, self.encode(text))]], device=self.device)

    def choose_sequence_length(self, requested: int | None, default: int) -> int:
        """Return the `requested` --block_size, or else `default` up to the training length."""
        if requested and requested > self.block_size and not self.has_rope:
            raise UserError(
                f"--block_size={requested} must be at most {self.block_size}, where this model's "
                "learned positions end"
            )
        return requested or min(default, self.block_size)

    def encode_sequences(self, evaluation_set: EvaluationSet) -> list[Tensor]:
        """Return each sequence in this model's vocabulary, as (1, at most its original length)."""
        require_unchanged_dataset(
            self.run, evaluation_set.dataset, evaluation_set.dataset_fingerprint
        )
        token_ids, tokenizer = evaluation_set.token_ids, evaluation_set.tokenizer
        if self.tokenizer == tokenizer:
            return list(to_device(token_ids, self.device).split(1))
        if self.is_toy or isinstance(tokenizer, NumberTokenizer):
            raise UserError(
                f"the dataset {evaluation_set.dataset} is not in this model's vocabulary"
            )
        # Tokenize the text of each sequence's first document again.
        targets = token_ids[:, 1:].tolist()
        documents = (x[: [*x, tokenizer.bos].index(tokenizer.bos)] for x in targets)
        # A sequence may begin or end inside a UTF-8 character, whose other bytes are dropped.
        texts = [tokenizer.to_bytes(document).decode(errors="ignore") for document in documents]
        return [self.tokens(text)[:, : token_ids.shape[1]] for text in texts if text]


def install_override(subject: Subject, vectors: Tensor) -> ExitStack:
    """Replace each block's output at position 0 by its row of `vectors`, until the stack closes."""
    hooks = ExitStack()
    for block, vector in zip(subject.blocks, vectors.to(subject.device), strict=True):

        def hook(_module: Any, _args: Any, x: Tensor, vector: Tensor = vector) -> Tensor:
            return torch.cat([vector.to(x).expand(len(x), 1, -1), x[:, 1:]], dim=1)

        hooks.enter_context(block.register_forward_hook(hook))
    return hooks


def load_subject(
    source: str | ModelSource, device: torch.device | str = "cpu", dtype: Precision = "float32"
) -> Subject:
    """Load a run, a checkpoint, or a Hugging Face name or directory, with frozen weights."""
    if not isinstance(source, ModelSource):
        source = resolve_model_source(source)
    if source.family not in FAMILIES:
        raise UserError(
            f"{source.name} is of the family '{source.family}'; supported: {', '.join(FAMILIES)}"
        )
    if not source.is_native:
        subject = prepare_gpt(load_model(source), device, dtype)
    elif source.family == "gpt2":
        model = restore_model(load_native_gpt2(source.name, source.hf_config), source.name)
        subject = prepare_gpt(model, device, dtype)
    else:
        subject = load_hf_subject(source, device, dtype)
    if source.kind is SourceKind.GRAFT:
        install_override(subject, source.load_graft_vectors())  # never removed
    return replace(subject, run=source.info)


def wrap_gpt(model: GPT) -> Subject:
    tokenizer = get_tokenizer(model.config.vocab_size)

    def compute_logits(tokens: Tensor) -> Tensor:
        head = model.head if model.head.element_size() > 2 else center_head(model.head)
        return apply_fast_linear(model.hidden(tokens), head)

    return Subject(
        model,
        FAMILIES["gpt2"],
        model.wte,
        model.h,
        hidden=model.hidden,
        logits=compute_logits,
        encode=tokenizer.encode,
        decode=tokenizer.decode,
        bos=model.config.bos_token,
        block_size=model.config.block_size,
        has_rope=model.config.rope,
        tokenizer=tokenizer,
    )


def prepare_gpt(model: GPT, device: torch.device | str, precision: Precision) -> Subject:
    """Freeze `model`, move it to `device`, and give it the fast linear layers."""
    dtype = choose_analysis_dtype(sum(p.numel() for p in model.parameters()), device, precision)
    replace_linear_layers(model, FastLinear)
    return wrap_gpt(model.to(device, dtype).eval().requires_grad_(False))


def load_hf_subject(
    source: ModelSource, device: torch.device | str, precision: Precision
) -> Subject:
    from analyze.inside.hf_models import (
        count_hf_parameters,  # a slow import
        load_hf_model,
    )

    family = FAMILIES[source.family]
    dtype = choose_analysis_dtype(count_hf_parameters(source), device, precision)
    model, tokenizer = load_hf_model(source, family, device, dtype)
    decoder, config = model.get_decoder(), model.config
    bos_candidates = tokenizer.bos_token_id, config.bos_token_id, tokenizer.eos_token_id
    return Subject(
        model,
        family,
        model.get_input_embeddings(),
        decoder.layers,
        hidden=lambda tokens: decoder(tokens, use_cache=False),
        logits=lambda tokens: model(tokens, use_cache=False).logits,
        encode=lambda text: tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True
        ),
        decode=tokenizer.decode,
        bos=next(token for token in bos_candidates if token is not None),
        block_size=config.max_position_embeddings,
        has_rope=bool(getattr(config, "rope_parameters", None)),
    )


def choose_analysis_dtype(
    parameter_count: int, device: torch.device | str, precision: Precision
) -> torch.dtype:
    """Resolve `precision`, where auto is float32 if `device` has the memory for it."""
    device = torch.device(device)
    if precision == "auto" and MEMORY_OVERHEAD * 4 * parameter_count > get_total_memory(device):
        print(f"using bfloat16, since {parameter_count:,} float32 parameters exceed the memory")
        precision = "bfloat16"
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    hint = "set --dtype=bfloat16" if dtype == torch.float32 else "use a larger machine"
    required_bytes = int(MEMORY_OVERHEAD * dtype.itemsize * parameter_count)
    require_memory(required_bytes, device, f"{parameter_count:,} parameters in {dtype}", hint)
    return dtype
