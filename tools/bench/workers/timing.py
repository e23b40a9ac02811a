"""Timing utilities for the workers."""

import statistics
import time
from collections.abc import Callable

from tools.bench.workers import Result


def time_call(function: Callable[[], object], device: str = "cpu") -> float:
    """Return the seconds that `function()` takes, including the work that it queues on `device`."""
    import torch

    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def summarize_step_times(step_seconds: list[float], tokens_per_step: int) -> Result:
    """Return the steady-state throughput and the compile time."""
    # Skip two warmup steps: the first compiles, and the second still grows the heap.
    median = statistics.median(step_seconds[2:])
    return {"tokens_per_sec": tokens_per_step / median, "compile_sec": step_seconds[0] - median}
