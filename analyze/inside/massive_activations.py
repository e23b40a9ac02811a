"""The data for the post's figures: the massive dimension, and how attention uses it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from analyze.subject import Subject
from analyze.trace import BlockTrace, capture_traces

PERTURBATION_SIZE = 0.1  # of the post's intervention, in units of the normalized residual


def is_massive(x: Tensor) -> Tensor:
    """Return where |x| exceeds both 100 and 1,000 times the median (Sun et al., arXiv 2402.17762).

    The median is per token, so the result at BOS does not depend on the prompt.
    """
    return x.abs() > (1000 * x.abs().median(-1, keepdim=True).values).clamp(min=100)


def compute_sequence_losses(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return each sequence's mean loss, given `logits` for `tokens` or for `tokens[:, :-1]`."""
    pairs = zip(logits, tokens[:, 1:], strict=True)
    return torch.stack([F.cross_entropy(x[: len(targets)], targets) for x, targets in pairs])


@dataclass(frozen=True)
class MassiveActivation:
    dims: list[int]  # largest first; only the largest dimension if none exceeds the threshold
    exceeds_threshold: bool
    dim: int  # the dimension that the figures plot
    extreme_value: float  # the signed value of largest magnitude in `dim` at BOS
    control_dim: int  # a typical dimension: the one whose maximum magnitude at BOS is the median
    creator_block: int  # the block whose MLP output contributes the most to `dim`
    by_block: tuple["MassiveActivation", ...] = ()  # for each block's input, if they are unrelated

    def get_for_block(self, index: int) -> "MassiveActivation":
        """Return the dimension that the attention of block `index` reads."""
        return self.by_block[index] if self.by_block else self

    @property
    def dim_label(self) -> str:
        return "each block's largest dim" if self.by_block else f"dim {self.dim}"

    @property
    def control_label(self) -> str:
        return "each block's median dim" if self.by_block else f"dim {self.control_dim}"

    @property
    def sign(self) -> int:
        return -1 if self.extreme_value < 0 else 1


def find_massive_activation(blocks: list[BlockTrace], dim: int | None = None) -> MassiveActivation:
    """Describe the residual dimension `dim`, which defaults to the largest one at BOS.

    If the blocks replace BOS's residual instead of adding to it, each input has its own largest.
    """
    outputs = torch.stack([block.resid_out[0, 0] for block in blocks])
    sums = torch.stack([(block.resid_mid + block.mlp_out)[0, 0] for block in blocks])
    if dim is not None or is_close(sums, outputs):
        return describe_dimension(blocks, outputs, dim)
    # The inputs, since no attention reads the last block's output.
    inputs = torch.stack([block.resid_in[0, 0] for block in blocks])
    by_block = tuple(describe_dimension(blocks, x[None], None) for x in inputs)
    return replace(describe_dimension(blocks, inputs, None), by_block=by_block)


def describe_dimension(
    blocks: list[BlockTrace], bos_residual: Tensor, dim: int | None
) -> MassiveActivation:
    """Describe `dim`, or else the largest dimension, of the vectors `bos_residual` (N, C)."""
    massive = is_massive(bos_residual).any(0)
    order = bos_residual.abs().amax(0).argsort(descending=True, stable=True)
    dims = order[massive[order]].tolist() or order[:1].tolist()
    dim = dims[0] if dim is None else dim
    extreme_value = bos_residual[bos_residual[:, dim].abs().argmax(), dim]
    mlp_outputs = torch.stack([block.mlp_out[0, 0, dim] for block in blocks]) * extreme_value.sign()
    control_dim = int(order[order != dim][len(order) // 2 - 1])
    return MassiveActivation(
        dims, bool(massive.any()), dim, extreme_value.item(), control_dim, int(mlp_outputs.argmax())
    )


def normalize_block_input(subject: Subject, block: BlockTrace) -> Tensor:
    """Apply the attention's norm to `block.resid_in`, without its gain and bias, as in the post."""
    x = block.resid_in
    if isinstance(subject.part(block.index, "attn_norm"), nn.LayerNorm):
        return F.layer_norm(x, x.shape[-1:])
    return F.rms_norm(x, x.shape[-1:])


def compute_input_direction(subject: Subject, block_index: int, dim: int) -> Tensor:
    """Return the change in the attention's input per unit of the normalized residual in `dim`.

    As in the post's TransformerLens, a LayerNorm's gain and centering are folded into the weights.
    """
    gain = subject.get_norm_gain(block_index, "attn_norm")
    unit_vector = torch.zeros_like(gain)
    unit_vector[dim] = 1
    if isinstance(subject.part(block_index, "attn_norm"), nn.LayerNorm):
        unit_vector -= unit_vector.mean()
    return gain * unit_vector


def project_to_keys(
    subject: Subject, block: BlockTrace, attn_in: Tensor, bias: bool = False
) -> Tensor:
    """Apply only the key projection to `attn_in` (C,), giving a key per query head, (H, D).

    The rotary embedding is the identity at BOS, so the result is comparable with rotated queries.
    """
    layer, head_size = subject.part(block.index, "keys"), block.k.size(-1)
    outputs = F.linear(attn_in, layer.weight, layer.bias if bias else None)
    keys = subject.family.key_rows(outputs, head_size).reshape(-1, head_size)
    return keys.repeat_interleave(block.q.size(1) // len(keys), dim=0)


def is_close(derived: Tensor, traced: Tensor) -> bool:
    return bool((derived - traced).norm() <= 1e-3 * traced.norm())


def has_linear_keys(subject: Subject, blocks: list[BlockTrace]) -> bool:
    """Return whether `project_to_keys` reproduces the traced BOS key. It does not with QK norm."""
    return all(
        is_close(project_to_keys(subject, block, block.attn_in[0, 0], bias=True), block.k[0, :, 0])
        for block in blocks
    )


def has_additive_residual(blocks: list[BlockTrace]) -> bool:
    """Return whether each block only adds its attention and MLP outputs, at non-BOS positions."""
    return all(
        is_close((block.resid_mid + block.mlp_out)[~block.is_bos], block.resid_out[~block.is_bos])
        for block in blocks
    )


def compute_key_direction(
    subject: Subject, block: BlockTrace, massive: MassiveActivation
) -> Tensor:
    """Return W_K[dim], (H, D): the change in the BOS key as the massive activation grows."""
    massive = massive.get_for_block(block.index)
    input_direction = compute_input_direction(subject, block.index, massive.dim)
    return massive.sign * project_to_keys(subject, block, input_direction)


def compute_alignment(
    subject: Subject, block: BlockTrace, massive: MassiveActivation
) -> dict[str, Tensor]:
    """Return the cosine similarity of non-BOS queries and keys with W_K[dim], each (H, tokens)."""
    direction, non_bos = compute_key_direction(subject, block, massive)[:, None], ~block.is_bos[0]
    return {
        "queries": F.cosine_similarity(block.q[0][:, non_bos], direction, dim=-1),
        "keys": F.cosine_similarity(block.k[0][:, non_bos], direction, dim=-1),
    }


@dataclass(frozen=True)
class Intervention:
    """The effects of perturbing the attention's input at BOS.

    Axis 0 is the perturbed block. Axis 1 is: massive up, massive down, control up, control down.
    """

    attention: Tensor  # (blocks, 4, H, T - 1): the change in that block's attention to BOS
    value: Tensor  # (blocks, 4): the change in that block's BOS values, relative to their norm
    loss: Tensor  # (blocks, 4): the change in the loss


def run_intervention(subject: Subject, tokens: Tensor, massive: MassiveActivation) -> Intervention:
    results = [perturb_block(subject, tokens, massive, i) for i in range(len(subject.blocks))]
    return Intervention(*map(torch.stack, zip(*results, strict=True)))


def perturb_block(
    subject: Subject, tokens: Tensor, massive: MassiveActivation, index: int
) -> tuple[Tensor, Tensor, Tensor]:
    massive = massive.get_for_block(index)
    delta = PERTURBATION_SIZE * massive.sign * compute_input_direction(subject, index, massive.dim)
    control = PERTURBATION_SIZE * compute_input_direction(subject, index, massive.control_dim)
    # One perturbation per sequence of the batch; the first sequence is the unperturbed reference.
    perturbations = torch.stack([0 * delta, delta, -delta, control, -control])
    batch = tokens.expand(len(perturbations), -1)

    def perturb_bos(_: Any, __: Any, output: Tensor) -> Tensor:
        return torch.cat([output[:, :1] + perturbations[:, None], output[:, 1:]], dim=1)

    with (
        subject.part(index, "attn_norm").register_forward_hook(perturb_bos),
        capture_traces(subject, lambda x: [x.pattern, x.v] if x.index == index else []) as captured,
    ):
        losses = compute_sequence_losses(subject.logits(batch), batch)
    pattern, v = captured[index]
    bos_attention, bos_values = pattern[:, :, 1:, 0], v[:, :, 0].flatten(1)
    value_change = (bos_values[1:] - bos_values[0]).norm(dim=1) / bos_values[0].norm()
    return bos_attention[1:] - bos_attention[0], value_change, losses[1:] - losses[0]


def compute_bos_key_components(
    subject: Subject, block: BlockTrace, head: int, massive: MassiveActivation
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the key norm and the unscaled attention logit per query, each (T,).

    The entries are the BOS key, its components, and each query's highest-scoring non-BOS key.
    """
    norm, q, k = subject.part(block.index, "attn_norm"), block.q[0, head], block.k[0, head]
    bias, massive = getattr(norm, "bias", None), massive.get_for_block(block.index)
    unbiased = block.attn_in[0, 0] - (0 if bias is None else bias)
    activation = (
        unbiased[massive.dim] / subject.get_norm_gain(block.index, "attn_norm")[massive.dim]
    )
    direction = compute_key_direction(subject, block, massive)[head]
    keys = {
        "BOS key": k[0],
        "without bias": project_to_keys(subject, block, unbiased)[head],
        f"from dim {massive.dim} alone": activation * massive.sign * direction,
    }
    components = {name: (key.norm().expand(len(q)), q @ key) for name, key in keys.items()}
    attended = block.pattern[0, head] > 0
    attended[:, 0] = False
    logits, indices = (q @ k.T).masked_fill(~attended, -torch.inf).max(-1)
    nan_mask = torch.where(attended.any(-1), 0, torch.nan)  # the BOS query has no other key
    return components | {"best other key": (k[indices].norm(dim=-1) + nan_mask, logits + nan_mask)}


def compute_rotation_to_first_axis(direction: Tensor) -> Tensor:
    """Return an orthogonal matrix R (D, D) such that R @ direction = (|direction|, 0, 0, ...)."""
    q, r = torch.linalg.qr(direction[:, None], mode="complete")
    return q.T * torch.where(r[0, 0] < 0, -1, 1)
