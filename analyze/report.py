"""Compare runs: print tables, and write an HTML page, figures, LaTeX and CSV to a directory."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from common.cli import parse_options
from common.errors import UserError, disable_interrupt_traceback, format_suggestion, run_command

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from pydantic import Field

from analyze.compare.groups import group_runs, select_groups
from analyze.compare.metrics_csv import write_metrics_csv
from analyze.compare.results import (
    METRIC_LABELS,
    build_cost_section,
    build_result_sections,
    build_runs_section,
    build_score_sections,
    compare_groups,
    iter_summary_rows,
    list_score_keys,
)
from analyze.compare.runs import load_runs
from analyze.compare.wandb_report import send_report
from analyze.metrics import METRICS
from analyze.output.page import print_sections, write_page
from analyze.output.tables import write_csv

# Shown only on request, so that a metric which a fork adds is shown by default.
DETAIL_METRICS = """resid/max_bos resid/spike_bos resid/spike_other resid/norm_bos resid/norm_other
attn/entropy attn/value_ratio attn/slot attn/sink_rate_other mlp/neuron_max_bos
grad/value_bos_ratio""".split()


@dataclass(frozen=True)
class Options:
    """Compare runs, finished or not. Runs that differ only in their seed are pooled.

    usage: python -m analyze.report RUN... [--out_dir=DIR] [--metrics=KEY,KEY] [--arms=ARM,ARM]

    RUN is a run directory, or a directory of runs such as a sweep's output directory.
    """

    out_dir: str = "out/report"  # directory for index.html, figures (PNG, PDF), tables (LaTeX, CSV)
    metrics: str = ""  # metric keys to report, as in val/loss,attn/sink_rate, or all
    arms: str = ""  # arms to show, in order, with optional labels: bos_override:Ours,k_bias
    baseline: str = ""  # the arm that the others are paired with (default: their control)
    width: Annotated[float, Field(ge=3, le=20)] = 5.5  # figure and table width, in inches
    wandb: bool = False  # also log the tables and figures as a run in the first run's wandb group


def main(argv: list[str]) -> None:
    paths, options = parse_options(Options, argv)
    keys = parse_metric_keys(options.metrics)
    groups = group_runs(load_runs(paths))
    selected = select_groups(groups, options.arms) if options.arms else groups
    comparison = compare_groups(selected, groups, options.baseline)
    runs = [run for group in comparison.groups for run in group.runs]
    sections = [*build_result_sections(comparison, keys), *build_score_sections(comparison)]
    sections += build_cost_section(selected)
    runs_section = build_runs_section(runs)
    print_sections(sections)
    print(*runs_section.notes, sep="\n")

    # Imported late because matplotlib is slow to import, and --help does not need it.
    from analyze.compare.curves import CurvePlotter
    from analyze.compare.figures import build_figure_sections
    from analyze.output.style import apply_paper_style

    output_directory = Path(options.out_dir).expanduser()
    output_directory.mkdir(parents=True, exist_ok=True)
    csv_keys = parse_metric_keys(options.metrics or "all") + list_score_keys(runs)
    summary_table = list(iter_summary_rows(comparison, csv_keys))
    write_csv(output_directory / "summary.csv", summary_table)
    write_metrics_csv(output_directory / "metrics.csv", runs)
    sections += build_figure_sections(
        CurvePlotter(selected, options.width),
        comparison,
        keys,
        explicit_keys=options.metrics not in ("", "all"),
    )
    with apply_paper_style():
        intro = f"{len(runs)} runs in {len(comparison.groups)} groups."
        write_page(output_directory, "Run report", intro, [*sections, runs_section], options.width)
    print(f"wrote {output_directory / 'index.html'}")
    if options.wandb:
        send_report(runs, [*sections, runs_section], summary_table, output_directory)


def parse_metric_keys(text: str) -> list[str]:
    if text == "all":
        return ["val/loss", *METRICS]
    default_keys = [key for key in parse_metric_keys("all") if key not in DETAIL_METRICS]
    keys = list(dict.fromkeys(text.replace(",", " ").split())) or default_keys
    for key in keys:
        if key.partition("/L")[0] not in METRIC_LABELS or key == "train/loss":
            raise UserError(
                f"--metrics: '{key}' is not an evaluation metric; "
                f"{format_suggestion(key, METRIC_LABELS)}"
            )
    return keys


if __name__ == "__main__":
    gc.disable()  # nearly every object lives until exit, so garbage collection only costs time
    run_command(main)
