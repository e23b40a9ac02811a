"""The micro-batch size, memory requirements, and out-of-memory (OOM) errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from common.errors import UserError, iter_causes
from common.hardware import get_system_memory_bytes

import torch

from config.schema import Config
from engine.allocator import release_freed_memory
from engine.distributed import DistributedContext, print_rank0


class RankOutOfMemoryError(Exception):
    """Some rank ran out of memory. Every rank raises this at the same point."""


class MicroBatch:
    """The number of sequences in a forward pass, which is halved after an OOM error."""

    def __init__(self, cfg: Config, context: DistributedContext) -> None:
        self.context, max_size = context, cfg.batch_size
        self.local_batch_size = cfg.global_batch_size // context.world_size
        if context.device.type == "cpu":  # where a larger one takes more memory and saves no time
            max_tokens = min(4096, 10**7 // (cfg.n_layer * cfg.n_embd))
            max_size = min(max_size, max(1, max_tokens // cfg.block_size))
        self.size = self.find_divisor(max_size)

    def find_divisor(self, max_size: int) -> int:
        """Return the largest size that divides the local batch size, so that shapes are static."""
        return max(size for size in range(1, max_size + 1) if self.local_batch_size % size == 0)

    @contextmanager
    def catch_oom(self) -> Iterator[None]:
        """Turn an OOM error on any rank into RankOutOfMemoryError. Every rank must enter this."""
        has_failed = False
        try:
            yield
        except Exception as error:
            if not (has_failed := is_oom_error(error)):
                raise
        if self.context.all_reduce_any(has_failed):
            raise RankOutOfMemoryError

    def run_with_oom_retry[T](self, function: Callable[..., T], *args: Any) -> T:
        """Call `function`, and again at half the size whenever a `catch_oom` inside it raises."""
        while True:
            with suppress(RankOutOfMemoryError):
                return function(*args)
            if self.size == 1:
                raise MemoryError
            self.size = self.find_divisor(self.size // 2)
            print_rank0(f"out of memory; retrying with a micro-batch size of {self.size}")
            release_freed_memory()


def require_training_memory(cfg: Config, vocab_size: int, device: torch.device) -> None:
    """Raise if a lower bound on the memory for a micro-batch size of 1 exceeds `device`'s."""
    L, C, T = cfg.n_layer, cfg.n_embd, cfg.block_size
    parameter_count = 12 * L * C * C + (vocab_size + T) * C
    state_bytes = 12 * parameter_count + 40_000 * L  # with gradients, a moment and Python objects
    activation_bytes = 16 * L * C * T + T * T  # with the dense mask of evaluation
    required_bytes = state_bytes + activation_bytes + 8 * cfg.tokens_per_step
    fields = ("n_layer", "n_embd", "block_size", "batch_size", "gradient_accumulation_steps")
    largest = max(fields, key=lambda name: getattr(cfg, name) / getattr(Config, name))
    require_memory(required_bytes, device, f"{largest}={getattr(cfg, largest)}")


def get_total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return get_system_memory_bytes()


def require_memory(
    required_bytes: int, device: torch.device, setting: str, hint: str = "lower it"
) -> None:
    """Raise if `device` has less than the `required_bytes` that the user's `setting` implies."""
    if required_bytes > (total_bytes := get_total_memory(device)):
        owner = "GPU" if device.type == "cuda" else "machine"
        raise UserError(
            f"with {setting} this needs over {required_bytes / 2**30:,.0f} GiB of memory, and the "
            f"{owner} has {total_bytes / 2**30:,.0f}; {hint}"
        )


def is_oom_error(error: BaseException) -> bool:
    """Also match an OOM error wrapped by the compiler, and the CPU allocator's RuntimeError."""
    return any(
        isinstance(cause, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(cause)
        for cause in iter_causes(error)
    )


@contextmanager
def report_oom(hint: str) -> Iterator[None]:
    """Turn an OOM error into a UserError with `hint`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_oom_error(error):
            raise UserError(f"out of memory. {hint}") from None
        raise
