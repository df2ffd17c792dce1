"""The router's kernels. Their references are in `scores.py` and `fused.py`."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._moe.kernels import follow

_TAKEN = tl.constexpr(-(2**31))
_IDS = tl.constexpr(4096)  # at least `MAX_EXPERTS`


@triton.jit
def router_kernel(
    x: tl.tensor,  # [tokens, H]
    gain: tl.tensor,  # [H], or None
    weight: tl.tensor,  # [E, H]
    bias: tl.tensor,  # [E], or None
    logits: tl.tensor,  # [tokens, E]
    normed: tl.tensor,  # [tokens, H]; None if there is no norm
    E: tl.constexpr,
    H: tl.constexpr,
    CONFIG: tl.constexpr,  # a `RouterConfig`
    BN: tl.constexpr,
    BH: tl.constexpr,  # at least H
    PDL: tl.constexpr,
) -> None:
    """An RMS norm and the router's product. The experts need the normalised row too, so it is stored."""
    if PDL and not CONFIG.prefetch:
        gdc_wait()
    token, expert, h = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN), tl.arange(0, BH)
    rows = tl.load(weight + expert[:, None] * H + h[None, :], (expert < E)[:, None] & (h < H)[None, :], 0.0)
    gains = tl.load(gain + h, h < H, 0.0).to(tl.float32) + CONFIG.gain_offset if gain is not None else 1.0
    offset = tl.load(bias + expert, expert < E, 0.0).to(tl.float32) if bias is not None else 0.0
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    value = tl.load(x + token * H + h, h < H, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(value * value) / H + CONFIG.eps) if normed is not None else 1.0
    value *= gains
    total = tl.sum(rows.to(tl.float32) * value[None, :], 1)
    tl.store(logits + token * E + expert, total * scale + offset, expert < E)
    if normed is not None:
        tl.store(normed + token * H + h, value * scale, (h < H) & (tl.program_id(0) == 0))


@triton.jit
def route_kernel(
    logits: tl.tensor,  # [tokens, E]
    bias: tl.tensor,  # see `Scores`
    scales: tl.tensor,
    weights: tl.tensor,  # [tokens, top_k]
    ids: tl.tensor,  # [tokens, top_k]
    E: tl.constexpr,
    ROUTING: tl.constexpr,
    BE: tl.constexpr,  # at least E
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BE)[None, :]
    rank, weight = rank_experts(logits + token * E, bias, scales, expert, ROUTING.top_k, E, ROUTING)
    tl.store(weights + token * ROUTING.top_k + rank, weight, rank < ROUTING.top_k)
    tl.store(ids + token * ROUTING.top_k + rank, expert, rank < ROUTING.top_k)


@triton.jit
def rank_experts(
    logits: tl.tensor,  # [E]
    bias: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,  # [copies, BE]: each row counts from 0. A row for each warp spares them any exchange.
    count: tl.tensor,  # how many to rank; the weights are right only if this is `top_k`
    E: tl.constexpr,
    ROUTING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One token's rank and weight for each expert. Those that are not chosen have a rank past all others."""
    exists = expert < E
    logit = tl.load(logits + expert, exists, -float("inf"), cache_modifier=".cg").to(tl.float32)
    if ROUTING.is_sigmoid:
        score = tl.sigmoid(logit)
    else:
        score = tl.exp(logit - tl.max(logit, 1, keep_dims=True))
        score /= tl.sum(score, 1, keep_dims=True)

    if bias is None and ROUTING.groups == 1:
        HAS_ROOM: tl.constexpr = logits.dtype.element_ty.primitive_bitwidth == 16
        rank = _rank(_ordered(logit), expert, count, HAS_ROOM)
    else:
        key = score
        if bias is not None:
            key += tl.load(bias + expert, exists, 0.0, cache_modifier=".cg").to(tl.float32)
        if ROUTING.groups > 1:
            is_kept = _in_best_groups(key, expert, E, ROUTING)
            key = tl.where(is_kept, key, 0.0 if ROUTING.zeroes_others else -float("inf"))
        rank = _rank(tl.where(exists, _ordered(key), _TAKEN), expert, count, False)

    if ROUTING.renormalize:
        score /= tl.sum(tl.where(rank < count, score, 0.0), 1, keep_dims=True) + ROUTING.eps
    if scales is not None:
        score *= tl.load(scales + expert, exists, 0.0, cache_modifier=".cg").to(tl.float32)
    return rank, score * ROUTING.factor


@triton.jit
def _in_best_groups(key: tl.tensor, expert: tl.tensor, E: tl.constexpr, ROUTING: tl.constexpr) -> tl.tensor:
    group, totals = expert // (E // ROUTING.groups), tl.full(key.shape, -float("inf"), tl.float32)
    GROUPS: tl.constexpr = ROUTING.groups
    for each in tl.static_range(GROUPS):
        inside = tl.where(group == each, key, -float("inf"))
        best = tl.max(inside, 1, keep_dims=True)
        if ROUTING.group_top == 2:
            first = tl.min(tl.where(inside == best, expert, _IDS), 1, keep_dims=True)
            best += tl.max(tl.where(expert == first, -float("inf"), inside), 1, keep_dims=True)
        totals = tl.where(group == each, best, totals)
    return _rank(_ordered(totals), group, ROUTING.top_groups, False) < ROUTING.top_groups


@triton.jit
def _ordered(value: tl.tensor) -> tl.tensor:
    """Integers in the floats' order. They reduce in one instruction, and give distinct ids even for NaN."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value != value, 2**31 - _IDS, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


@triton.jit
def _rank(key: tl.tensor, index: tl.tensor, count: tl.tensor, HAS_ROOM: tl.constexpr) -> tl.tensor:
    """Of equal keys the lower index goes first. With HAS_ROOM, the keys' low bits are free to say so."""
    if HAS_ROOM:
        key += _IDS - 1 - index
    rank = tl.full(key.shape, _IDS, tl.int32)
    for place in range(count):
        is_next = key == tl.max(key, 1, keep_dims=True)
        if not HAS_ROOM:
            is_next = index == tl.min(tl.where(is_next, index, _IDS), 1, keep_dims=True)
        rank, key = tl.where(is_next, place, rank), tl.where(is_next, _TAKEN, key)
    return rank
