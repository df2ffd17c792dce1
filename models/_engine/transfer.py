"""Move a step's inputs to the device and its tokens back, without making the host wait.

The one wait is `Results.read`. A CPU runs the same code, where every copy is simply done at once.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphcomp._runtime import copy_nodes
from graphcomp._torch import core
from graphcomp.models._engine.settings import TOP_LOGPROBS

# Tokens, their log-probabilities, the highest log-probabilities, and those tokens.
_COLUMNS: list[tuple] = [
    (torch.int64,),
    (torch.float32,),
    (torch.float32, TOP_LOGPROBS),
    (torch.int64, TOP_LOGPROBS),
]


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A host tensor to copy from. torch reuses pinned memory only after the copies from it have run."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    return staged(np.array(values, dtype=np.int64), device).to(device, non_blocking=True)


class Results:
    """Where the host's part of `Sampler.choose` lands."""

    def __init__(self, size: int, device: torch.device) -> None:
        cuda = device.type == "cuda"
        self._buffers = [
            torch.empty((size, *row), dtype=dtype, device="cpu", pin_memory=cuda) for dtype, *row in _COLUMNS
        ]
        self._arrived = torch.cuda.Event() if cuda else None
        self._filled: list[Tensor] = []
        self._device = device
        self._known: set[tuple[int, int]] = set()  # each buffer with the streams on which torch has filled it

    def fetch(self, chosen: Sequence[Tensor]) -> None:
        self._filled = [self._copy(index, tensor) for index, tensor in enumerate(chosen)]
        if self._arrived is not None:
            self._arrived.record()

    def read(self) -> list[list]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [buffer.tolist() for buffer in self._filled]

    def _copy(self, index: int, tensor: Tensor) -> Tensor:
        """By a kernel, since the device idles for some microseconds around a copy between two steps.

        The first on each stream is torch's, so that it waits for that stream before it reuses the memory.
        """
        target = self._buffers[index][: tensor.shape[0]]
        is_alike = (tensor.shape, tensor.stride(), tensor.dtype) == (
            target.shape,
            target.stride(),
            target.dtype,
        )
        if tensor.is_cuda and is_alike and len(target):
            key = (index, core.raw_stream(self._device.index))
            if key in self._known and copy_nodes.runs_on(self._device):
                copy_nodes.copy(tensor, target)
                return target
            self._known.add(key)
        return target.copy_(tensor, non_blocking=True)
