"""Benchmark this project against reference implementations."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from common.cli import parse_known_options, validate_fields
from common.errors import UserError, disable_interrupt_traceback, run_command
from common.files import write_json

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from config.schema import Config
from tools.bench.harness import Harness, format_results_table
from tools.bench.jobs import JOBS


@dataclass(frozen=True)
class Options:
    """Benchmark this project against reference implementations and the measured matmul ceiling.

    usage: python -m tools.bench [JOB ...] [--key=value ...]

    JOB is train, train_small, laptop, arms, muon, sample, exported, prepare, loader, analyses,
    report, startup or commands (default: all).
    Any config field of train.py applies to the training jobs, as in --n_layer=6 or --kernel=sdpa.
    """

    device: str = "auto"  # cuda or cpu (auto: cuda if the machine has a GPU)
    nanogpt: str = ""  # path of a nanoGPT checkout to benchmark as another reference
    text: str = ""  # JSON Lines input for the prepare job (default: Python's documentation)
    profile: str = ""  # save a Chrome trace of one train.py step to this file
    json: str = "out/bench.json"  # output file for the results


def main(argv: list[str]) -> None:
    job_names, options, flags = parse_known_options(Options, argv)
    if unknown_names := set(job_names) - set(JOBS):
        raise UserError(f"unknown job {unknown_names.pop()}; choose from {', '.join(JOBS)}")
    overrides, output_path = validate_fields(Config, flags, "the command line"), Path(options.json)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        harness = Harness(
            Path(temp_directory),
            device=options.device,
            user_overrides=overrides,
            nanogpt_directory=options.nanogpt,
            text_path=options.text,
            trace_path=options.profile,
        )
        results = []
        for name in job_names or JOBS:
            print(f"timing {name}", flush=True)
            results += JOBS[name](harness)
            report = {"machine": harness.machine_info, "settings": overrides, "results": results}
            write_json(output_path, report)
    print(format_results_table(harness, results))


if __name__ == "__main__":
    run_command(main)
