"""Allocate the free GPUs or CPU cores to concurrent runs."""

import os
import re
from collections.abc import Iterator

from common.errors import UserError
from common.hardware import (
    count_usable_cores,
    list_installed_gpus,
    list_visible_gpus,
    run_nvidia_smi,
)

import torch

from engine.device import has_gpu

Allocation = dict[str, str]  # environment variables that restrict a run to its GPUs or threads
BUSY_THRESHOLD_MIB = 1024  # a GPU with this much memory in use is not free


def allocate_resources(
    device: str, gpus_per_run: int, job_count: int | None, runs_per_gpu: int = 1
) -> Iterator[Allocation]:
    """Yield `job_count` allocations or, if it is None, as many as the free resources allow."""
    if device == "cpu" or (device == "auto" and not has_gpu()):
        if runs_per_gpu > 1:
            raise UserError(f"--runs_per_gpu={runs_per_gpu} needs a GPU; on a CPU, set --jobs")
        return allocate_cores(gpus_per_run, job_count)
    gpu_ids = find_free_gpus()
    offsets = range(0, len(gpu_ids) - gpus_per_run + 1, gpus_per_run)
    groups = [",".join(gpu_ids[offset : offset + gpus_per_run]) for offset in offsets]
    if not groups:
        raise UserError(
            f"not enough GPUs for --gpus_per_run={gpus_per_run}: {len(gpu_ids)} are free;"
            " wait, or use --device=cpu"
        )
    indices = range(job_count or runs_per_gpu * len(groups))
    return ({"CUDA_VISIBLE_DEVICES": groups[i % len(groups)]} for i in indices)


def allocate_cores(world_size: int, job_count: int | None) -> Iterator[Allocation]:
    core_count = count_usable_cores()
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():  # keep the user's setting
        cores_per_run = world_size * max(1, int(threads))
        return ({} for _ in range(job_count or max(1, core_count // cores_per_run)))
    job_count = job_count or max(1, core_count // world_size)
    threads_per_rank = max(1, core_count // (job_count * world_size))
    return ({"OMP_NUM_THREADS": str(threads_per_rank)} for _ in range(job_count))


def find_free_gpus() -> list[str]:
    """Return CUDA_VISIBLE_DEVICES ids: indices, UUIDs, UUID prefixes or MIG instance ids."""
    gpus, gpu_ids = list_installed_gpus(), list_visible_gpus()
    if gpu_ids is None:
        mig_ids = re.findall(r"UUID: (MIG-[^)]+)", "\n".join(run_nvidia_smi("-L")))
        gpu_ids = mig_ids or [gpu.uuid for gpu in gpus]
        gpu_ids = gpu_ids or [str(index) for index in range(torch.cuda.device_count())]
    busy_gpus = [
        gpu for gpu in gpus if gpu.used_mib.isdecimal() and int(gpu.used_mib) >= BUSY_THRESHOLD_MIB
    ]
    return [
        gpu_id
        for gpu_id in gpu_ids
        if not any(gpu_id == gpu.number or gpu.uuid.startswith(gpu_id) for gpu in busy_gpus)
    ]
