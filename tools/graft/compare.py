"""Compare several grafts in tables and one figure."""

from dataclasses import dataclass
from pathlib import Path

from common.cli import parse_options
from common.errors import UserError, disable_interrupt_traceback, run_command

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from analyze.output.tables import Table, format_text_table, format_value
from tools.graft.effects import Effects, read_effects


@dataclass(frozen=True)
class Options:
    """Compare the grafts of several models.

    usage: python -m tools.graft.compare GRAFT... [--picture=FILE]
    """

    picture: str = "out/grafts.png"  # the figure's path, a .png or .pdf


def main(argv: list[str]) -> None:
    directories, options = parse_options(Options, argv)
    if not directories:
        raise UserError("expected at least one GRAFT, a directory from tools.graft; see --help")
    grafts = [read_effects(Path(directory).expanduser()) for directory in directories]
    print(format_text_table(build_comparison_table(grafts)))
    print("\nLoss increase before and after the graft, and the % recovered where it is significant")
    print(format_text_table(build_degradation_table(grafts)))
    print(f"On {'; '.join(dict.fromkeys(effects.text for effects in grafts))}.")

    from tools.graft.plots import plot_comparison  # matplotlib is slow to import

    figure_path = Path(options.picture).expanduser()
    figure_path.parent.mkdir(parents=True, exist_ok=True)
    plot_comparison(grafts).savefig(figure_path)
    print(f"wrote {figure_path}")


def build_comparison_table(grafts: list[Effects]) -> Table:
    header = ["model", "max at BOS", "after", "non-BOS max, after", "neurons pruned"]
    header += ["loss increase", "without the override"]
    rows = [
        [
            Path(effects.model).name,
            *(scores.metrics["resid/max_bos"] for scores in (effects.before, effects.after)),
            effects.after.metrics["resid/max_other"],
            len(effects.deleted),
            effects.compute_loss_increase(effects.after.loss),
            effects.compute_loss_increase(effects.without_override),
        ]
        for effects in grafts
    ]
    return [header, *rows]


def build_degradation_table(grafts: list[Effects]) -> Table:
    def format_cell(effects: Effects, condition: str) -> str:
        if condition not in effects.before.under:
            return ""
        before = effects.compute_loss_increase(effects.before.under[condition]).mean
        after = effects.compute_loss_increase(effects.after.under[condition]).mean
        recovery = effects.compute_recovery_percent(condition)
        suffix = f" ({format_value(recovery._replace(decimals=0))})" if recovery else ""
        return f"{before:z.3f}, {after:z.3f}{suffix}"

    conditions = dict.fromkeys(name for effects in grafts for name in effects.before.under)
    rows = [
        [Path(effects.model).name, *(format_cell(effects, name) for name in conditions)]
        for effects in grafts
    ]
    return [["model", *conditions], *rows]


if __name__ == "__main__":
    run_command(main)
