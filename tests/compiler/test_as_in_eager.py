"""What a trace would leave out, and eager does not: a function's cache, and an op's check on its values."""

import functools

import pytest
import torch
from torch import nn

import graphcomp
from tests.compiler.kit import DEVICE, assert_function, assert_same, graphed, rows

behind_a_cache = functools.partial(pytest.warns, graphcomp.GraphcompWarning, match="`functools` cache")


def draw(*_):
    return torch.randn(8, device=DEVICE)


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(1)])
def test_a_cached_function_runs_once_until_its_cache_is_cleared(cache):
    table = cache(draw)

    def function(x):
        return (x + 1) * table(x.shape[1])

    compiled = graphed(function)
    with behind_a_cache():
        for _ in range(2):
            assert_same(compiled, function, rows(3))
            assert table.cache_info().misses == 1
            table.cache_clear()


@pytest.mark.parametrize("kind", [lambda method: method, staticmethod, classmethod, property])
def test_a_cached_method_runs_once(kind):
    class Model(nn.Module):
        table = kind(functools.cache(draw))

        def forward(self, x):
            return x * (self.table if kind is property else self.table())

    model = Model()
    torch._dynamo.reset()
    with pytest.warns(graphcomp.GraphcompWarning, match="compiled in parts"):
        assert_same(graphed(lambda x: model(x)), model, rows(3))


def test_a_function_that_is_put_behind_a_cache_later_runs_once():
    table = draw

    def function(x):
        return x * table()

    compiled = graphed(function)
    compiled(rows(3))
    table = functools.cache(draw)
    with behind_a_cache():
        assert_same(compiled, function, rows(3))


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_what_transformers_caches_stays_in_the_trace():
    from transformers.models.esm.openfold_utils.rigid_utils import identity_trans

    def function(x):
        return x[:, :3] + identity_trans((1,), x.dtype, x.device, False)

    assert assert_function(function, (rows(3),), strict=True).traces == 1


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the process's use of the GPU")
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_one_hot_raises_for_a_class_out_of_range(compiler):
    compiled = graphed(lambda x: 2 * nn.functional.one_hot(x, 4), compiler=compiler, mode="none")
    assert compiled(torch.tensor([3, 0])).tolist() == [[0, 0, 0, 2], [2, 0, 0, 0]]
    for wrong in (4, -1):
        with pytest.raises(RuntimeError, match="one_hot"):
            compiled(torch.tensor([wrong, 0]))
