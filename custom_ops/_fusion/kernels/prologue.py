"""What a fused layer does before its product: `skip + norm(x)`, a norm, and the quantising of the input.

With one row, `linear_kernel` quantises for itself, and applies an RMS norm that has no shift. If one tile
holds the row, it also computes `skip + norm(x)` and any other norm. A small layer computes both RMS norms for
a few rows too (`fragments.py`). All else would be too much for each of its programs to repeat, so
`prologue_kernel` runs first. That also takes the input down to any adapters' rank.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._fusion.kernels.adapters import Adapters, pick, scale_of
from graphcomp.custom_ops._quantized.kernels import store_row


class Prologue(NamedTuple):
    """What is left for `linear_kernel` to do to its input. Each may be None."""

    gain: Any  # [K], of a norm that is left to it
    shift: Any  # likewise
    input_scale: Any  # [1], where the activations' scale is static
    row_stats: Any  # from `prologue_kernel`, where that has quantised the input


class PostNorm(NamedTuple):
    """The operands of `total = skip + norm(x)`. All None where there is no such step."""

    skip: Any  # [rows, K], dense
    gain: Any  # [K], or None
    total: Any  # [rows, K], dense: an output


@triton.jit
def load_gain(gain: tl.tensor, k: tl.tensor, K: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    return tl.load(gain + k, k < K, 0.0).to(tl.float32) + OFFSET if gain is not None else 1.0


@triton.jit
def add_normalised(
    value: tl.tensor,  # a whole row of x, as float32
    gain: tl.tensor,  # from `load_gain`
    post: PostNorm,
    row: tl.tensor,
    stores: tl.tensor,  # true in one program of each row
    K: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    """`skip + norm(x)`, rounded as it is stored, so that all its readers see the same."""
    k = tl.arange(0, value.shape[0])
    skip = tl.load(post.skip + row * K + k, k < K, 0.0)
    total = (skip + value * gain * tl.rsqrt(tl.sum(value * value) / K + EPS)).to(skip.dtype)
    tl.store(post.total + row * K + k, total, (k < K) & stores)
    return total.to(tl.float32)


@triton.jit
def normalise(value: tl.tensor, K: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """A whole row, as float32 and with zeros past K, before the gain and the shift."""
    if CONFIG.norm == "layer":
        value = tl.where(tl.arange(0, value.shape[0]) < K, value - tl.sum(value) / K, 0.0)
    return value * tl.rsqrt(tl.sum(value * value) / K + CONFIG.eps)


@triton.jit(do_not_specialize=["rows"])
def prologue_kernel(
    x: tl.tensor,  # [rows, K]
    post: PostNorm,
    gain: tl.tensor,  # [K], or None
    shift: tl.tensor,  # [K], or None
    input_scale: tl.tensor,  # [1], or None
    adapters: Adapters,
    out: tl.tensor,  # [rows, K], or None if it would be x or `post.total`
    row_stats: tl.tensor,  # [1 + K / GROUP, rows], or None
    rows: tl.tensor,
    CONFIG: tl.constexpr,  # a `LayerConfig`
    K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    RANK: tl.constexpr,
    BR: tl.constexpr,  # ranks that a program takes; it divides RANK
    BK: tl.constexpr,  # at least K
    PDL: tl.constexpr,
) -> None:
    """One program for each row, or for each `BR` ranks of it. The layer fetches its weights meanwhile."""
    if PDL and not CONFIG.prefetch:
        gdc_wait()
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    scale = load_gain(gain, k, K, CONFIG.gain_offset)
    offset = tl.load(shift + k, k < K, 0.0).to(tl.float32) if shift is not None else 0.0
    post_scale = load_gain(post.gain, k, K, CONFIG.post_gain_offset)
    is_first = True
    if RANK > 0:
        is_first, weight = tl.program_id(1) == 0, tl.program_id(1) // (RANK // BR)
        rank, factor = tl.program_id(1) % (RANK // BR) * BR + tl.arange(0, BR), scale_of(weight, CONFIG)
        places = pick(weight, adapters.downs) + rank[:, None] * K + k[None, :]
        down = tl.load(places, (k < K)[None, :] & (factor != 0), 0.0)
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    value = tl.load(x + row * X_STRIDE + k, k < K, 0.0).to(tl.float32)
    if post.skip is not None:
        value = add_normalised(value, post_scale, post, row, is_first, K, CONFIG.post_eps)
    if CONFIG.norm != "":
        value = normalise(value, K, CONFIG) * scale + offset
    if FORMAT is not None:
        value = value.to(x.dtype.element_ty).to(tl.float32)
        store_row(value, out + row * K, row_stats + row, input_scale, rows, FORMAT, K, GROUP)
    elif out is not None:
        tl.store(out + row * K + k, value, (k < K) & is_first)
    if RANK > 0:
        low = tl.sum(down.to(tl.float32) * value[None, :], 1) * factor
        places = adapters.low + (row * len(adapters.downs) + weight) * RANK + rank
        tl.store(places, tl.where(factor != 0, low, 0.0))
