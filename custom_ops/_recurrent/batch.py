"""What one forward pass does to the slots, described on the host and then on the device.

Kernels read all that varies between batches from the plan, a list of integers at a fixed address:

    header    how many steps, prompts and chunks follow
    steps     an entry for each request that adds one token
    prompts   an entry for each request that adds more
    chunks    each prompt's entry again, for every `CHUNK` of its tokens

Every batch copies its plan to the device. No kernel starts across a copy, so all earlier writes to the slots
are complete before any kernel of this batch starts.
"""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._attention.plan_buffer import refuse_capture
from graphcomp.custom_ops._recurrent.slots import CHUNK, SlotCache

_FEW = 16  # requests. A graph that reads prompts has programs for so many, since idle ones take time too.


class Entry(NamedTuple):
    row: int  # of the request's first new token
    source: int
    target: int
    cached: int
    new: int
    offset: int = 0  # of a chunk, among the new tokens


class Counts(NamedTuple):
    steps: int
    prompts: int
    chunks: int


class SlotBatch:
    """Requests whose new tokens lie end to end. It serves one forward pass, as the context's `slots`.

    Request r reads its state from slot `sources[r]`, unless it has no `cached` tokens, and leaves it in
    `targets[r]`, by default the same. Requests may share a source that is no target, as beams do. One with
    no `new` tokens touches no slot.
    """

    def __init__(
        self,
        cache: SlotCache,
        cached: Sequence[int],
        new: Sequence[int],
        sources: Sequence[int],
        targets: Sequence[int] | None = None,
    ) -> None:
        rows = itertools.accumulate(new, initial=0)
        requests = zip(sources, targets or sources, cached, new, strict=True)
        self.entries = [Entry(row, *each) for row, each in zip(rows, requests, strict=False) if each[3]]
        self.cache, self.tokens = cache, sum(new)
        self._check()
        self.rows: int | None = None  # with any padding, once it is prepared
        self.programs = Counts(0, 0, 0)  # what the grids cover

        steps = [each for each in self.entries if each.new == 1]
        prompts = [each for each in self.entries if each.new > 1]
        chunks = [each._replace(offset=at) for each in prompts for at in range(0, each.new, CHUNK)]
        self._counts = Counts(len(steps), len(prompts), len(chunks))
        self._plan = list(itertools.chain(self._counts, *steps, *prompts, *chunks))

    def graph_key(self) -> Hashable | None:
        cache = self.cache
        cache.plan.set(self._plan)
        kind = self._counts.steps > _FEW if self._counts.prompts else None
        return (cache.identity, cache.plan.capacity, kind) if cache.has_kernels else None

    def prepare(self, rows: int, *, for_graph: bool) -> None:
        """A graph's grids must cover every batch that has the same key and as many `rows`."""
        if rows < self.tokens or (rows > self.tokens and not for_graph):
            raise GraphcompError(f"A recurrent layer got {rows} tokens, but its batch has {self.tokens}.")
        self.rows, self.programs = rows, self._counts
        if for_graph:
            most = min(rows, self.cache.slots)
            few = min(most, _FEW)
            self.programs = Counts(most, 0, 0)
            if self._counts.prompts:  # their kernels loop if there are more prompts and chunks
                self.programs = Counts(most if self._counts.steps > _FEW else few, few, rows // CHUNK + few)
        if self.cache.has_kernels:
            if not for_graph:
                refuse_capture(self.cache.device)
            self.cache.plan.set(self._plan)
            self.cache.plan.upload()

    def _check(self) -> None:
        """Kernels trust the plan."""
        writers = {each.target: each for each in self.entries}
        for each in self.entries:
            if not 0 <= min(each.source, each.target) <= max(each.source, each.target) < self.cache.slots:
                raise GraphcompError(f"The slots are 0 to {self.cache.slots - 1}, got {each}.")
            if writers[each.target] is not each or writers.get(each.source, each) is not each:
                raise GraphcompError(f"A slot that one request writes is also used by another: {each}.")
