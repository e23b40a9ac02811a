"""Train a GPT-2, with or without the BOS override. Run the same command again to resume.

python train.py bos_override laptop                                  minutes on a CPU
torchrun train.py config/bos_override.py                             one GPU
torchrun --standalone --nproc_per_node=gpu train.py config/bos_override.py
"""

import math
from collections.abc import Callable

from common.errors import disable_interrupt_traceback, run_command

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

import torch
from torch import Tensor
from tqdm import tqdm

from analyze.metrics import collect_samples, summarize_attention_by_head, summarize_samples
from analyze.subject import wrap_gpt
from config.schema import Config
from data.corpus import Corpus, open_corpus
from data.evaluation_set import load_evaluation_set
from data.loader import Loader
from engine.allocator import retain_freed_memory
from engine.consistency_checks import check_kernels_agree
from engine.device import choose_device, to_device
from engine.distributed import DistributedContext, init_distributed, print_rank0
from engine.kernels import choose_kernel, compile_loss, parse_flex_options
from engine.loss import compute_loss_sum
from engine.memory import MicroBatch, report_oom
from engine.optimizer import DivergenceError
from engine.precision import MixedPrecisionModel, choose_dtype, make_autocast
from engine.progress import print_metrics, print_plan
from engine.schedule import get_lr
from engine.signals import SignalHandler
from engine.throughput import ThroughputMeter
from model import GPT
from runs.initialization import StartingPoint, init_run
from runs.resolve_config import resolve_command
from runs.state import TrainState, init_train_state
from runs.writer import open_run_writer


def main(argv: list[str]) -> None:
    command = resolve_command(argv)
    cfg = command.cfg
    device = choose_device(cfg.device)
    corpus = open_corpus(cfg.dataset)
    if device.type == "cpu":
        retain_freed_memory(any_size=True)
    elif cfg.dtype != "float32":
        torch.set_float32_matmul_precision("high")
    with (
        init_distributed(cfg, device) as context,
        init_run(command, corpus, context) as start,
        report_oom("Lower block_size or the model's size"),
    ):
        train(start, corpus, context)


def train(start: StartingPoint, corpus: Corpus, context: DistributedContext) -> None:
    cfg, device, state = start.info.config, context.device, init_train_state(start, context)
    micro_batch, signals = MicroBatch(cfg, context), SignalHandler(context)
    val_sets = (
        load_evaluation_set(corpus, count, cfg.block_size, cfg.bos_rows, cfg.val_sampling)
        for count in (cfg.val_rows, cfg.probe_rows)
    )
    val_ids, probe_ids = (to_device(val_set.token_ids, device) for val_set in val_sets)
    if not cfg.eval_only:
        loader = Loader(corpus.train, cfg, context.rank, context.world_size, start.info.row_offset)
        epochs = loader.count_epochs(cfg.max_iters)
        print_plan(cfg, state.model, state.step, epochs, state.count_bytes())
        train_step = make_train_step(cfg, state, micro_batch, signals)
    throughput = ThroughputMeter(state.model, context.world_size, state.tokens)

    with open_run_writer(start, state, context, signals) as writer:
        while True:
            # Evaluate and save. A resumed run may have evaluated its first step already.
            is_finished = cfg.is_finished_at(state.step)
            should_evaluate = is_finished or state.step % cfg.eval_interval == 0
            was_evaluated = start.is_evaluated and state.step == start.step
            if cfg.eval_only or (should_evaluate and not was_evaluated):
                metrics = micro_batch.run_with_oom_retry(
                    evaluate, cfg, state.model, val_ids, probe_ids, micro_batch, signals
                )
                require_finite(metrics["val/loss"])
                writer.log_metrics(state, metrics)
                print_metrics(cfg, state.step, metrics)
                throughput.reset(state.tokens)
            writer.save_checkpoint(state, force=is_finished)
            if is_finished:
                break

            # Take one optimizer step.
            loss, grad_norm = train_step(to_device(loader[state.step], device))
            state.step += 1
            state.tokens += cfg.tokens_per_step
            if state.step == start.step + 1:
                signals.defer_signals()  # from here on, SIGTERM and Ctrl-C save a checkpoint first

            # Log. Only this synchronizes with the GPU.
            if state.step == 1 or state.step % cfg.log_interval == 0:
                metrics = {
                    "train/loss": context.all_reduce_sum(loss).item(),
                    "grad_norm": grad_norm.item(),
                    "lr": get_lr(cfg, state.step - 1),
                    "epoch": loader.count_epochs(state.step),
                    **throughput.measure(state.tokens),
                }
                require_finite(metrics["train/loss"])
                writer.log_metrics(state, metrics)
                print_metrics(cfg, state.step, metrics)


def make_train_step(
    cfg: Config, state: TrainState, micro_batch: MicroBatch, signals: SignalHandler
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Return a function from this rank's batch to its part of the loss, and the gradient norm."""
    context, device, optimizer = micro_batch.context, micro_batch.context.device, state.optimizer
    dtype, kernel = choose_dtype(cfg.dtype, device), choose_kernel(cfg, device)
    check_kernels_agree(state.model, kernel)
    mixed, flex_options = MixedPrecisionModel(state.model, dtype), parse_flex_options(cfg)
    loss_fn = compile_loss(cfg, mixed.model)
    print_rank0(
        f"global batch size {cfg.global_batch_size}, micro-batch size {micro_batch.size} on "
        f"{context.world_size} x {device.type}; {dtype}, {kernel}, compile={cfg.compile}"
    )

    def accumulate_gradients(local_batch: Tensor) -> Tensor:
        if cfg.dropout:
            torch.manual_seed(hash((cfg.seed, state.step, context.rank)) % 2**63)
        optimizer.zero_grad()
        loss_weight = micro_batch.size / cfg.global_batch_size
        grad_scale = torch.full((), loss_weight * optimizer.scaler.scale, device=device)
        total_loss = torch.zeros((), device=device)
        for batch in local_batch.split(micro_batch.size):
            signals.raise_if_stopped()  # a step may outlast the 30 s that torchrun allows
            with micro_batch.catch_oom():
                mask = mixed.model.mask(batch[:, :-1], kernel)._replace(flex_options=flex_options)
                with make_autocast(device, dtype):
                    loss = loss_fn(mixed.model, batch, mask, cfg.loss_chunk, grad_scale)
                loss.backward(grad_scale)
                total_loss += loss_weight * loss.detach()
        return total_loss

    def train_step(local_batch: Tensor) -> tuple[Tensor, Tensor]:
        mixed.refresh_weights()
        grad_norm = None
        while grad_norm is None:  # if float16 overflows, repeat at a lower loss scale
            loss = micro_batch.run_with_oom_retry(accumulate_gradients, local_batch)
            grad_norm = optimizer.reduce_gradients()
        optimizer.step(get_lr(cfg, state.step), grad_norm)
        return loss, grad_norm

    return train_step


def evaluate(
    cfg: Config,
    model: GPT,
    val_ids: Tensor,
    probe_ids: Tensor,
    micro_batch: MicroBatch,
    signals: SignalHandler,
) -> dict[str, float]:
    """Return the loss on `val_ids`, sharded over the ranks, and the sink metrics on `probe_ids`."""
    model.eval()
    context, device = micro_batch.context, micro_batch.context.device
    loss_sum = torch.zeros((), dtype=torch.float64, device=device)
    batches = val_ids.split(micro_batch.size * context.world_size)
    disable_bar = None if context.is_master else True  # None shows it only on a terminal
    for batch in tqdm(batches, "evaluating", leave=False, delay=5, disable=disable_bar):
        signals.raise_if_stopped()
        with micro_batch.catch_oom(), make_autocast(device, choose_dtype(cfg.dtype, device)):
            if len(local_batch := batch[context.rank :: context.world_size]):
                loss_sum += compute_loss_sum(model, local_batch)
    loss = context.all_reduce_sum(loss_sum).item() / val_ids[:, 1:].numel()
    metrics = {"val/loss": loss, "val/rows": len(val_ids)}
    with micro_batch.catch_oom():
        if context.is_master:
            probe_batches = probe_ids[:, :-1].split(micro_batch.size)
            samples = collect_samples(wrap_gpt(model), probe_batches, with_gradients=True)
            metrics |= summarize_samples(samples) | summarize_attention_by_head(samples)
    model.train()
    return metrics


def require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise DivergenceError(f"the loss is {loss}")


if __name__ == "__main__":
    run_command(main)
