"""Tests on the classes that a trace met, which Dynamo takes for fixed.

A class's description covers which methods it has. What the trace used of them, and of its constants, is
tested here. Other data on a class is left alone: Python and libraries keep caches and counters there.
"""

import dataclasses
import dis
import itertools
import types
from collections.abc import Iterator

import torch

from graphcomp._tracing import describe
from graphcomp._tracing.guards import KIND, LENGTH, TYPE, VALUE
from graphcomp._tracing.paths import Path, Values, is_per_call


def tests(
    tested: list[Path], code: set[types.CodeType], theirs: set[types.CodeType], values: Values
) -> Iterator[Path]:
    """`code` is all that was traced, and `theirs` the part of it that is no library's."""
    routes: dict[type, Path] = {}
    in_hand = set()  # the code held the class itself, and not only an instance
    for path in (path[:-1] for path in tested if path[-1] in (KIND, VALUE)):
        value = values[path]
        if isinstance(value, type):
            in_hand.add(value)
            routes.setdefault(value, path)
        routes.setdefault(type(value), (*path, TYPE))
    names = _names(tested, theirs, values)
    for cls, route in routes.items():
        if is_per_call(route) and describe.own_bases(cls) and describe.is_importable(cls):
            # By this route it is watched with the globals, and is not described anew in every call.
            steps = (("attr", name) for name in cls.__qualname__.split("."))
            by_name: Path = (("root", "modules"), ("item", cls.__module__), *steps)
            yield *route, ("is", by_name)
            route = by_name
        yield from _methods(cls, route, code)
        if describe.own_bases(cls):
            yield from _members(cls, route, names, any_name=cls in in_hand and "getattr" in names)
            yield from _factories(cls, route, code)


def _methods(cls: type, route: Path, code: set[types.CodeType]) -> Iterator[Path]:
    """The methods that were traced."""
    if issubclass(cls, torch.nn.Module):
        yield *route, ("attr", "__call__"), VALUE
    for depth, base in enumerate(cls.__mro__):
        for name, member in vars(base).items():
            if (function := describe.function_in(member)) and function.__code__ in code:
                yield *route, ("attr", name), VALUE
                if depth:  # it may have been reached through `super()`
                    yield *_base(route, depth), ("attr", name), VALUE


def _members(cls: type, route: Path, names: set[str], any_name: bool) -> Iterator[Path]:
    """Which methods there are, and the constants that the code may have read."""
    yield *route, VALUE
    seen = set()
    for base in describe.own_bases(cls):
        owner = _base(route, cls.__mro__.index(base))
        # This always holds. But a watch notes the length on the way, and so notices a new member.
        yield *owner, ("attr", "__dict__"), LENGTH, KIND
        for name, member in vars(base).items():
            if (name in names or (any_name and not name.startswith("_"))) and describe.is_literal(member):
                yield *(owner if name in seen else route), ("attr", name), VALUE
            seen.add(name)


def _factories(cls: type, route: Path, code: set[types.CodeType]) -> Iterator[Path]:
    """What fills the fields of a dataclass that the trace built."""
    constructor = describe.function_in(cls.__init__)  # type: ignore[misc]
    if dataclasses.is_dataclass(cls) and constructor and constructor.__code__ in code:
        for field in dataclasses.fields(cls):
            if isinstance(field.default_factory, type | types.FunctionType):
                place = ("attr", "__dataclass_fields__"), ("item", field.name), ("attr", "default_factory")
                yield *route, *place, VALUE


def _names(tested: list[Path], code: set[types.CodeType], values: Values) -> set[str]:
    """The names that `code` may have looked up on a class, with no word from Dynamo."""
    reported = {path[-2][1] for path in tested if path[-2][0] != "call"}
    names = {word for path in tested if path[-1] == VALUE and type(word := values[path[:-1]]) is str}
    for each in code:
        for before, op in itertools.pairwise(dis.get_instructions(each)):
            # `self.count` may hide a counter of instances, which must not cost a trace when it moves on.
            if type(op.argval) is str and not (before.argval == "self" and op.argval in reported):
                names.add(op.argval)
        names.update(
            word for item in each.co_consts if type(item) is tuple for word in item if type(word) is str
        )
    return names - {"__module__"}  # every class has one, and its description gives it


def _base(route: Path, depth: int) -> Path:
    return (*route, ("attr", "__mro__"), ("item", depth)) if depth else route
