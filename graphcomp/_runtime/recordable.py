"""The interface through which the runtime runs and records a callable, whether or not it was traced."""

import abc
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphcomp._reason import Reason
from graphcomp._runtime.aliases import OutputAlias
from graphcomp._runtime.captured_reads import CapturedReads
from graphcomp._runtime.copy_nodes import CopyNodes
from graphcomp._runtime.run import Run
from graphcomp._split_op import Capturable, SplitOp
from graphcomp._tracing.shapes import Layout, Sizes

Hooks = list[tuple[Capturable, int]]  # to prepare before a graph runs, each with its token count


class Input(NamedTuple):
    layout: Layout
    token_dim: int | None
    is_used: bool = True
    is_written: bool = False


@dataclass
class Recording:
    """One call at one padded size, ready to replay: CUDA graphs, with any eager split ops between them."""

    steps: list[Callable[[int], Any]]
    outputs: list[Tensor]
    dims: Sequence[int | None]  # of the outputs
    aliases: list[OutputAlias] | None  # the call's results, unless they are just the outputs
    staging: list[Tensor]
    hooks: Hooks
    nodes: CopyNodes | None  # what they do not copy, torch does, around the graph
    inward: list[int]  # the call's tensors that they stage: all, or none
    outward: bool  # whether they copy the outputs
    pool: object  # which lasts as long as any of its recordings
    references: list[Any] = field(default_factory=list)  # weak references to the memory that it needs
    replays: int = 0
    real_outputs: dict[int, list[Tensor]] = field(default_factory=dict)  # without padding, by token count


class Recordable(abc.ABC):
    """A function from tensors to tensors, and the graphs that have been recorded of it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.unpaddable: Reason | None = None
        self.uncapturable: Reason | None = None
        self.state: list[Tensor] = []  # what it reads besides its inputs, such as weights and buffers
        self.writes = False  # to any input
        self.exposed: Collection[int] = ()  # inputs that a split op can reach, and that are read after one
        self.reads = CapturedReads()
        self.graphs: dict[Sizes, dict[Hashable, Recording]] = {}
        self.shapes: set[Sizes] = set()  # that have been given graphs although they are no bucket
        self.rehearsed: dict[Hashable, Hooks] = {}
        self.failed: dict[Sizes, Reason] = {}
        self.wasted = 0  # graphs that were dropped before they paid for their capture
        self.set_ops(())

    def set_ops(self, ops: Sequence[SplitOp]) -> None:
        self.ops = list(dict.fromkeys(ops))
        self.eager_op = next((op for op in self.ops if op.capturable is False), None)
        hooks = (op.capturable for op in self.ops if not isinstance(op.capturable, bool))
        self.hooks = list({id(each): each for each in hooks}.values())

    def drop_graphs(self) -> None:
        self.graphs, self.shapes = {}, set()
        self.rehearsed.clear()

    def drop_graph(self, sizes: Sizes, key: Hashable) -> None:
        """The collector may call this at any time, in any thread."""
        if recording := self.graphs.get(sizes, {}).pop(key, None):
            self.wasted += recording.replays < 2

    @abc.abstractmethod
    def run(self, tensors: Sequence[Tensor], sizes: Sizes, run: Run | None = None) -> list[Tensor]: ...

    @abc.abstractmethod
    def inputs(self, sizes: Sizes) -> list[Input]: ...

    @abc.abstractmethod
    def output_dims(self, outputs: Sequence[Tensor], run: Run) -> Sequence[int | None]: ...

    @abc.abstractmethod
    def shared_writes(self, tensors: Sequence[Tensor]) -> list[list[int]]:
        """Groups of inputs that share memory, where one of the group is written."""

    @abc.abstractmethod
    def allows(self, sizes: Sizes) -> bool:
        """Whether it may be padded to these sizes."""

    def why_untied(self, sizes: Sizes, bucket: int) -> Reason | None:
        """The reason, if `bucket` is refused only because another size would have to grow with the tokens."""
        return None

    def is_for_one_token(self, sizes: Sizes) -> bool:
        """Whether it was made for one token and not for two, so that padding has nothing to offer it."""
        return False

    def compile(self, sizes: Sizes) -> None:  # noqa: B027
        """Do now what must not happen under capture."""
