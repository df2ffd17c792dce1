"""What a layer's attention does, beyond plain causal attention: one record, passed whole.

Each setting is computed twice: in torch, here and in `attention_reference`, and for all Triton kernels in
`kernels/tiles.py`. A backend lists those that it implements, and refuses a layer that uses another.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionSettings(NamedTuple):
    """`Attention` describes the fields. A default means "off". Kernels take the record as a constant."""

    scale: float
    window: int | None = None
    logit_cap: float | None = None
    chunk: int | None = None
    sinks: bool = False

    def in_use(self) -> list[str]:
        return [name for name, off in self._field_defaults.items() if getattr(self, name) != off]

    def oldest_seen(self, position: Tensor) -> Tensor:
        """The first position that a token at each `position` sees. A later token never sees further back."""
        oldest = torch.zeros_like(position)
        if self.window is not None:
            oldest = oldest.maximum(position - self.window + 1)
        if self.chunk is not None:
            oldest = oldest.maximum(position - position % self.chunk)
        return oldest

    @property
    def is_local(self) -> bool:
        """Whether `oldest_seen` can be above 0."""
        return self.window is not None or self.chunk is not None
