"""Split ops: custom ops, such as attention, that the compiler cuts the graph at and never looks into."""

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar, runtime_checkable

import torch

from graphcomp._errors import GraphcompError
from graphcomp._torch import core

P = ParamSpec("P")
R = TypeVar("R")


@runtime_checkable
class Capturable(Protocol):
    """What lets an op that depends on the batch run inside a CUDA graph.

    With an attribute `rows_are_tokens = True`, `prepare` is given the rows of the op's first argument in
    place of the call's token count. They differ in a model that flattens `[batch, sequence]` for the op.
    """

    def key(self, context: Any) -> Hashable | None:
        """All that decides which kernels the op launches, and on which buffers. `None` runs it eagerly."""

    def prepare(self, context: Any, padded_tokens: int) -> None:
        """Refresh the op's fixed buffers. Called before every capture and replay."""


@dataclass(frozen=True, eq=False)
class SplitOp:
    name: str
    function: Callable[..., Any]  # called directly, which spares a replay the dispatcher
    capturable: bool | Capturable = False
    library: torch.library.Library | None = None  # the registration lives as long as this does
    overload: Any = None  # torch's handle, which crashes the process once the name is registered again

    def is_current(self) -> bool:
        return registered.get(self.name) is self

    def token_rows(self, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
        """How many tokens a call has, if the op says that its first argument has a row for each."""
        if not getattr(self.capturable, "rows_are_tokens", False):
            return None
        first, *_ = core.named_arguments(self.overload, args, kwargs).values()
        return len(first) if first.dim() else 0


TORCH_ATTENTION = "aten::scaled_dot_product_attention"  # a cut there lets equal layers compile once

registered: dict[str, SplitOp] = {}
replacements = 0  # how often an op was registered again; even a frozen callable checks this

# Our own ops that need no cut where they stand, so that fusion can see what is around them.
inlined: dict[str, Callable[[torch.device], bool]] = {}  # on these devices; it must keep tokens apart
hoisted: set[str] = set()  # only traces call it, on sizes alone, so it runs once, ahead of all else


def is_inlined(name: str, first_argument: Any) -> bool:
    return name in inlined and inlined[name](first_argument.device)


def find(op: Any) -> SplitOp:
    """How to run a torch op at which a graph is cut, whoever registered it."""
    return registered.get(core.op_name(op)) or _foreign(op)


@functools.cache
def _foreign(op: Any) -> SplitOp:
    return SplitOp(core.op_name(op), op, capturable=core.op_name(op) == TORCH_ATTENTION)


def split_op(
    name: str,
    *,
    mutates: Sequence[str] = (),
    fake: Callable[..., Any] | None = None,
    capturable: bool | Capturable = False,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as the torch op `name`, at which compiled graphs are cut.

    Args:
        name: `"library::op"`. Registering a name again replaces the op, for earlier callers too.
        mutates: The arguments that the function writes to.
        fake: Takes the same arguments and returns empty tensors like the real results. An op that
            returns nothing needs none.
        capturable: `False` runs the op between CUDA graphs, on exactly the real tokens. `True`, or an
            object with `key` and `prepare`, lets it run inside one, on the padded batch.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name):
        raise GraphcompError(f"A split op needs a name like 'mylib::attend', got {name!r}.")
    if not isinstance(capturable, bool | Capturable):
        raise GraphcompError(
            f"capturable must be False, True, or an object with key(context) and "
            f"prepare(context, padded_tokens), got {capturable!r}."
        )

    def register(function: Callable[P, R]) -> Callable[P, R]:
        global replacements
        try:
            schema = torch.library.infer_schema(function, mutates_args=mutates)
        except ValueError as error:
            raise GraphcompError(f"The signature of {name} does not describe an op: {error}") from None
        if fake is None and not schema.endswith("-> ()"):
            raise GraphcompError(
                f"{name} returns a value, so the compiler needs its shape. "
                "Pass fake=, a function of the same arguments that returns empty tensors."
            )
        if name in registered and (library := registered.pop(name).library):
            core.unregister(library)
            replacements += 1

        namespace, short_name = name.split("::")
        library = torch.library.Library(namespace, "FRAGMENT")
        library.define(short_name + schema)
        library.impl(short_name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(name, functools.partial(_fake_results, fake), lib=library)
        overload = core.find_op(f"{namespace}.{short_name}.default")
        registered[name] = SplitOp(name, function, capturable, library, overload)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            op = registered[name]
            # The op has no derivative, but autograd can follow the function itself.
            if torch.is_grad_enabled() and _needs_gradient([*args, *kwargs.values()]):
                return op.function(*args, **kwargs)
            return op.overload(*args, **kwargs)

        return call

    return register


def _fake_results(fake: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """A fake such as `lambda x: x` means a tensor like `x`. The compiler would take it for `x` itself."""
    if fake is None:
        return None
    given = (
        item for each in (*args, *kwargs.values()) for item in (each if isinstance(each, list) else [each])
    )
    taken = {core.storage_id(item) for item in given if isinstance(item, torch.Tensor)}

    def own(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(own, value))
        if isinstance(value, torch.Tensor):
            value = torch.empty_like(value) if core.storage_id(value) in taken else value
            taken.add(core.storage_id(value))
        return value

    return own(fake(*args, **kwargs))


def _needs_gradient(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(_needs_gradient(item) for item in value)
    return isinstance(value, torch.Tensor) and value.requires_grad
