"""What dense attention takes, and its limits. Importing this does not load Triton.

All tensors are `[batch, heads, rows, size]`, with any strides but a last one of 1. A mask is read once,
into a plan, which every layer with that mask then follows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MAX_TOKENS = 8  # queries of a sequence. Each reads the keys for itself, which does not pay for more.
MAX_NEW = 8  # rows that one call writes to the cache
MAX_SIZE = 256
SIZE_STEP = 16
MAX_ROW_STRIDE = 2**22  # of the keys and values: offsets within a tile are int32
# A slot is masked if its bias lies this far below the highest of its row. Masks are written with -inf, with
# -1e9, and with a dtype's lowest number, which is -65504 in float16.
MASKED_GAP = 2.0**15


class Plan(NamedTuple):
    """For each row of a mask. The leading dimensions are its own: batch, heads and tokens, or 1 for any."""

    biases: Any  # float32 [..., length]: -inf where a slot is masked, or is about to be overwritten
    new_biases: Any  # float32 [..., MAX_NEW], for the rows that are written
    peaks: Any  # float32 [...]: the highest bias
    spans: Any  # int32 [..., 2]: the first slot that is not masked, and one past the last
    new_slots: Any  # int32 [..., MAX_NEW]: where each row is written, or -1

    @staticmethod
    def empty(mask: Tensor) -> "Plan":
        *rows, length = mask.shape
        floats = (mask.new_empty((*rows, *last), dtype=torch.float32) for last in ([length], [MAX_NEW], []))
        return Plan(*floats, *(mask.new_empty((*rows, last), dtype=torch.int32) for last in (2, MAX_NEW)))


class Operands(NamedTuple):
    q: Tensor
    keys: Tensor  # each of its heads serves as many neighbouring heads of q
    values: Tensor
    plan: Sequence[Tensor]  # empty if there is no mask
    new_keys: Tensor | None  # these take the place of the plan's `new_slots`
    new_values: Tensor | None
    scale: float
    is_safe: bool  # a query that sees nothing gives zeros, as in torch's attention; a plain softmax gives NaN
    prefetch: bool  # read the plan, keys and values early: no kernel in flight can write them


def empty_output(operands: Operands) -> Tensor:
    """A token's heads lie side by side, as the next linear layer reads them."""
    batch, heads, tokens, _ = operands.q.shape
    size = operands.values.shape[3]
    strides = (tokens * heads * size, size, heads * size, 1)
    return operands.q.new_empty_strided((batch, heads, tokens, size), strides)
