"""The values that a trace depends on: Dynamo's guards, and patches that add those which it leaves out.

Dynamo guards neither most lookups that find nothing, nor that an object in the call is also a global.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import guards

from graphcomp._torch.patch_helpers import break_graph, builtin_of
from graphcomp._torch.patching import RELEASE

# Whether "the n-th key" of an `OrderedDict` counts by insertion. torch 2.11 counts as it iterates.
COUNTS_AS_INSERTED = RELEASE >= (2, 12)

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_ATTRIBUTE_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_ITEM_LOOKUPS = ("BINARY_SUBSCR", "DELETE_SUBSCR", "BINARY_OP")  # the last from Python 3.14
_PATTERNS = {"GET_LEN": -1, "MATCH_KEYS": -2}  # of `match`, each with the place of its subject on the stack
_LOOKUPS = frozenset((*_ATTRIBUTE_LOOKUPS, *_ITEM_LOOKUPS, *_PATTERNS))
_ANY_KEY = ...


@dataclass(frozen=True)
class Read:
    """One thing that the trace depends on. `source` is an expression over `L`, the call, and `G`, globals."""

    source: str
    kind: str  # Dynamo's name for the test, such as TYPE_MATCH; or GETATTR, GETITEM or VARS, which are ours
    detail: Any = None  # the attribute, key or second source, for tests that have one


def of_guard(guard: Any) -> Read:
    source, kind = guard.originating_source, guard.create_fn_name()
    keywords = getattr(guard.create_fn, "keywords", {})
    if kind == _added.__name__:
        return Read(source.name, **keywords)
    if kind == "HASATTR" and "attr" not in keywords:  # torch 2.11 names the attribute in the source
        return Read(source.base.name, kind, source.member)
    if kind == "DUPLICATE_INPUT":
        return Read(source.name, kind, keywords["source_b"].name)
    return Read(source.name, kind, keywords.get("attr", keywords.get("key")))


def _added(*_: Any, kind: str, detail: Any) -> None:
    """Carries a read of ours among Dynamo's guards, which are only listed, and never built."""


def _add(variable: Any, kind: str, detail: Any = None) -> None:
    if variable.source:
        guards.install_guard(variable.source.make_guard(functools.partial(_added, kind=kind, detail=detail)))


def _add_vars(translator: Any, variable: Any) -> None:
    # torch opens a module's `__dict__` only to reach its stores, which are guarded.
    if not translator.f_code.co_filename.startswith(_TORCH):
        _add(variable, "VARS")


def on_second_source(original: Callable[..., Any], source: Any, first: Any) -> Any:
    if (guard := original(source, first)) or not first or first == source:
        return guard
    return functools.partial(_added, kind="DUPLICATE_INPUT", detail=first.name)


def on_instruction(step: Callable[..., bool], translator: Any) -> bool:
    at = translator.instruction_pointer
    if at is None or (instruction := translator.instructions[at]).opname not in _LOOKUPS:
        return step(translator)
    operands, is_found = translator.stack[-2:], False
    try:
        goes_on = step(translator)
        is_found = translator.instruction_pointer == at + 1  # or else it has jumped to an `except`
        return goes_on
    finally:
        if instruction.opname in _PATTERNS:
            _add(operands[_PATTERNS[instruction.opname]], "GETITEM", _ANY_KEY)
        elif instruction.opname in _ITEM_LOOKUPS:
            if not is_found:
                owner, key = operands
                _add(owner, "GETITEM", key.as_python_constant() if key.is_python_constant() else key)
        elif not is_found:
            _add(operands[-1], "GETATTR", instruction.argval)
        elif instruction.argval == "__dict__":
            _add_vars(translator, operands[-1])


def on_call(call: Callable[..., None], translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    builtin = builtin_of(function)
    if builtin is vars and args:
        _add_vars(translator, args[0])
    elif (builtin is getattr or builtin is hasattr) and len(args) > 1 and args[1].is_python_constant():
        _add(args[0], builtin.__name__.upper(), args[1].as_python_constant())
    call(translator, function, args, kwargs)


def is_taken_for_fixed(is_stdlib: Callable[[Any], bool], module: Any) -> bool:
    """Dynamo guards nothing that it reaches through the standard library's globals, even `os.environ`."""
    return module is not os and is_stdlib(module)


def on_random(*_: Any) -> None:
    """Dynamo would draw an example, and the call that then runs would get the number after it."""
    break_graph("It draws from Python's `random`", "A replay would not.")


def is_taken_for_super(*_: Any) -> bool:
    """Dynamo takes any class that it reaches through a closure for that of `super()`, and guards none."""
    return False
