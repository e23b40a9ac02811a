"""Device selection. A GPU that torch cannot use is an error, with no fallback to the CPU."""

import glob
import re
from typing import Any

from common.errors import UserError
from common.hardware import list_installed_gpus, list_visible_gpus
from common.launcher import read_integer, read_launch

import torch
from torch import Tensor

from engine.allocator import retain_freed_memory

OLDER_BUILD_HINT = (
    "run the checkout on Python 3.14 with torch 2.14's build for CUDA 12.6 (see docs/gpu.md)"
)


def choose_device(name: str) -> torch.device:
    """Resolve the --device flag `name`, and set that device up."""
    if name == "cpu" or (name == "auto" and not has_gpu()):
        retain_freed_memory()
        return torch.device("cpu")
    if has_gpu() and not torch.cuda.is_available():
        raise UserError(f"{describe_cuda_failure()}. To use the CPU instead, set --device=cpu")
    device_type, _, index = name.partition(":")
    gpu_count, launch = torch.cuda.device_count(), read_launch()
    local_rank = read_integer("LOCAL_RANK")
    is_distributed = launch is not None and launch.world_size > 1
    if local_rank is not None and (is_distributed or not index):
        index = str(local_rank)
    if is_distributed and not index and gpu_count > 1:
        raise UserError(
            f"RANK is set without LOCAL_RANK, which chooses one of the {gpu_count} GPUs; launch "
            "with torchrun, or set LOCAL_RANK"
        )
    index = index or "0"
    if device_type not in ("cuda", "auto") or not index.isdecimal() or int(index) >= gpu_count:
        raise UserError(
            f"no device {name} with index {index}: this machine has {gpu_count} CUDA devices; "
            "--device=cpu always works"
        )
    device = torch.device("cuda", int(index))
    check_gpu_architecture(device)
    torch.cuda.set_device(device)
    return device


def has_gpu() -> bool:
    """Return whether a GPU is installed and visible, even one that torch cannot use."""
    if list_visible_gpus() == []:
        return False
    return torch.cuda.is_available() or bool(
        list_installed_gpus() or glob.glob("/dev/nvidia[0-9]*")
    )


def describe_cuda_failure() -> str:
    if torch.version.cuda is None:
        return (
            f"this machine has a GPU, and torch {torch.__version__} is built for CPUs only; "
            "install a CUDA build of torch (see pytorch.org)"
        )
    if not (gpus := list_installed_gpus()):
        return "this machine has a GPU, and nvidia-smi fails; reinstall the driver, or reboot"
    min_driver = 580 if int(torch.version.cuda.split(".")[0]) >= 13 else 525
    if int(gpus[0].driver.split(".")[0]) < min_driver:
        return (
            f"torch {torch.__version__} needs NVIDIA driver {min_driver} or later, and the "
            f"{gpus[0].name} has {gpus[0].driver}; update the driver, or {OLDER_BUILD_HINT}"
        )
    return f"torch cannot access the {gpus[0].name}; check CUDA_VISIBLE_DEVICES and nvidia-smi"


def check_gpu_architecture(device: torch.device) -> None:
    """Raise unless torch has a binary of `device`'s major version, or PTX, that is no newer."""
    if torch.version.hip:
        return
    major, minor = torch.cuda.get_device_capability(device)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    older = [(kind, int(a)) for kind, a, b in targets if (int(a), int(b)) <= (major, minor)]
    if not any(kind == "compute" or target_major == major for kind, target_major in older):
        hint = "install a later torch" if older else OLDER_BUILD_HINT
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}"
            f" (compute capability {major}.{minor}); {hint}"
        )


def to_device(token_array: Any, device: torch.device) -> Tensor:
    """Copy a numpy array of token ids to `device` as int64, without synchronizing."""
    tokens = torch.from_numpy(token_array.astype("int64"))
    if device.type == "cuda":
        return tokens.pin_memory().to(device, non_blocking=True)
    return tokens
