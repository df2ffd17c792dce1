"""Turn what Dynamo read during a trace into guards of our own.

A guard is a path to a value, ending in a test such as `len(...)`, with the answer that the test gave.
Checking one needs no Dynamo, so the same guards serve the next call and the next process.
"""

import ast
import builtins
import sys
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from graphcomp._guards import describe
from graphcomp._guards.paths import Missing, Path, Step, Values, is_per_call
from graphcomp._torch import core

KIND: Step = ("call", "kind({})")
VALUE: Step = ("call", "describe({})")
LENGTH: Step = ("call", "len({})")
KEYS: Step = ("call", "keys({})")
IS_NONE: Step = ("call", "({} is None)")
SHADOWS: Step = ("call", "shadows({})")
TYPE: Step = ("call", "type({})")
WITH_KWARGS: Step = ("call", "hooks_with_kwargs({})")

# The sizes of a call's own tensors are symbolic, and are checked apart.
TENSOR: list[Step] = [("call", "(type({}) in PLAIN_TENSORS)"), ("attr", "dtype"), ("attr", "device")]
TENSOR += [("call", "{}.is_conj()"), ("call", "{}.is_neg()")]

_TESTS: dict[str, list[Step]] = {
    "TYPE_MATCH": [KIND],
    "SEQUENCE_LENGTH": [KIND, LENGTH],
    "EMPTY_NN_MODULE_HOOKS_DICT": [LENGTH],
    **{name: [KIND, KEYS] for name in ("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", "DICT_VERSION")},
    **{name: [IS_NONE] for name in ("WEAKREF_ALIVE", "NOT_NONE_MATCH")},
    **{f"{name}_MATCH": [VALUE] for name in "BOOL NONE EQUALS CONSTANT CONSTANT_SUBCLASS TENSOR".split()},
    **{f"{name}_MATCH": [VALUE] for name in "ID FUNCTION CLOSURE BUILTIN CLASS MODULE".split()},
}

_PRESENCE = {
    "HASATTR": "hasattr({}, %r)",
    "GETATTR": "hasattr({}, %r)",
    "GETITEM": "(%r in {})",
    "NOT_PRESENT_IN_GENERIC_DICT": "(%r in {}.__dict__)",
}

# Hooks that cannot matter: compiled code has no backward pass, and `WITH_KWARGS` answers for the others.
_IDLE_HOOKS = ("backward_hooks", "backward_pre_hooks", "hooks_with_kwargs")
_HOOKS = [("attr", name) for name in core.FORWARD_HOOKS]

_CONTEXT: Path = (("root", "modules"), ("item", "graphcomp._context"), ("attr", "pinned"))

# Functions in Dynamo's sources that take one value, and what stands for them here.
_CALLS = {
    "type": "type({})",
    "___dataclass_fields": "fields({})",
    "___namedtuple_fields": "{}._fields",
}


class Guard(NamedTuple):
    path: Path
    expected: Any


class UnknownRead(Exception):
    """The trace depends on something that no guard can check."""


def first_failure(guards: Iterable[Guard], values: Values) -> str | None:
    """Why the guards do not hold, if they do not."""
    for path, expected in guards:
        if (found := values[path]) != expected:
            subject = path[:-1] if path[-1] in (VALUE, KIND, KEYS) else path
            now = "missing" if found is Missing else found
            return f"{values.words(subject)} was {expected}, and is now {now}"
    return None


class Sources:
    """Parses Dynamo's sources, such as `L['args'][0]`, into paths. `scope` holds their globals."""

    def __init__(self, scope: dict[str, Any], counts_as_inserted: bool, **roots: Any) -> None:
        self.held: list[Any] = []  # what has no name that another process would know
        self.values = Values(held=self.held, **roots)
        self._scope, self._counts_as_inserted = scope, counts_as_inserted
        self._paths: dict[str, Path] = {}

    def path(self, source: str) -> Path:
        if source not in self._paths:
            try:
                path = self._parse(ast.parse(source, mode="eval").body)
            except (SyntaxError, ValueError):
                raise UnknownRead(source) from None
            self._paths[source] = path
        return self._paths[source]

    def hold(self, value: Any) -> Path:
        if not any(value is other for other in self.held):
            self.held.append(value)
        return ("root", "held"), ("item", [id(other) for other in self.held].index(id(value)))

    def _parse(self, node: ast.expr) -> Path:
        match node:
            case ast.Subscript(ast.Name("L"), ast.Constant(name)):
                return (("root", name),)
            case ast.Subscript(ast.Name("G"), ast.Constant(str(name))):
                return self._global(self._scope[name])
            case ast.Call(ast.Name("__import__"), [ast.Constant(name)]):
                return ("root", "modules"), ("item", name)
            case ast.Attribute(base, name):
                return _attribute(self._parse(base), name)
            case ast.Call(
                ast.Name("getattr") | ast.Attribute(attr="__getattribute__"), [base, ast.Constant(name)]
            ):
                return _attribute(self._parse(base), name)
            case ast.Subscript(
                ast.Call(ast.Name("list"), [ast.Call(ast.Attribute(attr="keys"), [base])]), index
            ):
                return self._nth_key(self._parse(base), ast.literal_eval(index))
            case ast.Subscript(base, key) | ast.Call(ast.Attribute(attr="__getitem__"), [base, key]):
                return self._item(self._parse(base), key)
            case ast.Call(ast.Name("dict" | "___from_numpy"), [base]):  # a copy, in another form
                return self._parse(base)
            case ast.Call(ast.Name(name), [base]) if name in _CALLS:
                return *self._parse(base), ("call", _CALLS[name])
            case ast.Call(ast.Name("___get_torch_function_mode_stack_at")):
                return ()  # the default device, which is part of the ambient state
            case ast.Call(base, []):  # a weak reference
                return *self._parse(base), ("call", "{}()")
        raise ValueError

    def _item(self, base: Path, key: ast.expr) -> Path:
        try:
            return *base, ("item", ast.literal_eval(key))
        except ValueError:  # the n-th key of the same dict
            *owner, (_, nth_key) = self._parse(key)
            if tuple(owner) != base or not str(nth_key).startswith(("list(dict.keys(", "list({}.keys(")):
                raise
            return *base, ("call", nth_key.replace("keys", "values"))

    def _nth_key(self, base: Path, index: int) -> Path:
        """In the order of iteration, which for hooks is the order in which they run."""
        if not _is_checked(base) or not isinstance(mapping := self.values[base], OrderedDict):
            return *base, ("call", f"list(dict.keys({{}}))[{index}]")
        if self._counts_as_inserted:
            index = list(map(id, mapping)).index(id(list(dict.keys(mapping))[index]))
        return *base, ("call", f"list({{}}.keys())[{index}]")

    def _global(self, value: Any) -> Path:
        if value is vars(builtins):
            return ("root", "modules"), ("item", "builtins"), ("attr", "__dict__")
        if isinstance(value, types.ModuleType) and value.__name__.startswith("torch._dynamo."):
            return ()  # Dynamo's stand-ins for builtins
        if isinstance(value, dict) and str(value.get("__name__")).startswith("namedtuple_"):
            return ()  # the globals of a generated constructor, which nothing else can reach
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return ("root", "modules"), ("item", value.__name__)
        return self.hold(value)


def _attribute(base: Path, name: Any) -> Path:
    is_context = base == _CONTEXT and name == "context"
    return (("root", "context"),) if is_context else (*base, ("attr", name))


def tests_of(reads: Iterable[Any], sources: Sources, values: Values) -> list[Path]:
    """A test for all that Dynamo says it read."""
    tested: dict[Path, None] = {(("root", "function"), VALUE): None}
    for read in reads:
        path = sources.path(read.source)
        if _is_checked(path):
            tested.update(dict.fromkeys((*path, test) for test in _tests(read, path, sources, values)))
            if path[-1] in _HOOKS and values[path]:
                tested[*path[:-1], WITH_KWARGS] = None
    return list(tested)


def shared_cells(tested: list[Path], values: Values) -> Iterator[Path]:
    """Dynamo reads a closure's cell through the first function that has it, and takes the others on trust."""
    functions = [path[:-1] for path in tested if path[-1] == VALUE and callable(values[path[:-1]])]
    cells = {id(value): path for path, value in values.known.items() if type(value) is types.CellType}
    for path in functions:
        if isinstance(values[path], types.FunctionType | types.MethodType):
            for index, cell in enumerate(getattr(values[path], "__closure__", None) or ()):
                route = (*path, ("attr", "__closure__"), ("item", index))
                if cells.get(id(cell), route) != route:
                    yield *route, ("is", cells[id(cell)])


def answered(tested: Iterable[Path], sources: Sources, values: Values) -> list[Guard]:
    guards = []
    for path in sorted(dict.fromkeys(tested), key=len):  # the first to fail is then the root of the trouble
        if (expected := values[path]) is Missing:
            raise UnknownRead(values.words(path))
        is_local = isinstance(expected, str) and describe.BY_IDENTITY in expected
        if is_local or (path[-1] == VALUE and core.is_assumed_constant(values[path[:-1]])):
            sources.hold(values[path[:-1]])  # which keeps its address, and keeps the trace off the disk
        guards.append(Guard(path, expected))
    return guards


def _is_checked(path: Path) -> bool:
    return bool(path) and path[0][0] == "root" and path[:3] != _CONTEXT and ("attr", "_base") not in path


def _is_literal(key: Any) -> bool:
    return type(key) in (type(None), bool, int, str, bytes) and "{}" not in repr(key)


def _tests(read: Any, path: Path, sources: Sources, values: Values) -> list[Step]:
    value = values[path]
    if isinstance(value, numpy.ndarray):
        raise UnknownRead(f"{values.words(path)}, a NumPy array (make it a buffer)")
    if read.kind == "DUPLICATE_INPUT":
        return [("is", other)] if _is_checked(other := sources.path(read.detail)) else []
    if read.kind == "VARS":
        return [("call", "keys(vars({}))")] if hasattr(value, "__dict__") else []
    # A lookup that finds something has its own guards, as does the code behind any other kind of item.
    if (read.kind == "GETATTR" and values[*path, ("attr", read.detail)] is not Missing) or (
        read.kind == "GETITEM" and not isinstance(value, dict | types.MappingProxyType)
    ):
        return []
    if form := _PRESENCE.get("GETITEM" if read.kind.endswith("_CONTAINS") else read.kind):
        return [("call", form % (read.detail,))] if _is_literal(read.detail) else [KEYS]
    if read.kind not in _TESTS:
        raise UnknownRead(f"{values.words(path)} ({read.kind})")
    if len(path) == 1 and path[0][1] != "function":  # the containers of the call itself
        return [IS_NONE] if path[0][1] == "context" else [t for t in _TESTS[read.kind] if t != KIND]
    if isinstance(value, torch.Tensor) and is_per_call(path):
        return TENSOR
    if isinstance(value, dict) and not value and str(path[-1][1]).endswith(_IDLE_HOOKS):
        return []
    return _TESTS[read.kind]
