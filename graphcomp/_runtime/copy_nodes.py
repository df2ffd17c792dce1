"""Copy a call's tensors into and out of a CUDA graph, with kernel nodes inside that graph.

Each launch costs the CPU about as much as the whole replay does, and changing a node's arguments about half
of that. So a single node, changed only if it must be, writes all of a call's addresses to a table in device
memory, where the copy nodes look them up.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from graphcomp._codegen.binaries import compiling_ahead
from graphcomp._codegen.driver import Node
from graphcomp._codegen.launch import has_kernels, interpreted, launch
from graphcomp._guards.describe import is_plain
from graphcomp._torch import core

MAX_TENSORS = 7  # the addresses that `address_kernel` takes
_BLOCK = 2048  # bytes that a program copies
_MAX_BYTES = 1 << 30  # the kernel counts in 32 bits


@functools.cache
def runs_on(device: torch.device) -> bool:
    """The first answer loads the kernels, which is no work to do under capture."""
    if not has_kernels(device) or interpreted():
        return False
    try:
        _launch_idle(device)
    except Exception:  # as on a GPU newer than Triton. Graphs need no compiler: torch can do the copies.
        return False
    return True


@functools.cache
def compile_ahead(device: torch.device) -> None:
    if has_kernels(device) and not interpreted():
        with compiling_ahead():
            _launch_idle(device)


def new_address_table(device: torch.device) -> Tensor:
    """The token count, and then the addresses. Graphs that never run at once can share it."""
    return torch.empty(1 + MAX_TENSORS, dtype=torch.int64, device=device)


class CopyNodes:
    """The copy nodes of one recording. Call `set_addresses` before each replay."""

    def __init__(self, table: Tensor) -> None:
        self._table, self._address, self._gpu = table, table.data_ptr(), table.device.index
        self._address_node: Node | None = None
        self._unused = [0] * MAX_TENSORS
        self._written: list[int] = []
        self._layouts: dict[int, list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]] = {}

    def add(
        self, pairs: Sequence[tuple[Tensor, int | None]], padded: int, graph: ctypes.c_void_p, is_inward: bool
    ) -> bool:
        """Capture a copy of every tensor in `pairs`, each given with its token dimension, or of none.

        `graph` is to hold the executable graph, once that is built.
        """
        if not 0 < len(pairs) <= len(self._unused) or not all(self._takes(*pair) for pair in pairs):
            return False
        if self._address_node is None:
            _launch_addresses(self._table, 1)
            self._address_node = Node("Pi" + "P" * MAX_TENSORS, self._gpu, core.raw_stream(self._gpu), graph)
        for fixed, dim in pairs:
            self._unused.pop()
            slot, programs = MAX_TENSORS - len(self._unused), math.ceil(fixed.nbytes / _BLOCK)
            _launch_copy(self._table, fixed, slot, 0 if dim is None else padded, is_inward, programs)
        return True

    def set_addresses(self, tokens: int, addresses: list[int]) -> None:
        """Have the next replay read or fill tensors that hold no padding, in the order of `add`."""
        words = [self._address, tokens, *addresses, *self._unused]
        if words != self._written and self._address_node:
            self._written = []
            self._address_node.set(words)
            self._written = words

    def empty_like(self, outputs: Sequence[Tensor], tokens: int) -> list[Tensor]:
        """New tensors for the graph's `outputs`, which are given without their padding."""
        if core.current_gpu() != self._gpu:
            return list(map(torch.empty_like, outputs))
        if (layouts := self._layouts.get(tokens)) is None:
            layouts = self._layouts[tokens] = [(tuple(x.shape), x.stride(), x.dtype) for x in outputs]
        return [core.empty_on_current_gpu(*layout) for layout in layouts]

    def _takes(self, fixed: Tensor, dim: int | None) -> bool:
        """Whether the real rows of a graph's tensor are its first bytes, with any number of tokens."""
        is_dense = fixed.device == self._table.device and is_plain(fixed) and fixed.is_contiguous()
        return is_dense and fixed.nbytes <= _MAX_BYTES and math.prod(fixed.shape[: dim or 0]) == 1


def copy(source: Tensor, target: Tensor) -> None:
    """Copy one contiguous tensor to another, which may be in pinned memory, outside any graph."""
    size = source.nbytes
    arguments = source.view(torch.uint8), target.view(torch.uint8), size, size, 8
    launch(_kernels().copy_kernel, (math.ceil(size / _BLOCK),), *arguments, BLOCK=_BLOCK, num_warps=4)


def _launch_addresses(table: Tensor, programs: int) -> None:
    launch(_kernels().address_kernel, (programs,), table, 0, *[table] * MAX_TENSORS, num_warps=1)


def _launch_copy(
    table: Tensor, fixed: Tensor, slot: int, padded: int, is_inward: bool, programs: int
) -> None:
    as_bytes = fixed.as_strided((fixed.numel(),), (1,)).view(torch.uint8)
    arguments = table, as_bytes, slot, fixed.nbytes, padded, int(is_inward)
    launch(_kernels().copy_node_kernel, (programs,), *arguments, BLOCK=_BLOCK, num_warps=4)


def _launch_idle(device: torch.device) -> None:
    table = new_address_table(device)
    _launch_addresses(table, 0)
    _launch_copy(table, table, 0, 0, False, 0)
    copy(table[:0], table[:0])


@functools.cache
def _kernels() -> ModuleType:
    from graphcomp._runtime import copy_kernels  # which imports Triton

    return copy_kernels
