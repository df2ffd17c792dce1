"""Triton parts of a product on tensor cores whose weights are decoded to the activations' type on the way.

Weights are read as int16, each holding a number of each of two or four *planes*. In a *lane* of eight such
words, the first plane has the first eight columns, and so on. So a plane meets 16 bytes of the activations as
they lie. It is freed with shifts and masks, which need no FP8 hardware, and scaled before the product, so
groups of any size share one accumulator.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from graphcomp.custom_ops._device import INTERPRETED
from graphcomp.custom_ops._quantized import formats

LANE_WORDS = tl.constexpr(formats.LANE_WORDS)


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
) -> tl.tensor:
    """See `kernels.product`."""
    PLANES: tl.constexpr = 16 // FORMAT.bits
    LANE: tl.constexpr = PLANES * LANE_WORDS  # columns
    STEP: tl.constexpr = min(BK, 128)
    # Triton fetches ahead only what fills a word, so scales of one byte are read in fours where they can be.
    IN_FOURS: tl.constexpr = FORMAT.scales != "float" and STEP // GROUP >= 4 and SPAN // GROUP % 4 == 0
    # The interpreter multiplies bfloat16 wrongly.
    dtype: tl.constexpr = tl.float32 if INTERPRETED and x.dtype.element_ty.is_bf16() else x.dtype.element_ty
    word, k = tl.arange(0, STEP // PLANES)[None, :], tl.arange(0, STEP)
    # The order of `_decoded`. Triton finds neighbouring columns only by dividing `k` itself.
    lane = k // (2 * LANE) * 2 + k // LANE_WORDS % 2
    column = (lane * LANE + k // (2 * LANE_WORDS) % PLANES * LANE_WORDS + k % LANE_WORDS)[:, None]
    x, run = x[None, :] + start + column, (k // (2 * LANE) * (2 * LANE))[:, None]
    words = weight[0].to(tl.pointer_type(tl.int16))[:, None] + start // PLANES + word
    total = tl.zeros((words.shape[0], x.shape[1]), tl.float32)
    for turn in range((SPAN + BK - 1) // BK):
        for step in tl.static_range(BK // STEP):
            at = turn * BK + step * STEP
            left = STEP if SPAN % BK == 0 else SPAN - at
            inputs = tl.load(x + at, is_live[None, :] & (run < left), 0.0).to(dtype)
            packed = tl.load(words + at // PLANES, word < left // PLANES, 0)
            weights = _decoded(
                packed, weight[1][:, None], (start + at) // GROUP, dtype, FORMAT, K, GROUP, IN_FOURS
            )
            total = tl.dot(weights, inputs, total, input_precision="ieee")
        total = awaited(total)
    total *= _recipe(FORMAT.numbers, dtype == tl.float16, 0).late
    if GROUP == K:
        total *= as_scales(tl.load(weight[1]), FORMAT)[:, None]
    if FORMAT.has_row_scales:
        total *= tl.load(weight[2])[:, None]
    return total


@triton.jit
def _decoded(
    words: tl.tensor,  # [BN, WORDS]
    scales: tl.tensor,  # [BN, 1] pointers
    group: tl.tensor,  # of the first word
    dtype: tl.constexpr,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    IN_FOURS: tl.constexpr,
) -> tl.tensor:
    """The scaled weights: of each two lanes, one plane after another. No weight then changes threads."""
    BN: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    PLANES: tl.constexpr = 16 // FORMAT.bits
    SHARING: tl.constexpr = max(PLANES * LANE_WORDS // GROUP, 1) if GROUP < K else 1  # groups in a lane
    GROUPS: tl.constexpr = max(WORDS * PLANES // GROUP, 1) if GROUP < K else 1
    planes: tl.tuple = ()
    for plane in tl.static_range(PLANES):
        terms = _terms(
            scales,
            group,
            plane * SHARING // PLANES,
            GROUPS,
            SHARING,
            WORDS,
            dtype,
            FORMAT,
            K // GROUP,
            IN_FOURS,
        )
        planes += (tl.reshape(_plane(words, terms, plane, dtype, FORMAT), (BN, WORDS // 16, 16)),)
    if PLANES == 2:
        weights = tl.permute(tl.join(planes[0], planes[1]), (0, 1, 3, 2))
    else:
        weights = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
        weights = tl.permute(weights, (0, 1, 3, 4, 2))
    return tl.reshape(weights, (BN, WORDS * PLANES))


@triton.jit
def _terms(
    rows: tl.tensor,
    group: tl.tensor,
    INDEX: tl.constexpr,  # the first of GROUPS, counted from `group`
    GROUPS: tl.constexpr,
    SHARING: tl.constexpr,  # every so many of them, one takes an equal share of WORDS
    WORDS: tl.constexpr,
    dtype: tl.constexpr,
    FORMAT: tl.constexpr,
    IN_ROW: tl.constexpr,  # groups
    IN_FOURS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What multiplies each word's number, and what is added to it before that.

    These must follow from small loads and constants alone. With a range among them, or a value from the
    turn before, Triton would decode the weights in another layout, and move them through shared memory.
    """
    if GROUPS > SHARING:
        HALF: tl.constexpr = GROUPS // 2
        left = _terms(rows, group, INDEX, HALF, SHARING, WORDS // 2, dtype, FORMAT, IN_ROW, IN_FOURS)
        right = _terms(rows, group, INDEX + HALF, HALF, SHARING, WORDS // 2, dtype, FORMAT, IN_ROW, IN_FOURS)
        scales, shifts = concat(left[0], right[0]), concat(left[1], right[1])
    else:
        RECIPE: tl.constexpr = _recipe(FORMAT.numbers, dtype == tl.float16, 0)
        if IN_FOURS:
            four = rows.to(tl.pointer_type(tl.int32)) + tl.minimum(group // 4 + INDEX // 4, IN_ROW // 4 - 1)
            stored = tl.load(four) << 24 - INDEX % 4 * 8 >> 24
        else:
            stored = tl.load(rows + tl.minimum(group + INDEX, IN_ROW - 1))
        scales = tl.full(rows.shape, RECIPE.early, tl.float32)
        shifts = tl.full(rows.shape, -RECIPE.excess, tl.float32)
        if IN_ROW > 1:
            scales *= as_scales(stored, FORMAT)
        if FORMAT.has_offsets:
            shifts += joined_offsets(stored).to(tl.float32)
        scales = tl.broadcast_to(scales.to(dtype), (rows.shape[0], WORDS))
        shifts = tl.broadcast_to(shifts.to(dtype), (rows.shape[0], WORDS))
    return scales, shifts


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
