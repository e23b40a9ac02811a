"""Stress tests and benchmarks, for single models, a sweep, or a run's checkpoints."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from common.cli import Positive, parse_options, reject_flags
from common.errors import UserError, disable_interrupt_traceback, run_command

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from pydantic import Field

from analyze import score_summary
from analyze.inside.stress import select_conditions
from analyze.output.tables import write_csv
from analyze.scoring import Result, run_stress_tests, save_result
from analyze.subject import Precision, Subject, load_subject
from config.schema import Config
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from engine.allocator import release_freed_memory
from engine.device import choose_device
from engine.memory import report_oom
from runs.checkpoint import list_checkpoints
from runs.metrics_log import find_run_directories
from runs.model_source import ModelSource, resolve_checkpoint_source, resolve_model_source

DEFAULT_SEQUENCE_COUNT, DEFAULT_SEQUENCE_LENGTH, CALIBRATION_COUNT = 32, 1024, 8
STRESS_FLAGS = ("dataset", "rows", "block_size", "window", "conditions")
Scorer = Callable[[ModelSource, Subject], Result]


@dataclass(frozen=True)
class Options:
    """Score models quantized, under a sliding window and without their outliers, or on benchmarks.

    usage: python -m analyze.evaluate MODEL...            a column for each
           python -m analyze.evaluate SWEEP               seeds pooled, and paired with the baseline
           python -m analyze.evaluate RUN --checkpoints   curves over training
           python -m analyze.evaluate SWEEP --tasks=hellaswag,lambada_openai

    MODEL is a run directory, a checkpoint, or a Hugging Face name or directory. A run's scores are
    stored in its directory, and analyze.report shows them.
    """

    dataset: str = ""  # use its val split (default: a run's own, else the first run's)
    rows: Annotated[int, Field(gt=0, le=10**6)] | None = None  # sequences (default: up to 32)
    block_size: Positive | None = None  # sequence length (default: the model's, up to 1024)
    window: Positive | None = None  # sliding window, in tokens (default: a quarter of block_size)
    conditions: str = ""  # the stress tests to run, as name prefixes: W4,FP8,window (default: all)
    tasks: str = ""  # run these tasks of lm-evaluation-harness instead of the stress tests
    include_path: str = ""  # a directory of your own tasks
    checkpoints: bool = False  # score every checkpoint of each run
    picture: str = "out/stress.png"  # the loss by position, or curves over checkpoints; also a PDF
    csv: str = ""  # also write the table to this file
    device: str = "auto"  # cuda, cuda:N or cpu (auto: cuda if the machine has a GPU)
    dtype: Precision = "auto"  # float32 or bfloat16 (auto: float32 if there is enough memory)


def main(argv: list[str]) -> None:
    arguments, options = parse_options(Options, argv)
    if not arguments:
        raise UserError("name at least one MODEL, such as gpt2 or a run directory; see --help")
    names = [name for x in arguments for name in expand_argument(x, options.checkpoints)]
    scorer = make_task_scorer(options) if options.tasks else make_stress_scorer(options, names)
    device, results = choose_device(options.device), {}
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", flush=True)
        source = resolve_model_source(name)
        # Before scoring, during which a run that is still training may delete this checkpoint.
        digest = source.weights_digest if source.run_directory else None
        with report_oom("Set --dtype=bfloat16, or lower --block_size"):
            result = scorer(source, load_subject(source, device, options.dtype))
        results[source] = save_result(source, digest, result) if digest else result
        release_freed_memory()

    names_checkpoints = not options.checkpoints and not all(x.is_directory for x in results)
    runs = [] if names_checkpoints else score_summary.load_scored_runs(results)
    if runs and options.checkpoints:
        table = score_summary.build_checkpoint_table(runs)
    else:
        table = score_summary.print_paired_tables(runs, is_sweep=names != arguments)
        table = table or score_summary.print_model_table(results)
    if options.csv:
        write_csv(Path(options.csv).expanduser(), table)
    if options.checkpoints or not options.tasks:
        figure_path = Path(options.picture).expanduser().with_suffix("")
        score_summary.save_score_figure(results, runs, options.checkpoints, figure_path)


def expand_argument(argument: str, all_checkpoints: bool) -> list[str]:
    """Expand a sweep to its runs and, with `all_checkpoints`, each run to its checkpoints."""
    path = Path(argument).expanduser()
    directories = find_run_directories(path) if path.is_dir() else []
    if all_checkpoints and not directories:
        raise UserError(f"--checkpoints needs a run or sweep directory, and {argument} is neither")
    if not directories or (directories == [path] and not all_checkpoints):
        return [argument]
    if not (directories := [x for x in directories if list_checkpoints(x)]):
        raise UserError(f"{argument} holds no checkpoint yet")
    if all_checkpoints:
        return [str(file) for x in directories for file in list_checkpoints(x).values()]
    return list(map(str, directories))


def make_stress_scorer(options: Options, names: list[str]) -> Scorer:
    reject_flags(options, ["include_path"], "requires --tasks")
    conditions = select_conditions(options.conditions)

    @functools.cache
    def find_first_dataset() -> str:
        infos = (source.info for source in map(resolve_checkpoint_source, names) if source)
        return next((info.config.dataset for info in infos if info), Config.dataset)

    def score_model(source: ModelSource, subject: Subject) -> Result:
        own_dataset = subject.run.config.dataset if subject.run else ""
        corpus = open_corpus(options.dataset or own_dataset or find_first_dataset())
        length = subject.choose_sequence_length(options.block_size, DEFAULT_SEQUENCE_LENGTH)
        if options.window and options.window >= length:
            raise UserError(
                f"--window={options.window} must be less than the sequence length, "
                f"--block_size={length}"
            )
        evaluation_set = load_evaluation_set(corpus, options.rows or DEFAULT_SEQUENCE_COUNT, length)
        if (count := len(evaluation_set.token_ids)) < (options.rows or 1):
            raise UserError(
                f"--rows={options.rows} exceeds the {count} validation sequences of {corpus.name}"
            )
        calibration_set = load_evaluation_set(
            corpus, CALIBRATION_COUNT, length, sampling="leading", split_name="train"
        )
        window = options.window or max(1, length // 4)
        return run_stress_tests(subject, evaluation_set, calibration_set, conditions, window)

    return score_model


def make_task_scorer(options: Options) -> Scorer:
    reject_flags(options, STRESS_FLAGS, "is for the stress tests, which --tasks does not run")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        from analyze.inside.benchmarks import build_task_manager, run_benchmarks
    except ModuleNotFoundError as error:
        raise UserError(f"--tasks needs {error.name}: pip install 'lm_eval>=0.4.13'") from None
    task_names = options.tasks.split(",")
    task_manager = build_task_manager(task_names, options.include_path)

    def score_model(source: ModelSource, subject: Subject) -> Result:
        scores = run_benchmarks(subject, task_names, task_manager)
        return Result(scores, {key: x for score in scores for key, x in score.values.items()})

    return score_model


if __name__ == "__main__":
    run_command(main)
