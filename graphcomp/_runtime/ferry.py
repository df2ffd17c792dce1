"""Copy a call's tensors into and out of a CUDA graph, from inside the graph.

Each launch costs the host about as much as the whole replay does. Pointing a node of the graph at another
tensor costs a fraction of that, and nothing if the address is the last call's.
"""

import ctypes
import functools
import math

import torch
from torch import Tensor

from graphcomp._compiler.binaries import compiling_ahead
from graphcomp._compiler.driver import Node
from graphcomp._compiler.launch import has_kernels, interpreted, launch
from graphcomp._torch import core
from graphcomp._tracing.describe import is_plain

_BLOCK = 2048  # bytes that a program copies
_MAX_BYTES = 1 << 30  # the kernel counts in 32 bits


@functools.cache
def runs_on(device: torch.device) -> bool:
    """The first answer loads the kernel, which is no work to do under capture."""
    if not has_kernels(device) or interpreted():
        return False
    try:
        _launch_idle(device, 0)
    except Exception:  # as on a GPU newer than Triton. Graphs need no compiler: torch can do the copies.
        return False
    return True


def takes(fixed: Tensor, dim: int | None, device: torch.device) -> bool:
    """Whether the real rows of a graph's tensor are its first bytes, with any number of tokens."""
    is_dense = fixed.device == device and is_plain(fixed) and fixed.is_contiguous()
    return is_dense and fixed.nbytes <= _MAX_BYTES and math.prod(fixed.shape[: dim or 0]) == 1


class Ferry:
    """Adds a node to the graph that is being captured. Unless aimed, it copies nothing."""

    def __init__(self, fixed: Tensor, padded: int | None, graph: ctypes.c_void_p, *, is_inward: bool) -> None:
        """`padded` is the tokens that `fixed` holds, if it grows with them. `graph` is set once built."""
        self._address, self._size, self._padded = fixed.data_ptr(), fixed.nbytes, padded
        self._row, self._is_inward = max(1, self._size // (padded or 1)), is_inward
        _launch_idle(fixed.device, max(1, math.ceil(self._size / _BLOCK)))
        self._gpu = fixed.device.index
        self._node = Node("PPiii", core.raw_stream(self._gpu), graph)
        self._aim: tuple[int, int] | None = None
        self._layouts: dict[int, tuple[tuple[int, ...], tuple[int, ...], torch.dtype]] = {}  # by token count

    def aim(self, tensor: Tensor, tokens: int) -> None:
        """Have the next replay read or fill a dense `tensor`, which holds no padding."""
        address = tensor.data_ptr()
        if (address, tokens) != self._aim:
            self._aim = None
            real = self._size * tokens // self._padded if self._padded else self._size
            if self._is_inward:
                self._node.set(address, self._address, real, self._size, self._row)
            else:
                self._node.set(self._address, address, real, real, self._row)
            self._aim = address, tokens

    def aim_at_new(self, like: Tensor, tokens: int) -> Tensor:
        """Have the next replay fill a new tensor. `like` is the graph's own, without its padding."""
        if (layout := self._layouts.get(tokens)) is None:
            layout = self._layouts[tokens] = tuple(like.shape), like.stride(), like.dtype
        is_current = core.current_gpu() == self._gpu
        tensor = core.empty_on_current_gpu(*layout) if is_current else torch.empty_like(like)
        self.aim(tensor, tokens)
        return tensor


def copy(source: Tensor, target: Tensor) -> None:
    """Copy one dense vector to another, which may be in pinned memory, outside any graph."""
    size = source.nbytes
    _launch(source.view(torch.uint8), target.view(torch.uint8), size, math.ceil(size / _BLOCK))


@functools.cache
def compile_ahead(device: torch.device) -> None:
    if has_kernels(device) and not interpreted():
        with compiling_ahead():
            _launch_idle(device, 0)


def _launch_idle(device: torch.device, programs: int) -> None:
    nothing = torch.empty(0, dtype=torch.uint8, device=device)
    _launch(nothing, nothing, 0, programs)


def _launch(source: Tensor, target: Tensor, size: int, programs: int) -> None:
    from graphcomp._runtime.ferry_kernel import ferry_kernel  # which imports Triton

    launch(ferry_kernel, (programs,), source, target, size, size, 8, BLOCK=_BLOCK, num_warps=4)
