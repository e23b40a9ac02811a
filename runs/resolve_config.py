"""train.py's command line, completed from the stored run that it repeats, resumes or branches."""

from pathlib import Path
from typing import NamedTuple

from common.cli import split_arguments
from common.errors import UserError

from config.parse import (
    Settings,
    add_run_directory,
    get_run_directory,
    parse_flags,
    read_config_files,
)
from config.schema import Config
from runs.model_source import resolve_checkpoint_source
from runs.run_info import RUN_INFO_FILE, RunInfo, read_run_info


class Command(NamedTuple):
    cfg: Config
    explicit_fields: frozenset[str]  # those that do not merely have their default


def resolve_command(argv: list[str]) -> Command:
    config_names, flag_texts = split_arguments(Config, argv)
    flags = parse_flags(flag_texts)
    if not config_names:
        base = infer_settings(flags)
    elif (first_path := Path(config_names[0]).expanduser()).name == RUN_INFO_FILE:
        if not (info := read_run_info(first_path.parent)):
            raise UserError(f"there is no {first_path}")
        base = get_inheritable_settings(info, flags) | read_config_files(config_names[1:])
        config_names = [f"{info.arm}-again", *config_names[1:]]
    else:
        base = read_config_files(config_names)
    settings = add_run_directory(config_names, base | flags)
    if (existing := read_run_info(Path(settings["out_dir"]))) and existing.checkpointed:
        for name in set(existing.predates) - set(flags):  # added to a config file since it began
            settings.pop(name, None)
        settings = get_persistent_settings(existing.config, settings) | settings
    return Command(Config(**settings), frozenset(settings))


def infer_settings(flags: Settings) -> Settings:
    """With no config file, return the settings of the run to resume, evaluate or branch from."""
    init_from = flags.get("init_from", "resume" if flags.get("eval_only") else "scratch")
    if init_from == "scratch":
        return {}
    existing = read_run_info(get_run_directory([], flags))
    if existing and (existing.checkpointed or init_from == "resume"):
        run_name = {"wandb_run_name": existing.config.wandb_run_name}
        return get_inheritable_settings(existing, flags) | run_name
    source = resolve_checkpoint_source(init_from)
    if not (source and source.info):
        return {}
    return get_inheritable_settings(source.info, flags) | {"branch": True}


def get_inheritable_settings(info: RunInfo, flags: Settings) -> Settings:
    settings = info.config.get_explicit_values()
    settings.pop("val_rows", None)
    if "eval_iters" not in flags:
        settings["val_rows"] = info.config.val_rows
    excluded = ("eval_only", "out_dir", "wandb_run_name")
    return {name: value for name, value in settings.items() if name not in excluded}


def get_persistent_settings(existing: Config, settings: Settings) -> Settings:
    """Return the values that a resumed run keeps by default: its schedule and validation set."""
    names = ["min_lr", "lr_decay_iters", "val_sampling"]
    if settings.get("eval_iters", Config.eval_iters) == existing.eval_iters:
        names.append("val_rows")
    return {name: getattr(existing, name) for name in names}
