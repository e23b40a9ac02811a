"""From gradients to new weights: the all-reduce, clipping, AdamW and Muon."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from config.schema import Config
from engine.distributed import DistributedContext
from engine.muon import Muon
from engine.precision import LossScaler, choose_dtype
from model import GPT


class DivergenceError(Exception):
    """The run cannot continue. The message names what became infinite or NaN."""


class Optimizer:
    """Fused AdamW, with Muon for the blocks' matrices if `cfg.optimizer` selects it.

    All gradients are views of one buffer, so data parallelism is one all-reduce per step.
    DistributedDataParallel could overlap nothing with a backward pass that is one compiled graph,
    and it reorders its buckets after the first step, which would prevent an exact resume.
    """

    def __init__(self, model: GPT, cfg: Config, context: DistributedContext) -> None:
        self.cfg, self.context, device = cfg, context, context.device
        self.is_float16 = choose_dtype(cfg.dtype, device) == torch.float16
        self.scaler = LossScaler(LossScaler.INITIAL_SCALE if self.is_float16 else 1.0)
        params: dict[str, Any] = {n: p for n, p in model.named_parameters() if p.requires_grad}
        sizes = [-(-p.numel() // 64) * 64 for p in params.values()]  # aligned for fused kernels
        self.grad_buffer = torch.zeros(sum(sizes), device=device)
        for p, grad in zip(params.values(), self.grad_buffer.split(sizes), strict=True):
            p.grad = grad[: p.numel()].view_as(p)
        self.grads = [p.grad for p in params.values()]

        uses_muon = cfg.optimizer == "muon"
        muon_params = {name: p for name, p in params.items() if uses_muon and p.spec.matrices}
        adamw_params = {name: p for name, p in params.items() if name not in muon_params}
        self.muon = Muon(unstack(muon_params), cfg.muon_weight_decay, choose_dtype("auto", device))
        self.adamw = make_adamw(list(adamw_params.values()), cfg)
        # Keyed by parameter name, so that a branch may add a mechanism or change a learning rate.
        self.state = {f"adamw:{name}": self.adamw.state[p] for name, p in adamw_params.items()}
        for name, momentum in self.muon.momentum.items():
            self.state[f"muon:{name}"] = {"momentum_buffer": momentum}

    def zero_grad(self) -> None:
        self.grad_buffer.zero_()

    def reduce_gradients(self) -> Tensor | None:
        """All-reduce the gradients and return their norm, or None after a float16 overflow."""
        self.context.all_reduce_sum(self.grad_buffer)
        if not self.is_float16:
            return torch.nn.utils.get_total_norm(self.grads)
        self.grad_buffer.div_(self.scaler.scale)
        grad_norm = torch.nn.utils.get_total_norm(self.grads)
        if grad_norm.isfinite():
            self.scaler.record_finite_step()
            return grad_norm
        if not self.scaler.decrease_scale():
            raise DivergenceError("float16 overflows at every loss scale (try --dtype=float32)")
        return None

    def step(self, lr: float, grad_norm: Tensor) -> None:
        """Clip and update. `lr` is AdamW's, and the other learning rates scale in proportion."""
        cfg = self.cfg
        if cfg.grad_clip:
            self.grad_buffer.mul_((cfg.grad_clip / (grad_norm + 1e-6)).clamp(max=1.0))
        multiplier = lr / cfg.learning_rate if cfg.learning_rate else 0.0
        for group in self.adamw.param_groups:
            peak_lr = group["peak_lr"]
            group["lr"] = lr if peak_lr == cfg.learning_rate else multiplier * peak_lr
        self.adamw.step()
        self.muon.step(multiplier * cfg.muon_lr)

    def list_tensors(self) -> list[Tensor]:
        return [tensor for state in self.state.values() for tensor in state.values()]

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, on the CPU."""
        saved: dict[str, Any] = {name: copy_to_cpu(state) for name, state in self.state.items()}
        scaler = {"scale": self.scaler.scale, "_growth_tracker": self.scaler.growth_tracker}
        return saved | {"scaler": scaler if self.is_float16 else {}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in self.state.keys() & saved.keys():
            for key, tensor in self.state[name].items():
                old = saved[name][key]
                tensor.copy_(old[: len(tensor)] if tensor.dim() else old)  # block_size may shrink
        if self.is_float16 and (scaler := saved.get("scaler")):
            self.scaler = LossScaler(scaler["scale"], scaler["_growth_tracker"])


def make_adamw(params: list[Any], cfg: Config) -> torch.optim.AdamW:
    """Allocate AdamW's state eagerly, so that a checkpoint or a broadcast can fill it in place."""
    grouped: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    values = cfg.get_effective_values()
    for p in params:
        grouped[cfg.weight_decay if p.spec.decays else 0.0, values[p.spec.lr_field]].append(p)
    groups = [
        {"params": members, "weight_decay": weight_decay, "peak_lr": peak_lr}
        for (weight_decay, peak_lr), members in grouped.items()
    ]
    adamw = torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), fused=True)
    for p in params:
        moments = {key: torch.zeros_like(p) for key in ("exp_avg", "exp_avg_sq")}
        adamw.state[p] = {"step": torch.zeros((), device=p.device)} | moments
    return adamw


def unstack(params: dict[str, Any]) -> dict[str, Tensor]:
    """Return each stacked matrix as a view with a gradient, to orthogonalize q, k and v apart."""
    views = {}
    for name, p in params.items():
        weights, grads = (tensor.chunk(p.spec.matrices) for tensor in (p.detach(), p.grad))
        for i, (view, grad) in enumerate(zip(weights, grads, strict=True)):
            view.grad = grad
            views[f"{name}.{i}"] = view
    return views


def copy_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
