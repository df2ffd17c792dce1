"""Tests for what a trace depends on, but Dynamo does not report.

It takes classes for fixed, and says nothing of what it looked for and did not find. Some of that is told
from the traced code itself: code that never names `requires_grad` cannot depend on it.
"""

import dis
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch

from graphcomp._tracing import describe, lines
from graphcomp._tracing.guards import KIND, SHADOWS, TYPE, VALUE
from graphcomp._tracing.paths import Path, Values, is_per_call

_TORCH: Path = (("root", "modules"), ("item", "torch"))
_ENVIRON: Path = (("root", "modules"), ("item", "os"), ("attr", "environ"))


def tests(tested: list[Path], code: set[types.CodeType], values: Values) -> Iterator[Path]:
    subjects = {path[:-1]: values[path[:-1]] for path in tested}
    theirs = {each for each in code if not lines.is_library(each.co_filename)}
    names = {name for each in theirs for name in each.co_names}
    methods = list(_classes([path[:-1] for path in tested if path[-1] in (KIND, VALUE)], code, values))
    yield from methods
    functions = {
        values[path[:-1]]: path[:-1]
        for path in (*methods, *tested)
        if type(values[path[:-1]]) is types.FunctionType
    }
    for function, path in functions.items():
        if function.__code__ in theirs:
            yield from _surroundings(function, path)
    yield from _overrides(list(subjects))
    yield from _environment(theirs)
    if "is_grad_enabled" in names:
        yield *_TORCH, ("call", "{}.is_grad_enabled()")
    for path, value in subjects.items():
        if isinstance(value, torch.nn.Module):
            yield *path, SHADOWS
        elif isinstance(value, torch.Tensor):
            yield from ((*path, ("attr", name)) for name in sorted(names & {"requires_grad", "is_leaf"}))
            if "Parameter" in names:
                yield *path, KIND
    if any(map(_compares_identity, theirs)):
        objects = [path for path, value in subjects.items() if len(path) > 1 and _has_identity(value)]
        for is_call in (False, True):
            if len(group := [path for path in objects if is_per_call(path) == is_call]) > 1:
                yield *group[0], ("distinct", tuple(group[1:]))


def _classes(subjects: list[Path], code: set[types.CodeType], values: Values) -> Iterator[Path]:
    """The methods that were traced."""
    classes: dict[type, Path] = {}
    for path in subjects:
        value = values[path]
        classes.setdefault(*((value, path) if isinstance(value, type) else (type(value), (*path, TYPE))))
    for cls, route in classes.items():
        if issubclass(cls, torch.nn.Module):
            yield *route, ("attr", "__call__"), VALUE
        for depth, base in enumerate(cls.__mro__):
            for name, member in vars(base).items():
                if (function := describe.function_in(member)) and function.__code__ in code:
                    yield *route, ("attr", name), VALUE
                    if depth:  # it may have been reached through `super()`
                        yield *route, ("attr", "__mro__"), ("item", depth), ("attr", name), VALUE


def _surroundings(function: types.FunctionType, path: Path) -> Iterator[Path]:
    """A function's defaults, the builtins that a global could hide, and aliases such as `Tensor.cos`."""
    defaults: dict[str, dict[Any, Any]] = {
        "__defaults__": dict(enumerate(function.__defaults__ or ())),
        "__kwdefaults__": function.__kwdefaults__ or {},
    }
    for name, given in defaults.items():
        constants = (key for key, value in given.items() if describe.is_constant(value))
        yield from ((*path, ("attr", name), ("item", key), VALUE) for key in constants)
    for name in describe.global_names(function.__code__):
        if name not in function.__globals__:
            yield *path, ("attr", "__globals__"), ("call", f"({name!r} in {{}})")
        elif isinstance(function.__globals__[name], types.MethodDescriptorType | types.WrapperDescriptorType):
            yield *path, ("attr", "__globals__"), ("item", name), VALUE


def _overrides(subjects: list[Path]) -> Iterator[Path]:
    """What a class inherited, it may later define for itself."""
    for path in subjects:
        for at, step in enumerate(path[:-3]):
            if step == ("attr", "__mro__") and path[at + 2] == ("attr", "__dict__"):
                is_own = ("call", f"({path[at + 3][1]!r} in {{}}.__dict__)")
                yield from ((*path[: at + 1], ("item", depth), is_own) for depth in range(path[at + 1][1]))


def _environment(code: set[types.CodeType]) -> Iterator[Path]:
    """A variable that was unset leaves no mark. So every name in code that reads one is checked."""
    for each in code:
        if {"environ", "getenv"} & set(each.co_names):
            words = [word for word in each.co_consts if isinstance(word, str) and word.isidentifier()]
            yield from ((*_ENVIRON, ("call", f"{{}}.get({word!r})"), VALUE) for word in words)


def _compares_identity(code: types.CodeType) -> bool:
    """Whether it has an `is` other than `is None` and the like."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(second.opname == "IS_OP" and first.opname != "LOAD_CONST" for first, second in pairs)


def _has_identity(value: object) -> bool:
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return True
    return (
        hasattr(value, "__dict__") and not callable(value) and not isinstance(value, dict | types.ModuleType)
    )
