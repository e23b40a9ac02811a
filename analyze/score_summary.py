"""The table and the figure in which analyze.evaluate presents the scores that it has computed."""

from dataclasses import replace
from pathlib import Path

from analyze.compare.groups import group_runs
from analyze.compare.results import (
    build_score_sections,
    compare_groups,
    iter_summary_rows,
    list_score_keys,
)
from analyze.compare.runs import Run, load_runs
from analyze.output.page import print_sections
from analyze.output.tables import Table, format_text_table
from analyze.scoring import Result
from runs.model_source import ModelSource
from runs.scores import Score

Results = dict[ModelSource, Result]
FIGURE_WIDTH_INCHES = 7


def load_scored_runs(results: Results) -> list[Run]:
    """Return the models' runs with only these scores, or none unless every model has a run."""
    scores: dict[Path, list[Score]] = {}
    for source, result in results.items():
        if not source.run_directory:
            return []
        scores.setdefault(source.run_directory, []).extend(result.scores)
    runs = load_runs(list(map(str, scores)))
    return [replace(run, scores=scores[run.directory]) for run in runs]


def print_model_table(results: Results) -> Table:
    """Print and return a table with a column for each model."""
    columns = [result.column for result in results.values()]
    keys = dict.fromkeys(key for column in columns for key in column)
    rows = [[key, *(column.get(key) for column in columns)] for key in keys]
    table: Table = [["", *(source.name for source in results)], *rows]
    print(format_text_table(table))
    for source, result in results.items():
        if result.outliers:
            print(f"\nLargest outliers in {source.name}\n{format_text_table(result.outliers)}")
    return table


def print_paired_tables(runs: list[Run], is_sweep: bool) -> Table:
    """Pool and pair `runs`, if they are a sweep or seeds that were all scored at the same step."""
    groups = group_runs(runs) if runs else []
    is_aligned = all(g.tokens in run.scores_by_tokens for g in groups for run in g.included_runs)
    if not (runs and is_aligned and (is_sweep or len(groups) < len(runs))):
        return []
    comparison = compare_groups(groups, groups)
    print_sections(build_score_sections(comparison))
    return list(iter_summary_rows(comparison, list_score_keys(runs)))


def build_checkpoint_table(runs: list[Run]) -> Table:
    keys = list_score_keys(runs)
    rows = [
        [run.name, tokens, *map(values.get, keys)]
        for run in runs
        for tokens, values in run.scores_by_tokens.items()
    ]
    return [["run", "tokens", *keys], *rows]


def save_score_figure(results: Results, runs: list[Run], by_checkpoint: bool, path: Path) -> None:
    """Plot the scores over training if `by_checkpoint`, and otherwise the loss by position."""
    # matplotlib is slow to import
    from analyze.compare.curves import CurvePlotter, plot_loss_by_position
    from analyze.output.style import apply_paper_style, save_figure

    path.parent.mkdir(parents=True, exist_ok=True)
    with apply_paper_style():
        plotter = CurvePlotter(group_runs(runs), FIGURE_WIDTH_INCHES) if runs else None
        if plotter and by_checkpoint:
            figure = plotter.plot_metrics(list_score_keys(runs))
        elif plotter and all(g.tokens in g.runs[0].scores_by_tokens for g in plotter.groups):
            figure = plotter.plot_position_losses(runs[0].scores[0].text)
        else:
            scores = {source.name: result.scores for source, result in results.items()}
            figure = plot_loss_by_position(scores, {}, FIGURE_WIDTH_INCHES)
        save_figure(figure, path)
    print(f"wrote {path}.png, and a PDF beside it")
