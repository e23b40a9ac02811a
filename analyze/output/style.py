"""The shared matplotlib style, with a colorblind-safe palette, and subplot layout functions."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from torch import Tensor

from analyze.output.tables import format_value

FigureTarget = float | SubFigure  # the width of a new figure in inches, or a subfigure to draw in
NARROW_WIDTH_INCHES = 5  # a figure up to this width uses fewer subplot columns
BLUE, ORANGE, GRAY = "#0072B2", "#D55E00", "#777777"
# Okabe and Ito's palette, then Paul Tol's, without the yellows, which are faint on white.
PALETTE = f"""{ORANGE} {BLUE} #56B4E9 #009E73 #8C510A #CC79A7 #332288 #882255 #666611 #44AA99
#AA4499 #117733 #225555 #CC6677""".split()

matplotlib.rcParams.update(
    {
        "font.size": 10,
        "axes.titlesize": 10,
        "figure.titlesize": 12,
        "figure.labelsize": 11,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "savefig.dpi": 130,
        "pdf.fonttype": 42,  # embed TrueType fonts, which journals require, so text is selectable
    }
)


def escape_mathtext(text: str) -> str:
    """Collapse whitespace and escape "$", so that matplotlib does not parse `text` as mathtext."""
    return " ".join(text.split()).replace("$", r"\$")


def apply_paper_style() -> AbstractContextManager[None]:
    """Return a context manager that sets font sizes and DPI for figures printed without scaling."""
    sizes = {"font.size": 8, "axes.titlesize": 8, "figure.titlesize": 9, "figure.labelsize": 8}
    return matplotlib.rc_context(sizes | {"savefig.dpi": 190})  # type: ignore[arg-type]


def save_figure(figure: Figure, stem: Path) -> None:
    """Write `figure` to `stem`.png and `stem`.pdf."""
    if engine := figure.get_layout_engine():  # layout costs as much as rendering, so run it once
        engine.execute(figure)
        figure.set_layout_engine(None)
    for extension in ("png", "pdf"):
        figure.savefig(f"{stem}.{extension}")


def sync_y_limits(axes: Sequence[Axes]) -> None:
    limits = [limit for ax in axes for limit in ax.get_ylim()]
    for ax in axes:
        ax.set_ylim(min(limits), max(limits))


def set_log_scale(axis: Axis) -> None:
    """Give `axis` a log scale with decimal labels, and denser ticks when it spans fewer decades."""
    assert axis.axes
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    axis.set_major_locator(AdaptiveLogLocator())
    axis.set_major_formatter(lambda x, _: f"{x:,.10g}")
    axis.set_minor_locator(NullLocator())


class AdaptiveLogLocator(LogLocator):
    def tick_values(self, vmin: float, vmax: float) -> Any:
        decades = math.log10(vmax / vmin) if vmin > 0 else math.inf
        if decades < 0.7:
            return [tick for tick in MaxNLocator(4).tick_values(vmin, vmax) if tick > 0]
        subs = (1, 2, 5) if decades < 1.6 else (1, 3) if decades < 2.6 else (1,)
        return LogLocator(subs=subs, numticks=7).tick_values(vmin, vmax)


def get_width_inches(target: FigureTarget) -> float:
    return target.bbox.width / target.dpi if isinstance(target, SubFigure) else target


def create_subplots(
    nrows: int, ncols: int, height: float, target: FigureTarget, **options: Any
) -> tuple[Any, Any]:
    """Return a figure at least `height` inches tall and its (`nrows`, `ncols`) array of axes."""
    if isinstance(target, SubFigure):
        figure: Any = target
        root_figure = figure.get_figure(root=True)
        root_figure.set_figheight(max(height, root_figure.get_figheight()))
    else:
        figure = Figure((target, height), layout="constrained")
    return figure, figure.subplots(nrows, ncols, squeeze=False, **options)


def create_subplot_row(
    count: int, height: float, target: FigureTarget, **options: Any
) -> tuple[Any, Any]:
    """Return a figure and `count` axes in one row, or in one column if `target` is narrow."""
    nrows, ncols = (1, count) if get_width_inches(target) > NARROW_WIDTH_INCHES else (count, 1)
    total_height = height if nrows == 1 else 0.8 * nrows * height
    figure, axes = create_subplots(nrows, ncols, total_height, target, **options)
    return figure, axes.ravel()


def set_title(figure: Any, title: str) -> None:
    """Set `title` as the suptitle, wrapped to the width of `figure`."""
    figure.suptitle(textwrap.fill(title, int(14 * figure.bbox.width / figure.dpi)))


def draw_side_by_side(callbacks: dict[str, Callable[[FigureTarget], Any]], width: float) -> Figure:
    """Run each callback in its own column, titled with its key. Matching axes share y limits."""
    figure = Figure((width, 1), layout="constrained")
    columns = figure.subfigures(1, len(callbacks), squeeze=False)[0]
    subfigures = [column.subfigures() for column in columns]
    for column, subfigure, (name, draw) in zip(columns, subfigures, callbacks.items(), strict=True):
        draw(subfigure)
        if name:
            column.suptitle(escape_mathtext(name), weight="bold")
    figure.set_figheight(figure.get_figheight() + (0.25 if any(callbacks) else 0))
    if len(subfigures) > 1 and len({len(subfigure.axes) for subfigure in subfigures}) == 1:
        for axes in zip(*(subfigure.axes for subfigure in subfigures), strict=True):
            if not axes[0].yaxis_inverted():  # skip heatmaps, whose color scale is already fixed
                sync_y_limits(axes)
    return figure


def add_top_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> Figure:
    """Add a legend from `styles` (label to Line2D properties), and make `figure` taller to fit."""
    width = figure.get_figwidth()
    handles = [Line2D([], [], **style) for style in styles.values()]
    labels = [textwrap.fill(escape_mathtext(label), int(15 * width)) for label in styles]
    entry_width_inches = 0.065 * max(map(len, labels)) + 0.55
    ncols = max(1, min(len(labels), int(width / entry_width_inches)))
    figure.legend(handles, labels, loc="outside upper center", ncols=ncols)
    line_count = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.18 * math.ceil(line_count / ncols))
    return figure


def plot_block_panels(
    block_values: Mapping[int, Any],
    draw_panel: Callable[[Axes, Any], Any],
    title: str,
    xlabel: str,
    ylabel: str,
    target: FigureTarget,
    sharey: bool = False,
) -> Figure:
    """Call `draw_panel(ax, values)` on one small subplot for each block in `block_values`."""
    width, count = get_width_inches(target), len(block_values)
    ncols = min(count, 2 if width <= NARROW_WIDTH_INCHES else 3 if count in (5, 6) else 4)
    nrows = math.ceil(count / ncols)
    height = nrows * (min(1.5, 0.75 * width / ncols) + (0.2 if nrows == 1 else 0)) + 0.6
    figure, axes = create_subplots(nrows, ncols, height, target, sharex=True, sharey=sharey)
    for i, (ax, (block, values)) in enumerate(zip(axes.flat, block_values.items(), strict=False)):
        draw_panel(ax, values)
        ax.set_title(f"block {block}", pad=2, y=1)
        ax.tick_params(labelsize="small", labelbottom=i + ncols >= count)
    for ax in axes.flat[count:]:
        ax.remove()
    set_title(figure, title)
    figure.supxlabel(xlabel)
    figure.supylabel(ylabel)
    return figure


def plot_token_heatmaps(
    matrices: Mapping[int, Tensor],
    token_labels: list[str],
    title: str,
    panel_prefix: str,
    target: FigureTarget,
    cmap: str = "viridis",
    vmin: float = 0,
) -> Figure:
    """Plot a (T, T) heatmap for each block or head in `matrices`. NaN cells are gray."""
    width, count = get_width_inches(target), len(matrices)
    default_ncols = 4 if width > NARROW_WIDTH_INCHES else 2
    ncols = min(count, max(default_ncols, math.isqrt(count)))
    nrows, panel_size = math.ceil(count / ncols), min(2.5, (width - 1.1) / ncols)
    figure, axes = create_subplots(nrows, ncols, nrows * (panel_size + 0.15) + 0.9, target)
    colormap = matplotlib.colormaps[cmap].with_extremes(bad="#e3e3e3")
    ticks = range(0, len(token_labels), math.ceil(len(token_labels) / (11 * panel_size)))
    tick_labels = [escape_mathtext(token_labels[i]) for i in ticks]
    for i, (ax, (index, matrix)) in enumerate(zip(axes.flat, matrices.items(), strict=False)):
        image = ax.imshow(
            matrix.cpu().numpy(), cmap=colormap, vmin=vmin, vmax=1, interpolation="nearest"
        )
        ax.set(xticks=[], yticks=[])
        ax.set_title(f"{panel_prefix} {index}", pad=2, y=1)
        if i % ncols == 0:
            ax.set_yticks(ticks, tick_labels, fontsize=6)
        if i + ncols >= count:
            ax.set_xticks(ticks, tick_labels, fontsize=6, rotation=90)
    for ax in axes.flat[count:]:
        ax.remove()
    figure.colorbar(image, ax=figure.axes, shrink=0.8, aspect=15 * nrows, pad=0.01)
    set_title(figure, title)
    return figure


def plot_stems(
    ax: Axes, values: Tensor, highlight: int | None = None, annotate: Sequence[int] = ()
) -> None:
    """Draw a stem plot of `values`. Index `highlight` is orange; `annotate` indices get labels."""
    y = values.cpu().numpy()
    linewidth = float(np.clip(80 / len(y), 0.8, 6))
    ax.vlines(np.arange(len(y)), 0, y, color=BLUE, linewidth=linewidth)
    if highlight is not None:
        ax.vlines(highlight, 0, y[highlight], color=ORANGE, linewidth=max(linewidth, 1.5))
        ax.plot(highlight, y[highlight], "o", color=ORANGE, markersize=4)
    if annotate:  # reserve space above the stems for the labels
        y_min, y_max = ax.get_ylim()
        ax.set_ylim(y_min, y_max + 0.2 * len(annotate) * (y_max - y_min))
    for row, i in enumerate(annotate):
        color, text = ORANGE if i == highlight else BLUE, f"{i}: {format_value(float(y[i]))}"
        alignment: dict[str, Any] = {"ha": "right", "va": "top", "transform": ax.transAxes}
        ax.text(1, 1 - 0.13 * row, text, color=color, fontsize=7, **alignment)
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    ax.yaxis.set_major_locator(MaxNLocator(4, min_n_ticks=3))
