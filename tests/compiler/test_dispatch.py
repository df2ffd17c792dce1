"""Calls of different structure, and calls that cannot be compiled whole."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import graphcomp
from graphcomp import GraphcompError, GraphcompWarning
from tests.compiler.kit import (
    DEVICE,
    Stack,
    assert_function,
    assert_same,
    graphed,
    ids,
    rows,
    running_sum,
    shift,
    through,
    twins,
)

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    scale: float = 1.0


@pytest.mark.parametrize("flip", [False, True])
def test_an_optional_tensor_may_come_and_go(flip):
    calls = [(rows(3), None), (rows(3), rows(3))][:: -1 if flip else 1]
    assert assert_function(lambda x, extra: x + 1 if extra is None else x * extra, *calls, *calls).traces == 2


def test_python_numbers_are_told_apart_even_when_equal():
    x = torch.arange(3, device=DEVICE)
    assert_function(lambda x, n: x * n, *((x, n) for n in (1, 1.0, True, 2, 0.5)))
    assert_function(lambda x, n: 1 / (x * n), (x + 1, 0.0), (x + 1, -0.0))


def test_dtypes_other_dimensions_and_ranks_may_change():
    calls = rows(3), rows(3).double(), rows(3, 5), rows(3, 6), rows(2, 7), rows(3)[:, 0], rows(3)
    stats = assert_function(lambda x: x.exp(), *((x,) for x in calls))
    assert stats.traces <= 5 and "float64" in stats.retraces[0]


@pytest.mark.filterwarnings("ignore:.*rows share memory")
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_strides_are_followed(compiler):
    def function(x):
        return x * (2 if x.is_contiguous() else 3)

    calls = rows(3), rows(6)[::2], rows(3, 17)[:, 1:9], rows(8, 3).t(), rows(1).expand(3, 8), rows(4)[1:]
    assert_function(function, *((x,) for x in calls), compiler=compiler)


@pytest.mark.parametrize("order", [(1, 0, 3), (0, 3, 1), (3, 1, 0)])
def test_sizes_zero_and_one_work_in_any_order(order):
    model, eager = twins()
    for tokens in order:
        assert_same(model, eager, ids(tokens))
    assert graphcomp.stats(model).traces == 1
    assert_function(lambda x: (x + 1).squeeze(), *((rows(tokens),) for tokens in order))
    assert_function(lambda x, y: x + y, *((rows(tokens), rows(1)) for tokens in order))


@pytest.mark.parametrize("order", [(1, 3, 2), (3, 1, 2)])
def test_a_trace_for_one_token_alone_is_no_fallback(order):
    def function(x, cos):
        q, v = x.chunk(2, 1)
        return through(shift, q.contiguous() * cos + v).reshape(len(x), -1)  # one row is contiguous already

    assert assert_function(function, *((rows(n), rows(n, 4)) for n in order), strict=True).traces == 2


@pytest.mark.parametrize(
    "of", [lambda x: x.shape, lambda x: x.size(), lambda x: {"sizes": [x.shape, *x.shape, x.t().stride()]}]
)
def test_a_shape_in_the_result_is_that_of_each_call(of):
    compiled = graphed(lambda x, y: (x * 2, of(x), of(y)), strict=True)
    for tokens in (3, 5, 2, 3, 3):
        x, y = rows(tokens), rows(tokens + 1)
        assert compiled(x, y)[1:] == (of(x), of(y))


@pytest.mark.filterwarnings("ignore:.*(compiled in parts|needs its own)")
@pytest.mark.parametrize("of", [slice, range, lambda n: {n: 1}, lambda n: f"{n:,} tokens", lambda n: {n}])
def test_what_the_result_makes_of_a_size_is_made_for_each_call(of):
    compiled = graphed(lambda x: (x * 2, of(x.shape[0])))
    for tokens in (3, 5, 2):
        assert compiled(rows(tokens))[1] == of(tokens)


@pytest.mark.parametrize(
    "found",
    [
        lambda x: 1 in x.shape,
        lambda x: 2 not in [x.size(0), 7],
        lambda x: (3, 8) in [x.shape],
        lambda x: None in (x, x + 1),
        lambda x: ... in (x, ...),
        lambda x: "a" in [x, "a"],
    ],
)
def test_a_search_among_sizes_finds_the_token_count(found):
    def function(x):
        return -x if found(x) else x + 1

    compiled = graphed(function, strict=True)
    for tokens in (3, 2, 1, 5, 3):
        assert_same(compiled, function, rows(tokens))


def test_a_text_of_a_tensor_is_made_for_each_call():
    def function(x):
        return x * 2, f"first {(x + 1)[:, 0]}"

    compiled = graphed(function)
    with pytest.warns(graphcomp.GraphcompWarning, match="returns a formatted string"):
        for x in (rows(3), rows(3), rows(2)):
            assert compiled(x)[1] == function(x)[1]


def test_nested_arguments_and_results_keep_their_types():
    def function(batch, pair, label):
        y = batch["box"].value * batch["box"].scale + pair.second[0]
        return {"box": Box(y, 2.0), "rest": [Pair(y, pair.first), None, label, y.shape]}

    compiled = graphed(function)
    for tokens, scale, label in ((3, 1.0, "a"), (2, 1.0, "a"), (4, 1.0, "a"), (3, 3.0, "a"), (3, 3.0, "b")):
        args = {"box": Box(rows(tokens), scale)}, Pair(rows(tokens), [rows(tokens)]), label
        result, expected = compiled(*args), function(*args)
        torch.testing.assert_close(result["box"].value, expected["box"].value)
        assert (type(result["box"]), result["box"].scale, result["rest"][1:]) == (
            Box,
            2.0,
            expected["rest"][1:],
        )
        assert result["rest"][0].first is result["box"].value and result["rest"][0].second is args[1].first
    assert graphcomp.stats(compiled).traces == 3


def test_batch_and_length_may_vary_apart():
    calls = [
        (torch.randn(batch, length, 8, device=DEVICE),) for batch, length in ((2, 2), (3, 5), (1, 1), (4, 5))
    ]
    stats = assert_function(
        lambda x: x.cumsum(1), *calls, dynamic={"x": {0: "batch", 1: "length"}}, strict=True
    )
    assert (stats.traces, stats.graphs) == (1, 3)


def test_autocast_is_honoured():
    model, eager = twins()
    assert_same(model, eager, ids(3))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(model.blocks[0].up, eager.blocks[0].up, rows(3))
        linear = graphed(nn.Linear(8, 8, device=DEVICE))
        assert {linear(rows(3)).dtype for _ in range(3)} == {torch.bfloat16}
    assert linear(rows(3)).dtype == torch.float32


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_arguments_may_start_to_share_memory(compiler):
    def function(a, b):
        a.add_(1)
        return a * b

    compiled = graphed(function, compiler=compiler)
    for make in [lambda x: (x[:3].clone(), x[1:].clone())] * 3 + [
        lambda x: (x[:3], x[1:]),
        lambda x: (x, x),
    ] * 3:
        ours = rows(4)
        theirs = ours.clone()
        torch.testing.assert_close((compiled(*make(ours)), ours), (function(*make(theirs)), theirs))


def test_retracing_is_bounded_and_says_why():
    compiled, x = graphed(lambda x, n: x * n), rows(3)
    with pytest.warns(GraphcompWarning, match=r"traced 16 times.* n was 15, and is now 16") as warned:
        for n in range(25):
            torch.testing.assert_close(compiled(x, n), x * n)
    assert len(warned) == 1 and graphcomp.stats(compiled).traces == 16


def test_a_trace_for_each_token_count_is_reported():
    def function(x):
        return torch.stack([row * 2 for row in x])

    compiled = graphed(function, padding="never")
    for tokens in (2, 3):  # which may be special cases
        assert_same(compiled, function, rows(tokens))
    with pytest.warns(
        GraphcompWarning, match="Each size needs its own trace.*fixes dimension 0 of"
    ) as warned:
        for tokens in (4, 5):
            assert_same(compiled, function, rows(tokens))
    assert len(warned) == 1 and graphcomp.stats(compiled).fallbacks == 2


def test_gradients_come_from_the_uncompiled_path_with_one_warning():
    model, eager = twins(Stack(running_sum))
    x = ids(3)
    assert_same(model, eager, x)
    with torch.enable_grad(), pytest.warns(GraphcompWarning, match="gradients are needed") as warned:
        for each in (model, model, eager, eager):
            each(x).square().sum().backward()
    assert len(warned) == 1
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])


def test_autograd_notices_what_compiled_code_overwrites():
    weight, x = rows(3).requires_grad_(), rows(3)
    with torch.enable_grad():
        loss = (weight * x).sum()
    graphed(lambda x: x.mul_(2) + 1, compiler="inductor", mode="none")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def with_item(x):
    y = through(running_sum, x * 2)
    return y * y.sum().item()  # breaks


def with_mask(x):
    return through(running_sum, x)[x[:, 0] > 0] + 1  # breaks


def with_branch(x):
    y = through(running_sum, x * 2)
    if y.sum() > 0:  # breaks
        return y + 1
    return y - 1


def line_that_breaks(function):
    import inspect

    source, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(source) if "# breaks" in line)


@pytest.mark.parametrize("function", [with_item, with_mask, with_branch])
def test_a_graph_break_works_with_one_warning_or_raises_if_strict(function):
    where = f"test_dispatch.py:{line_that_breaks(function)}:"
    with pytest.warns(GraphcompWarning, match=where) as warned:
        stats = assert_function(function, (rows(3),), (rows(4),), (rows(3),))
    assert len(warned) == 1 and stats.pieces > 0
    with pytest.raises(GraphcompError, match=where):
        graphed(function, strict=True)(rows(3))


def test_python_side_effects_happen_once_a_call():
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(8))
            self.log = []

        def forward(self, x):
            self.total = self.total + x[0]
            self.log.append("called")
            return x + self.total

    model, eager = twins(Tally(), padding="never")
    with pytest.warns(GraphcompWarning, match="it changes self") as warned:
        assert_same(model, eager, rows(3), calls=5)
    assert len(warned) == 1 and model.log == eager.log


def test_a_wrong_call_raises_what_eager_would_and_spoils_nothing():
    linear = nn.Linear(8, 8, device=DEVICE)
    compiled = graphed(lambda x: linear(x))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compiled(rows(3, 5))
    assert_same(compiled, linear, rows(3))
    assert graphcomp.stats(compiled).graphs == 1


def test_a_mode_that_must_see_every_op_does():
    from torch.utils.flop_counter import FlopCounterMode

    model, x = graphed(nn.Linear(8, 8, device=DEVICE)), rows(3)
    for _ in range(3):
        model(x)
    with FlopCounterMode(display=False) as counter, pytest.warns(GraphcompWarning, match="must see every op"):
        model(x)
    assert counter.get_total_flops() == 2 * 3 * 8 * 8


def test_a_lazily_negated_view_is_not_taken_for_a_plain_one():
    z = torch.complex(rows(3), rows(3))
    compiled = graphed(lambda x: x + 1, compiler="inductor", mode="none")
    torch.testing.assert_close(compiled(z.imag), z.imag + 1)
    with pytest.warns(GraphcompWarning, match="only plain tensors"):
        torch.testing.assert_close(compiled(z.conj().imag), 1 - z.imag)


def test_a_table_that_is_built_on_first_use_costs_one_eager_call():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(8.0, device=x.device)
            return x + self.table

    model, eager = twins(Lazy())
    assert_same(model, eager, rows(3), calls=4)
    assert (graphcomp.stats(model).graphs, graphcomp.stats(model).fallbacks) == (1, 0)


def test_an_op_that_changes_a_number_which_was_traced_is_named():
    @graphcomp.split_op("dispatch::count")
    def count(x: torch.Tensor) -> None:
        graphcomp.get_forward_context().layer += 1

    compiled = graphed(lambda x: (count(x), x * graphcomp.get_forward_context().layer)[1])
    for _ in range(2):
        with graphcomp.forward_context(layer=1), pytest.raises(GraphcompError, match=r"context\.layer was 1"):
            compiled(rows(3))


def test_an_op_left_out_of_split_ops_still_sees_its_context_and_a_misspelt_one_is_named():
    @torch.library.custom_op("dispatch::forgotten", mutates_args=())
    def forgotten(x: torch.Tensor) -> torch.Tensor:
        return x * graphcomp.get_forward_context().scale

    forgotten.register_fake(torch.empty_like)
    compiled = graphed(lambda x: forgotten(x) + 1, padding="never")
    for scale in (2, 3):
        with graphcomp.forward_context(scale=scale):
            assert_same(compiled, lambda x: forgotten(x) + 1, rows(3))
    assert graphcomp.stats(compiled).graphs == 2
    with pytest.raises(GraphcompError, match="dispatch::forgoten, but no such op"):
        graphed(lambda x: x + 1, split_ops=["dispatch::forgoten"])(rows(3))


@pytest.mark.parametrize("compiler", ["eager", None])
def test_a_name_in_split_ops_that_cuts_nothing_is_reported(compiler):
    def function(x):
        return torch.ops.aten.sin.default(x).softmax(1)

    with pytest.raises(GraphcompError, match="aten::softmax, but that cuts nothing"):
        assert_function(function, (rows(3),), compiler=compiler, split_ops=["aten::softmax"], strict=True)
    with pytest.warns(GraphcompWarning, match="aten::softmax, but that cuts nothing") as warned:
        names = ["aten::sin", "aten::softmax"]
        assert_function(function, (rows(3),), compiler=compiler, split_ops=names, strict=True)
    assert len(warned) == 1


def test_forward_mode_gradients_come_from_the_uncompiled_path():
    compiled, x = graphed(lambda x: x.sin()), rows(3)
    assert_same(compiled, torch.sin, x)
    with forward_ad.dual_level(), pytest.warns(GraphcompWarning, match="must see every op"):
        result = compiled(forward_ad.make_dual(x, torch.ones_like(x)))
        torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, x.cos())


def test_a_crash_in_dynamo_costs_one_warning_and_repeats_no_side_effect(monkeypatch):
    from torch._dynamo.output_graph import OutputGraph

    def crash(*args, **kwargs):
        raise LookupError("a fault of its own")

    def function(x):
        count.add_(1)
        return x + 1

    monkeypatch.setattr(OutputGraph, "compile_subgraph", crash)
    count, compiled, x = torch.zeros(1, device=DEVICE), graphed(function), rows(3)
    with pytest.warns(GraphcompWarning, match="a fault of its own") as warned:
        assert_same(compiled, lambda x: x + 1, x)
    assert (len(warned), count.item()) == (1, 3)
    with pytest.raises(GraphcompError, match="a fault of its own"):
        graphed(function, strict=True)(x)


def test_a_result_is_rebuilt_without_running_its_classes_again():
    class Doubling(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value * 2)

    class Two(tuple):
        def __new__(cls, a, b):
            return super().__new__(cls, (a, b))

    class Slotted:
        __slots__ = ("slot",)

    class Mixed(Slotted):
        pass

    def function(x):
        doubling, mixed = Doubling(), Mixed()
        doubling["a"], mixed.slot, mixed.other = x + 1, x + 2, x + 3
        return doubling, Two(x + 4, x + 5), mixed

    def opened(function):
        return lambda x: [(one["a"], *two, mixed.slot, mixed.other) for one, two, mixed in [function(x)]]

    assert_same(opened(graphed(function, strict=True)), opened(function), rows(3))
