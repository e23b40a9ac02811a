"""Figures 9, 10 and 11: the MLP weights that produce the massive activation."""

from functools import partial
from typing import Any

import torch
from matplotlib.ticker import MaxNLocator

from analyze.inside.prompt_trace import PromptTrace
from analyze.metrics import compute_l2_norm
from analyze.output.page import Section
from analyze.output.style import (
    BLUE,
    GRAY,
    ORANGE,
    FigureTarget,
    create_subplot_row,
    create_subplots,
    plot_block_panels,
    plot_stems,
    set_title,
)


def build_growth_section(traced: PromptTrace) -> Section:
    massive, dim = traced.massive, traced.massive.dim
    residuals = [
        (block.resid_in, block.resid_mid, block.resid_mid + block.mlp_out, block.resid_out)
        for block in traced.blocks
    ]
    values = torch.tensor([[x[0, 0, dim] for x in stages] for stages in residuals])  # (blocks, 4)
    x = torch.arange(len(residuals))[:, None] + torch.tensor([-0.45, -0.2, 0.05, 0.3])
    is_overridden = not torch.allclose(values[:, 2], values[:, 3], rtol=1e-3, atol=1e-3)

    def draw_figure(target: FigureTarget) -> None:
        figure, ((ax,),) = create_subplots(1, 1, 2.6, target)
        ax.plot(x.flatten(), values.flatten(), color=GRAY, linewidth=1)
        ax.plot(x[:, 1], values[:, 1], "s", color=BLUE, label="after the attention")
        ax.plot(x[:, 2], values[:, 2], "o", color=ORANGE, label="after the MLP")
        if is_overridden:
            ax.plot(x[:, 3], values[:, 3], "D", color="black", label="after the override")
        ax.set(xlabel="block", ylabel=f"dim {dim} at BOS", xlim=(-0.6, len(residuals) - 0.4))
        ax.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        figure.legend(loc="outside upper center", ncols=2)

    deltas = values.diff(dim=1)  # (blocks, 3): from the attention, the MLP and the override
    max_attention_block = int(deltas[:, 0].abs().argmax())
    return Section(
        "Growth of the leading dimension",
        f"Dimension {dim} peaks at {massive.extreme_value:,.1f}. Block {massive.creator_block}'s "
        f"MLP contributes the most, {deltas[massive.creator_block, 1]:,.1f}. The largest "
        f"contribution of an attention layer is {deltas[max_attention_block, 0]:+,.1f}, in block "
        f"{max_attention_block}.",
        {"09_growth": draw_figure},
        notes=["The override then replaces each block's output at BOS."] if is_overridden else [],
    )


def build_forward_pass_section(traced: PromptTrace) -> Section:
    dim, block = traced.massive.dim, traced.blocks[traced.massive.creator_block]
    projection = traced.subject.part(block.index, "mlp_out")
    contributions = block.activation[0, 0] * projection.weight[dim]
    top_neurons = contributions.abs().topk(3).indices.tolist()
    stages = [
        ("input", block.mlp_source[0, 0], "dimension"),
        ("after any norm", block.mlp_in[0, 0], "dimension"),
        ("pre-activation", block.pre_activation[0, 0], "neuron"),
        ("activation", block.activation[0, 0], "neuron"),
        (f"weights into dim {dim}", projection.weight[dim], "neuron"),
        ("their product", contributions, "neuron"),
        ("output bias", projection.bias, "dimension"),
        ("output", block.mlp_out[0, 0], "dimension"),
    ]

    def draw_figure(target: FigureTarget) -> None:
        figure, axes = create_subplots(4, 2, 5.6, target)
        for i, (ax, (title, values, xlabel)) in enumerate(zip(axes.flat, stages, strict=True), 1):
            ax.set(title=f"{i}. {title}", xlabel=xlabel, ylabel="value")
            if values is None:
                ax.text(0.5, 0.5, "this model has none", ha="center", transform=ax.transAxes)
                ax.set_axis_off()
            else:
                plot_stems(ax, values, highlight=dim if xlabel == "dimension" else top_neurons[0])
        legend = f"dim {dim} and neuron {top_neurons[0]} in orange"
        set_title(figure, f"BOS through block {block.index}'s MLP ({legend})")

    return Section(
        "Forward pass of the MLP that produces it",
        f"In block {block.index}, neurons {top_neurons[0]}, {top_neurons[1]} and {top_neurons[2]} "
        f"contribute {contributions[top_neurons].sum():,.1f} to dimension {dim}, out of "
        f"{contributions.sum():,.1f} from all {len(contributions):,} neurons.",
        {"10_walk": draw_figure},
    )


def build_output_weights_section(traced: PromptTrace) -> Section:
    subject, massive, block_indices = traced.subject, traced.massive, range(len(traced.blocks))
    norms = [compute_l2_norm(block.w_out) for block in traced.blocks]
    projections = [subject.part(i, "mlp_out") for i in block_indices]
    views = {"norms": ("L2 norm of the MLP output weights into each dimension", norms)}
    if projections[0].bias is not None:
        views["bias"] = "The MLP's output bias", [projection.bias for projection in projections]
    if hasattr(subject.part(0, "mlp_write"), "weight"):  # a post-norm rather than the MLP itself
        gains = [subject.get_norm_gain(i, "mlp_write") for i in block_indices]
        views["post_norm"] = "The post-norm's gain", gains
    figures: dict[str, Any] = {
        f"11_{name}": partial(
            plot_block_panels,
            traced.select_plotted(values),
            partial(plot_stems, highlight=massive.dim),
            f"{title} (dim {massive.dim} in orange)",
            "dimension",
            "value",
        )
        for name, (title, values) in views.items()
    }

    def draw_weights(target: FigureTarget) -> None:
        _, axes = create_subplot_row(2, 2, target, sharey=True)
        dims = massive.dim, massive.control_dim
        for ax, dim, role in zip(axes, dims, ("leading", "control"), strict=True):
            plot_stems(ax, projections[massive.creator_block].weight[dim])
            title = f"Block {massive.creator_block}'s weights into dim {dim} ({role})"
            ax.set(title=title, xlabel="neuron", ylabel="weight")

    argmax_count = sum(int(values.argmax()) == massive.dim for values in norms)
    return Section(
        "The MLP's output weights",
        f"In block {massive.creator_block}, the output weights into dimension {massive.dim} have "
        f"norm {norms[massive.creator_block][massive.dim]:.2f}, compared with a median of "
        f"{norms[massive.creator_block].median():.2f}. This dimension has the largest norm in "
        f"{argmax_count} of {len(norms)} blocks. All positions share these weights.",
        figures | {"11_weights": draw_weights},
    )
