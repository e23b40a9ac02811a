"""Run the tests and benchmarks that need a GPU in ten minutes, with no network or prepared data."""

import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.cli import NonNegative, Positive, parse_options
from common.errors import UserError, disable_interrupt_traceback, run_command
from common.files import write_json
from common.hardware import count_usable_cores

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from config.arms import CONTROL
from config.parse import list_masked_arms
from runs.metrics_log import METRICS_FILE
from runs.run_info import RUN_INFO_FILE
from tools import MODULE_PREFIX
from tools.bench.harness import Harness, format_flags, format_results_table
from tools.bench.jobs import compare_with_transformers
from tools.bench.workers import Result
from tools.bench.workers.command import run_module
from tools.bench.workers.inference import time_sampling

Check = Callable[[], Any]
CPU_OVERRIDES = {"n_layer": 1, "n_head": 2, "n_embd": 32, "block_size": 128, "probe_rows": 1}
TEXT_FLAGS = {"batch_size": 8, "gradient_accumulation_steps": 1, "max_iters": 2000, "val_rows": 16}
GIB_PER_JOB = 10  # a waiting job uses about 3, and the device lock's holder needs the remainder
BACKWARD_OPTIONS = (
    "bwd_BLOCK_M1={0} bwd_BLOCK_N1={1} bwd_BLOCK_M2={1} bwd_BLOCK_N2={0} bwd_num_warps=4"
)
SMALL_TILE_OPTIONS = (
    f"fwd_BLOCK_M=64 fwd_BLOCK_N=64 fwd_num_warps=4 {BACKWARD_OPTIONS.format(64, 64)}"
)
FLEX_CANDIDATES = (  # values of --flex_options to benchmark, by descending expected speedup
    BACKWARD_OPTIONS.format(64, 64),
    BACKWARD_OPTIONS.format(32, 64),
    f"{BACKWARD_OPTIONS.format(32, 128)} bwd_num_stages=2",
    "fwd_BLOCK_M=128 fwd_BLOCK_N=64 fwd_num_warps=8 fwd_num_stages=4",
    "USE_TMA=true",
    "PRESCALE_QK=true",
    "BACKEND=FLASH",  # needs flash-attn-4, and has no gradient for the slot arms' log-sum-exp
)


@dataclass(frozen=True)
class Options:
    """Run the GPU tests and time each candidate setting. Without a GPU, use a tiny model.

    usage: python -m tools.gpu_check     (from a checkout)

    The checks compile concurrently, and each has exclusive use of the GPU while it runs.
    """

    minutes: NonNegative = 9.5  # time limit; unfinished checks are reported as timed out
    only: str = ""  # run only the checks whose names contain one of these strings: tests,batch
    jobs: Positive | None = None  # concurrent checks (default: as cores and GPU memory allow)
    nanogpt: str = ""  # path of a nanoGPT checkout to benchmark as another reference
    text: str = ""  # also train the control and the override on this file, and save their logs
    json: str = "out/gpu_check.json"  # output file; a profile and logs are saved in its directory


def main(argv: list[str]) -> None:
    positional_args, options = parse_options(Options, argv)
    if positional_args:
        argument = positional_args[0]
        raise UserError(f"unexpected argument {argument}; select checks with --only={argument}")
    output_path, deadline = Path(options.json).resolve(), time.monotonic() + 60 * options.minutes
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        harness = Harness(
            Path(temp_directory),
            nanogpt_directory=options.nanogpt,
            text_path=options.text,
            deadline=deadline,
        )
        checks = build_checks(harness, output_path.with_suffix(""))
        selected_checks = {
            name: check
            for name, check in checks.items()
            if any(substring in name for substring in options.only.split(","))
        }
        if not selected_checks:
            raise UserError(
                f"--only={options.only} matches no check; choose from: {'; '.join(checks)}"
            )
        job_limit = min(count_usable_cores() // 2, harness.machine_info["gib"] // GIB_PER_JOB)
        job_count = options.jobs or max(2, job_limit)
        results = run_checks(harness, selected_checks, job_count, output_path)
    print(format_results_table(harness, results))
    if failed_names := [row["job"] for row in results if row.get("note") == "FAILED"]:
        raise UserError(f"checks failed: {'; '.join(failed_names)}")


def run_checks(
    harness: Harness, checks: dict[str, Check], job_count: int, output_path: Path
) -> list[Result]:
    """Run `checks`, rewriting `output_path` after each so that an interruption loses no result."""
    compile_threads = max(1, 2 * count_usable_cores() // job_count)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))
    harness.lock_path = str(harness.temp_directory / "device.lock")
    rows_by_check: dict[str, list[Result]] = {name: [] for name in checks}
    assert harness.dataset_directory  # create it now, or the threads would race to do so
    with ThreadPoolExecutor(job_count) as pool:
        futures = {pool.submit(run_check, harness, check): name for name, check in checks.items()}
        try:
            for future in as_completed(futures):
                name = futures[future]
                rows_by_check[name] = [{"job": name} | row for row in future.result()]
                results = [row for rows in rows_by_check.values() for row in rows]
                write_json(output_path, {"machine": harness.machine_info, "results": results})
                print(f"{name}: {future.result()[0].get('note', 'done')}", flush=True)
        finally:
            harness.deadline = time.monotonic()  # after Ctrl-C, skip the queued checks
    return results


def is_past_deadline(harness: Harness) -> bool:
    return time.monotonic() >= (harness.deadline or 0)


def run_check(harness: Harness, check: Check) -> list[Result]:
    """Return the rows of `check`, or one row whose note reports its failure or timeout."""
    try:
        result = {"note": "timed out"} if is_past_deadline(harness) else check()
    except UserError as error:
        print(error, flush=True)
        result = {"note": "timed out" if is_past_deadline(harness) else "FAILED"}
    return result if isinstance(result, list) else [result]


def build_checks(harness: Harness, output_stem: Path) -> dict[str, Check]:
    """Return the checks by name, in priority order."""
    is_cuda = harness.machine_info["device"] == "cuda"  # raises if torch cannot use the GPU
    base: dict[str, Any] = {} if is_cuda else CPU_OVERRIDES
    large_batch: Any = base | {"batch_size": 60, "gradient_accumulation_steps": 8 if is_cuda else 1}

    def make_training_check(config_files: str = "bos_override", **overrides: Any) -> Check:
        return functools.partial(harness.run_training, base | overrides, config_files)

    def make_flex_check(flex_options: str, tile_size: int = 0) -> Check:
        overrides = base | {"flex_options": flex_options}
        return functools.partial(time_flex_candidate, harness, overrides, tile_size)

    def run_gpu_tests() -> Result:
        argv = ["-q", "-m", "gpu", "--tb=short"]
        return harness.run_worker(run_module, module="pytest", argv=argv) | {"note": "passed"}

    flex_checks = [(f"flex_options={value}", make_flex_check(value)) for value in FLEX_CANDIDATES]
    nanogpt_checks = {
        "nanoGPT": functools.partial(harness.run_nanogpt_training, base),
        "nanoGPT, batch_size=60": functools.partial(harness.run_nanogpt_training, large_batch),
    }
    text_checks = {
        f"2,000 steps of {arm}": functools.partial(train_on_text, harness, arm, base, output_stem)
        for arm in (CONTROL, "bos_override")
    }
    return {
        "defaults": lambda: harness.run_training(
            base | {"max_iters": 7}, trace_path=f"{output_stem}.trace.json"
        ),
        "transformers": functools.partial(harness.run_transformers_training, base),
        **(nanogpt_checks if harness.nanogpt_directory else {}),
        **dict(flex_checks[:2]),
        "block tables of 64": make_flex_check(SMALL_TILE_OPTIONS, tile_size=64),
        "batch_size=60": make_training_check(**large_batch, loss_chunk=30720),
        "tests": run_gpu_tests,
        "llama fast": make_training_check("bos_override llama fast"),
        **(text_checks if harness.text_path else {}),
        "loss_chunk=24576": make_training_check(loss_chunk=24576),
        **dict(flex_checks[2:]),
        "kernel=sdpa": make_training_check(kernel="sdpa"),
        "sample": lambda: compare_with_transformers(
            harness, "sample", time_sampling, dtype=harness.machine_info["dtype"], batch_size=1
        ),
        "llama fast pilot": make_training_check("bos_override llama fast pilot"),
        **{
            f"arm {arm}": make_training_check(arm)
            for arm in list_masked_arms()
            if arm != "bos_override"
        },
        "compile_mode=max-autotune": make_training_check(compile_mode="max-autotune-no-cudagraphs"),
    }


def time_flex_candidate(harness: Harness, overrides: dict[str, Any], tile_size: int) -> Result:
    """Time training. Options that this GPU or torch cannot compile are unavailable, not failed."""
    try:
        return harness.run_training(overrides, tile_size=tile_size)
    except UserError as error:
        if is_past_deadline(harness):
            raise
        return {"note": f"unavailable: {str(error).strip().splitlines()[-1][:80]}"}


def train_on_text(
    harness: Harness, arm: str, cpu_overrides: dict[str, Any], output_directory: Path
) -> Result:
    """Run the laptop experiment at GPT-2 small's size. Save its log, even after a timeout."""
    dataset = harness.temp_directory / f"{arm}-text"
    run_directory, log_directory = harness.temp_directory / arm, output_directory / arm
    harness.run_python("-m", f"{MODULE_PREFIX}data.prepare", str(dataset), harness.text_path)
    flags = TEXT_FLAGS | {"dataset": dataset, "out_dir": run_directory}
    flags |= {"eval_interval": 250, "wandb_log": False}
    if cpu_overrides:
        flags |= cpu_overrides | {"max_iters": 4}
    try:
        argv = [arm, "llama", "fast", *format_flags(flags)]
        result = harness.run_worker(run_module, module=f"{MODULE_PREFIX}train", argv=argv)
        return result | {"note": str(log_directory)}
    finally:
        log_directory.mkdir(parents=True, exist_ok=True)
        for path in filter(
            Path.exists, (run_directory / RUN_INFO_FILE, run_directory / METRICS_FILE)
        ):
            shutil.copy(path, log_directory)


if __name__ == "__main__":
    run_command(main)
