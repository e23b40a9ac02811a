"""Figures 1, 2 and 12: the residual stream."""

from functools import partial

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from torch import Tensor

from analyze.inside.massive_activations import normalize_block_input
from analyze.inside.prompt_trace import PromptTrace
from analyze.output.page import Section
from analyze.output.style import plot_block_panels, plot_stems, plot_token_heatmaps, set_log_scale


def build_dimension_section(traced: PromptTrace) -> Section:
    massive, blocks = traced.massive, traced.blocks
    views = {"bos_residual": ("Each block's output at BOS", [x.resid_out[0, 0] for x in blocks])}
    if not traced.check_attention_norm():
        views["bos_normalised"] = (
            "BOS after the attention norm, before its gain and bias",
            [normalize_block_input(traced.subject, block)[0, 0] for block in blocks],
        )
    for position in traced.example_positions:
        views[f"position_{position}"] = (
            f"Each block's output at position {position}",
            [block.resid_out[0, position] for block in blocks],
        )

    def draw_panel(ax: Axes, values: Tensor) -> None:
        dim = int(values.abs().argmax()) if massive.by_block else massive.dim
        other_dims = [i for i in values.abs().topk(2).indices.tolist() if i != dim]
        plot_stems(ax, values, highlight=dim, annotate=[dim, other_dims[0]])

    legend = f"{massive.dim_label} in orange; it and the largest other dim are labeled"
    figures = {
        f"01_{name}": partial(
            plot_block_panels,
            traced.select_plotted(values),
            draw_panel,
            f"{title} ({legend})",
            "dimension",
            "value",
        )
        for name, (title, values) in views.items()
    }
    summary = (
        f"Massive dimensions at BOS, largest first: {', '.join(map(str, massive.dims))}."
        if massive.exceeds_threshold
        else "No activation at BOS is massive (over 100, and 1,000 times the median)."
    )
    return Section(
        "The residual stream by dimension",
        f"{summary} Dimension {massive.dim} reaches {massive.extreme_value:,.1f}. Over "
        f"{traced.data_description}, the maximum absolute activation at non-BOS positions is "
        f"{traced.metrics['resid/max_other']:,.1f}.",
        figures,
    )


def build_norm_section(traced: PromptTrace) -> Section:
    norms = [block.resid_out[0].norm(dim=-1) for block in traced.blocks]
    bos_norms = torch.tensor(traced.get_metric_by_block("resid/norm_bos"))
    ratios = bos_norms / torch.tensor(traced.get_metric_by_block("resid/norm_other"))
    min_norm, max_norm = torch.stack(norms).clamp(min=1e-6).aminmax()

    def draw_panel(ax: Axes, values: Tensor) -> None:
        plot_stems(ax, values, highlight=0)
        ax.set_ylim(min_norm.item() / 2, max_norm.item() * 2)
        set_log_scale(ax.yaxis)

    labels = "Each block's output on the prompt (BOS in orange)", "position", "L2 norm"
    draw = partial(
        plot_block_panels, traced.select_plotted(norms), draw_panel, *labels, sharey=True
    )
    return Section(
        "Residual norm by position",
        f"Over {traced.data_description}, the norm at BOS is between {ratios.min():.3g} (block "
        f"{ratios.argmin()}) and {ratios.max():.3g} (block {ratios.argmax()}) times the mean norm "
        "at non-BOS positions.",
        {"02_norm": draw},
    )


def build_similarity_section(traced: PromptTrace) -> Section:
    unit_vectors = [F.normalize(block.resid_out[0], dim=-1) for block in traced.blocks]
    cosines = torch.stack([x @ x.T for x in unit_vectors])  # (blocks, T, T)
    T = cosines.size(1)
    non_bos_mean = (cosines[:, 1:, 1:].sum((1, 2)) - (T - 1)) / ((T - 1) * (T - 2))
    labels = traced.token_labels, "Cosine similarity of each block's output", "block"
    draw = partial(
        plot_token_heatmaps, traced.select_plotted(cosines), *labels, cmap="RdBu", vmin=-1
    )
    return Section(
        "Similarity between positions",
        f"Pairs of non-BOS positions have a mean cosine similarity of {non_bos_mean.min():.2f} to "
        f"{non_bos_mean.max():.2f}, depending on the block. Their mean cosine similarity with BOS "
        f"is {cosines[:, 0, 1:].mean():.2f}.",
        {"12_cosine": draw},
    )
