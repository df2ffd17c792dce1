"""A check, in microseconds, that nothing behind a set of guards has changed.

Following thousands of paths in every call is too slow. But the guards still pass if each attribute or item
on each path is the same object as before, and a few generated loops can check that. If one is not, the
caller checks the guards in full.
"""

import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from graphcomp._guards import describe
from graphcomp._guards.guards import IS_NONE, KEYS, KIND, LENGTH, SHADOWS, TYPE, VALUE, Guard
from graphcomp._guards.paths import SCOPE, Missing, Path, Step, Values, stepper, text
from graphcomp._torch import core

_IMMUTABLE = (tuple, frozenset, types.CodeType, types.MethodType, staticmethod, classmethod, property)
_FIXED_ATTRIBUTES = ("__dict__", "__closure__", "__globals__")
# Taken on trust, because a model has hundreds of these and each claim costs every call.
_KEEP_THEIR_NAMESPACE = (nn.Module, Tensor, types.ModuleType, types.FunctionType, types.MethodType)
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE: only instances of such a class can be given another

Claim = tuple[str, tuple[Any, ...]]  # a Python expression, and the objects that go in its blanks


class QuickCheck:
    def __init__(self, guards: Iterable[Guard], values: Values, tensors: Iterable[Tensor] = ()) -> None:
        """Further `tensors` must keep their addresses and layouts, wherever they are held."""
        self._is_stable: dict[Path, bool] = {}
        # By the object that they look at, which keeps it in the processor's cache between its claims.
        self._claims: dict[int, dict[Any, Claim]] = {}
        self._tensors: dict[int, Tensor] = {id(tensor): tensor for tensor in tensors}
        for guard in guards:
            self._add(guard, values)
        if tensors := list(self._tensors.values()):
            addresses = [tensor.data_ptr() for tensor in tensors]
            self._claim(self, None, "list(map({}, {})) == {}", Tensor.data_ptr, tensors, addresses)
            self._claim(self, None, "{}()", core.layout_check(tensors))
        # Made on first use, which a frozen callable may not reach.
        self._all: Callable[[], bool] | None = None
        del self._is_stable, self._tensors

    def holds(self) -> bool:
        if self._all is None:
            self._all = _conjunction([list(own.values()) for own in self._claims.values()])
        try:
            return self._all()
        except Exception:  # a link is gone, and its owner can fail in any way
            return False

    def _add(self, guard: Guard, values: Values) -> None:
        path, test = guard.path[:-1], guard.path[-1]
        # Most guards are on empty dicts of hooks, where one lookup can do for both link and length.
        is_empty = (
            test == LENGTH and guard.expected == 0 and len(path) > 1 and self._follow(path[:-1], values)
        )
        if is_empty and (slot := _slot(values[path[:-1]], path[-1], values[path])):
            self._claim(*slot, "not {}[{}]", *slot)
            return
        if test[0] in ("is", "distinct"):
            if all(
                self._follow(each, values) for each in (path, *(test[1:] if test[0] == "is" else test[1]))
            ):
                return
        elif self._follow(path, values):
            self._test(values[path], test, guard.expected)
            return
        # Some step makes a new object every time, so there is no link to check.
        roots = {route[0][1]: value for route, value in values.known.items() if len(route) == 1}
        persistent = {name: roots.get(name) for name in ("function", "held")}
        self._claim(self, guard.path, "{}()", lambda: Values(**persistent)[guard.path] == guard.expected)

    def _follow(self, path: Path, values: Values) -> bool:
        """Check each link of `path`. False if one of them does not lead to a persistent object."""
        if len(path) > 1 and path not in self._is_stable:
            self._is_stable[path] = self._follow(path[:-1], values) and self._link(
                values[path[:-1]], path[-1], values[path]
            )
        return self._is_stable.get(path, True)

    def _link(self, owner: Any, step: Step, value: Any) -> bool:
        if step[0] == "attr":
            self._check_namespace(owner)
        if step[1] in _FIXED_ATTRIBUTES or (type(owner) in _IMMUTABLE and step[0] != "call"):
            return True
        if step == TYPE:
            self._test(owner, KIND, None)
        elif slot := _slot(owner, step, value):
            self._claim(*slot, "{}[{}] is {}", *slot, value)
        elif value is Missing:  # reading it raises
            return False
        elif stepper(*step)(owner) is value:
            self._claim_result(owner, step, "is", value)
        elif describe.is_constant(value) or isinstance(value, types.MethodType):
            self._claim_result(owner, step, "==", value)
        else:
            return False
        return True

    def _test(self, value: Any, test: Step, expected: Any) -> None:
        if test == IS_NONE or describe.is_constant(value):
            return  # the link says it all
        if test == KIND:
            if type(value).__flags__ & _HEAP_TYPE and not isinstance(value, Tensor):
                self._claim(value, test, "type({}) is {}", value, type(value))
        elif test == SHADOWS:  # an attribute that is added changes the length
            self._claim(vars(value), test, "len({}) == {}", vars(value), len(vars(value)))
        elif test == KEYS:
            self._claim(value, test, "tuple({}) == {}", value, tuple(value))
        elif test == VALUE and isinstance(value, Tensor):
            self._tensors[id(value)] = value
        elif test == VALUE and (function := describe.function_in(value)):
            self._link(function, ("attr", "__code__"), function.__code__)
        elif (test == VALUE and not isinstance(value, list | set | tuple)) or _is_frozen(value):
            return
        elif (
            expected is False
            and (name := _absent_name(test))
            and type(getattr(value, "__dict__", None)) is dict
        ):
            self._check_namespace(value)
            self._claim(value.__dict__, test, "{} not in {}", sys.intern(name), value.__dict__)
        else:
            self._claim_result(value, test, "==", expected)

    def _check_namespace(self, owner: Any) -> None:
        """An object can be given another `__dict__`, and a `threading.local` has one for each thread."""
        if not isinstance(owner, _KEEP_THEIR_NAMESPACE) and type(getattr(owner, "__dict__", None)) is dict:
            self._claim(vars(owner), None, "{}.__dict__ is {}", owner, vars(owner))

    def _claim_result(self, owner: Any, step: Step, relation: str, result: Any) -> None:
        """The step is written out in the loop, since a call would cost more than most steps do."""
        before, _, after = text((("root", "\0"), step)).replace("{", "{{").replace("}", "}}").partition("\0")
        self._claim(owner, step, f"({before}{{}}{after}) {relation} {{}}", owner, result)

    def _claim(self, owner: Any, step: Any, form: str, *operands: Any) -> None:
        self._claims.setdefault(id(owner), {}).setdefault((step, form), (form, operands))


def without_later_layers(guards: Iterable[Guard], values: Values) -> Iterator[Guard]:
    """All but those on a stack's second and further layers, which are most of a model's."""
    subjects = [(guard, [values[guard.path[:at]] for at in range(1, len(guard.path))]) for guard in guards]
    stacks = {value for value in values.known.values() if type(value) is nn.ModuleList}
    later = {id(layer) for stack in stacks for layer in stack if layer is not stack[0]}
    for guard, route in subjects:
        if guard.path[-1][0] != "distinct" and later.isdisjoint(map(id, route)):
            yield guard


def _conjunction(groups: list[list[Claim]]) -> Callable[[], bool]:
    """Groups of one form, such as the claims on each linear layer, are the rows of one loop."""
    tables: dict[tuple[str, str], list[tuple[Any, ...]]] = {}
    for claims in groups:
        row = {id(operand): operand for _, operands in claims for operand in operands}
        names = {key: f"v{index}" for index, key in enumerate(row)}
        terms = (form.format(*(names[id(operand)] for operand in operands)) for form, operands in claims)
        tables.setdefault((", ".join(names.values()), " and ".join(terms)), []).append(tuple(row.values()))
    loops = (
        f"    for {names}, in tables[{index}]:\n        if not ({test}): return False\n"
        for index, (names, test) in enumerate(tables)
    )
    scope: dict[str, Any] = {**SCOPE, "tables": list(tables.values())}
    exec(f"def holds():\n{''.join(loops)}    return True", scope)
    return scope.pop("holds")  # type: ignore[no-any-return]  # left in, it would keep the objects in a cycle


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
    found = re.fullmatch(r"\('(.*)' in \{\}\.__dict__\)", test[1])
    return found[1] if found else None


def _is_frozen(value: Any) -> bool:
    return type(value) in (tuple, frozenset) and not any(
        isinstance(item, list | set | tuple) for item in value
    )
