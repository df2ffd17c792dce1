"""Code that asks whether two objects are the same gets today's answer."""

import itertools

import pytest
from torch import nn

import graphcomp
from tests.compiler.kit import DEVICE, assert_same, graphed, rows, twins


class Plain:
    pass


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)


@pytest.mark.parametrize("make", [object, Plain, lambda: nn.Parameter(rows(2))])
def test_an_argument_may_be_one_sentinel_or_another_or_none(make):
    first, second = make(), make()

    def function(x, given):
        return x + (given is first) + 2 * (given is second)

    compiled = graphed(function, strict=True)
    for given in (make(), first, second, make(), first):
        assert_same(compiled, function, rows(3), given)
    old, first = first, make()
    for given in (old, first):
        assert_same(compiled, function, rows(3), given)
    assert graphcomp.stats(compiled).traces == 3


def test_arguments_may_pair_up_in_any_way():
    def function(x, a, b, c):
        return x + (a is b) + 2 * (b is c) + 4 * (a is c)

    compiled = graphed(function, strict=True)
    for given in itertools.product((object(), object()), repeat=3):
        assert_same(compiled, function, rows(3), *given)


def test_a_layer_may_join_a_list_of_layers_to_skip():
    class Skipping(Pair):
        def forward(self, x):
            for layer in (self.a, self.b):
                x = x if layer in self.skip else layer(x)
            return x

    model = Skipping()
    model.skip = [nn.Linear(8, 8, device=DEVICE)]
    model, eager = twins(model, strict=True)
    for name in ("a", "b"):
        assert_same(model, eager, rows(3))
        for each in (model, eager):
            each.skip[0] = getattr(each, name)
    assert_same(model, eager, rows(3))


def test_what_is_tied_is_visited_once():
    class Visiting(Pair):
        def forward(self, x):
            for child in self.children():
                x = child(x)
            return x + sum(weight.sum() for weight in self.parameters())

    model, eager = twins(Visiting(), strict=True)
    for change in (
        lambda each: None,
        lambda each: setattr(each.b, "weight", each.a.weight),
        lambda each: setattr(each, "b", each.a),
    ):
        for each in (model, eager):
            change(each)
        assert_same(model, eager, rows(3))
