"""Add guards for what a trace depends on but Dynamo does not report.

Dynamo assumes that classes never change, and leaves failed lookups unguarded. The names in the traced
bytecode limit what must be added: code that never names `requires_grad` cannot depend on it.
"""

import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphcomp import _lines
from graphcomp._guards import describe, identity
from graphcomp._guards.classes import Classes
from graphcomp._guards.folded import Folded
from graphcomp._guards.guards import KIND, SHADOWS, VALUE
from graphcomp._guards.paths import Path, Values, named_path, named_values

_TORCH: Path = (("root", "modules"), ("item", "torch"))
_ENVIRON: Path = (("root", "modules"), ("item", "os"), ("attr", "environ"))


def tests(tested: list[Path], code: set[types.CodeType], values: Values) -> Iterator[Path]:
    subjects = {path[:-1]: values[path[:-1]] for path in tested}
    theirs = {each for each in code if not _lines.is_library(each.co_filename)}
    names = {name for each in theirs for name in each.co_names}
    yield from _unreported(tested, code, theirs, Folded(subjects, code, values), values)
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


def _unreported(
    tested: list[Path], code: set[types.CodeType], theirs: set[types.CodeType], folded: Folded, values: Values
) -> Iterator[Path]:
    """What classes and functions hold. That can be more classes and functions, so it goes in rounds."""
    cells = {id(value) for value in values.known.values() if type(value) is types.CellType}
    classes, seen = Classes(tested, code, theirs, folded, values), set()
    found = tested
    while found:
        members = list(classes.tests(found))
        functions = [path[:-1] for path in (*found, *members) if path[-1] == VALUE]
        found = list(members)
        for path in functions:
            function = values[path]
            if type(function) is types.FunctionType and function.__code__ in code and function not in seen:
                seen.add(function)
                found += _closure(function, path, cells, folded)
                found += _surroundings(function, path, folded) if function.__code__ in theirs else ()
        yield from found


def _closure(function: types.FunctionType, path: Path, cells: set[int], folded: Folded) -> Iterator[Path]:
    """A traced function's cells, but for known `cells`. Behind `super()`, torch 2.11 reports none."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__" and id(cell) not in cells:
            cells.add(id(cell))
            yield from folded.tests(named_path(path, function, name))


def _surroundings(function: types.FunctionType, path: Path, folded: Folded) -> Iterator[Path]:
    """A function's defaults, the builtins that a global could hide, and aliases such as `Tensor.cos`."""
    defaults: dict[str, Iterable[Any]] = {
        "__defaults__": range(len(function.__defaults__ or ())),
        "__kwdefaults__": function.__kwdefaults__ or (),
    }
    for name, keys in defaults.items():
        for key in keys:
            yield from folded.tests((*path, ("attr", name), ("item", key)))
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
