"""The choice of attention kernel for training, and the compilation of the loss."""

import functools
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.errors import UserError

import torch
from torch import Tensor

from attention import Kernel
from config.schema import Config
from engine.distributed import print_rank0
from engine.loss import compute_head_loss, compute_training_loss
from model import GPT


def choose_kernel(cfg: Config, device: torch.device) -> Kernel:
    is_cuda = device.type == "cuda"
    limitations = {
        "has no attention dropout": cfg.dropout > 0,
        "has no backward pass on a CPU": cfg.kernel == "flex" and not is_cuda,
        "needs --compile=true": cfg.kernel != "bands" and not cfg.compile,
        "needs heads of size 16 or more": is_cuda and cfg.n_embd // cfg.n_head < 16,
    }
    limitation = next((text for text, applies in limitations.items() if applies), None)
    if cfg.kernel != "auto":
        if cfg.kernel != "sdpa" and limitation:
            raise UserError(f"kernel={cfg.kernel} {limitation}; --kernel=sdpa always works")
        return cfg.kernel
    if not is_cuda:
        return "bands" if cfg.compile and not limitation else "sdpa"
    if not cfg.doc_mask and cfg.slot == "none":
        return "sdpa"  # it runs plain causal attention on FlashAttention
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "sdpa"  # there FlexAttention uses no tensor cores, and spills its registers
    if limitation:
        print_rank0(f"attention runs on SDPA, which is slower: FlexAttention {limitation}")
    return "sdpa" if limitation else "flex"


def parse_flex_options(cfg: Config) -> dict[str, Any]:
    pairs = (pair.split("=") for pair in cfg.flex_options.split())
    booleans = {"true": True, "false": False}
    return {k: int(v) if v.isdecimal() else booleans.get(v.lower(), v) for k, v in pairs}


def compile_loss(cfg: Config, model: GPT) -> Callable[..., Tensor]:
    """Return `compute_training_loss`, compiled for `model` with static shapes if `cfg.compile`."""
    if not cfg.compile:
        return compute_training_loss
    require_build_tools(model.head.device)
    options: dict[str, Any] = {"fullgraph": True, "dynamic": False, "mode": cfg.compile_mode}
    if model.head.is_cuda:
        return torch.compile(compute_training_loss, **options)
    # A CPU gains nothing from fusing across blocks, and one shared graph compiles far sooner.
    for block in model.h:
        block.compile(**options)
    head_loss_fn = torch.compile(compute_head_loss, **options)
    return functools.partial(compute_training_loss, head_loss_fn=head_loss_fn)


def require_build_tools(device: torch.device) -> None:
    """Check that Inductor can build extensions: in C++ for a CPU, and in C for Triton."""
    if device.type == "cuda":
        language, variable, defaults = "C", "CC", ["gcc", "clang"]
    else:
        language, variable, defaults = "C++", "CXX", ["g++", "clang++"]
    missing = []
    if not any(map(shutil.which, [os.environ[variable]] if variable in os.environ else defaults)):
        missing.append(f"a {language} compiler (Debian's build-essential, or set {variable})")
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        missing.append("Python.h (Debian's python3-dev)")
    if missing:
        raise UserError(f"torch.compile needs {' and '.join(missing)}; or set --compile=false")
