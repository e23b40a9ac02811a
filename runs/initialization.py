"""A run's initial state: its RunInfo, its model config and its checkpoint, for each StartKind."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.lock import lock_directory

from config.arms import get_arm_name
from config.schema import EVAL_FIELDS, Config
from data.corpus import Corpus
from engine.distributed import DistributedContext, print_rank0
from model import GPTConfig
from runs.checkpoint import Checkpoint, list_checkpoints
from runs.code_version import describe_code_version, get_code_version
from runs.identity import describe_differences, require_same_run, require_unchanged_dataset
from runs.metrics_log import METRICS_FILE, get_sort_key, read_metrics
from runs.model_loading import apply_architecture, restore_model
from runs.model_source import ModelSource
from runs.resolve_config import Command
from runs.run_info import Origin, RunInfo, read_run_info
from runs.start_mode import StartKind, raise_if_checkpoint_required, resolve_start_mode


@dataclass(frozen=True)
class StartingPoint:
    info: RunInfo  # its config has the final architecture
    model_config: GPTConfig
    checkpoint: Checkpoint | None = None  # on rank 0 only
    step: int = 0
    tokens: int = 0
    is_resumed: bool = False  # whether the checkpoint is this run's own
    is_evaluated: bool = False  # whether the log already has the evaluation at `step`


@contextmanager
def init_run(
    command: Command, corpus: Corpus, context: DistributedContext
) -> Iterator[StartingPoint]:
    """Lock the run directory and find the starting point on rank 0, and yield it on every rank."""
    cfg, run_directory = command.cfg, Path(command.cfg.out_dir)

    def find_starting_point() -> StartingPoint:
        if not (has_checkpoint := list_checkpoints(run_directory)):
            raise_if_checkpoint_required(cfg)
        if not (has_checkpoint and cfg.eval_only):  # which writes nothing
            exit_stack.enter_context(lock_directory(run_directory))
        mode = resolve_start_mode(cfg, corpus.fingerprint)
        if mode.source is None:
            start = init_from_scratch(cfg, corpus)
        elif mode.kind is StartKind.RESUME:
            return init_from_own_checkpoint(command, corpus, mode.source)
        else:
            weights_only = mode.kind is StartKind.WEIGHTS_ONLY
            start = init_from_source(command, corpus, mode.source, weights_only)
        return replace(start, info=prepare_new_run(run_directory, start.info))

    with ExitStack() as exit_stack:
        start = context.call_on_master(find_starting_point, lambda x: replace(x, checkpoint=None))
        if context.all_reduce_any(corpus.fingerprint != start.info.dataset_fingerprint):
            raise UserError(f"the nodes' copies of {cfg.dataset} differ; copy it again")
        yield start


def init_from_scratch(cfg: Config, corpus: Corpus) -> StartingPoint:
    base = GPTConfig(vocab_size=corpus.tokenizer.vocab_size, bos_token=corpus.tokenizer.bos)
    return StartingPoint(make_run_info(cfg, corpus), cfg.to_model_config(base))


def init_from_source(
    command: Command, corpus: Corpus, source: ModelSource, weights_only: bool
) -> StartingPoint:
    require_unchanged_dataset(source.info, corpus.name, corpus.fingerprint)
    checkpoint = source.load_checkpoint()
    cfg = apply_architecture(command.cfg, command.explicit_fields, checkpoint.model_config)
    if weights_only:
        checkpoint = Checkpoint(checkpoint.model_config, checkpoint.model)
    step, sequence_offset = checkpoint.iter, 0
    if step and step >= cfg.max_iters and not cfg.eval_only:
        raise UserError(
            f"{cfg.init_from} is already at step {step}; raise max_iters={cfg.max_iters} to branch "
            "from it, or set --branch=false to load only its weights and count from 0"
        )
    if parent := checkpoint.info:
        batch_size_change = parent.config.global_batch_size - cfg.global_batch_size
        sequence_offset = parent.row_offset + step * batch_size_change
    is_pretrained = not source.info or source.info.arm.startswith("pretrained_")
    info = replace(
        make_run_info(cfg, corpus, step),
        arm=get_arm_name(cfg, is_pretrained),
        origin=Origin(source.weights_digest, source.step, source.info),
        row_offset=sequence_offset,
    )
    model_config = derive_model_config(cfg, corpus, source, checkpoint.model_config)
    return StartingPoint(info, model_config, checkpoint, step, checkpoint.tokens)


def init_from_own_checkpoint(
    command: Command, corpus: Corpus, source: ModelSource
) -> StartingPoint:
    cfg, run_directory = command.cfg, Path(command.cfg.out_dir)
    checkpoint, saved, step = source.load_checkpoint(), source.info, source.step
    assert saved
    if step > cfg.max_iters and not cfg.eval_only:
        raise UserError(
            f"{run_directory} is already at step {step}, past max_iters={cfg.max_iters}"
        )
    if cfg.requires_resume or cfg.has_initial_weights:
        cfg = apply_architecture(cfg, command.explicit_fields, checkpoint.model_config)
    if cfg.requires_resume:
        inherited = ("init_from", "branch", "block_size")
        cfg = replace(cfg, **{name: getattr(saved.config, name) for name in inherited})
    old, new = read_run_info(run_directory) or saved, make_run_info(cfg, corpus, step)
    if differences := describe_differences(old, saved):
        raise UserError(
            f"{source.path} belongs to a different run than its directory ({differences})"
        )
    require_same_run(old, new, check_origin=not command.cfg.requires_resume)
    restore_model(checkpoint, cfg.out_dir)  # raises if model.py now computes something else

    sort_keys = [get_sort_key(record) for record in read_metrics(run_directory)]
    last_logged_step = max(sort_keys, default=[0])[0]
    if last_logged_step < step - step % saved.config.log_interval:
        print_rank0(f"{METRICS_FILE} lacks its records from step {last_logged_step} to {step}")
    info = replace(merge_run_info(old, new), code=update_code(saved, new, step), checkpointed=True)
    is_same_eval = all(getattr(cfg, name) == getattr(old.config, name) for name in EVAL_FIELDS)
    is_evaluated = is_same_eval and [step, 1] in sort_keys
    model_config = derive_model_config(cfg, corpus, source, checkpoint.model_config)
    return StartingPoint(info, model_config, checkpoint, step, source.tokens, True, is_evaluated)


def derive_model_config(
    cfg: Config, corpus: Corpus, source: ModelSource, saved: GPTConfig
) -> GPTConfig:
    """Return the run's model config, after checking that the `saved` model can read its data."""
    if source.tokenizer != corpus.tokenizer:
        raise UserError(
            f"{source.name} has a vocabulary of {saved.vocab_size} tokens, and the dataset "
            f"{cfg.dataset} one of {corpus.tokenizer.vocab_size}; choose a dataset that matches"
        )
    if cfg.block_size > saved.block_size and not saved.rope:
        raise UserError(f"{source.name} has too few positions; set --block_size={saved.block_size}")
    return cfg.to_model_config(saved)


def make_run_info(cfg: Config, corpus: Corpus, step: int = 0) -> RunInfo:
    version = get_code_version(step)
    agent_run_id = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
    return RunInfo(
        get_arm_name(cfg),
        cfg,
        corpus.fingerprint,
        id=agent_run_id or uuid.uuid4().hex[:12],
        milestones=sorted(cfg.retained_steps),
        commit=version["commit"],
        versions=version["versions"],
        code=[version],
    )


def prepare_new_run(run_directory: Path, new: RunInfo) -> RunInfo:
    """Check a directory with no checkpoint, which may hold this run, stopped before it saved."""
    cfg, old = new.config, read_run_info(run_directory)
    if not old and (run_directory / METRICS_FILE).exists():
        raise UserError(
            f"{run_directory} contains another program's {METRICS_FILE}; choose another --out_dir"
        )
    if old and old.checkpointed:
        raise UserError(
            f"{run_directory} holds a run whose checkpoints are gone, and starting again would "
            "erase its metrics; choose another --out_dir, or delete the directory"
        )
    if cfg.decay_lr and cfg.min_lr > cfg.learning_rate:
        raise UserError(
            f"min_lr={cfg.min_lr} is above learning_rate={cfg.learning_rate}, so the learning rate "
            "would rise as it decays; lower min_lr"
        )
    records = list(read_metrics(run_directory))
    has_trained = any("train/loss" in record for record in records)
    if not old or not (has_trained or (records and old.config.eval_only)):
        return new
    require_same_run(old, new)
    if has_trained and cfg.eval_only:
        raise UserError(f"nothing to evaluate: {run_directory} has no checkpoint yet")
    return replace(merge_run_info(old, new), origin=new.origin, code=new.code)


def merge_run_info(old: RunInfo, new: RunInfo) -> RunInfo:
    """Take the `new` config. A retained step stays so, even if the new command omits it."""
    return replace(old, config=new.config, milestones=sorted({*old.milestones, *new.milestones}))


def update_code(saved: RunInfo, new: RunInfo, step: int) -> list[dict[str, Any]]:
    """Return `saved`'s code versions, plus the current one if it differs and will train."""
    previous, current = saved.code[-1], new.code[0]
    is_unchanged = all(previous[key] == current[key] for key in ("digest", "versions"))
    if is_unchanged or new.config.is_finished_at(step):
        return saved.code
    print_rank0(
        f"the code has changed since step {step}: it was {describe_code_version(previous)}, and is "
        f"now {describe_code_version(current)}"
    )
    return [*saved.code, current]
