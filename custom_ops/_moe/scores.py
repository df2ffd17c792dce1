"""How a router's logits become ids and weights, in plain torch. The kernels are held to this."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How logits become ids and weights. The kernels get it whole, as a compile-time constant."""

    top_k: int
    is_sigmoid: bool = False  # an expert's score is the sigmoid of its logit, and not a softmax
    renormalize: bool = True  # divide the kept scores by their sum plus `eps`
    eps: float = 0.0
    factor: float = 1.0
    groups: int = 1  # of neighbouring experts, of which a token may use only the best `top_groups`
    top_groups: int = 1
    group_top: int = 1  # a group is judged by the sum of its best one or two scores
    zeroes_others: bool = False  # experts of other groups still compete, with a score of zero


class Scores(NamedTuple):
    logits: Tensor  # [tokens, E]
    bias: Tensor | None = None  # [E]: added to the scores for choosing, but not for weighting
    scales: Tensor | None = None  # [E]: multiplies each expert's weight


def route_reference(
    scores: Scores, routing: Routing, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    logits, bias, scales = scores
    odds = logits.to(dtype).sigmoid() if routing.is_sigmoid else logits.to(dtype).softmax(1)
    keys = odds + bias if bias is not None else odds if routing.groups > 1 else logits
    if routing.groups > 1:
        grouped = keys.unflatten(1, (routing.groups, -1))
        kept = _best(grouped.topk(routing.group_top).values.sum(2), routing.top_groups)
        is_out = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter(1, kept, False)
        keys = grouped.masked_fill(is_out[:, :, None], 0.0 if routing.zeroes_others else -math.inf).flatten(1)
    ids = _best(keys, routing.top_k)
    weights = odds.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + routing.eps)
    return weights * routing.factor * (1 if scales is None else scales[ids]), ids.int().contiguous()


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]
