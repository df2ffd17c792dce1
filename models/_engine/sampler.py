"""Choose each row's next token, with settings that differ from row to row but need no other graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from graphcomp.custom_ops import sample
from graphcomp.custom_ops._sampling.sample import Sampling, checked_argmax
from graphcomp.models._engine.request import Request, Settings
from graphcomp.models._engine.transfer import staged

# How tokens are chosen. Each can do all that those before it can, at a higher cost.
Method = Literal["argmax", "sample", "filter"]


@dataclass(frozen=True)
class Row:
    """What the sampler reads of a request."""

    settings: Settings
    seed: int = 0


class Sampler:
    """The position and sampling settings of each request in a step, at fixed addresses on the device.

    Rows past the last request are padding: greedy, and at position 0 for good.
    """

    def __init__(self, size: int, device: torch.device, *, draws_from_torch: bool = False) -> None:
        """With `draws_from_torch`, random numbers are those that `torch.multinomial` would draw."""
        self._draws_from_torch = draws_from_torch
        # One block, so that one copy fills it. Its last row holds two rows of float32.
        self._block = torch.zeros((5, size), dtype=torch.int64, device=device)
        self.position, self.stride, self._seed, self._top_k, floats = self._block
        self._temperature, self._top_p = floats.view(torch.float32).view(2, size)
        # A GPU's sampler is as fast as an argmax, so greedy batches need no graphs of their own there.
        self.methods: tuple[Method, ...] = get_args(Method)[device.type == "cuda" and not draws_from_torch :]
        self.method, self.logprobs = self.methods[0], False

    def fill(self, requests: Sequence[Request | Row], positions: Sequence[int], copies: int = 1) -> None:
        """Give each request `copies` equal rows."""
        count, settings = len(requests), [request.settings for request in requests]
        block = np.zeros(self._block.shape, dtype=np.int64)
        floats = block[4].view(np.float32).reshape(2, -1)
        block[0, :count] = positions
        block[1, :count] = 1
        block[2, :count] = [request.seed for request in requests]
        block[3, :count] = [each.top_k for each in settings]
        floats[0, :count] = [each.temperature for each in settings]
        floats[1] = 1
        floats[1, :count] = [each.top_p for each in settings]
        if copies > 1:
            for rows in (block[:4], floats):
                rows[:, : count * copies] = rows[:, :count].repeat(copies, axis=1)
        self._block.copy_(staged(block, self._block.device), non_blocking=True)
        self.logprobs = any(each.logprobs for each in settings)
        if any(each.filtered for each in settings):
            self.method = "filter"
        else:
            self.method = "sample" if any(each.temperature for each in settings) else self.methods[0]

    def choose(self, logits: Tensor, method: Method, logprobs: bool) -> tuple[Tensor, ...]:
        """Each row's next token for the device, the same for the host, and if asked its log-probability.

        Only the host's can be `NO_TOKEN`: the next step embeds the device's before anyone has looked.
        """
        if method == "argmax" and not logits.is_cuda:
            checked = checked_argmax(logits)
            tokens = checked.clamp(min=0)
        else:
            checked = logits.new_empty(len(logits), dtype=torch.int64)
            draws = self._draws_from_torch and method != "argmax"
            noise = logits.new_empty(logits.shape, dtype=torch.float32).exponential_() if draws else None
            tokens = sample(logits, *self.sampling(len(logits), method), checked=checked, noise=noise)
        return (tokens, checked, log_probabilities(logits, tokens)) if logprobs else (tokens, checked)

    def sampling(self, count: int, method: Method) -> Sampling:
        top_k, top_p = (self._top_k[:count], self._top_p[:count]) if method == "filter" else (None, None)
        return Sampling(self._temperature[:count], top_k, top_p, self._seed[:count], self.position[:count])


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    # [rows, vocab_size], [rows] -> [rows]
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None])[:, 0]
