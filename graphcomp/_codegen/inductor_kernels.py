"""Inductor's kernels as binaries, which can be stored, and run without Inductor."""

import functools
import importlib.machinery
import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.driver import Binary, Launcher
from graphcomp._torch import core

_PARTS = 32
_LEAST_SHARED = 2**17  # weights; a smaller product is done before other threads wake


@dataclass(frozen=True)
class GpuKernel:
    binary: Binary
    device: int
    source: str  # defines `bind(*arguments)`, which gives the grid and the values to pass
    is_dependent: bool = False  # it waits for the kernel before, so it may start early

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuKernel, (self.binary, self.device, self.source, self.is_dependent)

    @functools.cached_property
    def run(self) -> Callable[..., None]:
        scope: dict[str, Any] = {}
        exec(self.source, scope)
        bind, launch = scope["bind"], Launcher(self.binary, self.device)

        def run(*arguments: Any, stream: int) -> None:
            grid, values = bind(*arguments)
            launch(grid, stream, values, self.is_dependent)

        return run


class IndexOutOfBounds(IndexError, RuntimeError):
    """Eager raises the first for `embedding` and `x[index]`, and the second for `gather` and `scatter`."""


@dataclass(frozen=True)
class CpuKernel:
    library: bytes  # an extension module

    def __call__(self, *arguments: Any) -> None:
        try:
            _import(self.library)(*arguments)
        except RuntimeError as error:
            if (start := str(error).find("index out of bounds")) < 0:
                raise
            raise IndexOutOfBounds(str(error)[start:]) from None


def cpu_mm(x: Tensor, weight: Tensor, *, out: Tensor) -> Tensor:
    """`torch.mm`. On some processors BLAS gives one row only one thread, but it shares out a batch."""
    depth, width = weight.shape
    is_stream = len(x) == 1 and x.dtype == torch.float32 and depth * width >= _LEAST_SHARED
    if not is_stream or width % _PARTS or weight.stride() != (1, depth) or not out.is_contiguous():
        return torch.mm(x, weight, out=out)
    torch.bmm(weight.T.view(_PARTS, -1, depth), x.T.expand(_PARTS, depth, 1), out=out.view(_PARTS, -1, 1))
    return out


@functools.cache
def _import(library: bytes) -> Callable[..., None]:
    with tempfile.NamedTemporaryFile(suffix=".so") as file, core.loading_cpu_kernel():
        file.write(library)
        file.flush()
        loader = importlib.machinery.ExtensionFileLoader("kernel", file.name)
        module = importlib.util.module_from_spec(
            importlib.machinery.ModuleSpec("kernel", loader, origin=file.name)
        )
        loader.exec_module(module)
    return module.kernel
