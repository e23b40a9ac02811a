"""Figures 3, 4, 5 and 7: the attention sink, and how the massive dimension controls it."""

from functools import partial

import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from analyze.inside.massive_activations import (
    PERTURBATION_SIZE,
    compute_bos_key_components,
    compute_key_direction,
    compute_rotation_to_first_axis,
)
from analyze.inside.prompt_trace import PromptTrace
from analyze.output.page import Section
from analyze.output.style import (
    BLUE,
    GRAY,
    NARROW_WIDTH_INCHES,
    ORANGE,
    FigureTarget,
    create_subplot_row,
    create_subplots,
    get_width_inches,
    plot_block_panels,
    plot_stems,
    plot_token_heatmaps,
    set_title,
)


def build_pattern_section(traced: PromptTrace) -> Section:
    patterns = [block.pattern[0].where(block.visible[0], torch.nan) for block in traced.blocks]
    block_means = traced.select_plotted(pattern.mean(0) for pattern in patterns)
    head_patterns = dict(enumerate(patterns[traced.block]))
    legend = "rows are queries, columns are keys; gray is masked"
    blocks_title = f"Attention, mean over heads ({legend})"
    heads_title = f"Attention in block {traced.block} ({legend})"
    metrics, bos_fractions = traced.metrics, traced.get_metric_by_block("attn/bos")
    slot_note = (
        f" The extra slot takes {metrics['attn/slot']:.1%}." if "attn/slot" in metrics else ""
    )
    labels = traced.token_labels
    return Section(
        "Attention patterns",
        f"Over {traced.data_description}, BOS takes {metrics['attn/bos']:.1%} of the attention "
        f"from non-BOS positions ({min(bos_fractions):.1%} to {max(bos_fractions):.1%}, depending "
        f"on the block), and {metrics['attn/sink_rate']:.1%} of heads count as sinks.{slot_note}",
        {
            "03_blocks": partial(plot_token_heatmaps, block_means, labels, blocks_title, "block"),
            "03_heads": partial(plot_token_heatmaps, head_patterns, labels, heads_title, "head"),
        },
    )


def build_intervention_section(traced: PromptTrace) -> Section:
    result, massive = traced.intervention, traced.massive
    increased_fraction = (result.attention > 0).float().mean((2, 3)).cpu()  # (blocks, 4)
    decreased_fraction = (result.attention < 0).float().mean((2, 3)).cpu()

    def draw_panel(ax: Axes, attention_change: Tensor) -> None:
        y = attention_change.flatten().cpu()
        colors = [BLUE if value > 0 else ORANGE for value in y]
        ax.vlines(range(len(y)), 0, y, color=colors, linewidth=max(0.8, 40 / len(y)))

    figures = {
        f"04_{name}": partial(
            plot_block_panels,
            traced.select_plotted(result.attention[:, i]),
            draw_panel,
            f"At BOS, {massive.dim_label} made {name} by {PERTURBATION_SIZE} after one block's "
            "norm (blue: attention increases)",
            "head and query position, flattened",
            "change in attention to BOS",
        )
        for i, name in enumerate(("larger", "smaller"))
    }

    def draw_summary(target: FigureTarget) -> None:
        figure, (attention_ax, value_ax, loss_ax) = create_subplot_row(3, 2.5, target)
        for i, label, color in (
            (0, "largest dim" if massive.by_block else massive.dim_label, ORANGE),
            (2, "control" if massive.by_block else f"control, {massive.control_label}", GRAY),
        ):
            for column, style, sign in ((i, "o-", "+"), (i + 1, "s--", "-")):
                y = increased_fraction[:, column]
                attention_ax.plot(
                    y, style, color=color, label=f"{label}, {sign}{PERTURBATION_SIZE}"
                )
                loss_ax.plot(result.loss[:, column].cpu(), style, color=color)
            value_ax.plot(result.value[:, i].cpu(), "o-", color=color)
        attention_ax.set(title="Attention to BOS", ylabel="fraction increased", ylim=(-0.03, 1.03))
        value_ax.set(title="BOS's value vectors", ylabel="relative change", ylim=(0, None))
        loss_ax.set(title="Loss", ylabel="change in loss")
        for ax in (attention_ax, value_ax):
            ax.yaxis.set_major_formatter(PercentFormatter(1))
        for ax in figure.axes:
            ax.set_xlabel("perturbed block")
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(loc="outside upper center", ncols=2)

    value_change = result.value[traced.first_deep_block :].mean(0)
    increased = increased_fraction[traced.first_deep_block :].mean(0)
    decreased = decreased_fraction[traced.first_deep_block :].mean(0)
    loss_change, control_loss_change = (
        result.loss[:, :2].abs().max(),
        result.loss[:, 2:].abs().max(),
    )
    explanation = " That is how the control can affect the loss more than the massive dimension."
    is_explained = control_loss_change > loss_change and value_change[2] > value_change[0]
    return Section(
        "Perturbing the massive dimension",
        f"From block {traced.first_deep_block} on, making {massive.dim_label} larger increases "
        f"attention to BOS for {increased[0]:.1%} of the prompt's heads and positions, and making "
        f"it smaller decreases it for {decreased[1]:.1%}. For the control, "
        f"{massive.control_label}, the fractions are {increased[2]:.1%} and {decreased[3]:.1%}. "
        f"The loss changes by at most {loss_change:.1e}, and for the control by "
        f"{control_loss_change:.1e}. A perturbation also affects the loss through BOS's value "
        "vectors, which every head that attends to BOS reads: they change by "
        f"{value_change[0]:.1%}, and by {value_change[2]:.1%} for the control."
        + (explanation if is_explained else ""),
        {"04_summary": draw_summary} | figures,
    )


def build_key_query_section(traced: PromptTrace) -> Section:
    block, position, dim = (
        traced.blocks[traced.block],
        traced.example_positions[0],
        traced.massive.get_for_block(traced.block).dim,
    )
    heads = list(range(traced.head, block.q.size(1)))[:4]
    directions = compute_key_direction(traced.subject, block, traced.massive)[heads]
    queries = block.q[0, heads, position]
    labels = f"W_K[{dim}]", "key's change", f"query {position}", "their product"

    def draw_figure(target: FigureTarget, rotate: bool = False) -> None:
        ncols = len(heads[: 4 if get_width_inches(target) > NARROW_WIDTH_INCHES else 2])
        figure, axes = create_subplots(4, ncols, 4.8, target, sharex=True, sharey="row")
        for column, head, w_k, q in zip(axes.T, heads, directions, queries, strict=False):
            if rotate:
                rotation = compute_rotation_to_first_axis(w_k)
                w_k, q = rotation @ w_k, rotation @ q
            key_change = PERTURBATION_SIZE * w_k
            for ax, values in zip(column, (w_k, key_change, q, key_change * q), strict=True):
                plot_stems(ax, values, highlight=0 if rotate else None)
            column[0].set_title(f"head {head}: logit {key_change @ q:+.3f}")
        for ax, label in zip(axes[:, 0], labels, strict=True):
            ax.set_ylabel(label)
        basis = f"rotated so that W_K[{dim}] is axis 0" if rotate else "in the original basis"
        set_title(figure, f"Block {traced.block}, {basis}")
        figure.supxlabel("head dimension")

    logit_changes = ", ".join(
        f"{x:+.3f}" for x in PERTURBATION_SIZE * (directions * queries).sum(-1)
    )
    return Section(
        "From one residual dimension to a logit",
        f"The perturbation changes BOS's key by {PERTURBATION_SIZE} times W_K[{dim}], which spans "
        f"all head dimensions. In block {traced.block} that changes the unscaled logit of query "
        f"{position} on BOS by {logit_changes} in heads {heads[0]} to {heads[-1]}. Rotating each "
        "head's basis puts the whole effect on one axis.",
        {"05_raw": draw_figure, "05_rotated": partial(draw_figure, rotate=True)},
    )


def build_head_detail_section(traced: PromptTrace) -> Section:
    keys = compute_bos_key_components(
        traced.subject, traced.blocks[traced.block], traced.head, traced.massive
    )
    (bos_norms, bos_logits), (other_norms, other_logits) = keys["BOS key"], keys["best other key"]
    gap, positions = bos_logits - other_logits, range(min(10, len(bos_logits)))
    table: list[list[object]] = [["", "norm", *(f"query {i}" for i in positions)]]
    for name, (norms, logits) in keys.items():
        table.append([name, norms.nanmean().item(), *logits[positions].tolist()])
    table.append(["gap: BOS minus best other", None, *gap[positions].tolist()])

    def draw_figure(target: FigureTarget) -> None:
        figure, (logit_ax, gap_ax) = create_subplot_row(2, 2.6, target)
        styles = (ORANGE, "o-"), (ORANGE, "x:"), (GRAY, "s--"), (BLUE, "^-")
        for (name, (_, logits)), (color, style) in zip(keys.items(), styles, strict=True):
            logit_ax.plot(logits.cpu(), style, color=color, label=name)
        plot_stems(gap_ax, torch.nan_to_num(gap))
        logit_ax.set(xlabel="query position", ylabel="unscaled logit")
        logit_ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        gap_ax.set(xlabel="query position", ylabel="BOS minus best other key")
        figure.legend(loc="outside upper center", ncols=2)

    return Section(
        f"Block {traced.block}, head {traced.head} in detail",
        f"BOS's key has norm {bos_norms[0]:.2f}, and each query's best other key has norm "
        f"{other_norms.nanmean():.2f} on average. BOS has the highest logit for {(gap > 0).sum()} "
        f"of {len(gap) - 1} non-BOS queries, with a mean gap of {gap.nanmean():.2f}. Only gaps "
        "matter, because a key bias shifts all of a query's logits equally. The table gives "
        "unscaled logits.",
        {"07_head": draw_figure},
        {"07_head": table},
    )
