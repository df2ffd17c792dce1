"""Recurrent layers give what their definition gives, however requests are batched and their prompts cut."""

import pytest
import torch
import torch.nn.functional as F

import graphcomp
from graphcomp.custom_ops._recurrent.batch import SlotBatch
from graphcomp.custom_ops._recurrent.ops import causal_convolution, gated_delta_net
from graphcomp.custom_ops._recurrent.slots import Recurrent, SlotCache

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CONVOLUTION = Recurrent(3, channels=130, width=3)
DELTA = Recurrent(3, channels=2 * 12 + 2 * 40, width=4, heads=2, key_size=12, value_size=40)
LARGE = Recurrent(3, channels=8192, width=4, heads=32, key_size=128, value_size=128)


class Layer(torch.nn.Module):
    """Its input holds x and, for the delta rule, the rates and the gate."""

    def __init__(self, sizes, dtype=torch.float32, is_plain=False):
        super().__init__()
        torch.manual_seed(0)
        self.sizes, self.dtype, self.is_plain = sizes, dtype, is_plain
        self.widths = [sizes.channels, 2 * sizes.heads, sizes.heads * sizes.value_size]
        self.weight, self.bias, self.gain = (
            torch.randn(shape, dtype=dtype, device=DEVICE)
            for shape in ((sizes.channels, sizes.width), sizes.channels, sizes.value_size)
        )

    def tokens(self, count):
        return torch.randn(count, sum(self.widths), dtype=self.dtype, device=DEVICE)

    def parts(self, tokens):
        x, rates, gate = tokens.split(self.widths, dim=1)
        g, beta = rates.float().unflatten(1, (self.sizes.heads, 2)).sigmoid().unbind(2)
        return x, torch.stack((-0.1 * g, beta), dim=2), gate

    def forward(self, tokens):
        x, rates, gate = self.parts(tokens)
        conv = (x, self.weight, None, False) if self.is_plain else (x, self.weight, self.bias, True)
        if not self.sizes.heads:
            return causal_convolution(*conv, 3)
        norm = (None, None) if self.is_plain else (gate, self.gain)
        return gated_delta_net(*conv, rates, *norm, 1e-5, self.widths[2], 3)

    def definition(self, tokens):
        sizes, (x, rates, gate) = self.sizes, (each.double() for each in self.parts(tokens))
        y = (F.pad(x.T, (sizes.width - 1, 0)).unfold(1, sizes.width, 1) * self.weight[:, None]).sum(2).T
        y = y if self.is_plain else F.silu(y + self.bias)
        if not sizes.heads:
            return y
        memory, results = y.new_zeros(sizes.shapes[1]), []
        for token, rate in zip(y, rates, strict=True):
            qk = token[: -self.widths[2]].view(2, -1, 1, sizes.key_size)
            qk = qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()
            q, k = qk.repeat_interleave(sizes.heads // sizes.key_heads, dim=1)
            v, (g, beta) = token[-self.widths[2] :].view(sizes.heads, 1, -1), rate.T[:, :, None, None]
            memory = memory * g.exp()
            memory = memory + k.mT @ (beta * (v - k @ memory))
            results.append((q @ memory)[:, 0] * sizes.key_size**-0.5)
        y = torch.stack(results)
        if self.is_plain:
            return y.flatten(1)
        return F.rms_norm(y, y.shape[2:], self.gain.double(), 1e-5).flatten(1) * F.silu(gate)


def spoiled_cache(sizes, kernels, slots=5):
    cache = SlotCache([Recurrent(0, 5, 2), sizes], slots, DEVICE, kernels=kernels)
    cache.storage.fill_(torch.nan)
    return cache


def assert_close(ours, expected):
    error = (ours - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < (1e-4 if ours.dtype == torch.float32 else 3 * torch.finfo(ours.dtype).eps)


def assert_serves(layer, run, cache, schedule):
    """`schedule` has each batch's new tokens, for requests in the slots 3, 0 and 1."""
    requests = [layer.tokens(sum(counts)) for counts in zip(*schedule, strict=True)]
    cached, results = [0] * 3, [[], [], []]
    for new in schedule:
        tokens = torch.cat([each[at : at + n] for each, at, n in zip(requests, cached, new, strict=True)])
        with graphcomp.forward_context(slots=SlotBatch(cache, cached, new, [3, 0, 1])):
            for result, part in zip(results, run(tokens).split(new), strict=True):
                result.append(part)
        cached = [at + count for at, count in zip(cached, new, strict=True)]
    for tokens, result in zip(requests, results, strict=True):
        assert_close(torch.cat(result), layer.definition(tokens))
    assert cache.storage[[2, 4]].isnan().all()
    assert cache.tensors(0)[0].isnan().all()


MIXED = [(1, 70, 0), (2, 1, 2), (1, 1, 1), (33, 0, 1)]


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("sizes", [CONVOLUTION, DELTA])
def test_prompts_and_steps_mix_and_start_clean(sizes, is_plain, kernels):
    layer = Layer(sizes, is_plain=is_plain)
    assert_serves(layer, layer, spoiled_cache(sizes, kernels), MIXED)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_layer_of_real_size(dtype):
    layer = Layer(LARGE, dtype)
    assert_serves(layer, layer, spoiled_cache(LARGE, True), [*MIXED, (700, 1, 64), *[(1, 1, 1)] * 9])


@pytest.mark.parametrize("sizes", [CONVOLUTION, DELTA])
def test_a_graph_serves_other_batches_and_its_padding_touches_no_slot(sizes):
    layer = Layer(sizes)
    run = graphcomp.compile(
        layer, compiler=None, mode="full", capture_sizes=(4,), padding="assume", strict=True
    )
    schedule = [(2, 0, 1), (1, 3, 0), (0, 2, 2), (1, 1, 1), (0, 1, 0), (1, 0, 1)]

    with torch.no_grad():
        assert_serves(layer, run, spoiled_cache(sizes, True), schedule)
    assert (graphcomp.stats(run).graphs, graphcomp.stats(run).fallbacks) == (2, 0)


def test_a_graph_that_reads_prompts_serves_many_requests():
    layer, cache = Layer(CONVOLUTION), spoiled_cache(CONVOLUTION, True, slots=20)
    run = graphcomp.compile(
        layer, compiler=None, mode="full", capture_sizes=(40,), padding="assume", strict=True
    )

    for new in ([2], [3], [2] * 20, [2] + [1] * 19):
        tokens = layer.tokens(sum(new))
        with (
            torch.no_grad(),
            graphcomp.forward_context(slots=SlotBatch(cache, [0] * len(new), new, range(len(new)))),
        ):
            assert_close(run(tokens), torch.cat([layer.definition(each) for each in tokens.split(new)]))


@pytest.mark.parametrize("kernels", [False, True])
def test_requests_branch_from_a_slot_and_leave_it_as_it_was(kernels):
    layer, cache = Layer(DELTA), spoiled_cache(DELTA, kernels)
    start, first, second = layer.tokens(5), layer.tokens(1), layer.tokens(2)
    with graphcomp.forward_context(slots=SlotBatch(cache, [0], [5], [2])):
        layer(start)
    before = cache.read(3, [2], [5])
    with graphcomp.forward_context(slots=SlotBatch(cache, [5, 5], [1, 2], [2, 2], [0, 4])):
        layer(torch.cat((first, second)))
    with graphcomp.forward_context(slots=SlotBatch(cache, [6, 7], [2, 1], [0, 4])):
        results = layer(torch.cat((second, first)))

    assert_close(results[:2], layer.definition(torch.cat((start, first, second)))[-2:])
    assert_close(results[2:], layer.definition(torch.cat((start, second, first)))[-1:])
    torch.testing.assert_close(cache.read(3, [2], [5]), before, rtol=0, atol=0)


def test_a_prompt_of_one_repeated_token_stays_accurate():
    layer = Layer(DELTA)
    tokens = layer.tokens(1).repeat(32, 1)
    tokens[:, DELTA.channels : DELTA.channels + 4] = torch.tensor([-9.0, 9.0] * 2)  # no decay, full updates

    with graphcomp.forward_context(slots=SlotBatch(spoiled_cache(DELTA, True), [0], [32], [0])):
        assert_close(layer(tokens), layer.definition(tokens))


@pytest.mark.parametrize(
    ("sources", "targets", "cause"),
    [([0, 5], None, "0 to 4"), ([1, 1], None, "also used"), ([0, 1], [1, 2], "also used")],
)
def test_a_batch_that_would_spoil_a_slot_is_refused(sources, targets, cause):
    with pytest.raises(graphcomp.GraphcompError, match=cause):
        SlotBatch(spoiled_cache(DELTA, False), [1, 1], [1, 1], sources, targets)
