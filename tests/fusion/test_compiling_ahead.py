"""At a new size, every fused kernel starts to compile before the first of them is waited for."""

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp._codegen import binaries, fused_calls
from graphcomp.custom_ops._fusion.kernels import run
from tests.fusion.decoders import DEVICE, Decoder, Merged, inputs


@pytest.fixture
def launches(monkeypatch):
    """Each launch: whether it only starts a compilation, and what picks its binary."""
    seen, launch = [], run.launch

    def spy(kernel, grid, *args, **constants):
        is_ahead = getattr(binaries._ahead, "is_on", False)
        kinds = tuple(binaries._kind(arg, is_ahead) for arg in args)
        seen.append((is_ahead, (kernel, kinds, *constants.items())))
        if not is_ahead:
            launch(kernel, grid, *args, **constants)

    monkeypatch.setattr(run, "launch", spy)
    monkeypatch.setattr(fused_calls, "interpreted", lambda: False)
    return seen


def assert_all_started_first(launches):
    first = [is_ahead for is_ahead, _ in launches].index(False)
    started, launched = {key for _, key in launches[:first]}, {key for _, key in launches[first:]}
    assert len(launched) >= 4 and started == launched


@pytest.mark.slow
def test_a_step_at_a_new_size_starts_the_kernels_of_all_that_it_spans_first(launches):
    body = graphcomp.compile(Decoder(Merged, layers=1).to(DEVICE, torch.float16))
    head = graphcomp.compile(nn.Linear(64, 32).to(DEVICE, torch.float16))
    step = graphcomp.compile(
        lambda *args: head(body(*args)[:, :64].contiguous()), compiler=None, mode="piecewise"
    )
    step(*inputs(2, torch.float16))
    launches.clear()
    step(*inputs(16, torch.float16))
    assert_all_started_first(launches)
    assert graphcomp.stats(head).fused == 1

    graphcomp.reset(body)  # its pieces now come from the disk
    launches.clear()
    body(*inputs(32, torch.float16))
    assert_all_started_first(launches)
    assert graphcomp.stats(body).compiled == 0
