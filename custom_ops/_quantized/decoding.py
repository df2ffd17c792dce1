"""Triton parts of a product on tensor cores whose weights are decoded to the activations' type on the way.

Weights are read as int16, each holding a number of each of two or four *planes*. Of a run of 32 or 64
columns, the first plane has the first half or quarter, and so on. Tensor cores share out columns among
threads in the same way, so the activations are read as they lie, and no weight changes threads. A plane is
freed with shifts and masks, which need no FP8 hardware. It is scaled before the product, so groups of any
size share one accumulator.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from graphcomp.custom_ops._device import INTERPRETED


@dataclass(frozen=True)
class Recipe:
    """Makes a float16 or bfloat16 from a plane: `word << shift & mask | word << sign_shift & sign | base`."""

    is_half: bool
    shift: int  # to the right if negative
    mask: int
    sign_shift: int = 0
    sign: int = 0
    base: int = 0  # an integer is laid under this exponent, and reads as itself plus `excess`
    excess: float = 0.0
    # A small float keeps its own exponent, so it reads far too small. These two make up for that: the first
    # goes into its scale, and the second, which would overflow there, into the finished product.
    early: float = 1.0
    late: float = 1.0

    @property
    def assembly(self) -> str:
        """Decodes the two words in $1, adds the shifts in $3 to integers, and applies the scales in $2."""
        fma, one = ("fma.rn.f16x2", 0x3C00) if self.is_half else ("fma.rn.bf16x2", 0x3F80)
        both = 0x10001
        steps = [
            f".reg .b32 bits, sign, one, zero; mov.b32 one, {one * both}; mov.b32 zero, 0",
            f"{'shl.b32' if self.shift > 0 else 'shr.u32'} bits, $1, {abs(self.shift)}",
        ]
        if self.sign:
            steps += [
                f"and.b32 bits, bits, {self.mask * both}; shl.b32 sign, $1, {self.sign_shift}",
                f"lop3.b32 bits, sign, {self.sign * both}, bits, 0xea",
            ]
        else:
            steps += [
                f"lop3.b32 bits, bits, {self.mask * both}, {self.base * both}, 0xea",
                f"{fma} bits, bits, one, $3",
            ]
        return "{ " + "; ".join(steps) + f"; {fma} $0, bits, $2, zero; }}"


@triton.constexpr_function
def _recipe(numbers: str, is_half: bool, plane: int) -> Recipe:
    fraction, bias = (10, 15) if is_half else (7, 127)
    if numbers == "int4":
        return Recipe(is_half, -4 * plane, 15, base=bias + fraction << fraction, excess=2.0**fraction + 8)
    bits, own_fraction, own_bias = (8, 3, 7) if numbers == "e4m3" else (4, 1, 1)
    place, early = fraction - own_fraction, (8 if bits == 8 else 7) if is_half else 100
    return Recipe(
        is_half, place - bits * plane, 2 ** (bits - 1) - 1 << place, 16 - bits * (plane + 1), 0x8000,
        early=2.0**early, late=2.0 ** (bias - own_bias - early),
    )  # fmt: skip


@triton.constexpr_function
def decoded_type(activations: tl.dtype) -> tl.dtype:
    """Weights take the activations' type, except that the interpreter multiplies bfloat16 wrongly."""
    return tl.float32 if INTERPRETED and activations.is_bf16() else activations


@triton.jit
def concat(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Two matrices side by side. Each thread keeps what it holds."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def e4m3_to_float(bits: tl.tensor) -> tl.tensor:
    """From int8."""
    return (bits.to(tl.int32) << 20 & ~0x78000000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def as_scales(stored: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """In float32."""
    if FORMAT.scales == "e4m3":
        scales = e4m3_to_float(stored)
    elif FORMAT.scales == "e8m0":  # The least is a subnormal float32.
        scales = tl.maximum((stored.to(tl.int32) & 255) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif FORMAT.has_joined_offsets:
        scales = (stored.to(tl.int32, bitcast=True) & -256).to(tl.float32, bitcast=True)
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def joined_offsets(stored: tl.tensor) -> tl.tensor:
    """From scales as `formats.join_offsets` made them, in int32."""
    return stored.to(tl.int32, bitcast=True) << 24 >> 24


@triton.jit
def decoded_product(
    x: tl.tensor,
    is_live: tl.tensor,
    weight: tl.tuple,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    BK: tl.constexpr,  # any power of two from 64
    LANES: tl.constexpr,
) -> tl.tensor:
    """See `kernels.product`."""
    dtype: tl.constexpr = decoded_type(x.dtype.element_ty)
    BN: tl.constexpr = weight[0].shape[0]
    BM: tl.constexpr = x.shape[0]
    if LANES > 1:  # Each warp takes its own slice of K. All else broadcasts against this.
        total, lane = tl.zeros((LANES, BN, BM), tl.float32), tl.arange(0, LANES)[:, None, None] * BK
    else:
        total, lane = tl.zeros((BN, BM), tl.float32), 0
    k = lane + tl.arange(0, BK)[:, None]
    for turn in range((SPAN + LANES * BK - 1) // (LANES * BK)):
        left = LANES * BK if SPAN % (LANES * BK) == 0 else SPAN - turn * (LANES * BK)
        column = start + turn * (LANES * BK)
        inputs = tl.load(x[None, :] + column + k, is_live[None, :] & (k < left), 0.0).to(dtype)
        weights = decode(weight, column, lane, left, dtype, FORMAT, K, GROUP, BK)
        total = awaited(tl.dot(weights, inputs, total, input_precision="ieee"))
    return finish(tl.sum(total, 0) if LANES > 1 else total, weight, dtype, FORMAT, K, GROUP)


@triton.jit
def decode(
    weight: tl.tuple,
    column: tl.tensor,
    lane: tl.tensor,  # 0, or `[LANES, 1, 1]` columns to add
    left: tl.tensor,  # how many columns there are from `column`
    dtype: tl.constexpr,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """`[BN, BK]` weights, or that for each lane. They still lack the factors that `finish` applies.

    They must follow from loads and constants alone. With a range among them, or a value from the turn before,
    Triton would decode them in another layout than a product's, and move them through shared memory.
    """
    PLANES: tl.constexpr = 16 // FORMAT.bits
    RUN: tl.constexpr = FORMAT.planes_run(GROUP)
    RECIPE: tl.constexpr = _recipe(FORMAT.numbers, dtype == tl.float16, 0)
    word = lane // PLANES + tl.arange(0, BK // PLANES)[None, :]
    rows = weight[0].to(tl.pointer_type(tl.int16))[:, None]
    words = tl.load(rows + column // PLANES + word, word < left // PLANES, 0)
    stored = _load_scales(weight[1][:, None], column + lane, FORMAT, K, GROUP, BK)
    scales, shifts = (
        tl.full(stored.shape, RECIPE.early, tl.float32),
        tl.full(stored.shape, -RECIPE.excess, tl.float32),
    )
    if GROUP < K:
        scales *= as_scales(stored, FORMAT)
    if FORMAT.has_offsets:
        shifts += joined_offsets(stored).to(tl.float32)
    if GROUP < RUN:  # It holds two groups, each in half of its planes.
        front, back = tl.split(tl.reshape(scales.to(dtype), stored.shape[:-1] + (stored.shape[-1] // 2, 2)))
    else:
        front, back = scales.to(dtype), scales.to(dtype)
    planes: tl.tuple = ()
    for plane in tl.static_range(PLANES):
        terms = _spread(front if 2 * plane < PLANES else back, words), _spread(shifts.to(dtype), words)
        planes += (_plane(words, terms, plane, dtype, FORMAT),)
    return _in_order(planes, RUN)


@triton.jit
def finish(
    total: tl.tensor,
    weight: tl.tuple,
    dtype: tl.constexpr,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Apply the factors of whole rows to decoded weights, or to their product, in float32."""
    total *= _recipe(FORMAT.numbers, dtype == tl.float16, 0).late
    if GROUP == K:
        total *= as_scales(tl.load(weight[1]), FORMAT)[:, None]
    if FORMAT.has_row_scales:
        total *= tl.load(weight[2])[:, None]
    return total


@triton.jit
def _load_scales(
    rows: tl.tensor,
    column: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """Those of each row's BK columns from `column`, as they are stored."""
    GROUPS: tl.constexpr = max(BK // GROUP, 1) if GROUP < K else 1
    SIZE: tl.constexpr = 4 if FORMAT.scales != "float" and GROUPS % 4 == 0 else 1  # in each load
    index = column // (GROUP * SIZE) + tl.arange(0, GROUPS // SIZE)[None, :]
    places = (rows.to(tl.pointer_type(tl.int32)) if SIZE > 1 else rows) + index
    stored = tl.load(places, index < FORMAT.scales_in_row(K, GROUP) // SIZE, 0)
    if SIZE > 1:
        even, odd = tl.join(stored << 24, stored << 8), tl.join(stored << 16, stored)
        stored = tl.reshape(tl.join(even, odd) >> 24, stored.shape[:-1] + (GROUPS,))
    return stored


@triton.jit
def _spread(terms: tl.tensor, words: tl.tensor) -> tl.tensor:
    """Repeat each group's term for its words."""
    if terms.shape[-1] > 1:
        SHARE: tl.constexpr = words.shape[-1] // terms.shape[-1]
        terms = tl.broadcast_to(tl.reshape(terms, terms.shape + (1,)), terms.shape + (SHARE,))
        terms = tl.reshape(terms, words.shape)
    return tl.broadcast_to(terms, words.shape)


@triton.jit
def _in_order(planes: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    """The weights in the order of their columns."""
    if len(planes) == 2:
        joined = tl.join(planes[0], planes[1])
    else:
        joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    runs = tl.permute(tl.reshape(joined, (joined.numel // RUN, RUN // len(planes), len(planes))), (0, 2, 1))
    return tl.reshape(runs, planes[0].shape[:-1] + (planes[0].shape[-1] * len(planes),))


@triton.jit
def _plane(
    words: tl.tensor, terms: tl.tuple, PLANE: tl.constexpr, dtype: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    RECIPE: tl.constexpr = _recipe(FORMAT.numbers, dtype == tl.float16, PLANE)
    scales, shifts = terms
    if INTERPRETED or dtype == tl.float32:
        wide = words.to(tl.int32)
        bits = wide << RECIPE.shift if RECIPE.shift > 0 else wide >> -RECIPE.shift
        bits = bits & RECIPE.mask | wide << RECIPE.sign_shift & RECIPE.sign | RECIPE.base
        if dtype == tl.float16:
            numbers = bits.to(tl.int16).to(tl.float16, bitcast=True)
        else:
            numbers = (bits << 16).to(tl.float32, bitcast=True)
        weights = ((numbers + shifts) * scales).to(dtype)
    else:
        ASSEMBLY: tl.constexpr = RECIPE.assembly
        weights = tl.inline_asm_elementwise(
            ASSEMBLY, "=r,r,r,r", [words, scales, shifts], scales.dtype, True, 2
        )
    return weights


@triton.jit
def awaited(total: tl.tensor) -> tl.tensor:
    """Have a loop wait for its product in each turn, by a use of the sum that costs nothing.

    Triton would let the product run on into the next turn. With weights that are decoded in registers and
    eight warps, that gave wrong sums on Hopper with Triton 3.6, which differed from run to run.
    """
    if not INTERPRETED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    return total
