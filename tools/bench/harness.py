"""Run each measurement in a separate process, and format the results as a table."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.launcher import get_child_environment

from analyze.output.tables import format_text_table
from config.parse import parse_config
from tools import MODULE_PREFIX
from tools.bench.inputs import write_token_files
from tools.bench.workers import Result
from tools.bench.workers.inference import save_random_gpt2
from tools.bench.workers.machine import measure_machine
from tools.bench.workers.training import (
    time_nanogpt_training,
    time_training,
    time_transformers_training,
)

VOCAB_SIZES = {"toy": 65, "stdlib": 2048}  # every other benchmark dataset uses GPT-2's vocabulary


@dataclass
class Harness:
    temp_directory: Path
    device: str = "auto"
    user_overrides: dict[str, Any] | None = None  # config fields applied to every training job
    nanogpt_directory: str = ""
    text_path: str = ""
    trace_path: str = ""
    deadline: float | None = None  # the time.monotonic() at which running processes are killed
    lock_path: str = ""  # if set, workers use the device one at a time; see device_lock.py

    @functools.cached_property
    def machine_info(self) -> Result:
        dtype = (self.user_overrides or {}).get("dtype", "auto")
        return self.run_worker(measure_machine, device=self.device, dtype=dtype)

    @functools.cached_property
    def dataset_directory(self) -> Path:
        return write_token_files(self.temp_directory / "tokens")

    @functools.cached_property
    def gpt2_directory(self) -> str:
        directory = str(self.temp_directory / "gpt2")
        self.run_worker(save_random_gpt2, output_directory=directory)
        return directory

    def run_python(self, *args: str, expected_exit_code: int = 0) -> tuple[str, Result]:
        """Run Python with `args`. Return its output, and its wall time and peak memory."""
        start_time = time.monotonic()
        with tempfile.TemporaryFile("w+") as log_file:
            process = subprocess.Popen(
                [sys.executable, *args],
                stdout=log_file,
                stderr=log_file,
                env=get_child_environment(),
            )
            timeout_seconds = self.deadline - start_time if self.deadline else 86400
            watchdog = threading.Timer(timeout_seconds, process.kill)
            watchdog.daemon = True
            watchdog.start()
            _, wait_status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(wait_status)
            watchdog.cancel()
            log_file.seek(0)
            output = log_file.read()
        if process.returncode != expected_exit_code:
            raise UserError(
                f"{' '.join(args[:3])} exited with code {process.returncode}:\n{output[-3000:]}"
            )
        peak_gib = usage.ru_maxrss / 2**20  # ru_maxrss is in KiB
        return output, {"wall_sec": time.monotonic() - start_time, "peak_gib": peak_gib}

    def run_worker(self, worker: Callable[..., Result], **kwargs: Any) -> Result:
        """Call `worker(**kwargs)` in a new process. Return its result and its resource usage."""
        worker_args = f"{worker.__module__}:{worker.__name__}", json.dumps(kwargs), self.lock_path
        output, usage = self.run_python("-m", f"{MODULE_PREFIX}tools.bench.workers", *worker_args)
        if "out of memory; retrying" in output:
            usage["note"] = "micro-batch size was reduced"
        return usage | json.loads(output.rpartition("\nRESULT ")[2].splitlines()[0])

    def build_train_flags(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the training flags, with `overrides` and then `user_overrides` applied.

        A GPU uses the blog post's global batch size. One such step takes minutes on a CPU, which
        therefore uses 8 sequences.
        """
        is_cpu = self.machine_info["device"] == "cpu"
        defaults = {
            "batch_size": 4 if is_cpu else 24,
            "gradient_accumulation_steps": 2 if is_cpu else 20,
            "dataset": self.dataset_directory,
            "device": self.machine_info["device"],
            "max_iters": 5,
            "log_interval": 1,
            "eval_iters": 1,
            "wandb_log": False,
            "out_dir": tempfile.mkdtemp(dir=self.temp_directory),
        }
        return defaults | overrides | (self.user_overrides or {})

    def run_training(
        self, overrides: dict[str, Any], config_files: str = "bos_override", **worker_kwargs: Any
    ) -> Result:
        flags = self.build_train_flags(overrides)
        argv = [*config_files.split(), *format_flags(flags)]
        worker_kwargs = {"trace_path": self.trace_path} | worker_kwargs
        result = self.run_worker(time_training, argv=argv, **worker_kwargs)
        shutil.rmtree(flags["out_dir"])
        return result | self.compute_ceiling(overrides)

    def run_transformers_training(
        self, overrides: dict[str, Any], config_files: str = "baseline"
    ) -> Result:
        argv = [*config_files.split(), *format_flags(self.build_train_flags(overrides))]
        result = self.run_worker(time_transformers_training, argv=argv)
        return result | self.compute_ceiling(overrides)

    def run_nanogpt_training(self, overrides: dict[str, Any]) -> Result:
        argv = format_flags(self.build_train_flags(overrides))
        result = self.run_worker(time_nanogpt_training, argv=argv, checkout=self.nanogpt_directory)
        return result | self.compute_ceiling(overrides)

    def compute_ceiling(self, overrides: dict[str, Any]) -> Result:
        """Return the tokens/s if only GPT-2's required matmuls ran, at the measured FLOP/s."""
        cfg = parse_config(format_flags(self.build_train_flags(overrides)))
        vocab_size = VOCAB_SIZES.get(cfg.dataset, 50257)
        flops_per_token = (
            6 * cfg.n_embd * (cfg.n_layer * (12 * cfg.n_embd + cfg.block_size) + vocab_size)
        )
        return {"ceiling_tokens_per_sec": self.machine_info["flops"] / flops_per_token}


def format_flags(flags: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def format_results_table(harness: Harness, results: list[Result]) -> str:
    headers = {"job": "job", "who": "", "tokens_per_sec": "tokens/s", "utilization": "of ceiling"}
    headers |= {"ratio": "speedup of first", "peak_gib": "peak GiB", "compile_sec": "compile s"}
    headers |= {"wall_sec": "wall s", "note": ""}
    rows = [
        row | {"utilization": f"{row['tokens_per_sec'] / row['ceiling_tokens_per_sec']:.0%}"}
        if "ceiling_tokens_per_sec" in row
        else row
        for row in results
    ]
    machine = harness.machine_info
    title = f"{machine['name']}, torch {machine['torch']}, {machine['dtype']} matmuls"
    table = format_text_table(
        [list(headers.values()), *([row.get(key) for key in headers] for row in rows)]
    )
    return f"{title} at {machine['flops'] / 1e12:.2f} TFLOP/s\n{table}"
