"""What a fused layer does before its product: a norm, and the quantising of the input.

With one row, `linear_kernel` quantises for itself, and also applies an RMS norm that has no shift. All else
would be too much for each of its programs to repeat, so `prologue_kernel` runs first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._quantized.kernels import store_row


class Prologue(NamedTuple):
    """What `linear_kernel` needs besides its input. Each may be None."""

    gain: Any  # [K], of a norm that is left to it
    input_scale: Any  # [1], where the activations' scale is static
    row_stats: Any  # from `prologue_kernel`, where that has quantised the input


@triton.jit(do_not_specialize=["rows"])
def prologue_kernel(
    x: tl.tensor,  # [rows, K]
    gain: tl.tensor,  # [K], or None
    shift: tl.tensor,  # [K], or None
    input_scale: tl.tensor,  # [1], or None
    out: tl.tensor,  # [rows, K]
    row_stats: tl.tensor,  # [1 + K / GROUP, rows], or None
    rows: tl.tensor,
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    BK: tl.constexpr,  # at least K
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalise or quantise each row, or both. The linear layer after it fetches its weights meanwhile."""
    if PDL and not PREFETCH:
        gdc_wait()
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    scale = tl.load(gain + k, k < K, 0.0).to(tl.float32) + GAIN_OFFSET if gain is not None else 1.0
    offset = tl.load(shift + k, k < K, 0.0).to(tl.float32) if shift is not None else 0.0
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    value = tl.load(x + row * X_STRIDE + k, k < K, 0.0).to(tl.float32)
    if NORM == "layer":
        value = tl.where(k < K, value - tl.sum(value) / K, 0.0)
    if NORM != "":
        value = value * tl.rsqrt(tl.sum(value * value) / K + EPS) * scale + offset
    if FORMAT is None:
        tl.store(out + row * K + k, value, k < K)
    else:
        value = value.to(x.dtype.element_ty).to(tl.float32)
        store_row(value, out + row * K, row_stats + row, input_scale, rows, FORMAT, K, GROUP)
