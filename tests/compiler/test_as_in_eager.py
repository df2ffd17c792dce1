"""What a trace would leave out, and eager does not: a function's cache, and an op's check on its values."""

import functools
import itertools

import pytest
import torch
from torch import nn

import graphcomp
from tests.compiler.kit import DEVICE, assert_function, assert_same, graphed, rows, shift, through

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


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the process's use of the GPU")
def test_other_checks_on_values_are_kept_on_several_threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    table, square = torch.randn(4, 64), torch.randn(4, 4)

    def function(embedded, selected, gathered, added, copied, classes, p):
        return (
            nn.functional.layer_norm(nn.functional.embedding(embedded, table), [64]),
            table.index_select(0, selected).sum(),
            table.gather(0, gathered[:, None]),
            table.index_add(0, added, table[added]),
            table.index_copy(0, copied, table[copied]),
            nn.functional.cross_entropy(square[classes % 4], classes),
            nn.functional.binary_cross_entropy(p, p, reduction="none"),
        )

    compiled = graphed(function, compiler="inductor", mode="none")
    right = [*(torch.tensor([3, 0]) for _ in range(6)), torch.rand(2)]
    for place, step in itertools.product(range(len(right)), (-1, 1)):
        wrong = [each + step * (at == place) for at, each in enumerate(right)]
        with pytest.raises((IndexError, RuntimeError)) as eagers:
            function(*wrong)
        with pytest.raises(eagers.type):
            compiled(*wrong)
    right[5][0] = -100  # which the loss ignores
    torch.testing.assert_close(compiled(*right), function(*right))


@pytest.mark.parametrize("classes", [lambda x: (x[:, 0] > 0).long(), lambda x: through(shift, x).argmax(-1)])
def test_a_checked_op_is_still_padded(classes):
    def function(x):
        return nn.functional.one_hot(classes(x), 8) * x

    compiled = graphed(function, strict=True, capture_sizes=(8,))
    for tokens in (5, 6, 7):
        x = rows(tokens)
        torch.testing.assert_close(compiled(x), function(x))
    assert graphcomp.stats(compiled).graphs == 1


def test_a_users_cache_around_a_torch_function_is_honoured():
    noise = functools.cache(torch.randn)

    def function(x):
        return x + noise(8).to(x.device)

    with pytest.warns(graphcomp.GraphcompWarning):
        assert_same(graphed(function, mode="none"), function, rows(3))
