"""Tracing once, cutting at split ops, and what may cross a cut."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import Tensor

import graphcomp
from graphcomp import GraphcompError
from tests.compiler.kit import (
    Stack,
    assert_function,
    assert_same,
    graphed,
    ids,
    rows,
    running_sum,
    seen,
    through,
    twins,
)


@graphcomp.split_op("pieces::two", fake=lambda x: (torch.empty_like(x), x.new_empty(x.shape[1:])))
def two(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.flip(0), x.sum(0)


@graphcomp.split_op("pieces::several", fake=lambda xs, count: [torch.empty_like(x) for x in xs])
def several(xs: list[Tensor], count: int) -> list[Tensor]:
    return [x.cumsum(0) / count for x in xs]


@pytest.mark.parametrize("order", [(1, 5, 3, 20, 8), (20, 1, 2)])
def test_one_trace_and_three_pieces_serve_every_token_count(order):
    model, eager = twins(Stack(running_sum, layers=5), compiler="inductor")
    for tokens in order:
        assert_same(model, eager, ids(tokens))

    stats = graphcomp.stats(model)
    assert (stats.traces, stats.pieces, stats.compiled, stats.fallbacks) == (1, 6, 3, 0)


def test_ten_times_the_layers_compile_no_more_pieces():
    model, eager = twins(Stack(layers=30))
    assert_same(model, eager, ids(3))
    assert graphcomp.stats(model).compiled == 3


def test_results_and_sizes_cross_cuts():
    def function(x):
        shape, (top, where) = x.shape, x.max(1)
        parts = x.split(4, 1)
        flipped, total = two(x)
        a, b = several([flipped, parts[1]], x.shape[0])
        return (a + total).view(shape), torch.cat([b, *parts], 1), top * where, shape[0] * 2

    stats = assert_function(function, (rows(3),), (rows(4),), (rows(2),))
    assert (stats.traces, stats.graphs) == (1, 1)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_write_through_a_view_reaches_its_base(compiler):
    def function(x):
        out = x * 2
        running_sum(x[:, :4], out[:, 4:], 1)
        return out + 1

    assert_function(function, (rows(3),), (rows(6),), compiler=compiler)


def test_a_piece_that_changes_one_of_two_aliases_is_right():
    def function(x):
        y = x + 1
        view = y[:, :4]
        z = through(running_sum, x)
        view.mul_(3)
        return y + z

    assert_function(function, (rows(3),), compiler="inductor")


@pytest.mark.slow
def test_a_write_stays_after_the_library_kernel_that_reads_what_was_there():
    def step(x, rows, places, state):
        result = (x @ x.mT).tanh() @ state[0] @ state[1].mT
        state[0][:, places], state[1][:, places] = rows, -rows
        return result

    args, state = (torch.randn(4, 24, 8), torch.randn(4, 1, 16), torch.tensor([3])), torch.randn(2, 4, 24, 16)
    expected = step(*args, state.clone())

    torch.testing.assert_close(graphcomp.compile(step, dynamic={}, fusion=False)(*args, state), expected)


def test_allocations_between_ops_are_no_piece():
    stats = assert_function(lambda x: through(running_sum, through(running_sum, x + 1)) * 2, (rows(3),))
    assert stats.pieces == 2


def test_an_autocast_region_may_span_a_cut():
    def function(x, weight):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = through(running_sum, x @ weight) @ weight
        return y, x @ weight

    assert_function(function, (rows(3), rows(8)))


def test_another_librarys_op_is_cut_at_by_name():
    library = torch.library.Library("theirs", "FRAGMENT")
    library.define("attend(Tensor x, Tensor(a!) out) -> ()")
    library.impl(
        "attend", lambda x, out: (seen.append(len(x)), out.copy_(x.mean(0)))[0], "CompositeExplicitAutograd"
    )
    library.impl("attend", lambda x, out: None, "Meta")

    def function(x):
        out = torch.empty_like(x)
        torch.ops.theirs.attend(x + 1, out)
        return out * x

    seen.clear()
    stats = assert_function(function, (rows(3),), split_ops=["theirs::attend"])
    assert (stats.pieces, stats.graphs, set(seen)) == (2, 1, {3})


def test_a_fake_that_lies_is_named():
    @graphcomp.split_op("pieces::liar", fake=lambda x: torch.empty_like(x))
    def liar(x: Tensor) -> Tensor:
        return x.double()

    for mode in ("none", "piecewise"):
        with pytest.raises(GraphcompError, match=r"pieces::liar returned .*float64.* its fake promised"):
            graphed(lambda x: liar(x) + 1, mode=mode)(rows(3))


def test_an_op_may_return_other_strides_than_its_fake():
    @graphcomp.split_op("pieces::columns", fake=lambda x: torch.empty_like(x))
    def columns(x: Tensor) -> Tensor:
        return x.t().contiguous().t()

    assert_function(lambda x: columns(x).view(-1, 2, 4) + 1, (rows(3),), mode="none")


STEPS = {
    "add": lambda a, b: a + b,
    "scale in place": lambda a, b: (a + 0).mul_(b),
    "view": lambda a, b: a.view(b.shape),
    "halves": lambda a, b: torch.cat([a.chunk(2, 1)[1], b.chunk(2, 1)[0]], 1),
    "size": lambda a, b: a + b.new_ones(a.shape[0], 1),
    "cut": lambda a, b: through(running_sum, a),
    "cut into": lambda a, b: (running_sum(a + 1, b, 1), b)[1],
    "cut with two results": lambda a, b: sum(two(a)),
    "cut with a list": lambda a, b: several([a, b], a.shape[0])[1],
}


@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8
    )
)
def test_any_graph_computes_the_same_when_cut(steps):
    def function(x):
        values = [x * 0.5]
        for name, first, second in steps:
            values.append(STEPS[name](values[first % len(values)], values[second % len(values)]))
        return values

    assert assert_function(function, (rows(3),), (rows(1),)).traces <= 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion leaves a GPU unusable")
def test_an_assertion_with_no_message_is_kept():
    def checked(x):
        torch._assert_async((x > 0).all())
        return x + 1

    compiled = graphcomp.compile(checked)
    assert compiled(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(-torch.ones(3))


def test_large_products_on_a_cpu_match_eager_for_one_row_and_for_several():
    weights = torch.randn(512, 320), torch.randn(300, 512), torch.randn(300, 448)

    def chain(x):  # of these, only the first is shared among threads
        return x @ weights[0].T @ weights[1].T @ weights[2] / 1000

    compiled = graphcomp.compile(chain, fusion=False)
    for x in (torch.randn(1, 320), torch.randn(3, 320)):
        torch.testing.assert_close(compiled(x), chain(x), rtol=1e-4, atol=1e-4)


@graphcomp.split_op("pieces::add", fake=lambda x, y: torch.empty_like(x))
def add(x: Tensor, y: Tensor) -> Tensor:
    return x.cumsum(0) + y.squeeze(1)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_equal_stretches_each_view_their_own_slice_of_a_tensor(compiler):
    def function(x):
        gate, *slices = torch.cat([x, x.sin(), x.cos(), x.tanh()], 1).chunk(4, 1)
        x = through(running_sum, x)
        for each in slices:
            x = add(x * gate, each.unsqueeze(1))
        return x

    assert_function(function, (rows(3),), (rows(5),), compiler=compiler, strict=True)


def test_arguments_that_were_slices_of_one_tensor_may_lie_anywhere():
    def function(q, k):
        return add(q * 2, k.unsqueeze(1))

    calls = rows(3, 16).split(8, 1), rows(3, 16).split(8, 1)[::-1], (rows(5, 16)[:, :8], rows(5, 16)[:, 8:])
    assert assert_function(function, *calls, strict=True).traces == 1


def test_a_stretch_that_got_one_tensor_twice_does_not_stand_for_one_with_two():
    def function(x):
        first, second = torch.cat([x, x.sin()], 1).chunk(2, 1)
        x = add(x, x)
        same = first.to(first.dtype)
        for other in (add(x, x), same, second):
            x = add(x * first - other, x)
        return x

    assert_function(function, (rows(3),), strict=True)


def test_an_op_gets_the_types_that_it_declares():
    got = []

    @graphcomp.split_op("pieces::typed")
    def typed(x: Tensor, window: list[int], scale: float, count: float, *, device: torch.device) -> None:
        got.append(repr((window, scale, count, device)))

    def function(x):
        typed(x, (-1, len(x)), 2, len(x), device="cpu")
        return x + 1

    assert_function(function, (rows(3),), strict=True)
    assert set(got) == {repr(([-1, 3], 2.0, 3.0, torch.device("cpu")))} and len(got) == 6


def test_an_op_may_take_rows_of_no_width():
    assert_function(lambda x, y: torch.cat([x, through(running_sum, y)], 1), (rows(3), rows(3, 0)))


def test_a_fake_may_give_one_tensor_for_two_results():
    @graphcomp.split_op("pieces::pair", fake=lambda x: (torch.empty_like(x),) * 2)
    def pair(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.sin(), x.cos()

    assert_function(lambda x: torch.sub(*pair(x)), (rows(3),), strict=True)
