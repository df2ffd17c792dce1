"""Servers for tests. Each listens on a free port of the loopback interface."""

import asyncio
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from graphcomp.models._server import run, worker

EAGER = ["--device", "cpu", "--compiler", "none", "--mode", "none"]
PATIENCE = 120


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events(response):
    """The events of a stream, which must be framed exactly and end with [DONE]."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *parts, done, rest = response.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(part.startswith("data: ") for part in parts)
    return [json.loads(part.removeprefix("data: ")) for part in parts]


class Address:
    def __init__(self, url):
        self.url = url

    def send(self, path, body=None, headers=None):
        """The connection, with a request on its way."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def stream(self, path, body):
        with contextlib.closing(self.send(path, {**body, "stream": True})) as connection:
            return events(connection.getresponse())

    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def is_idle(self):
        stats = self.ask("/stats")[1]
        return stats["requests"] == 0 and stats["free_pages"] == stats["pages"]


@contextlib.contextmanager
def in_thread(context):
    """Enter an asynchronous context in an event loop of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result(PATIENCE)
    finally:
        asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result(PATIENCE)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def around(engine, folder, *, name="tiny", max_requests=64, api_key=None):
    """Both halves of a server as threads, so that a test can reach into the Engine."""
    ours, theirs = socket.socketpair()
    thread = threading.Thread(target=worker.Worker(engine, theirs).run, daemon=True)
    thread.start()
    with ours, theirs, run.bind("127.0.0.1", 0) as listener:
        options = {"name": name, "max_requests": max_requests, "api_key": api_key}
        with in_thread(run.front_end(listener, ours, folder, **options)) as running:
            yield Address(running.url)
        thread.join()


@contextlib.contextmanager
def command(model, *flags):
    """`graphcomp serve`, in a process group of its own as under a shell."""
    with subprocess.Popen(
        [sys.executable, "-m", "graphcomp", "serve", str(model), "--port", "0", *map(str, flags)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            ready = process.stdout.readline()
            assert ready.startswith("Ready at http://127.0.0.1:"), process.stderr.read()
            yield process, Address(ready.split()[-1])
        finally:
            process.kill()
