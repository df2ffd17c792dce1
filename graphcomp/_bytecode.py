"""Give Dynamo and Inductor bytecode on all cores, where their installer left none, as uv does by default.

Otherwise a cold start has Python compile 30 MB of source on one core. Only the process's exit waits for the
workers: an import takes the bytecode if it is there by then, and compiles the source if not.
"""

import contextlib
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_WORKERS = range(3, 16)  # fewer would not get ahead of the imports
# In the order in which they are imported.
_FOLDERS = (
    *("sympy", "mpmath", "torch/_dynamo", "triton", "torch/distributed", "torch/onnx"),
    *("torch/_functorch", "networkx", "torch/_inductor", "jinja2"),
)
_INDUCTOR = "torch._inductor.compile_fx"
_starting = threading.Lock()


@contextlib.contextmanager
def ahead() -> Iterator[None]:
    """Around code that may import the compilers, and no more: a scratch folder hides all other bytecode."""
    with _starting:
        scratch, usual = _start(), sys.pycache_prefix
    if scratch is None or usual == scratch.name:
        yield
        return
    sys.pycache_prefix = scratch.name
    try:
        yield
    finally:
        sys.pycache_prefix = usual


@functools.cache
def _start() -> tempfile.TemporaryDirectory[str] | None:
    """Start the workers. They write to the folder returned, if Python may not write where it would."""
    # In a frozen or embedding program, `sys.executable` would start that program again.
    is_python = Path(sys.executable or "").name.startswith("python") and not hasattr(sys, "frozen")
    if sys.platform != "linux" or not is_python or _INDUCTOR in sys.modules:
        return None
    count = min(len(os.sched_getaffinity(0)) - 1, _WORKERS[-1])
    sample = next(_sources("torch/_dynamo", "convert_frame.py"), None)
    if count not in _WORKERS or not sample or os.path.exists(importlib.util.cache_from_source(sample)):
        return None
    may_write = not sys.dont_write_bytecode and os.access(sys.pycache_prefix or sample, os.W_OK)
    try:
        scratch = None if may_write else tempfile.TemporaryDirectory(prefix="graphcomp-bytecode-")
    except OSError:
        return None
    prefix = scratch.name if scratch else sys.pycache_prefix or ""
    command = [sys.executable, "-I", "-S", f"-Xpycache_prefix={prefix}", "-m", "compileall", "-i", "-"]
    command += ["-o", str(sys.flags.optimize)]
    files = [file for folder in _FOLDERS for file in _sources(folder, "*.py")]
    workers = ThreadPoolExecutor(count, "graphcomp")
    for first in range(count):
        workers.submit(
            subprocess.run, command, input="\n".join(files[first::count]), capture_output=True, text=True
        )
    workers.shutdown(wait=False)
    return scratch


def _sources(folder: str, pattern: str) -> Iterator[str]:
    package, _, inner = folder.partition("/")
    if (spec := importlib.util.find_spec(package)) and spec.origin:
        files = Path(spec.origin).parent.joinpath(inner).rglob(pattern)
        yield from (str(file) for file in files if file.parent.name != "tests")
