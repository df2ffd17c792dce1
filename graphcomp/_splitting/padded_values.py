"""Track what the padded rows of each tensor hold, so as to tell whether an op could fail on them.

Inputs are padded with copies of their last row, so a padded index is as valid as a real one until something
makes the padding differ. After that it is valid only if its range is known, and fits what it indexes.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp import _split_op
from graphcomp._splitting import effects
from graphcomp._torch import core
from graphcomp._tracing.shapes import Size


class Holds(enum.IntEnum):
    COPIES = 0  # of a real row
    INDICES = 1  # such as the argmax of anything
    ANYTHING = 2
    STATE = 3  # the buffer does not grow with the tokens: they are real data, seen through a longer slice


@dataclass(frozen=True)
class PaddedValues:
    kind: Holds = Holds.COPIES
    ends: frozenset[Size] = frozenset()  # indices are in the `range` of one of these

    def __or__(self, other: "PaddedValues") -> "PaddedValues":
        return PaddedValues(max(self.kind, other.kind), self.ends | other.ends)


COPIES, ANYTHING, STATE = PaddedValues(), PaddedValues(Holds.ANYTHING), PaddedValues(Holds.STATE)

_GIVE_INDICES = ("argmax", "argmin", "topk", "sort", "max", "min")
_KEEP_VALUES = ("clone", "_unsafe_view", "_to_copy", "cat", "stack", "repeat")
_INTEGER_DIVISIONS = ("floor_divide", "div", "remainder", "fmod")


def after(node: fx.Node, given: PaddedValues, result: Tensor, expr: Callable[[Any], Size]) -> PaddedValues:
    """What the padded rows of an op's result hold, if those of its inputs hold `given`."""
    name = effects.name_of(node).removesuffix("_")
    if "empty" in name or torch.Tag.nondeterministic_seeded in node.target.tags:  # type: ignore[union-attr]
        return ANYTHING
    if name in _split_op.inlined:  # it may skip the padding
        return ANYTHING
    if given.kind == Holds.COPIES and name != "arange":
        return COPIES
    if result.dtype not in (torch.int32, torch.int64):
        return ANYTHING
    if given.kind == Holds.INDICES and name in _KEEP_VALUES:
        return given
    named = _arguments(node)
    if given.kind == Holds.INDICES and name == "add" and _is_natural(named["other"]) and named["alpha"] == 1:
        return PaddedValues(Holds.INDICES, frozenset(_plus(end, named["other"]) for end in given.ends))
    end = _end(name, named, given)
    return ANYTHING if end is None else PaddedValues(Holds.INDICES, frozenset([expr(end)]))


def _end(name: str, named: dict[str, Any], given: PaddedValues) -> Any:
    """The end of a range from zero that holds an op's integers, whatever it is given."""
    if name == "arange" and _is_natural(named.get("start", 0)) and _is_natural(named.get("step", 1)):
        return None if isinstance(named["end"], float) else named["end"]
    if name in _GIVE_INDICES and named["self"].is_floating_point():
        return named["self"].shape[named["dim"]]
    if name == "remainder" and _is_natural(named["other"]):
        return named["other"]
    if name in ("clamp", "clamp_max") and _is_natural(named["max"]):
        floor = named.get("min")
        if _is_natural(floor) or (floor is None and given.kind == Holds.INDICES):
            return named["max"] + 1
    return None


def _plus(size: Size, number: int) -> Size:
    return size + number if isinstance(size, int) else f"({size}) + {number}"


def checked_operands(node: fx.Node) -> list[tuple[Tensor, Any]]:
    """The tensors that make an op fail unless they hold valid values. An index comes with its length."""
    if not isinstance(node.target, core.Op):
        return []
    name, named = effects.name_of(node).removesuffix("_"), _arguments(node)
    checked: list[tuple[Any, Any]]
    if name == "embedding":
        checked = [(named["indices"], named["weight"].shape[0])]
    elif name in ("index", "_unsafe_index", "index_put"):
        checked = list(zip(named["indices"], named["self"].shape, strict=False))
    elif "::" not in name and {"self", "dim", "index"} <= named.keys() and named["self"].dim():
        checked = [(named["index"], named["self"].shape[named["dim"]])]
    elif name in _INTEGER_DIVISIONS and not any(t.is_floating_point() for t in effects.tensors_of(node)):
        checked = [(node.args[1:2], None)]
    elif name == "all" and all(effects.name_of(user) == "_assert_async" for user in node.users):
        checked = [_asserted(node.args[0])]
    elif name in ("bernoulli", "normal"):
        checked = [(named.get("std", named.get("p", named.get("self"))), None)]
    else:
        checked = [(named.get("index"), None), (named.get("indices"), None)]
    return [(tensor, length) for value, length in checked for tensor in effects.tensors_of(value)]


def _asserted(valid: Any) -> tuple[Any, Any]:
    """`index == index.clamp(0, length - 1)` checks an index. Any other claim holds only for copies."""
    if effects.name_of(valid) == "eq" and isinstance(clamp := valid.args[1], fx.Node):
        is_index = effects.name_of(clamp) == "clamp" and not effects.value_of(clamp).is_floating_point()
        if is_index and len(clamp.args) == 3 and clamp.args[:2] == (valid.args[0], 0):
            return valid.args[0], effects.value_of(clamp.args[2]) + 1
    return valid, None


def _arguments(node: fx.Node) -> dict[str, Any]:
    named = core.named_arguments(node.target, node.args, node.kwargs)
    return {name: effects.value_of(value) for name, value in named.items()}


def _is_natural(value: Any) -> bool:
    return type(value) is int and value >= 0
