"""From a command line to a Config: defaults, then config files from left to right, then flags."""

import functools
import os
import traceback
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from common.cli import split_arguments, validate_fields
from common.errors import UserError, format_suggestion

from config.arms import CONTROL, get_arm_sort_key, get_mechanisms
from config.schema import Config

Settings = dict[str, Any]  # values of Config's fields, by name
PACKAGED_CONFIGS = {
    path.stem: path
    for path in sorted(Path(__file__).parent.glob("*.py"))
    if path.stem not in ("__init__", "arms", "parse", "schema")
}
WANDB_VARIABLES = {  # they override config files, and flags override them
    "wandb_project": "WANDB_PROJECT",
    "wandb_group": "WANDB_RUN_GROUP",
    "wandb_run_name": "WANDB_NAME",
}


def parse_config(argv: list[str]) -> Config:
    """Parse `argv` alone. runs/resolve_config.py also inherits the settings of stored runs."""
    names, flags = split_arguments(Config, argv)
    return Config(**add_run_directory(names, read_config_files(names) | parse_flags(flags)))


def parse_flags(flags: dict[str, str]) -> Settings:
    """Return the validated `flags`, over the settings from wandb's environment variables."""
    variables = {field: os.environ.get(name) for field, name in WANDB_VARIABLES.items()}
    settings = {field: value for field, value in variables.items() if value}
    return settings | validate_fields(Config, flags)


def add_run_directory(config_names: list[str], settings: Settings) -> Settings:
    directory = get_run_directory(config_names, settings)
    run_name = settings.get("wandb_run_name") or directory.name
    return settings | {"out_dir": str(directory), "wandb_run_name": run_name}


def get_run_directory(config_names: list[str], settings: Settings) -> Path:
    stems = "-".join(Path(name).stem for name in config_names) or "run"
    default = f"out/{stems}-seed{settings.get('seed', Config.seed)}"
    directory = Path(settings.get("out_dir") or default).expanduser()
    if "WANDB_SWEEP_ID" in os.environ:  # all trials of `wandb agent` share one command
        return directory / os.environ.get("WANDB_RUN_ID", "")
    return directory


@functools.cache
def list_masked_arms() -> list[str]:
    """Return the control, and each packaged config that adds a mechanism to it from scratch."""
    configs = {}
    for name, path in PACKAGED_CONFIGS.items():
        settings = read_config_file(path, set())
        if settings.get("doc_mask") and "init_from" not in settings:
            configs[name] = Config(**settings)
    arms = [name for name, cfg in configs.items() if get_mechanisms(cfg)]
    return [CONTROL, *sorted(arms, key=lambda name: get_arm_sort_key(configs[name]))]


def read_config_files(names: list[str]) -> Settings:
    settings: Settings = {}
    visited: set[Path] = set()
    for name in names:
        settings |= read_config_file(find_config_file(name), visited)
    return settings


def find_config_file(name: str, child: Path | None = None) -> Path:
    """Search beside the `child` that extends `name`, or in the working directory; then config/."""
    directory = child.parent if child else Path()
    packaged = PACKAGED_CONFIGS.get(name.removesuffix(".py"))
    for path in (directory / name, directory / f"{name}.py", packaged):
        if path and path.is_file() and not (child and path.samefile(child)):
            return path
    if "=" in name:
        raise UserError(f"'{name}' is not a config file; a flag is written --{name.lstrip('-')}")
    hint = format_suggestion(Path(name).stem, PACKAGED_CONFIGS)
    raise UserError(f"no config file '{name}'; {hint}")


def read_config_file(path: Path, visited: set[Path]) -> Settings:
    """Return the settings in `path` over those of the files that it extends, unless `visited`."""
    if path.suffix == ".json":
        raise UserError(f"{path} must be a run's config.json, and precede any other config file")
    if path.resolve() in visited:
        return {}
    visited.add(path.resolve())
    namespace: dict[str, Any] = {"__file__": str(path)}
    try:
        exec(compile(path.read_bytes(), path, "exec"), namespace)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None
    values = {
        name: value
        for name, value in namespace.items()
        if not name.startswith("_")
        and not isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type)
    }
    parents = values.pop("extends", None) or []
    inherited: Settings = {}
    for parent in parents if isinstance(parents, list | tuple) else [parents]:
        inherited |= read_config_file(find_config_file(str(parent), path), visited)
    return inherited | validate_fields(Config, values, str(path))
