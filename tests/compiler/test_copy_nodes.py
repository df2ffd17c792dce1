"""The copies into and out of a graph: their kernels, and the node that is changed before each replay."""

import functools
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graphcomp
from graphcomp._codegen.launch import launch
from graphcomp._runtime import copy_nodes
from graphcomp._runtime.copy_kernels import address_kernel
from tests.compiler.kit import DEVICE, assert_function, graphed, rows, running_sum, shift, through


@pytest.mark.sanitize
@given(st.sampled_from([1, 6, 8, 24, 1000]), st.integers(1, 5), st.integers(0, 4), st.sampled_from([0, 2, 8]))
def test_copy_nodes_repeat_the_last_row_and_write_nothing_else(row, count, padding, offset):
    given, wanted, table = row * count, row * (count + padding), copy_nodes.new_address_table(DEVICE)
    source = torch.randint(1, 256, (offset + given,), dtype=torch.uint8, device=DEVICE)[offset:]
    fixed, back, whole = (source.new_zeros(size + 64) for size in (wanted, given, wanted))
    launch(address_kernel, (1,), table, count, source, *[fixed] * 4, back, whole)
    for slot, padded, is_inward in (1, count + padding, True), (6, count + padding, False), (7, 0, False):
        copy_nodes._launch_copy(table, fixed[:wanted], slot, padded, is_inward, wanted // 2048 + 2)
    assert torch.equal(fixed, torch.cat([source, source[-row:].repeat(padding), source.new_zeros(64)]))
    assert torch.equal(back, torch.cat([source, source.new_zeros(64)])) and torch.equal(whole, fixed)


@pytest.mark.parametrize("inputs, outputs", [(6, 1), (7, 1), (1, 7), (8, 7), (8, 8)])
def test_more_tensors_than_the_address_table_holds_cross_too(inputs, outputs):
    def function(*xs):
        return [sum(xs) * (index + 2) for index in range(outputs)]

    calls = ([rows(tokens) for _ in range(inputs)] for tokens in (4, 3))
    assert assert_function(function, *calls, strict=True).replays


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.int64, torch.complex64])
def test_tensors_of_any_alignment_and_layout_cross_whole(dtype):
    def function(x, across, scalar, empty):
        return x.clone(), x.T.contiguous(), across.clone(), scalar.clone(), empty.clone(), x[None].clone()

    def dense(x, scalar, empty):
        return x.clone(), scalar.clone(), empty.clone(), x[None].clone()

    def arguments(tokens, offset):
        x = rows(1, 3 * tokens + offset).relu().mul(9).to(dtype)[0, offset:].view(tokens, 3)
        return x, x.T.contiguous(), x[0, 0].clone(), x[:0, 0].clone()

    calls = [arguments(tokens, offset) for tokens in (4, 3, 2) for offset in (0, 1)]
    assert assert_function(function, *calls, dynamic={"x": 0, "across": 1}, strict=True).replays
    assert assert_function(dense, *((x, *rest) for x, _, *rest in calls), strict=True).replays


@pytest.mark.gpu
@pytest.mark.parametrize("op", [shift, running_sum])
def test_queued_replays_keep_their_own_tensors(op):
    def function(x, y):
        return through(op, x + y) * 2, x - y

    compiled = graphed(function, mode="auto")
    calls = [(rows(1 + index % 8), rows(1 + index % 8)) for index in range(200)]
    for call in calls[:16]:
        compiled(*call)
    torch.cuda._sleep(100_000_000)  # so that no replay starts before later ones have been aimed
    results = [compiled(*call) for call in calls]
    for call, result in zip(calls, results, strict=True):
        torch.testing.assert_close(result, function(*call))
    assert graphcomp.stats(compiled).replays > 200 and copy_nodes.runs_on(calls[0][0].device)


@pytest.mark.gpu
def test_a_replay_launches_nothing_but_its_graph_even_from_a_new_thread():
    compiled, x, results = graphed(lambda x: x + 1), rows(3), []
    for _ in range(3):
        compiled(rows(3))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results.append(compiled(x))
    assert not [event.name for event in profile.events() if "aten::" in event.name]
    y = x.clone()
    thread = threading.Thread(target=lambda: results.append(compiled(y)))
    thread.start()
    thread.join()
    torch.testing.assert_close(results, [x + 1, x + 1])


@pytest.mark.gpu
def test_graphs_need_no_copy_nodes_where_the_kernel_cannot_be_compiled(monkeypatch):
    def refuse(*args):
        raise RuntimeError("ptxas does not know this GPU")

    monkeypatch.setattr(copy_nodes, "runs_on", functools.cache(copy_nodes.runs_on.__wrapped__))
    monkeypatch.setattr(copy_nodes, "compile_ahead", lambda device: None)
    monkeypatch.setattr(copy_nodes, "_kernels", refuse)
    assert assert_function(lambda x: x + 1, *((rows(3),) for _ in range(4)), strict=True).replays


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_result_is_a_tensor_like_eagers(mode):
    compiled, x = graphed(lambda x: x[None] + 1), rows(3)
    with mode():
        eager = x[None] + 1
        for result in (compiled(x) for _ in range(4)):
            assert torch.equal(result, eager) and result.is_contiguous()
            assert result.is_inference() == eager.is_inference()
            assert result.untyped_storage().nbytes() == eager.nbytes
