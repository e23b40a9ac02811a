"""The learning rate schedule."""

import math

from config.schema import Config


def get_lr(cfg: Config, step: int) -> float:
    """Return AdamW's learning rate for the update that follows `step` finished steps."""
    if not cfg.decay_lr:
        return cfg.learning_rate
    if step < cfg.warmup_iters:
        return cfg.learning_rate * (step + 1) / (cfg.warmup_iters + 1)
    if step >= cfg.lr_decay_iters:
        return cfg.min_lr
    if cfg.schedule == "trapezoid":
        multiplier = min(1.0, (1 - step / cfg.lr_decay_iters) / cfg.cooldown)
    else:
        progress = (step - cfg.warmup_iters) / (cfg.lr_decay_iters - cfg.warmup_iters)
        multiplier = (1 + math.cos(math.pi * progress)) / 2
    return cfg.min_lr + multiplier * (cfg.learning_rate - cfg.min_lr)


def describe_schedule(cfg: Config, step: int = 0) -> str:
    """Describe the learning rates from `step` on, so that the user can spot unintended ones."""
    first_lr, last_lr = get_lr(cfg, step), get_lr(cfg, max(step, cfg.max_iters - 1))
    if not cfg.decay_lr:
        text = f"the learning rate stays at {last_lr:.2g}"
    elif cfg.max_iters <= cfg.warmup_iters:
        text = (
            f"the run ends inside its warmup of {cfg.warmup_iters:,} steps, so the learning rate "
            f"only reaches {last_lr:.2g} of {cfg.learning_rate:.2g}; if that is unintended, set "
            f"--warmup_iters={cfg.max_iters // 10} --schedule=trapezoid"
        )
    elif step < cfg.warmup_iters:
        text = (
            f"the learning rate peaks at {cfg.learning_rate:.2g} at step {cfg.warmup_iters:,}, and "
            f"ends at {last_lr:.2g}"
        )
    else:
        text = f"the learning rate starts at {first_lr:.2g}, and ends at {last_lr:.2g}"
    values = cfg.get_effective_values()
    fields = [name for name in ("embedding_lr", "head_lr") if values[name] != cfg.learning_rate]
    if cfg.optimizer == "muon":
        fields.insert(0, "muon_lr")
    if fields:
        listing = ", ".join(f"{name}={values[name]:.2g}" for name in fields)
        text += f"\nthese peaks do not follow learning_rate={cfg.learning_rate:.2g}: {listing}"
    return text
