"""Where the GPU's time goes, for the benchmarks' `--profile`.

The kernels of a dependent-launch chain overlap, so each is charged from the end of the one before.
"""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from graphcomp._cli.bench.measure import Generate

STEPS = 4
SHOWN = 16


def of_call(call: Callable[[], object]) -> list[str]:
    return _costliest(_timeline(call), 1)


def of_step(generate: Generate) -> list[str]:
    """A decode step: what a longer call launches beyond a call for one token."""
    prompt, whole = _timeline(lambda: generate(1)), _timeline(lambda: generate(1 + STEPS))
    return _costliest({name: times[len(prompt[name]) :] for name, times in whole.items()}, STEPS)


def _timeline(call: Callable[[], object]) -> dict[str, list[float]]:
    """Each launch's microseconds, by its kernel's name, grid, block and shared memory."""
    with torch.profiler.profile() as profile:
        call()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    times, last = defaultdict(list), 0.0
    for event in sorted(kernels, key=lambda each: each["ts"] + each["dur"]):
        start, last = max(last, event["ts"]), event["ts"] + event["dur"]
        launch = (event["args"].get(key) for key in ("grid", "block", "shared memory"))
        times[" ".join(map(str, (event["name"][:40], *launch)))].append(last - start)
    return times


def _costliest(timeline: dict[str, list[float]], count: int) -> list[str]:
    return [
        f"{sum(times) / count:8.1f} us = {len(times) / count:g} x {statistics.fmean(times):.1f}  {name}"
        for name, times in sorted(timeline.items(), key=lambda item: -sum(item[1]))[:SHOWN]
        if times
    ]
