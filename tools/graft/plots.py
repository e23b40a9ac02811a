"""The figure of one graft, before and after, and the figure that compares several grafts."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analyze.output.statistics import Estimate
from analyze.output.style import BLUE, GRAY, ORANGE, create_subplots, escape_mathtext, set_log_scale
from tools.graft.effects import Effects, Scores

BEFORE_COLOR, AFTER_COLOR = "#000000", ORANGE
COMPARED_CONDITIONS = ("W8A8 per tensor", "W8A8 per token", "W4")  # one panel each
LEGEND_ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2}


def plot_effects(effects: Effects) -> Figure:
    figure, ((max_ax, attention_ax), (neuron_ax, loss_ax)) = create_subplots(2, 2, 7, 9)
    for name, scores, color, width in (
        ("before", effects.before, BEFORE_COLOR, 3),
        ("after", effects.after, AFTER_COLOR, 1.5),
    ):
        solid = {"color": color, "marker": "o", "markersize": 2 * width + 1}
        dashed = {"color": color, "linewidth": width, "dashes": (6 / width, 4 / width)}
        max_ax.plot(get_block_values(scores, "resid/max_bos"), label=f"at BOS, {name}", **solid)
        max_ax.plot(get_block_values(scores, "resid/max_other"), label=f"non-BOS, {name}", **dashed)
        attention_ax.plot(get_block_values(scores, "attn/bos"), label=name, **solid)
    max_ax.set_ylabel("max |activation|")
    set_log_scale(max_ax.yaxis)
    max_ax.legend(**LEGEND_ABOVE)
    attention_ax.set(ylabel="attention to BOS", ylim=(0, 1))
    attention_ax.legend(**LEGEND_ABOVE)
    for ax in (max_ax, attention_ax):
        ax.set_xlabel("block")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    plot_neurons(neuron_ax, effects)
    plot_loss_increases(loss_ax, effects)
    title = f"{effects.model}, before and after the graft"
    figure.suptitle(f"{escape_mathtext(title)}\n{escape_mathtext(effects.text)}")
    return figure


def get_block_values(scores: Scores, metric: str) -> list[float]:
    return [value for key, value in scores.metrics.items() if key.startswith(f"{metric}/L")]


def plot_neurons(ax: Axes, effects: Effects) -> None:
    for neurons, color, name in (
        (effects.deleted, AFTER_COLOR, "pruned"),
        (effects.kept, GRAY, "kept, over budget"),
    ):
        if neurons:
            blocks = [neuron.block for neuron in neurons]
            values = [neuron.at_bos for neuron in neurons]
            ax.plot(blocks, values, "o", color=color, alpha=0.7, label=f"{len(neurons)} {name}")
    if effects.deleted or effects.kept:
        set_log_scale(ax.yaxis)
        ax.legend(**LEGEND_ABOVE)
    block_count = len(get_block_values(effects.before, "attn/bos"))
    ax.set(xlabel="block", ylabel="activation of BOS-specific neurons")
    ax.set_xlim(-0.5, block_count - 0.5)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_estimates(
    ax: Axes, estimates: list[Estimate], color: str, y_offset: float, label: str = ""
) -> None:
    """Plot `estimates[i]` with its confidence interval at y = i + `y_offset`."""
    indices = [i for i, x in enumerate(estimates) if x.mean is not None]
    means = [estimates[i].mean or 0 for i in indices]
    margins = [estimates[i].margin or 0 for i in indices]
    style: dict[str, Any] = {"fmt": "o", "markersize": 4, "color": color, "label": label}
    ax.errorbar(means, [i + y_offset for i in indices], xerr=margins, **style)


def plot_loss_increases(ax: Axes, effects: Effects) -> None:
    labels = ["pruning the neurons", *effects.before.under]
    losses_before = [effects.without_override, *effects.before.under.values()]
    losses_after = [effects.after.loss, *effects.after.under.values()]
    before = [effects.compute_loss_increase(losses) for losses in losses_before]
    after = [effects.compute_loss_increase(losses) for losses in losses_after]
    plot_estimates(ax, before, BEFORE_COLOR, -0.13, "without the override")
    plot_estimates(ax, after, AFTER_COLOR, 0.13, "grafted")
    ax.set_yticks(range(len(labels)), labels)
    ax.invert_yaxis()
    ax.axvline(0, color=GRAY, linewidth=0.6)
    ax.set_xlabel("loss increase, with its 95% CI")
    ax.legend(**LEGEND_ABOVE)


def plot_comparison(grafts: list[Effects]) -> Figure:
    before, after = [graft.before for graft in grafts], [graft.after for graft in grafts]
    conditions = [name for name in COMPARED_CONDITIONS if any(name in x.under for x in before)]
    height = 1.3 + 0.4 * len(grafts)
    figure, ((max_ax, *loss_axes),) = create_subplots(
        1, 1 + len(conditions), height, 10, sharey=True
    )
    max_ax.set_yticks(
        range(len(grafts)), [escape_mathtext(Path(graft.model).name) for graft in grafts]
    )
    max_ax.invert_yaxis()
    for series, color, label in (
        (before, BEFORE_COLOR, "original"),
        (after, AFTER_COLOR, "grafted"),
    ):
        maxima = [Estimate(scores.metrics["resid/max_bos"]) for scores in series]
        plot_estimates(max_ax, maxima, color, 0, label)
    set_log_scale(max_ax.xaxis)
    max_ax.set_xlabel("max |activation| at BOS")

    def compute_increases(series: list[Scores], condition: str) -> list[Estimate]:
        return [
            graft.compute_loss_increase(scores.under[condition])
            if condition in scores.under
            else Estimate(None)
            for graft, scores in zip(grafts, series, strict=True)
        ]

    for ax, condition in zip(loss_axes, conditions, strict=True):
        plot_estimates(ax, compute_increases(before, condition), BEFORE_COLOR, -0.2)
        plot_estimates(ax, compute_increases(after, condition), AFTER_COLOR, 0)
        label = "original, with BOS unquantized" if ax is loss_axes[0] else ""
        plot_estimates(ax, compute_increases(before, f"{condition}, BOS exact"), BLUE, 0.2, label)
        ax.axvline(0, color=GRAY, linewidth=0.6)
        ax.set_xlabel(f"loss increase under\n{condition}")
    for ax in figure.axes:
        ax.grid(axis="y", color="#eeeeee")
    figure.legend(loc="outside upper center", ncols=3)
    return figure
