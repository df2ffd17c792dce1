"""Notice weights that were written in a way that torch does not record, as through `.data`.

A fingerprint is a checksum of every byte, so taking one reads as much memory as a decode step.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels


class Fingerprint:
    """Of the tensors as they are now. A GPU takes it in the background, and comparing two waits for that."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._addresses = []
        storages: dict[torch.device, dict[int, torch.UntypedStorage]] = defaultdict(dict)
        for tensor in tensors:
            self._addresses.append(address := tensor.data_ptr())
            if address:
                storage = tensor.untyped_storage()
                storages[storage.device][storage.data_ptr()] = storage
        self._sums = [_checksums(list(each.values()), device) for device, each in storages.items()]

    def equals(self, other: "Fingerprint") -> bool:
        return self._addresses == other._addresses and all(map(torch.equal, self._sums, other._sums))


def _checksums(storages: list[torch.UntypedStorage], device: torch.device) -> Tensor:
    if not has_kernels(device):
        return checksums_with_torch(storages, device)
    from graphcomp.models._engine.fingerprint_kernel import checksums_with_kernel

    return checksums_with_kernel(storages, device)


def checksums_with_torch(storages: list[torch.UntypedStorage], device: torch.device) -> Tensor:
    """For each chunk, the sum of its 64-bit words, each times a random odd key for its place."""
    chunk = 2**18 if device.type == "cpu" else 2**22  # words: within a CPU's cache, or worth a launch
    keys = torch.randint(2**63 - 1, (chunk,), generator=torch.Generator(device).manual_seed(0), device=device)
    keys |= 1
    sums = []
    for storage in storages:
        data = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
        whole = len(data) // 8 * 8
        for words in data[:whole].view(torch.int64).split(chunk):
            # With no shift, two changes of a word's top bit would cancel, whatever the keys.
            sums.append((words >> 32).add_(words).mul_(keys[: len(words)]).sum(0, keepdim=True))
        sums.append(data[whole:].long())
    return torch.cat(sums)
