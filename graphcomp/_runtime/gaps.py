"""Give a split op the strides that it would see in eager, when its tensor is padded on an inner dimension.

Such memory is a series of blocks that each end in padding. An op may walk it by strides, so it gets a copy
with the padding left out.
"""

from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.loader import ALIGNMENT
from graphcomp._tracing.shapes import Layout


def has_gaps(padded: Tensor, dim: int) -> bool:
    """Whether narrowing `dim` leaves padding between the rows that remain."""
    row, steps = padded.stride(dim), zip(padded.shape, padded.stride(), strict=True)
    outer = [stride for size, stride in steps if size > 1 and stride > row > 0]
    return bool(outer) and not any(stride % (row * padded.shape[dim]) for stride in outer)


def close_gaps(views: dict[int, tuple[Tensor, int]], tokens: int, padded: int) -> dict[int, Tensor]:
    """Copies of narrowed views of one tensor, each given with its token dimension. They share memory too."""
    places = {key: _place(view, dim, tokens, padded) for key, (view, dim) in views.items()}
    start = min(offset for _, offset in places.values()) // ALIGNMENT * ALIGNMENT
    end = max(offset + layout.span * layout.dtype.itemsize for layout, offset in places.values())
    memory = torch.UntypedStorage(end - start, device=next(iter(places.values()))[0].device)
    copies = {}
    for key, (layout, offset) in places.items():
        view = views[key][0]
        copies[key] = view.new_empty(0).set_(
            memory, (offset - start) // view.itemsize, layout.shape, layout.stride
        )
        once: Any = tuple(slice(None if stride else 1) for stride in layout.stride)  # if it was expanded
        copies[key][once] = view[once]
    return copies


def _place(view: Tensor, dim: int, tokens: int, padded: int) -> tuple[Layout, int]:
    """A view's layout, and its offset in bytes, once the gaps are closed."""
    real = view.shape[dim] * view.stride(dim)
    block = real // tokens * padded

    def closed(distance: int) -> int:
        return distance // block * real + distance % block if block else distance

    strides = tuple(map(closed, view.stride()))
    return Layout.of(view)._replace(stride=strides), closed(int(view.storage_offset())) * view.itemsize
