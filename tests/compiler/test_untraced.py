"""Graphs for code that is never traced."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp import GraphcompError, GraphcompWarning
from tests.compiler.kit import (
    Stack,
    assert_function,
    assert_same,
    graphed,
    ids,
    rows,
    running_sum,
    seen,
    twins,
)


def test_graphs_have_exact_sizes_unless_the_caller_vouches_for_padding():
    for padding, graphs in (("auto", 2), ("assume", 1)):
        model, eager = twins(Stack(running_sum), compiler=None, padding=padding)
        for tokens in (3, 2):
            seen.clear()
            assert_same(model, eager, ids(tokens), calls=4)
            assert set(seen) == {tokens} and len(seen) == 16
        assert (graphcomp.stats(model).traces, graphcomp.stats(model).graphs) == (0, graphs)


def test_python_arguments_and_context_fields_pick_the_graph():
    def function(x, scale):
        return {"y": x * scale + graphcomp.get_forward_context().offset}

    compiled = graphed(function, compiler=None)
    for scale, offset in ((1, 0), (2, 0), (2, 5), (2, rows(1)), (2, rows(1))):
        with graphcomp.forward_context(offset=offset):
            assert_same(compiled, function, rows(3), scale, calls=4)


def test_an_argument_is_changed_once_a_call():
    compiled, x = graphed(lambda x: x.add_(1) * 2, compiler=None, padding="assume"), rows(3)
    start = x.clone()
    for _ in range(5):
        compiled(x)
    torch.testing.assert_close(x, start + 5)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: x * x.sum().item(),
        lambda x: x * sum(x[0].tolist()),
        lambda x: x[x > 0].sum() + x,
    ],
)
def test_reading_a_value_on_the_host_is_noticed(function, grad_mode):
    with grad_mode():
        with pytest.warns(GraphcompWarning, match=r"test_untraced.py:\d+: .*values on the host"):
            assert_function(function, (rows(3).abs(),), (-rows(3).abs(),), compiler=None)
        with pytest.raises(GraphcompError, match="values on the host"):
            assert_function(function, (rows(3),), compiler=None, strict=True)


def test_code_that_changes_its_own_attributes_is_not_replayed():
    class Ticking(nn.Module):
        def __init__(self):
            super().__init__()
            self.ticks = 0

        def forward(self, x):
            self.ticks += 1
            return x + self.ticks

    model, eager = twins(Ticking(), compiler=None)
    with pytest.warns(GraphcompWarning, match="self.ticks was"):
        assert_same(model, eager, rows(3), calls=6)


def test_settings_that_a_module_holds_in_other_objects_are_watched():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.config, self.terms, self.act = SimpleNamespace(scale=2), [1], torch.sin

        def forward(self, x):
            return self.act(x) * self.config.scale + sum(self.terms)

    model, eager = twins(Scaled(), compiler=None)
    for change in (
        lambda module: None,
        lambda module: setattr(module.config, "scale", 3),
        lambda module: module.terms.__setitem__(0, 5),
        lambda module: module.terms.append(7),
        lambda module: setattr(module, "act", torch.cos),
    ):
        change(model), change(eager)
        assert_same(model, eager, rows(3), calls=4)
    assert graphcomp.stats(model).graphs == 5


def test_a_callable_that_is_first_traced_inside_adds_only_what_it_reads_to_the_key():
    def scaled(x):
        return x * graphcomp.get_forward_context().scale

    inner = graphcomp.compile(scaled, compiler="eager")
    outer = graphcomp.compile(lambda x: inner(x) + 1, compiler=None, mode="full")

    for unread, scale in enumerate([2] * 4 + [3] * 3):
        with torch.no_grad(), graphcomp.forward_context(scale=scale, unread=unread):
            assert outer(torch.ones(1)).item() == scale + 1

    assert graphcomp.stats(outer).graphs == 2


def test_a_tensor_whose_bytes_are_not_its_values_gets_no_graph():
    x = torch.complex(rows(3), rows(3))
    with pytest.warns(GraphcompWarning, match="Pass plain tensors"):
        assert_function(lambda x: x * 2, (x,), (x.conj(),), compiler=None)
