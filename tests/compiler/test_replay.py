"""Buckets, modes, warm-up, and who owns what."""

import gc
import threading
import weakref

import pytest
import torch
from torch import Tensor, nn

import graphcomp
from graphcomp import GraphcompError, GraphcompWarning
from graphcomp._runtime.recorder import unowned
from tests.compiler.kit import (
    DEVICE,
    Stack,
    assert_function,
    assert_same,
    graphed,
    ids,
    rows,
    running_sum,
    seen,
    shift,
    through,
    twins,
)


def test_a_size_is_rehearsed_then_recorded_then_replayed(mode):
    model, eager = twins(mode=mode)
    counts = []
    for tokens in (3, 2, 4, 5, 9, 9):
        assert_same(model, eager, ids(tokens), calls=1)
        counts.append(graphcomp.stats(model).graphs)
    assert counts == [0, 1, 1, 1, 1, 1]
    assert graphcomp.stats(model).replays >= 1


def test_auto_uses_graphs_only_on_a_gpu():
    model, eager = twins(mode="auto")
    assert_same(model, eager, ids(3))
    assert graphcomp.stats(model).graphs == (DEVICE == "cuda")


def test_an_eager_op_sees_exactly_the_real_tokens_once_a_call():
    model = graphed(Stack(running_sum))
    seen.clear()
    for tokens in (3, 3, 2, 4, 1):
        model(ids(tokens))
    assert seen == [3, 3, 3, 3, 2, 2, 4, 4, 1, 1]


def test_an_eager_op_gets_dense_tensors_when_tokens_are_not_outermost():
    @graphcomp.split_op("replay::flat", mutates=["out"])
    def flat(x: Tensor, out: Tensor) -> None:
        out.view(-1).copy_(x.view(-1).cumsum(0))

    def function(x):
        columns = x.t().contiguous()
        out = torch.empty_like(columns)
        flat(columns, out)
        return out.t() + 1

    assert assert_function(function, (rows(3),), (rows(2),)).graphs == 1


@graphcomp.split_op("replay::by_strides", mutates=["q", "k"])
def by_strides(q: Tensor, k: Tensor, gain: Tensor, strides: list[int]) -> None:
    """Walks the rows of a batch of sequences as a kernel would."""
    assert [*q.stride(), *gain.stride()] == strides
    for each in (q, k):
        each.as_strided((each.shape[0] * each.shape[1], 4), (each.stride(1), 1)).mul_(gain.flatten(0, 1))
    k.add_(q.clone())


@pytest.mark.parametrize("starts", [(0, 4), (4, 2)], ids=["apart", "overlapping"])
def test_an_eager_op_gets_the_strides_and_the_sharing_of_an_eager_run(starts):
    def function(x):
        y = x * 2
        q, k = (y[..., start : start + 4] for start in starts)
        gain = x.cos()[..., 1:2].expand_as(q)
        by_strides(q, k, gain, [*q.stride(), *gain.stride()])
        return y

    calls = [(torch.randn(2, tokens, 8, device=DEVICE),) for tokens in (3, 2, 4)]
    assert assert_function(function, *calls, dynamic={"x": 1}, strict=True).graphs == 1


@graphcomp.split_op("replay::scale_and_sum", mutates=["part"], fake=lambda part, whole: whole)
def scale_and_sum(part: Tensor, whole: Tensor) -> Tensor:
    part.mul_(2)
    return whole.cumsum(0)


def test_an_eager_op_sees_its_own_write_through_another_argument():
    def function(x):
        y = x * 2
        return y + scale_and_sum(y[:, :4], y)

    assert assert_function(function, (rows(3),), (rows(2),), strict=True).graphs == 1


def test_memory_that_a_graph_holds_weakly_keeps_its_sharing_and_its_signs():
    z = torch.complex(rows(3), rows(3))
    values = [z, z[1:], z.conj(), z.conj().imag, rows(3)]
    held = unowned(values, DEVICE, keeps=None)
    torch.testing.assert_close(held, values)
    assert len({id(tensor.untyped_storage()) for tensor in held}) == 2
    assert held[0].untyped_storage() is not z.untyped_storage()


def test_an_op_may_keep_its_arguments():
    kept = []

    @graphcomp.split_op("replay::keep")
    def keep(x: Tensor) -> None:
        kept.append(x)

    compiled = graphed(lambda x: (keep(x + 1), x * 2)[1])
    inputs = [rows(3) for _ in range(5)]
    for x in inputs:
        compiled(x)
    torch.testing.assert_close(kept, [x + 1 for x in inputs])


def test_replay_is_bit_equal_to_the_same_code_uncaptured(mode):
    model, x = graphed(Stack(), compiler="inductor", mode=mode), ids(3)
    first, *later = (model(x) for _ in range(4))
    assert all(torch.equal(first, result) for result in later)


def test_full_mode_says_when_an_op_makes_it_piecewise():
    model, eager = twins(Stack(running_sum), mode="full")
    with pytest.warns(GraphcompWarning, match="kit::running_sum is not capturable") as warned:
        assert_same(model, eager, ids(3))
    assert len(warned) == 1
    with pytest.raises(GraphcompError, match="not capturable"):
        graphed(Stack(running_sum), mode="full", strict=True)(ids(3))


class Slots:
    """The hooks of an op that writes each token into a cache."""

    def __init__(self):
        self.slots, self.is_prepared = torch.zeros(8, dtype=torch.int64, device=DEVICE), False

    def key(self, context):
        return context.kind

    def prepare(self, context, padded_tokens):
        self.slots.fill_(-1)
        self.slots[: len(context.slots)] = context.slots


hooks = Slots()


@graphcomp.split_op("replay::store", capturable=hooks)
def store(x: Tensor) -> None:
    context = graphcomp.get_forward_context()
    slots = context.slots if context.kind is None else hooks.slots[: len(x)]
    context.cache[slots] = x * (2 if context.kind == "double" else 1)  # padding lands in the spare last row


def test_a_captured_op_is_prepared_and_keyed_by_its_kind_of_batch():
    compiled, cache = graphed(lambda x: (store(x + 1), x)[1], mode="full"), torch.zeros(21, 8, device=DEVICE)
    for kind in ("plain", "double", None) * 3:
        x, slots = rows(3), torch.randperm(20, device=DEVICE)[:3]
        expected = cache.index_put((slots,), (x + 1) * (2 if kind == "double" else 1))
        with graphcomp.forward_context(kind=kind, slots=slots, cache=cache):
            compiled(x)
        torch.testing.assert_close(cache[:20], expected[:20])
    assert graphcomp.stats(compiled).graphs == 3


def test_a_replaced_cache_in_the_context_gets_a_new_graph():
    compiled, slots = graphed(lambda x: (store(x + 1), x)[1], mode="full"), torch.arange(3, device=DEVICE)
    caches = [torch.zeros(21, 8, device=DEVICE) for _ in range(2)]
    for cache in caches:
        for _ in range(3):
            with graphcomp.forward_context(kind="plain", slots=slots, cache=cache):
                compiled(x := rows(3))
            torch.testing.assert_close(cache[:3], x + 1)
    assert graphcomp.stats(compiled).graphs == 2


def test_what_a_captured_op_reads_beside_its_arguments_is_followed():
    state = {"table": rows(1)}

    @graphcomp.split_op("replay::scaled", mutates=["out"], capturable=True)
    def scaled(x: Tensor, out: Tensor, layer: int) -> None:
        out.copy_(x * graphcomp.get_forward_context().settings["scale"] + state["table"])

    def function(x):
        return through(scaled, x) + 1

    compiled, old = graphed(function, mode="full"), []
    for scale in (1, 1, 2, 1):
        with graphcomp.forward_context(settings={"scale": scale}):
            assert_same(compiled, function, rows(3))
        old.append(state["table"])
        state["table"] = rows(1)
    assert graphcomp.stats(compiled).graphs == 4


def test_results_belong_to_the_caller(mode):
    def function(x):
        return through(shift, x) * 2

    compiled, x = graphed(function, mode=mode), rows(3)
    results, expected = [x], [x]
    for _ in range(5):
        results.append(compiled(results[-1]))
        expected.append(function(expected[-1]))
    torch.testing.assert_close(results, expected)


def test_without_copies_a_result_is_a_view_that_can_be_fed_back():
    compiled, x = graphed(lambda x: (x + 1, x[:, :4]), copy_outputs=False), rows(3)
    result = x
    for _ in range(5):
        result, _ = compiled(result)
    torch.testing.assert_close(result, x + 5)
    assert compiled(x)[0].data_ptr() == compiled(x)[0].data_ptr()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), device=DEVICE))

    def forward(self, x):
        self.calls += 1
        x.mul_(2)
        return through(running_sum, x + torch.rand_like(x) * 0) + self.calls


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_buffers_and_inputs_change_exactly_once_a_call(compiler):
    model, eager = twins(Counting(), compiler=compiler)
    for tokens in (3, 3, 3, 4, 20, 2):
        ours = rows(tokens)
        theirs = ours.clone()
        torch.testing.assert_close((model(ours), ours, model.calls), (eager(theirs), theirs, eager.calls))


def test_warmup_records_every_size_and_leaves_no_trace():
    model, eager = twins(Counting(), capture_sizes=(1, 4, 8))
    x = rows(3)
    before, random_state = x.clone(), torch.get_rng_state()
    seen.clear()

    graphcomp.warmup(model, (x,))

    assert graphcomp.stats(model).graphs == 3
    assert (model.calls, seen) == (0, [])
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), random_state)
    for tokens in (1, 3, 7):
        x = rows(tokens)
        torch.testing.assert_close(model(x.clone()), eager(x))
    assert (graphcomp.stats(model).graphs, graphcomp.stats(model).replays) == (3, 3)


def test_warmup_covers_both_sides_of_a_branch_on_size():
    compiled = graphed(lambda x: x * 2 if x.shape[0] > 4 else x + 1)
    graphcomp.warmup(compiled, (rows(2),))
    assert (graphcomp.stats(compiled).traces, graphcomp.stats(compiled).graphs) == (2, 2)


def test_warmup_skips_the_sizes_that_the_code_cannot_take():
    table = rows(6)
    compiled = graphed(lambda x: x + table[: x.shape[0]], strict=True)
    graphcomp.warmup(compiled, (rows(3),))
    assert graphcomp.stats(compiled).graphs == 1


@pytest.mark.filterwarnings("ignore:.*padding could change")
@pytest.mark.parametrize("count", [lambda x: x.shape[0], lambda x: 1], ids=["for each token", "for the call"])
def test_warmup_does_not_index_with_made_up_results(count):
    @graphcomp.split_op("replay::lengths", fake=lambda x: x.new_empty(count(x), dtype=torch.int64))
    def lengths(x: Tensor) -> Tensor:
        return torch.arange(1, count(x) + 1, device=x.device)

    def function(x):
        last = lengths(x) - 1
        return through(running_sum, x) + nn.functional.embedding(last, table)

    table, compiled = rows(8), graphed(function)
    graphcomp.warmup(compiled, (rows(3),))
    assert_same(compiled, function, rows(3))


def test_a_large_argument_is_used_in_place():
    def function(x, cache):
        cache[0] += 1
        return x + cache[0]

    compiled, cache, x = graphed(function), torch.zeros(100_000, 8, device=DEVICE), rows(3)
    for step in range(1, 5):
        torch.testing.assert_close(compiled(x, cache), x + step)
    assert graphcomp.stats(compiled).graphs == 1


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_replays_draw_new_random_numbers_and_a_seed_repeats_them(compiler):
    compiled, x = graphed(lambda x: x + torch.rand_like(x), compiler=compiler), rows(3)
    runs = []
    for _ in range(2):
        torch.manual_seed(7)
        runs.append([compiled(x) for _ in range(4)])
    torch.testing.assert_close(*runs)
    assert not torch.equal(runs[1][2], runs[1][3])


def test_inference_mode_and_no_grad_share_traces_and_graphs():
    model, eager = twins(Stack(running_sum))
    with torch.inference_mode():
        assert_same(model, eager, ids(3))
    assert_same(model, eager, ids(3))
    model(ids(3)).add_(1)
    assert (graphcomp.stats(model).traces, graphcomp.stats(model).graphs) == (1, 1)


def test_threads_get_their_own_results():
    @graphcomp.split_op("replay::offset", mutates=["out"])
    def offset(x: Tensor, out: Tensor, layer: int) -> None:
        out.copy_(x + graphcomp.get_forward_context().offset)

    model, eager = twins(Stack(offset))
    errors = []

    def work(number):
        try:
            with torch.no_grad(), graphcomp.forward_context(offset=number):
                for step in range(30):
                    assert_same(model, eager, torch.full((1 + step % 7,), number, device=DEVICE), calls=1)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors and graphcomp.stats(model).traces == 1


def test_ten_instances_of_a_class_each_get_their_own_result():
    for index in range(10):
        model, eager = twins(Stack(layers=1, bias=index % 2 == 0), strict=True)
        assert_same(model, eager, ids(3))


def test_a_deleted_model_is_freed(mode):
    model = graphed(Stack(), mode=mode)
    for _ in range(3):
        model(ids(3))
    weight = weakref.ref(model.embedding.weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None


def test_an_error_in_an_op_leaves_the_model_usable():
    @graphcomp.split_op("replay::fussy", mutates=["out"])
    def fussy(x: Tensor, out: Tensor, layer: int) -> None:
        if len(x) == 2:
            raise ValueError("two")
        out.copy_(x)

    model, eager = twins(Stack(fussy))
    for _ in range(4):
        with pytest.raises(ValueError, match="two"):
            model(ids(2))
        assert_same(model, eager, ids(3), calls=1)


def test_an_op_that_starts_to_keep_its_arguments_is_told_once():
    kept = []

    @graphcomp.split_op("replay::keep_later")
    def keep(x: Tensor) -> None:
        if graphcomp.get_forward_context().keep:
            kept.append(x[0])

    compiled = graphed(lambda x: (keep(x), x * 2)[1])
    with graphcomp.forward_context(keep=False):
        for _ in range(4):
            compiled(rows(3))
    with graphcomp.forward_context(keep=True):
        with pytest.raises(GraphcompError, match="replay::keep_later kept an argument"):
            compiled(rows(3))
        inputs = [rows(3) for _ in range(3)]
        for x in inputs:
            compiled(x)
    torch.testing.assert_close(kept[1:], [x[0] for x in inputs])


def test_what_an_op_writes_into_the_context_is_seen_or_named():
    @graphcomp.split_op("replay::publish")
    def publish(x: Tensor) -> None:
        buffer = graphcomp.get_forward_context().buffer
        buffer.copy_(x[0] if buffer.dim() == 1 else x)

    def function(x):
        publish(x + 1)
        return x + graphcomp.get_forward_context().buffer

    compiled = graphed(function)
    with graphcomp.forward_context(buffer=rows(1)[0]):
        for _ in range(4):
            torch.testing.assert_close(compiled(x := rows(3)), x + x[0] + 1)
    with (
        graphcomp.forward_context(buffer=rows(3)),
        pytest.raises(GraphcompError, match="name it in `mutates`"),
    ):
        compiled(rows(3))
