"""The kernels that grow a tree. Their references are in `drafting.py`.

None is a dependent launch, which tree attention relies on: see `_attention/tree/kernels.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphcomp._codegen.launch import launch
from graphcomp.custom_ops._device import LOWEST, padded
from graphcomp.custom_ops._drafting.records import Candidates, Tree
from graphcomp.custom_ops._sampling.bits import LEAST_KEY, key_index, key_score, sort_key

_PART = 1024  # logits that one warp shortlists


def expand(
    candidates: Candidates,
    frontier: Tensor,
    logits: Tensor,
    vocabulary: Tensor | None,
    start: int,
    width: int,
) -> None:
    rows, size = logits.shape
    parts = triton.cdiv(size, _PART)
    shortlists = logits.new_empty((rows, parts, width), dtype=torch.int64)
    log_totals = logits.new_empty((rows, parts), dtype=torch.float32)
    shared, shape = (shortlists, log_totals), {"WIDTH": width, "PARTS": parts, "num_warps": 1}
    launch(
        _shortlist_kernel, (rows, parts), *shared, logits, logits.stride(0), SIZE=size, PART=_PART, **shape
    )
    sizes = (frontier.stride(0), candidates.tokens.stride(0), start)
    launch(_expand_kernel, tuple(frontier.shape), *shared, *candidates, frontier, vocabulary, *sizes, **shape)


def select(
    candidates: Candidates, span: range, count: int, held: Tensor, lengths: Tensor, steps: int
) -> Tree:
    requests, members = len(held), held.shape[1] + count
    tokens, positions, parents = (held.new_empty((requests, count)) for _ in range(3))
    visible = held.new_empty((requests, count, members), dtype=torch.bool)
    tree = Tree(held.new_empty((requests, members)), tokens, positions, parents, visible)
    launch(
        _select_kernel,
        (requests,),
        *candidates,
        *tree,
        held if held.shape[1] else None,
        lengths,
        lengths.stride(0),
        candidates.tokens.stride(0),
        span.start,
        held.shape[1],
        SPAN=len(span),
        COUNT=count,
        MEMBERS=padded(members),
        STEPS=steps,
        num_warps=1 if max(len(span), count * members) <= 256 else 4,
    )
    return tree


@triton.jit
def _shortlist_kernel(
    shortlists: tl.tensor,  # [rows, PARTS, WIDTH]
    log_totals: tl.tensor,  # [rows, PARTS]
    logits: tl.tensor,  # [rows, SIZE]
    logits_stride: tl.tensor,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The largest logits of one part of a row, and the part's share of the softmax's denominator."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = part * PART + tl.arange(0, PART)
    scores = tl.load(logits + row * logits_stride + token, token < SIZE, LOWEST).to(tl.float32)
    scores = tl.where(token < SIZE, tl.where(scores > LOWEST, scores, LOWEST), LOWEST)
    tl.store(log_totals + row * PARTS + part, _log_total(scores))
    keys = tl.where(token < SIZE, sort_key(scores, token), LEAST_KEY)
    for place in tl.static_range(WIDTH):
        best = tl.max(keys)
        tl.store(shortlists + (row * PARTS + part) * WIDTH + place, best)
        keys = tl.where(keys == best, LEAST_KEY, keys)


@triton.jit(do_not_specialize=["frontier", "frontier_stride", "stride", "start"])
def _expand_kernel(
    shortlists: tl.tensor,
    log_totals: tl.tensor,
    tokens: tl.tensor,  # the candidates: [requests, stride]
    scores: tl.tensor,
    parents: tl.tensor,
    frontier: tl.tensor,  # [requests, nodes]
    vocabulary: tl.tensor,  # or None
    frontier_stride: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.program_id(1)
    row = request * tl.num_programs(1) + node
    parent = tl.load(frontier + request * frontier_stride + node)
    entry, part = tl.arange(0, padded(PARTS * WIDTH)), tl.arange(0, padded(PARTS))
    keys = tl.load(shortlists + row * PARTS * WIDTH + entry, entry < PARTS * WIDTH, LEAST_KEY)
    log_total = _log_total(tl.load(log_totals + row * PARTS + part, part < PARTS, float("-inf")))
    inherited = tl.load(scores + request * stride + parent)

    child = tl.arange(0, padded(WIDTH))
    winners = tl.zeros(child.shape, tl.int64)
    for place in tl.static_range(WIDTH):
        best = tl.max(keys)
        winners, keys = tl.where(child == place, best, winners), tl.where(keys == best, LEAST_KEY, keys)
    live, token, logprob = child < WIDTH, key_index(winners), key_score(winners) - log_total
    if vocabulary is not None:
        token = tl.load(vocabulary + token, live)
    at = request * stride + start + node * WIDTH + child
    tl.store(tokens + at, token, live)
    tl.store(
        scores + at, tl.where(logprob == logprob, inherited + tl.minimum(logprob, 0), float("-inf")), live
    )
    tl.store(parents + at, parent, live)


@triton.jit(do_not_specialize=["lengths", "lengths_stride", "stride", "start", "held"])
def _select_kernel(
    tokens: tl.tensor,  # the candidates: [requests, stride]
    scores: tl.tensor,
    parents: tl.tensor,
    members: tl.tensor,  # the tree
    tree_tokens: tl.tensor,
    positions: tl.tensor,
    tree_parents: tl.tensor,
    visible: tl.tensor,
    earlier: tl.tensor,  # [requests, held], or None
    lengths: tl.tensor,
    lengths_stride: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    held: tl.tensor,
    SPAN: tl.constexpr,
    COUNT: tl.constexpr,
    MEMBERS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    tokens, scores, parents = tokens + request * stride, scores + request * stride, parents + request * stride
    node, place, width = tl.arange(0, padded(COUNT)), tl.arange(0, MEMBERS), held + COUNT
    members += request * width
    length = tl.load(lengths + request * lengths_stride)
    if earlier is not None:
        tl.store(members + place, tl.load(earlier + request * held + place, place < held), place < held)

    offset = tl.arange(0, padded(SPAN))
    keys = sort_key(tl.load(scores + start + offset, offset < SPAN, 0.0), offset)
    keys = tl.where(offset < SPAN, keys, LEAST_KEY)
    for _ in range(COUNT):
        keys = tl.where(keys == tl.max(keys), LEAST_KEY, keys)
    taken = (keys == LEAST_KEY) & (offset < SPAN)
    tl.store(members + held + tl.cumsum(taken.to(tl.int32), 0) - 1, start + offset, taken)
    tl.debug_barrier()

    live, at = node < COUNT, request * COUNT + node
    member = tl.load(members + place, place < width, -2).to(tl.int32)[None, :]
    ancestor = tl.load(members + held + node, live, 0).to(tl.int32)
    tl.store(tree_tokens + at, tl.load(tokens + ancestor), live)
    seen = ancestor[:, None] == member
    for generation in tl.static_range(STEPS):
        ancestor = tl.load(parents + ancestor, ancestor > 0, -1).to(tl.int32)
        if generation == 0:
            tl.store(
                tree_parents + at, tl.max(tl.where(ancestor[:, None] == member, place, -1), 1) - held, live
            )
        seen |= ancestor[:, None] == member
    tl.store(positions + at, length + tl.sum(seen.to(tl.int32), 1) - 1, live)
    tl.store(visible + at[:, None] * width + place, seen, live[:, None] & (place < width))


@triton.jit
def _log_total(scores: tl.tensor) -> tl.tensor:
    top = tl.max(scores)
    return top + tl.log(tl.sum(tl.exp(scores - top)))
