"""Figures 6 and 8: grids with one cell per block and head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from analyze.inside.massive_activations import compute_key_direction
from analyze.inside.prompt_trace import PromptTrace
from analyze.output.page import Section
from analyze.output.style import (
    BLUE,
    ORANGE,
    FigureTarget,
    create_subplots,
    get_width_inches,
    set_title,
)
from analyze.trace import BlockTrace, trace


def plot_head_grid(
    lines: Tensor,
    colors: np.ndarray,
    annotations: Tensor,
    title: str,
    block_indices: list[int],
    target: FigureTarget,
) -> Figure:
    """Plot `lines` (blocks, heads, n, 2 endpoints, 2) in unit cells, each above its annotation.

    All cells share one Axes, because laying out hundreds of Axes would take minutes.
    """
    lines, colors = lines[block_indices], colors[block_indices]
    annotations = annotations[block_indices]
    L, H = annotations.shape
    cell_size = min(0.8, (get_width_inches(target) - 0.5) / H)
    figure, ((ax,),) = create_subplots(1, 1, L * cell_size + 1.1, target)
    centers = np.stack(np.meshgrid(np.arange(H), np.arange(L)), axis=-1)[:, :, None, None]
    segments = (lines.cpu().numpy() * [1, -1] + centers - [0, 0.09]).reshape(-1, 2, 2)
    linewidth = float(np.clip(16 * cell_size / lines.size(2), 0.5, 1.5))
    ax.add_collection(
        LineCollection(list(segments), colors=colors.ravel().tolist(), linewidths=linewidth)
    )
    for (row, head), value in np.ndenumerate(annotations.cpu().numpy()):
        ax.text(head, row + 0.45, f"{value:.2f}", ha="center", fontsize=min(7, 20 * cell_size))
    ax.hlines(np.arange(L + 1) - 0.5, -0.5, H - 0.5, color="#dddddd", linewidth=0.6)
    ax.vlines(np.arange(H + 1) - 0.5, -0.5, L - 0.5, color="#dddddd", linewidth=0.6)
    ax.set(xticks=range(H), xlim=(-0.5, H - 0.5), ylim=(L - 0.5, -0.5))
    ax.set_yticks(range(L), map(str, block_indices))
    ax.set(xlabel="head", ylabel="block", aspect="equal")
    set_title(figure, title)
    return figure


def compute_cosines(vectors: Tensor, reference: Tensor) -> Tensor:
    """Return the cosines of `vectors` (blocks, heads, n, D) with `reference` (blocks, heads, D)."""
    return F.cosine_similarity(vectors, reference[:, :, None], dim=-1)


def plot_angles(
    cosines: Tensor, title: str, block_indices: list[int], target: FigureTarget
) -> None:
    """Plot each position as a ray at its exact angle to the reference vector, a black arrow."""
    origin = cosines.new_tensor([0, -0.2])
    endpoints = origin + 0.44 * torch.stack([cosines, (1 - cosines**2).clamp(min=0).sqrt()], dim=-1)
    lines = torch.stack([origin.expand_as(endpoints), endpoints], dim=-2)
    title += (
        ": a ray is a position, at its true angle to the black arrow; the number is the mean cosine"
    )
    colors = np.where(cosines.cpu().numpy() < 0, ORANGE, BLUE)
    figure = plot_head_grid(lines, colors, cosines.mean(-1), title, block_indices, target)
    x, y = np.meshgrid(np.arange(cosines.size(1)), np.arange(len(block_indices)))
    arrow_style: dict[str, Any] = {
        "angles": "xy",
        "scale_units": "xy",
        "scale": 1,
        "units": "xy",
        "width": 0.018,
    }
    figure.axes[0].quiver(x, y + 0.11, np.full(x.shape, 0.46), np.zeros(x.shape), **arrow_style)


def plot_cosine_heatmaps(cosines_by_title: dict[str, Tensor], target: FigureTarget) -> None:
    figure, axes = create_subplots(2, 2, 4, target, sharex=True, sharey=True)
    for ax, (title, cosines) in zip(axes.flat, cosines_by_title.items(), strict=True):
        means = cosines.mean(-1).cpu().numpy()
        image = ax.imshow(means, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
        ax.set_title(title.replace(" vs. ", "\nvs. "))
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    figure.supxlabel("head")
    figure.supylabel("block")
    figure.colorbar(image, ax=axes, label="mean cosine over positions", pad=0.01)


def stack_blocks(blocks: list[BlockTrace], get_tensor: Callable[[BlockTrace], Tensor]) -> Tensor:
    return torch.stack([get_tensor(block) for block in blocks])


def build_alignment_section(traced: PromptTrace) -> Section:
    subject, w_k_label = (
        traced.subject,
        f"W_K[{'dim' if traced.massive.by_block else traced.massive.dim}]",
    )
    w_k = stack_blocks(
        traced.blocks, lambda block: compute_key_direction(subject, block, traced.massive)
    )
    q = stack_blocks(traced.blocks, lambda block: block.q[0, :, 1:])
    k = stack_blocks(traced.blocks, lambda block: block.k[0])
    long_q = stack_blocks(trace(subject, traced.long_tokens), lambda block: block.q[0, :, 1:])
    views = {
        "queries": (f"Queries vs. {w_k_label}", compute_cosines(q, w_k)),
        "keys": (f"Non-BOS keys vs. {w_k_label}", compute_cosines(k[:, :, 1:], w_k)),
        "queries_bos_key": ("Queries vs. BOS's key", compute_cosines(q, k[:, :, 0])),
        "queries_next_key": ("Queries vs. the next key", compute_cosines(q, k[:, :, 1])),
    }
    figures = {"06_cosines": partial(plot_cosine_heatmaps, dict(views.values()))}
    long_title = f"Queries of a longer prompt vs. {w_k_label}"
    views["queries_long"] = long_title, compute_cosines(long_q, w_k)
    figures |= {
        f"06_{name}": partial(plot_angles, cosines, title, traced.plotted_blocks)
        for name, (title, cosines) in views.items()
    }
    stats = traced.alignment
    return Section(
        "Query and key directions",
        f"From block {traced.first_deep_block} on, over {traced.data_description}, "
        f"{stats['queries_positive']:.1%} of queries have a positive dot product with {w_k_label}, "
        f"at a mean cosine of {stats['query_cosine']:.2f}, and {stats['keys_negative']:.1%} of "
        "non-BOS keys have a negative one. The heatmaps cover every head, and the angle plots "
        "cover the selected blocks. A ray is blue if its cosine is positive. Only its angle to "
        "the reference is meaningful, so all rays point up. The post projects onto a plane and "
        "then normalizes, which makes the angles look smaller.",
        figures,
    )


def build_kv_norms_section(traced: PromptTrace) -> Section:
    figures, ratios = {}, {}
    for name, vectors in {
        "key": [block.k[0] for block in traced.blocks],
        "value": [block.v[0] for block in traced.blocks],
    }.items():
        norms = torch.stack(vectors).norm(dim=-1).cpu()  # (blocks, heads, T)
        ratios[name] = norms[..., 0] / norms[..., 1:].mean(-1)
        x = torch.linspace(-0.42, 0.42, norms.size(-1)).expand_as(norms)
        bottom, height = torch.full_like(x, -0.34), 0.68 * norms / norms.amax(-1, keepdim=True)
        figures[f"08_{name}s"] = partial(
            plot_head_grid,
            torch.stack([torch.stack([x, y], dim=-1) for y in (bottom, bottom + height)], dim=-2),
            np.where(x == x.min(), ORANGE, BLUE),
            ratios[name],
            f"L2 norm of each {name} by position, from zero, scaled per cell: "
            "BOS in orange; the number is its norm divided by the non-BOS mean",
            traced.plotted_blocks,
        )
    return Section(
        "Key and value norms",
        f"From block {traced.first_deep_block} on, in the median head on the prompt, BOS's key has "
        f"{ratios['key'][traced.first_deep_block :].median():.2f} times the mean non-BOS norm, and "
        f"its value {ratios['value'][traced.first_deep_block :].median():.2f} times. Attention to "
        "a small value vector adds little to the output.",
        figures,
    )
