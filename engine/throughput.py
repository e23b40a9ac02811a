"""Training throughput, in tokens per second and as model FLOPs utilization (MFU)."""

import time

import torch

from model import GPT

# Dense 16-bit TFLOP/s from the data sheets. The first key contained in the GPU's name applies.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
}


def count_flops_per_token(model: GPT) -> int:
    """Return the FLOPs of a forward and backward pass, by the formula of nanoGPT's MFU."""
    config = model.config
    non_embedding = [*model.h.parameters(), *model.ln_f.parameters(), model.head]
    parameter_count = sum(p.numel() for p in non_embedding)
    return 6 * parameter_count + 12 * config.n_layer * config.n_embd * config.block_size


def get_peak_flops(device: torch.device) -> float:
    """Return `device`'s peak FLOP/s, or zero if it is not in PEAK_TFLOPS."""
    gpu_name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * tflops for name, tflops in PEAK_TFLOPS.items() if name in gpu_name), 0)


class ThroughputMeter:
    def __init__(self, model: GPT, world_size: int, token_count: int) -> None:
        self.device = model.head.device
        peak_flops = get_peak_flops(self.device) * world_size
        self.peak_tokens_per_sec = peak_flops / count_flops_per_token(model)
        self.reset(token_count)

    def reset(self, token_count: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.token_count, self.start_time = token_count, time.perf_counter()

    def measure(self, token_count: int) -> dict[str, float]:
        """Return the throughput since the last call or `reset`, given the total `token_count`."""
        previous_count, previous_time = self.token_count, self.start_time
        self.reset(token_count)
        tokens_per_sec = (token_count - previous_count) / (self.start_time - previous_time)
        if not self.peak_tokens_per_sec:
            return {"tokens_per_sec": tokens_per_sec}
        return {"tokens_per_sec": tokens_per_sec, "mfu": tokens_per_sec / self.peak_tokens_per_sec}
