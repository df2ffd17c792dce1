"""Any write to a weight changes its checksum, also one that would cancel in a plain sum."""

import pytest
import torch

from graphcomp.models._engine.fingerprint import checksums_with_torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["torch", "kernel"])
def checksums(request, monkeypatch):
    if request.param == "torch":
        return checksums_with_torch
    kernel = pytest.importorskip("graphcomp.models._engine.fingerprint_kernel")
    if DEVICE.type == "cpu":  # the interpreter runs one program at a time
        monkeypatch.setattr(kernel, "_SPLITS", 2)
    return kernel.checksums_with_kernel


def test_every_write_is_noticed(checksums):
    torch.manual_seed(0)
    rows = 4096 if DEVICE.type == "cuda" else 24
    weight, odd = (torch.randn(shape, device=DEVICE).bfloat16() for shape in ((rows, 1024), 7))
    writes = {
        "the last bit of one value": lambda: weight.view(torch.int16)[-1, -1].bitwise_xor_(1),
        "the sign at the top of an even number of words": lambda: weight[:, 3].neg_(),
        "two rows swapped": lambda: weight[:2].copy_(weight[:2].flip(0)),
        "two halves swapped": lambda: weight.copy_(weight.roll(rows // 2, 0)),
        "past the last whole word": lambda: odd[-1].neg_(),
    }

    def take():
        return checksums([weight.untyped_storage(), odd.untyped_storage()], weight.device)

    assert torch.equal(take(), take())
    for name, write in writes.items():
        before = take()
        write()
        assert not torch.equal(take(), before), name
