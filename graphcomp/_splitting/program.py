"""A `Program` is a traced call as a flat list of steps: compiled pieces, and the split ops between them.

Steps pass tensors through numbered slots, of which the inputs are the first. It is plain data, the same for
every size, so it can be stored.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from graphcomp._reason import Place, Reason
from graphcomp._splitting.code import Code
from graphcomp._splitting.views import OutputView
from graphcomp._tracing.shapes import Spec
from graphcomp._tree import Tree

Autocasts = tuple[tuple[str, torch.dtype], ...]


@dataclass(frozen=True)
class Slot:
    index: int


@dataclass(frozen=True)
class Expression:
    """A number that follows from the sizes of the call."""

    expr: str


@dataclass(frozen=True)
class Piece:
    """What lies between split ops. Equal subgraphs of the graph share one."""

    code: Code  # ATen ops; it takes the sizes and then the inputs
    ops: frozenset[str]  # their names, such as `mm` or `mylib::op`
    inputs: tuple[Spec, ...]
    results: tuple[Spec, ...]
    views: tuple[OutputView, ...] | None  # the outputs, unless they are just the results
    written: tuple[int, ...]  # inputs that it changes
    settled: tuple[int, ...]  # inputs that nothing in the program computes or changes
    is_first: bool  # no kernel of the program runs before it
    launches: bool  # False if it only allocates and views
    compilable: bool  # False if its meaning depends on which inputs share memory
    key: str | None  # equal for pieces that compile to the same code; None if only this process can tell


@dataclass(frozen=True)
class PieceStep:
    piece: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class OpCall:
    """A call of an op that torch does not define."""

    op: str  # as `library.name.overload`
    arguments: Tree  # of (args, kwargs)
    leaves: tuple[Any, ...]  # a Slot, an Expression or a constant each


@dataclass(frozen=True)
class SplitStep:
    call: OpCall
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    written: tuple[int, ...]  # slots
    autocasts: Autocasts
    place: Place | None


@dataclass
class Program:
    specs: list[Spec]  # by slot
    input_count: int
    device: torch.device
    pieces: list[Piece] = field(default_factory=list)
    steps: list[PieceStep | SplitStep] = field(default_factory=list)
    outputs: tuple[int, ...] = ()
    condition: str = "True"  # on the sizes
    written: frozenset[int] = frozenset()  # inputs that any step changes
    written_by_pieces: frozenset[int] = frozenset()
    groups: dict[int, int] = field(default_factory=dict)  # equal for the inputs in use that shared memory
    unpaddable: Reason | None = None  # why padding could change real rows
    padding_condition: str = "True"  # on the padded sizes: their indices are in range
    needs_results: bool = False  # whether a piece may fail on made-up results of the split ops
    uncapturable: Reason | None = None  # why no CUDA graph can hold the pieces
    foreign: list[tuple[OpCall, tuple[Any, ...]]] = field(default_factory=list)  # with example leaves
    unstorable: Reason | None = None  # why another process could not check this program
