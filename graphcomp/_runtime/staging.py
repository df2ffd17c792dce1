"""Copy a call's inputs into fixed buffers, and pad them, since a graph always reads the same addresses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphcomp._runtime.eager_call import real_rows
from graphcomp._runtime.plan import CallPlan
from graphcomp._torch import core
from graphcomp._tracing.shapes import Layout


class Staging:
    """One model's buffers. Its graphs never run at once, so all sizes share the same bytes."""

    def __init__(self) -> None:
        self._memory: dict[tuple[int, torch.device], Tensor] = {}
        self._rows: dict[tuple[int, int, torch.device], Tensor] = {}

    def stage(self, plan: CallPlan, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The filled buffers, and the call's tensors with the buffers in their places."""
        buffers = [self._buffer(position, item.layout) for position, item in enumerate(plan.staged)]
        self.fill(buffers, plan, tensors)
        replaced = {item.index: buffer for item, buffer in zip(plan.staged, buffers, strict=True)}
        return buffers, [replaced.get(index, tensor) for index, tensor in enumerate(tensors)]

    def fill(self, buffers: list[Tensor], plan: CallPlan, tensors: Sequence[Tensor]) -> None:
        """Pad with copies of the last row. Unlike zeros or old rows, those are valid wherever it is."""
        staged, tokens, padded = plan.staged, plan.sizes[0], plan.padded[0]
        if tokens == padded and len(buffers) > 1:
            core.copy_all(buffers, [tensors[item.index] for item in staged])
            return
        for buffer, (index, _, dim, _) in zip(buffers, staged, strict=True):
            tensor = tensors[index]
            if dim is None or tokens == padded:
                buffer.copy_(tensor)
            else:
                torch.index_select(tensor, dim, self._source_rows(tokens, padded, tensor), out=buffer)

    def _buffer(self, position: int, layout: Layout) -> Tensor:
        size, key = layout.span * layout.dtype.itemsize, (position, layout.device)
        with torch.inference_mode(False):  # or it could not be filled outside that mode
            if key not in self._memory or len(self._memory[key]) < size:
                # Older graphs keep the smaller buffer. Doubling bounds what they waste.
                self._memory[key] = torch.empty(
                    max(16, 1 << (size - 1).bit_length()), dtype=torch.uint8, device=layout.device
                )
            return self._memory[key].view(layout.dtype).as_strided(layout.shape, layout.stride)

    def _source_rows(self, tokens: int, padded: int, like: Tensor) -> Tensor:
        key = (tokens, padded, like.device)
        if (rows := self._rows.get(key)) is None:
            rows = torch.arange(padded, dtype=torch.int32, device=like.device).clamp(max=tokens - 1)
            self._rows[key] = rows
        return rows


def write_back(buffers: Sequence[Tensor], plan: CallPlan, tensors: Sequence[Tensor]) -> None:
    """Give the caller's tensors what the call wrote to their copies."""
    for buffer, (index, _, dim, is_written) in zip(buffers, plan.staged, strict=True):
        if is_written:
            tensors[index].copy_(real_rows(buffer, dim, plan.sizes[0], plan.padded[0]))
