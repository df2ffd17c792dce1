"""Cut a graph at its split ops, in the order of its nodes. Only tensors cross a cut.

Only that order keeps an op with no results in its place. Sizes do not cross: each subgraph works them out
again from the sizes of the call, which also makes equal layers give equal subgraphs.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, fx

from graphcomp import _lines, _split_op
from graphcomp._errors import TraceError
from graphcomp._guards import describe
from graphcomp._reason import Place
from graphcomp._splitting.program import Autocasts, Expression, Slot
from graphcomp._torch import core, dynamo, symbolic
from graphcomp._tracing.shapes import evaluate
from graphcomp._tracing.trace import Graph


@dataclass(eq=False)
class Subgraph:
    """The nodes between two cuts, as a graph that takes the sizes of the call and then `inputs`."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    inputs: dict[int, fx.Node] = field(default_factory=dict)  # by slot
    outputs: dict[int, fx.Node] = field(default_factory=dict)
    sizes: list[fx.Node] = field(default_factory=list)
    copies: dict[fx.Node, fx.Node] = field(default_factory=dict)


@dataclass(eq=False)
class Cut:
    op: Any
    args: tuple[Any, ...]  # with a Slot for each tensor, and an Expression for each symbolic number
    kwargs: dict[str, Any]
    outputs: list[int]
    autocasts: Autocasts
    place: Place | None


@dataclass
class Split:
    parts: list[Subgraph | Cut]
    examples: dict[int, Tensor]  # a fake tensor for each slot in use
    outputs: list[int]


def split(graph: Graph, split_ops: Collection[str]) -> Split:
    return _Splitter(graph, split_ops).run()


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _op_of(node: fx.Node) -> Any:
    is_attention = node.target is torch.nn.functional.scaled_dot_product_attention
    return torch.ops.aten.scaled_dot_product_attention.default if is_attention else node.target


class _Splitter:
    def __init__(self, graph: Graph, split_ops: Collection[str]) -> None:
        self._graph = graph
        self._split_ops = split_ops
        self._parts: list[Subgraph | Cut] = []
        self._homes: dict[fx.Node, Subgraph] = {}
        self._slots: dict[tuple[fx.Node, tuple[int, ...]], int] = {
            (n, ()): i for n, i in graph.inputs.items()
        }
        self._examples = {index: _example(node) for node, index in graph.inputs.items()}
        self._next_slot = len(graph.specs)

    def run(self) -> Split:
        autocasts = [dict(core.autocasts())]
        for node in self._graph.module.graph.nodes:
            # An autocast region may span a cut, so each node carries the state in place of the region.
            state = tuple((kind, dtype) for kind, dtype in autocasts[-1].items() if dtype)
            if change := dynamo.mode_change(node):
                if change[0] == "enter":
                    autocasts.append(autocasts[-1] | dict([change[1]]))
                elif change[0] == "exit":
                    autocasts.pop()
            elif self._is_cut(node):
                self._cut(node, state)
            elif node.op.startswith("call") and not self._is_free(node):
                self._copy(node).meta["autocasts"] = state

        outputs = [self._fetch(node).index for node in self._graph.outputs]
        for part in self._parts:
            if isinstance(part, Subgraph):
                part.graph.output(tuple(part.outputs.values()))
        return Split(self._parts, self._examples, outputs)

    def _is_cut(self, node: fx.Node) -> bool:
        name = core.op_name(op) if isinstance(op := _op_of(node), core.Op | core.OpPacket) else ""
        first = next(map(_example, node.all_input_nodes), None)
        return name in self._split_ops and not _split_op.is_inlined(name, first)

    def _is_free(self, node: fx.Node) -> bool:
        """Whether `node` belongs to no subgraph: it is a size, or picks from a tuple. Its users fetch it."""
        return isinstance(_example(node), int | torch.SymInt | torch.Size) or _picked(node) is not None

    def _cut(self, node: fx.Node, autocasts: Autocasts) -> None:
        op = _op_of(node)
        if isinstance(op, core.OpPacket):
            op = core.resolve_overload(op, *fx.node.map_arg((node.args, dict(node.kwargs)), _example))
        args, kwargs = map_nodes((node.args, node.kwargs), self._fetch)
        types = {argument.name: str(argument.type) for argument in core.schema(op).arguments}
        args = tuple(map(_as_declared, args, types.values()))
        kwargs = {name: _as_declared(value, types.get(name, "")) for name, value in kwargs.items()}
        result = _example(node)
        returned = (
            {(): result} if not isinstance(result, tuple | list) else {(i,): r for i, r in enumerate(result)}
        )
        if any("Tensor" not in str(item.type) for item in core.schema(op).returns):
            raise TraceError(
                f"{core.op_name(op)} returns a Python value", "Return tensors.", _lines.of_node(node)
            )
        is_hoisted, call = core.op_name(op) in _split_op.hoisted, (op, args, kwargs)
        for part in self._parts if is_hoisted else ():
            if isinstance(part, Cut) and (part.op, part.args, part.kwargs) == call:
                self._slots |= {(node, at): slot for at, slot in zip(returned, part.outputs, strict=True)}
                return
        outputs = [self._new_slot(node, at, value) for at, value in returned.items() if value is not None]
        cut = Cut(*call, outputs, autocasts, _lines.of_node(node))
        self._parts.insert(0 if is_hoisted else len(self._parts), cut)

    def _copy(self, node: fx.Node) -> fx.Node:
        if not self._parts or isinstance(self._parts[-1], Cut):
            subgraph = Subgraph()
            subgraph.sizes = [
                subgraph.graph.placeholder(f"s{i}") for i in range(len(self._graph.symbols.values))
            ]
            self._parts.append(subgraph)
        subgraph = self._parts[-1]  # type: ignore[assignment]
        copy = subgraph.graph.node_copy(node, lambda argument: self._local(argument, subgraph))
        subgraph.copies[node], self._homes[node] = copy, subgraph
        return copy

    def _local(self, node: fx.Node, subgraph: Subgraph) -> Any:
        """`node`, as `subgraph` sees it."""
        if node in subgraph.copies:
            return subgraph.copies[node]
        if node.op == "get_attr":
            return subgraph.copies.setdefault(node, subgraph.graph.node_copy(node))
        if (picked := _picked(node)) and self._is_inside(picked[0], subgraph):
            item = subgraph.graph.call_function(
                operator.getitem, (self._local(picked[0], subgraph), picked[1])
            )
            return subgraph.copies.setdefault(node, item)

        def receive(value: Any) -> Any:
            if isinstance(value, Expression):
                return subgraph.graph.call_function(evaluate, (value.expr, tuple(subgraph.sizes)))
            if isinstance(value, Slot) and value.index not in subgraph.inputs:
                with subgraph.graph.inserting_after([*subgraph.sizes, *subgraph.inputs.values()][-1]):
                    subgraph.inputs[value.index] = subgraph.graph.placeholder(f"input{len(subgraph.inputs)}")
            return subgraph.inputs[value.index] if isinstance(value, Slot) else value

        return fx.node.map_aggregate(self._fetch(node), receive)

    def _is_inside(self, node: fx.Node, subgraph: Subgraph) -> bool:
        picked = _picked(node)
        return self._is_inside(picked[0], subgraph) if picked else self._homes.get(node) is subgraph

    def _fetch(self, node: fx.Node, at: tuple[int, ...] = ()) -> Any:
        """The item `at` of `node`'s value, as seen from beyond its subgraph."""
        if picked := _picked(node):
            return self._fetch(picked[0], (picked[1], *at))
        value = _example(node)
        for index in at:
            value = value[index]
        if isinstance(value, tuple | list):
            return tuple(self._fetch(node, (*at, index)) for index in range(len(value)))
        if isinstance(value, symbolic.SCALARS):
            expr = self._graph.symbols.expr(value)
            return Expression(expr) if isinstance(expr, str) else expr
        if (node, at) in self._slots:
            return Slot(self._slots[node, at])
        if isinstance(value, Tensor) and (home := self._homes.get(node)):
            source = home.copies[node]
            for index in at:
                source = home.graph.call_function(operator.getitem, (source, index))
            slot = self._new_slot(node, at, value)
            home.outputs[slot] = source
            return Slot(slot)
        if describe.is_constant(value) and (at or "example_value" in node.meta):
            return value
        raise TraceError(
            f"`{node.name}` crosses a split op, and is no tensor or size", place=_lines.of_node(node)
        )

    def _new_slot(self, node: fx.Node, at: tuple[int, ...], example: Any) -> int:
        if not isinstance(example, Tensor):
            raise TraceError(
                "a split op returns nested values", "Return a tensor or a flat tuple.", _lines.of_node(node)
            )
        slot = self._slots[node, at] = self._next_slot
        self._next_slot += 1
        self._examples[slot] = example
        return slot


def _as_declared(value: Any, declared: str) -> Any:
    """An argument as torch's dispatcher would pass it on. A compiled call goes around the dispatcher."""
    if isinstance(value, tuple | list):
        return [_as_declared(item, declared) for item in value]
    if value is None or isinstance(value, Slot):
        return value
    if "Device" in declared:
        return torch.device(value)
    if "float" in declared:
        return Expression(f"torch.sym_float({value.expr})") if isinstance(value, Expression) else float(value)
    return int(value) if "int" in declared and isinstance(value, bool) else value


def _picked(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The tuple and the index, if `node` only takes one item of a tuple."""
    if node.target is operator.getitem:
        source, index = cast(Any, node.args)
        is_tuple = isinstance(source, fx.Node) and isinstance(_example(source), tuple | list)
        if is_tuple and isinstance(index, int):
            return source, index % len(_example(source))
    return None


def map_nodes(value: Any, function: Callable[[fx.Node], Any]) -> Any:
    """Like `map_arg`, but into plain lists and dicts."""
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map_nodes(item, function) for item in value)
    if isinstance(value, dict):
        return {key: map_nodes(item, function) for key, item in value.items()}
    return function(value) if isinstance(value, fx.Node) else value
