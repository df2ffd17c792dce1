"""Find the writes to a static KV cache that attention's own kernel can do.

The rest of fusion, and Inductor, do not see such a write happen. So it is taken over only if nothing else in
the piece touches that memory, and if the layers that share the memory must run in their order anyway.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graphcomp._splitting import effects
from graphcomp._splitting.effects import name_of, value_of
from graphcomp._torch import core
from graphcomp._tracing.shapes import Layout
from graphcomp.custom_ops._attention.dense.operands import MAX_NEW
from graphcomp.custom_ops._fusion.patterns.attention import Writes, memory_of
from graphcomp.custom_ops._fusion.patterns.editor import emit
from graphcomp.custom_ops._fusion.patterns.views import Views, ancestors, is_view

aten = torch.ops.aten


class CacheWrite(NamedTuple):
    """`cache[b, :, positions[b, i]] = rows[b, :, i]`."""

    node: fx.Node
    rows: fx.Node  # [batch, heads, new rows, size]
    positions: fx.Node  # [batch or 1, new rows]
    may_be_negative: bool


def find_cache_writes(calls: list[fx.Node], views: Views) -> dict[fx.Node, list[CacheWrite]]:
    """For calls of dense attention, the writes to their keys and values. It adds views to the graph."""
    graph, found = calls[0].graph, dict[fx.Node, tuple[CacheWrite, CacheWrite]]()
    writes, inputs = Writes(graph), memory_of(graph.find_nodes(op="placeholder"))
    for call in calls:
        keys, values, plan = list[Any](call.args[1:4])
        if plan and memory_of([keys, values]) <= inputs and not overlap(keys, values):
            first, second = (_last_write(cache, call, writes, views) for cache in (keys, values))
            taken = {write.node for pair in found.values() for write in pair}
            if first and second and taken.isdisjoint((first.node, second.node)):
                earlier, later = sorted((first.node, second.node), key=writes.order.__getitem__)
                has_moved = writes.change([first.positions], earlier, later)
                if _are_equal(first.positions, second.positions) and not has_moved:
                    found[call] = first, second

    ops = (node for node in graph.nodes if isinstance(node.target, core.Op | core.HigherOrderOp))
    touched = {node: memory_of(effects.read_by(node)) for node in ops if effects.launches(node)}
    before, live = {call: runs_after(call) for call in calls}, runs_after(graph.output_node())
    while refused := [
        call for call in found if call not in live or not _is_alone(call, found, touched, before)
    ]:
        found = {call: pair for call, pair in found.items() if call not in refused}
    return {call: [_preserved(write, call, writes) for write in pair] for call, pair in found.items()}


def runs_after(node: fx.Node) -> set[fx.Node]:
    """The nodes whose values `node` needs. A tensor that only lends its shape or dtype is none of them."""
    lenders = (other for other in node.graph.nodes if reads_no_values(other))
    return ancestors(node.all_input_nodes, stop=lenders)


def reads_no_values(node: fx.Node) -> bool:
    name = name_of(node) if isinstance(node.target, core.Op) else ""
    return name.startswith(("new_", "sym_")) or name.endswith("_like")


def overlap(first: Any, second: Any) -> bool:
    """Whether two tensors may share an element."""
    if memory_of(first) != memory_of(second):
        return False
    one, other = _extent(first), _extent(second)
    return not one or not other or (one.start < other.stop and other.start < one.stop)


def _extent(node: Any) -> range | None:
    """The part of its storage that a tensor lies in, at any size."""
    value = value_of(node)
    if isinstance(value, Tensor):
        numbers = value.storage_offset(), *value.shape, *value.stride()
        if all(isinstance(number, int) for number in numbers):
            return range(numbers[0], numbers[0] + Layout.of(value).span)  # type: ignore[arg-type]
    return _extent(node.args[0]) if is_view(node) or effects.tensors_of(_target(node)) else None


def _target(node: Any) -> Any:
    return node.args[0] if name_of(node) in ("index_put_", "index_copy_", "scatter_") else None


def _is_alone(
    call: fx.Node,
    found: dict[fx.Node, Any],
    touched: dict[fx.Node, set[int]],  # the memory that each op reads or writes
    before: dict[fx.Node, set[fx.Node]],  # for each call, what it runs after
) -> bool:
    memory = memory_of(call.args[1:3])
    owners = {write.node: owner for owner, pair in found.items() for write in pair}
    users = [node for node, read in touched.items() if read & memory]
    for node in users:
        caches = slice(0, 1) if node in owners else slice(1, 3) if node in before else None
        if not caches or memory & memory_of([node.args[: caches.start], node.args[caches.stop :]]):
            return False
    # Each write moves down to its attention, and may pass no other on the way.
    turns = [turn for turn, _ in itertools.groupby(owners.get(node, node) for node in users)]
    is_ordered = all(turn is call or turn in before[call] or call in before[turn] for turn in turns)
    return is_ordered and len(turns) == len(set(turns))


def _preserved(write: CacheWrite, call: fx.Node, writes: Writes) -> CacheWrite:
    """The kernel reads a write's operands later than the write did, so any that change are copied."""
    with call.graph.inserting_before(write.node):
        rows, positions = (
            emit(aten.clone.default, each) if writes.change([each], write.node, call) else each
            for each in (write.rows, write.positions)
        )
    return write._replace(rows=rows, positions=positions)


def _last_write(cache: fx.Node, call: fx.Node, writes: Writes, views: Views) -> CacheWrite | None:
    earlier = (node for node in reversed(writes.memory) if writes.order[node] < writes.order[call])
    node: Any = next((node for node in earlier if _target(node) and overlap(_target(node), cache)), None)
    if node is None or not (parts := _parts(node)):
        return None
    dim, index, rows = parts
    target = value_of(_target(node))
    dims = _matching_dims(target, value_of(cache), views)
    is_index = value_of(index).dtype in (torch.int32, torch.int64) and value_of(index).device == target.device
    if not dims or dims[2] != dim % target.dim() or not is_index or value_of(rows).device != target.device:
        return None
    with node.graph.inserting_before(node):
        rows = _arranged(rows, target.dim(), dims)
        if name_of(node) != "scatter_":
            positions = emit(aten.unsqueeze.default, index, 0)
        elif (index := _arranged(index, target.dim(), dims)) and _is_by_row(index, rows, views):
            positions = emit(aten.select.int, emit(aten.select.int, index, 3, 0), 1, 0)
        else:
            return None
    if not rows or value_of(positions).dim() != 2:
        return None
    count, (batch, heads, _, size) = views.text(value_of(positions).shape[1]), value_of(cache).shape
    is_whole = [*map(views.text, value_of(rows).shape)] == [*map(views.text, (batch, heads, count, size))]
    is_readable = value_of(rows).dtype == target.dtype and views.text(value_of(rows).stride(3)) == 1
    # Attention has been found to have few queries, and as a rule each brings one row.
    is_few = count == views.text(value_of(call.args[0]).shape[2]) or count in range(1, MAX_NEW + 1)
    fits = is_whole and is_readable and is_few
    return CacheWrite(node, rows, positions, name_of(node) == "index_put_") if fits else None


def _parts(node: Any) -> tuple[int, Any, Any] | None:
    """The dimension, the index and the values of a write."""
    if node.target in (aten.index_copy_.default, aten.scatter_.src) and len(node.args) == 4:
        return node.args[1:]  # type: ignore[no-any-return]
    if node.target is not aten.index_put_.default:
        return None
    named = core.named_arguments(node.target, node.args, node.kwargs)
    indices = [(dim, index) for dim, index in enumerate(named["indices"]) if index is not None]
    return (*indices[0], named["values"]) if len(indices) == 1 and not named["accumulate"] else None


def _matching_dims(target: Tensor, cache: Tensor, views: Views) -> list[int | None] | None:
    """If both have the same elements, the target's dimension for each of the cache's; None for size 1."""
    ours, theirs = (
        [(views.text(size), views.text(stride)) for size, stride in zip(t.shape, t.stride(), strict=True)]
        for t in (cache, target)
    )
    dims = [theirs.index(pair) if pair[0] != 1 and pair in theirs else None for pair in ours]
    counts = {sum(size != 1 for size, _ in pairs) for pairs in (ours, theirs)} | {len(set(dims) - {None})}
    is_aligned = views.text(target.storage_offset()) == views.text(cache.storage_offset())
    return dims if len(counts) == 1 and is_aligned and target.dtype == cache.dtype else None


def _arranged(node: Any, rank: int, dims: list[int | None]) -> Any:
    """A tensor that is laid out like a write's target, as `[batch, heads, rows, size]`; or None."""
    if value_of(node).dim() > rank:
        return None
    while value_of(node).dim() < rank:
        node = emit(aten.unsqueeze.default, node, 0)
    kept = [dim for dim in dims if dim is not None]
    node = emit(aten.permute.default, node, [*(dim for dim in range(rank) if dim not in kept), *kept])
    for _ in range(rank - len(kept)):
        node = emit(aten.select.int, node, 0, 0)
    for at in (at for at, dim in enumerate(dims) if dim is None):
        node = emit(aten.unsqueeze.default, node, at)
    return node


def _is_by_row(index: fx.Node, rows: Any, views: Views) -> bool:
    """Whether a scatter's index is the same for all the heads and channels of a row."""
    value = value_of(index)
    is_spread = all(views.text(value.shape[dim]) == 1 or views.text(value.stride(dim)) == 0 for dim in (1, 3))
    return is_spread and views.have_one_shape(index, rows)


def _are_equal(first: Any, second: Any) -> bool:
    """Whether two nodes are the same views of one node."""
    if first is second or not (is_view(first) and first.target == second.target):
        return first is second
    return first.args[1:] == second.args[1:] and _are_equal(first.args[0], second.args[0])
