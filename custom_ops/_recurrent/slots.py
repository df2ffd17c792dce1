"""The state of recurrent layers: one slot for each request, in float32.

The storage is made once and never moves, because graphs hold its addresses. It starts uninitialised: a
request with no cached tokens never reads its slot.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp.custom_ops._attention.plan_buffer import PlanBuffer

CHUNK = 32  # tokens of a prompt that the kernels take at once
_MAX_HEAD_SIZE = 256
_MAX_WIDTH = 8
_PLAN_ROOM = 16  # numbers for each slot, so that no idle program reads past the plan's end
_ALIGNMENT = 32  # numbers


@dataclass(frozen=True)
class Recurrent:
    """A layer's sizes: those of its convolution and, if it has `heads`, of the delta rule that follows."""

    layer_id: int
    channels: int
    width: int  # the tokens that the convolution sees, the current one included
    heads: int = 0  # value heads. The channels are all query heads, then the key heads, then these.
    key_size: int = 0
    value_size: int = 0

    @property
    def key_heads(self) -> int:
        return (self.channels - self.heads * self.value_size) // (2 * self.key_size)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one request's state: the convolution's window, and the delta rule's memory."""
        return (self.channels, self.width), (self.heads, self.key_size, self.value_size)


class SlotCache:
    """A slot is one row of `storage`, and holds a request's state in all layers.

    A window is a ring: the input at position p lies in column `p % width`. So a step changes only a column
    that it does not read, and the heads that share channels need not wait for each other.
    """

    def __init__(
        self, layers: Iterable[Recurrent], slots: int, device: torch.device, *, kernels: bool | None = None
    ) -> None:
        """By default `kernels` are used where the device has them. The torch reference cannot be captured."""
        self.layers = {layer.layer_id: layer for layer in layers}
        self.slots, self.device = slots, device
        fits = all(
            max(each.key_size, each.value_size) <= _MAX_HEAD_SIZE and each.width <= _MAX_WIDTH
            for each in self.layers.values()
        )
        self.has_kernels = fits and (has_kernels(device) if kernels is None else kernels)
        self.identity = object()  # graph keys keep it alive, so unlike an id() it is never reused
        self.plan = PlanBuffer(device, _PLAN_ROOM * slots)

        sizes = _sizes(self.layers.values())
        with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            self.storage = torch.empty((slots, sum(sizes)), dtype=torch.float32, device=device)
            parts = iter(self.storage.split(sizes, dim=1))
            self._views = {
                layer_id: [next(parts)[:, : math.prod(shape)].view(slots, *shape) for shape in layer.shapes]
                for layer_id, layer in self.layers.items()
            }

    @staticmethod
    def slot_bytes(layers: Iterable[Recurrent]) -> int:
        return sum(_sizes(layers)) * torch.float32.itemsize

    def tensors(self, layer_id: int) -> Sequence[Tensor]:
        """Windows `[slots, channels, width]`, and memories `[slots, heads, key_size, value_size]`."""
        return self._views[layer_id]

    def read(self, layer_id: int, slots: Sequence[int], lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Copies of the state after `lengths` tokens, with each window's oldest input first."""
        windows, memories = (each[list(slots)] for each in self.tensors(layer_id))
        fresh = [row for row, length in enumerate(lengths) if not length]
        if fresh:
            windows[fresh], memories[fresh] = 0, 0
        return windows.gather(2, _columns(windows, lengths)), memories

    def write(
        self,
        layer_id: int,
        slots: Sequence[int],
        lengths: Sequence[int],
        windows: Tensor,
        memories: Tensor | None,
    ) -> None:
        """The reverse of `read`."""
        all_windows, all_memories = self.tensors(layer_id)
        windows = windows.float()
        all_windows[list(slots)] = windows.scatter(2, _columns(windows, lengths), windows)
        if memories is not None:
            all_memories[list(slots)] = memories.float()


def _sizes(layers: Iterable[Recurrent]) -> list[int]:
    return [-(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT for layer in layers for shape in layer.shapes]


def _columns(windows: Tensor, lengths: Sequence[int]) -> Tensor:
    width = windows.shape[2]
    columns = [[[(length + at) % width for at in range(width)]] for length in lengths]
    return torch.tensor(columns, device=windows.device).expand_as(windows)
