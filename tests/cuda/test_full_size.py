"""The default step's CUDA program: assembly, peak memory and estimated throughput."""

from collections import Counter

import mock_gpu

import pytest
import torch
from gpu_specs import GPU
from mock_step import MockStep

from config.parse import parse_config
from engine.precision import MixedPrecisionModel
from model import GPTConfig
from runs.model_loading import build_empty_model

USABLE_BYTES = 36 * 2**30  # of a 40 GB A100, minus CUDA's context, NCCL and fragmentation
# The fractions of the data sheet's peak rates that the estimate assumes.
MATMUL_EFFICIENCY, ATTENTION_EFFICIENCY, MEMORY_EFFICIENCY = 0.7, 0.4, 0.85


@pytest.mark.parametrize("files", ["bos_override", "bos_override llama fast"])
def test_step_assembles_within_memory_limit(files, monkeypatch):
    monkeypatch.setattr(mock_gpu, "PROFILE", profile := mock_gpu.Profile())
    cfg = parse_config(files.split())
    model = build_empty_model(cfg.to_model_config(GPTConfig()))
    mixed = MixedPrecisionModel(model, torch.bfloat16)
    step = MockStep(cfg, mixed.model)
    assert (step.dtype, step.kernel) == (torch.bfloat16, "flex")
    for _ in range(2):  # the second mask must not recompile
        profile.calls.clear()
        batch = torch.zeros(cfg.batch_size, cfg.block_size + 1, dtype=torch.long)
        step.compute_loss_and_gradients(*step.make_inputs(batch), torch.ones(()))

    assert sum(map(is_attention, profile.kernels)) >= 2  # forward and backward
    for name, kernel in profile.kernels.items():
        for binary in mock_gpu.assemble_kernel(kernel):
            assert binary.asm["cubin"] and f".target sm_{GPU.capability}" in binary.asm["ptx"]
            assert binary.metadata.shared <= GPU.shared_memory_bytes, name
            assert "mma" in binary.asm["ptx"] or not is_attention(name), "no tensor cores"

    weight_bytes = mock_gpu.count_bytes(list(model.parameters()))
    cast_bytes = mock_gpu.count_bytes(mixed.casts)
    # The weights, their gradients and AdamW's two moments.
    peak = profile.peak_bytes + 4 * weight_bytes + cast_bytes
    print(f"\n{files}, sm_{GPU.capability}: {len(profile.kernels)} kernels, {peak / 2**30:.1f} GiB")
    assert peak < USABLE_BYTES

    # Memory traffic outside the compiled program: gradient accumulation, and the amortized update.
    accumulation = 2 * weight_bytes + mock_gpu.count_bytes(list(mixed.model.parameters()))
    update = (12 * weight_bytes + cast_bytes) // cfg.gradient_accumulation_steps
    print_estimate(cfg, [*profile.calls, mock_gpu.Call("optimizer", accumulation + update)])


def is_attention(name):
    return name.startswith("triton_tem")


def print_estimate(cfg, calls):
    """Print a roofline estimate: each call is bound by its FLOPs or by its memory traffic."""
    traffic, seconds = Counter(), 0
    for call in calls:
        kind, flops = "attention" if "flex" in call.name else "other", 0
        if call.flops:
            kind, flops = "matmuls", call.flops / MATMUL_EFFICIENCY
        elif is_attention(call.name):  # one document per sequence, which skips the fewest tiles
            matmul_flops = cfg.batch_size * cfg.n_embd * cfg.block_size * (cfg.block_size + 128)
            matmul_count = 7 if "backward" in call.name else 2
            flops = matmul_count * matmul_flops / ATTENTION_EFFICIENCY
        traffic[kind] += call.byte_count
        memory_seconds = call.byte_count / MEMORY_EFFICIENCY / GPU.bytes_per_sec
        seconds += max(flops / GPU.flops, memory_seconds)
    print("GB/micro-batch:", ", ".join(f"{kind} {n / 1e9:.1f}" for kind, n in traffic.items()))
    print(f"estimate: {cfg.batch_size * cfg.block_size / seconds:,.0f} tokens/s")
