"""Shorten a cold start, by importing Dynamo while a model loads. A warm start never imports it."""

import contextlib
import importlib
import threading
from collections.abc import Iterator

from torch import nn

from graphcomp import _clock
from graphcomp._cache import facts
from graphcomp._cache.store import store_at
from graphcomp._compile.trace_cache import label_of
from graphcomp._options import Options


@contextlib.contextmanager
def importing_dynamo(module: nn.Module, options: Options) -> Iterator[None]:
    """Import it while `module`'s weights load, if no stored trace can be for that module.

    The block must import nothing large: two threads in one cycle of imports would see half-made modules.
    """
    label, known = label_of(type(module).__qualname__), facts.software() | facts.weights(module)
    if not options.compiler or store_at(options.cache_dir).may_have(label, known):
        yield
        return
    thread = threading.Thread(
        target=_clock.with_deep_stack(importlib.import_module),
        args=["graphcomp._splitting.build"],
        daemon=True,
    )
    with _clock.without_collection():
        thread.start()
        try:
            yield
        finally:
            with _clock.phase("import Dynamo"):
                thread.join()
