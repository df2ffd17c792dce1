"""Launch a Triton kernel. Every kernel of ours goes through `launch`.

A kernel that takes the constant `PDL=True` is a dependent launch: it may start while earlier kernels
still run. Before `gdc_wait` it writes nothing, and reads only what no kernel in flight can write.
At least one program waits before it exits, so a finished kernel implies that all before it have finished.
"""

import functools
import importlib.util
from typing import Any

import torch

from graphcomp._codegen import binaries
from graphcomp._torch import core


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, which must be a tensor."""
    index = args[0].get_device()
    if interpreted():
        kernel[grid](*args, **constants)
    elif index == core.current_gpu():
        binaries.run(kernel, grid, index, args, constants)
    else:
        with torch.cuda.device(index):  # a launch goes to the current device, wherever the data is
            binaries.run(kernel, grid, index, args, constants)


def power_of_two(size: int) -> int:
    """The least side of a tile that holds `size`."""
    return 1 << (size - 1).bit_length()


@functools.cache
def dependent_launch(device: torch.device) -> bool:
    """Whether kernels on `device` can overlap with their predecessors."""
    return has_kernels(device) and not interpreted() and torch.cuda.get_device_capability(device)[0] >= 9


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Whether Triton can compile our kernels for `device`: an NVIDIA GPU, Ampere or later."""
    return (
        device.type == "cuda"
        and torch.version.hip is None
        and importlib.util.find_spec("triton") is not None
        and torch.cuda.get_device_capability(device)[0] >= 8
    )


@functools.cache
def interpreted() -> bool:
    """Whether Triton runs kernels in its interpreter (`TRITON_INTERPRET=1`)."""
    if importlib.util.find_spec("triton") is None:
        return False
    import triton

    return bool(triton.knobs.runtime.interpret)
