"""Tests for what a trace depends on, but Dynamo does not report.

It takes classes for fixed, and says nothing of what it looked for and did not find. Some of that is told
from the traced code itself: code that never names `requires_grad` cannot depend on it.
"""

import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphcomp._tracing import classes, describe, identity, lines
from graphcomp._tracing.guards import KIND, SHADOWS, VALUE
from graphcomp._tracing.paths import Missing, Path, Values, named_path, named_values

_TORCH: Path = (("root", "modules"), ("item", "torch"))
_ENVIRON: Path = (("root", "modules"), ("item", "os"), ("attr", "environ"))


def tests(tested: list[Path], code: set[types.CodeType], values: Values) -> Iterator[Path]:
    subjects = {path[:-1]: values[path[:-1]] for path in tested}
    theirs = {each for each in code if not lines.is_library(each.co_filename)}
    names = {name for each in theirs for name in each.co_names}
    members = list(classes.tests(tested, code, theirs, values))
    cells = {id(value) for value in values.known.values() if type(value) is types.CellType}
    while found := [test for path in members for test in _closure(path[:-1], code, cells, values)]:
        members += [*found, *classes.tests(found, code, theirs, values)]
    yield from members
    functions = {
        values[path[:-1]]: path[:-1]
        for path in (*members, *tested)
        if type(values[path[:-1]]) is types.FunctionType
    }
    for function, path in functions.items():
        if function.__code__ in theirs:
            yield from _surroundings(function, path)
    yield from _overrides(list(subjects))
    yield from _environment(theirs, subjects.values())
    if "is_grad_enabled" in names:
        yield *_TORCH, ("call", "{}.is_grad_enabled()")
    for path, value in subjects.items():
        yield from _aliases(value, path, names)
        if isinstance(value, torch.nn.Module):
            yield *path, SHADOWS
        elif isinstance(value, torch.Tensor):
            yield from ((*path, ("attr", name)) for name in sorted(names & {"requires_grad", "is_leaf"}))
            if "Parameter" in names:
                yield *path, KIND
    yield from identity.tests(subjects, theirs, values)


def _closure(path: Path, code: set[types.CodeType], cells: set[int], values: Values) -> Iterator[Path]:
    """A traced method's cells, but for known `cells`. Behind `super()`, torch 2.11 reports none."""
    if type(function := values[path]) is not types.FunctionType or function.__code__ not in code:
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if id(cell) not in cells and name != "__class__":
            cells.add(id(cell))
            value = values[route := named_path(path, function, name)]
            is_traced = type(value) is types.FunctionType and value.__code__ in code
            if is_traced or describe.is_literal(value) or (isinstance(value, type) and value is not Missing):
                yield *route, VALUE


def _surroundings(function: types.FunctionType, path: Path) -> Iterator[Path]:
    """A function's defaults, the builtins that a global could hide, and aliases such as `Tensor.cos`."""
    defaults: dict[str, dict[Any, Any]] = {
        "__defaults__": dict(enumerate(function.__defaults__ or ())),
        "__kwdefaults__": function.__kwdefaults__ or {},
    }
    for name, given in defaults.items():
        constants = (key for key, value in given.items() if describe.is_literal(value))
        yield from ((*path, ("attr", name), ("item", key), VALUE) for key in constants)
    for name in describe.global_names(function.__code__):
        if name not in function.__globals__:
            yield *path, ("attr", "__globals__"), ("call", f"({name!r} in {{}})")
    for name, value in named_values(function).items():
        if isinstance(value, describe.C_METHODS):
            yield *named_path(path, function, name), VALUE


def _aliases(holder: Any, path: Path, names: set[str]) -> Iterator[Path]:
    """Aliases such as `Tensor.cos` among an object's items, or among the attributes that the code names."""
    kind, members = "item", {}
    if isinstance(holder, dict):
        members = holder
    elif isinstance(holder, list | tuple):
        members = dict(enumerate(holder))
    elif type(own := getattr(holder, "__dict__", None)) is dict:
        kind, members = "attr", {name: own[name] for name in sorted(names & own.keys())}
    for key, member in members.items():
        if isinstance(member, describe.C_METHODS) and type(key) in (str, int):
            yield *path, (kind, key), VALUE


def _overrides(subjects: list[Path]) -> Iterator[Path]:
    """What a class inherited, it may later define for itself."""
    for path in subjects:
        for at, step in enumerate(path[:-3]):
            if step == ("attr", "__mro__") and path[at + 2] == ("attr", "__dict__"):
                is_own = ("call", f"({path[at + 3][1]!r} in {{}}.__dict__)")
                yield from ((*path[: at + 1], ("item", depth), is_own) for depth in range(path[at + 1][1]))


def _environment(code: set[types.CodeType], read: Iterable[Any]) -> Iterator[Path]:
    """A variable that was unset leaves no mark. So every name in code that reads one is checked."""
    readers = {each for each in code if {"environ", "getenv"} & set(each.co_names)}
    words = {word for each in readers for word in each.co_consts if type(word) is str}
    if readers:  # and those that it may have been handed
        handed = (*read, *(word for each in code for word in each.co_consts))
        words |= {word for word in handed if type(word) is str and word.isupper()}
    for word in sorted(filter(str.isidentifier, words)):
        yield *_ENVIRON, ("call", f"{{}}.get({word!r})"), VALUE
