"""Decide what each step computes: continuous batching with chunked prefill, one step ahead of the device.

A request is admitted, in order of arrival, once all the pages that it can need are free. So whatever
runs can finish, and whatever waits will run. Steps execute in the order of their launch, so pages can be
handed on while a step that writes to them is still in flight.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

import torch

from graphcomp.models._engine.memory import explain_shortage, explaining_shortage
from graphcomp.models._engine.prefixes import Pages
from graphcomp.models._engine.request import Request, nan_error
from graphcomp.models._engine.runner import Launch, Runner


class Scheduler:
    """Call `submit` and `cancel` at any time and from any thread, and `step` while `busy`."""

    def __init__(self, runner: Runner, pages: Pages, *, max_batch: int, prefill_chunk: int) -> None:
        self.runner = runner
        self.pages = pages
        self.lock = threading.Lock()  # held while requests change
        self._max_batch = max_batch
        self._prefill_chunk = prefill_chunk
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._in_flight: Launch | None = None
        cuda = runner.device.type == "cuda"
        self._on_device = torch.cuda.device(runner.device) if cuda else contextlib.nullcontext()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running or self._in_flight)

    def submit(self, *requests: Request, model_may_have_changed: bool = True) -> None:
        if model_may_have_changed:
            self.runner.check_model()
            self.pages.check_model()
        for request in requests:
            request.spare = self.runner.spare
        self.pages.arrive(*requests)
        self._waiting.extend(requests)

    def cancel(self, *requests: Request) -> None:
        """Give up on those that have not finished."""
        for request in requests:
            request.done = True
        # The collector can close an abandoned stream in the middle of a step, which then does the rest.
        if self.lock.acquire(blocking=False):
            try:
                self._retire()
            finally:
                self.lock.release()

    def step(self, *, mix: bool = True) -> list[Request]:
        """Launch a step, then wait for the one before. Returns the requests that this gave tokens or ended.

        With `mix`, running requests keep decoding while new prompts are read. Without, prompts go first,
        which finishes the whole batch sooner. A step that fails ends the running requests, with `error` set.
        NaN logits raise nothing here: they end only their own request, which is returned with `error` set.
        """
        with self.lock, self._on_device, torch.inference_mode():
            return self._advance(launch=True, mix=mix)

    @contextlib.contextmanager
    def paused(self) -> Iterator[Runner]:
        """The runner, with no step in flight."""
        with self.lock, self._on_device, torch.inference_mode():
            self._advance(launch=False, mix=False)
            with explaining_shortage():
                yield self.runner

    def _advance(self, *, launch: bool, mix: bool) -> list[Request]:
        previous = self._in_flight
        try:
            self._in_flight = self._launch(previous, mix) if launch else None
            served = self._deliver(previous)
            if any(request.got_nan for request in served):
                served = self._recover(served)
            self._retire()
            return served
        except BaseException as error:
            self._fail(error, previous)
            explain_shortage(error)
            raise

    def _deliver(self, launch: Launch | None) -> list[Request]:
        return self.runner.deliver(launch) if launch and launch.requests else []

    def _recover(self, served: list[Request]) -> list[Request]:
        """End the requests whose logits were NaN, or start them again if it may have come from another's."""
        # The step in flight is read first, so that nothing launched still refers to them.
        served = list(dict.fromkeys(served + self._deliver(self._in_flight)))
        self._in_flight = None
        for request in [each for each in reversed(served) if each.got_nan]:
            if request in self._running:
                self._release(request)
            if request.has_borrowed and not request.token_ids:
                self.pages.isolate(request)
                request.cached, request.got_nan = 0, False
                self._waiting.appendleft(request)
                served.remove(request)
            else:
                request.error, request.done = nan_error(self.runner.cache.dtype), True
        self.pages.forget()
        return served

    def _launch(self, previous: Launch | None, mix: bool) -> Launch | None:
        self._admit()
        decoding = [request for request in self._running if request.cached >= len(request.prompt)]
        if len(decoding) == len(self._running):
            return self.runner.decode(decoding, previous) if decoding else None

        if mix and not self.runner.mixes:  # decoding then takes turns with reading
            if decoding and not (previous and previous.decoded):
                return self.runner.decode(decoding, previous)
            mix = False

        requests = decoding if mix else []
        new = [1] * len(requests)
        budget = max(self._prefill_chunk - len(requests), 1)
        for request in self._running:
            self.pages.share(request)
            count = min(budget, min(len(request.prompt), request.capacity) - request.cached)
            if count > 0 and not self.pages.waits(request):
                requests.append(request)
                new.append(count)
                budget -= count
        launch = self.runner.extend(requests, new, previous)
        for request in requests:
            self.pages.share(request)
        return launch

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._max_batch:
            request = self._waiting[0]
            if not request.done:
                if not self.pages.take(request):
                    break
                self._running.append(request)
            self._waiting.popleft()

    def _retire(self) -> None:
        """Let go of the requests that need no further step. Their last token may still be in flight."""
        for request in [each for each in self._running if each.done or each.cached >= each.capacity]:
            self._release(request)
            request.done |= request.scoring
        while self._waiting and self._waiting[0].done:
            self._waiting.popleft()

    def _release(self, request: Request) -> None:
        self.pages.release(request)
        self.runner.release(request)
        self._running.remove(request)

    def _fail(self, error: BaseException, previous: Launch | None) -> None:
        launched = [
            request for launch in (previous, self._in_flight) if launch for request in launch.requests
        ]
        self._in_flight = None
        self.pages.forget()
        for request in self._running + launched:
            if not request.done:
                request.error, request.done = error, True
        self._retire()
