"""Run the experiment in minutes: train both arms on built-in text, then plot and summarize them."""

from dataclasses import dataclass
from pathlib import Path

from common.cli import parse_known_options
from common.errors import disable_interrupt_traceback, run_command

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

import numpy as np

from analyze.compare.curves import CurvePlotter, compute_mean
from analyze.compare.figures import OVERVIEW_METRICS
from analyze.compare.groups import Group, group_runs
from analyze.compare.results import has_log_scale
from analyze.compare.runs import load_runs
from analyze.output.style import apply_paper_style, save_figure
from config.arms import CONTROL
from tools.sweep.__main__ import run_sweep

SUMMARY_TEMPLATES = {
    "mlp/max_bos": "Max MLP output at BOS: {:.1f} in the control, and {:.1f}",
    "resid/max_other": "Max activation at non-BOS positions: {:.1f} in the control, and {:.1f}",
    "attn/sink_rate": "Attention sink rate: {:.0%} of heads in the control, and {:.0%}",
    "val/loss": "Validation loss: {:.3f} in the control, and {:.3f}",
}


@dataclass(frozen=True)
class Options:
    """Train a small model with and without the override, and plot its activation outliers.

    usage: python -m tools.demo [--key=value ...]

    Any config field of train.py applies to both runs.
    """

    out_dir: str = "out/demo"  # directory for the runs and the figure
    seeds: str = "1"  # seeds to train and average over, as in 1,2,3


def main(argv: list[str]) -> None:
    config_files, options, flags = parse_known_options(Options, argv)
    flags |= {"arms": f"{CONTROL},bos_override", "seeds": options.seeds, "out_dir": options.out_dir}
    sweep_args = ["demo", *config_files, *(f"--{name}={value}" for name, value in flags.items())]
    groups = group_runs(load_runs(list(map(str, run_sweep(sweep_args)))))
    figure_path = Path(options.out_dir).expanduser() / "demo"
    with apply_paper_style():
        save_figure(CurvePlotter(groups, width=6).plot_metrics(OVERVIEW_METRICS), figure_path)
    print("", *format_summary(groups[0], groups[-1]), f"Figure: {figure_path}.png", sep="\n")


def format_summary(control: Group, override: Group) -> list[str]:
    lines = []
    for key, template in SUMMARY_TEMPLATES.items():
        values = (np.array(group.get_values(key) or [np.nan]) for group in (control, override))
        means = (compute_mean(x, has_log_scale(key)) for x in values)
        lines.append(f"{template.format(*means)} with the override.")
    return lines


if __name__ == "__main__":
    run_command(main)
