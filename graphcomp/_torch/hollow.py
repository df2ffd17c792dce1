"""Tensors that have a layout and a device, but no memory, so that a kernel's launch can be tried out.

torch's fake tensors would import Dynamo, and any class with `__torch_dispatch__` makes torch 2.11 import
sympy. A warm start has no time for either. So these are meta tensors, which tell Python of another device.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def hollow_tensor(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
    """Its methods give hollow results."""
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta").as_subclass(_class_for(device))


def run_hollow(op: Any, *args: Any) -> Any:
    """Run a custom op's own implementation, where the dispatcher would choose its meta kernel."""
    key = torch._C.DispatchKey.CPU
    return torch.library.get_kernel(op, key).call_boxed(torch._C.DispatchKeySet(key), *args)


@functools.cache
def _class_for(shown: torch.device) -> type[Tensor]:
    class HollowTensor(Tensor):
        device, is_cuda = shown, shown.type == "cuda"

        def get_device(self) -> int:
            return -1 if shown.index is None else shown.index

    return HollowTensor
