"""A runner whose decode step is a round of speculation, and whose drafter reads each prompt too.

A round gives a request at least one token. Its `cached` counts that one at the launch and the rest when they
arrive, so it is never more than the truth. A request's seat is its last page, which it never shares.
"""

import bisect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import graphcomp
from graphcomp._codegen.launch import has_kernels
from graphcomp._compile.api import find
from graphcomp._errors import GraphcompError
from graphcomp._options import Options
from graphcomp.custom_ops import Batch, TritonBackend
from graphcomp.custom_ops._attention.tree.backend import TreeBackend
from graphcomp.custom_ops._attention.tree.triton_backend import TritonTreeBackend
from graphcomp.custom_ops._drafting.records import PAST_END
from graphcomp.models._architectures.decoder import Decoder
from graphcomp.models._engine.pool import PagePool
from graphcomp.models._engine.request import Request
from graphcomp.models._engine.runner import Launch, Runner
from graphcomp.models._engine.settings import Settings
from graphcomp.models._engine.speculation.drafters import Drafter
from graphcomp.models._engine.speculation.options import SpeculationOptions
from graphcomp.models._engine.speculation.rounds import Rounds, hidden_and_features
from graphcomp.models._engine.step import recorded
from graphcomp.models._engine.transfer import Results, upload


class SpeculativeRunner(Runner):
    model: Decoder
    mixes = False  # a prompt's step would need the decoding requests' lengths on the host

    def __init__(
        self,
        model: Decoder,
        drafter: Drafter,
        pool: PagePool,
        speculation: SpeculationOptions,
        *,
        max_batch: int,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(model, pool, max_batch=max_batch, options=options)
        self._drafter, self._speculation, self.spare = drafter, speculation, speculation.spare
        cache, size = self.cache, self._size
        is_triton = isinstance(pool.backend, TritonBackend) and has_kernels(self.device)
        backend = TritonTreeBackend if is_triton else TreeBackend
        pages = -(-len(model.body.rotary) // cache.block_size)
        self._tree = backend(cache, requests=size, pages=pages, verifying=range(model.config.layers))
        with torch.inference_mode():
            self._rounds = Rounds(model, drafter, speculation, seats=cache.blocks, requests=size)
        most = size * (speculation.draft_steps + 1)
        self._results = itertools.cycle([Results(most, self.device) for _ in range(2)])

        for name, part in drafter.compiled().items():
            self.parts[name] = graphcomp.compile(part, **self._options)
        # The passes of a round have different numbers of rows, so it is padded here, and not by the compiler.
        self._buckets = tuple(sorted({*self._by_requests, size})) if self._by_requests else ()
        self.parts["decode"] = recorded(
            self._rounds.run, Options.parse(self._options | {"capture_sizes": self._buckets})
        )
        if not find(self.decode_step).options.uses_graphs(self.device):  # type: ignore[union-attr]
            self._buckets = ()
        self._seated: list[Request] = []
        self._seats, self._batch = upload([self._rounds.padding], self.device), Batch([], [], [])
        self._absorbed = torch.empty(0)
        self._served = self._emitted = 0

    @property
    def tokens_per_round(self) -> float | None:
        return self._emitted / self._served if self._served else None

    def check_settings(self, settings: Settings) -> None:
        """The sampler keeps one history for a request, and each node of a tree would need its own."""
        if names := ", ".join(settings.penalties):
            raise GraphcompError(f"{names} cannot be combined with draft. Leave out one or the other.")

    def decode(self, requests: list[Request], previous: Launch | None) -> Launch:
        """From one token to `draft_steps + 1` for each request."""
        if requests != self._seated:
            self._seat(requests)
        sampler = self._rounds.sampler
        with graphcomp.forward_context(batch=self._batch, attention=self._tree):
            chosen = self.decode_step(self._seats, sampler.method, sampler.logprobs)
        for request in requests:
            request.cached += 1
        return self._launch(requests, chosen, decoded=True)

    def extend(self, requests: list[Request], new: list[int], previous: Launch | None) -> Launch:
        starts, lead = [request.cached for request in requests], self._drafter.lead
        launch = super().extend(requests, new, previous)

        # The drafter reads the same positions. Where a prompt ends, it also reads the token just chosen.
        ids: list[int] = []
        positions: list[int] = []
        counts, last_rows = list[int](), list[int]()
        for request, start in zip(requests, starts, strict=True):
            is_ready = request.cached == len(request.prompt)
            read = request.prompt[start + 1 - lead : request.cached + 1 - lead]
            read += [~len(last_rows)] * is_ready
            ids += read
            positions += range(start, start + len(read))
            counts.append(len(read))
            last_rows += [len(ids) - 1] * is_ready
        with self._context(requests, starts, counts):
            states = self._drafter(self._tokens(ids, launch), upload(positions, self.device), self._absorbed)

        if ready := launch.requests:
            columns = [[each.pages[-1] for each in ready], [each.cached for each in ready], last_rows]
            seats, lengths, rows = upload(columns, self.device)
            self._rounds.seat(seats, lengths, launch.tokens, states[rows])
            self._seated = []  # a request that has started again has other pages
        return launch

    def deliver(self, launch: Launch) -> list[Request]:
        if not launch.decoded:
            return super().deliver(launch)
        tokens, *logprobs = launch.results.read()
        path, served = self._speculation.draft_steps + 1, []
        for first, request in zip(itertools.count(0, path), launch.requests):
            if not request.done:
                served.append(request)
            for at in range(first, first + path):
                if request.done or tokens[at] == PAST_END:
                    break
                request.cached += at > first
                request.accept(tokens[at], logprobs and [each[at] for each in logprobs])
                self._emitted += 1
        self._served += len(served)
        return served

    def _warm_up_decoding(self) -> None:
        two, drafter = upload([0, 0], self.device), self._drafter
        states = self.model.body.rotary.new_zeros((2, drafter.config.hidden_size))
        with self.pool.context([[0]], [0], [2]):
            graphcomp.warmup(drafter.body, drafter.arguments(two, two.clone(), states))
        self._seat([])
        with graphcomp.forward_context(batch=self._batch, attention=self._tree):
            for method in self._sampler.methods if self._buckets else ():
                graphcomp.warmup(self.decode_step, (self._seats, method, False))

    def _compile_decoding(self, rows: int) -> None:
        super()._compile_decoding(rows * self._speculation.nodes)

    def _body(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        hidden, features = hidden_and_features(self.model.body(input_ids, positions))
        self._absorbed = self._drafter.absorb(features)
        return hidden

    def _seat(self, requests: list[Request]) -> None:
        """Describe the requests of the coming rounds. Until they change, a round uploads nothing."""
        count, rounds, self._seated = len(requests), self._rounds, []
        padded = self._buckets[bisect.bisect_left(self._buckets, count)] if self._buckets else count
        seats = [request.pages[-1] for request in requests] + [rounds.padding] * (padded - count)
        self._seats = upload(seats, self.device)
        self._batch = Batch([request.pages for request in requests], [0] * count, [1] * count)
        rounds.sampler.fill(requests, [0] * count, self.model.vocab_size, copies=self._speculation.nodes)
        self._seated = list(requests)
