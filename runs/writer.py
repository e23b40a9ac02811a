"""Writes a run directory during training: the metrics, and which checkpoints to save and keep."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from common.errors import UserError
from common.files import replace_non_finite

import torch

from engine.distributed import DistributedContext, print_rank0
from engine.optimizer import DivergenceError, copy_to_cpu
from engine.signals import SignalHandler, StopRequested
from engine.throughput import count_flops_per_token
from model import GPT
from runs.checkpoint import Checkpoint, get_checkpoint_path, list_checkpoints, save_checkpoint
from runs.code_version import compute_reference_output, save_model_source
from runs.initialization import StartingPoint
from runs.metrics_log import MetricsLog, Record, find_best_steps
from runs.state import TrainState
from runs.wandb_log import WandbLogger


class NullWriter:
    """The writer of every rank but 0, and of a command that only evaluates an existing run."""

    saved_step: int | None = None

    def log_metrics(self, state: TrainState, metrics: Record) -> None: ...

    def save_checkpoint(self, state: TrainState, force: bool = False) -> None: ...

    def wait(self) -> None: ...

    def close(self, exit_code: int) -> None: ...


class RunWriter(NullWriter):
    def __init__(self, start: StartingPoint, model: GPT) -> None:
        self.cfg, self.run_directory = start.info.config, Path(start.info.config.out_dir)
        self.saved_step = start.step if start.is_resumed else None
        self.info = replace(
            start.info,
            parameters=sum(p.numel() for p in model.parameters()),
            flops_per_token=count_flops_per_token(model),
        )
        self.wandb = WandbLogger(self.run_directory, self.info)
        self.info.write(self.run_directory)
        if not (start.is_resumed and self.cfg.is_finished_at(start.step)):
            save_model_source(self.run_directory)
        self.metrics_log = MetricsLog(self.run_directory, self.saved_step)
        if self.cfg.wandb_log:
            self.wandb.start()
        self.executor = ThreadPoolExecutor(1)
        self.pending_save: Future[None] = self.executor.submit(lambda: None)
        self.saved_time = time.monotonic()

    def log_metrics(self, state: TrainState, metrics: Record) -> None:
        record = {"iter": state.step, "tokens": state.tokens} | replace_non_finite(metrics)
        if "val/loss" in record and self.cfg.val_sampling == "spread":
            record["val/spread"] = 1  # with val/rows, this identifies the validation set
        self.metrics_log.write(record)
        self.wandb.log(record)

    def save_checkpoint(self, state: TrainState, force: bool = False) -> None:
        """Save in the background, if `force` is set or `should_save` holds for this step."""
        if self.pending_save.done():
            self.wait()  # a full disk ends the run now, and not at the next save
        if state.step == self.saved_step or self.cfg.eval_only:
            return
        if not (force or self.should_save(state.step)):
            return
        model = state.model
        if not torch.stack([p.detach().sum() for p in model.parameters()]).isfinite().all():
            raise DivergenceError("a weight is NaN or infinite")  # before a valid one is deleted
        self.wait()
        checkpoint = Checkpoint(
            model.config,
            copy_to_cpu(model.state_dict()),
            state.optimizer.state_dict(),
            state.step,
            state.tokens,
            replace(self.info, checkpointed=True),
            compute_reference_output(model),
        )
        self.metrics_log.sync()
        evaluations = list(self.metrics_log.evaluations)
        self.pending_save = self.executor.submit(self.write_and_prune, checkpoint, evaluations)
        self.saved_step, self.saved_time = state.step, time.monotonic()

    def should_save(self, step: int) -> bool:
        cfg, evaluations = self.cfg, self.metrics_log.evaluations
        elapsed_minutes = (time.monotonic() - self.saved_time) / 60
        if step in cfg.retained_steps or 0 < cfg.checkpoint_minutes < elapsed_minutes:
            return True
        if step == 0 or not evaluations or evaluations[-1]["iter"] != step:
            return False
        return cfg.always_save_checkpoint or step in find_best_steps(
            evaluations, range(1, step + 1)
        )

    def write_and_prune(self, checkpoint: Checkpoint, evaluations: list[Record]) -> None:
        """Write `checkpoint`, then delete all but the latest two, the best and the retained."""
        path = get_checkpoint_path(self.run_directory, checkpoint.iter)
        save_checkpoint(checkpoint, path)
        print_rank0(f"saved {path}")
        if not self.info.checkpointed:
            self.info = replace(self.info, checkpointed=True)
            self.info.write(self.run_directory)
        paths = list_checkpoints(self.run_directory)
        kept_steps = {*sorted(paths)[-2:], *find_best_steps(evaluations, paths)}
        for step in paths.keys() - kept_steps - set(self.info.milestones):
            paths[step].unlink()

    def wait(self) -> None:
        self.pending_save.result()

    def close(self, exit_code: int) -> None:
        self.executor.shutdown()
        self.wandb.finish(exit_code)


@contextmanager
def open_run_writer(
    start: StartingPoint, state: TrainState, context: DistributedContext, signals: SignalHandler
) -> Iterator[NullWriter]:
    """Yield this rank's writer. Save after a stop signal, and record a divergence."""
    is_read_only = start.is_resumed and start.info.config.eval_only
    writer = context.call_on_master(
        lambda: NullWriter() if is_read_only else RunWriter(start, state.model),
        lambda _: NullWriter(),
    )
    exit_code = 1
    try:
        try:
            yield writer
            code_if_saved = 0
        except StopRequested:
            writer.save_checkpoint(state, force=state.step > start.step)
            print_rank0(f"stopped at step {state.step}; run the same command to resume")
            code_if_saved = 255  # which wandb shows as killed
        writer.wait()
        exit_code = code_if_saved
    except DivergenceError as error:
        writer.log_metrics(state, {"diverged": True})
        message = f"the run diverged at step {state.step}: {error}"
        if writer.saved_step:
            message += f"; the last good checkpoint is of step {writer.saved_step}"
        raise UserError(message) from None
    finally:
        signals.restore_handlers()  # everything is saved, so a signal may interrupt wandb's upload
        writer.close(exit_code)
