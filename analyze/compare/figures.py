"""Select the report's figures and captions. Each figure is drawn lazily, when it is written."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from common.errors import UserError

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from analyze.compare.curves import DASHES, CurvePlotter
from analyze.compare.groups import Group
from analyze.compare.paired_figures import plot_depth_profiles, plot_loss_differences, plot_seeds
from analyze.compare.results import COST_LABELS, Comparison, get_stress_file_stems, list_score_keys
from analyze.output.page import Section
from analyze.output.statistics import estimate_difference
from analyze.output.style import (
    add_top_legend,
    create_subplots,
    escape_mathtext,
    plot_block_panels,
    set_log_scale,
)
from runs.model_loading import list_override_vectors
from runs.model_source import resolve_model_source

OVERVIEW_METRICS = ["val/loss", "attn/sink_rate", "mlp/max_bos", "resid/max_other"]
HEATMAPS_PER_RUN = 5  # the number of evaluations at which per-head attention is plotted
MAX_OVERRIDE_FIGURES = 6  # with more override groups, only the first one's vectors are plotted


def build_figure_sections(
    plotter: CurvePlotter, comparison: Comparison, keys: list[str], explicit_keys: bool
) -> Iterator[Section]:
    """Yield the figure sections. With `explicit_keys` (--metrics), the overview plots `keys`."""
    runs = [run for group in plotter.groups for run in group.runs]
    keys = [key for key in keys if any(key in run.last_evaluation for run in runs)]

    def plan_metric_figures(**layout: list[str]) -> dict[str, Any]:
        available = {name: [key for key in layout[name] if key in keys] for name in layout}
        return {name: partial(plotter.plot_metrics, x) for name, x in available.items() if x}

    def plan_block_figures(**layout: str) -> dict[str, Any]:
        plot = plotter.plot_per_block
        return {name: partial(plot, key) for name, key in layout.items() if key in keys}

    outlier_keys = [key for key in keys if key.startswith(("resid/max", "resid/spike"))]
    attention_keys = [key for key in keys if key.startswith("attn/")]
    plotted = {"val/loss", "resid/norm_bos", "resid/norm_other", *outlier_keys, *attention_keys}
    remaining_keys = [key for key in keys if key not in plotted]
    stress_figures, position_figures = {}, {}
    for eval_set, stem in get_stress_file_stems(runs).items():
        if any(sum(score.text == eval_set for score in run.scores) > 1 for run in runs):
            stress_keys = list_score_keys(runs, [eval_set])
            stress_figures[f"{stem}_curves"] = partial(plotter.plot_metrics, stress_keys)
        if any(
            score.by_position and (score.text, score.tokens) == (eval_set, group.tokens)
            for group in plotter.groups
            for run in group.included_runs
            for score in run.scores
        ):
            position_figures[f"{stem}_positions"] = partial(plotter.plot_position_losses, eval_set)
    final_keys = [key for key in keys if any(group.get_values(key) for group in plotter.groups)]
    depth_keys = [x for x in final_keys if any(g.get_values(f"{x}/L1") for g in plotter.groups)]
    final_figures = {
        name: partial(plot, plotter, plot_keys)
        for name, plot, plot_keys in [
            ("seeds", plot_seeds, final_keys),
            ("depth", plot_depth_profiles, depth_keys),
        ]
        if plot_keys
    }
    final_section = Section(
        "Final values",
        "First each seed as a dot, with a bar at the mean; then against depth, with a band from "
        "the minimum to the maximum over seeds. A magnitude's mean is geometric.",
        final_figures,
    )
    if all(len(run.evaluations) < 2 for run in runs):  # there are no curves over training
        yield from [final_section] if final_figures else []
        return
    pairings = {
        x: pairing for x, pairing in comparison.pairings.items() if pairing and pairing.pairs
    }
    sections = [
        Section(
            "Overview",
            "A line is the mean over seeds, geometric on a log axis, and its band spans the "
            "minimum to the maximum. A run that is excluded from the mean is drawn separately, "
            "with a cross where it diverged.",
            plan_metric_figures(overview=keys if explicit_keys else OVERVIEW_METRICS),
        ),
        Section(
            "Loss",
            "The right panel zooms in on the second half. The difference from the baseline is "
            "paired by seed, and its band is the 95% confidence interval at each evaluation.",
            {"loss": plotter.plot_losses}
            | (
                {"loss_paired": partial(plot_loss_differences, plotter, pairings)}
                if pairings
                else {}
            ),
        ),
        final_section,
        Section(
            "Outliers",
            "An override vector's scale is arbitrary, so the maximum absolute activation at BOS "
            "shows nothing by itself. That scale does not affect the spike (a token's maximum "
            "over its median), the maximum at non-BOS positions or the MLP output at BOS.",
            plan_metric_figures(max_activation=outlier_keys, weights=remaining_keys),
        ),
        Section(
            "Per-block activations",
            "Each block's metric over training.",
            plan_block_figures(
                mlp_bos="mlp/max_bos", norm_bos="resid/norm_bos", norm_other="resid/norm_other"
            ),
        ),
        Section(
            "Attention sink",
            "Aggregated over all blocks, and then per block.",
            plan_metric_figures(attention=attention_keys)
            | plan_block_figures(attention_blocks="attn/bos"),
        ),
        Section(
            "Stress tests over training",
            "The loss that each stress test adds, at the checkpoints that analyze.evaluate scored.",
            stress_figures,
        ),
        Section(
            "Loss by position",
            "With the full context, and under a sliding window with BOS kept and evicted. A "
            "dotted line marks the training sequence length.",
            position_figures,
        ),
        build_scaling_section(plotter, comparison),
        build_sink_formation_section(plotter),
        build_override_vector_section(plotter),
        build_learning_rate_section(plotter),
    ]
    yield from (section for section in sections if section.figures or section.notes)


def build_sink_formation_section(plotter: CurvePlotter) -> Section:
    first_by_arm = {group.arm: group for group in reversed(plotter.groups) if group.included_runs}
    groups = [group for group in plotter.groups if group in first_by_arm.values()]
    groups = [group for group in groups if group.included_runs[0].get_series("attn/bos/L0/H0")]
    return Section(
        "Attention sink formation",
        "Each head's attention to BOS over training, in the first seed of each arm. Heads do not "
        "correspond between seeds, so seeds are not averaged.",
        {"sink_forming": partial(plot_head_heatmaps, groups, plotter.width)} if groups else {},
    )


def plot_head_heatmaps(groups: list[Group], width: float) -> Figure:
    figure, axes = create_subplots(len(groups), HEATMAPS_PER_RUN, 0.4 + 1.3 * len(groups), width)
    for row, group in zip(axes, groups, strict=True):
        run = group.included_runs[0]
        eval_tokens = list(run.get_series("attn/bos/L0/H0"))
        indices = sorted({round(x) for x in np.linspace(0, len(eval_tokens) - 1, HEATMAPS_PER_RUN)})
        blocks, heads = range(run.config.n_layer), range(run.config.n_head)
        for ax, index in zip(row, indices, strict=False):
            record = run.evaluations[eval_tokens[index]]
            values = [[record[f"attn/bos/L{i}/H{head}"] for head in heads] for i in blocks]
            bos_attention = np.array(values, float)
            image = ax.imshow(bos_attention, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
            title = f"step {record['iter']:,}"
            ax.set(title=title, xticks=heads[:: len(heads) // 4 + 1], yticks=[])
        row[0].set(
            ylabel=f"{escape_mathtext(group.label.split(',')[0])}\nblock",
            yticks=blocks[:: len(blocks) // 4 + 1],
        )
        for ax in row[len(indices) :]:
            ax.remove()
    figure.supxlabel("head")
    figure.colorbar(
        image, ax=figure.axes, label="attention to BOS", aspect=12 * len(groups), pad=0.02
    )
    return figure


def build_override_vector_section(plotter: CurvePlotter) -> Section:
    figures, notes = {}, []
    groups = [group for group in plotter.groups if list_override_vectors(group.runs[0].config)]
    for number, group in enumerate(groups[:1] if len(groups) > MAX_OVERRIDE_FIGURES else groups, 1):
        run = group.runs[0]
        try:
            checkpoint = resolve_model_source(str(run.directory)).load_checkpoint()
        except (UserError, OSError):  # no checkpoint yet, or the run was copied without them
            notes.append(f"{run.name} has no readable checkpoint.")
            continue
        names = list_override_vectors(run.config)
        vectors = {index: checkpoint.model[name].numpy() for index, name in names.items()}
        title = escape_mathtext(f"{run.name} at step {checkpoint.iter}")
        figures[f"override_vectors_{number}"] = partial(
            plot_override_vectors, vectors, title, plotter.styles[group]["color"], plotter.width
        )
        values = np.concatenate(list(vectors.values()))
        notes.append(f"In {run.name} they lie in [{values.min():,.2f}, {values.max():,.2f}].")
    caption = "Only normalization layers read them, so their direction matters but not their scale."
    return Section("Override vectors", caption, figures, notes=notes)


def plot_override_vectors(
    vectors: dict[int, np.ndarray], title: str, color: str, width: float
) -> Figure:
    def draw_vector(ax: Any, vector: np.ndarray) -> None:
        ax.vlines(range(len(vector)), 0, vector, color=color)

    return plot_block_panels(
        vectors, draw_vector, title, "dimension", "override", width, sharey=True
    )


def build_learning_rate_section(plotter: CurvePlotter) -> Section:
    """Plot final loss against each swept learning rate, over groups that are otherwise equal."""
    figures = {}
    for lr_field in ("learning_rate", "muon_lr"):
        groups_by_key: dict[tuple[str, str], list[Group]] = defaultdict(list)
        for group in plotter.groups:
            fixed = {k: v for k, v in group.settings.items() if k not in (lr_field, "min_lr")}
            groups_by_key[group.arm, repr(fixed)].append(group)
        if sweeps := [
            groups
            for groups in groups_by_key.values()
            if len({group.settings[lr_field] for group in groups}) > 1
        ]:
            figures[f"loss_by_{lr_field}"] = partial(plot_loss_by_lr, plotter, sweeps, lr_field)
    caption = (
        "A dot is a seed, a cross is a diverged seed, and the line is the mean of both. A triangle "
        "at the top marks a learning rate at which a seed diverged with no final loss."
    )
    return Section("Final loss against learning rate", caption, figures)


def plot_loss_by_lr(plotter: CurvePlotter, sweeps: list[list[Group]], lr_field: str) -> Figure:
    figure, ((ax,),) = create_subplots(1, 1, 2.6, plotter.width)
    for i, groups in enumerate(sweeps):
        groups = sorted(groups, key=lambda group: group.settings[lr_field])
        color, means = plotter.styles[groups[0]]["color"], []
        for group in groups:
            lr, losses = group.settings[lr_field], group.get_values("val/loss")
            # Include diverged runs that have a final loss, or the mean would be biased low.
            last_records = [run.records[-1] for run in group.runs if run.status == "diverged"]
            diverged = [record["val/loss"] for record in last_records if "val/loss" in record]
            ax.plot([lr] * len(losses), losses, "o", color=color, markersize=4, alpha=0.6)
            ax.plot([lr] * len(diverged), diverged, "X", color=color, markersize=8, alpha=0.8)
            if len(diverged) < group.count_runs("diverged"):
                ax.plot(lr, 0.98 - 0.05 * i, "^", color=color, transform=ax.get_xaxis_transform())
            means.append(np.mean(losses + diverged) if losses or diverged else np.nan)
        parts = groups[0].label.split(", ")
        label = ", ".join(part for part in parts if not part.startswith((lr_field, "min_lr")))
        learning_rates = [group.settings[lr_field] for group in groups]
        dashes = DASHES[i % len(DASHES)]
        ax.plot(learning_rates, means, color=color, linestyle=dashes, label=escape_mathtext(label))
    ticks = sorted({group.settings[lr_field] for groups in sweeps for group in groups})
    ax.set(xscale="log", xlabel=lr_field, ylabel="final val loss")
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.set_xticks([], minor=True)
    figure.legend(loc="outside upper center", ncols=min(3, len(sweeps)))
    return figure


def build_scaling_section(plotter: CurvePlotter, comparison: Comparison) -> Section:
    """Plot loss against cost for arms trained at several model sizes, with one group per size."""
    groups_by_key: dict[tuple[str, str], list[Group]] = defaultdict(list)
    for group in plotter.groups:
        if all(map(group.get_values, COST_LABELS)):
            groups_by_key[group.arm, group.validation_set].append(group)
    sweeps = [
        sorted(groups, key=lambda group: group.get_values("cost/parameters"))
        for groups in groups_by_key.values()
        if len({group.get_values("cost/parameters")[0] for group in groups}) == len(groups) > 1
    ]
    caption = (
        "The mean loss against each cost, and each arm minus its baseline against the baseline's "
        "parameter count, with the 95% confidence interval."
    )
    figures = {"loss_by_size": partial(plot_loss_by_size, plotter, comparison, sweeps)}
    return Section("Loss against size and compute", caption, figures if sweeps else {})


def plot_loss_by_size(
    plotter: CurvePlotter, comparison: Comparison, sweeps: list[list[Group]]
) -> Figure:
    figure, axes = create_subplots(2, 2, min(4.2, plotter.width), plotter.width)
    *cost_axes, difference_ax = axes.flat
    styles = {
        first.arm: {"color": plotter.styles[first]["color"], "marker": "o"} for first, *_ in sweeps
    }
    for groups in sweeps:
        style = styles[groups[0].arm]
        losses = [np.mean(group.get_values("val/loss")) for group in groups]
        for ax, key in zip(cost_axes, COST_LABELS, strict=True):
            ax.plot([np.median(group.get_values(key)) for group in groups], losses, **style)
            ax.set(xlabel=COST_LABELS[key], ylabel="val loss")
        pairings = [
            pairing for group in groups if (pairing := comparison.pairings[group]) and pairing.pairs
        ]
        deltas = [estimate_difference(*pairing.get_values("val/loss")) for pairing in pairings]
        x = [pairing.pairs[0][1].info.parameters for pairing in pairings]
        means, margins = [delta.mean for delta in deltas], [delta.margin or 0 for delta in deltas]
        difference_ax.errorbar(x, means, margins, capsize=2, **style)
    difference_ax.axhline(0, color="grey", linewidth=0.6)
    difference_ax.set(xlabel="parameters", ylabel="val loss minus baseline")
    for ax in axes.flat:
        set_log_scale(ax.xaxis)
        ax.xaxis.set_major_formatter(lambda x, _: EngFormatter(sep="")(x) if x >= 1e3 else f"{x:g}")
    return add_top_legend(figure, styles)
