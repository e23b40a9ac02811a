"""The activations of each block, captured with temporary forward hooks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from analyze.subject import Subject

HOOKED_PARTS = ("keys", "attn_write", "mlp_norm", "mlp_in", "mlp_out", "mlp_write")


@dataclass(frozen=True)
class BlockTrace:
    """One block's activations.

    Shapes: B sequences, T tokens, C residual dimensions, M neurons, H query heads of size D.
    """

    index: int
    resid_in: Tensor  # (B, T, C)
    attn_in: Tensor  # (B, T, C), after any norm
    q: Tensor  # (B, H, T, D), after any norm and rotary embedding
    k: Tensor  # (B, H, T, D), likewise, and repeated for each query head of a group
    v: Tensor  # (B, H, T, D)
    resid_mid: Tensor  # (B, T, C), after the attention
    mlp_source: Tensor  # (B, T, C), the MLP's input: resid_mid, or resid_in in a parallel block
    mlp_in: Tensor  # (B, T, C), mlp_source after any norm
    pre_activation: Tensor  # (B, T, M)
    activation: Tensor  # (B, T, M), after any gate
    w_out: Tensor  # (C, M), the MLP's output weights
    mlp_out: Tensor  # (B, T, C), the MLP's output, after any post-norm
    resid_out: Tensor  # (B, T, C), after any override
    is_bos: Tensor  # (B, T), True at the first position that a token can attend to
    visible: Tensor  # (B, 1, T, T), True where the mask lets a query attend to a key
    has_slot: bool
    weigh: Callable[[Tensor], Tensor]  # applies the attention weights: (B, T, X) to (B, H, T, X)
    find_pattern: Callable[[], Tensor]
    v_grad: Tensor | None = None  # (B, H, T, D), the loss's gradient with respect to v, on request

    @functools.cached_property
    def pattern(self) -> Tensor:
        """The attention weights, (B, H, queries, keys). With a slot, they sum to less than 1."""
        return self.find_pattern().detach().to(self.q.dtype)

    @property
    def attention_mass(self) -> tuple[Tensor, Tensor]:
        """Each query's attention weight on BOS and on all tokens, both (B, H, T)."""
        bos_mass = self.pattern @ self.is_bos[:, None, :, None].to(self.pattern)
        return bos_mass[..., 0], self.pattern.sum(-1)


def trace(subject: Subject, tokens: Tensor) -> list[BlockTrace]:
    return reduce_blocks(subject, tokens, lambda block: block)


@torch.no_grad()
def reduce_blocks[T](
    subject: Subject, tokens: Tensor, reduce: Callable[[BlockTrace], T]
) -> list[T]:
    """Apply `reduce` to each block's trace as it completes, so that only one is held in memory."""
    with capture_traces(subject, reduce) as results:
        subject.hidden(tokens)
    return results


@contextmanager
def capture_traces[T](subject: Subject, reduce: Callable[[BlockTrace], T]) -> Iterator[list[T]]:
    """Yield a list to which every forward pass of a block appends `reduce(block_trace)`."""
    results: list[T] = []
    calls: dict[str, tuple[Any, Any]] = {}  # (args, output) by part name

    def record_call(name: str, _: Any, args: Any, output: Any) -> None:
        calls[name] = args, output[0] if isinstance(output, tuple) else output

    def record_block(index: int, _: Any, args: Any, output: Tensor) -> None:
        results.append(reduce(cast_to_float32(build_trace(subject, index, calls, args[0], output))))

    with ExitStack() as hooks:
        for i, block in enumerate(subject.blocks):
            parts = {name: subject.part(i, name) for name in HOOKED_PARTS}
            parts["attend"] = subject.part(i, "attention").attend
            for name, part in parts.items():
                if part is not None:
                    hook = functools.partial(record_call, name)
                    hooks.enter_context(part.register_forward_hook(hook))
            hooks.enter_context(block.register_forward_hook(functools.partial(record_block, i)))
        yield results


@torch.enable_grad()
def compute_value_gradients(subject: Subject, tokens: Tensor) -> list[Tensor]:
    """Return the summed loss's gradient with respect to each block's values, (B, H, T, D).

    It runs one sequence at a time to bound memory, and leaves the parameters' gradients unchanged.
    """
    values: list[Tensor] = []
    gradients = []
    with ExitStack() as hooks:
        for i in range(len(subject.blocks)):
            attend = subject.part(i, "attention").attend
            hooks.enter_context(attend.register_forward_pre_hook(lambda _, x: values.append(x[2])))
        for sequence in tokens:
            values.clear()
            logits = subject.logits(sequence[None])[0, :-1]
            loss = F.cross_entropy(logits, sequence[1:], reduction="sum")
            gradients.append(torch.autograd.grad(loss, values))
    return [torch.cat(block_gradients) for block_gradients in zip(*gradients, strict=True)]


def cast_to_float32(block: BlockTrace) -> BlockTrace:
    """Upcast the bfloat16 tensors of `block`, whose sums and squares would lose precision."""
    tensors = {key: x for key, x in vars(block).items() if isinstance(x, Tensor)}
    upcast: Any = {key: x.float() for key, x in tensors.items() if x.dtype == torch.bfloat16}
    return replace(block, **upcast)


def build_trace(
    subject: Subject, index: int, calls: dict[str, Any], resid_in: Tensor, resid_out: Tensor
) -> BlockTrace:
    (mlp_in,), pre_activation = calls["mlp_in"]
    q, k, v, mask, slot = calls["attend"][0]
    attend, group_size = subject.part(index, "attention").attend, q.size(1) // k.size(1)

    @torch.no_grad()
    def apply_attention(values: Tensor) -> Tensor:
        values = values[:, None].expand(-1, k.size(1), -1, -1)
        return attend.forward(q, k, values, mask, slot and slot._replace(value=None))  # skips hooks

    return BlockTrace(
        index=index,
        resid_in=resid_in,
        attn_in=calls["keys"][0][0],
        q=q,
        k=k.repeat_interleave(group_size, dim=1),
        v=v.repeat_interleave(group_size, dim=1),
        resid_mid=resid_in + calls["attn_write"][1],
        mlp_source=calls["mlp_norm"][0][0] if "mlp_norm" in calls else mlp_in,
        mlp_in=mlp_in,
        pre_activation=pre_activation,
        activation=calls["mlp_out"][0][0],
        w_out=subject.part(index, "mlp_out").weight.detach(),
        mlp_out=calls["mlp_write"][1],
        resid_out=resid_out,
        is_bos=mask.is_first,
        visible=mask.dense,
        has_slot=slot is not None,
        weigh=apply_attention,
        find_pattern=functools.partial(attend.pattern, q, k, mask, slot),
    )
