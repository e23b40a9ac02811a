"""A command's flags and --help, derived from a dataclass whose fields have a comment each."""

import dataclasses
import inspect
import re
import sys
import textwrap
from collections.abc import Iterable
from typing import Annotated, Any

from common.errors import UserError, format_suggestion

import pydantic

Positive = pydantic.PositiveInt
Count = pydantic.NonNegativeInt
NonNegative = pydantic.NonNegativeFloat
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**32)]


def parse_options[T](cls: type[T], argv: list[str]) -> tuple[list[str], T]:
    """Return the positional arguments in `argv`, and the dataclass `cls` filled from its flags."""
    positional_args, flags = split_arguments(cls, argv)
    return positional_args, cls(**validate_fields(cls, flags))


def parse_known_options[T](cls: type[T], argv: list[str]) -> tuple[list[str], T, dict[str, str]]:
    """Parse like `parse_options`, and also return the unknown flags, to pass on to train.py."""
    positional_args, flags = split_arguments(cls, argv)
    known_flags = {name: flags.pop(name) for name in list(flags) if name in cls.__annotations__}
    return positional_args, cls(**validate_fields(cls, known_flags)), flags


def reject_flags(options: Any, names: Iterable[str], reason: str) -> None:
    """Raise if any of the flags `names`, which would have no effect, is set in `options`."""
    for name in names:
        if (value := getattr(options, name)) != getattr(type(options), name):
            raise UserError(f"--{name}={value} {reason}")


def split_arguments(cls: type, argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return positional arguments and flags: `--name=value`, `--name value` or a bare `--name`."""
    if "--help" in argv or "-h" in argv:
        print(format_help(cls))
        sys.exit(0)
    boolean_flags = {f.name for f in dataclasses.fields(cls) if f.type in (bool, bool | None)}
    positional_args, flags, remaining = [], {}, list(argv)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--"):
            positional_args.append(argument)
            continue
        name, equals_sign, value = argument[2:].partition("=")
        name = name.replace("-", "_")
        if not equals_sign and name in boolean_flags:
            has_value = remaining and remaining[0].lower() in ("true", "false")
            value = remaining.pop(0) if has_value else "true"
        elif not equals_sign:
            if not remaining or remaining[0].startswith("--"):
                raise UserError(f"{argument} needs a value: write {argument}=VALUE")
            value = remaining.pop(0)
        flags[name] = value
    return positional_args, flags


def validate_fields(
    cls: type, values: dict[str, Any], origin: str = "the command line"
) -> dict[str, Any]:
    """Convert each of `values` to the type of its field in `cls`. Errors name `origin`."""
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls)}
    config = pydantic.ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
    validated = {}
    for name, value in values.items():
        if name not in types:
            raise UserError(f"unknown field '{name}' in {origin}; {format_suggestion(name, types)}")
        try:
            adapter = pydantic.TypeAdapter(types[name], config=config)
            validated[name] = adapter.validate_python(value)
        except pydantic.ValidationError as error:
            raise UserError(f"{name}={value!r} in {origin}: {error.errors()[0]['msg']}") from None
    return validated


def format_help(cls: type) -> str:
    """Return the docstring of `cls`, then each field's default and the comment on its line."""
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    sections: dict[str, list[str]] = {"": []}
    for base in reversed(cls.__mro__[:-1]):
        section = sections[""]
        for line in inspect.getsource(base).splitlines():
            if heading := re.fullmatch(r"    # (.*)", line):
                section = sections.setdefault(heading[1], [])
            elif field := re.fullmatch(r"    (\w+): .*  # (?!type:)(.*)", line):
                section.append(format_flag_help(field[1], defaults[field[1]], field[2]))
    blocks = ["\n".join([heading, *lines]).strip("\n") for heading, lines in sections.items()]
    return "\n\n".join([inspect.getdoc(cls) or "", *filter(None, blocks)])


def format_flag_help(name: str, default: object, comment: str) -> str:
    flag = f"  --{name}={'' if default is None else default}".ljust(35) + " "
    return textwrap.fill(comment, 100, initial_indent=flag, subsequent_indent=" " * 36)
