import pytest
import torch


@pytest.fixture(autouse=True)
def inference(empty_cache):
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def untimed_guards(monkeypatch):
    """To log a frame's guards' time, Dynamo flushes the CPU's caches. That takes longer than the frame."""
    monkeypatch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0, raising=False)


@pytest.fixture(params=["piecewise", "full"])
def mode(request):
    return request.param
