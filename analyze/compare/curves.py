"""Plot the post's training figures: metrics against training tokens, with one color per arm."""

import itertools
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from analyze.compare.groups import Group
from analyze.compare.results import get_metric_label, has_log_scale
from analyze.compare.runs import Run, Series
from analyze.output.style import (
    GRAY,
    PALETTE,
    add_top_legend,
    create_subplots,
    escape_mathtext,
    plot_block_panels,
    set_log_scale,
    sync_y_limits,
)
from config.parse import list_masked_arms
from runs.scores import Score

DASHES: list[Any] = ["-", "--", ":", "-.", (0, (8, 2)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 3))]
MAX_POINTS = 500  # per curve; a longer curve is downsampled


def assign_line_styles(groups: list[Group]) -> dict[Group, dict[str, Any]]:
    """Assign each built-in arm the same color in every report, and other arms the next unused."""
    control, *arms = list_masked_arms()
    names = [group.arm.removeprefix("pretrained_") for group in groups]
    colors = {"baseline": GRAY, control: "#000000"}
    unassigned = [name for name in dict.fromkeys(arms + names) if name not in colors]
    colors |= dict(zip(unassigned, itertools.cycle(PALETTE)))
    dash_cycles: dict[str, Any] = defaultdict(lambda: itertools.cycle(DASHES))
    styles = {}
    for group, name in zip(groups, names, strict=True):
        color = colors[control if group.arm == "pretrained_baseline" else name]
        styles[group] = {"color": color, "linestyle": next(dash_cycles[color])}
    return styles


def downsample_points(points: np.ndarray, max_points: int = MAX_POINTS) -> np.ndarray:
    """Average consecutive (x, y, ...) rows of `points` into at most `max_points` rows."""
    starts = np.arange(0, len(points), math.ceil(len(points) / max_points))
    return np.add.reduceat(points, starts) / np.diff(starts, append=len(points))[:, None]


def compute_mean(values: np.ndarray, log_scale: bool) -> Any:
    """Return the mean of `values` over axis 0, which is geometric with `log_scale`."""
    return np.exp(np.log(values).mean(0)) if log_scale else values.mean(0)


def scale_y_axis(ax: Axes, log_scale: bool) -> None:
    """Fit the y axis to what is drawn. Values that are all zero get the range of a fraction."""
    low, high = ax.dataLim.intervaly
    if log_scale and low <= high:
        set_log_scale(ax.yaxis)
    ax.autoscale()
    if low == high == 0:
        ax.set_ylim(-0.03, 1)


class CurvePlotter:
    def __init__(self, groups: list[Group], width: float) -> None:
        self.groups, self.styles, self.width = groups, assign_line_styles(groups), width

    def draw_metric(self, ax: Axes, key: str) -> None:
        """Draw each group's mean of `key` with a min-max band, and excluded runs individually."""
        log_scale = has_log_scale(key)

        def get_plottable_series(run: Run) -> Series:
            series = run.get_series(key)
            if not log_scale:
                return series
            # Random initial weights have tiny activations, which would stretch the axis.
            skips_step_0 = not run.info.origin and len(series) > 1
            return {x: y for x, y in series.items() if y > 0 and (x or not skips_step_0)}

        lines, bands = [], []  # one collection each is many times faster than separate plot calls
        for group, style in self.styles.items():
            curves = [get_plottable_series(run) for run in group.included_runs]
            if x := sorted(set.intersection(*map(set, curves))) if curves else []:
                y = np.array([[curve[tokens] for tokens in x] for curve in curves])
                center = compute_mean(y, log_scale)
                points = downsample_points(np.column_stack([x, center, y.min(0), y.max(0)]))
                lines.append((points[:, :2], style, 1.4))
                bands.append((np.concatenate([points[:, [0, 2]], points[::-1, [0, 3]]]), style))
                if len(x) == 1:
                    ax.plot(x, center, "o", color=style["color"])
            for run in group.runs:
                if run not in group.included_runs and (curve := get_plottable_series(run)):
                    points = downsample_points(np.array(list(curve.items())))
                    lines.append((points, style, 0.7))
                    if run.diverged_at is not None:
                        marker_y = np.interp(run.diverged_at, *points.T)
                        ax.plot(
                            run.diverged_at, marker_y, "X", color=style["color"], ms=8, mec="white"
                        )
        fill_colors = [style["color"] for _, style in bands]
        ax.add_collection(PolyCollection([x for x, _ in bands], facecolors=fill_colors, alpha=0.13))
        if lines:
            paths, styles, widths = zip(*lines, strict=True)
            colors, dashes = ([style[name] for style in styles] for name in ("color", "linestyle"))
            ax.add_collection(
                LineCollection(paths, colors=colors, linestyles=dashes, linewidths=widths)
            )
        scale_y_axis(ax, log_scale)
        self.format_token_axis(ax)

    def format_token_axis(self, ax: Axes) -> None:
        ax.xaxis.set_major_formatter(lambda x, _: EngFormatter(sep="")(x).replace("G", "B"))
        ax.xaxis.set_major_locator(MaxNLocator(4 if self.width > 5 else 2))

    def add_group_legend(self, figure: Figure) -> Figure:
        styles = {group.label: style for group, style in self.styles.items()}
        if any(group.count_runs("diverged") for group in self.groups):
            styles["diverged"] = {"color": "grey", "marker": "X", "linestyle": ""}
        return add_top_legend(figure, styles)

    def create_panels(self, keys: list[str]) -> tuple[Figure, dict[str, Axes]]:
        column_count = min(len(keys), 3 if self.width > 5 and len(keys) != 4 else 2)
        row_count = math.ceil(len(keys) / column_count)
        height = row_count * min(2.2, 0.75 * self.width / column_count + 0.3)
        figure, axes = create_subplots(row_count, column_count, height, self.width)
        for ax in axes.flat[len(keys) :]:
            ax.remove()
        return figure, dict(zip(keys, axes.flat, strict=False))

    def plot_metrics(self, keys: list[str]) -> Figure:
        """Plot one panel per key. A metric's BOS and non-BOS panels share a scale."""
        figure, axes_by_key = self.create_panels(keys)
        for key, ax in axes_by_key.items():
            self.draw_metric(ax, key)
            ax.set(
                xlabel="tokens", ylabel=textwrap.fill(escape_mathtext(get_metric_label(key)), 20)
            )
        for key, ax in axes_by_key.items():
            non_bos_ax = axes_by_key.get(key.replace("_bos", "_other"))
            if key.endswith("_bos") and non_bos_ax:
                sync_y_limits([ax, non_bos_ax])
        return self.add_group_legend(figure)

    def plot_per_block(self, key: str) -> Figure:
        block_count = max(group.settings["n_layer"] for group in self.groups)
        keys, y_label = {i: f"{key}/L{i}" for i in range(block_count)}, get_metric_label(key)
        return self.add_group_legend(
            plot_block_panels(
                keys, self.draw_metric, "", "tokens", y_label, self.width, sharey=True
            )
        )

    def plot_position_losses(self, eval_set: str) -> Figure:
        scores = {
            group.label: [
                score
                for run in group.included_runs
                for score in run.scores
                if (score.text, score.tokens) == (eval_set, group.tokens)
            ]
            for group in self.groups
        }
        styles = {group.label: style for group, style in self.styles.items()}
        training_lengths = {group.settings["block_size"] for group in self.groups}
        return plot_loss_by_position(scores, styles, self.width, training_lengths)

    def plot_losses(self) -> Figure:
        figure, ((train_ax, val_ax, zoom_ax),) = create_subplots(
            1, 3, 0.25 * self.width + 0.4, self.width
        )
        for ax, key in ((train_ax, "train/loss"), (val_ax, "val/loss"), (zoom_ax, "val/loss")):
            self.draw_metric(ax, key)
            ax.set(xlabel="tokens", ylabel=get_metric_label(key))
        sync_y_limits([train_ax, val_ax])
        end = max(max(run.evaluations) for group in self.groups for run in group.runs)
        curves = [x.get_series("val/loss") for group in self.groups for x in group.included_runs]
        losses = [loss for curve in curves for tokens, loss in curve.items() if tokens >= end / 2]
        if end and losses and (high := max(losses)) > (low := min(losses)):
            margin = 0.05 * (high - low)
            zoom_ax.set(xlim=(end / 2, 1.02 * end), ylim=(low - margin, high + margin))
        zoom_ax.set_ylabel("val loss, second half")
        return self.add_group_legend(figure)


def plot_loss_by_position(
    scores_by_label: dict[str, list[Score]],
    styles: dict[str, Any],
    width: float,
    training_lengths: Iterable[int] = (),
) -> Figure:
    """Plot each label's mean and range of loss by sequence position, one panel per condition."""
    colors = itertools.cycle(["k", *PALETTE])
    styles = styles or {label: {"color": next(colors)} for label in scores_by_label}
    all_scores = itertools.chain(*scores_by_label.values())
    conditions = list(dict.fromkeys(name for score in all_scores for name in score.by_position))
    column_count = min(len(conditions), 3)
    row_count = math.ceil(len(conditions) / column_count)
    height = row_count * min(2.3, 0.45 * width)
    figure, axes = create_subplots(row_count, column_count, height, width, sharey=True)
    for ax, condition in zip(axes.flat, conditions, strict=False):
        for label, scores in scores_by_label.items():
            if curves := [x.by_position[condition] for x in scores if condition in x.by_position]:
                y = np.array(curves)
                points = np.column_stack([np.arange(y.shape[1]), y.mean(0), y.min(0), y.max(0)])
                x, mean, low, high = downsample_points(points, max_points=16).T
                ax.plot(x, mean, **styles[label])
                ax.fill_between(x, low, high, color=styles[label]["color"], alpha=0.13, linewidth=0)
        for length in training_lengths:
            if length < ax.get_xlim()[1] - 1:
                ax.axvline(length, color=GRAY, linewidth=0.6, linestyle=":")
        ax.set(title=textwrap.fill(condition, 16), xlabel="position")
    for ax in axes.flat[len(conditions) :]:
        ax.remove()
    axes[0, 0].set_ylabel("loss")
    return add_top_legend(figure, styles)
