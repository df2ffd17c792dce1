"""Guards on object identity: which of the objects that a trace read are the same, and which are not.

Dynamo decides `is`, `in` and `==` between objects while it traces, and then guards only their types.
`parameters()` and `children()` rest on that too, since they skip what they have seen.
"""

import dis
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch

from graphcomp._guards import describe
from graphcomp._guards.paths import Path, Values, is_per_call, stepper


def tests(subjects: dict[Path, Any], code: set[types.CodeType], values: Values) -> Iterator[Path]:
    """Those that were the same must stay so, and the rest must stay apart."""
    objects = {path: value for path, value in subjects.items() if len(path) > 1 and _has_identity(value)}
    persistent = {path: value for path, value in objects.items() if _persists(path, values)}
    # Persistent objects are checked anyway. A call's own cost time in every call, so they need a reason.
    is_compared = any(map(_compares_identity, code))
    kinds = {type(value) for value in persistent.values()}.difference(describe.PLAIN_TENSORS)
    given = {
        path: value
        for path, value in objects.items()
        if is_per_call(path) and (is_compared or type(value) in kinds or isinstance(value, torch.nn.Module))
    }
    first: dict[int, Path] = {}
    for path, value in (persistent | given).items():
        if (earlier := first.setdefault(id(value), path)) is not path:
            yield *path, ("is", earlier)
    older = [path for path in first.values() if path in persistent]
    newer = [path for path in first.values() if path in given]
    for group in (older, newer and newer + older):
        if len(group) > 1:
            yield *group[0], ("distinct", tuple(group[1:]))


def covers(path: Path, values: Values) -> bool:
    """Whether `tests` compares the module at `path` with all the others."""
    return len(path) > 1 and (is_per_call(path) or _persists(path, values))


def _persists(path: Path, values: Values) -> bool:
    """A step that makes a new object each time would force a full guard check in every call."""
    steps = (at for at in range(1, len(path)) if path[at][0] == "call" or at == len(path) - 1)
    return not is_per_call(path) and all(
        stepper(*path[at])(values[path[:at]]) is values[path[: at + 1]] for at in steps
    )


def _compares_identity(code: types.CodeType) -> bool:
    """Whether it calls `id`, or has an `is` other than `is None` and the like."""
    return any(
        (second.opname == "IS_OP" and first.opname != "LOAD_CONST")
        or (second.opname, second.argval) == ("LOAD_GLOBAL", "id")
        for first, second in itertools.pairwise(dis.get_instructions(code))
    )


def _has_identity(value: object) -> bool:
    if isinstance(value, torch.Tensor | torch.nn.Module) or type(value) is object:
        return True
    if callable(value) or isinstance(value, dict | tuple | types.ModuleType) or describe.is_constant(value):
        return False
    return hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
