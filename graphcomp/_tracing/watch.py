"""Notice, in microseconds, that anything behind a set of guards may have changed.

Following thousands of paths on every call is too slow. But if each link of each path still leads to the
very same object, the guards still hold, and links can be checked in a few flat loops. A change in any link
sends the caller back to the guards themselves.
"""

import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from graphcomp._torch import core
from graphcomp._tracing import describe
from graphcomp._tracing.guards import IS_NONE, KEYS, KIND, LENGTH, SHADOWS, TYPE, VALUE, Guard
from graphcomp._tracing.paths import Path, Step, Values, stepper

_IMMUTABLE = (tuple, frozenset, types.CodeType, types.MethodType, staticmethod, classmethod, property)
_FIXED_ATTRIBUTES = ("__dict__", "__closure__", "__globals__")
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE: only instances of such a class can be given another


class Watch:
    def __init__(self, guards: Iterable[Guard], values: Values) -> None:
        self._seen: set[tuple[int, Any]] = set()
        self._solid: dict[Path, bool] = {}
        self._items: list[tuple[Any, Any, Any]] = []  # container[key] is value
        self._empty: list[tuple[Any, Any]] = []  # not container[key]
        self._absent: list[tuple[Any, Any]] = []  # key not in container
        self._classes: list[tuple[Any, type]] = []
        self._orders: list[tuple[Any, tuple[Any, ...]]] = []  # the keys of a dict
        self._lengths: list[tuple[Any, int]] = []
        self._tensors: list[Tensor] = []
        self._others: list[Callable[[], Any]] = []
        for guard in guards:
            self._add(guard, values)
        self.addresses = list(map(Tensor.data_ptr, self._tensors))
        if self._tensors:
            self._others.append(core.layout_check(self._tensors))
        del self._seen, self._solid

    def holds(self) -> bool:
        # Plain loops are the quickest: the interpreter specialises their lookups, and makes no calls.
        try:
            for container, key, value in self._items:
                if container[key] is not value:
                    return False
            for container, key in self._empty:
                if container[key]:
                    return False
            for container, key in self._absent:
                if key in container:
                    return False
            for value, kind in self._classes:
                if type(value) is not kind:
                    return False
            for container, length in self._lengths:
                if len(container) != length:
                    return False
            return (
                all(tuple(container) == keys for container, keys in self._orders)
                and [tensor.data_ptr() for tensor in self._tensors] == self.addresses
                and all(check() for check in self._others)
            )
        except Exception:  # a link is gone, and its owner can fail in any way
            return False

    def _add(self, guard: Guard, values: Values) -> None:
        path, test = guard.path[:-1], guard.path[-1]
        # Most guards are on empty dicts of hooks, where one lookup can do for both link and length.
        is_empty = (
            test == LENGTH and guard.expected == 0 and len(path) > 1 and self._follow(path[:-1], values)
        )
        if is_empty and (slot := _slot(values[path[:-1]], path[-1], values[path])):
            self._once(*slot, "empty", self._empty, slot)
            return
        if test[0] in ("is", "distinct"):
            if all(
                self._follow(each, values) for each in (path, *(test[1:] if test[0] == "is" else test[1]))
            ):
                return
        elif self._follow(path, values):
            self._test(values[path], test, guard.expected)
            return
        # Some step makes a new object every time, so there is no link to watch.
        roots = {route[0][1]: value for route, value in values.known.items() if len(route) == 1}
        lasting = {name: roots.get(name) for name in ("function", "held")}
        self._others.append(lambda: Values(**lasting)[guard.path] == guard.expected)

    def _follow(self, path: Path, values: Values) -> bool:
        """Watch each link of `path`. False if one of them does not lead to a lasting object."""
        if len(path) > 1 and path not in self._solid:
            self._solid[path] = self._follow(path[:-1], values) and self._link(
                values[path[:-1]], path[-1], values[path]
            )
        return self._solid.get(path, True)

    def _link(self, owner: Any, step: Step, value: Any) -> bool:
        if step[1] in _FIXED_ATTRIBUTES or (type(owner) in _IMMUTABLE and step[0] != "call"):
            return True
        if step == TYPE:
            self._test(owner, KIND, None)
        elif slot := _slot(owner, step, value):
            self._once(*slot, "is", self._items, (*slot, value))
        elif (follow := stepper(*step))(owner) is value:
            self._once(owner, step, "is", self._others, lambda: follow(owner) is value)
        elif describe.is_constant(value) or isinstance(value, types.MethodType):
            self._once(owner, step, "is", self._others, lambda: follow(owner) == value)
        else:
            return False
        return True

    def _test(self, value: Any, test: Step, expected: Any) -> None:
        if test == IS_NONE or describe.is_constant(value):
            return  # the link says it all
        if test == KIND:
            if type(value).__flags__ & _HEAP_TYPE and not isinstance(value, Tensor):
                self._once(value, test, "", self._classes, (value, type(value)))
        elif test == SHADOWS:  # an attribute that is added changes the length
            self._once(value, test, "", self._lengths, (vars(value), len(vars(value))))
        elif test == KEYS:
            self._once(value, test, "", self._orders, (value, tuple(value)))
        elif test == VALUE and isinstance(value, Tensor):
            self._once(value, test, "", self._tensors, value)
        elif test == VALUE and (function := describe.function_in(value)):
            self._link(function, ("attr", "__code__"), function.__code__)
        elif (test == VALUE and not isinstance(value, list | set | tuple)) or _is_frozen(value):
            return
        elif (
            expected is False
            and (name := _absent_name(test))
            and type(getattr(value, "__dict__", None)) is dict
        ):
            self._once(value, test, "", self._absent, (value.__dict__, sys.intern(name)))
        else:
            follow = stepper(*test)
            self._once(value, test, "", self._others, lambda: follow(value) == expected)

    def _once(self, owner: Any, step: Any, tag: str, checks: list[Any], check: Any) -> None:
        if (key := (id(owner), (step, tag))) not in self._seen:
            self._seen.add(key)
            checks.append(check)


def _slot(owner: Any, step: Step, value: Any) -> tuple[Any, Any] | None:
    """The container and key under which `owner` keeps `value`, if it is that simple."""
    kind, key = step
    key = sys.intern(key) if type(key) is str else key  # a lookup then compares no characters
    if kind == "item" and isinstance(owner, dict | list | types.MappingProxyType):
        return owner, key
    namespace = getattr(owner, "__dict__", None)
    if kind == "attr" and type(namespace) is dict and key in namespace and namespace[key] is value:
        return (namespace, key) if not isinstance(getattr(type(owner), key, None), property) else None
    return None


def _absent_name(test: Step) -> str | None:
    prefix, suffix = "('", "' in {}.__dict__)"
    return (
        test[1][len(prefix) : -len(suffix)]
        if test[1].startswith(prefix) and test[1].endswith(suffix)
        else None
    )


def _is_frozen(value: Any) -> bool:
    return type(value) in (tuple, frozenset) and not any(
        isinstance(item, list | set | tuple) for item in value
    )
