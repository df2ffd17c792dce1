"""RoPE whose frequencies depend on the length of the sequence: `longrope` and `dynamic`.

transformers updates such a module's frequencies inside `forward`, from the largest position, which a graph
cannot do. So graphs read a copy of the module, and the host refreshes that copy's frequencies in place.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from graphcomp.models._architectures.hf.parts import Unserved


class ScaledRope:
    def __init__(self, module: Any) -> None:
        self.module, self.copy = module, copy.deepcopy(module).float()
        self._is_dynamic = module.rope_type != "longrope"
        self.limit: int = (
            module.original_max_seq_len
            if self._is_dynamic
            else module.config.rope_parameters["original_max_position_embeddings"]
        )
        """Sequences up to this long have the original frequencies."""
        self._is_long: bool | None = None

    @classmethod
    def find(cls, modules: Iterable[nn.Module], decoder: nn.Module) -> "ScaledRope | None":
        found = [
            m for m in modules if any(k in str(vars(m).get("rope_type")) for k in ("dynamic", "longrope"))
        ]
        if not found:
            return None
        if len(found) > 1 or found[0] not in decoder.children() or not isinstance(found[0].rope_type, str):
            raise Unserved("its layers have their own RoPE, which changes with the length of the batch")
        return cls(found[0])

    def changes_at(self, length: int) -> bool:
        if self._is_dynamic:  # it also remembers the longest sequence, until a short one comes
            return length >= self.limit or self._is_long is not False
        return (length > self.limit) != self._is_long

    def follow(self, length: int) -> None:
        """Take the frequencies that stock would use for a batch whose last position is `length - 1`."""
        if self.changes_at(length):
            frequencies = self.copy.inv_freq
            self.module(frequencies, torch.tensor([[length - 1]], device=frequencies.device))
            frequencies.copy_(self.module.inv_freq)
            self._is_long = length > self.limit - self._is_dynamic
