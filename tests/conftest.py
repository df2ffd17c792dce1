"""With no GPU, Triton kernels run in the interpreter and tests marked `gpu` are skipped."""

import gc
import importlib.util
import os
import warnings
import weakref
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.interpreter import use_interpreter

HAS_GPU = torch.cuda.is_available()
QUICK = 3  # so many tests at the top of each file are marked `quick`, each in its first case

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=500, derandomize=False)
settings.load_profile("quick")

if not HAS_GPU and importlib.util.find_spec("triton"):
    use_interpreter()


# Tracing and Triton's interpreter make millions of short-lived objects.
gc.set_threshold(100_000)

# With these, every test would run uncompiled, or trace afresh.
for name in ("GRAPHCOMP_DISABLE", "GRAPHCOMP_DUMP"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither use nor fill the user's compile cache. They share one of their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHCOMP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """For tests that count traces and compiled pieces."""
    monkeypatch.setenv("GRAPHCOMP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Spare the garbage collector the millions of objects that libraries and earlier files have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_unseen_fallback(monkeypatch):
    """A fallback warns, and warnings are errors. This fails a test in which that error would not arrive."""
    from graphcomp import GraphcompWarning  # not above, where Triton must not be imported yet
    from graphcomp._runtime.counters import Counters

    warn, count_variant, seen, raised = Counters.warn, Counters.count_variant, weakref.WeakSet(), []

    def warn_in_each_test(counters, reason):
        if counters not in seen:  # a shared model may have given its one warning in an earlier test
            seen.add(counters)
            counters._warned.clear()
        try:
            warn(counters, reason)
        except GraphcompWarning as error:  # which a thread, a server or an `except` may swallow
            raised.append(str(error))
            raise

    def count_aloud(counters, variant, was_stored):
        """After a graph break, a call says nothing more, even if a piece does not compile."""
        before = counters.fallbacks
        count_variant(counters, variant, was_stored)
        if variant.failure and counters.fallbacks == before:
            raised.append(str(variant.failure))

    monkeypatch.setattr(Counters, "warn", warn_in_each_test)
    monkeypatch.setattr(Counters, "count_variant", count_aloud)
    warnings.filterwarnings(
        "error", ".*compiling a piece failed", GraphcompWarning
    )  # whatever else is ignored
    yield
    assert not raised, "The test took a slower path that it does not expect."


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    chosen = defaultdict(set)
    for item in items:
        marks, names = {mark.name for mark in item.iter_markers()}, chosen[item.path]
        if "gpu" in marks and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if marks.isdisjoint(("gpu", "hub", "slow")) and item.originalname not in names and len(names) < QUICK:
            names.add(item.originalname)
            item.add_marker(pytest.mark.quick)
