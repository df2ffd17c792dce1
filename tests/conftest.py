"""With no GPU, Triton kernels run in the interpreter and tests marked `gpu` are skipped."""

import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()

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


def mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    patch_tensor, splat = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_splat

    def create_splat(self, result_type, scalar):
        """A comparison keeps its operands' type, so it spreads as integers. Triton 3.9 refuses that mask."""
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return splat(self, result_type, scalar)

    def patch(tensor, scope):
        """Triton 3.6 calls int() on a one-element array in `range(bound)`, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_splat = patch, create_splat


if not HAS_GPU and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    mend_interpreter()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither use nor fill the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRAPHCOMP_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """For tests that count traces and compiled pieces."""
    monkeypatch.setenv("GRAPHCOMP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitize: a few kernel tests, quick enough for compute-sanitizer")


def pytest_collection_modifyitems(items):
    if not HAS_GPU:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
