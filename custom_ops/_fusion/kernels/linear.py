"""The fused linear layer's kernel. Its reference is in `../layer.py`.

With few rows a linear layer is bound by reading its weights, so the prologue and epilogue cost nothing. The
aim is to keep memory busy: with `prefetch`, a program loads its first weights while the kernel before it is
still running, and only then waits for that kernel (`gdc_wait`). Quantised weights change only the product.

A launch covers several parts, such as q, k and v, each with its own weight, bias and output. Where the
epilogue needs two columns together (a gate and its value, or a RoPE pair), one program computes both.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._arrivals import arrive, look
from graphcomp.custom_ops._fusion.kernels import adapters as low_rank
from graphcomp.custom_ops._fusion.kernels import fragments, lossless
from graphcomp.custom_ops._fusion.kernels.adapters import Adapters, pick
from graphcomp.custom_ops._fusion.kernels.epilogue import Epilogue, finish, load_operands, paired_columns
from graphcomp.custom_ops._fusion.kernels.products import load_weights, with_few_rows, with_one_row
from graphcomp.custom_ops._fusion.kernels.prologue import (
    PostNorm,
    Prologue,
    add_normalised,
    load_gain,
    normalise,
)
from graphcomp.custom_ops._quantized import one_row
from graphcomp.custom_ops._quantized.kernels import product, rows_of, stacked_pairs, unstacked


class Weights(NamedTuple):
    """A tensor for each part, or None. A gated layer has one part, and two weights."""

    data: Any  # [N, K], or the values of a quantised weight
    scales: Any  # [N, K / group_size]
    offsets: Any
    biases: Any  # [N]


@dataclass(frozen=True)
class Sizes:
    """The operands' sizes and strides, which are compiled in."""

    depth: int  # K
    widths: tuple[int, ...]  # N of each part
    starts: tuple[int, ...]  # each part's first tile, and then the number of tiles
    group_size: int
    offsets: int  # of each row of a quantised weight
    rank: int  # of the adapters, or 0
    weight_stride: int  # along K. Unless it is 1, the weights are stored by columns.
    x_stride: int
    out_strides: tuple[int, ...]
    residual_stride: int
    table_strides: tuple[int, int] | None
    is_ragged: bool  # a part ends within a tile
    has_row_blocks: bool  # there are more rows than `block_m`


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x: tl.tensor,  # [rows, K]
    weights: Weights,
    outputs: tl.tuple,  # [rows, N], for each part
    post: PostNorm,
    prologue: Prologue,
    adapters: Adapters,
    epilogue: Epilogue,
    partials: tl.tensor,  # [split_k, tiles, 2, block_n, block_m], uninitialised; None unless K is split
    arrivals: tl.tensor,  # [tiles], int64, likewise
    rows: tl.tensor,
    CONFIG: tl.constexpr,  # a `LayerConfig`
    FORMAT: tl.constexpr,  # a `WeightFormat`, or None for floating weights
    SIZES: tl.constexpr,
    TILES: tl.constexpr,
    NORM: tl.constexpr,  # x has yet to go through its norm
    PDL: tl.constexpr,
) -> None:
    # Triton keeps a local as a compile-time constant only if it is annotated so. Triton 3.6 also needs such a
    # local for a record's field that goes into a shape, or that is passed on as text.
    K: tl.constexpr = SIZES.depth
    GROUP: tl.constexpr = SIZES.group_size
    RANK: tl.constexpr = SIZES.rank
    STRIDE: tl.constexpr = SIZES.weight_stride
    BM: tl.constexpr = TILES.block_m
    BN: tl.constexpr = TILES.block_n
    BK: tl.constexpr = TILES.block_k
    LANES: tl.constexpr = TILES.lanes
    SPAN: tl.constexpr = K // TILES.split_k  # this program's share of K
    PAIRED: tl.constexpr = CONFIG.gated or CONFIG.rotated > 0
    # A plain RMS norm only scales the product, so it needs no pass over the row of its own.
    RMS: tl.constexpr = NORM and BM == 1 and CONFIG.norm == "rms" and prologue.shift is None
    if PDL and not CONFIG.prefetch:
        gdc_wait()

    # Find this program's tile, and the part that it lies in.
    tile, top = tl.program_id(0), 0
    if SIZES.has_row_blocks:  # Neighbouring programs share weights, and a band of rows stays in the cache.
        band = tl.num_programs(0) // SIZES.starts[len(outputs)]
        tile, top = tile // band, (tl.program_id(2) * band + tile % band).to(tl.int64) * BM
    tile, part, width, weight, bias, out, stride = _find_part(tile, weights, outputs, SIZES)
    n = _within(tile * BN + tl.arange(0, BN), width, SIZES)
    first, second = paired_columns(n, CONFIG)
    start = tl.program_id(1) * SPAN
    LOSSLESS: tl.constexpr = False if FORMAT is None else FORMAT.is_lossless
    ROUNDED: tl.constexpr = FORMAT is not None and not LOSSLESS
    STREAMS: tl.constexpr = 3 if LOSSLESS else 1  # equal runs of a row that are read side by side
    PACKING: tl.constexpr = (
        1 if FORMAT is None else 8 * STREAMS // FORMAT.bits
    )  # columns for an element of each
    ROW: tl.constexpr = STREAMS * K // PACKING if STRIDE == 1 else 1
    first_rows = weight + first.to(tl.int64) * ROW  # [BN]
    second_rows = (weights.data[1] if CONFIG.gated else weight) + second.to(tl.int64) * ROW
    if FORMAT is not None:
        # Pointers to values, scales and offsets. Scales stand in for offsets that are never read.
        scales, offsets = weights.scales, weights.scales if weights.offsets is None else weights.offsets
        one = weight, pick(part, scales), scales[0] if weights.offsets is None else pick(part, offsets)
        other = (weights.data[1], scales[1], offsets[1]) if CONFIG.gated else one
        OFFSETS: tl.constexpr = SIZES.offsets
        first_weights = rows_of(one, first, FORMAT, K, GROUP, OFFSETS)
        second_weights = rows_of(other, second, FORMAT, K, GROUP, OFFSETS)
        stacked = first_weights  # On tensor cores, one product makes both columns of each pair.
        if PAIRED and BM > 1:
            pair, is_second = stacked_pairs(2 * BN)
            upper, lower = paired_columns(_within(tile * BN + pair, width, SIZES), CONFIG)
            uppers = rows_of(one, upper, FORMAT, K, GROUP, OFFSETS)
            lowers = rows_of(other, lower, FORMAT, K, GROUP, OFFSETS)
            both = [tl.where(is_second == 1, lowers[index], uppers[index]) for index in (0, 1, 2)]
            stacked = tl.multiple_of(both[0], 16), both[1], both[2]  # which Triton 3.8 forgets in `where`
    first_rows, second_rows = first_rows + start // PACKING * STRIDE, second_rows + start // PACKING * STRIDE

    # Ask for the first weights, u and v, and the norm's gain, g. Then wait for the kernel before.
    gain = prologue.gain
    if LOSSLESS:
        u = lossless.fetch(stacked, K, BM, BK)
        v = lossless.fetch(second_weights, K, BM, BK) if PAIRED and BM == 1 else u
        g: tl.tensor = lossless.fetch_vector(gain, 0, K, BK) if gain is not None else u
    if BM == 1 and ROUNDED:
        STEP: tl.constexpr = 2 if CONFIG.rotated > 0 and CONFIG.interleaved else 1  # between rows of weights
        i, j = paired_columns(tile * BN, CONFIG)  # a tile never spans two heads
        u = one_row.fetch(one, i, True, FORMAT, K, GROUP, LANES, TILES.rows_per_load, STEP)
        v = one_row.fetch(other, j, True, FORMAT, K, GROUP, LANES, TILES.rows_per_load, STEP) if PAIRED else u
        g = one_row.in_lanes(gain, FORMAT, K, GROUP, LANES) if gain is not None else 1.0
    HELD: tl.constexpr = BK if BM == 1 and FORMAT is None else 0  # columns that wait in registers
    if PDL and CONFIG.prefetch and TILES.l2_prefetch > 0 and K > HELD and STRIDE == 1:
        for at in tl.static_range(HELD, ROW, K // PACKING):
            _prefetch(first_rows + at, TILES.l2_prefetch, SPAN // PACKING - HELD)
            if PAIRED:
                _prefetch(second_rows + at, TILES.l2_prefetch, SPAN // PACKING - HELD)
        if ROUNDED:
            _prefetch(first_weights[1], 128, K // GROUP)
            if PAIRED:
                _prefetch(second_weights[1], 128, K // GROUP)
    if TILES.holds_all:
        row = tl.minimum(tl.arange(0, BM), rows - 1)  # the last repeats, so that no load needs a mask
        u = fragments.load(weight + start, first, K, SPAN, TILES, IS_WEIGHT=True)
        if PAIRED:
            partners = weights.data[1] if CONFIG.gated else weight
            v = fragments.load(partners + start, second, K, SPAN, TILES, IS_WEIGHT=True)
        g = fragments.load(gain, row, 0, K, TILES) if gain is not None else None
        post_gain = fragments.load(post.gain, row, 0, K, TILES) if post.gain is not None else None
    if HELD > 0:
        k = tl.arange(0, BK)
        u = load_weights(first_rows, k, K, STRIDE)
        v = load_weights(second_rows, k, K, STRIDE) if PAIRED else u
        g = tl.load(gain + k, k < K, 0.0) if gain is not None else 0.0
        shift = tl.load(prologue.shift + k, k < K, 0.0) if prologue.shift is not None else 0.0
        post_gain = load_gain(post.gain, k, K, CONFIG.post_gain_offset)
    if RANK > 0:
        partner = 1 if CONFIG.gated else part  # the weight of each pair's second column
        first_up = low_rank.load_up(adapters, part, first, 0, CONFIG, RANK)
        second_up = low_rank.load_up(adapters, partner, second, 0, CONFIG, RANK) if PAIRED else first_up
    if PDL:
        if TILES.launch_next == 0:
            gdc_launch_dependents()
        gdc_wait()
        if TILES.launch_next == 1:
            gdc_launch_dependents()

    if SPAN < K:
        found = look(arrivals + tl.program_id(0))
    m = top + tl.arange(0, BM)[None, :]
    live = m < rows
    # The epilogue's operands are asked for first, so that their latency passes during the product.
    if BM <= 64:  # Larger tiles have no registers to spare.
        loaded = load_operands(epilogue, m, n, live, CONFIG, SIZES)
    if RANK > 0:
        first_low = low_rank.load_low(adapters, part, m, live, 0, RANK)
        second_low = low_rank.load_low(adapters, partner, m, live, 0, RANK) if CONFIG.gated else first_low

    # The products, [BN, BM] each: a for the first column of each pair, and b for the second.
    OFFSET: tl.constexpr = CONFIG.gain_offset
    if BM == 1 and LOSSLESS:
        a, b, squares = lossless.with_one_row(
            x, gain, first_weights, second_weights, u, v, g, K, OFFSET, PAIRED, BK
        )
    elif BM == 1 and ROUNDED:
        if gain is not None:
            g = g.to(tl.float32) + OFFSET if OFFSET != 0 else g.to(tl.float32)
        held = one_row.prepare(x, g, prologue.input_scale, FORMAT, K, GROUP, LANES, RMS, CONFIG.eps)
        a, b = one_row.product(held, one, other, i, j, u, v, FORMAT, K, GROUP, PAIRED, BN, STEP, TILES.warps)
    elif FORMAT is not None:
        row = top + tl.arange(0, BM)
        inputs, is_live = x + row * SIZES.x_stride, row < rows
        if LOSSLESS:
            a = lossless.with_rows(inputs, is_live, stacked, u, start, K, SPAN, BK, LANES)
        else:
            stats = prologue.row_stats + row if FORMAT.prepares_input else row  # read only in the first case
            a = product(
                inputs, stats, is_live, stacked, start, rows, FORMAT, K, SPAN, GROUP, BK, TILES.stages, LANES
            )
        a, b = unstacked(a) if PAIRED else (a, a)
    elif BM == 1:
        value = tl.load(x + k, k < K, 0.0).to(tl.float32)
        if post.skip is not None:
            value = add_normalised(value, post_gain, post, 0, tl.program_id(0) == 0, K, CONFIG.post_eps)
        if NORM and not RMS:
            value = normalise(value, K, CONFIG)
            if gain is not None:
                value *= g.to(tl.float32) + OFFSET
            value += shift
        a, b, squares = with_one_row(
            x, value, u, v, g, first_rows, second_rows, gain if RMS else None, K, STRIDE, OFFSET, PAIRED, BK
        )
    elif TILES.holds_all:
        values = fragments.load(x + start, row, SIZES.x_stride, SPAN, TILES)
        if post.skip is not None:
            values = fragments.add_normalised(values, post_gain, post, row, K, CONFIG, TILES)
        if NORM:
            values = fragments.normalise(values, g, K, CONFIG.eps, OFFSET)
        a = fragments.product(u, values)
        b = fragments.product(v, values) if PAIRED else a
    else:
        a, b = with_few_rows(
            x + start, first_rows, second_rows, rows, SPAN, STRIDE, SIZES.x_stride, PAIRED, TILES
        )
    if PDL and TILES.launch_next == 2:
        gdc_launch_dependents()

    is_last = True
    if SPAN < K:
        is_last, a, b = _reduce_splits(a, b, partials, arrivals, found, PAIRED, TILES.split_k)
    if is_last:
        if BM > 64:
            loaded = load_operands(epilogue, m, n, live, CONFIG, SIZES)
        if RMS and not ROUNDED:
            scale = tl.rsqrt(squares / K + CONFIG.eps)[None, :]
            a, b = a * scale, b * scale
        if RANK > 0:
            a += low_rank.product(first_up, first_low, adapters, part, first, m, live, CONFIG, RANK)
            if PAIRED:
                b += low_rank.product(second_up, second_low, adapters, partner, second, m, live, CONFIG, RANK)
        if weights.biases is not None:
            a += _load_bias(bias + first, part, CONFIG)
            if PAIRED:
                b += _load_bias((weights.biases[1] if CONFIG.gated else bias) + second, part, CONFIG)
        a, b = finish(a, b, epilogue, loaded, n, part, CONFIG)
        if CONFIG.rotated > 0:
            tl.store(out + m * stride + second[:, None], b, live)
        tl.store(out + m * stride + first[:, None], a, live)


@triton.jit
def _find_part(
    tile: tl.tensor, weights: Weights, outputs: tl.tuple, SIZES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's index within its part, then that part's number, width, weight, bias, output and row stride."""
    data, biases = weights.data, weights.data if weights.biases is None else weights.biases
    start, part, width, stride = 0, 0, SIZES.widths[0], SIZES.out_strides[0]
    weight, bias, out = data[0], biases[0], outputs[0]
    for at in tl.static_range(1, len(outputs)):
        if tile >= SIZES.starts[at]:
            start, part, width, stride = SIZES.starts[at], at, SIZES.widths[at], SIZES.out_strides[at]
            weight, bias, out = data[at], biases[at], outputs[at]
    return tile - start, part, width, weight, bias, out, stride


@triton.jit
def _within(n: tl.tensor, width: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """A part's last tile may repeat its last column, so that nothing needs a mask."""
    return tl.minimum(n, width - 1) if SIZES.is_ragged else n


@triton.jit
def _load_bias(places: tl.tensor, part: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    is_there = tl.full(places.shape, 1, tl.int1)
    for index in tl.static_range(len(CONFIG.unbiased)):
        is_there &= part != CONFIG.unbiased[index]
    return tl.load(places, is_there, 0.0).to(tl.float32)[:, None]


@triton.jit
def _reduce_splits(
    a: tl.tensor,
    b: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    found: tl.tensor,
    PAIRED: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The last of a tile's programs to arrive adds up their sums, always in the same order."""
    BN: tl.constexpr = a.shape[0]
    BM: tl.constexpr = a.shape[1]
    tile, size = tl.program_id(0), tl.num_programs(0) * (2 * BN * BM)
    places = partials + tile * (2 * BN * BM) + tl.arange(0, BN)[:, None] * BM + tl.arange(0, BM)[None, :]
    tl.store(places + tl.program_id(1) * size, a)
    if PAIRED:
        tl.store(places + tl.program_id(1) * size + BN * BM, b)
    is_last = arrive(arrivals + tile, found, SPLITS)
    if is_last:
        a, b = tl.zeros_like(a), tl.zeros_like(b)
        for split in tl.static_range(SPLITS):
            a += tl.load(places + split * size, cache_modifier=".cg")
            if PAIRED:
                b += tl.load(places + split * size + BN * BM, cache_modifier=".cg")
    return is_last, a, b


@triton.jit
def _prefetch(starts: tl.tensor, COUNT: tl.constexpr, K: tl.constexpr) -> None:
    """Ask the L2 cache for `COUNT` columns of each row, a 128-byte line at a time."""
    LINE: tl.constexpr = 1024 // starts.dtype.element_ty.primitive_bitwidth
    k = tl.minimum(tl.arange(0, max(COUNT // LINE, 1)) * LINE, max(K - LINE, 0))
    lines = starts[:, None] + k[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
