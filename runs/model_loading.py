"""From a checkpoint's weights to a GPT: as it was saved, or as the start of a new run."""

from collections.abc import Container
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from common.errors import UserError

import torch
from torch import Tensor

from config.arms import format_mechanism, get_mechanisms
from config.schema import ARCHITECTURE_FIELDS, Config
from engine.consistency_checks import set_exact_eval_mode
from engine.distributed import print_rank0
from model import GPT, GPTConfig
from runs.checkpoint import Checkpoint
from runs.code_version import matches_reference_output
from runs.model_source import ModelSource


def load_model(source: ModelSource) -> GPT:
    """Return the model as it was saved, in float32, on the CPU and in eval mode."""
    return restore_model(source.load_checkpoint(), source.name)


def restore_model(checkpoint: Checkpoint, name: str) -> GPT:
    """Raise if model.py has changed so that the weights of `name` compute something else."""
    model = build_empty_model(checkpoint.model_config)
    try:
        model.load_state_dict(checkpoint.model, assign=True)
    except RuntimeError as error:
        problem = f"its weights do not match the model: {error}"
    else:
        if matches_reference_output(model.float().eval(), checkpoint.witness):
            return model
        problem = "model.py or attention.py no longer computes what it did"
    if checkpoint.witness:
        problem += (
            f". Its own source is in {checkpoint.witness['model_source']} in its run directory. "
            "Restore that, or put the change behind a new field of GPTConfig, or branch with "
            "--init_from"
        )
    raise UserError(f"{name} was saved by other code, and {problem}")


def build_empty_model(config: GPTConfig) -> GPT:
    with torch.device("meta"):
        return GPT(config)


def build_model(config: GPTConfig, seed: int) -> GPT:
    try:
        return GPT(config, seed)
    except ValueError as error:
        raise UserError(error) from None


def apply_architecture(cfg: Config, explicit_fields: Container[str], saved: GPTConfig) -> Config:
    """Give `cfg` the `saved` architecture, as nanoGPT does. Only its sizes may conflict."""
    for name in ARCHITECTURE_FIELDS:
        requested, actual = getattr(cfg, name), getattr(saved, name)
        if name not in explicit_fields or requested == actual:
            continue
        if type(actual) is not int:
            raise UserError(
                f"the initial weights have {name}={actual}; remove {name}={requested}, or train "
                "from scratch"
            )
        print_rank0(f"{name} is {actual}, as in the initial weights, and not {requested}")
    return replace(cfg, **{name: getattr(saved, name) for name in ARCHITECTURE_FIELDS})


def load_initial_weights(model: GPT, checkpoint: Checkpoint, cfg: Config) -> None:
    """Load `checkpoint` into `model`, which may have additional mechanisms."""
    weights = dict(checkpoint.model)
    if model.wpe is not None:
        weights["wpe.weight"] = weights["wpe.weight"][: model.config.block_size]
    missing, unexpected = model.load_state_dict(weights, strict=False)
    old, new = get_mechanisms(checkpoint.model_config), get_mechanisms(model.config)
    dropped = [format_mechanism(*x) for x in old.items() if x not in new.items()] or unexpected
    if dropped and not cfg.drop_mechanisms:
        raise UserError(
            f"{cfg.init_from} has {dropped[0]}, a mechanism that this run lacks; to remove it, "
            "set --drop_mechanisms"
        )
    for name in build_empty_model(checkpoint.model_config).state_dict():
        if name in missing:
            raise UserError(f"{cfg.init_from} lacks the weight {name}")
    vectors = list_override_vectors(model.config)
    if new_blocks := [model.h[index] for index, name in vectors.items() if name in missing]:
        calibrate_override(model, new_blocks)


def list_override_vectors(config: GPTConfig) -> dict[int, str]:
    """Return the name of each block's `bos_override` weight, whichever mechanism created it."""
    weights = build_empty_model(config).state_dict()
    names = {index: f"h.{index}.bos_override" for index in range(config.n_layer)}
    return {index: name for index, name in names.items() if name in weights}


def calibrate_override(model: GPT, blocks: list[Any]) -> None:
    """Set the vector of each of `blocks` to its output for BOS alone, so that no logit changes."""
    vectors = {block: block.bos_override for block in blocks}

    def restore_vector(block: Any, _args: Any, output: Tensor) -> None:
        vectors[block].copy_(output[0, 0])
        block.bos_override = vectors[block]

    with set_exact_eval_mode(model), ExitStack() as hooks:
        for block in blocks:
            block.bos_override = None
            hooks.enter_context(block.register_forward_hook(restore_vector))
        model.hidden(torch.tensor([[model.config.bos_token]], device=model.head.device))
