"""The names and order of the experiment's arms, derived from the mechanisms in model.py."""

from typing import Any, get_args

from config.schema import MECHANISM_FIELDS
from model import GPTConfig

CONTROL = "baseline_doc_mask"
MECHANISM_ALIASES = {"override_blocks=1": "override_first_block"}


def get_mechanisms(config: GPTConfig) -> dict[str, Any]:
    """Return the mechanism fields that `config` enables, with their values."""
    values = {field: getattr(config, field) for field in MECHANISM_FIELDS}
    return {field: value for field, value in values.items() if value != getattr(GPTConfig, field)}


def get_choices(field: str) -> tuple[Any, ...]:
    return get_args(GPTConfig.__annotations__[field])


def format_mechanism(field: str, value: Any) -> str:
    """Name a boolean mechanism by its field, a Literal by its value, and any other by both."""
    if value is True:
        return field
    if value in get_choices(field) and isinstance(value, str):
        return value
    return MECHANISM_ALIASES.get(name := f"{field}={value}", name)


def get_arm_name(config: GPTConfig, pretrained: bool = False) -> str:
    name = "+".join(format_mechanism(*item) for item in get_mechanisms(config).items())
    if name and not config.doc_mask:
        name += "_no_mask"
    if pretrained:
        return f"pretrained_{name or 'baseline'}"
    return name or (CONTROL if config.doc_mask else "baseline")


def get_arm_sort_key(config: GPTConfig) -> list[tuple[int, int]]:
    """Return a key that sorts arms as model.py declares them, with the baselines first."""
    sort_key = []
    for field, value in get_mechanisms(config).items():
        choices = get_choices(field)
        choice_index = choices.index(value) if value in choices else 0
        sort_key.append((MECHANISM_FIELDS.index(field), choice_index))
    return sort_key
