"""Give each request that has penalties or biases a slot on the device, from its first token to its last.

There are no slots until a request needs one. Their number doubles when they run out, and never falls.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from graphcomp._codegen.launch import power_of_two
from graphcomp.custom_ops._sampling.penalty_state import IN_PROMPT, IS_STOP, NO_SLOT, PenaltyState
from graphcomp.models._engine.request import Request, Row
from graphcomp.models._engine.transfer import staged

_FIRST_SLOTS = 8


class PenaltySlots:
    def __init__(self, rows: int, device: torch.device) -> None:
        self._device = device
        self.of_rows = torch.full((rows,), NO_SLOT, dtype=torch.int64, device=device)
        self.state = PenaltyState.zeros(0, 0, device)
        self.version = 0  # counts the times that `state` has moved
        self.taken: dict[Request | Row, int] = {}

    def fill(self, requests: Sequence[Request | Row], vocab_size: int) -> None:
        """Point each row at its request's slot. A request that is new here has generated nothing yet."""
        new = [each for each in requests if each.settings.penalties and each not in self.taken]
        self._reserve(len(self.taken) + len(new), vocab_size)
        free = sorted(set(range(len(self.state.counts))).difference(self.taken.values()))
        for request, slot in zip(new, free, strict=False):
            self._reset(slot, request)
            self.taken[request] = slot
        slots = np.full(len(self.of_rows), NO_SLOT, dtype=np.int64)
        slots[: len(requests)] = [self.taken.get(request, NO_SLOT) for request in requests]
        self._copy(slots, self.of_rows)

    def release(self, request: Request | Row) -> None:
        """A step in flight may still write to the slot, but does so before the next owner's reset."""
        self.taken.pop(request, None)

    def _reserve(self, needed: int, vocab_size: int) -> None:
        slots, width = self.state.counts.shape
        if needed <= slots and width == vocab_size:
            return
        slots = max(slots, _FIRST_SLOTS, power_of_two(needed))
        with torch.inference_mode(False):  # or the state could not be written outside that mode
            state = PenaltyState.zeros(slots, vocab_size, self._device)
        if self.taken:  # a model's vocabulary can be resized, but only between calls
            for old, new in zip(self.state, state, strict=True):
                new[: len(old)] = old
        self.state, self.version = state, self.version + 1

    def _reset(self, slot: int, request: Request | Row) -> None:
        settings, state = request.settings, self.state
        counts = dict.fromkeys(request.prompt, IN_PROMPT)
        counts |= {token: counts.get(token, 0) | IS_STOP for token in request.stop_ids}
        otherwise = 0.0 if settings.allowed_token_ids is None else -np.inf
        bias = dict.fromkeys(settings.allowed_token_ids or (), 0.0)
        bias |= {token: bias.get(token, otherwise) + more for token, more in settings.logit_bias}
        strengths = (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty)
        self._scatter(counts, np.int32, state.counts[slot].zero_())
        self._scatter(bias, np.float32, state.bias[slot].fill_(otherwise))
        self._copy(np.array(strengths, dtype=np.float32), state.penalties[slot])
        state.countdown[slot].fill_(settings.min_new_tokens)

    def _copy(self, values: np.ndarray, target: Tensor) -> None:
        target.copy_(staged(values, self._device), non_blocking=True)

    def _scatter(self, by_token: Mapping[int, float], dtype: type, target: Tensor) -> None:
        """A whole row would be slow to make on the host, and torch never gives pinned memory back."""
        tokens = np.fromiter(by_token, np.int64)
        values: np.ndarray = np.fromiter(by_token.values(), dtype)
        has_logit = (tokens >= 0) & (tokens < len(target))  # an image's placeholder, for one, may not
        if has_logit.any():
            parts = (staged(each[has_logit], self._device) for each in (tokens, values))
            target.scatter_(0, *(each.to(self._device, non_blocking=True) for each in parts))
