"""A quantised linear layer for long prompts: unpack the weight into scratch memory, then call cuBLAS.

The fused kernel unpacks the weight again for each block of rows. This unpacks it once, however many rows
there are, and the next layer reuses the scratch memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphcomp._codegen.launch import launch, power_of_two
from graphcomp.custom_ops._fusion.kernels import lossless
from graphcomp.custom_ops._quantized.decoding import decode, decoded_type, finish
from graphcomp.custom_ops._quantized.formats import Packed, WeightFormat
from graphcomp.custom_ops._quantized.kernels import rows_of

_SCRATCH = 1 << 27  # the most weights that are unpacked at once
_COLUMNS, _WARPS = 4096, 4  # of each step of a program, which takes one row


def linear(x: Tensor, weight: Packed, format: WeightFormat, bias: Tensor | None) -> Tensor:
    (rows, depth), width = x.shape, len(weight.values)
    step = min(width, _SCRATCH // depth // 64 * 64)
    out, scratch = x.new_empty((rows, width)), x.new_empty((step, depth))
    for start in range(0, width, step):
        part = slice(start, start + step)
        floats = unpack(weight.part(part), format, scratch[: width - start])
        if bias is None:
            torch.mm(x, floats.T, out=out[:, part])
        else:
            torch.addmm(bias[part].to(x.dtype), x, floats.T, out=out[:, part])
    return out


def unpack(weight: Packed, format: WeightFormat, out: Tensor) -> Tensor:
    width, depth = out.shape
    launch(
        unpack_kernel, (width,), *weight[:3], out,
        FORMAT=format, K=depth, GROUP=format.group_size_of(*weight[:2]), OFFSETS=weight.offsets_per_row,
        BK=min(_COLUMNS, power_of_two(depth)), num_warps=_WARPS,
    )  # fmt: skip
    return out


@triton.jit
def unpack_kernel(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,  # [width, K]
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    OFFSETS: tl.constexpr,  # of each row
    BK: tl.constexpr,
) -> None:
    n = tl.program_id(0) + tl.arange(0, 1)
    weight = rows_of((values, scales, scales if offsets is None else offsets), n, FORMAT, K, GROUP, OFFSETS)
    out += n[:, None] * K
    if FORMAT.is_lossless:
        lossless.store_rows(weight, out, K, BK)
    else:
        dtype: tl.constexpr = decoded_type(out.dtype.element_ty)
        k = tl.arange(0, BK)[None, :]
        for at in range(0, K, BK):
            weights = decode(weight, at, 0, K - at, dtype, FORMAT, K, GROUP, BK).to(tl.float32)
            tl.store(out + at + k, finish(weights, weight, dtype, FORMAT, K, GROUP), at + k < K)
