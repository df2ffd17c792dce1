"""The kernel ahead of a fused layer that cannot prepare its own input. Its reference is in `layer.py`."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._quantized.kernels import store_row


@triton.jit(do_not_specialize=["rows"])
def input_kernel(
    x: tl.tensor,  # [rows, K]
    gain: tl.tensor,  # [K], or None
    shift: tl.tensor,  # [K], or None
    input_scale: tl.tensor,  # [1], or None
    out: tl.tensor,  # [rows, K]
    summary: tl.tensor,  # [1 + K / GROUP, rows], or None
    rows: tl.tensor,
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    SCHEME: tl.constexpr,
    GROUP: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
    BK: tl.constexpr,  # at least K
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalise or quantise each row, or both. The linear layer after it fetches its weights meanwhile."""
    if PDL and not EARLY:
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
    if SCHEME == "":
        tl.store(out + row * K + k, value, k < K)
    else:
        value = value.to(x.dtype.element_ty).to(tl.float32)
        store_row(value, out + row * K, summary + row, input_scale, rows, SCHEME, K, GROUP)
