"""A file lock that lets processes compile concurrently while only one uses the device."""

import importlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._functorch.config
from filelock import FileLock
from torch._dynamo.callback import callback_handler


@contextmanager
def lock_device(lock_path: str, hold_while_compiling: bool = False) -> Iterator[list[list[float]]]:
    """Hold the lock at `lock_path` except while compiling. Yield its [acquire, release] times."""
    lock, intervals = FileLock(lock_path, thread_local=False), []

    def acquire_lock() -> None:
        lock.acquire()
        intervals.append([time.time()])

    def release_lock() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the next lock holder may need nearly all GPU memory
        intervals[-1].append(time.time())
        lock.release()

    def handle_compile_start(event: Any) -> None:
        # The other triggers benchmark GPU kernels, so they need the device.
        if event.callback_trigger.name == "DYNAMO" and not hold_while_compiling:
            release_lock()

    def handle_compile_end(_: Any) -> None:
        if not lock.is_locked:
            acquire_lock()

    # A lazily compiled backward pass would keep all activations on the GPU while it compiles.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    callback_handler.register_start_callback(handle_compile_start)
    callback_handler.register_end_callback(handle_compile_end)
    for module in ("torch._inductor.compile_fx", "transformers.modeling_utils"):
        importlib.import_module(module)  # takes seconds, and does not need the lock
    acquire_lock()
    try:
        yield intervals
    finally:
        release_lock()
