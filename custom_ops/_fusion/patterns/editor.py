"""Replace the nodes of a pattern by one call of a fused op."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graphcomp._splitting.effects import launches, value_of
from graphcomp._torch import core
from graphcomp._tracing.shapes import evaluate
from graphcomp.custom_ops._fusion import op
from graphcomp.custom_ops._fusion.heads import HeadsConfig, HeadsOperands
from graphcomp.custom_ops._fusion.layer import LayerConfig, Operands
from graphcomp.custom_ops._fusion.patterns.formulas import Norm
from graphcomp.custom_ops._fusion.patterns.groups import Group
from graphcomp.custom_ops._fusion.patterns.linears import Columns, Linear
from graphcomp.custom_ops._fusion.patterns.prologues import PostNorm
from graphcomp.custom_ops._fusion.patterns.rope import Rope, Table
from graphcomp.custom_ops._fusion.patterns.views import Views

aten = torch.ops.aten


class Call(NamedTuple):
    node: fx.Node
    operands: Any  # the class that names its arguments
    config: LayerConfig | HeadsConfig


class GraphEditor:
    def __init__(self, graph: fx.Graph, views: Views, size_count: int) -> None:
        self._graph, self._views = graph, views
        self._sizes = tuple(graph.find_nodes(op="placeholder")[:size_count])

    def replace_group(self, group: Group, post: PostNorm | None, norm: Norm | None) -> Call:
        parts, rope = group.parts, group.ropes[0] if group.ropes else None
        adapted = [(part, part.linear.adapter) for part in parts if part.linear.adapter]
        scales = tuple(part.linear.adapter.scale if part.linear.adapter else 0.0 for part in parts)
        has_bias = any(part.linear.bias for part in parts)
        config = LayerConfig(
            strides=tuple(output.stride for output in group.outputs),
            scheme=group.linears[0].scheme,
            **_norm_settings(norm),
            post_eps=post.norm.eps if post else 0.0,
            post_gain_offset=post.norm.gain_offset if post else 0.0,
            adapter_scales=scales if adapted else (),
            activation=group.activation,
            gated=group.is_gated,
            unbiased=tuple(at for at, part in enumerate(parts) if part.linear.bias is None and has_bias),
            scale=group.scale,
            cap=group.cap,
            rotated=len(group.ropes),
            head_size=rope.head_size if rope else 0,
            unrotated=rope.unrotated if rope else 0,
            interleaved=bool(rope and rope.interleaved),
        )
        with self._inserting():
            operands = (
                self._rows(post.norm.x if post else norm.x if norm else parts[0].linear.x),
                [self._slice(self._row_major(p.linear), 0, p.start, p.stop) for p in parts],
                self._slices(parts, "bias"),
                norm and norm.gain,
                norm and norm.shift,
                group.residual and self._rows(self._uncopied(group.residual)),
                [self._table(table, rope) for table in rope.tables] if rope else [],
                self._slices(parts, "scales"),
                self._slices(parts, "offsets"),
                parts[0].linear.input_scale,
                post and self._rows(self._uncopied(post.skip)),
                post and post.norm.gain,
                [self._row_major(adapter.down) for _, adapter in adapted],
                [self._slice(self._row_major(adapter.up), 0, p.start, p.stop) for p, adapter in adapted],
            )
            replaced = [output.replaces for output in group.outputs] + ([{post.total: 0}] if post else [])
            node = self._replace(replaced, op.fused_linear, *operands, op.encode(config))
        self._tidy()
        return Call(node, Operands, config)

    def replace_heads(self, ropes: list[Rope]) -> Call:
        first, norms = ropes[0], [rope.norm for rope in ropes if rope.norm]
        config = HeadsConfig(
            starts=tuple(rope.start for rope in ropes),
            counts=tuple(rope.heads for rope in ropes),
            head_size=first.head_size,
            head_stride=first.head_stride,
            interleaved=first.interleaved,
            is_across_heads=first.is_across_heads,
            **_norm_settings(first.norm),
        )
        with self._inserting():
            operands = (
                [self._rows(rope.linear.result) for rope in ropes],
                [norm.gain for norm in norms if norm.gain],
                [norm.shift for norm in norms if norm.shift],
                [self._table(table, first) for table in first.tables],
            )
            replaced = [{rope.result: 0} for rope in ropes]
            node = self._replace(replaced, op.fused_heads, *operands, op.encode(config))
        self._tidy()
        return Call(node, HeadsOperands, config)

    def replace_complex_products(self) -> None:
        """Spell out in real numbers a RoPE that multiplies pairs of channels as complex ones."""
        for node in self._graph.find_nodes(op="call_function", target=aten.view_as_real.default):
            product: Any = node.args[0]
            for pairs, turns in (
                (product.args, product.args[::-1]) if product.target is aten.mul.Tensor else ()
            ):
                is_paired = getattr(pairs, "target", None) is aten.view_as_complex.default
                is_alike = getattr(value_of(turns), "dtype", None) == value_of(product).dtype
                if (
                    is_paired
                    and is_alike
                    and not value_of(turns).is_conj()
                    and self._views.is_contiguous(node)
                ):
                    with self._graph.inserting_before(node):
                        factors = pairs.args[0], emit(aten.view_as_real.default, turns)
                        a, b, cos, sin = (emit(aten.select.int, x, -1, i) for x in factors for i in (0, 1))
                        terms = [
                            emit(aten.mul.Tensor, *xs) for xs in ((a, cos), (b, sin), (b, cos), (a, sin))
                        ]
                        halves = [emit(aten.sub.Tensor, *terms[:2]), emit(aten.add.Tensor, *terms[2:])]
                        joined = emit(aten.stack.default, halves, -1)
                    if value_of(joined).dtype == value_of(node).dtype and self._views.is_contiguous(joined):
                        node.replace_all_uses_with(joined)
                    break
        self._graph.eliminate_dead_code()

    def replace_outer_products(self) -> None:
        """A product of depth 1, as of RoPE's frequencies and positions, needs no kernel of its own."""
        for node in self._graph.find_nodes(op="call_function", target=aten.bmm.default):
            if self._views.text(value_of(node.args[0]).shape[2]) == 1:
                with self._graph.inserting_before(node):
                    product = emit(aten.mul.Tensor, *node.args)
                if self._views.layout(node).matches(*self._views.layout(product)[:2]):
                    node.replace_all_uses_with(product)
        self._graph.eliminate_dead_code()

    def store_shared_tables(self, calls: list[Call]) -> None:
        """Have Inductor store a computed table once. It would compute each layer's view of it anew."""
        tables = [call.operands(*call.node.args[:-1]).tables for call in calls]
        readers = Counter(base for each in tables for base in {self._views.resolve(t).base for t in each})
        for node in (
            node for node, count in readers.items() if count > 1 and isinstance(node.target, core.Op)
        ):
            users = list(node.users)
            if launches(node) and self._views.is_contiguous(node):
                with self._graph.inserting_before(node.next):
                    stored = self._like(node, node, 0)
                for user in users:
                    user.replace_input_with(node, stored)

    def _inserting(self) -> Any:
        # The graph ends by writing to the inputs that it changes, and a kernel must read them before that.
        writes = self._graph.find_nodes(op="call_function", target=aten.copy_.default)
        return self._graph.inserting_before(writes[0] if writes else self._graph.output_node())

    def _replace(self, replaced: Sequence[dict[fx.Node, int]], target: Any, *args: Any) -> fx.Node:
        """Call an op. For each output, `replaced` has the nodes that become views of it, with offsets."""
        fused = emit(target, *args)
        fused.meta["fused"] = True
        for index, offsets in enumerate(replaced):
            result = emit(operator.getitem, fused, index)
            for node, offset in offsets.items():
                node.replace_all_uses_with(self._like(node, result, offset))
        return fused

    def _tidy(self) -> None:
        _put_in_order(self._graph)
        self._graph.eliminate_dead_code()

    def _rows(self, node: fx.Node) -> fx.Node:
        value = value_of(node)
        return node if value.dim() == 2 else emit(aten.view.default, node, [-1, value.shape[-1]])

    def _uncopied(self, node: Any) -> fx.Node:
        """Dropout leaves a copy, even when it drops nothing."""
        while node.target is aten.clone.default and self._views.is_contiguous(node.args[0]):
            node = node.args[0]
        return node  # type: ignore[no-any-return]

    def _slice(self, node: fx.Node, dim: int, start: int, stop: int) -> fx.Node:
        is_whole = (start, stop) == (0, value_of(node).shape[dim])
        return node if is_whole else emit(aten.slice.Tensor, node, dim, start, stop)

    def _row_major(self, linear: Linear) -> fx.Node:
        return linear.weight if linear.scheme else emit(aten.t.default, linear.weight)

    def _slices(self, parts: list[Columns], name: str) -> list[fx.Node]:
        """Each part's slice of its layer's bias, scales or offsets. A layer that has none is left out."""
        found = [(getattr(part.linear, name), part) for part in parts]
        return [self._slice(node, 0, part.start, part.stop) for node, part in found if node is not None]

    def _table(self, table: Table, rope: Rope) -> fx.Node:
        """The kernels take a row for each token, or one for all. A batch's sequences may share theirs."""
        channels, tokens = table.channels, value_of(rope.linear.x).shape[0]
        rows = self._rows(
            emit(aten.slice.Tensor, table.node, -1, channels.start, channels.stop, channels.step)
        )
        if self._views.text(count := value_of(rows).shape[0]) in (1, self._views.text(tokens)):
            return rows
        return emit(aten.repeat.default, rows, [self._size(tokens // count), 1])

    def _like(self, node: fx.Node, result: fx.Node, offset: int) -> fx.Node:
        """A view of `result` with exactly the layout of `node`, so that all that follows stays valid."""
        old: Tensor = value_of(node)
        shape, strides = ([self._size(size) for size in sizes] for sizes in (old.shape, old.stride()))
        view = emit(aten.as_strided.default, result, shape, strides, offset)
        view.meta["stack_trace"] = node.meta.get("stack_trace")
        return view

    def _size(self, size: Any) -> Any:
        text = self._views.text(size)
        return emit(evaluate, text, self._sizes) if isinstance(text, str) else text


def emit(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call, with its fake value, where its arguments' graph is inserting."""
    sources: list[fx.Node] = []
    fx.node.map_arg(args, sources.append)
    node = sources[0].graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*fx.node.map_arg(args, value_of), **kwargs)
    return node


def _norm_settings(norm: Norm | None) -> dict[str, Any]:
    return {"norm": norm.kind, "eps": norm.eps, "gain_offset": norm.gain_offset} if norm else {}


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
