"""Say what the fusion pass has left in a graph that it might have fused, and why. For `explain`."""

from collections.abc import Iterator

from torch import fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp.custom_ops._attention.dense.op import dense_attention
from graphcomp.custom_ops._attention.dense.operands import MAX_TOKENS
from graphcomp.custom_ops._fusion.patterns.linears import as_linear, obstacle
from graphcomp.custom_ops._fusion.patterns.views import Views, ancestors

_NORMS = ("rsqrt", "_fused_rms_norm", "native_layer_norm")
_ACTIVATIONS = ("silu", "gelu", "relu", "tanh")


def misses(graph: fx.Graph, views: Views) -> Iterator[tuple[fx.Node, str]]:
    """Each node, with a cause that completes "it is not fused, because"."""
    for node in graph.nodes:
        if node.op == "call_function" and (cause := _cause(node, views)):
            yield node, cause


def _cause(node: fx.Node, views: Views) -> str | None:
    name = name_of(node)
    if linear := as_linear(node):
        x = value_of(linear.x)
        depth, width = views.text(x.shape[1]), views.text(linear.width)
        if not isinstance(depth, int) or not isinstance(width, int):  # a product of activations
            return None
        why = obstacle(linear, views) or f"the kernels take up to {linear.most_rows} rows"
        return f"{linear.scheme} linear {depth} -> {width}: {why}".lstrip()
    if name.startswith("_scaled_dot_product"):
        tokens, length = (views.text(value_of(operand).shape[2]) for operand in node.args[:2])
        if tokens != length:
            return f"attention has over {MAX_TOKENS} queries, dropout, `is_causal`, or an unusual head size"
    if name in ("index_put", "index_copy", "scatter") and dense_attention in (
        n.target for n in _descendants(node)
    ):
        return "a write to a KV cache is of another form, or other ops use that cache"
    if name in _NORMS or (name == "pow" and node.args[1] == -0.5):
        if any(other.meta.get("fused") for other in _descendants(node)):
            return "a norm before a fused kernel is of another form, or has other ops after it"
        return "a norm feeds no fused linear layer"
    if name in _ACTIVATIONS:
        if any(other.meta.get("fused") for other in ancestors([node])):
            return f"`{name}` is part of another formula, or its linear layer's result has other uses"
        return f"`{name}` follows no fused linear layer"
    if name == "neg" and any(name_of(user) in ("cat", "stack") for user in node.users):
        return "RoPE is of another form, or follows no fused linear layer"
    return None


def _descendants(node: fx.Node) -> Iterator[fx.Node]:
    found = {node}
    for other in node.graph.nodes:
        if not found.isdisjoint(other.all_input_nodes):
            found.add(other)
            yield other
