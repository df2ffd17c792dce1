"""Replace plain PyTorch attention, and the cache write before it, by the dense kernel.

It takes two steps. `place_attention` needs the graph as it was traced, where the order of its writes can be
seen. `complete_attention` runs on the pure graph that the rest of fusion works on.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from graphcomp._splitting.effects import value_of
from graphcomp.custom_ops._attention.dense import op
from graphcomp.custom_ops._attention.dense.operands import Operands, Plan
from graphcomp.custom_ops._fusion.patterns.attention import Attention, find_attention
from graphcomp.custom_ops._fusion.patterns.cache_writes import (
    CacheWrite,
    find_cache_writes,
    overlap,
    runs_after,
)
from graphcomp.custom_ops._fusion.patterns.editor import emit
from graphcomp.custom_ops._fusion.patterns.views import Views

aten = torch.ops.aten


def place_attention(graph: fx.Graph, views: Views, holds: Callable[[Any], bool]) -> bool:
    """Whether there was any. The calls that are given new rows do not store them yet."""
    graph.eliminate_dead_code()
    # One layer's result may be another's operand, so all are found before any is replaced.
    found = list(find_attention(graph, views, holds))
    calls = [_call(attention) for attention in found]
    for attention, call in zip(found, calls, strict=True):
        with graph.inserting_before(attention.result):
            attention.result.replace_all_uses_with(_laid_out_like(attention.result, call, views))
    graph.eliminate_dead_code()
    for step in (step for attention in found for step in attention.steps):
        if step in graph.nodes and not step.users:  # in place, so it did not count as dead
            graph.erase_node(step)
            graph.eliminate_dead_code()
    calls = [call for call in calls if call.users]
    for call, (keys, values) in find_cache_writes(calls, views).items() if calls else ():
        _take_over(call, keys, values, views)
    graph.eliminate_dead_code()
    return bool(calls)


def complete_attention(graph: fx.Graph) -> list[fx.Node]:
    """Have the calls store their new rows. From here on they are never dead code."""
    calls = graph.find_nodes(op="call_function", target=op.dense_attention)
    for call in calls:
        if _operands(call).new_keys is not None:
            with graph.inserting_before(call):
                call.replace_all_uses_with(emit(op.dense_attention_saving, *call.args))
            graph.erase_node(call)
    calls = [node for node in graph.nodes if node.target in (op.dense_attention, op.dense_attention_saving)]
    for node in (*calls, *graph.find_nodes(op="call_function", target=op.dense_plan)):
        node.meta["fused"] = True
    return calls


def allow_prefetch(call: fx.Node, calls: list[fx.Node], is_settled: bool, views: Views) -> None:
    """Let a call read its plan, keys and values before its wait, if no kernel in flight can write them.

    Attention lets the next kernel start only after its own wait. So all that an earlier call needed is final.
    """
    operands, before = _operands(call), runs_after(call)
    caches = operands.keys, operands.values
    others = [_operands(other) for other in calls if other is not call]
    written = [
        cache for other in others if other.new_keys is not None for cache in (other.keys, other.values)
    ]
    are_inputs = all(views.resolve(cache).base.op == "placeholder" for cache in caches)
    is_own = are_inputs and not any(overlap(cache, other) for cache in caches for other in written)
    plans = [_operands(other).plan for other in calls if other in before]
    is_final = operands.plan in plans if operands.plan else bool(plans) or is_settled
    call.args = tuple(operands._replace(prefetch=is_own and is_final))


def _operands(call: fx.Node) -> Any:
    return Operands(*call.args)  # type: ignore[arg-type]


def _call(attention: Attention) -> fx.Node:
    with attention.result.graph.inserting_before(attention.result):
        plan = _plan(attention.mask, None) if attention.mask else []
        operands = attention.q, attention.keys, attention.values, plan, None, None
        return emit(op.dense_attention, *operands, attention.scale, attention.is_safe, False)


def _plan(mask: fx.Node, positions: fx.Node | None) -> list[fx.Node]:
    plan = emit(op.dense_plan, mask, positions)
    return [emit(operator.getitem, plan, index) for index in range(len(Plan._fields))]


def _laid_out_like(old: fx.Node, new: fx.Node, views: Views) -> fx.Node:
    """Later views depend on the strides."""
    layout = views.layout(old)
    if layout.matches(*views.layout(new)[:2]):
        return new
    order = sorted(range(4), key=lambda dim: -layout.stride[dim])
    dense = emit(
        aten.clone.default, emit(aten.permute.default, new, order), memory_format=torch.contiguous_format
    )
    return emit(aten.permute.default, dense, [order.index(dim) for dim in range(4)])


def _take_over(call: fx.Node, keys: CacheWrite, values: CacheWrite, views: Views) -> None:
    operands, positions = _operands(call), keys.positions
    mask, length = operands.plan[0].args[0].args[0], value_of(operands.keys).shape[2]
    with call.graph.inserting_before(call):
        if views.text(value_of(positions).shape[0]) != views.text(value_of(mask).shape[0]) == 1:
            mask = emit(aten.expand.default, mask, [emit(aten.sym_size.int, positions, 0), -1, -1, -1])
        # The kernel drops a row that is out of range, where eager fails.
        length = length if isinstance(length, int) else emit(aten.sym_size.int, operands.keys, 2)
        least: Any = 0
        if keys.may_be_negative and values.may_be_negative:
            least = -length if isinstance(length, int) else emit(operator.neg, length)
        inside = emit(
            aten.logical_and.default,
            emit(aten.ge.Scalar, positions, least),
            emit(aten.lt.Scalar, positions, length),
        )
        emit(aten._assert_async.msg, emit(aten.all.default, inside), "A position is outside the KV cache.")
        call.args = tuple(
            operands._replace(plan=_plan(mask, positions), new_keys=keys.rows, new_values=values.rows)
        )
    for write in (keys, values):
        write.node.replace_all_uses_with(write.node.args[0])  # type: ignore[arg-type]
        call.graph.erase_node(write.node)
