"""The fused ops that a compiled piece calls, kept so that their kernels can be built before it runs.

A fused kernel's tiles depend on the row count, so a piece needs new kernels at a new size. Left to its first
run, each would start to compile only when the one before it had been launched.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, fx

from graphcomp._codegen.binaries import compiling_ahead
from graphcomp._codegen.launch import interpreted
from graphcomp._splitting.effects import value_of
from graphcomp._torch import core
from graphcomp._torch.hollow import hollow_tensor, run_hollow
from graphcomp._tracing.shapes import Sizes, Spec


class FusedCall(NamedTuple):
    op: str
    args: tuple[Any, ...]  # with a `Spec` for each tensor, and tuples for lists


def fused_calls(module: fx.GraphModule, expr: Callable[[Any], Any]) -> tuple[FusedCall, ...]:
    def kept(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return tuple(map(kept, arg))
        return Spec.of(value, expr) if isinstance(value := value_of(arg), Tensor) else arg

    nodes = [node for node in module.graph.nodes if node.meta.get("fused")]
    return tuple(FusedCall(str(node.target), kept(node.args)) for node in nodes)


def start_kernels(calls: Iterable[FusedCall], sizes: Sizes) -> None:
    """Start building, or loading, all the kernels that `calls` launch at these sizes."""

    def hollow(arg: Any) -> Any:
        if isinstance(arg, tuple):
            return list(map(hollow, arg))
        return hollow_tensor(*arg.at(sizes)) if isinstance(arg, Spec) else arg

    for call in dict.fromkeys(calls):
        if not interpreted():
            with core.without_dispatch_modes(), compiling_ahead():
                run_hollow(core.find_op(call.op), *hollow(call.args))
