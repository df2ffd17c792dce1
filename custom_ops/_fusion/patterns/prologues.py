"""Find what a fused layer can do to its input before the product."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from graphcomp._splitting.effects import name_of, value_of
from graphcomp.custom_ops._fusion import op
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.layer import Operands
from graphcomp.custom_ops._fusion.patterns.formulas import Norm, find_norm
from graphcomp.custom_ops._fusion.patterns.groups import Group
from graphcomp.custom_ops._fusion.patterns.views import Views, ancestors


@dataclass(frozen=True)
class PostNorm:
    """`total = skip + norm(x)`: how the block before ends, in models that normalise a block's result."""

    total: fx.Node
    skip: fx.Node
    norm: Norm


def _is_kept(x: fx.Node, dtype: Any, views: Views) -> bool:
    """Whether a norm's result must be stored anyway, as the residual of a model that normalises last."""
    origin = views.origin(x, dtype)
    kept: list[Any] = [
        Operands(*node.args[:-1]).residual
        for node in x.graph.find_nodes(op="call_function", target=op.fused_linear)
    ]
    kept += x.graph.output_node().all_input_nodes
    return origin is not None and any(
        isinstance(node, fx.Node) and views.origin(node, dtype) is origin for node in kept
    )


def find_prologue(group: Group, views: Views) -> tuple[PostNorm | None, Norm | None]:
    """The steps before a group's product, in their order."""
    x, dtype = group.linears[0].x, group.linears[0].dtype
    norm = find_norm(x, dtype, views)
    if norm and (
        not tiles.can_normalise(value_of(norm.x)) or (norm.kind == "layer" and _is_kept(x, dtype, views))
    ):
        norm = None
    total: Any = views.origin(norm.x if norm else x, dtype)
    if not total or name_of(total) != "add" or total.kwargs or not views.have_one_shape(total, *total.args):
        return None, norm
    if total in ancestors(group.operands):  # the kernel could not both read and write it
        return None, norm
    for skip, term in (total.args, total.args[::-1]):
        is_dense = value_of(skip).dtype == value_of(total).dtype == dtype and views.is_contiguous(skip)
        post = find_norm(term, dtype, views) if is_dense else None
        if post and post.kind == "rms" and post.shift is None and tiles.can_normalise(value_of(post.x)):
            return PostNorm(total, skip, post), norm
    return None, norm
