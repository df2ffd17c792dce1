"""What `/metrics` reports. A request is counted when it ends, so a step pays nothing for it."""

import contextlib
import time
from collections.abc import Iterator

from graphcomp.models._extras import require
from graphcomp.models._server.link import PromptOutput, Refusal

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]
_GAUGES = {
    "requests": "Choices that are running or waiting.",
    "pages": "Pages of the KV cache.",
    "free_pages": "Pages that a new request could have.",
    "gpu_bytes": "GPU memory that torch has reserved.",
}


class Metrics:
    def __init__(self) -> None:
        self._library = library = require("prometheus_client", "serve")
        self._registry = library.CollectorRegistry()  # its own, since a process may have several servers
        ours = {"namespace": "graphcomp", "registry": self._registry}
        self._gauges = {name: library.Gauge(name, text, **ours) for name, text in _GAUGES.items()}
        self._read = library.Counter("prompt_tokens", "Tokens of prompts that got an answer.", **ours)
        self._written = library.Counter("completion_tokens", "Tokens generated.", **ours)
        self._ended = library.Counter("choices", "Choices that have ended.", ["finish_reason"], **ours)
        self._first, self._last = (
            library.Histogram(
                name, f"From a request's arrival to its {which} token.", buckets=_SECONDS, **ours
            )
            for name, which in (("time_to_first_token_seconds", "first"), ("request_seconds", "last"))
        )

    def first_token(self, arrival: float) -> None:
        self._first.observe(time.monotonic() - arrival)

    @contextlib.contextmanager
    def counting(self, outputs: list[PromptOutput], n: int, arrival: float) -> Iterator[None]:
        """Count a request, however the block that runs it ends."""
        otherwise = "cancelled"
        try:
            yield
            self._last.observe(time.monotonic() - arrival)
        except Refusal:
            otherwise = "error"
            raise
        finally:
            self._read.inc(sum(output.prompt_tokens for output in outputs[::n] if output.token_ids))
            self._written.inc(sum(output.count for output in outputs))
            for output in outputs:
                self._ended.labels(output.finish_reason or otherwise).inc()

    def page(self, stats: dict[str, int]) -> tuple[bytes, str]:
        """The body and its media type."""
        for name, gauge in self._gauges.items():
            gauge.set(stats[name])
        return self._library.generate_latest(self._registry), self._library.CONTENT_TYPE_LATEST
