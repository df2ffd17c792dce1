"""Put one step on the device, and return before it has run.

A step may start before the host has seen the tokens of the one before, so those tokens pass from step to
step on the device. A step either decodes, in one graph (`step.py`), or reads prompts too.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import graphcomp
from graphcomp import _clock
from graphcomp._codegen.binaries import compiling_ahead
from graphcomp._compile.api import check_again, compile_for, report_slow_paths
from graphcomp._options import Options
from graphcomp.models._architectures.contract import CausalLM
from graphcomp.models._engine.pool import PagePool
from graphcomp.models._engine.request import Request
from graphcomp.models._engine.sampler import Logprobs, Sampler, log_probabilities
from graphcomp.models._engine.step import decode_step
from graphcomp.models._engine.transfer import Results, upload


@dataclass(slots=True)
class Launch:
    """A step in flight. It gives each of `requests` a token, or with a drafter several."""

    requests: list[Request]
    tokens: Tensor  # on the device, and valid only until the next step
    results: Results
    decoded: bool


class Runner:
    """Call it in inference mode, with its device current, and with at most one earlier step unread."""

    mixes = True  # whether `extend` takes decoding requests too
    spare = 0  # the slots that steps can write past a request's last token

    def __init__(
        self, model: CausalLM, pool: PagePool, *, max_batch: int, options: Mapping[str, Any]
    ) -> None:
        self.model, self.pool, self.cache = model, pool, pool.cache
        self.device = self.cache.device
        self._is_cold = True

        # No row of the decoder sees another outside attention, and each result is used at once.
        # Checking every layer for changes would take the host longer than a small model's whole step.
        self._options = options = {"padding": "assume", "copy_outputs": False, "frozen": True, **options}
        self._by_requests = by_requests = _covering(Options.parse(options).capture_sizes, max_batch)
        self._size = max((max_batch, *by_requests))
        with torch.inference_mode():
            self._sampler = Sampler(self._size, self.device)
        self._results = itertools.cycle([Results(self._size, self.device) for _ in range(2)])

        for_rows = {**options, "capture_sizes": by_requests}
        self.parts: dict[str, Any] = {
            "body": graphcomp.compile(model.body, **options),
            "head": graphcomp.compile(model.head, **for_rows),
            "decode": decode_step(model, self._sampler, Options.parse(for_rows)),
        }
        report_slow_paths(model.body, model.slow_paths)

    @property
    def decode_step(self) -> Any:
        return self.parts["decode"]

    @property
    def tokens_per_round(self) -> float | None:
        """What a request has gained from a step on average, where that can be more than one."""
        return None

    def check_model(self) -> None:
        """A step has no time to look for changes to the model, so that is done when requests arrive."""
        for part in self.parts.values():
            check_again(part)

    def release(self, request: Request) -> None:
        """No further step will have this request, unless it starts again from its prompt."""
        self._sampler.release(request)

    def decode(self, requests: list[Request], previous: Launch | None) -> Launch:
        """One more token for each request."""
        cached, new, sampler = [request.cached for request in requests], [1] * len(requests), self._sampler
        same = previous is not None and previous.requests == requests
        tokens = previous.tokens if previous and same else self._inputs(requests, new, previous)[0]
        if not (previous and same and previous.decoded):
            sampler.fill(requests, cached, self.model.vocab_size)
        with self._context(requests, cached, new):
            chosen = self.decode_step(tokens, sampler.method, sampler.logprobs)
        for request in requests:
            request.cached += 1
        return self._launch(requests, chosen, decoded=True)

    def extend(self, requests: list[Request], new: list[int], previous: Launch | None) -> Launch:
        """Read `new` tokens of each request. Those that get past their prompt's end gain a token."""
        # One pause for all that a cold start imports and compiles costs less than one for each part.
        with _clock.without_collection() if self._is_cold else contextlib.nullcontext():
            if self._is_cold:
                self._is_cold = False
                self._compile_decoding(sum(request.limit > 1 for request in requests))
            hidden = self.hidden(requests, new, previous)
        ready, last_rows = [], []
        for request, count, end in zip(requests, new, itertools.accumulate(new), strict=True):
            if request.scores_prompt:
                self._score(request, hidden[end - count : end])
            if request.cached >= len(request.prompt):
                ready.append(request)
                last_rows.append(end - 1)
        if not ready:
            return self._launch([], [hidden.new_empty(0, dtype=torch.int64)] * 2, decoded=False)

        sampler = self._sampler
        sampler.fill(ready, [request.cached - 1 for request in ready], self.model.vocab_size)
        logits = self.model.head(hidden.index_select(0, upload(last_rows, self.device)))
        return self._launch(ready, sampler.choose(logits, sampler.method, sampler.logprobs), decoded=False)

    def deliver(self, launch: Launch) -> list[Request]:
        """Wait for a step, and hand out its tokens. Returns the requests that got any."""
        tokens, *logprobs = launch.results.read()
        served = []
        for row, request in enumerate(launch.requests):
            if not request.done:  # one that stopped a step ago was given a token too many
                request.accept(tokens[row], logprobs and [each[row] for each in logprobs])
                served.append(request)
        return served

    def hidden(self, requests: list[Request], new: list[int], previous: Launch | None) -> Tensor:
        """Run the body on the next `new` tokens of each request."""
        input_ids, positions = self._inputs(requests, new, previous)
        with self._context(requests, [request.cached for request in requests], new, prefill=True):
            hidden = self._body(input_ids, positions)
        for request, count in zip(requests, new, strict=True):
            request.cached += count
        # The head's graphs may share memory with the body's, and scoring calls the head many times.
        return hidden.clone() if any(request.scores_prompt for request in requests) else hidden

    def warmup(self) -> None:
        """Compile and capture every size. It leaves the cache as it is."""
        self._sampler.fill([], [], self.model.vocab_size)
        two = upload([0, 0], self.device)
        with self.pool.context([[0]], [0], [2]):
            graphcomp.warmup(self.model.body, (two, two.clone()))
        graphcomp.warmup(self.model.head, (self._one_row(self.model.hidden_size),))
        self._warm_up_decoding()

    def _warm_up_decoding(self) -> None:
        with self.pool.context([[0]], [1], [1]):
            for method in self._sampler.methods:
                graphcomp.warmup(self.decode_step, (upload([0], self.device), method, False))

    def _compile_decoding(self, rows: int) -> None:
        """Before the first prefill, so that its fused kernels build while Inductor works on that."""
        if rows and self.device.type == "cuda":
            two = upload([0, 0], self.device)
            compile_for(self.model.body, (two, two.clone()), rows)
            compile_for(self.model.head, (self._one_row(self.model.hidden_size),), rows)
            with compiling_ahead():
                self._sampler.choose(self._one_row(self.model.vocab_size), "sample", False)

    def _one_row(self, width: int) -> Tensor:
        return torch.zeros((1, width), dtype=self.cache.dtype, device=self.device)

    def _body(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.model.body(input_ids, positions)

    def _context(
        self, requests: list[Request], cached: list[int], new: list[int], *, prefill: bool = False
    ) -> graphcomp.forward_context:
        tables, slots = [each.pages for each in requests], [each.slot for each in requests]
        return self.pool.context(tables, cached, new, slots, prefill=prefill)

    def _inputs(
        self, requests: list[Request], new: list[int], previous: Launch | None
    ) -> tuple[Tensor, Tensor]:
        """Token ids and positions. An id that the host has yet to see comes from `previous`."""
        in_flight = {request: row for row, request in enumerate(previous.requests)} if previous else {}
        ids: list[int] = []
        positions: list[int] = []
        for request, count in zip(requests, new, strict=True):
            start = request.cached
            positions += range(start, start + count)
            if start < len(request.prompt):
                ids += request.prompt[start : start + count]
            else:
                ids.append(~in_flight[request] if request in in_flight else request.token_ids[-1])
        return self._tokens(ids, previous), upload(positions, self.device)

    def _tokens(self, ids: list[int], previous: Launch | None) -> Tensor:
        """`ids` on the device, where `~row` stands for the token that `previous` gives that row."""
        tokens = upload(ids, self.device)
        if previous and min(ids) < 0:
            fed = previous.tokens.index_select(0, (~tokens).clamp_(min=0))
            tokens = torch.where(tokens < 0, fed, tokens)
        return tokens

    def _score(self, request: Request, hidden: Tensor) -> None:
        """Keep the log-probability of the prompt's token that follows each of the rows just read."""
        if not (start := request.cached - len(hidden)):
            request.scores = []  # it may be starting again
        if ids := request.prompt[start + 1 : request.cached + 1]:
            wanted: Logprobs = "top" if request.settings.top_logprobs else True
            rows, following = hidden[: len(ids)].split(self._size), upload(ids, self.device).split(self._size)
            for part, tokens in zip(rows, following, strict=True):
                request.scores.append(log_probabilities(self.model.head(part), tokens, wanted))

    def _launch(self, requests: list[Request], chosen: Sequence[Tensor], *, decoded: bool) -> Launch:
        tokens, *for_host = chosen
        results = next(self._results)
        results.fetch(for_host)
        return Launch(requests, tokens, results, decoded)


def _covering(sizes: tuple[int, ...], most: int) -> tuple[int, ...]:
    """The buckets that up to `most` rows can fall into."""
    return sizes[: sum(size < most for size in sizes) + 1]
