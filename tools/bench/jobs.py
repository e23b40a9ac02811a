"""Benchmark jobs. Each returns table rows: this project's result, then those of its references."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.files import read_json

from config.parse import list_masked_arms, parse_config
from data.shards import MANIFEST_FILE
from tools import MODULE_PREFIX
from tools.bench.commands import benchmark_commands
from tools.bench.harness import Harness
from tools.bench.inputs import write_sparse_dataset, write_synthetic_runs, write_text_files
from tools.bench.workers import Result
from tools.bench.workers.data_pipeline import time_loader, tokenize_with_datasets
from tools.bench.workers.inference import (
    save_model_variants,
    time_generation,
    time_sampling,
    time_sink_metrics,
)

SMALL_CONFIG = {"n_layer": 4, "n_head": 4, "n_embd": 128, "block_size": 256, "batch_size": 16}


def compare_results(job_name: str, results: dict[str, Result]) -> list[Result]:
    """Return one row per result, in which `ratio` is the first result's speedup over that one."""
    speeds = {
        label: result.get("tokens_per_sec") or 1 / result["wall_sec"]
        for label, result in results.items()
    }
    first_label = next(iter(speeds))
    return [
        {"job": job_name, "who": label, **result}
        | ({"ratio": speeds[first_label] / speeds[label]} if label != first_label else {})
        for label, result in results.items()
    ]


def compare_with_transformers(
    harness: Harness, job_name: str, worker: Callable[..., Result], **kwargs: Any
) -> list[Result]:
    kwargs |= {"model_directory": harness.gpt2_directory, "device": harness.machine_info["device"]}
    results = {
        "ours": harness.run_worker(worker, use_transformers=False, **kwargs),
        "transformers": harness.run_worker(worker, use_transformers=True, **kwargs),
    }
    return compare_results(job_name, results)


def benchmark_training(
    harness: Harness, job_name: str = "train", overrides: dict[str, Any] | None = None
) -> list[Result]:
    results = {
        "ours": harness.run_training(overrides or {}),
        "transformers": harness.run_transformers_training(overrides or {}),
    }
    if harness.nanogpt_directory:
        results["nanoGPT"] = harness.run_nanogpt_training(overrides or {})
    if overrides is None:
        result, cfg = results["ours"], parse_config(["bos_override"])
        step_seconds = cfg.global_batch_size * cfg.block_size / result["tokens_per_sec"]
        eval_period = cfg.eval_interval * step_seconds
        overhead = (
            result["sink_metrics_sec"] / eval_period
            + result["log_line_sec"] / (cfg.log_interval * step_seconds)
            + result["checkpoint_sec"] / min(eval_period, 60 * cfg.checkpoint_minutes)
        )
        result["note"] = f"metrics, logging and checkpoints: {overhead:.2%} of a default run"
    return compare_results(job_name, results)


def benchmark_laptop(harness: Harness) -> list[Result]:
    """Compare the `laptop` config with LlamaForCausalLM and Muon."""
    config_files, rows = "bos_override laptop", []
    cfg = parse_config(config_files.split())
    fields = "n_layer n_head n_embd block_size batch_size gradient_accumulation_steps dataset"
    for dtype in dict.fromkeys([harness.machine_info["dtype"], "float32"]):
        overrides = {field: getattr(cfg, field) for field in fields.split()}
        overrides |= {"max_iters": 40, "dtype": dtype}
        results = {
            "ours": harness.run_training(overrides, config_files),
            "transformers": harness.run_transformers_training(overrides, config_files),
        }
        rows += compare_results(f"laptop, {dtype}", results)
    return rows


def benchmark_arms(harness: Harness) -> list[Result]:
    """Time each arm on two GPT-2 blocks, with a tiny vocabulary so the LM head cannot dominate."""
    overrides = {"n_layer": 2, "dataset": "toy", "max_iters": 12, "probe_rows": 1}
    results = {arm: harness.run_training(overrides, arm) for arm in list_masked_arms()}
    return compare_results("arms", results)


def benchmark_muon(harness: Harness) -> list[Result]:
    overrides = {"n_layer": 4, "n_head": 4, "n_embd": 256, "block_size": 256, "max_iters": 12}
    overrides |= {"batch_size": 4, "gradient_accumulation_steps": 1}
    results = {
        "AdamW": harness.run_training(overrides, "bos_override"),
        "fast": harness.run_training(overrides, "bos_override fast"),
    }
    return compare_results("muon", results)


def benchmark_exported_models(harness: Harness) -> list[Result]:
    """Time transformers' `generate` on the native GPT-2, and then on an export and a graft."""
    directories = harness.run_worker(
        save_model_variants,
        native_directory=harness.gpt2_directory,
        output_directory=str(harness.temp_directory),
    )["directories"]
    device = harness.machine_info["device"]
    results = {
        label: harness.run_worker(time_generation, model_directory=directory, device=device)
        for label, directory in directories.items()
    }
    return compare_results("exported", results)


def benchmark_report(harness: Harness) -> list[Result]:
    """Time analyze.report end to end, including startup."""
    rows = []
    for run_count, step_count in ((100, 60), (6, 50_000)):
        directory = Path(tempfile.mkdtemp(dir=harness.temp_directory))
        write_synthetic_runs(directory, run_count, step_count)
        args = str(directory), f"--out_dir={directory}/report"
        _, usage = harness.run_python("-m", f"{MODULE_PREFIX}analyze.report", *args)
        job_name = f"report, {run_count} runs of {step_count:,} lines"
        rows += compare_results(job_name, {"ours": usage})
    return rows


def benchmark_sampling(harness: Harness) -> list[Result]:
    rows = []
    for dtype in dict.fromkeys(["float32", harness.machine_info["dtype"]]):
        for batch_size in (1, 8):
            job_name = f"sample {batch_size}, {dtype}"
            rows += compare_with_transformers(
                harness, job_name, time_sampling, dtype=dtype, batch_size=batch_size
            )
    return rows


def benchmark_prepare(harness: Harness) -> list[Result]:
    """Time data.prepare and `datasets.map` end to end, including startup."""
    rows = []
    for megabytes, file_count in ((200, 1), (200, 40), (2000, 1)):
        directory = Path(tempfile.mkdtemp(dir=harness.temp_directory))
        files = write_text_files(directory / "text", harness.text_path, megabytes, file_count)
        args = [str(directory / "dataset"), *files, "--shard_tokens=20000000"]
        results = {"ours": harness.run_python("-m", f"{MODULE_PREFIX}data.prepare", *args)[1]}
        if megabytes == 200:  # the larger input only shows that data.prepare's memory is constant
            results["datasets.map"] = harness.run_worker(
                tokenize_with_datasets, files=files, output_directory=str(directory / "reference")
            )
        manifest = read_json(directory / "dataset" / MANIFEST_FILE)
        token_count = sum(shard["tokens"] for shard in manifest["train"] + manifest["val"])
        for result in results.values():
            result["tokens_per_sec"] = token_count / result["wall_sec"]
        rows += compare_results(f"prepare {megabytes} MB in {file_count}", results)
        shutil.rmtree(directory)
    return rows


def benchmark_loader(harness: Harness) -> list[Result]:
    dataset_directory = write_sparse_dataset(harness.temp_directory / "sparse")
    result = harness.run_worker(time_loader, dataset=str(dataset_directory))
    note = f"first batch after {result['first_batch_sec']:.1f} s"
    return compare_results("loader, 9B tokens", {"ours": result | {"note": note}})


def benchmark_analyses(harness: Harness) -> list[Result]:
    output_directory, device = harness.temp_directory / "figures", harness.machine_info["device"]
    args = harness.gpt2_directory, f"--out_dir={output_directory}", f"--device={device}"
    _, usage = harness.run_python("-m", f"{MODULE_PREFIX}analyze.figures", *args)
    rows = compare_with_transformers(harness, "sink metrics", time_sink_metrics)
    return rows + compare_results("all figures", {"ours": usage})


def benchmark_startup(harness: Harness) -> list[Result]:
    commands = {
        "import torch": (["-c", "import torch"], 0),
        "train --help": (["-m", f"{MODULE_PREFIX}train", "--help"], 0),
        "a config error": (["-m", f"{MODULE_PREFIX}train", "--learning_rat=1"], 1),
    }
    results = {}
    for label, (args, exit_code) in commands.items():
        usages = [harness.run_python(*args, expected_exit_code=exit_code)[1] for _ in range(5)]
        results[label] = min(usages, key=lambda usage: usage["wall_sec"])
    return compare_results("startup", results)


JOBS: dict[str, Callable[[Harness], list[Result]]] = {
    "train": benchmark_training,
    "train_small": functools.partial(
        benchmark_training, job_name="train_small", overrides=SMALL_CONFIG | {"max_iters": 10}
    ),
    "laptop": benchmark_laptop,
    "arms": benchmark_arms,
    "muon": benchmark_muon,
    "sample": benchmark_sampling,
    "exported": benchmark_exported_models,
    "prepare": benchmark_prepare,
    "loader": benchmark_loader,
    "analyses": benchmark_analyses,
    "report": benchmark_report,
    "startup": benchmark_startup,
    "commands": benchmark_commands,
}
