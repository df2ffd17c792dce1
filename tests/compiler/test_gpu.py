"""Faults that only real CUDA graphs show."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor, nn

import graphcomp
from graphcomp import GraphcompError, GraphcompWarning
from graphcomp._compile.backend import backend
from tests.compiler.kit import (
    Stack,
    assert_function,
    assert_same,
    graphed,
    ids,
    rows,
    running_sum,
    through,
    twins,
)

pytestmark = pytest.mark.gpu


@graphcomp.split_op("gpu::reads", mutates=["out"], capturable=True)
def reads(x: Tensor, out: Tensor, layer: int) -> None:
    out.copy_(x * x[0, 0].item())


@graphcomp.split_op("gpu::waits", mutates=["out"], capturable=True)
def waits(x: Tensor, out: Tensor, layer: int) -> None:
    torch.cuda.current_stream().synchronize()  # which no dispatch mode sees, so CUDA gives up on the capture
    out.copy_(x)


@graphcomp.split_op("gpu::greedy", mutates=["out"], capturable=True)
def greedy(x: Tensor, out: Tensor, layer: int) -> None:
    x.new_empty(1 << 40 if torch.cuda.is_current_stream_capturing() else 1)
    out.copy_(x)


@pytest.mark.parametrize(
    ("op", "words"), [(reads, "values on the host"), (waits, "capturing failed"), (greedy, "out of memory")]
)
def test_a_broken_capture_names_its_line_and_leaves_the_process_usable(op, words):
    def function(x):
        return through(op, x + 1) * 2

    with pytest.warns(GraphcompWarning, match=rf"test_gpu.py:\d+: .*{words}") as warned:
        assert_function(function, (rows(3),), (rows(3),), mode="full")
    assert len([each for each in warned if each.category is GraphcompWarning]) == 1
    with pytest.raises(GraphcompError, match=words):
        assert_function(function, (rows(3),), mode="full", strict=True)

    model, eager = twins(mode="full")
    assert_same(model, eager, ids(3))
    assert graphcomp.stats(model).graphs == 1 and torch.rand(2, device="cuda").isfinite().all()


def test_a_busy_capture_stream_does_not_change_a_replays_random_numbers():
    streams = []

    @graphcomp.split_op("gpu::slow", mutates=["out"], capturable=True)
    def slow(x: Tensor, out: Tensor, layer: int) -> None:
        if torch.cuda.is_current_stream_capturing():
            streams.append(torch.cuda.current_stream())
        torch.cuda._sleep(400_000_000)
        out.copy_(x)

    compiled = graphed(lambda x: through(slow, x) + torch.rand_like(x), mode="full")
    small, large = rows(3), rows(7)
    for x in (small, small, large):
        compiled(x)
    runs = []
    for _ in range(2):  # the first records `large`
        torch.manual_seed(7)
        rows(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(200_000_000)  # so that what a capture queues there lands inside the replay
        runs.append(compiled(large))
    torch.testing.assert_close(*runs)
    assert graphcomp.stats(compiled).graphs == 2


def test_a_tensor_on_the_host_is_never_baked_in():
    with pytest.warns(GraphcompWarning, match=r"test_gpu.py:\d+: .*uses a tensor on cpu"):
        assert_function(lambda x, scale: x * scale, *((rows(3), torch.tensor(float(n))) for n in range(3)))
    assert assert_function(lambda x: x * torch.tensor(2.0), (rows(3),), strict=True).graphs == 1


def test_what_is_made_on_the_host_from_sizes_alone_is_made_in_the_graph():
    def function(x):
        scales = torch.tensor([1.0, 2.0]).repeat(4)
        scales[2:4] = torch.arange(2)
        return x * scales.to(x.device) + x[torch.arange(len(x)), x.argmax(1)][:, None]

    assert assert_function(function, (rows(5),), (rows(6),), (rows(7),), strict=True).graphs == 1
    for kept in (lambda x: (x * 2, torch.arange(8)), lambda x: x + torch.rand(8).floor().to(x.device)):
        with pytest.warns(GraphcompWarning, match="uses a tensor on cpu"):
            assert_function(kept, (rows(3),))


def test_calls_on_side_streams_wait_for_each_other(mode):
    model, eager = twins(mode=mode)
    streams, inputs = [torch.cuda.Stream() for _ in range(2)], [ids(3) for _ in range(12)]
    assert_same(model, eager, inputs[0])
    torch.cuda.synchronize()
    results = []
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index % 2]):
            torch.cuda._sleep(2_000_000 * (index % 2))
            results.append(model(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, [eager(x) for x in inputs], rtol=1e-4, atol=1e-4)


def test_someone_elses_capture_can_hold_our_call():
    model, eager = twins(mode="auto", compiler="inductor")
    x, graph = ids(3), torch.cuda.CUDAGraph()
    assert_same(model, eager, x)
    with torch.cuda.graph(graph):
        result = model(x)
    x.copy_(ids(3))
    graph.replay()
    torch.testing.assert_close(result, eager(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("in_another_thread", [False, True])
def test_a_model_that_is_collected_during_someone_elses_capture_does_not_end_it(in_another_thread):
    def collect():
        models.clear()
        gc.collect()

    models, x, graph = list(twins(mode="auto")), ids(3), torch.cuda.CUDAGraph()
    for _ in range(3):
        assert_same(*models, x)
    assert graphcomp.stats(models[0]).graphs
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        thread.submit(collect).result() if in_another_thread else collect()
        doubled = x * 2
    graph.replay()
    assert torch.equal(doubled, x * 2)


def test_memory_that_a_captured_op_reads_is_not_read_after_it_is_freed():
    class Tables:
        current = rows(1)

    @graphcomp.split_op("gpu::looks_up", mutates=["out"], capturable=True)
    def looks_up(x: Tensor, out: Tensor, layer: int) -> None:
        torch.add(x, Tables.current, out=out)

    def function(x):
        return through(looks_up, x) * 2

    compiled = graphed(function, mode="full")
    for _ in range(2):
        assert_same(compiled, function, rows(3))
        Tables.current = rows(1)


def test_the_pool_does_not_grow_with_buckets_or_layers():
    class Wide(nn.Module):
        def forward(self, x):
            for _ in range(20):
                x = through(running_sum, x.repeat(1, 8)).view(len(x), 8, -1).mean(1)
            return x

    model = graphed(Wide(), capture_sizes=range(64, 1025, 64))
    model(rows(2000, 1024))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    graphcomp.warmup(model, (rows(1, 1024),))
    torch.cuda.empty_cache()
    one_activation = 1024 * 8 * 1024 * 4
    assert graphcomp.stats(model).graphs == 16 and torch.cuda.memory_reserved() - before < 10 * one_activation


def test_building_and_deleting_models_frees_their_pools():
    used = []
    for _ in range(5):
        model = graphed(Stack(running_sum))
        for _ in range(3):
            model(ids(3))
        del model
        gc.collect()
        torch.cuda.empty_cache()
        used.append(torch.cuda.memory_reserved())
    assert used[-1] <= used[1]


def test_a_model_deleted_under_torch_compile_frees_its_pool():
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def use_a_model():
        layers = nn.Sequential(nn.Linear(8, 1 << 16), nn.ReLU(), nn.Linear(1 << 16, 8)).cuda()
        model = torch.compile(layers, backend=backend, options={"compiler": "eager"})
        assert_same(model, layers, rows(1024), calls=4)
        return reserved()

    torch.compiler.reset()
    for _ in range(2):  # the second model records into a new pool
        assert use_a_model() - reserved() >= 1024 * (1 << 16) * 4


def test_an_argument_that_an_op_kept_outlives_the_model():
    kept = []

    @graphcomp.split_op("gpu::keep_later")
    def keep(x: Tensor) -> None:
        kept.append(x if len(kept) == 3 else None)

    compiled, x = graphed(lambda x: (keep(x), x * 2)[1]), rows(4)
    with pytest.raises(GraphcompError, match="kept an argument"):
        for _ in range(4):
            compiled(x)
    graphcomp.reset(compiled)
    gc.collect()
    others = [torch.zeros_like(x) for _ in range(10_000)]  # which take whatever has been freed
    assert torch.equal(kept[3], x) and kept[3].data_ptr() not in map(Tensor.data_ptr, others)


def test_a_view_of_a_result_outlives_the_model():
    compiled, x = graphed(lambda x: x + 1, copy_outputs=False), rows(3)
    result = [compiled(x) for _ in range(3)][-1]
    graphcomp.reset(compiled)
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(result, x + 1)
