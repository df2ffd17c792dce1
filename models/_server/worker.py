"""The Engine's process: take requests between steps, and report each step's tokens in one message.

While there is work it never waits for the front end, and it handles no text. It ends with the front end.
"""

import contextlib
import gc
import itertools
import math
import multiprocessing
import os
import select
import signal
import socket
import threading
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from graphcomp._errors import GraphcompError
from graphcomp.models._engine.engine import Engine
from graphcomp.models._engine.request import Request, nan_error
from graphcomp.models._engine.settings import Settings
from graphcomp.models._server import wire


def main(connection: socket.socket, folder: Path, options: Mapping[str, Any]) -> None:
    # A terminal or a service manager signals both processes, and the front end needs this one to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Under the inherited "spawn", libraries' locks would be reported as leaked when this process is killed.
    multiprocessing.set_start_method(None, force=True)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        engine = Engine.from_pretrained(folder, **options)
        engine.warmup()
        engine.generate([[0]], max_new_tokens=2)  # loads the kernels that run outside the graphs
    except GraphcompError as error:
        connection.sendall(wire.pack("unusable", str(error)))
        return
    gc.collect()
    gc.freeze()  # a full collection would stall a hundred steps
    Worker(engine, connection).run()


def _end_with_parent() -> None:
    """The socket would tell too, but not in the middle of loading or of a step that hangs."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class Worker:
    def __init__(self, engine: Engine, connection: socket.socket) -> None:
        self._engine = engine
        self._scheduler = engine._scheduler
        self._connection = connection
        self._received, self._unsent = bytearray(), bytearray()
        self._requests: dict[int, Request] = {}
        self._reported: dict[Request, tuple[int, int]] = {}  # the key, and how many tokens were sent

    def run(self) -> None:
        """Serve until the front end closes the connection."""
        model = self._engine._model
        self._connection.setblocking(False)
        self._send("ready", self._engine.max_length, model.vocab_size, model.max_positions)
        with contextlib.suppress(ConnectionError):
            while self._exchange():
                if self._scheduler.busy:
                    self._step()

    def _send(self, *message: object) -> None:
        self._unsent += wire.pack(*message)

    def _exchange(self) -> bool:
        """Send what fits and act on what has come. Returns whether the front end is still there."""
        connection = self._connection
        if self._unsent:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: connection.send(self._unsent)]
        patience = 0 if self._scheduler.busy else None
        if not select.select([connection], [connection] if self._unsent else [], [], patience)[0]:
            return True
        self._received += (data := connection.recv(2**18))
        for message in wire.unpack(self._received):
            match message:
                case "submit", prompts, settings:
                    self._submit(prompts, settings)
                case "cancel", keys:
                    self._scheduler.cancel(*self._forget(keys))
                case ("stats",):
                    self._send("stats", self._stats())
        return bool(data)

    def _submit(self, prompts: list[tuple[list[int], list[int]]], settings: Settings) -> None:
        keys, requests = [key for keys, _ in prompts for key in keys], list[Request]()
        try:
            leaders = self._engine._requests([ids for _, ids in prompts], settings)
            for leader, (choices, _) in zip(leaders, prompts, strict=True):
                requests += [leader, *(leader.choice(index) for index in range(1, len(choices)))]
            self._scheduler.submit(*requests, model_may_have_changed=False)  # nothing here can reach it
        except GraphcompError as error:
            self._send("failed", keys, 400, str(error))
            return
        for key, request in zip(keys, requests, strict=True):
            self._requests[key], self._reported[request] = request, (key, 0)

    def _step(self) -> None:
        try:
            served = self._scheduler.step()
        except Exception as error:
            self._fail(error)
            return
        reported, news, scores = self._reported, [], []
        for request in served:
            key, count = reported[request]
            if request.settings.logprobs and request.error is None:
                scores.append((key, self._scores(request, count)))
            if request.error is None:
                news.append((key, request.token_ids[count:], request.finish_reason))
            else:  # its logits were NaN
                self._send("failed", [key], 500, str(request.error))
            if request.done:
                del reported[request], self._requests[key]
            else:
                reported[request] = key, len(request.token_ids)
        if scores:
            self._send("scores", scores)
        if news:
            self._send("tokens", news)

    def _scores(self, request: Request, start: int) -> list[wire.Score]:
        """Those of the tokens from `start` on. The prompt's come before the first."""
        likeliest: Any = request.likeliest or itertools.repeat(wire.NO_ALTERNATIVES)
        request.likeliest = []  # kept to the request's end, they would keep the garbage collector busy
        scores = list(zip(request.logprobs[start:], likeliest, strict=False))
        return self._prompt_scores(request) + scores if request.scores else scores

    def _prompt_scores(self, request: Request) -> list[wire.Score]:
        scores: list[wire.Score] = []
        for chosen, *columns in request.scores:
            rows = [column[:, : request.settings.top_logprobs].tolist() for column in columns]
            likeliest: Any = zip(*rows, strict=True) if rows else itertools.repeat(wire.NO_ALTERNATIVES)
            scores += zip(chosen.tolist(), likeliest, strict=False)
        request.scores = []
        if any(math.isnan(logprob) for logprob, _ in scores):
            request.error = nan_error(self._engine.dtype)
            self._scheduler.cancel(request)
            self._engine.clear_prefix_cache()
        return scores

    def _fail(self, error: Exception) -> None:
        traceback.print_exception(error)
        # A step that failed before it had any request would fail again for ever.
        keys = [key for key, request in self._requests.items() if request.done] or list(self._requests)
        self._scheduler.cancel(*self._forget(keys))
        self._send("failed", keys, 500, f"The request was in a step that ended with {error!r:.300}.")
        if self._engine.device.type == "cuda":
            torch.cuda.synchronize(self._engine.device)  # ends the process if the GPU is beyond use

    def _forget(self, keys: Iterable[int]) -> list[Request]:
        requests = [self._requests.pop(key) for key in keys if key in self._requests]
        for request in requests:
            del self._reported[request]
        return requests

    def _stats(self) -> dict[str, int]:
        cache, device, parts = self._scheduler.runner.cache, self._engine.device, self._engine.stats()
        counters = ("traces", "compiled", "graphs", "fallbacks")
        return {
            "requests": len(self._requests),
            "pages": cache.blocks,
            "free_pages": self._scheduler.pages.free_pages,
            **{name: sum(getattr(part, name) for part in parts.values()) for name in counters},
            "gpu_bytes": torch.cuda.memory_reserved(device) if device.type == "cuda" else 0,
        }
