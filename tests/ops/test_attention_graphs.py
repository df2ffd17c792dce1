"""What only a GPU shows: real graphs, overlapping kernels, and caches too large for 32-bit offsets."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from attention_rig import HOOKS, Rig

from graphcomp import GraphcompError
from graphcomp.custom_ops import Attention, Batch, TritonBackend

pytestmark = pytest.mark.gpu


def make_rig(blocks=400, **settings):
    layer = Attention(0, 32, 8, 128, **settings)
    return Rig(TritonBackend, layer, blocks=blocks, block_size=64, dtype=torch.bfloat16)


def capture(rig, batch, qkv):
    graph = torch.cuda.CUDAGraph()
    with rig.context(batch) as context:
        HOOKS.prepare(context, len(qkv))
        with torch.cuda.graph(graph):
            output = rig.layer(*qkv.split(rig.widths, 1))
    return graph, output


def replay(rig, graph, batch, rows):
    with rig.context(batch) as context:
        HOOKS.prepare(context, rows)
        graph.replay()


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(
    ("rows", "batches"),
    [
        (4, [[(0, 1)], [(9000, 1), (3, 1), (300, 1), (2000, 1)], [(256, 1)], [(20_000, 1)]]),
        (64, [[(0, 1)], [(5 * n, 1) for n in range(64)], [(9000, 1)] + [(70, 1)] * 40]),
        (640, [[(0, 2)], [(0, 640)], [(9000, 1), (900, 300), (7, 1)], [(n % 60, 3) for n in range(200)]]),
    ],
    ids=["few", "many", "mixed"],
)
def test_one_graph_serves_every_batch_of_its_kind(rows, batches, window):
    rig = make_rig(window=window)
    first = rig.batch(batches[0])
    qkv = rig.inputs(first, rows)
    graph, output = capture(rig, first, qkv)
    for requests in batches:
        batch = rig.batch(requests)
        qkv.copy_(rig.inputs(batch, rows))
        expected, pages = rig.expect(batch, qkv)
        replay(rig, graph, batch, rows)
        rig.assert_output(output, expected)
        rig.assert_pages(pages)
        assert torch.equal(output[: batch.tokens], rig.run(batch, qkv, padded=True)[: batch.tokens])


def test_replays_are_bit_identical_whichever_split_arrives_last():
    rig = make_rig()
    batch = rig.batch([(9000, 1), (5000, 1)])
    qkv = rig.inputs(batch)
    graph, output = capture(rig, batch, qkv)
    first = rig.run(batch, qkv, padded=True)
    differs = torch.zeros_like(first, dtype=torch.bool)
    for _ in range(10_000):
        graph.replay()
        differs |= output != first
    assert not differs.any()


@pytest.mark.parametrize("graphed", [False, True])
def test_a_step_sees_what_the_step_just_before_it_wrote(graphed):
    rig = make_rig()
    table = rig.batch([(0, 400)]).block_tables[0]  # all NaN, so a slot read too early shows
    steps = [Batch([table], [0], [230]), *(Batch([table], [cached], [1]) for cached in range(230, 290))]
    inputs = [rig.inputs(step) for step in steps]
    expected, pages = [], rig.pages
    for step, qkv in zip(steps, inputs, strict=True):
        output, pages = rig.expect(step, qkv, pages)
        expected.append(output)
    graphs = [capture(rig, step, qkv) for step, qkv in zip(steps, inputs, strict=True)]

    # Queue every step behind a long wait, so that they then run with no gap, long after the host moved on.
    waited = torch.cuda.Event()
    torch.cuda._sleep(2 * 10**9)
    waited.record()
    outputs = []
    for step, qkv, (graph, output) in zip(steps, inputs, graphs, strict=True):
        if graphed:
            replay(rig, graph, step, len(qkv))
        outputs.append(output if graphed else rig.run(step, qkv))
    assert not waited.query(), "the host waited for the device"
    rig.assert_output(torch.cat(outputs), torch.cat(expected))
    rig.assert_pages(pages)


@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_a_new_thread_can_prepare_a_batch(on_a_side_stream):
    rig = make_rig()
    first = rig.batch([(5, 1)])
    qkv = rig.inputs(first)
    graph, output = capture(rig, first, qkv)
    batch = rig.batch([(700, 1)])
    expected, _ = rig.expect(batch, qkv)
    stream = torch.cuda.Stream() if on_a_side_stream else None
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)  # a copy on the wrong stream would come too late

    def step():
        with torch.cuda.stream(stream):
            replay(rig, graph, batch, 1)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(step).result()
    torch.cuda.synchronize()
    rig.assert_output(output, expected)


@pytest.mark.parametrize("requests", [[(3000, 1), (40, 1)], [(3000, 1), (40, 70)]], ids=["decode", "mixed"])
def test_a_chain_of_dependent_launches_keeps_its_order(requests):
    rig = make_rig()
    batch = rig.batch(requests)
    q, k, v = rig.inputs(batch).split(rig.widths, 1)

    def chain(between):
        outputs = [q]
        for _ in range(12):  # each reads the last one's output, and all share the split scratch
            outputs.append(rig.layer(outputs[-1], k, v))
            between()
        return outputs

    graph = torch.cuda.CUDAGraph()
    with rig.context(batch) as context:
        HOOKS.prepare(context, batch.tokens)
        expected = torch.stack(chain(torch.cuda.synchronize)[1:])
        with torch.cuda.graph(graph):
            outputs = chain(lambda: None)[1:]
    for _ in range(100):
        for output in outputs:
            output.fill_(torch.nan)
        graph.replay()
        assert torch.equal(torch.stack(outputs), expected)


def test_offsets_past_two_to_the_31():
    blocks = 2**31 // (8 * 64 * 128) + 40
    rig = make_rig(blocks)
    for requests in ([(700, 1), (9, 1)], [(700, 1), (100, 90)]):
        batch = rig.batch(requests, blocks=list(range(blocks - 40, blocks)))
        qkv = rig.inputs(batch)
        expected, pages = rig.expect(batch, qkv)
        # The rows of q, k and v are as far apart, too.
        spread = qkv.new_empty(len(qkv), 2**31 // (len(qkv) - 1) // 16 * 16 + 2**13)[:, : qkv.shape[1]]
        rig.assert_output(rig.run(batch, spread.copy_(qkv)), expected)
        for ours, theirs in zip(rig.pages, pages, strict=True):
            assert torch.equal(ours.view(torch.int16), theirs.view(torch.int16))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_an_unprepared_batch_is_refused_under_capture():
    rig = make_rig()
    batch = rig.batch([(5, 1)])
    qkv = rig.inputs(batch)
    with pytest.raises(GraphcompError, match="being captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        rig.run(batch, qkv)
