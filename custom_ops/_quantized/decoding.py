"""Triton parts of a product on tensor cores whose weights are decoded to the activations' type on the way.

Weights are read as int16, each holding a column of each of two or four *planes*: column k lies in plane
`k % planes`. A plane is freed with shifts and masks, which need no FP8 hardware, and meets the same plane of
the activations. It is scaled before the product, so groups of any size share one accumulator.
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
        """Decodes the two words in $1, adds the shifts in $3 to integers, and multiplies by the scales in $2."""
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
def e4m3_to_float(bits: tl.tensor) -> tl.tensor:
    """From int8."""
    return tiny_e4m3(bits.to(tl.int32) << 24) * 2.0**120


@triton.jit
def tiny_e4m3(words: tl.tensor) -> tl.tensor:
    """The top byte of each int32, as a float32 that is 2^120 times too small."""
    return (words >> 4 & ~0x780FFFFF).to(tl.float32, bitcast=True)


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
def store_planes(value: tl.tensor, out: tl.tensor, K: tl.constexpr, PLANES: tl.constexpr) -> None:
    """A row of activations, one plane after another."""
    COUNT: tl.constexpr = value.shape[0] // PLANES
    k = tl.arange(0, COUNT)
    if PLANES == 2:
        planes = tl.split(tl.reshape(value, (COUNT, 2)))
    else:
        even, odd = tl.split(tl.reshape(value, (COUNT, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        planes = first, second, third, fourth
    for plane in tl.static_range(PLANES):
        tl.store(out + plane * (K // PLANES) + k, planes[plane], k < K // PLANES)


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
    TYPE: tl.constexpr = x.dtype.element_ty
    word = tl.arange(0, WORDS)
    x = x[None, :] + start // PLANES + word[:, None]
    a_words = first[0].to(tl.pointer_type(tl.int16))[:, None] + start // PLANES + word[None, :]
    b_words = second[0].to(tl.pointer_type(tl.int16))[:, None] + start // PLANES + word[None, :]
    a = tl.zeros((first[0].shape[0], x.shape[1]), tl.float32)
    b = a
    # Scales are fetched a turn ahead into registers, which is quicker than through the loop's pipeline.
    a_terms, b_terms = _terms(first, start, FORMAT, K, GROUP, BK), _terms(second, start, FORMAT, K, GROUP, BK)
    for turn in range((SPAN + BK - 1) // BK):
        ahead = start + (turn + 1) * BK
        a_next, b_next = (
            _terms(first, ahead, FORMAT, K, GROUP, BK),
            _terms(second, ahead, FORMAT, K, GROUP, BK),
        )
        for step in tl.static_range(BK // STEP):
            at = (turn * (BK // STEP) + step) * WORDS
            is_inside = word < (WORDS if SPAN % BK == 0 else SPAN // PLANES - at)
            u = tl.load(a_words + at, is_inside[None, :], 0)
            u_terms = _of_step(a_terms, step * STEP, TYPE, FORMAT, K, GROUP, STEP)
            if PAIRED:
                v = tl.load(b_words + at, is_inside[None, :], 0)
                v_terms = _of_step(b_terms, step * STEP, TYPE, FORMAT, K, GROUP, STEP)
            for plane in tl.static_range(PLANES):
                inputs = tl.load(x + plane * (K // PLANES) + at, is_live[None, :] & is_inside[:, None], 0.0)
                a = tl.dot(_decoded(u, u_terms, plane, TYPE, FORMAT), inputs, a, input_precision="ieee")
                if PAIRED:
                    b = tl.dot(_decoded(v, v_terms, plane, TYPE, FORMAT), inputs, b, input_precision="ieee")
        a_terms, b_terms = a_next, b_next
    return _finished(a, first, TYPE, FORMAT, GROUP == K), _finished(b, second, TYPE, FORMAT, GROUP == K)


@triton.jit
def _terms(
    weight: tl.tuple,
    column: tl.tensor,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The stored scale of each group in BK columns, each followed by any offset: `[BN, 1]` each."""
    terms: tl.tuple = ()
    for index in tl.static_range(max(BK // GROUP, 1)):
        group = tl.minimum(column // GROUP + index, K // GROUP - 1) if GROUP < K else 0
        terms += (tl.load(weight[1][:, None] + group),)
        if FORMAT.has_offsets:
            terms += (tl.load(weight[2][:, None] + group),)
    return terms


@triton.jit
def _of_step(
    terms: tl.tuple,
    COLUMN: tl.constexpr,  # the step's first, among those of `terms`
    TYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What multiplies each of a step's words, and what is added to them before that."""
    RECIPE: tl.constexpr = _recipe(FORMAT.numbers, TYPE == tl.float16, 0)
    EACH: tl.constexpr = 2 if FORMAT.has_offsets else 1
    FIRST: tl.constexpr = COLUMN // GROUP if GROUP < K else 0
    columns = tl.arange(0, STEP * FORMAT.bits // 16)[None, :] * (16 // FORMAT.bits)
    scales = tl.zeros((terms[0].shape[0], columns.shape[1]), TYPE)
    shifts = scales
    for index in tl.static_range(max(STEP // GROUP, 1) if GROUP < K else 1):
        scale = tl.full(terms[0].shape, RECIPE.early, tl.float32)
        if GROUP < K:
            scale *= as_scales(terms[(FIRST + index) * EACH], FORMAT)
        shift = tl.full(terms[0].shape, -RECIPE.excess, tl.float32)
        if FORMAT.has_offsets:
            shift += terms[(FIRST + index) * EACH + 1].to(tl.float32)
        scales = tl.where(columns >= index * GROUP, scale.to(TYPE), scales)
        shifts = tl.where(columns >= index * GROUP, shift.to(TYPE), shifts)
    return scales, shifts


@triton.jit
def _decoded(
    words: tl.tensor, terms: tl.tuple, PLANE: tl.constexpr, TYPE: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    RECIPE: tl.constexpr = _recipe(FORMAT.numbers, TYPE == tl.float16, PLANE)
    scales, shifts = terms
    if INTERPRETED or TYPE == tl.float32:
        wide = words.to(tl.int32)
        bits = wide << RECIPE.shift if RECIPE.shift > 0 else wide >> -RECIPE.shift
        bits = bits & RECIPE.mask | wide << RECIPE.sign_shift & RECIPE.sign | RECIPE.base
        if TYPE == tl.float16:
            numbers = bits.to(tl.int16).to(tl.float16, bitcast=True)
        else:
            numbers = (bits << 16).to(tl.float32, bitcast=True)
        weights = ((numbers + shifts) * scales).to(TYPE)
    else:
        ASSEMBLY: tl.constexpr = RECIPE.assembly
        weights = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", [words, scales, shifts], TYPE, True, 2)
    return weights


@triton.jit
def _finished(
    total: tl.tensor, weight: tl.tuple, TYPE: tl.constexpr, FORMAT: tl.constexpr, IS_ONE_GROUP: tl.constexpr
) -> tl.tensor:
    RECIPE: tl.constexpr = _recipe(FORMAT.numbers, TYPE == tl.float16, 0)
    total *= RECIPE.late
    if IS_ONE_GROUP:
        total *= as_scales(tl.load(weight[1]), FORMAT)[:, None]
    if FORMAT.has_row_scales:
        total *= tl.load(weight[2])[:, None]
    return total
