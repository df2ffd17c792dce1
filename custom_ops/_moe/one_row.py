"""The experts of a single token, in two kernels that only stream weights. Their reference is in `layer.py`.

Nothing is sorted: each program of `up_kernel` works out from the logits which expert it needs. Its first few
programs prepare for `down_kernel` instead, so that memory is busy with a shared expert while the rest route.

`up_kernel` lets the next kernel start only after its own wait, so the logits are complete by then. But CUDA
promises that they are visible only to a kernel that has waited itself. So before its wait `down_kernel` only
guesses from them which quantised weights the L2 cache should fetch. Routing reads past the L1 cache
(`.cg`), which would spoil the guess.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._arrivals import arrive, look
from graphcomp.custom_ops._moe.floating_row import first_tile, on_tensor_cores, product
from graphcomp.custom_ops._moe.kernels import activate, follow, shared_weight
from graphcomp.custom_ops._moe.quantized_row import first_row, quantized_product
from graphcomp.custom_ops._moe.routing_kernels import rank_experts


class Choice(NamedTuple):
    """Either the first two, or `Scores` for a `Routing`."""

    weights: Any = None
    ids: Any = None
    logits: Any = None
    bias: Any = None
    scales: Any = None


class Prepared(NamedTuple):
    """What `down_kernel` reads besides the activations."""

    weights: Any  # [top_k]; `up_kernel` writes these two if it has logits
    ids: Any
    base: Any  # [H]: the residual or None, or, with a shared expert, where `up_kernel` adds up the `Addends`


@triton.jit(do_not_specialize=["first"])
def up_kernel(
    x: tl.tensor,  # [H]
    choice: Choice,
    values: tl.tensor,  # [held, 2 * N, H], or [held, N, H] with no up; see `Packed`
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,  # one for each row of the weight, or None
    inner: tl.tensor,  # [top_k, N]
    addends: tl.tuple,  # see `Addends`
    prepared: Prepared,
    first: tl.tensor,  # the id of the first expert held
    FORMAT: tl.constexpr,  # a `WeightFormat` that is decoded or lossless, or None for floating weights
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,  # of each row
    SIZES: tl.constexpr,
    STRIDES: tl.constexpr,
    ROUTING: tl.constexpr,
    GATE: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    N: tl.constexpr = SIZES.inner
    BN: tl.constexpr = TILES.rows
    ROWS: tl.constexpr = 2 * BN if GATE.has_up else BN
    follow(PDL)
    program = tl.program_id(0) - SIZES.preparing
    if program < 0:
        _prepare(x, choice, addends, prepared, SIZES, ROUTING, TILES)
        return
    slot, start = program // (N // BN), program % (N // BN) * BN
    expert = _chosen(choice, slot, first, SIZES, ROUTING, TILES)
    r = tl.arange(0, ROWS)
    row = 2 * start + r if GATE.interleaved else start + r % BN + r // BN * N
    if bias is not None:
        at = expert[:, None] * (2 * N if GATE.has_up else N) + row[None, :]
        offset = tl.load(bias + at, expert[:, None] >= 0, 0.0).to(tl.float32)
    if FORMAT is not None:
        H: tl.constexpr = SIZES.hidden
        STEP: tl.constexpr = 2 if GATE.interleaved else 1
        weight = values, scales, scales if offsets is None else offsets
        i = first_row(expert, ROWS // BN * N, start * STEP)
        j = i + (1 if GATE.interleaved else N)
        gate, up = quantized_product(x, weight, i, j, FORMAT, H, GROUP, OFFSETS, GATE.has_up, TILES, STEP)
        if GATE.has_up:
            both = tl.join(gate, up)
            gate = tl.reshape(both if GATE.interleaved else tl.permute(both, (0, 2, 1)), (1, ROWS))
        result = gate
    elif TILES.stages > 0:
        result = on_tensor_cores(values, expert, row, x, SIZES.hidden, STRIDES, TILES)
    else:
        tile = first_tile(values, expert, row, SIZES.hidden, STRIDES, TILES.depth)
        result = product(tile, x, SIZES.hidden, STRIDES, TILES.depth)
    if bias is not None:
        result += offset
    if GATE.interleaved:
        gate, up = tl.split(tl.reshape(result, (BN, 2)))
    elif GATE.has_up:
        gate, up = tl.split(tl.trans(tl.reshape(result, (2, BN))))
    else:
        gate, up = tl.reshape(result, (BN,)), 1.0
    tl.store(inner + slot * N + start + tl.arange(0, BN), activate(gate, up, GATE))


@triton.jit(do_not_specialize=["first"])
def down_kernel(
    inner: tl.tensor,  # [top_k, N]
    choice: Choice,
    values: tl.tensor,  # [held, H, N]
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,  # [held, H], or None
    prepared: Prepared,
    out: tl.tensor,  # [H]
    partials: tl.tensor,  # [top_k * split, H], uninitialised; None unless the tiles have a split
    arrivals: tl.tensor,  # [H / rows], int64, likewise
    first: tl.tensor,
    factor: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,
    SIZES: tl.constexpr,
    STRIDES: tl.constexpr,
    ROUTING: tl.constexpr,
    TILES: tl.constexpr,
    SLOTS: tl.constexpr,  # experts for each program: 1, or at least `top_k`
    PDL: tl.constexpr,
) -> None:
    H: tl.constexpr = SIZES.hidden
    N: tl.constexpr = SIZES.inner
    BN: tl.constexpr = TILES.rows
    BK: tl.constexpr = TILES.depth
    PREFETCHED: tl.constexpr = TILES.l2_prefetch
    SPLIT: tl.constexpr = max(TILES.split, 1)
    PARTS: tl.constexpr = SIZES.top_k * SPLIT
    SPAN: tl.constexpr = N // SPLIT  # this program's share of N
    if PDL and TILES.launch_next == 0:
        gdc_launch_dependents()
    part, h = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)
    slot, begin = part // SPLIT, part % SPLIT * SPAN
    values += begin * STRIDES.column
    if PDL:
        if PREFETCHED > 0:
            guess = _chosen(choice, slot, first, SIZES, ROUTING, TILES)
            _prefetch(values, guess, h, STRIDES, PREFETCHED * BK)
        gdc_wait()
        if TILES.launch_next == 1:
            gdc_launch_dependents()

    expert, weight = _listed(prepared, slot, first, SLOTS, SIZES)
    total = tl.load(prepared.base + h, part == 0, 0.0).to(tl.float32) if prepared.base is not None else 0.0
    if bias is not None:
        offset = tl.load(bias + expert[:, None] * H + h[None, :], (expert[:, None] >= 0) & (begin == 0), 0.0)
    if partials is not None:
        found = look(arrivals + tl.program_id(0))
    inner += slot * N + begin
    if FORMAT is not None:
        packed = values, scales, scales if offsets is None else offsets
        i = first_row(expert, H, tl.program_id(0) * BN)
        result, _ = quantized_product(inner, packed, i, i, FORMAT, N, GROUP, OFFSETS, False, TILES, 1)
    elif TILES.stages > 0:
        result = on_tensor_cores(values, expert, h, inner, SPAN, STRIDES, TILES)
    else:
        result = product(first_tile(values, expert, h, SPAN, STRIDES, BK), inner, SPAN, STRIDES, BK)
    if PDL and TILES.launch_next == 2:
        gdc_launch_dependents()
    if bias is not None:
        result += offset.to(tl.float32)
    total += tl.sum(tl.where(expert[:, None] >= 0, result * weight[:, None], 0.0), 0) * factor
    if partials is None:
        tl.store(out + h, total)
    else:  # the last program to arrive adds up, always in the same order
        tl.store(partials + part * H + h, total)
        if arrive(arrivals + tl.program_id(0), found, PARTS):
            total = tl.zeros_like(total)
            for other in tl.static_range(PARTS):
                total += tl.load(partials + other * H + h, cache_modifier=".cg")
            tl.store(out + h, total)


@triton.jit
def _chosen(
    choice: Choice,
    slot: tl.tensor,
    first: tl.tensor,
    SIZES: tl.constexpr,
    ROUTING: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """`[1]`: the token's expert number `slot` among those held, or -1."""
    if choice.logits is None:
        chosen, _ = _listed(choice, slot, first, 1, SIZES)
    else:
        expert, rank, _ = _ranked(choice, slot + 1, SIZES, ROUTING, TILES)
        given = tl.max(tl.max(tl.where(rank == slot, expert, -1), 1), 0, keep_dims=True)
        chosen = _held(given, first, SIZES)
    return chosen


@triton.jit
def _listed(
    lists: tl.tuple, start: tl.tensor, first: tl.tensor, SLOTS: tl.constexpr, SIZES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`SLOTS` of `lists.ids` from `start` on, as numbers among the experts held or -1, and their weights."""
    slot = start + tl.arange(0, SLOTS)
    given = tl.load(lists.ids + slot, slot < SIZES.top_k, -1, cache_modifier=".cg")
    weight = tl.load(lists.weights + slot, slot < SIZES.top_k, 0.0, cache_modifier=".cg")
    return _held(given, first, SIZES), weight.to(tl.float32)


@triton.jit
def _held(given: tl.tensor, first: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return tl.where((given >= first) & (given - first < SIZES.held), given - first, -1).to(tl.int64)


@triton.jit
def _ranked(
    choice: Choice, count: tl.tensor, SIZES: tl.constexpr, ROUTING: tl.constexpr, TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's id, rank and weight, in a row for each warp."""
    BE: tl.constexpr = SIZES.experts_block
    WARPS: tl.constexpr = TILES.warps
    expert = tl.arange(0, BE)[None, :] + tl.zeros((WARPS, 1), tl.int32)
    rank, weight = rank_experts(
        choice.logits, choice.bias, choice.scales, expert, count, SIZES.experts, ROUTING
    )
    return expert, rank, weight


@triton.jit
def _prepare(
    x: tl.tensor,
    choice: Choice,
    addends: tl.tuple,
    prepared: Prepared,
    SIZES: tl.constexpr,
    ROUTING: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """The first program stores the routing. Each of the others adds up the addends of a few channels."""
    WARPS: tl.constexpr = TILES.warps
    ROWS: tl.constexpr = SIZES.shared_rows
    if tl.program_id(0) == 0:
        if choice.logits is not None:
            expert, rank, weight = _ranked(choice, SIZES.top_k, SIZES, ROUTING, TILES)
            is_stored = (rank < SIZES.top_k) & (tl.arange(0, WARPS)[:, None] == 0)
            tl.store(prepared.weights + rank, weight, is_stored)
            tl.store(prepared.ids + rank, expert, is_stored)
    elif addends.shared is not None:
        h = (tl.program_id(0) - 1) * ROWS + tl.arange(0, ROWS)
        tl.store(prepared.base + h, _addends(x, addends, h, SIZES, 256 * WARPS))


@triton.jit
def _addends(
    x: tl.tensor, addends: tl.tuple, h: tl.tensor, SIZES: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    if addends.shared_down is not None:
        STRIDES: tl.constexpr = SIZES.shared_strides
        tile = first_tile(addends.shared_down, tl.zeros((1,), tl.int64), h, SIZES.shared, STRIDES, BK)
        total = tl.sum(product(tile, addends.shared, SIZES.shared, STRIDES, BK), 0)
    else:
        total = tl.load(addends.shared + h).to(tl.float32)
    if addends.shared_gate is not None:
        total *= shared_weight(x, addends.shared_gate, SIZES.hidden)
    if addends.residual is not None:
        total += tl.load(addends.residual + h).to(tl.float32)
    return total


@triton.jit
def _prefetch(
    values: tl.tensor, expert: tl.tensor, row: tl.tensor, STRIDES: tl.constexpr, COUNT: tl.constexpr
) -> None:
    """Ask the L2 cache for the first `COUNT` values of some rows, 64 at a time."""
    k = tl.arange(0, max(COUNT // 64, 1))[None, :] * 64
    rows = values + expert[:, None] * STRIDES.expert + row[:, None].to(tl.int64) * STRIDES.row
    is_wanted = ((expert >= 0)[:, None] & (k < STRIDES.row)).to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
        "=r,l,r", [rows + k, is_wanted], tl.int32, False, 1,
    )  # fmt: skip
