"""The tuples in which the attention kernels take their tensors. Importing this does not load Triton."""

from typing import Any, NamedTuple

from torch import Tensor


class Tokens(NamedTuple):
    """A layer's inputs and its output, with a row for each new token, and the stride between the rows."""

    q: Any  # [rows, HEADS * QK]
    k: Any  # [rows, KV_HEADS * QK]
    v: Any  # [rows, KV_HEADS * V]
    out: Any  # [rows, HEADS * V]; a copy, if the given one has gaps within a row
    q_stride: Any
    k_stride: Any
    v_stride: Any
    out_stride: Any

    @staticmethod
    def of(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> "Tokens":
        q, k, v, out = map(dense_rows, (q, k, v, out))
        return Tokens(q, k, v, out, q.stride(0), k.stride(0), v.stride(0), out.stride(0))


class LayerCache(NamedTuple):
    """One layer's part of a `KVCache`."""

    keys: Any  # [blocks, KV_HEADS, BLOCK, QK]
    values: Any  # [blocks, KV_HEADS, BLOCK, V]
    key_scales: Any  # [KV_HEADS, 2, QK], or None for a cache of floats
    value_scales: Any  # [KV_HEADS, 2, V]


class SplitScratch(NamedTuple):
    """Where the programs that share a long request leave their results, for the last of them to merge."""

    partials: Any  # float32 [..., V]: each split's attention over its own tokens
    log_totals: Any  # float32 [...]: log2 of each split's softmax denominator
    arrivals: Any  # counts the splits that have finished


def dense_rows(tensor: Tensor) -> Tensor:
    """The kernels take any stride between rows, and none within one."""
    strides = tensor.stride()
    is_dense = strides[-1] == 1 and (len(strides) == 2 or strides[1] == tensor.shape[2])
    return tensor if is_dense else tensor.contiguous()
