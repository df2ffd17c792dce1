"""Checks of what users hand to constructors."""

import math

import torch

from graphcomp._errors import GraphcompError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)  # what our ops compute in


def whole_number(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise GraphcompError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return value


def positive_number(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise GraphcompError(f"{name} must be a positive, finite number, got {value!r}.")
    return float(value)
