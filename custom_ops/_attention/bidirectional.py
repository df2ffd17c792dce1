"""An encoder's attention, over a `[batch, length]` of tokens that has been flattened.

The length is a tensor, so one CUDA graph serves every batch with about as many tokens, whatever its shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._codegen.launch import dependent_launch, has_kernels, launch
from graphcomp._split_op import split_op
from graphcomp.custom_ops._attention.settings import AttentionSettings
from graphcomp.custom_ops._checks import FLOATS

MAX_HEAD_BYTES = 512  # or the tiles would not fit in shared memory
_QUERIES = 64  # in a program's tile
_USUAL_BATCH = 32  # up to which each tile gets a program of its own


def runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    """The reference reads the length on the host, which no CUDA graph can."""
    return dtype in FLOATS and (device.type == "cpu" or has_kernels(device))


@split_op("graphcomp::bidirectional_attention", mutates=["output"], capturable=True)
def bidirectional_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_key: Tensor,
    length: Tensor,
    output: Tensor,
    scale: float,
    reach: int | None,
    averages: bool,
) -> None:
    """Each run of `length` tokens attends to itself. The last may be cut short, as padding is.

    Args:
        q: `[tokens, heads, size]`, as `output` is.
        k: `[tokens, kv_heads, size]`, as `v` is.
        is_key: `[tokens]`, false for the tokens that no query sees. They are queries all the same.
        length: `[1]`.
        reach: A query sees keys up to this far away, on either side. With None it sees all.
        averages: A query that sees no key gets the mean of all values, as under an additive mask of the
            lowest finite number. Otherwise it gets zeros, as in `scaled_dot_product_attention`.
    """
    (with_kernel if q.is_cuda else reference)(q, k, v, is_key, length, output, scale, reach, averages)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_key: Tensor,
    length: Tensor,
    output: Tensor,
    scale: float,
    reach: int | None,
    averages: bool,
) -> None:
    width = int(length)
    whole = len(q) // width * width
    for part in (slice(0, whole), slice(whole, len(q))):
        if columns := min(width, part.stop - part.start):
            query, key, value = (x[part].unflatten(0, (-1, columns)).transpose(1, 2) for x in (q, k, v))
            mask = is_key[part].reshape(-1, 1, 1, columns)
            if reach is not None:
                at = torch.arange(columns, device=q.device)
                mask = mask & ((at - at[:, None]).abs() <= reach)
            attended = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
            mean = value.mean(2, keepdim=True).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
            attended = attended.where(mask.any(-1, keepdim=True), mean if averages else 0)
            output[part] = attended.transpose(1, 2).flatten(0, 1)


def with_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_key: Tensor,
    length: Tensor,
    output: Tensor,
    scale: float,
    reach: int | None,
    averages: bool,
) -> None:
    from graphcomp.custom_ops._attention.kernels.bidirectional import bidirectional_kernel  # it loads Triton

    q, k, v, is_key = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v, is_key))
    tokens, heads, size = q.shape
    is_large = size * q.itemsize > MAX_HEAD_BYTES // 2
    launch(
        bidirectional_kernel, (min(tokens, tokens // _QUERIES + _USUAL_BATCH), heads),
        q, k, v, is_key, length, output, tokens,
        STRIDES=tuple(stride for x in (q, k, v, output) for stride in x.stride()[:2]),
        GROUP=heads // k.shape[1], SIZE=size, SETTINGS=AttentionSettings(scale),
        REACH=reach, AVERAGES=averages,
        ROWS=_QUERIES // (1 + is_large), TILE=64 // (1 + is_large), PDL=dependent_launch(q.device),
        num_warps=4, num_stages=3 if size <= 64 and q.itemsize == 2 else 2,
    )  # fmt: skip
