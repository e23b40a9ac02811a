"""The worker that describes the hardware."""

import functools
import operator
import platform

from tools.bench.workers import Result
from tools.bench.workers.timing import time_call


def measure_machine(device: str, dtype: str) -> Result:
    """Return the name, memory and highest measured matmul FLOP/s of `device` in `dtype`."""
    import torch

    from engine.device import choose_device
    from engine.memory import get_total_memory
    from engine.precision import choose_dtype

    torch_device = choose_device(device)
    torch_dtype, is_cuda = choose_dtype(dtype, torch_device), torch_device.type == "cuda"
    flop_rates = []
    for size in (4096, 8192) if is_cuda else (1024, 2048):
        x = torch.randn(size, size, device=torch_device, dtype=torch_dtype)
        matmul = functools.partial(operator.matmul, x, x.T)
        best_seconds = min(time_call(matmul, torch_device.type) for _ in range(12))
        flop_rates.append(2 * size**3 / best_seconds)
    cpu_name = f"{torch.get_num_threads()} {platform.machine()} threads"
    return {
        "device": torch_device.type,
        "name": torch.cuda.get_device_name() if is_cuda else cpu_name,
        "dtype": str(torch_dtype).removeprefix("torch."),
        "torch": str(torch.__version__),
        "flops": max(flop_rates),
        "gib": get_total_memory(torch_device) // 2**30,
    }
