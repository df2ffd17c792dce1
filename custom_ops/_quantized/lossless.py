"""Hold bfloat16 weights in 12 bits, and get every bit back. The kernels are in `_fusion/kernels/lossless.py`.

Nearly all of a row's exponents lie among 15 neighbours. So a weight's *code* is the weight itself, divided by
its row's power of two, which leaves the top four bits of the exponent zero. A row's columns form four
quarters. The codes of the first three are stored as int16, and those of the last in their spare bits:

    bit        15     14 13 12 11                      10 ... 7    6 ... 0
    first      sign   last's sign, mantissa 2 to 0     exponent    mantissa
    second     sign   last's mantissa 6 to 3           exponent    mantissa
    third      sign   last's exponent                  exponent    mantissa

A weight that has no code is stored as zero, and goes in its row's *list*: an int32 with the weight above its
column. A row's *header* is its power of two as a float32, with the length of its list in the mantissa.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_DEPTH = 1 << 16  # a list has 16 bits for a column
CODE = 0x87FF  # the bits of a code
# For each part of the last quarter's code: the quarter that holds it, how far up it lies there, and its bits.
PARTS = ((0, -1, 0x8000), (0, 11, 0x0007), (1, 8, 0x0078), (2, 4, 0x0780))

_EXPONENTS = 15  # that a row's codes cover. The sixteenth is for zeros.


def slots_for(depth: int, needed: int = 0) -> int:
    """The room in each list. It seldom depends on the weights, so that equal layers compile once."""
    slots = max(1, depth // 512) * 4
    while slots < needed:
        slots *= 2
    return slots


def pack(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """bfloat16 `[N, K]` as int8 `[N, 1.5 K]`, headers `[N, 1]` and lists `[N, slots]`."""
    bits = weight.contiguous().view(torch.int16).int() & 0xFFFF
    exponents, is_zero = bits >> 7 & 255, bits & 0x7FFF == 0
    base = _best_base(exponents, is_zero)
    # Only a row that is not scaled can keep its subnormal numbers in place.
    has_code = (exponents >= base + (base > 0)) & (exponents <= base + _EXPONENTS)
    codes = torch.where(has_code, bits - (base << 7), bits * is_zero).unflatten(1, (4, -1))
    for quarter, shift, mask in PARTS:
        codes[:, quarter] |= _shifted(codes[:, 3] & mask, -shift)

    is_listed = ~(has_code | is_zero)
    counts, (rows, columns) = is_listed.sum(1), is_listed.nonzero(as_tuple=True)
    lists = bits.new_zeros((len(bits), slots_for(bits.shape[1], int(counts.max()))))
    slots = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
    lists[rows, slots] = bits[rows, columns] << 16 | columns.int()
    headers = base + 127 << 23 | counts[:, None].int()
    return codes[:, :3].flatten(1).short().view(torch.int8), headers, lists


def unpack(values: Tensor, headers: Tensor, lists: Tensor) -> Tensor:
    """bfloat16 `[..., N, K]`."""
    stored = values.view(torch.int16).unflatten(-1, (3, -1))
    codes = F.pad(stored & _signed(CODE), (0, 0, 0, 1))
    for quarter, shift, mask in PARTS:
        codes[..., 3, :] |= _shifted(stored[..., quarter, :], shift) & _signed(mask)
    bits = codes.flatten(-2)
    bits += (bits & 0x7FFF != 0) * ((headers >> 23) - 127 << 7).short()
    return bits.scatter_add_(-1, (lists & 0xFFFF).long(), (lists >> 16).short()).view(torch.bfloat16)


def _best_base(exponents: Tensor, is_zero: Tensor) -> Tensor:
    """For each row, what to take from its exponents so that the most have a code. `2^base` is a bfloat16."""
    counts = exponents.new_zeros((len(exponents), 256)).scatter_add_(1, exponents.long(), (~is_zero).int())
    totals = counts.cumsum(1)
    covered = totals[:, _EXPONENTS : 128 + _EXPONENTS] - F.pad(totals[:, 1:128], (1, 0))
    return covered.argmax(1, keepdim=True).int()


def _shifted(bits: Tensor, right: int) -> Tensor:
    return bits >> right if right > 0 else bits << -right


def _signed(mask: int) -> int:
    return mask - 2 * (mask & 0x8000)
