"""The forward context: per-batch state that split ops read, so that it is no argument of compiled code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import Any, Literal, overload

import torch

from graphcomp._errors import GraphcompError


class ForwardContext:
    """The fields given to `forward_context`, as attributes."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(fields)

    def __repr__(self) -> str:
        return f"ForwardContext({', '.join(self.__dict__)})"


current: ContextVar[ForwardContext | None] = ContextVar("graphcomp.forward_context", default=None)

# Dynamo cannot trace `ContextVar.get`, so for the length of a trace the context is also kept here.
pinned = threading.local()


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def pin() -> Iterator[None]:
    """Let traced code read the current context."""
    pinned.context = current.get()
    try:
        yield
    finally:
        del pinned.context


class forward_context:
    """Make `fields` visible to all that runs inside the `with` block, in this thread or task.

    An inner context starts from the fields of the outer one.
    """

    # A class, because a generator-based manager costs a microsecond more on every step.
    def __init__(self, /, **fields: Any) -> None:
        self._fields = fields
        self._tokens: list[Token[ForwardContext | None]] = []

    def __enter__(self) -> ForwardContext:
        outer = current.get()
        context = ForwardContext(self._fields if outer is None else vars(outer) | self._fields)
        self._tokens.append(current.set(context))
        return context

    def __exit__(self, *exception: object) -> None:
        current.reset(self._tokens.pop())


@overload
def get_forward_context(required: Literal[True] = True) -> ForwardContext: ...
@overload
def get_forward_context(required: bool) -> ForwardContext | None: ...
def get_forward_context(required: bool = True) -> ForwardContext | None:
    """The innermost `forward_context`. Outside any it raises, or with `required=False` gives `None`."""
    traced = torch.compiler.is_dynamo_compiling() and hasattr(pinned, "context")
    context = pinned.context if traced else current.get()
    if context is None and required:
        raise GraphcompError(
            "There is no forward context. Make the call inside `with graphcomp.forward_context(...):`."
        )
    return context
