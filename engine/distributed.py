"""The process group of one run, and its collective operations."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from common.errors import UserError
from common.launcher import read_integer, read_launch

import torch
import torch.distributed as dist
from torch import Tensor

from config.schema import Config


def print_rank0(message: str) -> None:
    """Print `message` once, however many ranks there are."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        with suppress(OSError):  # Ctrl-C also closes a `| tee`, and the run must still be saved
            sys.stdout.write(f"{message}\n")  # one write, since the checkpoint thread prints too
            sys.stdout.flush()


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and device. Only rank 0, the master, accesses the run directory."""

    device: torch.device
    rank: int = 0
    world_size: int = 1  # the number of processes that joined the group

    @property
    def is_master(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks in place, and return it."""
        if dist.is_initialized():
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_any(self, condition: bool) -> bool:
        """Return whether `condition` holds on any rank, without synchronizing the GPU."""
        return bool(self.all_reduce_sum(torch.tensor(int(condition))))

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Copy rank 0's `tensors` into every rank's, one at a time to need no extra memory."""
        if dist.is_initialized():
            for tensor in tensors:
                dist.broadcast(tensor.detach(), src=0)

    def call_on_master[T](
        self, function: Callable[[], T], transform: Callable[[T], T] = lambda result: result
    ) -> T:
        """Call `function` on rank 0, and return `transform(result)` on the other ranks.

        Its UserError or OSError is raised on every rank.
        """
        if not dist.is_initialized():
            return function()
        result: Any = None
        if self.is_master:
            try:
                result = function()
            except (UserError, OSError) as error:
                result = error
        objects: list[Any] = [result if isinstance(result, Exception | None) else transform(result)]
        dist.broadcast_object_list(objects, device=torch.device("cpu"))
        if isinstance(objects[0], Exception):
            raise objects[0]
        return result if self.is_master else objects[0]


@contextmanager
def init_distributed(cfg: Config, device: torch.device) -> Iterator[DistributedContext]:
    """Join the process group that the environment describes, if there is one."""
    launch = read_launch()
    rank, world_size = launch or (0, 1)
    if cfg.global_batch_size % world_size:
        raise UserError(
            f"the world size, {world_size}, must divide the global batch size, "
            f"{cfg.global_batch_size} (batch_size * gradient_accumulation_steps)"
        )
    if launch:
        if rank == 0 and not dist.is_torchelastic_launched():
            print_rank0(f"waiting for WORLD_SIZE={world_size} processes to join")
        # torchrun's store outlives a restart, and still holds the addresses of the dead workers.
        store, _, _ = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        is_cuda = device.type == "cuda"
        dist.init_process_group(
            f"cpu:gloo,cuda:{cfg.backend}" if is_cuda else "gloo",
            store=store,
            rank=rank,
            world_size=world_size,
            device_id=device if is_cuda else None,  # NCCL would otherwise bind to LOCAL_RANK
        )
    else:
        for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
            if (value := os.environ.get(name)) not in (None, "", "1"):
                print_rank0(f"{name}={value} has no RANK, so this process trains alone")
    if device.type == "cuda":
        idle_count = torch.cuda.device_count() - (read_integer("LOCAL_WORLD_SIZE") or world_size)
        if idle_count > 0:
            print_rank0(f"{idle_count} GPUs are idle; `torchrun --nproc_per_node=gpu` uses all")
    yield DistributedContext(device, rank, world_size)
    if dist.is_initialized():
        dist.destroy_process_group()
