"""The checksums of `fingerprint.py` on a GPU: one launch, which reads each byte once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphcomp._codegen.launch import launch
from graphcomp.models._engine.transfer import upload

_SPLITS = 256  # programs for each storage, so that the largest can keep the whole GPU busy by itself
_ODD = tl.constexpr(0x2545F4914F6CDD1D)


def checksums_with_kernel(storages: list[torch.UntypedStorage], device: torch.device) -> Tensor:
    table = upload([(storage.data_ptr(), storage.nbytes()) for storage in storages], device)
    sums = table.new_empty((len(storages), _SPLITS))
    launch(_checksum_kernel, (sums.numel(),), table, sums, SPLITS=_SPLITS, BLOCK=2048, num_warps=8)
    return sums


@triton.jit
def _checksum_kernel(
    table: tl.tensor,  # [storages, 2]: the address, and the size in bytes
    sums: tl.tensor,  # [storages, SPLITS]
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry, split = table + tl.program_id(0) // SPLITS * 2, tl.program_id(0) % SPLITS
    address, size = tl.load(entry), tl.load(entry + 1)
    total = tl.zeros((BLOCK,), tl.uint64)
    for start in range(split.to(tl.int64) * BLOCK, size // 8, SPLITS * BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += _mix(tl.load(address.to(tl.pointer_type(tl.int64)) + at, at < size // 8, other=0), at)
    rest = size // 8 * 8 + tl.arange(0, 8)
    last = tl.load(address.to(tl.pointer_type(tl.uint8)) + rest, (rest < size) & (split == 0), other=0)
    tl.store(sums + tl.program_id(0), (tl.sum(total) + tl.sum(_mix(last, rest))).to(tl.int64))


@triton.jit
def _mix(words: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Each step can be undone, so a change to one word always changes the sum."""
    mixed = words.to(tl.uint64) + places.to(tl.uint64) * _ODD
    mixed = (mixed ^ (mixed >> 32)) * _ODD
    return mixed ^ (mixed >> 32)
