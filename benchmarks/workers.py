"""Run a benchmark's contenders in processes of their own.

As many as fit in memory load and compile side by side; then, with the others idle, each is timed alone. A
contender that fails costs only its own remaining results.
"""

import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch

from graphcomp.models._engine import memory

PROCESS_BYTES = 3 * 2**29  # a CUDA context, activations and graphs

Row = dict[str, Any]


class Job(Protocol):
    def memory(self) -> int: ...

    def prepare(self) -> Any:
        """Load and compile. The result's `rows()` does the timing."""


def results(jobs: Sequence[Job], device: torch.device, timeout: float) -> Iterator[tuple[Any, Row]]:
    """`timeout` is for a group to compile, and for one of them to be timed."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the processes already use the cores
    for wave in _waves(list(jobs), 0.97 * memory.available(device)):
        print(f"Compiling: {', '.join(map(str, wave))}", flush=True)
        yield from _run_wave(wave, timeout)


def _work(job: Job, parent: Connection) -> None:
    contender = job.prepare()
    parent.send("ready")
    parent.recv()
    for row in contender.rows():
        parent.send(row)
    parent.send(None)
    parent.poll(None)  # exiting now would disturb the next contender's turn


def _waves(jobs: list[Job], budget: float) -> list[list[Job]]:
    """Group the jobs so that each group fits in memory and has a core for each job."""
    groups: list[dict[int, int]] = []
    for index, job in enumerate(jobs):
        size, cores = job.memory(), os.cpu_count() or 1
        group = next(
            (each for each in groups if sum(each.values()) + size <= budget and len(each) < cores), None
        )
        if group is None:
            groups.append(group := {})
        group[index] = size
    return [[jobs[index] for index in group] for group in groups]


def _run_wave(jobs: list[Job], timeout: float) -> Iterator[tuple[Job, Row]]:
    context = multiprocessing.get_context("spawn")
    workers, ready = [], []
    try:
        for job in jobs:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(job, theirs), name=str(job))
            process.start()
            theirs.close()  # so that a dead worker reads as the end of its pipe
            workers.append((job, process, ours))

        deadline = time.monotonic() + timeout
        for job, process, pipe in workers:
            try:
                _receive(pipe, deadline)
                ready.append((job, process, pipe))
            except (EOFError, OSError) as error:
                process.kill()
                yield job, {"error": f"{type(error).__name__} while loading or compiling"}
        for job, process, pipe in ready:
            deadline = time.monotonic() + timeout
            try:
                pipe.send("your turn")
                while (row := _receive(pipe, deadline)) is not None:
                    yield job, row
            except (EOFError, OSError) as error:
                yield job, {"error": f"{type(error).__name__} while being timed"}
                process.kill()
    finally:
        for _, _, pipe in workers:
            pipe.close()
        for _, process, _ in workers:
            process.join(10)
            process.kill()


def _receive(pipe: Connection, deadline: float) -> Any:
    if not pipe.poll(max(deadline - time.monotonic(), 0)):
        raise TimeoutError
    return pipe.recv()
