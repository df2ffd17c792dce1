"""Guards on the classes that a trace used, which Dynamo assumes never change.

They cover which methods a class has, the code of those that were traced, and the data that the code names.
Other data is left alone, because Python and libraries keep caches and counters on classes.
"""

import dataclasses
import dis
import enum
import itertools
import types
from collections.abc import Iterator

import torch

from graphcomp._guards import describe
from graphcomp._guards.folded import Folded
from graphcomp._guards.guards import KIND, LENGTH, TYPE, VALUE
from graphcomp._guards.paths import Path, Values, is_per_call


class Classes:
    """`code` is all that was traced, and `theirs` the part of it that is no library's."""

    def __init__(
        self,
        reported: list[Path],
        code: set[types.CodeType],
        theirs: set[types.CodeType],
        folded: Folded,
        values: Values,
    ) -> None:
        self._code, self._folded, self._values = code, folded, values
        self._names = _names(reported, theirs, values)
        self._done: set[tuple[type, bool]] = set()

    def tests(self, tested: list[Path]) -> Iterator[Path]:
        """For the classes behind `tested` that have had none yet."""
        routes: dict[type, Path] = {}
        in_hand = set()  # the code held the class itself, and not only an instance
        for path in (path[:-1] for path in tested if path[-1] in (KIND, VALUE)):
            value = self._values[path]
            if isinstance(value, type):
                in_hand.add(value)
                routes.setdefault(value, path)
            routes.setdefault(type(value), (*path, TYPE))
        for cls, route in routes.items():
            if (cls, cls in in_hand) not in self._done:
                self._done.update([(cls, cls in in_hand), (cls, False)])
                yield from self._of(cls, route, cls in in_hand)

    def _of(self, cls: type, route: Path, is_in_hand: bool) -> Iterator[Path]:
        if is_per_call(route) and describe.own_bases(cls) and describe.is_importable(cls):
            # By this route it is checked with the globals, and is not described anew in every call.
            steps = (("attr", name) for name in cls.__qualname__.split("."))
            by_name: Path = (("root", "modules"), ("item", cls.__module__), *steps)
            yield *route, ("is", by_name)
            route = by_name
        yield from _methods(cls, route, self._code)
        if describe.own_bases(cls):
            yield from self._members(cls, route, any_name=is_in_hand and "getattr" in self._names)
            yield from _factories(cls, route, self._code)
            for path in _declared(cls, route):
                yield from self._folded.tests(path)

    def _members(self, cls: type, route: Path, any_name: bool) -> Iterator[Path]:
        """Which methods there are, and the data that the code may have read."""
        yield *route, VALUE
        seen = set()
        for base in describe.own_bases(cls):
            owner = _base(route, cls.__mro__.index(base))
            # This always holds. But the quick check notes the length on the way, and so notices a new member.
            yield *owner, ("attr", "__dict__"), LENGTH, KIND
            for name, member in list(vars(base).items()):
                is_named = name in self._names or (any_name and not name.startswith("_"))
                if is_named and _is_data(member):
                    yield from self._folded.tests((*(owner if name in seen else route), ("attr", name)))
                seen.add(name)


def _is_data(member: object) -> bool:
    """Whether looking it up on the class gives a value, and runs no code."""
    return isinstance(member, (staticmethod, *describe.C_METHODS)) or not hasattr(type(member), "__get__")


def _declared(cls: type, route: Path) -> Iterator[Path]:
    """What a class declares that can change in place. Its description has the rest."""
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            own = [key for key in vars(member) if key == "_value_" or not key.startswith("_")]
            keys = [key for key in own if not describe.is_constant(vars(member)[key])]
            yield from ((*route, ("item", name), ("attr", key)) for key in keys)
    elif issubclass(cls, tuple) and getattr(cls, "_field_defaults", None):
        yield *route, ("attr", "_field_defaults")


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
