"""Workers that time training with train.py, transformers and nanoGPT."""

import io
import os
import re
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

from tools.bench.workers import Result
from tools.bench.workers.timing import summarize_step_times, time_call


def time_training(argv: list[str], trace_path: str, tile_size: int = 0) -> Result:
    """Run train.py with `argv`, and time its steps, sink metrics, logging and checkpoints.

    If set, `trace_path` receives a profile of one step, and `tile_size` replaces the tile size of
    the FlexAttention block mask.
    """
    from unittest.mock import patch

    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from attention import Mask
    from config.parse import parse_config
    from runs.metrics_log import read_metrics
    from runs.writer import RunWriter
    from train import main

    call_seconds: dict[str, list[float]] = {}
    kernel_ms: dict[str, float] = {}  # for one step, in descending order

    def save_profile(profiler: Any) -> None:
        profiler.export_chrome_trace(trace_path)
        events = profiler.key_averages()
        cuda_events = [event for event in events if event.device_type.name == "CUDA"]
        microseconds = {event.key: event.self_device_time_total for event in cuda_events}
        microseconds = microseconds or {event.key: event.self_cpu_time_total for event in events}
        for name in sorted(microseconds, key=lambda name: -microseconds[name]):
            kernel_ms[name] = microseconds[name] / 1000

    def wrap_with_timer(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start_time, result = time.perf_counter(), function(*args, **kwargs)
            call_seconds.setdefault(name, []).append(time.perf_counter() - start_time)
            return result

        return wrapper

    with ExitStack() as stack:
        timed_functions = [
            (RunWriter, "log_metrics"),
            (RunWriter, "save_checkpoint"),
            (sys.modules[main.__module__], "collect_samples"),
        ]
        for target, name in timed_functions:
            wrapper = wrap_with_timer(name, getattr(target, name))
            stack.enter_context(patch.object(target, name, wrapper))
        if tile_size:
            stack.enter_context(patch(f"{Mask.__module__}.TILE_SIZE", tile_size))
        if trace_path:
            profiler = torch.profiler.profile(
                schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1),
                on_trace_ready=save_profile,
            )
            register_optimizer_step_post_hook(lambda *_: profiler.step())
            stack.enter_context(profiler)
        main(argv)
    cfg = parse_config(argv)
    tokens_per_step = cfg.global_batch_size * cfg.block_size
    records = [record for record in read_metrics(Path(cfg.out_dir)) if "tokens_per_sec" in record]
    step_seconds = [tokens_per_step / record["tokens_per_sec"] for record in records]
    return summarize_step_times(step_seconds, tokens_per_step) | {
        "sink_metrics_sec": call_seconds["collect_samples"][-1],
        "log_line_sec": statistics.median(call_seconds["log_metrics"]),
        "checkpoint_sec": max(call_seconds["save_checkpoint"]),  # the part that blocks training
        "kernel_ms": kernel_ms,
    }


def time_transformers_training(argv: list[str]) -> Result:
    """Time transformers' GPT-2 or Llama with SDPA, autocast, torch.compile and torch.optim."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from config.parse import parse_config
    from data.corpus import open_corpus
    from engine.muon import Muon
    from engine.precision import choose_dtype, make_autocast
    from model import GPT, GPTConfig
    from tools.hf.convert_to_hf import convert_to_native

    cfg = parse_config([*argv, "--bos_override=false"])
    device, vocab_size = torch.device(cfg.device), open_corpus(cfg.dataset).tokenizer.vocab_size
    converted = convert_to_native(GPT(cfg.to_model_config(GPTConfig(vocab_size=vocab_size))))
    assert converted, "transformers has no native model with this architecture"
    hf_config = AutoConfig.for_model(**converted[0], vocab_size=vocab_size, use_cache=False)
    model: Any = AutoModelForCausalLM.from_config(hf_config).to(device)
    uses_muon = {
        param: cfg.optimizer == "muon" and param.dim() == 2 and ".layers." in name
        for name, param in model.named_parameters()
    }
    adamw_params = [param for param in uses_muon if not uses_muon[param]]
    optimizers: list[Any] = [torch.optim.AdamW(adamw_params, 6e-5, fused=True)]
    muon_params = {name: param for name, param in model.named_parameters() if uses_muon[param]}
    # torch's Muon always iterates in bfloat16, which is slow where it is emulated.
    use_torch_muon = choose_dtype("auto", device) == torch.bfloat16
    if muon_params and use_torch_muon:
        optimizers.append(torch.optim.Muon(muon_params.values(), cfg.muon_lr))
    muon = Muon({} if use_torch_muon else muon_params, cfg.muon_weight_decay, torch.float32)
    compiled_model = torch.compile(model)

    def run_step() -> None:
        for _ in range(cfg.gradient_accumulation_steps):
            input_ids = torch.randint(vocab_size, (cfg.batch_size, cfg.block_size), device=device)
            with make_autocast(device, choose_dtype(cfg.dtype, device)):
                loss = compiled_model(input_ids, labels=input_ids).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        muon.step(cfg.muon_lr)
        model.zero_grad()

    step_seconds = [time_call(run_step, device.type) for _ in range(cfg.max_iters)]
    return summarize_step_times(step_seconds, cfg.global_batch_size * cfg.block_size)


def time_nanogpt_training(argv: list[str], checkout: str) -> Result:
    """Run nanoGPT's unmodified train.py in `checkout`, and parse the step times that it prints."""
    import torch

    from config.parse import parse_config
    from engine.precision import choose_dtype

    cfg = parse_config(argv)
    fields = "n_layer n_head n_embd block_size batch_size gradient_accumulation_steps"
    fields += " dataset device eval_iters out_dir"
    flags = {field: getattr(cfg, field) for field in fields.split()}
    dtype = torch.float32  # nanoGPT does not use autocast on a CPU
    if cfg.device != "cpu":
        dtype = choose_dtype(cfg.dtype, torch.device(cfg.device))
    flags |= {"max_iters": cfg.max_iters - 1, "dtype": str(dtype).removeprefix("torch.")}
    sys.argv = ["train.py", *(f"--{name}={value}" for name, value in flags.items())]
    os.chdir(checkout)
    sys.path.insert(0, os.getcwd())
    sys.modules.pop("model", None)  # nanoGPT must import its own model.py
    with redirect_stdout(io.StringIO()) as stdout:
        runpy.run_path("train.py", run_name="__main__")
    step_seconds = [float(ms) / 1000 for ms in re.findall(r"time ([\d.]+)ms", stdout.getvalue())]
    metadata = {"commit": subprocess.getoutput("git rev-parse HEAD"), "command": " ".join(sys.argv)}
    return summarize_step_times(step_seconds, cfg.global_batch_size * cfg.block_size) | metadata
