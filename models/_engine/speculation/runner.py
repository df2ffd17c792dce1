"""A runner whose decode step is a round of speculation, or a plain step where that would not pay.

A round gives a request at least one token. Its `cached` counts that one at the launch and the rest when they
arrive, so it is never more than the truth. A request's seat is its last page, which it never shares.
"""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import graphcomp
from graphcomp._compile.api import find
from graphcomp._options import Options
from graphcomp.custom_ops import Batch
from graphcomp.custom_ops._drafting.records import PAST_END
from graphcomp.models._architectures.contract import CausalLM
from graphcomp.models._engine.pool import PagePool
from graphcomp.models._engine.request import Request
from graphcomp.models._engine.runner import Launch, Runner
from graphcomp.models._engine.speculation.drafters import Drafter
from graphcomp.models._engine.speculation.lookup import WORTH_A_ROUND, Lookup
from graphcomp.models._engine.speculation.options import SpeculationOptions
from graphcomp.models._engine.speculation.proposers import Proposer, TreeGrower
from graphcomp.models._engine.speculation.rounds import (
    Rounds,
    check_layers,
    hidden_and_features,
    tree_backend,
)
from graphcomp.models._engine.step import recorded
from graphcomp.models._engine.transfer import Results, upload


@dataclass(slots=True)
class Paths(Launch):
    """A round or a plain step in flight."""

    path: int  # the most tokens that it gives a request
    padded: int  # its requests, with padding


class SpeculativeRunner(Runner):
    mixes = False  # a prompt's step would need the decoding requests' lengths on the host

    def __init__(
        self,
        model: CausalLM,
        drafter: Drafter | None,
        pool: PagePool,
        speculation: SpeculationOptions,
        *,
        max_length: int,
        max_batch: int,
        options: Mapping[str, Any],
    ) -> None:
        """With no `drafter`, tokens are proposed by lookup."""
        check_layers(model, pool.cache.layers.values(), speculation.steps)
        super().__init__(model, pool, max_batch=max_batch, options=options)
        self._drafter, self._speculation, self.spare = drafter, speculation, speculation.spare
        cache, size = self.cache, self._size
        # The passes of a round have different numbers of rows, so it is padded here, and not by the compiler.
        self._buckets = tuple(sorted({*self._by_requests, size})) if self._by_requests else ()
        most = self._padded(min(speculation.max_batch, size))

        pages = -(-(max_length + self.spare) // cache.block_size)
        moved = [layer.layer_id for layer in model.layers] if drafter else []  # a chain is in place already
        self._tree = tree_backend(pool, requests=size, pages=pages, verifying=moved)
        with torch.inference_mode():
            self._proposer: Proposer = (
                TreeGrower(drafter, speculation, self._one_row(1), size)
                if drafter
                else Lookup(self._tree, steps=speculation.steps, requests=most)
            )
            self._rounds = Rounds(
                model, self._proposer, speculation, self._sampler, seats=cache.blocks, requests=most
            )
        results = max(2 * size, most * (speculation.steps + 2))
        self._results = itertools.cycle([Results(results, self.device) for _ in range(2)])

        for name, part in drafter.compiled().items() if drafter else ():
            self.parts[name] = graphcomp.compile(part, **self._options)
        for name, run, limit in (("decode", self._rounds.run, most), ("plain", self._rounds.step, size)):
            sizes = tuple(bucket for bucket in self._buckets if bucket <= limit)
            self.parts[name] = recorded(run, Options.parse(self._options | {"capture_sizes": sizes}))
        if not find(self.decode_step).options.uses_graphs(self.device):  # type: ignore[union-attr]
            self._buckets = ()
        self._seated: list[Request] = []
        self._seats, self._batch = upload([self._rounds.padding], self.device), Batch([], [], [])
        self._matches: dict[Request, int] = {}
        self._absorbed = torch.empty(0)
        self._served = self._emitted = 0

    @property
    def tokens_per_round(self) -> float | None:
        return self._emitted / self._served if self._served else None

    def decode(self, requests: list[Request], previous: Launch | None) -> Launch:
        """From one token to `draft_steps + 1` for each request."""
        if requests != self._seated:
            self._seat(requests)
        if len(requests) <= self._speculation.max_batch and self._has_proposals(requests):
            run, path = self.decode_step, self._speculation.steps + 1
        else:
            run, path = self.parts["plain"], 1
        with self._tree_context():
            chosen = run(self._seats, self._sampler.method, self._sampler.logprobs)
        for request in requests:
            request.cached += 1
        launch = self._launch(requests, chosen, decoded=True)
        return Paths(requests, launch.tokens, launch.results, True, path, len(self._seats))

    def extend(self, requests: list[Request], new: list[int], previous: Launch | None) -> Launch:
        starts, lead = [request.cached for request in requests], self._proposer.lead
        launch = super().extend(requests, new, previous)

        # The proposer reads the same positions. Where a prompt ends, it also reads the token just chosen.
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
        batch = Batch([request.pages for request in requests], starts, counts)
        with self._context(requests, starts, counts):
            tokens = self._tokens(ids, launch)
            states = self._proposer.read(batch, tokens, upload(positions, self.device), self._absorbed)

        if ready := launch.requests:
            columns = [[each.pages[-1] for each in ready], [each.cached for each in ready], last_rows]
            seats, lengths, rows = upload(columns, self.device)
            self._rounds.seat(seats, lengths, launch.tokens, states[rows])
            self._seated = []  # a request that has started again has other pages
        return launch

    def deliver(self, launch: Launch) -> list[Request]:
        if not isinstance(launch, Paths):
            return super().deliver(launch)
        tokens, *logprobs = launch.results.read()
        path, served = launch.path, []
        self._matches = dict(zip(launch.requests, tokens[launch.padded * path :], strict=False))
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

    def _has_proposals(self, requests: list[Request]) -> bool:
        """A drafter always has. A lookup's matches are those of the latest step that the host has read."""
        matched = (self._matches.get(request, 0) for request in requests)
        return self._drafter is not None or sum(matched) >= WORTH_A_ROUND * len(requests)

    def _warm_up_decoding(self) -> None:
        if drafter := self._drafter:
            two = upload([0, 0], self.device)
            with self.pool.context([[0]], [0], [2]):
                graphcomp.warmup(drafter.body, drafter.arguments(two, two.clone(), self._proposer.blank(2)))
        self._seat([])
        with self._tree_context():
            for method in self._sampler.methods if self._buckets else ():
                for name in ("decode", "plain"):
                    graphcomp.warmup(self.parts[name], (self._seats, method, False))

    def _compile_decoding(self, rows: int) -> None:
        drafts_at_once = self._drafter and rows <= self._speculation.max_batch
        super()._compile_decoding(rows * self._speculation.nodes if drafts_at_once else rows)

    def _body(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        hidden, features = hidden_and_features(self.model.body(input_ids, positions))
        if self._drafter:
            self._absorbed = self._drafter.absorb(features)
        return hidden

    def _tree_context(self) -> graphcomp.forward_context:
        return graphcomp.forward_context(batch=self._batch, attention=self._tree)

    def _padded(self, count: int) -> int:
        return self._buckets[bisect.bisect_left(self._buckets, count)] if self._buckets else count

    def _seat(self, requests: list[Request]) -> None:
        """Describe the requests of the coming rounds. Until they change, a round uploads nothing."""
        count, rounds, speculation, self._seated = len(requests), self._rounds, self._speculation, []
        seats = [request.pages[-1] for request in requests] + [rounds.padding] * (self._padded(count) - count)
        self._seats = upload(seats, self.device)
        self._batch = Batch([request.pages for request in requests], [0] * count, [1] * count)
        self._sampler.fill(requests, [0] * count, self.model.vocab_size)
        if count <= speculation.max_batch:
            rounds.sampler.fill(requests, [0] * count, self.model.vocab_size, copies=speculation.nodes)
        self._seated = list(requests)
