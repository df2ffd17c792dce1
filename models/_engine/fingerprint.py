"""Notice weights that were written through `.data`, which torch does not record.

Reading all of them would cost as much as a decode step, so a fingerprint is a sample of each tensor.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_SAMPLES = 1024  # of each tensor: several for each expert of a stack


class Fingerprint:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(dict.fromkeys(tensors))
        self._samples = self._sample()

    def holds(self) -> bool:
        """Whether the sampled values are as they were. This waits for the device."""
        now = self._sample()
        return now.keys() == self._samples.keys() and all(
            torch.equal(values, self._samples[kind]) for kind, values in now.items()
        )

    @torch.no_grad()
    def _sample(self) -> dict[tuple[torch.device, torch.dtype], Tensor]:
        groups = defaultdict(list)
        for tensor in self._tensors:
            stride = tensor.numel() // _SAMPLES | 1  # an even one could stay in a single column
            groups[tensor.device, tensor.dtype].append(tensor.flatten()[::stride])
        # As bytes, so that NaN equals itself.
        return {kind: torch.cat(parts).view(torch.uint8) for kind, parts in groups.items()}
