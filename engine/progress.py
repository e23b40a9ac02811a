"""Console output of a run: its plan at the start, and its metrics as it trains."""

from tqdm import tqdm

from config.schema import Config
from engine.distributed import print_rank0
from engine.schedule import describe_schedule
from model import GPT

METRIC_FORMATS = {
    "train/loss": "loss {:.4f}",
    "lr": "lr {:.2e}",
    "epoch": "epoch {:.2f}",
    "tokens_per_sec": "{:,.0f} tokens/s",
    "mfu": "mfu {:.1%}",
    "val/loss": "val loss {:.4f}",
    "resid/max_bos": "max activation {:,.1f} at BOS",
    "resid/max_other": "{:,.1f} at other tokens",
    "attn/bos": "attention to BOS {:.3f}",
}


def print_plan(cfg: Config, model: GPT, step: int, epochs: float, checkpoint_bytes: int) -> None:
    token_count = format_count((cfg.max_iters - step) * cfg.tokens_per_step)
    max_checkpoints = 4 + len(cfg.retained_steps)  # the latest two, the best, one being written
    print_rank0(
        f"{cfg.out_dir}: from step {step:,} to {cfg.max_iters:,}, which is {token_count} tokens "
        f"and ends after {epochs:,.2f} epochs\n"
        f"{sum(p.numel() for p in model.parameters()):,} parameters; a checkpoint takes "
        f"{tqdm.format_sizeof(checkpoint_bytes, 'B')}, and the directory up to "
        f"{tqdm.format_sizeof(max_checkpoints * checkpoint_bytes, 'B')}\n"
        f"{describe_schedule(cfg, step)}"
    )


def print_metrics(cfg: Config, step: int, metrics: dict[str, float]) -> None:
    parts = [text.format(metrics[key]) for key, text in METRIC_FORMATS.items() if key in metrics]
    if "tokens_per_sec" in metrics and step > 1:  # the first step includes compilation
        seconds = estimate_seconds_left(cfg, step, metrics["tokens_per_sec"])
        parts.append(f"{tqdm.format_interval(seconds)} left")
    print_rank0(f"step {step} of {cfg.max_iters}: {', '.join(parts)}")


def estimate_seconds_left(cfg: Config, step: int, tokens_per_sec: float) -> float:
    return (cfg.max_iters - step) * cfg.tokens_per_step / tokens_per_sec


def format_count(count: float) -> str:
    return tqdm.format_sizeof(count).replace("G", "B")
