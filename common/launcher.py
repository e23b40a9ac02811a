"""The environment variables through which torchrun, or a batch script, describes a launch."""

import os
from typing import NamedTuple

from common.errors import UserError

RENDEZVOUS_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Launch(NamedTuple):
    """This process's part in a distributed launch."""

    rank: int
    world_size: int


def read_launch() -> Launch | None:
    """Return the process group to join, or None if this process runs alone.

    Only RANK makes a process part of a group: batch scripts often export the other variables for
    commands that are not distributed.
    """
    rank = read_integer("RANK")
    if rank is None:
        return None
    world_size = read_integer("WORLD_SIZE")
    missing = [name for name in RENDEZVOUS_VARIABLES if not os.environ.get(name)]
    if missing and rank == 0 and world_size in (None, 1):
        return None
    if missing or world_size is None:
        raise UserError(
            f"RANK={rank} is set without {', '.join(missing)}; launch with torchrun, or unset "
            "RANK to train in one process"
        )
    if rank >= world_size:
        raise UserError(f"RANK={rank} must be less than WORLD_SIZE={world_size}")
    return Launch(rank, world_size)


def read_integer(variable: str) -> int | None:
    """Return the value of the environment `variable`, or None if it is unset or empty."""
    value = os.environ.get(variable, "")
    if value and not value.isdecimal():
        raise UserError(f"{variable}={value} must be a non-negative integer; correct or unset it")
    return int(value) if value else None


def get_child_environment() -> dict[str, str]:
    """Return this environment without the launcher's variables, for an independent child."""
    names = (*RENDEZVOUS_VARIABLES, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return {
        name: value
        for name, value in os.environ.items()
        if name not in names and not name.startswith("TORCHELASTIC_")
    }
