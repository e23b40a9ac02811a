"""This machine's CPU cores, memory and NVIDIA GPUs."""

import os
import shutil
import subprocess
from typing import NamedTuple


class GPU(NamedTuple):
    """A GPU as nvidia-smi reports it, whether or not torch can use it."""

    number: str
    uuid: str
    used_mib: str
    driver: str
    name: str


def count_usable_cores() -> int:
    """Return the cores in this process's affinity mask, which a scheduler may restrict."""
    return len(os.sched_getaffinity(0))


def get_system_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def run_nvidia_smi(*flags: str) -> list[str]:
    """Return its output lines, which are none on a machine without a working driver."""
    if not shutil.which("nvidia-smi"):
        return []
    result = subprocess.run(["nvidia-smi", *flags], capture_output=True, text=True)
    return result.stdout.splitlines() if result.returncode == 0 else []


def list_installed_gpus() -> list[GPU]:
    query = "--query-gpu=index,uuid,memory.used,driver_version,name"
    lines = run_nvidia_smi(query, "--format=csv,noheader,nounits")
    return [GPU(*line.split(", ", 4)) for line in lines]


def list_visible_gpus() -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES, or None if it is unset and all are visible."""
    if (value := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    names = [name.strip() for name in value.split(",")]
    return [name for name in names if name.isdecimal() or name.startswith(("GPU-", "MIG-"))]
