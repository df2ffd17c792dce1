"""Replace each group of nodes by one call of the fused op."""

import dataclasses
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp._splitting import effects
from graphcomp._splitting.effects import value_of
from graphcomp._splitting.program import Piece
from graphcomp._torch import symbolic
from graphcomp._tracing.shapes import Sizes, Spec, evaluate
from graphcomp.custom_ops._fusion import op
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.layer import LayerConfig, Operands
from graphcomp.custom_ops._fusion.patterns.formulas import Norm, find_norm
from graphcomp.custom_ops._fusion.patterns.groups import Group, next_group
from graphcomp.custom_ops._fusion.patterns.linears import Columns, Linear, find_linears
from graphcomp.custom_ops._fusion.patterns.rope import Table
from graphcomp.custom_ops._fusion.patterns.views import Views, ancestors

aten = torch.ops.aten


def rewrite(module: fx.GraphModule, piece: Piece, symbols: symbolic.Symbols, sizes: Sizes) -> Counter[str]:
    """Fuse all that can be fused in `module`, start compiling the kernels, and count them by name."""
    graph, views = module.graph, Views(symbols)
    graph.eliminate_dead_code()
    editor, fusions = _GraphEditor(graph, views, len(symbols.values)), Counter[str]()
    configs: dict[fx.Node, LayerConfig] = {}

    def is_worth_fusing(linear: Linear) -> bool:
        x = value_of(linear.x)
        # cuBLAS has nothing to offer a quantised layer, however many its rows.
        return bool(linear.scheme) or symbols.decide(x.shape[0] <= tiles.most_rows(x.device, x.dtype), sizes)

    while linears := {
        node: linear for node, linear in find_linears(graph, views).items() if is_worth_fusing(linear)
    }:
        group = next_group(linears, views)
        first = group.parts[0].linear
        norm = find_norm(first.x, first.dtype, views)
        norm = norm if norm and tiles.can_normalise(value_of(norm.x)) else None
        node, configs[node] = editor.replace(group, norm)
        fusions[_name(group, norm)] += 1

    settled = {graph.find_nodes(op="placeholder")[len(symbols.values) + index] for index in piece.settled}
    for node, config in configs.items():
        operands = Operands(*node.args[:-1])  # type: ignore[arg-type]
        stored = (*operands.weights, *operands.scales, *operands.offsets, operands.gain, operands.shift)
        sources = [source for source in stored if source is not None]
        # A program's first kernel cannot know what the caller has just launched, so it waits first.
        earlier = (other for other in ancestors(node.all_input_nodes) if other in set(effects.ops_in(module)))
        follows_a_kernel = not piece.is_first or any(map(effects.launches, earlier))
        may_prefetch = follows_a_kernel and all(views.resolve(source).base in settled for source in sources)  # type: ignore[arg-type]
        node.args = (*node.args[:-1], op.encode(dataclasses.replace(config, prefetch=may_prefetch)))
        # A quantised piece serves a single token too, with kernels of its own.
        serves_one = config.scheme and views.text(value_of(operands.x).shape[0]) == "s[0]"
        for each in (sizes, (1, *sizes[1:])) if serves_one else (sizes,):
            op.compile_ahead(*_examples(node, views, each))
    return fusions


def _examples(node: fx.Node, views: Views, sizes: Sizes) -> Any:
    return fx.node.map_arg(node.args, lambda source: Spec.of(value_of(source), views.text).at(sizes).empty())


def _name(group: Group, norm: Norm | None) -> str:
    gated = len(group.parts) > len(group.outputs)
    kind = f"{group.linears[0].scheme} ".lstrip()
    steps = (
        norm and f"{norm.kind} norm",
        f"{kind}linear" if len(group.linears) == 1 else f"{len(group.linears)} {kind}linears",
        group.activation and f"{'gated ' * gated}{group.activation}",
        group.residual is not None and "residual",
        group.ropes and "rope",
    )
    return " + ".join(step for step in steps if step)  # type: ignore[misc]


class _GraphEditor:
    def __init__(self, graph: fx.Graph, views: Views, size_count: int) -> None:
        self._graph, self._views = graph, views
        self._sizes = tuple(graph.find_nodes(op="placeholder")[:size_count])

    def replace(self, group: Group, norm: Norm | None) -> tuple[fx.Node, LayerConfig]:
        rope = group.ropes[0] if group.ropes else None
        config = LayerConfig(
            strides=tuple(output.stride for output in group.outputs),
            scheme=group.linears[0].scheme,
            norm=norm.kind if norm else "",
            eps=norm.eps if norm else 0.0,
            gain_offset=norm.gain_offset if norm else 0.0,
            activation=group.activation,
            gated=len(group.parts) > len(group.outputs),
            rotated=len(group.ropes),
            head_size=rope.head_size if rope else 0,
            interleaved=bool(rope and rope.interleaved),
        )
        # The graph ends by writing to the inputs that it changes, and the kernel must read them before that.
        writes = self._graph.find_nodes(op="call_function", target=aten.copy_.default)
        with self._graph.inserting_before(writes[0] if writes else self._graph.output_node()):
            parts = group.parts
            fused = self._emit(
                op.fused_linear,
                self._rows(norm.x) if norm else parts[0].linear.x,
                [self._slice(self._row_major(p.linear), 0, p.start, p.stop) for p in parts],
                self._slices(parts, "bias"),
                norm and norm.gain,
                norm and norm.shift,
                group.residual and self._rows(group.residual),
                [self._table(table) for table in rope.tables] if rope else [],
                self._slices(parts, "scales"),
                self._slices(parts, "offsets"),
                parts[0].linear.input_scale,
                op.encode(config),
            )
            fused.meta["fused"] = True
            for index, output in enumerate(group.outputs):
                result = self._emit(operator.getitem, fused, index)
                for node, offset in output.replaces.items():
                    node.replace_all_uses_with(self._like(node, result, offset))
        _put_in_order(self._graph)
        self._graph.eliminate_dead_code()
        return fused, config

    def _emit(self, target: Any, *args: Any) -> fx.Node:
        node = self._graph.call_function(target, args)
        node.meta["val"] = target(*fx.node.map_arg(args, value_of))
        return node

    def _rows(self, node: fx.Node) -> fx.Node:
        value = value_of(node)
        return node if value.dim() == 2 else self._emit(aten.view.default, node, [-1, value.shape[-1]])

    def _slice(self, node: fx.Node, dim: int, start: int, stop: int) -> fx.Node:
        is_whole = (start, stop) == (0, value_of(node).shape[dim])
        return node if is_whole else self._emit(aten.slice.Tensor, node, dim, start, stop)

    def _row_major(self, linear: Linear) -> fx.Node:
        return linear.weight if linear.scheme else self._emit(aten.t.default, linear.weight)

    def _slices(self, parts: list[Columns], name: str) -> list[fx.Node]:
        """Each part's slice of its layer's bias, scales or offsets. Empty if the layers have none."""
        found = [(getattr(part.linear, name), part) for part in parts]
        return [self._slice(node, 0, part.start, part.stop) for node, part in found if node is not None]

    def _table(self, table: Table) -> fx.Node:
        node, half = table.node, value_of(table.node).shape[-1] // 2
        return self._rows(
            node if table.half is None else self._slice(node, -1, table.half * half, (table.half + 1) * half)
        )

    def _like(self, node: fx.Node, result: fx.Node, offset: int) -> fx.Node:
        """A view of `result` with exactly the layout of `node`, so that all that follows stays valid."""
        old: Tensor = value_of(node)
        shape, strides = ([self._size(size) for size in sizes] for sizes in (old.shape, old.stride()))
        view = self._emit(aten.as_strided.default, result, shape, strides, offset)
        view.meta["stack_trace"] = node.meta.get("stack_trace")
        return view

    def _size(self, size: Any) -> Any:
        text = self._views.text(size)
        return self._emit(evaluate, text, self._sizes) if isinstance(text, str) else text


def _put_in_order(graph: fx.Graph) -> None:
    """Move each node that is used before it is made to just before its first use."""
    placed: set[fx.Node] = set()

    def place(node: fx.Node, before: fx.Node) -> None:
        for source in node.all_input_nodes:
            if source not in placed:
                place(source, before)
        if node is not before:
            before.prepend(node)
        placed.add(node)

    for node in list(graph.nodes):
        if node not in placed:
            place(node, node)
