"""`graphcomp bench startup`: time whole processes up to their first two tokens, cold and warm."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from graphcomp._cli import common
from graphcomp._cli.bench import measure, sweep
from graphcomp._errors import GraphcompError

_WAYS: dict[str, dict[str, Any]] = {"eager": {"compiler": None, "mode": "none"}, "compiled": {}}

# Short, so that the child imports what a user's script would and nothing more.
_CHILD = """
import json, sys, time
settings = json.loads(sys.argv[1])
prompt, start = list(range(settings.pop("input_len"))), time.time()
import graphcomp.models
from graphcomp import _clock
_clock.seconds["import torch"] = time.time() - start
with _clock.phase("load the model"):
    engine = graphcomp.models.Engine.from_pretrained(settings.pop("model"), **settings)
with _clock.phase("run"):
    engine.generate([prompt], max_new_tokens=2, ignore_eos=True)
stats = engine.stats().values()
counts = {name: sum(getattr(part, name) for part in stats) for name in ("traces", "compiled")}
print(json.dumps({"finished": time.time(), "phases": _clock.seconds, **counts}))
"""


def startup(
    model: common.Model,
    input_len: Annotated[int, typer.Option(min=1, help="Tokens in the prompt.")] = 128,
    run_name: sweep.RunName = "default",
    result_filename: sweep.ResultFile = Path("result.jsonl"),
    device: common.Device = None,
    dtype: common.Dtype = None,
    dummy_weights: common.DummyWeights = False,
    cache_tokens: common.CacheTokens = None,
) -> None:
    """Show what compiling adds to a process's start: with every cache empty, and with only ours kept."""
    measure.append(result_filename)
    settings: dict[str, Any] = {"device": device, "dtype": dtype, "dummy_weights": dummy_weights}
    folder = common.fetch(model, **settings)  # so that no process is timed downloading
    settings |= {"model": str(folder), "input_len": input_len, "cache_tokens": cache_tokens}
    runs = {}
    for way, options in _WAYS.items():
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                with common.progress(f"Starting {way}, {state}"):
                    runs[way, state] = run = _start(settings | options, cache)
                row = {"benchmark": "startup", "run_name": run_name, "model": model, "input_len": input_len}
                measure.append(result_filename, row | {"mode": way, "cache": state} | run)

    table = common.table(["seconds"], [f"{way}, {state}" for way, state in runs])
    table.columns[0].no_wrap = True
    for name in dict.fromkeys(name for run in runs.values() for name in run["phases"]):
        table.add_row(
            name, *(f"{run['phases'][name]:.2f}" if name in run["phases"] else "" for run in runs.values())
        )
    table.add_section()
    table.add_row("whole process", *(f"{run['seconds']:.2f}" for run in runs.values()))
    added = [
        runs["compiled", state]["seconds"] - runs["eager", state]["seconds"] for state in ("cold", "warm")
    ]
    table.add_row("added by compiling", "", "", *(f"{seconds:.2f}" for seconds in added))
    table.add_row(
        "traces, pieces compiled", *(f"{run['traces']}, {run['compiled']}" for run in runs.values())
    )
    common.results.print(table)


def _start(settings: dict[str, Any], cache: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        others = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), scratch)
        command, start = [sys.executable, "-c", _CHILD, json.dumps(settings)], time.time()
        child = subprocess.run(
            command,
            env=os.environ | others | {"GRAPHCOMP_CACHE_DIR": cache},
            capture_output=True,
            text=True,
            check=False,
        )
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise GraphcompError(
            last_line.partition("GraphcompError: ")[2] or f"The timed process failed: {last_line}"
        )
    result: dict[str, Any] = json.loads(child.stdout.splitlines()[-1])
    return {"seconds": result.pop("finished") - start, **result}
