"""Paths to the values that a trace read, such as `function.__self__._modules['norm'].eps`.

A path is data, so it can be stored and printed. It can be followed step by step, or turned into Python
text where every microsecond counts.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphcomp._guards import describe
from graphcomp._torch import core

# ("root", name), ("attr", name), ("item", key), ("call", text with {} for the value), ("is", path),
# or ("distinct", paths), which counts the different objects among the value and those.
Step = tuple[str, Any]
Path = tuple[Step, ...]

CALL_ROOTS = ("args", "kwargs", "context")  # new in every call; `function`, `held` and `modules` last


def _hooks_with_kwargs(module: torch.nn.Module) -> list[bool]:
    """By position, because the number that names a hook differs between processes."""
    return [
        key in getattr(module, f"{hooks}_with_kwargs")
        for hooks in core.FORWARD_HOOKS
        for key in getattr(module, hooks)
    ]


SCOPE = {
    "modules": sys.modules,
    "describe": describe.describe,
    "kind": describe.kind,
    "keys": describe.keys,
    "shadows": describe.shadows,
    "hooks_with_kwargs": _hooks_with_kwargs,
    "fields": dataclasses.fields,
    "torch": torch,
    "PLAIN_TENSORS": describe.PLAIN_TENSORS,
}


class Missing:
    """Stands for the value at a path that leads nowhere."""


def is_per_call(path: Path) -> bool:
    return path[0][1] in CALL_ROOTS or (path[-1][0] == "is" and is_per_call(path[-1][1]))


def text(path: Path) -> str:
    result = ""
    for kind, operand in path:
        if kind == "root":
            result = operand
        elif kind == "attr":
            result = f"{result}.{operand}" if operand.isidentifier() else f"getattr({result}, {operand!r})"
        elif kind == "item":
            result = f"{result}[{operand!r}]"
        elif kind == "call":
            result = operand.replace("{}", result, 1)
        elif kind == "distinct":
            result = f"len(set(map(id, ({', '.join([result, *map(text, operand)])}))))"
        else:
            result = f"({result} is {text(operand)})"
    return result


def words(path: Path, function: Any = None) -> str:
    """The path as its author would write it. Arguments get the names that `function` has for them."""
    if path[-1][0] == "distinct":
        return "the number of different objects that it compares with `is`"
    result = text(path).replace("function.__self__", "self")
    result = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", result)
    result = re.sub(r"(?<![\w.])kwargs\['(\w+)'\]", r"\1", result)
    result = re.sub(r"(?<![\w.])args\[(\d+)\]", lambda found: _argument(function, int(found[1])), result)
    return re.sub(r"modules\['([^']*)'\]", r"\1", result)


def _argument(function: Any, position: int) -> str:
    parameters = inspect.signature(function).parameters.values() if function is not None else ()
    for index, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return f"{parameter.name}[{position - index}]"
        if index == position and parameter.kind < parameter.VAR_POSITIONAL:
            return parameter.name
    return f"args[{position}]"


def named_values(function: types.FunctionType) -> dict[str, Any]:
    """The closure cells and globals that `function` names."""
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned yet
            cells[name] = cell.cell_contents
    names = describe.global_names(function.__code__)
    return {name: function.__globals__[name] for name in names if name in function.__globals__} | cells


def named_path(function_path: Path, function: types.FunctionType, name: str) -> Path:
    """The path to a closure cell or global of a function."""
    if name in (cells := function.__code__.co_freevars):
        return *function_path, ("attr", "__closure__"), ("item", cells.index(name)), ("attr", "cell_contents")
    return *function_path, ("attr", "__globals__"), ("item", name)


@functools.lru_cache(maxsize=4096)
def stepper(kind: str, operand: Any) -> Callable[[Any], Any]:
    return eval(f"lambda value: {text((('root', 'value'), (kind, operand)))}", SCOPE)


def reader(*groups: Sequence[Path]) -> Callable[..., tuple[tuple[Any, ...], ...]]:
    """A function from the roots to a tuple for each group. It raises if a path leads nowhere."""
    tuples = ("(" + "".join(f"{text(path)}, " for path in paths) + "), " for paths in groups)
    return eval(f"lambda function, held, args, kwargs, context: ({''.join(tuples)})", SCOPE)


class Values:
    """Follows paths from given roots, and each shared prefix only once."""

    def __init__(self, **roots: Any) -> None:
        self.known: dict[Path, Any] = {(("root", name),): root for name, root in roots.items()}
        self.known[(("root", "modules"),)] = sys.modules

    def __getitem__(self, path: Path) -> Any:
        if path not in self.known:
            self.known[path] = self._follow(self[path[:-1]], *path[-1])
        return self.known[path]

    def words(self, path: Path) -> str:
        return words(path, self.known.get((("root", "function"),)))

    def _follow(self, value: Any, kind: str, operand: Any) -> Any:
        if value is Missing:
            return Missing
        if kind == "is":
            return value is self[operand]
        if kind == "distinct":
            return len({id(value), *(id(self[other]) for other in operand)})
        try:
            if kind == "item":
                # An earlier process may have traced code that imports a module when it runs.
                return importlib.import_module(operand) if value is sys.modules else value[operand]
            return getattr(value, operand) if kind == "attr" else stepper(kind, operand)(value)
        except Exception:  # the object is no longer what the trace saw, and can fail in any way
            return Missing
