"""Triton parts of a product on tensor cores whose weights are decoded to the activations' type on the way.

Weights are read as int16, each holding a column of each of two or four *planes*: column k lies in plane
`k % planes`. A plane is freed with shifts and masks, which need no FP8 hardware, and meets the same plane of
the activations. It is scaled before the product, so groups of any size share one accumulator.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from graphcomp.custom_ops._device import INTERPRETED

RUN = tl.constexpr(64)  # activations that are sorted into planes together: a line of the cache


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
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def store_planes(
    value: tl.tensor, out: tl.tensor, K: tl.constexpr, PLANES: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """A row of activations. Within each run of SIZE columns, one plane follows another."""
    COUNT: tl.constexpr = value.shape[0] // PLANES
    SHARE: tl.constexpr = SIZE // PLANES
    k = tl.arange(0, COUNT)
    if PLANES == 2:
        planes = tl.split(tl.reshape(value, (COUNT, 2)))
    else:
        even, odd = tl.split(tl.reshape(value, (COUNT, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        planes = first, second, third, fourth
    for plane in tl.static_range(PLANES):
        tl.store(out + k // SHARE * SIZE + plane * SHARE + k % SHARE, planes[plane], k < K // PLANES)


@triton.jit
def decoded_product(
    x: tl.tensor,
    is_live: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRED: tl.constexpr,
    BK: tl.constexpr,  # any power of two from 64
) -> tuple[tl.tensor, tl.tensor]:
    """See `kernels.product`."""
    PLANES: tl.constexpr = 16 // FORMAT.bits
    STEP: tl.constexpr = min(BK, 128)  # columns
    WORDS: tl.constexpr = STEP // PLANES
    # The interpreter multiplies bfloat16 wrongly.
    dtype: tl.constexpr = tl.float32 if INTERPRETED and x.dtype.element_ty.is_bf16() else x.dtype.element_ty
    word, k = tl.arange(0, WORDS), tl.arange(0, STEP)
    # Triton finds neighbouring columns only by dividing `k` itself. Or it loads them singly, unpipelined.
    SHARE: tl.constexpr = RUN // PLANES  # of a run, for each plane
    first_word = k // SHARE % (STEP // RUN) * SHARE
    x = x[None, :] + start + (first_word * PLANES + k // WORDS * SHARE + k % SHARE)[:, None]
    a_words = first[0].to(tl.pointer_type(tl.int16))[:, None] + start // PLANES + word[None, :]
    b_words = second[0].to(tl.pointer_type(tl.int16))[:, None] + start // PLANES + word[None, :]
    a = tl.zeros((first[0].shape[0], x.shape[1]), tl.float32)
    b = a
    for turn in range((SPAN + BK - 1) // BK):
        for step in tl.static_range(BK // STEP):
            at = (turn * (BK // STEP) + step) * WORDS
            left, column = WORDS if SPAN % BK == 0 else SPAN // PLANES - at, start + at * PLANES
            inputs = tl.load(x + at * PLANES, is_live[None, :] & (first_word < left)[:, None], 0.0).to(dtype)
            u = tl.load(a_words + at, word[None, :] < left, 0)
            a = tl.dot(_decoded(u, first, column, dtype, FORMAT, K, GROUP), inputs, a, input_precision="ieee")
            if PAIRED:
                v = tl.load(b_words + at, word[None, :] < left, 0)
                b = tl.dot(
                    _decoded(v, second, column, dtype, FORMAT, K, GROUP), inputs, b, input_precision="ieee"
                )
        a = awaited(a)
        if PAIRED:
            b = awaited(b)
    return _finished(a, first, dtype, FORMAT, GROUP == K), _finished(b, second, dtype, FORMAT, GROUP == K)


@triton.jit
def _decoded(
    words: tl.tensor,  # [BN, WORDS]
    weight: tl.tuple,
    column: tl.tensor,  # of the first
    dtype: tl.constexpr,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The scaled weights, one plane after another."""
    WORDS: tl.constexpr = words.shape[1]
    GROUPS: tl.constexpr = max(WORDS * 16 // FORMAT.bits // GROUP, 1) if GROUP < K else 1
    terms = _terms(weight, column // GROUP, dtype, FORMAT, K // GROUP, GROUPS, WORDS)
    weights = concat(_plane(words, terms, 0, dtype, FORMAT), _plane(words, terms, 1, dtype, FORMAT))
    if FORMAT.bits == 4:
        rest = concat(_plane(words, terms, 2, dtype, FORMAT), _plane(words, terms, 3, dtype, FORMAT))
        weights = concat(weights, rest)
    return weights


@triton.jit
def _terms(
    weight: tl.tuple,
    group: tl.tensor,  # the first of GROUPS, which share WORDS equally
    dtype: tl.constexpr,
    FORMAT: tl.constexpr,
    IN_ROW: tl.constexpr,  # groups
    GROUPS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What multiplies each word, and what is added to it before that.

    These must follow from small loads and constants alone. With a range among them, or a value from the
    turn before, Triton would decode the weights in another layout, and move them through shared memory.
    """
    if GROUPS > 1:
        left = _terms(weight, group, dtype, FORMAT, IN_ROW, GROUPS // 2, WORDS // 2)
        right = _terms(weight, group + GROUPS // 2, dtype, FORMAT, IN_ROW, GROUPS // 2, WORDS // 2)
        scales, shifts = concat(left[0], right[0]), concat(left[1], right[1])
    else:
        RECIPE: tl.constexpr = _recipe(FORMAT.numbers, dtype == tl.float16, 0)
        BN: tl.constexpr = weight[1].shape[0]
        group = tl.minimum(group, IN_ROW - 1)
        scales, shifts = (
            tl.full((BN, 1), RECIPE.early, tl.float32),
            tl.full((BN, 1), -RECIPE.excess, tl.float32),
        )
        if IN_ROW > 1:
            scales *= as_scales(tl.load(weight[1][:, None] + group), FORMAT)
        if FORMAT.has_offsets:
            shifts += tl.load(weight[2][:, None] + group).to(tl.float32)
        scales = tl.broadcast_to(scales.to(dtype), (BN, WORDS))
        shifts = tl.broadcast_to(shifts.to(dtype), (BN, WORDS))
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
def _finished(
    total: tl.tensor, weight: tl.tuple, dtype: tl.constexpr, FORMAT: tl.constexpr, IS_ONE_GROUP: tl.constexpr
) -> tl.tensor:
    RECIPE: tl.constexpr = _recipe(FORMAT.numbers, dtype == tl.float16, 0)
    total *= RECIPE.late
    if IS_ONE_GROUP:
        total *= as_scales(tl.load(weight[1]), FORMAT)[:, None]
    if FORMAT.has_row_scales:
        total *= tl.load(weight[2])[:, None]
    return total


@triton.jit
def awaited(total: tl.tensor) -> tl.tensor:
    """Have a loop wait for its product in each turn, by a use of the sum that costs nothing.

    Triton would let the product run on into the next turn. With weights that are decoded in registers and
    eight warps, that gave wrong sums on Hopper with Triton 3.6, which differed from run to run.
    """
    if not INTERPRETED:
        total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, True, 1)
    return total
