"""The kernels of `logprobs.py`. They read the logits once, where a softmax and a top-k would many times.

The first sums up each *group* of neighbouring logits by its peak and its total. The `top` likeliest tokens
lie in the `top` groups with the highest peaks, so the second kernel reads only those again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphcomp._codegen.launch import launch
from graphcomp.custom_ops._device import padded
from graphcomp.custom_ops._sampling.bits import LEAST_KEY, key_index, key_score, sort_key

_GROUP = 64
_GROUPS_A_PROGRAM = 32


def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, ...]:
    rows, vocabulary = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    groups = triton.cdiv(vocabulary, _GROUP)
    peaks, totals = (logits.new_empty((rows, groups), dtype=torch.float32) for _ in range(2))
    chosen = peaks.new_empty(rows)
    highest = peaks.new_empty((rows, top)) if top else None
    ids = peaks.new_empty((rows, top), dtype=torch.int64) if top else None
    shared = (logits, logits.stride(0), peaks, totals)
    sizes = {"VOCABULARY": vocabulary, "GROUP": _GROUP, "GROUPS": groups}
    grid = (rows, triton.cdiv(groups, _GROUPS_A_PROGRAM))
    launch(_groups_kernel, grid, *shared, **sizes, TILE=_GROUPS_A_PROGRAM, num_warps=4)
    launch(
        _logprobs_kernel,
        (rows,),
        *shared,
        tokens.contiguous(),
        chosen,
        highest,
        ids,
        **sizes,
        TOP=top,
        num_warps=8,
    )
    return tuple(result for result in (chosen, highest, ids) if result is not None)


@triton.jit
def _groups_kernel(
    logits: tl.tensor,  # [rows, VOCABULARY]
    logits_stride: tl.tensor,
    peaks: tl.tensor,  # [rows, GROUPS]
    totals: tl.tensor,  # [rows, GROUPS]: the sum of exp(logit - peak)
    VOCABULARY: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)
    scores = tl.load(logits + row * logits_stride + token, token < VOCABULARY, float("-inf")).to(tl.float32)
    peak = tl.max(scores, 1)
    total = tl.sum(tl.exp(scores - tl.where(peak == float("-inf"), 0.0, peak)[:, None]), 1)
    tl.store(peaks + row * GROUPS + group, peak, group < GROUPS)
    tl.store(totals + row * GROUPS + group, total, group < GROUPS)


@triton.jit(do_not_specialize=["tokens"])
def _logprobs_kernel(
    logits: tl.tensor,  # [rows, VOCABULARY]
    logits_stride: tl.tensor,
    peaks: tl.tensor,  # [rows, GROUPS]
    totals: tl.tensor,  # [rows, GROUPS]
    tokens: tl.tensor,  # [rows]
    chosen: tl.tensor,  # [rows]
    highest: tl.tensor,  # [rows, TOP], or None
    ids: tl.tensor,  # [rows, TOP], or None
    VOCABULARY: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, padded(GROUPS))
    logits += row * logits_stride
    peak = tl.load(peaks + row * GROUPS + group, group < GROUPS, float("-inf"))
    largest = tl.max(peak)
    log_total = tl.log(
        tl.sum(tl.load(totals + row * GROUPS + group, group < GROUPS, 0.0) * tl.exp(peak - largest))
    )
    # Both results come from one formula, since clients find a greedy token by comparing them.
    tl.store(chosen + row, tl.load(logits + tl.load(tokens + row)).to(tl.float32) - largest - log_total)

    if TOP > 0:
        best_groups = _largest(tl.where(group < GROUPS, sort_key(peak, group), LEAST_KEY), TOP)
        token = key_index(best_groups)[:, None] * GROUP + tl.arange(0, GROUP)
        live = (best_groups != LEAST_KEY)[:, None] & (token < VOCABULARY)
        scores = tl.load(logits + token, live, 0.0).to(tl.float32)
        best = _largest(tl.where(live, sort_key(scores, token), LEAST_KEY), TOP)
        rank = tl.arange(0, padded(TOP))
        tl.store(highest + row * TOP + rank, key_score(best) - largest - log_total, rank < TOP)
        tl.store(ids + row * TOP + rank, key_index(best), rank < TOP)


@triton.jit
def _largest(keys: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """The `TOP` largest of distinct keys in falling order, padded with `LEAST_KEY`."""
    found = tl.full([padded(TOP)], LEAST_KEY, tl.int64)
    for rank in range(TOP):
        best = tl.max(keys)
        found = tl.where(tl.arange(0, padded(TOP)) == rank, best, found)
        keys = tl.where(keys == best, LEAST_KEY, keys)
    return found
