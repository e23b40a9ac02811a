"""Data sheet specifications of the mocked GPUs. The environment variable GPU selects one."""

import os
from typing import NamedTuple


class GpuSpec(NamedTuple):
    capability: int
    sm_count: int
    shared_memory_bytes: int  # the limit per thread block
    flops: float  # dense 16-bit matmul throughput
    bytes_per_sec: float  # memory bandwidth


GPU_SPECS = {
    "A100": GpuSpec(80, 108, 166_912, 312e12, 1555e9),
    "H100": GpuSpec(90, 132, 232_448, 989e12, 3350e9),
}
GPU = GPU_SPECS[os.environ.get("GPU", "A100")]
