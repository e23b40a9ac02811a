"""Figures of the final comparison: each seed, each block, and the paired difference in loss."""

import math
import textwrap
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analyze.compare.curves import CurvePlotter, compute_mean, downsample_points, scale_y_axis
from analyze.compare.groups import Group, Pairing
from analyze.compare.results import get_metric_label, has_log_scale
from analyze.output.statistics import estimate_difference
from analyze.output.style import GRAY, add_top_legend, create_subplots, escape_mathtext


def plot_loss_differences(plotter: CurvePlotter, pairings: dict[Group, Pairing]) -> Figure:
    """Plot each arm's validation loss minus its baseline's, with the 95% interval over seeds."""
    column_count = min(len(pairings), 3 if plotter.width > 5 else 2)
    row_count = math.ceil(len(pairings) / column_count)
    height = row_count * min(2.2, 0.8 * plotter.width / column_count) + 0.2
    figure, axes = create_subplots(row_count, column_count, height, plotter.width, sharey=True)
    for ax, (group, pairing) in zip(axes.flat, pairings.items(), strict=False):
        curves = [[run.get_series("val/loss") for run in pair] for pair in pairing.pairs]
        rows = []
        for tokens in sorted(set.intersection(*(set(x) for pair in curves for x in pair))):
            arm, baseline = ([pair[side][tokens] for pair in curves] for side in (0, 1))
            estimate = estimate_difference(arm, baseline)
            rows.append([tokens, estimate.mean, estimate.margin or 0])
        x, mean, margin = downsample_points(np.array(rows, float)).T
        color = plotter.styles[group]["color"]
        ax.axhline(0, color=GRAY, linewidth=0.6)
        ax.plot(x, mean, color=color)
        ax.fill_between(x, mean - margin, mean + margin, color=color, alpha=0.2, linewidth=0)
        ax.set(title=textwrap.fill(escape_mathtext(group.label), 24), xlabel="tokens")
        plotter.format_token_axis(ax)
    for ax in axes.flat[len(pairings) :]:
        ax.remove()
    figure.supylabel("val loss minus baseline")
    return figure


def plot_seeds(plotter: CurvePlotter, keys: list[str]) -> Figure:
    """Plot each seed's final value of each metric in `keys`, in one column per group."""

    def draw_panel(ax: Axes, key: str) -> None:
        for i, (group, style) in enumerate(plotter.styles.items()):
            if values := get_plottable_values(group, key):
                offsets = np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]
                ax.plot(i + offsets, values, "o", color=style["color"], markersize=3.5, alpha=0.8)
                center = compute_mean(np.array(values), has_log_scale(key))
                ax.plot([i - 0.35, i + 0.35], [center] * 2, linewidth=1, **style)
        ax.set(xticks=[], xlim=(-0.6, len(plotter.groups) - 0.4))

    return plot_final_panels(plotter, keys, draw_panel)


def plot_depth_profiles(plotter: CurvePlotter, keys: list[str]) -> Figure:
    """Plot each metric's final value against the block: the mean over seeds, and their range."""

    def draw_panel(ax: Axes, key: str) -> None:
        for group, style in plotter.styles.items():
            blocks = range(group.settings["n_layer"])
            by_block = {i: x for i in blocks if (x := get_plottable_values(group, f"{key}/L{i}"))}
            centers = [compute_mean(np.array(x), has_log_scale(key)) for x in by_block.values()]
            low, high = (list(map(reduce, by_block.values())) for reduce in (min, max))
            ax.plot(list(by_block), centers, marker="o", markersize=2.5, **style)
            ax.fill_between(list(by_block), low, high, color=style["color"], alpha=0.13, lw=0)
        ax.set_xlabel("block")
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))

    return plot_final_panels(plotter, keys, draw_panel)


def plot_final_panels(
    plotter: CurvePlotter, keys: list[str], draw_panel: Callable[[Axes, str], None]
) -> Figure:
    figure, axes_by_key = plotter.create_panels(keys)
    for key, ax in axes_by_key.items():
        draw_panel(ax, key)
        scale_y_axis(ax, has_log_scale(key))
        ax.set_ylabel(textwrap.fill(escape_mathtext(get_metric_label(key)), 20))
    return add_top_legend(figure, {group.label: style for group, style in plotter.styles.items()})


def get_plottable_values(group: Group, key: str) -> list[float]:
    return [value for value in group.get_values(key) if value > 0 or not has_log_scale(key)]
