"""The experts of a single token, in two kernels that only stream weights. Their reference is in `layer.py`.

Nothing is sorted: each program works out from the logits which experts it needs. `up_kernel` lets the next
kernel start only after its own wait, so the logits are complete by then. But CUDA promises that they are
visible only to a kernel that has waited itself. So `down_kernel` routes twice: while `up_kernel` still runs,
as a guess at which weights the L2 cache should fetch, and after its wait, for the result. Routing reads past
the L1 cache (`.cg`), which would spoil the guess.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._arrivals import arrive, look
from graphcomp.custom_ops._fusion.kernels.products import dot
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


@triton.jit(do_not_specialize=["first"])
def up_kernel(
    x: tl.tensor,  # [H]
    choice: Choice,
    values: tl.tensor,  # [held, 2 * N, H], or [held, N, H] with no up; see `Packed`
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,  # one for each row of the weight, or None
    inner: tl.tensor,  # [top_k, N]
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
    slot, start = tl.program_id(1), tl.program_id(0) * BN
    expert, _ = _chosen(choice, slot, slot + 1, first, 1, SIZES, ROUTING, TILES)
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
        result = _on_tensor_cores(values, expert, row, x, SIZES.hidden, STRIDES, TILES)
    else:
        tile = _first_tile(values, expert, row, SIZES.hidden, STRIDES, TILES.depth)
        result = _product(tile, x, SIZES.hidden, STRIDES, TILES.depth)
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
    x: tl.tensor,  # [H]
    choice: Choice,
    values: tl.tensor,  # [held, H, N]
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,  # [held, H], or None
    inner: tl.tensor,  # [top_k, N]
    addends: tl.tuple,  # see `Addends`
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
        guess, _ = _chosen(choice, slot, SIZES.top_k, first, SLOTS, SIZES, ROUTING, TILES)
        for step in tl.static_range(PREFETCHED):
            _prefetch(values, guess, h, step * BK, SPAN if FORMAT is None else STRIDES.row, STRIDES, BK)
        gdc_wait()
        if TILES.launch_next == 1:
            gdc_launch_dependents()

    expert, weight = _chosen(choice, slot, SIZES.top_k, first, SLOTS, SIZES, ROUTING, TILES)
    total = tl.zeros((BN,), tl.float32)
    if part == 0:
        total = _addends(x, addends, h, SIZES, min(256 * TILES.warps, 16384 // BN))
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
        result = _on_tensor_cores(values, expert, h, inner, SPAN, STRIDES, TILES)
    else:
        result = _product(_first_tile(values, expert, h, SPAN, STRIDES, BK), inner, SPAN, STRIDES, BK)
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
    start: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    SLOTS: tl.constexpr,
    SIZES: tl.constexpr,
    ROUTING: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The token's experts from number `start` on, -1 where not held, and their weights: `[SLOTS]` each."""
    if choice.logits is None:
        slot = start + tl.arange(0, SLOTS)
        given = tl.load(choice.ids + slot, slot < SIZES.top_k, -1, cache_modifier=".cg")
        weight = tl.load(choice.weights + slot, slot < SIZES.top_k, 0.0, cache_modifier=".cg").to(tl.float32)
    else:
        COPIES: tl.constexpr = SLOTS if SLOTS > 1 else TILES.warps
        BE: tl.constexpr = SIZES.experts_block
        copy = tl.arange(0, COPIES)[:, None]
        expert = tl.arange(0, BE)[None, :] + tl.zeros_like(copy)
        rank, weight = rank_experts(
            choice.logits, choice.bias, choice.scales, expert, count, SIZES.experts, ROUTING
        )
        is_mine = rank == start + copy % SLOTS
        given, weight = tl.max(tl.where(is_mine, expert, -1), 1), tl.sum(tl.where(is_mine, weight, 0.0), 1)
        if SLOTS == 1:
            given, weight = tl.max(given, 0, keep_dims=True), tl.sum(weight, 0, keep_dims=True) / COPIES
    is_held = (given >= first) & (given - first < SIZES.held)
    return tl.where(is_held, given - first, -1).to(tl.int64), weight


@triton.jit
def _addends(
    x: tl.tensor, addends: tl.tuple, h: tl.tensor, SIZES: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(h.shape, tl.float32)
    if addends.shared_down is not None:
        STRIDES: tl.constexpr = SIZES.shared_strides
        tile = _first_tile(addends.shared_down, tl.zeros((1,), tl.int64), h, SIZES.shared, STRIDES, BK)
        total = tl.sum(_product(tile, addends.shared, SIZES.shared, STRIDES, BK), 0)
    elif addends.shared is not None:
        total = tl.load(addends.shared + h).to(tl.float32)
    if addends.shared_gate is not None:
        total *= shared_weight(x, addends.shared_gate, SIZES.hidden)
    if addends.residual is not None:
        total += tl.load(addends.residual + h).to(tl.float32)
    return total


@triton.jit
def _first_tile(
    values: tl.tensor,
    expert: tl.tensor,  # [slots]
    row: tl.tensor,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Ask for `BK` columns of each expert, side by side. Gives them, their pointers, and which are held.

    Such a tile is as wide as its inputs. If those give each thread eight numbers, Triton lays both out alike.
    Otherwise it would move every weight through shared memory.
    """
    WIDTH: tl.constexpr = expert.shape[0] * BK
    owner = tl.reshape(tl.broadcast_to(expert[:, None], (expert.shape[0], BK)), (WIDTH,))
    k = tl.arange(0, WIDTH) % BK
    # A reshape hides that neighbours are equal, and Triton 3.6 drops a hint on the reshape itself.
    is_held = tl.max_constancy(owner >= 0, BK)
    columns = tl.max_constancy(owner * STRIDES.expert, BK) + k * STRIDES.column
    pointers = values + row[:, None].to(tl.int64) * STRIDES.row + columns[None, :]
    return _weights(pointers, is_held & (k < K)), pointers, is_held


@triton.jit
def _product(
    first: tl.tuple,  # from `_first_tile`
    inputs: tl.tensor,  # [slots, K]
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """`[slots, rows]`, by multiply-adds. Each step asks for the next tile before it uses the one in hand."""
    tile, pointers, is_held = first
    column = tl.arange(0, tile.shape[1])
    k = column % BK
    inputs += column // BK * K + k
    value = tl.load(inputs, is_held & (k < K), 0.0)
    total = tl.zeros((tile.shape[0], tile.shape[1] // 8), tl.float32)
    for at in range(BK, K, BK):
        next_tile = _weights(pointers + at * STRIDES.column, is_held & (at + k < K))
        next_value = tl.load(inputs + at, is_held & (at + k < K), 0.0)
        total += _multiplied(tile, value)
        tile, value = next_tile, next_value
    total += _multiplied(tile, value)
    return tl.trans(tl.sum(tl.reshape(total, (tile.shape[0], tile.shape[1] // BK, BK // 8)), 2))


@triton.jit
def _multiplied(tile: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Adding up the eight neighbours that a thread holds leaves its registers free for more weights."""
    products = tile.to(tl.float32) * value.to(tl.float32)[None, :]
    return tl.sum(tl.reshape(products, (tile.shape[0], tile.shape[1] // 8, 8)), 2)


@triton.jit
def _weights(pointers: tl.tensor, is_read: tl.tensor) -> tl.tensor:
    # Each weight is read once a step, and should not push activations out of the cache.
    return tl.load(pointers, is_read[None, :], 0.0, eviction_policy="evict_first")


@triton.jit
def _on_tensor_cores(
    values: tl.tensor,
    expert: tl.tensor,  # [1]
    row: tl.tensor,
    inputs: tl.tensor,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """`[1, rows]`. Tensor cores take a weight that is stored as `[K, N]` as it is, from shared memory."""
    BK: tl.constexpr = TILES.depth
    only, k, m = tl.max(expert), tl.arange(0, BK), tl.arange(0, 16)[None, :]
    rows = values + only * STRIDES.expert + row[:, None].to(tl.int64) * STRIDES.row
    total = tl.zeros((row.shape[0], 16), tl.float32)
    for at in range(0, K, BK):
        is_read = (only >= 0) & (at + k < K)
        tile = tl.load(
            rows + (at + k[None, :]) * STRIDES.column, is_read[None, :], 0.0, eviction_policy="evict_first"
        )
        total = dot(tile, tl.load(inputs + at + k[:, None] + m * K, is_read[:, None] & (m == 0), 0.0), total)
    return tl.sum(tl.where(m == 0, total, 0.0), 1)[None, :]


@triton.jit
def _prefetch(
    values: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    at: tl.tensor,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Ask the L2 cache for a tile of weights, 64 numbers at a time."""
    if STRIDES.column == 1:
        k = at + tl.arange(0, max(BK // 64, 1)) * 64
    else:
        row, k = tl.min(row, 0, keep_dims=True), at + tl.arange(0, BK)
    rows = values + expert[:, None, None] * STRIDES.expert + row[None, :, None].to(tl.int64) * STRIDES.row
    is_wanted = ((expert >= 0)[:, None, None] & (k < K)[None, None, :]).to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
        "=r,l,r", [rows + k[None, None, :] * STRIDES.column, is_wanted], tl.int32, False, 1,
    )  # fmt: skip
