"""A trace that uses a module's `id()` is stored only if the address itself cannot matter."""

import pytest
import torch
from torch import nn

import graphcomp
from tests.compiler.kit import graphed, rows

pytestmark = pytest.mark.usefixtures("empty_cache")


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.table = nn.Identity(), nn.Identity(), {}


class OwnTable(Pair):
    def forward(self, x):
        scales = dict(self.table)
        scales[id(self.first)] = 2
        return x * scales.get(id(self.second), 3)


class Arithmetic(Pair):
    def forward(self, x):
        return x * (id(self.first) % 1009)


@torch.no_grad()
def traces(model):
    x = rows(3)
    torch.testing.assert_close(model(x), type(model).forward(model, x))
    return graphcomp.stats(model).traces


def test_ids_that_are_only_keys_serve_other_modules_that_are_alike():
    models = [graphed(OwnTable()) for _ in range(3)]
    models[2].second = models[2].first
    assert list(map(traces, models)) == [1, 0, 1]


def test_a_module_is_noticed_when_it_is_in_a_table_that_was_filled_earlier():
    model, listed = graphed(OwnTable()), nn.Identity()
    unlisted, model.table = model.second, {id(listed): 5}
    assert traces(model) == 1
    model.second = listed
    assert traces(model) == 2
    model.second = unlisted
    assert traces(model) == 2


def test_an_address_that_is_used_as_a_number_is_not_stored():
    models = [graphed(Arithmetic()) for _ in range(2)]
    assert list(map(traces, models)) == [1, 1]
    assert "only this process knows" in graphcomp.stats(models[0]).misses[0]
