"""The keys and values of an encoder-decoder's decoder, in dense buffers, and the op that attends to them.

As with the paged cache, the op finds the buffers in the forward context. So a trace holds none of them,
serves all their sizes, and has the same piece for every layer.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp._context import forward_context, get_forward_context
from graphcomp._split_op import split_op
from graphcomp.custom_ops._attention.dense import operands as dense

_MAX_IDLE = 2
_serials = itertools.count()


class Buffers:
    """Lends memory. A request mostly gets that of the one before, and with it the graphs that read it."""

    def __init__(self) -> None:
        self._idle: list[tuple[int, Tensor]] = []

    def take(self, size: int, device: torch.device) -> tuple[int, Tensor]:
        """A block of at least `size` bytes, with a number that no other has had."""
        with contextlib.suppress(IndexError):
            while len((block := self._idle.pop())[1]) < size:
                pass
            return block
        return next(_serials), torch.empty(size, dtype=torch.uint8, device=device)

    def give_back(self, block: tuple[int, Tensor]) -> None:
        self._idle.append(block)
        del self._idle[:-_MAX_IDLE]


class DenseRows:
    """Every layer's keys and values, `[rows, heads, capacity, size]` each, of which `length` are in use."""

    slots, shortest = None, 0  # no recurrent state, and no window that drops tokens

    def __init__(self, pool: Buffers, tensors: Sequence[Tensor], capacity: int, *, is_fixed: bool) -> None:
        """`tensors` are keys and values by turns. Those that are fixed never grow, as in cross-attention."""
        self.pool, self.length, self._is_fixed = pool, tensors[0].shape[2], is_fixed
        self._return: Any = lambda: None
        self._runs: list[int] | None = None  # for each row, which run of equal rows it lies in
        self._hold(tensors, capacity)

    @property
    def capacity(self) -> int:
        return self.data.shape[3]

    @property
    def layer_ids(self) -> range:
        return range(len(self.data) // 2)

    @property
    def starts(self) -> list[int]:
        """Any padding is stored, and hidden by a mask."""
        return [0] * self.data.shape[1]

    def read(self) -> Iterator[Tensor]:
        return (tensor.clone() for tensor in self._in_use())

    def grow(self, capacity: int) -> None:
        self._hold(self._in_use().unbind(), capacity)

    def crop(self, length: int) -> None:
        self.length = length

    def select(self, rows: list[int]) -> None:
        if len(rows) != self.data.shape[1]:
            self._hold(self._in_use()[:, rows].unbind(), self.capacity)
        elif not self._is_fixed or not self._are_copies(rows):
            self._in_use().copy_(self._in_use()[:, rows])
            self._runs = None

    def _are_copies(self, rows: list[int]) -> bool:
        """Whether selecting would change nothing, as among the beams of one request."""
        if self._runs is None:
            differ = torch.stack([(x[1:] != x[:-1]).flatten(1).any(1) for x in self.data]).any(0)
            self._runs = [0, *differ.cumsum(0).tolist()]
        return [self._runs[row] for row in rows] == self._runs

    def _in_use(self) -> Tensor:
        return self.data[:, :, :, : self.length]

    def _hold(self, tensors: Sequence[Tensor], capacity: int) -> None:
        rows, heads, _, size = tensors[0].shape
        shape, dtype = (len(tensors), rows, heads, capacity, size), tensors[0].dtype
        with torch.inference_mode(False):  # or it could not be written outside that mode
            serial, memory = block = self.pool.take(math.prod(shape) * dtype.itemsize, tensors[0].device)
            self.data = memory[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        self.key, self._runs = (serial, shape, dtype), None
        self.data[:, :, :, self.length :] = 0  # an earlier request's NaN would pass through torch's mask
        for target, tensor in zip(self._in_use(), tensors, strict=True):
            target.copy_(tensor)
        self._return()
        self._return = weakref.finalize(self, self.pool.give_back, block)


def has_kernel(size: int, device: torch.device) -> bool:
    return has_kernels(device) and size % dense.SIZE_STEP == 0 and size <= dense.MAX_SIZE


class _Step(NamedTuple):
    key: Hashable
    own: Tensor
    source: Tensor


def attending(own: DenseRows, source: DenseRows) -> forward_context:
    # Not the rows themselves: a context may outlive its call, and would keep their memory from the next.
    return forward_context(dense_kv=_Step((own.key, source.key), own.data, source.data))


class _Hooks:
    def key(self, context: Any) -> Hashable:
        return context.dense_kv.key  # type: ignore[no-any-return]

    def prepare(self, context: Any, padded_tokens: int) -> None:
        """The buffers are ready as they are."""


def _like_queries(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty((q.shape[0], 1, q.shape[1], q.shape[3]))


@split_op("graphcomp::dense_kv_attention", fake=_like_queries, capturable=_Hooks())
def dense_kv_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    plan: list[Tensor],
    layer: int,
    scale: float,
    uses_kernel: bool,
    prefetch: bool,
) -> Tensor:
    """One query a row attends to the source or, given the `k` and `v` to store, to its own row's tokens.

    It takes `[rows, heads, 1, size]`, and gives `[rows, 1, heads, size]`.
    `plan` is the dense kernel's or, without `uses_kernel`, any mask and then the position of `k`.
    """
    context: Any = get_forward_context()
    data = context.dense_kv.source if k is None else context.dense_kv.own
    keys, values = data[2 * layer], data[2 * layer + 1]
    if uses_kernel:
        from graphcomp.custom_ops._attention.dense import run  # it loads Triton

        operands = dense.Operands(q, keys, values, plan, k, v, scale, True, prefetch)
        return run.attend(operands, k is not None).transpose(1, 2)
    if k is not None and v is not None:
        keys.index_copy_(2, plan[1], k)
        values.index_copy_(2, plan[1], v)
    mask = plan[0] if plan else None
    attended = F.scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=True)
    return attended.transpose(1, 2).contiguous()
