"""Declare options, as fields of a frozen dataclass with a line of help each, and check their values."""

import dataclasses
import operator
from typing import Any

from graphcomp._errors import GraphcompError


def option(default: Any, help: str) -> Any:
    """A keyword of `Engine.from_pretrained`, which is also a flag of the commands."""
    return dataclasses.field(default=default, metadata={"help": help})


def whole(name: str, value: object, least: int, most: int) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = least - 1
    if isinstance(value, bool) or not least <= number <= most:
        raise GraphcompError(f"{name} must be a whole number from {least} to {most:,}, got {value!r:.60}.")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise GraphcompError(f"{name} must be True or False, got {value!r:.60}.")
    return value
