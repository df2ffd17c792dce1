"""What the device remembers of each request that has penalties or biases."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_SLOT = -1  # for a row whose logits stay as they are

# A token's entry in `PenaltyState.counts`: two flags, and above them how often it has been generated.
IS_STOP = 1
IN_PROMPT = 2
GENERATED = 4


class PenaltyState(NamedTuple):
    """Contiguous tensors with one row for each slot."""

    counts: Tensor  # [slots, vocabulary] int32
    bias: Tensor  # [slots, vocabulary] float32, where -inf suppresses a token
    penalties: Tensor  # [slots, 3] float32: repetition, presence, frequency
    countdown: Tensor  # [slots] int64: stop tokens are suppressed while this is above 0

    @classmethod
    def zeros(cls, slots: int, vocabulary: int, device: torch.device) -> "PenaltyState":
        return cls(
            torch.zeros((slots, vocabulary), dtype=torch.int32, device=device),
            torch.zeros((slots, vocabulary), dtype=torch.float32, device=device),
            torch.zeros((slots, 3), dtype=torch.float32, device=device),
            torch.zeros(slots, dtype=torch.int64, device=device),
        )
