"""What a fused layer does after its product: an activation, a gate, a scale, a cap, a residual or RoPE."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from graphcomp.custom_ops._device import INTERPRETED


class Epilogue(NamedTuple):
    """Each may be None. RoPE turns a pair (a, b) into (a * cos0 - b * sin0, b * cos1 + a * sin1)."""

    residual: Any  # [rows, N]
    rope_tables: Any  # cos0, sin0, cos1 and sin1: [rows, pairs] each


@triton.jit
def paired_columns(n: tl.tensor, CONFIG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two columns of pair `n`. A gate and its value are the same column of different weights."""
    first, second = n, n
    if CONFIG.rotated > 0:
        if CONFIG.interleaved:
            first, second = 2 * n, 2 * n + 1
        elif CONFIG.unrotated > 0:  # The channels that stay as they are form pairs among themselves.
            head, pair = n // (CONFIG.head_size // 2), n % (CONFIG.head_size // 2)
            TURNED: tl.constexpr = (CONFIG.head_size - CONFIG.unrotated) // 2
            first = head * CONFIG.head_size + pair + tl.where(pair < TURNED, 0, TURNED)
            second = first + tl.where(pair < TURNED, TURNED, CONFIG.unrotated // 2)
        else:
            first = n // (CONFIG.head_size // 2) * CONFIG.head_size + n % (CONFIG.head_size // 2)
            second = first + CONFIG.head_size // 2
    return first, second


@triton.jit
def load_operands(
    epilogue: Epilogue, m: tl.tensor, n: tl.tensor, live: tl.tensor, CONFIG: tl.constexpr, SIZES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile of the residual, or of each of RoPE's tables, for `finish`."""
    if CONFIG.rotated > 0:
        at = m * SIZES.table_strides[0] + (n % (CONFIG.head_size // 2))[:, None] * SIZES.table_strides[1]
        if CONFIG.unrotated > 0:
            live &= _is_turned(n, CONFIG)
        loaded: tl.tuple = [tl.load(table + at, live, 0.0) for table in epilogue.rope_tables]
    elif epilogue.residual is not None:
        loaded = (tl.load(epilogue.residual + m * SIZES.residual_stride + n[:, None], live, 0.0),)
    else:
        loaded = (live,)
    return loaded


@triton.jit
def finish(
    a: tl.tensor,
    b: tl.tensor,
    epilogue: Epilogue,
    loaded: tl.tuple,
    n: tl.tensor,
    part: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Apply the epilogue to the products of a tile's pairs, `[BN, BM]` each."""
    a = activation(a, CONFIG)
    if CONFIG.gated:
        a *= b
    if CONFIG.scale != 1:
        a *= tl.where(part == 0, CONFIG.scale, 1.0)
    if CONFIG.cap != 0:
        a = CONFIG.cap * _tanh(a * (1 / CONFIG.cap))
    if epilogue.residual is not None:
        a += loaded[0].to(tl.float32)
    if CONFIG.rotated > 0 and part < CONFIG.rotated:
        c, d = a * loaded[0] - b * loaded[1], b * loaded[2] + a * loaded[3]
        if CONFIG.unrotated > 0:
            c, d = tl.where(_is_turned(n, CONFIG), c, a), tl.where(_is_turned(n, CONFIG), d, b)
        a, b = c, d
    return a, b


@triton.jit
def _is_turned(n: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    return (n % (CONFIG.head_size // 2) < (CONFIG.head_size - CONFIG.unrotated) // 2)[:, None]


@triton.jit
def _tanh(value: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # which has no libdevice
        value = (2 / (1 + tl.exp(-2 * value.to(tl.float64))) - 1).to(tl.float32)
    else:
        value = libdevice.tanh(value)
    return value


@triton.jit
def activation(value: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """The one of `ACTIVATIONS` that `CONFIG.activation` names, if any. Experts use it too."""
    if CONFIG.activation == "silu":
        value = value * tl.sigmoid(value)
    elif CONFIG.activation == "gelu":
        value = 0.5 * value * (1 + tl.erf(value * 0.7071067811865476))
    elif CONFIG.activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        value = value * tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    elif CONFIG.activation == "relu":
        value = tl.where(value < 0, 0.0, value)
    else:
        tl.static_assert(CONFIG.activation == "", "This activation has no kernel.")
    return value
