import pytest
import torch

from graphcomp._cli import common, gpu


@pytest.fixture(autouse=True)
def old_driver(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu, "_is_installed", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    common.check_gpu.cache_clear()
    yield
    common.check_gpu.cache_clear()


@pytest.mark.parametrize("command", [["generate", "./none", "hi"], ["serve", "./none"]], ids=str)
def test_a_command_says_why_it_cannot_use_the_gpu(run, command):
    warning = run(*command).err.splitlines()[0]

    assert "NVIDIA GPU that torch cannot use, so the model runs on the CPU" in warning
    assert warning.endswith("CUDA 13.0, and says: The NVIDIA driver on your system is too old")


def test_a_build_without_cuda_is_named(run, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)

    assert "built without CUDA" in run("generate", "./none", "hi").err


def test_whoever_chose_the_cpu_is_not_warned(run, monkeypatch):
    assert "GPU" not in run("generate", "./none", "hi", "--device", "cpu").err
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "GPU" not in run("generate", "./none", "hi").err
