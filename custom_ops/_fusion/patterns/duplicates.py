"""Compute once what every layer computes alike, such as a mask or the rows of RoPE's tables.

Each copy would be a kernel of its own between the fused ones.
"""

import operator
from typing import Any

import torch
from torch import fx

from graphcomp._splitting import effects
from graphcomp._splitting.effects import value_of
from graphcomp._torch import core, symbolic
from graphcomp._tracing.shapes import Spec
from graphcomp.custom_ops._attention.dense.op import dense_plan
from graphcomp.custom_ops._fusion.patterns.attention import memory_of
from graphcomp.custom_ops._fusion.patterns.cache_writes import reads_no_values
from graphcomp.custom_ops._fusion.patterns.views import Views

_PRODUCTS = ("mm", "addmm")


def merge_duplicates(graph: fx.Graph, views: Views) -> None:
    """The graph must be pure. What follows a linear layer is left as it is, for the patterns to find."""
    results = memory_of(graph.output_node().args)  # which must not come to share memory
    first, early = (
        dict[Any, fx.Node](),
        {node for node in graph.nodes if node.op in ("placeholder", "get_attr")},
    )

    def key_of(node: fx.Node) -> object:
        if isinstance(value_of(node), symbolic.SCALARS):
            return type(value_of(node)), views.text(value_of(node))
        args = list[Any](node.args)
        if reads_no_values(node):
            args[0] = Spec.of(value_of(args[0]), views.text)
        sources: list[fx.Node] = []
        fx.node.map_arg((args, node.kwargs), sources.append)
        # As text, in which 1 is not 1.0.
        return (node.target, repr((args, node.kwargs))) if early.issuperset(sources) else None

    for node in list(graph.nodes):
        if _is_repeatable(node) and (key := key_of(node)):
            early.add(node)
            if first.setdefault(key, node) is not node and results.isdisjoint(memory_of(node)):
                node.replace_all_uses_with(first[key])
                graph.erase_node(node)


def _is_repeatable(node: fx.Node) -> bool:
    if not isinstance(node.target, core.Op):
        is_size = node.op == "call_function" and isinstance(value_of(node), symbolic.SCALARS)
        return is_size or node.target is operator.getitem
    name = effects.name_of(node)
    is_known = "::" not in name or node.target is dense_plan
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return is_known and not (is_random or name in _PRODUCTS or effects.written_by(node))
