"""The sampler's kernels. Their references are in `sample.py`.

`_cutoff_kernel` turns top-k, top-p and min-p into one threshold for each row. `_pick_kernel` adds noise to
the scores that reach it, and takes the argmax, with each row split among several programs.
Neither keeps state between launches, so any number of graphs and streams can sample at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp._codegen.launch import dependent_launch, launch
from graphcomp.custom_ops._device import INTERPRETED, LOG2_E
from graphcomp.custom_ops._sampling.bits import (
    LEAST_KEY,
    NO_TOKEN,
    from_rank,
    gumbel,
    key_index,
    key_score,
    random_stream,
    sort_key,
    to_rank,
)

CHECKSUM = tl.constexpr(0x5A17C3E91B6D2F48)  # no sort key equals this: its low half would be a negative id
PENDING = tl.constexpr(2**63 - 1)  # above every sort key, since no score is NaN

_PICK_TILE = 2048
_PICK_WARPS = 4
_PICK_PROGRAMS = 1024  # about what a large GPU runs at once
_MAX_PARTS = 32 * _PICK_WARPS  # a thread per partial result: two warps that read the same one could disagree
_CUTOFF_TILE = 4096
_CUTOFF_WARPS = 16


def sample_with_kernels(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    seed: Tensor,
    position: Tensor,
    out: Tensor,
    checked: Tensor | None = None,
    noise: Tensor | None = None,
    min_p: Tensor | None = None,
) -> None:
    rows, vocabulary = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    constants = {"VOCABULARY": vocabulary, "PDL": dependent_launch(logits.device)}
    shared = (logits, logits.stride(0), *_column(temperature))
    cutoffs = find_cutoffs(logits, temperature, top_k, top_p, min_p)
    parts = max(1, min(_MAX_PARTS, _PICK_PROGRAMS // rows, triton.cdiv(vocabulary, _PICK_TILE)))
    workspace = logits.new_empty((rows, 2, _MAX_PARTS), dtype=torch.int64)
    args = (*shared, *_column(seed), *_column(position), *_column(out), *_column(checked), cutoffs)
    launch(
        _pick_kernel,
        (rows, parts),
        *args,
        workspace,
        None if noise is None else noise.float().contiguous(),
        **constants,
        TILE=_PICK_TILE,
        PARTS=_MAX_PARTS,
        num_warps=_PICK_WARPS,
    )


def find_cutoffs(
    logits: Tensor, temperature: Tensor, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor | None
) -> Tensor | None:
    """The smallest score that each row keeps, if there is a filter."""
    if top_k is None and top_p is None and min_p is None:
        return None
    cutoffs = logits.new_empty(len(logits), dtype=torch.float32)
    launch(
        _cutoff_kernel,
        (len(logits),),
        *(logits, logits.stride(0), *_column(temperature), *_column(top_k), *_column(top_p), *_column(min_p)),
        *(logits.new_empty(logits.shape), cutoffs),
        VOCABULARY=logits.shape[1],
        TILE=_CUTOFF_TILE,
        PDL=dependent_launch(logits.device),
        num_warps=_CUTOFF_WARPS,
    )
    return cutoffs


def _column(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    return tensor, 0 if tensor is None else tensor.stride(0)


@triton.jit(
    do_not_specialize=[
        *("temperatures", "temperature_stride", "seed", "seed_stride"),
        *("position", "position_stride", "out", "out_stride", "checked", "checked_stride"),
    ]
)
def _pick_kernel(
    logits: tl.tensor,  # [rows, VOCABULARY]
    logits_stride: tl.tensor,
    temperatures: tl.tensor,
    temperature_stride: int,
    seed: tl.tensor,
    seed_stride: int,
    position: tl.tensor,
    position_stride: int,
    out: tl.tensor,
    out_stride: int,
    checked: tl.tensor,  # or None
    checked_stride: int,
    cutoffs: tl.tensor,  # [rows], or None
    workspace: tl.tensor,  # [rows, 2, PARTS]: partial results and their checksums, uninitialised
    noise: tl.tensor,  # [rows, VOCABULARY], or None
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    row, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    temperature = tl.load(temperatures + row * temperature_stride).to(tl.float32)
    stream = random_stream(tl.load(seed + row * seed_stride), tl.load(position + row * position_stride))

    best = tl.full([TILE], LEAST_KEY, tl.int64)
    for at in range(part * TILE, VOCABULARY, parts * TILE):
        token = at + tl.arange(0, TILE)
        scores = _load_scores(logits + row * logits_stride + token, token < VOCABULARY)
        if temperature > 0:
            if cutoffs is not None:
                scores = tl.where(scores < tl.load(cutoffs + row), float("-inf"), scores)
            if noise is None:
                scores += temperature * gumbel(stream, token)
            else:
                drawn = tl.load(noise + row * VOCABULARY + token, token < VOCABULARY, 1.0)
                scores -= temperature * tl.log(drawn)
            scores = tl.where(scores != scores, float("-inf"), scores)  # from an infinite temperature
        best = tl.maximum(best, tl.where(token < VOCABULARY, sort_key(scores, token), best))
    winner = tl.max(best)

    # Each program stores its partial result with a checksum, then reads them all. The last to store finds
    # every checksum valid, so it writes the token and clears the workspace. An atomic counter would need
    # zeroing first, whereas stale memory passes the checksum only by a chance of 2**-64.
    partials = workspace + row * 2 * PARTS
    tl.store(partials + part, winner)
    tl.store(partials + PARTS + part, winner ^ CHECKSUM)
    if not INTERPRETED:
        tl.inline_asm_elementwise("fence.sc.gpu; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    other = tl.minimum(tl.arange(0, PARTS), parts - 1)
    winners = tl.load(partials + other, volatile=True)
    checksums = tl.load(partials + PARTS + other, volatile=True)
    winner = tl.max(tl.where((winners ^ checksums) == CHECKSUM, winners, PENDING))
    if winner != PENDING:
        tl.store(out + row * out_stride, key_index(winner))
        if checked is not None:  # NaN was loaded as +inf, so it has won
            is_finite = tl.abs(key_score(winner)) < float("inf")
            tl.store(checked + row * checked_stride, tl.where(is_finite, key_index(winner), NO_TOKEN))
        tl.store(partials + tl.arange(0, 2 * PARTS), 0)


@triton.jit(
    do_not_specialize=[
        *("temperatures", "temperature_stride", "top_k", "top_k_stride"),
        *("top_p", "top_p_stride", "min_p", "min_p_stride"),
    ]
)
def _cutoff_kernel(
    logits: tl.tensor,  # [rows, VOCABULARY]
    logits_stride: tl.tensor,
    temperatures: tl.tensor,
    temperature_stride: int,
    top_k: tl.tensor,  # or None
    top_k_stride: int,
    top_p: tl.tensor,  # or None
    top_p_stride: int,
    min_p: tl.tensor,  # or None
    min_p_stride: int,
    shortlists: tl.tensor,  # [rows, VOCABULARY], scratch
    cutoffs: tl.tensor,  # [rows]
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The smallest score that top-k, top-p and min-p keep, found without a sort."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    temperature = tl.load(temperatures + row * temperature_stride).to(tl.float32)
    count, share = tl.full([], 0, tl.int64), tl.full([], 1.0, tl.float32)
    if top_k is not None:
        count = tl.load(top_k + row * top_k_stride).to(tl.int64)
    if top_p is not None:
        share = tl.load(top_p + row * top_p_stride).to(tl.float32)
    ratio = tl.full([], 0.0, tl.float32)
    if min_p is not None:
        ratio = tl.load(min_p + row * min_p_stride).to(tl.float32)
    by_count = (count > 0) & (count < VOCABULARY)
    cutoff = tl.full([], float("-inf"), tl.float32)

    if (temperature > 0) & (by_count | (share < 1) | (ratio > 0)):
        lane = tl.arange(0, TILE)
        maxima = tl.full([TILE], float("-inf"), tl.float32)
        for at in tl.range(0, VOCABULARY, TILE, num_stages=4):
            maxima = tl.maximum(maxima, _load_scores(logits + at + lane, at + lane < VOCABULARY))
        top = tl.max(maxima)
        if by_count | (share < 1):
            scratch = shortlists + row * VOCABULARY
            cutoff = _top_k_top_p(logits, scratch, maxima, top, temperature, count, share, VOCABULARY)
        if ratio > 0:
            cutoff = tl.maximum(cutoff, top + temperature * tl.log(ratio))
    tl.store(cutoffs + row, cutoff)


@triton.jit
def _top_k_top_p(
    logits: tl.tensor,  # [VOCABULARY]
    scratch: tl.tensor,  # [VOCABULARY]
    maxima: tl.tensor,  # [TILE]: each lane's largest score
    top: tl.tensor,
    temperature: tl.tensor,
    count: tl.tensor,
    share: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Copy the few scores above a cheap lower bound to a shortlist, and find the cutoff by binary search."""
    TILE: tl.constexpr = maxima.shape[0]
    # Scores that came from 16 bits differ only in their high bits, which saves steps.
    EXACT: tl.constexpr = 0 if logits.dtype.element_ty.primitive_bitwidth > 16 else 13
    lane, by_count = tl.arange(0, TILE), (count > 0) & (count < VOCABULARY)
    # Each lane stacks its own shortlist, so that no thread waits for another.
    stacks, heights = scratch + lane, tl.zeros([TILE], tl.int32)
    if by_count:  # the k-th largest of some scores is at most the k-th largest of all
        lowest = tl.full([], float("-inf"), tl.float32)
        cutoff = _bisect((maxima, stacks, heights, tl.max(heights)), lowest, top, None, count, 16)
    else:  # all scores below this hold less than 1 - p together
        cutoff = top + temperature * tl.log((1 - tl.maximum(share, 0.0)) / VOCABULARY)

    scale = LOG2_E / temperature  # for exp2
    dropped = tl.zeros([TILE], tl.float32)
    for at in tl.range(0, VOCABULARY, TILE, num_stages=4):
        scores = _load_scores(logits + at + lane, at + lane < VOCABULARY)
        keep = (scores >= cutoff) & (at + lane < VOCABULARY)
        dropped += tl.where(keep, 0.0, tl.exp2((scores - top) * scale))
        tl.store(stacks + heights * TILE, scores, keep)
        heights += keep.to(tl.int32)
    tl.debug_barrier()  # the loads may be laid out over other threads than the stores were

    shortlist = (_load_scores(stacks, heights > 0), stacks, heights, tl.max(heights))
    if by_count:
        cutoff = _bisect(shortlist, cutoff, top, None, count, EXACT)
    if share < 1:
        mass = tl.where(by_count, 0.0, tl.sum(dropped)) + _mass(shortlist, cutoff, top, scale)
        cutoff = _bisect(shortlist, cutoff, top, scale, share * mass, EXACT)
    return cutoff


@triton.jit
def _bisect(
    shortlist: tl.tuple,
    floor: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    wanted: tl.tensor,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    """A cutoff from `floor` to `top` that keeps the fewest scores whose `_mass` reaches `wanted`, or `floor`.

    It tries only cutoffs whose low `SHIFT` bits are zero.
    """
    low, high = to_rank(floor).to(tl.int64) >> SHIFT, to_rank(top).to(tl.int64) >> SHIFT
    while low < high:
        middle = (low + high + 1) >> 1
        mass = _mass(shortlist, from_rank((middle << SHIFT).to(tl.int32)), top, scale)
        low, high = tl.where(mass >= wanted, middle, low), tl.where(mass >= wanted, high, middle - 1)
        if scale is None:  # a count is exact, so a cutoff that hits it ends the search
            high = tl.where(mass == wanted, low, high)
    return from_rank((low << SHIFT).to(tl.int32))


@triton.jit
def _mass(shortlist: tl.tuple, cutoff: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The unnormalised probability of the scores from `cutoff` up or, with no `scale`, their count."""
    scores, stacks, heights, depth = shortlist  # the stacks' bottom level is held in `scores`
    total = tl.where(scores >= cutoff, 1.0 if scale is None else tl.exp2((scores - top) * scale), 0.0)
    for level in range(1, depth):
        scores = _load_scores(stacks + level * stacks.shape[0], level < heights)
        weights = 1.0 if scale is None else tl.exp2((scores - top) * scale)
        total += tl.where(scores >= cutoff, weights, 0.0)
    return tl.sum(total)


@triton.jit
def _load_scores(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    scores = tl.load(pointers, live, float("-inf")).to(tl.float32)
    return tl.where(scores != scores, float("inf"), scores)
