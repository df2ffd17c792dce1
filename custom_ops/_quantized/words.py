"""Multiply 32-bit words of quantised weights by pairs of 16-bit inputs, as `one_row.py` holds them."""

import triton
import triton.language as tl

from graphcomp.custom_ops._device import INTERPRETED


@triton.jit
def word_products(words: tl.tensor, pairs: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.numbers == "e2m1":
        products = e2m1_products(words, pairs, 0) + e2m1_products(words, pairs, 1)
    elif FORMAT.numbers == "int4":  # The high nibbles stay where they are, and so count 16 times.
        products = _dot(words & ~0x0F0F0F0F, pairs[2], pairs[3], 0, False) >> 4
        products = _dot(words & 0x0F0F0F0F, pairs[0], pairs[1], products, False)
    else:
        products = _dot(words, pairs[0], pairs[1], 0, True)
    return products


@triton.jit
def by_lane(products: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(products, (products.shape[0], products.shape[1] // 4, 4)), 2)


@triton.jit
def e2m1_products(words: tl.tensor, pairs: tl.tuple, HALF: tl.constexpr) -> tl.tensor:
    """With the first or the last 16 columns of each lane, which may be a group of their own."""
    products = _half_dot(_doubled(words), pairs[HALF], pairs[4 + HALF], HALF, False)
    return _half_dot(_doubled(words >> 16), pairs[2 + HALF], products, HALF, False)


@triton.jit
def e2m1_excess(pairs: tl.tuple, HALF: tl.constexpr) -> tl.tensor:
    """What the twelves of `_doubled` add to those products."""
    twelves = tl.full(pairs[0].shape, 0x0C0C0C0C, tl.int32)
    return _dot(twelves, pairs[HALF], pairs[2 + HALF], 0, False)


@triton.jit
def _doubled(codes: tl.tensor) -> tl.tensor:
    """The four low nibbles, of e2m1, as bytes: twice each number, plus 12."""
    return _sizes(codes) + 0x0C0C0C0C - _sizes(codes ^ 0x8888)


@triton.jit
def _sizes(codes: tl.tensor) -> tl.tensor:
    """Each nibble picks a byte from a table. One whose top bit is set gets that byte's sign, which is 0."""
    if INTERPRETED:
        sizes = tl.zeros_like(codes)
        for index in tl.static_range(4):
            code = codes >> 4 * index & 15
            size = tl.where(code & 4 == 0, 0x03020100, 0x0C080604) >> 8 * (code & 3) & 255
            sizes |= tl.where(code < 8, size, 0) << 8 * index
    else:
        sizes = tl.inline_asm_elementwise(
            "prmt.b32 $0, 0x03020100, 0x0c080604, $1;", "=r,r", [codes], tl.int32, True, 1
        )
    return sizes


@triton.jit
def _dot(
    words: tl.tensor, front: tl.tensor, back: tl.tensor, total: tl.tensor, SIGNED: tl.constexpr
) -> tl.tensor:
    """`total` plus each word's four bytes times four int16."""
    return _half_dot(words, back, _half_dot(words, front, total, 0, SIGNED), 1, SIGNED)


@triton.jit
def _half_dot(
    words: tl.tensor, pair: tl.tensor, total: tl.tensor, HALF: tl.constexpr, SIGNED: tl.constexpr
) -> tl.tensor:
    """`total` plus each word's first or last two bytes times two int16."""
    if INTERPRETED:
        for index in tl.static_range(2):
            byte = words << (24 - 16 * HALF - 8 * index) >> 24
            total += (byte if SIGNED else byte & 255) * (pair << (16 - 16 * index) >> 16)
    else:
        ASSEMBLY: tl.constexpr = (
            f"dp2a.{'hi' if HALF else 'lo'}.s32.{'s32' if SIGNED else 'u32'} $0, $2, $1, $3;"
        )
        operands = [words, pair, total + tl.zeros_like(words)]
        total = tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r,r", operands, tl.int32, True, 1)
    return total


@triton.jit
def e4m3_products(words: tl.tensor, pairs: tl.tuple) -> tl.tensor:
    """Each lane's sum, 2^8 times too small: a weight keeps its own exponent inside a float16."""
    weights, fronts, backs = _quarters(words), _quarters(pairs[0]), _quarters(pairs[1])
    total = tl.zeros_like(weights[0])
    for index in tl.static_range(4):
        total = _add_e4m3(total, weights[index], fronts[index], 0)
        total = _add_e4m3(total, weights[index], backs[index], 2)
    return _half(total).to(tl.float32) + _half(total >> 16).to(tl.float32)


@triton.jit
def _quarters(words: tl.tensor) -> tuple[tl.tensor, ...]:
    """The four words of each lane."""
    even, odd = tl.split(tl.reshape(words, (words.shape[0], words.shape[1] // 4, 2, 2)))
    return tl.split(even) + tl.split(odd)


@triton.jit
def two_halves(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Two float32 as the float16 of one word. Converting each by itself would be far slower."""
    if INTERPRETED:
        word = _bits(low) | _bits(high) << 16
    else:
        word = tl.inline_asm_elementwise(
            "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.int32, True, 1
        )
    return word


@triton.jit
def _bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) & 0xFFFF


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _add_e4m3(total: tl.tensor, words: tl.tensor, pair: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """`total` plus the two bytes from BYTE on times `pair`. Both hold two float16."""
    if INTERPRETED:
        result = tl.zeros_like(total)
        for side in tl.static_range(2):
            weight = _half(words << 24 - 8 * (BYTE + side) >> 24 << 7 & 0xBF80).to(tl.float32)
            result |= _bits(weight * _half(pair >> 16 * side) + _half(total >> 16 * side)) << 16 * side
    else:  # Each byte is extended by its sign, and then shifted into place.
        SELECTOR: tl.constexpr = "0xb3a2" if BYTE else "0x9180"
        result = tl.inline_asm_elementwise(
            "{ .reg .b32 t; prmt.b32 t, $1, 0, " + SELECTOR + "; shl.b32 t, t, 7; "
            "and.b32 t, t, 0xbf80bf80; fma.rn.f16x2 $0, t, $2, $3; }",
            "=r,r,r,r", [words, pair, total], tl.int32, True, 1,
        )  # fmt: skip
    return result
