"""Under graphs, results share memory with arguments, buffers and each other as they do in eager."""

import pytest
import torch
from torch import nn

import graphcomp
from tests.compiler.kit import DEVICE, graphed, rows, shift, through, twins

TRACED_OR_NOT = pytest.mark.parametrize(
    "options", [{}, {"compiler": None, "padding": "assume"}], ids=["traced", "untraced"]
)


def assert_same_sharing(compiled, eager, make):
    """Change each result in turn, and see that the same elements of all else change with it."""
    for tokens in (3, 3, 3, 2, 4, 3):
        outcomes = []
        for function in (compiled, eager):
            torch.manual_seed(tokens)
            x = make(tokens)
            results = function(x)
            for step, result in enumerate(results, 2):
                result.mul_(step)
            outcomes.append((x, results, [(each is x, each.is_contiguous()) for each in results]))
        torch.testing.assert_close(*outcomes)
    assert graphcomp.stats(compiled).replays >= 2


def of_an_argument(x):
    halves = x.unflatten(-1, (2, -1))
    return x.mul_(2), x[..., 1:3], x.detach(), x.transpose(-1, -2), through(shift, x), halves[..., 1, :]


def of_each_other(x):
    y, z = x * 2, through(shift, x)
    return y[..., ::2], y, y, z[..., :3], z[..., 2:], x + 1


@TRACED_OR_NOT
@pytest.mark.parametrize("function", [of_an_argument, of_each_other])
def test_views_share_memory(function, options):
    assert_same_sharing(graphed(function, mode="full", strict=True, **options), function, rows)


@TRACED_OR_NOT
@pytest.mark.parametrize("function", [of_an_argument, of_each_other])
def test_views_share_memory_when_tokens_are_not_outermost(function, options):
    compiled = graphed(function, dynamic={"x": 1}, strict=True, **options)
    assert_same_sharing(compiled, function, lambda tokens: torch.randn(2, tokens, 6, device=DEVICE))


def test_views_whose_length_is_no_multiple_of_the_token_count():
    def shifted(x):
        y = 2 * x
        return x[1:], y[1:], y[:-1], y[::2]

    compiled = graphed(shifted, padding="never")
    for _ in range(3):
        x = rows(5)
        torch.testing.assert_close(compiled(x), shifted(x))
    assert graphcomp.stats(compiled).replays


def test_parts_of_one_tensor_have_the_strides_of_an_eager_run():
    compiled = graphed(lambda x: (x * 2).chunk(2, -1), dynamic={"x": 1}, strict=True)
    for tokens in (3, 3, 3, 2):
        x = torch.randn(2, tokens, 6, device=DEVICE)
        torch.testing.assert_close(compiled(x), (x * 2).chunk(2, -1), check_stride=True)


@pytest.mark.parametrize("copy_outputs", [True, False])
def test_an_argument_may_itself_be_a_view(copy_outputs):
    def function(x):
        return x.mul_(2)[1], x[..., 1:3].mT

    compiled = graphed(function, dynamic={"x": 1}, copy_outputs=copy_outputs, strict=True)
    assert_same_sharing(compiled, function, lambda n: torch.randn(3, 9, 8, device=DEVICE)[1:, :n, 2:])


@TRACED_OR_NOT
def test_views_may_have_another_type_or_sign(options):
    def function(z):
        return torch.view_as_real(z), z.conj(), (y := z * 2), y.imag

    compiled = graphed(function, strict=True, **options)
    assert_same_sharing(compiled, function, lambda tokens: torch.complex(rows(tokens), rows(tokens)))


@TRACED_OR_NOT
def test_a_view_of_a_buffer_shares_its_memory(options):
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", rows(9))

        def forward(self, x):
            return x + self.table[: len(x)], self.table[: len(x), 2:], self.table

    model, eager = twins(Table(), strict=True, **options)
    assert_same_sharing(model, eager, rows)
    torch.testing.assert_close(model.table, eager.table)


def test_views_share_memory_through_inductor():
    def function(x):
        return x[:, 1:3], (y := x * 2), y[:, ::2]

    assert_same_sharing(graphed(function, compiler="inductor", strict=True), function, rows)


def test_the_last_row_is_the_last_real_one():
    def function(x):
        return x[-1], (y := x * 2), y[-1]

    assert_same_sharing(graphed(function, compiler=None, padding="assume"), function, rows)


@pytest.mark.parametrize("function", [of_an_argument, of_each_other])
def test_views_pass_through_a_graph_that_spans_a_compiled_callable(function):
    inner = graphed(function)
    assert_same_sharing(graphed(lambda x: inner(x), compiler=None, padding="assume"), function, rows)
