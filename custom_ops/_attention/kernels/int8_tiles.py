"""Device functions through which kernels read and write the cache, whether it holds floats or int8.

Their reference is `int8.py`. Tiles are never dequantised: attention runs on the stored integers, with the
keys' scales folded into the query beforehand and the values' into the result afterwards.
"""

import triton
import triton.language as tl

from graphcomp.custom_ops._attention.kernels.tiles import attend_tile, empty_state, load_rows, weigh
from graphcomp.custom_ops._device import INTERPRETED, padded

ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it to a float32 rounds away the fraction, ties to even

# The GPU converts integers at a quarter of the speed of other arithmetic, which would be slower than memory.
# But the float16 with the bits 0x6400 | byte is 1024 + byte, so a few bit operations and a subtraction
# convert two at a time. Flipping a signed byte's top bit first adds 128, and 0x6480 is 1024 + 128.
WIDEN_FOUR = tl.constexpr("""{
.reg .b32 bytes, bias;
mov.b32 bias, 0x64806480;
xor.b32 bytes, $2, 0x80808080;
prmt.b32 $0, bytes, 0x64, 0x4140;
prmt.b32 $1, bytes, 0x64, 0x4342;
sub.f16x2 $0, $0, bias;
sub.f16x2 $1, $1, bias;
}""")
WIDEN_LOW_BYTES = tl.constexpr("""{
.reg .b32 bias;
mov.b32 bias, 0x64806480;
lop3.b32 $0, $1, 0x00ff00ff, bias, 0x6a;
sub.f16x2 $0, $0, bias;
}""")
WIDEN_HIGH_BYTES = tl.constexpr("""{
.reg .b32 bias;
mov.b32 bias, 0x64806480;
shr.b32 $0, $1, 8;
lop3.b32 $0, $0, 0x00ff00ff, bias, 0x6a;
sub.f16x2 $0, $0, bias;
}""")


@triton.jit
def load_scales(scales: tl.tensor, head: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    # head: [n] -> the scales and the zero points, each [n, padded(SIZE)]
    channel = tl.arange(0, padded(SIZE))[None, :]
    at = scales + head[:, None] * 2 * SIZE + channel
    return tl.load(at, channel < SIZE, 1.0), tl.load(at + SIZE, channel < SIZE, 0.0)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a * b`, rounded as torch rounds it: the compiler cannot merge this with a later addition."""
    return tl.fma(a, b, 0.0)


@triton.jit
def quantise(x: tl.tensor, scales: tl.tuple, lossy: tl.tensor) -> tuple[tl.tensor, ...]:
    """What the cache stores for `x`, and what attention sees: the stored value if `lossy`, else `x`."""
    scale, zero = scales
    level = tl.clamp(product(x.to(tl.float32), scale) + zero, -128.0, 127.0) + ROUNDER - ROUNDER
    return level.to(tl.int8), tl.where(lossy, ((level - zero) / scale).to(x.dtype), x)


@triton.jit
def fold(q: tl.tensor, key_scales: tl.tuple, V: tl.constexpr) -> tuple[tl.tuple, ...]:
    """What `attend_cached` takes for int8 in place of the empty state and of `q`.

    The latter is a query, a gain and a bias: `query @ stored * gain + bias` is `q @ (stored - zero) / scale`.
    """
    scale, zero = key_scales
    folded = q.to(tl.float32) * (1 / scale)
    gain = tl.maximum(tl.max(tl.abs(folded), 1, keep_dims=True), 1e-30)  # brings a row into float16's range
    query = (folded * (1 / gain)).to(tl.float32 if q.dtype == tl.float32 else tl.float16)
    bias = -gain * tl.sum(query.to(tl.float32) * zero, 1, keep_dims=True)
    top, total, half = empty_state(q.shape[0], V // 2)
    return (top, total, half, half), (query, gain, bias)


@triton.jit
def load_values(rows: tl.tensor, live: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Int8 values come as pairs of channels: the hardware transposes only 16-bit elements."""
    if rows.dtype.element_ty == tl.int8:
        tile = load_rows(rows.to(tl.pointer_type(tl.int16)), live, SIZE // 2)
    else:
        tile = load_rows(rows, live, SIZE)
    return tile


@triton.jit
def attend_cached(
    state: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,  # from `load_values`
    visible: tl.tensor,
    SETTINGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`attend_tile` on a tile of the cache. Tiles of int8 come between `fold` and `unfold`."""
    if k.dtype == tl.int8:
        top, total, even, odd = state
        query, gain, bias = q
        if INTERPRETED or query.dtype == tl.float32:
            keys, low, high = k.to(query.dtype), v.to(tl.int8).to(query.dtype), (v >> 8).to(query.dtype)
        else:
            keys = tl.inline_asm_elementwise(WIDEN_FOUR, "=r,=r,r", [k], tl.float16, True, 4)
            low = tl.inline_asm_elementwise(WIDEN_LOW_BYTES, "=r,r", [v], tl.float16, True, 2)
            high = tl.inline_asm_elementwise(WIDEN_HIGH_BYTES, "=r,r", [v], tl.float16, True, 2)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * gain + bias
        top, total, weights, decay = weigh(top, total, scores, visible, SETTINGS)
        weights = weights.to(query.dtype)
        even = tl.dot(weights, low, even * decay[:, None], input_precision="ieee")
        odd = tl.dot(weights, high, odd * decay[:, None], input_precision="ieee")
        state = top, total, even, odd
    else:
        state = attend_tile(state, q, k, v, visible, SETTINGS)
    return state


@triton.jit
def unfold(state: tl.tuple, value_scales: tl.tuple) -> tuple[tl.tensor, ...]:
    """The state that `attend_tile` would have reached on the dequantised tiles."""
    top, total, even, odd = state
    scale, zero = value_scales
    return top, total, (tl.interleave(even, odd) - total[:, None] * zero) * (1 / scale)
