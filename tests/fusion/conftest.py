import pytest
import torch

from graphcomp._codegen import compile


@pytest.fixture(autouse=True)
def inference(empty_cache):
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def fusion_alone(monkeypatch):
    """On a CPU, run what is not fused op by op: Inductor's C++ would take most of a test's time."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(compile, "_is_all_fused", lambda *args: True)
