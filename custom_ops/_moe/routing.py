"""Choose each token's experts from the router's logits."""

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp._split_op import inlined, split_op
from graphcomp.custom_ops._moe.layer import MAX_EXPERTS, can_inline, uses_kernels
from graphcomp.custom_ops._moe.scores import Routing, Scores, route_reference

ROUTE = "graphcomp::route"


def route(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """Take a softmax over the experts, in float32, and keep each token's `top_k` likeliest.

    Args:
        logits: `[tokens, experts]`.
        top_k: Experts for each token. Of equal logits, the lower id goes first.
        renormalize: Scale the kept weights so that they sum to one.

    Returns:
        float32 weights and int32 ids, `[tokens, top_k]` each, the likeliest first.
    """
    if logits.dim() != 2 or not logits.is_floating_point():
        raise GraphcompError(
            f"route needs floating logits [tokens, experts], got {logits.dtype} {list(logits.shape)}."
        )
    if logits.shape[1] > MAX_EXPERTS:
        raise GraphcompError(
            f"route takes at most {MAX_EXPERTS} experts, got {logits.shape[1]}. Use torch.topk."
        )
    if type(top_k) is not int or not 1 <= top_k <= logits.shape[1]:
        raise GraphcompError(f"top_k must be an integer from 1 to {logits.shape[1]} experts, got {top_k!r}.")
    return _route(logits, top_k, renormalize)


def _empty(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@split_op(ROUTE, fake=_empty, capturable=True)
def _route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    routing = Routing(top_k=top_k, renormalize=renormalize)
    if not uses_kernels(logits):
        return route_reference(Scores(logits), routing)
    from graphcomp.custom_ops._moe import run  # it loads Triton

    return run.route(Scores(logits), routing)


inlined[ROUTE] = can_inline
