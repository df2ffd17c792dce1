"""What is kept of a trace: its guards, where its inputs are, and how to build its result.

All of it is plain data, so a later process can use it without importing Dynamo.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from graphcomp._guards.guards import Guard
from graphcomp._guards.paths import Path
from graphcomp._tracing.shapes import Spec
from graphcomp._tracing.template import Template


@dataclass(frozen=True)
class Graph:
    """A traced graph, with what the compiler must know of it. It lives only until it is compiled."""

    module: fx.GraphModule
    inputs: dict[fx.Node, int]  # each tensor placeholder's place among `specs`
    specs: list[Spec]
    outputs: list[fx.Node]  # tensors that the graph computes
    symbols: Any  # a `Symbols`, whose class is slow to import
    fake_mode: Any
    conditions: tuple[str, ...] = ()  # on the sizes, beyond those that `symbols` knows


class Origin(NamedTuple):
    """Where a call shows one of its sizes."""

    tensor: int
    is_stride: bool
    dim: int


@dataclass(frozen=True)
class Trace:
    call_guards: list[Guard]  # on the arguments and the forward context
    state_guards: list[Guard]  # on the module and on globals
    call_tensors: list[Path]  # the graph's inputs are these, then the next
    state_tensors: list[Path]
    origins: list[Origin | None]  # by size; None for the token count of a call that has none
    result: Template
    passed: list[Path]  # to the template's inputs: objects that the result holds, and the call did not make
    held: list[Any]  # objects that only this process knows
