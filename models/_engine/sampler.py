"""Choose each row's next token, with settings that differ from row to row but need no other graph."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from graphcomp.custom_ops import sample
from graphcomp.custom_ops._sampling import penalties
from graphcomp.custom_ops._sampling.logprobs import logprobs_of
from graphcomp.custom_ops._sampling.sample import Sampling, checked_argmax
from graphcomp.models._engine.penalties import PenaltySlots
from graphcomp.models._engine.request import Request, Row
from graphcomp.models._engine.settings import TOP_LOGPROBS
from graphcomp.models._engine.transfer import staged

# How tokens are chosen. Each can do all that those before it can, at a higher cost.
Pick = Literal["argmax", "sample", "filter"]
# What tells one step's graph from another's. With penalties it has their slots' version too, because a
# graph remembers the slots' address.
Method = Pick | tuple[Pick, int]
# Whether a step reports its tokens' log-probabilities, or those and the likeliest tokens' too.
Logprobs = bool | Literal["top"]


class Sampler:
    """The position and sampling settings of each request in a step, at fixed addresses on the device.

    Rows past the last request are padding: greedy, and at position 0 for good.
    """

    def __init__(self, size: int, device: torch.device, *, draws_from_torch: bool = False) -> None:
        """With `draws_from_torch`, random numbers are those that `torch.multinomial` would draw."""
        self._draws_from_torch = draws_from_torch
        # One block, so that one copy fills it. Its last two rows hold four of float32, one unused.
        self._block = torch.zeros((6, size), dtype=torch.int64, device=device)
        self.position, self.stride, self._seed, self._top_k = self._block[:4]
        self._temperature, self._top_p, self._min_p, _ = self._block[4:].view(torch.float32).view(4, size)
        self.slots = PenaltySlots(size, device)
        # A GPU's sampler is as fast as an argmax, so greedy batches need no graphs of their own there.
        self.methods: tuple[Pick, ...] = get_args(Pick)[device.type == "cuda" and not draws_from_torch :]
        self.method: Method = self.methods[0]
        self.logprobs: Logprobs = False

    def fill(
        self, requests: Sequence[Request | Row], positions: Sequence[int], vocab_size: int, copies: int = 1
    ) -> None:
        """Give each request a row, and any penalties a slot. Call `release` when it has ended.

        With `copies`, it gets a row for each node of a tree. Its slot is then the plain steps' sampler's.
        """
        count, settings = len(requests), [request.settings for request in requests]
        block = np.zeros(self._block.shape, dtype=np.int64)
        floats = block[4:].view(np.float32).reshape(4, -1)
        block[0, :count] = positions
        block[1, :count] = 1
        block[2, :count] = [request.seed for request in requests]
        block[3, :count] = [each.top_k for each in settings]
        floats[0, :count] = [each.temperature for each in settings]
        floats[1] = 1
        floats[1, :count] = [each.top_p for each in settings]
        floats[2, :count] = [each.min_p for each in settings]
        if copies > 1:
            for rows in (block[:4], floats):
                rows[:, : count * copies] = rows[:, :count].repeat(copies, axis=1)
        self._block.copy_(staged(block, self._block.device), non_blocking=True)
        self.logprobs = any(each.logprobs for each in settings)
        if self.logprobs and any(each.top_logprobs for each in settings):
            self.logprobs = "top"
        pick: Pick = "sample" if any(each.temperature for each in settings) else self.methods[0]
        self.method = pick = "filter" if any(each.filtered for each in settings) else pick
        if copies == 1 and any(each.penalties for each in settings):
            self.slots.fill(requests, vocab_size)
            self.method = pick, self.slots.version

    def release(self, *requests: Request | Row) -> None:
        for request in requests:
            self.slots.release(request)

    def choose(self, logits: Tensor, method: Method, logprobs: Logprobs) -> tuple[Tensor, ...]:
        """Each row's next token for the device, the same for the host, and if asked `log_probabilities`.

        Only the host's can be `NO_TOKEN`: the next step embeds the device's before anyone has looked.
        """
        pick, is_penalized = parts_of(method)
        # Drawn first, since a kernel of torch's between ours would keep them from overlapping.
        draws = self._draws_from_torch and pick != "argmax"
        noise = logits.new_empty(logits.shape, dtype=torch.float32).exponential_() if draws else None
        scores = self.penalize(logits) if is_penalized else logits
        if pick == "argmax" and not logits.is_cuda:
            checked = checked_argmax(scores)
            tokens = checked.clamp(min=0)
        else:
            checked = logits.new_empty(len(logits), dtype=torch.int64)
            tokens = sample(scores, *self.sampling(len(logits), pick), checked=checked, noise=noise)
        if is_penalized:
            self.count(tokens)
        return tokens, checked, *log_probabilities(logits, tokens, logprobs)

    def penalize(self, logits: Tensor, drafted: Tensor | None = None) -> Tensor:
        slots = self.slots.of_rows[: len(logits if drafted is None else drafted)]
        return penalties.penalize(logits, slots, self.slots.state, drafted)

    def count(self, tokens: Tensor) -> None:
        penalties.count(tokens, self.slots.of_rows[: len(tokens)], self.slots.state)

    def sampling(self, count: int, pick: Pick) -> Sampling:
        filters = (self._top_k, self._top_p, self._min_p)
        top_k, top_p, min_p = (column[:count] if pick == "filter" else None for column in filters)
        return Sampling(
            self._temperature[:count], top_k, top_p, self._seed[:count], self.position[:count], min_p
        )


def parts_of(method: Method) -> tuple[Pick, bool]:
    """How tokens are chosen, and whether penalties come first."""
    return (method, False) if isinstance(method, str) else (method[0], True)


def log_probabilities(logits: Tensor, tokens: Tensor, wanted: Logprobs) -> tuple[Tensor, ...]:
    """Those of `tokens` `[rows]`. With "top", also the highest and their ids, each `[rows, TOP_LOGPROBS]`."""
    return logprobs_of(logits, tokens, TOP_LOGPROBS if wanted == "top" else 0) if wanted else ()
