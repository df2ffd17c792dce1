"""Plain PyTorch attention over a static cache: what is recognised, and what must be left alone."""

import functools
import math
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphcomp
from benchmarks.second_runner import SecondRunner
from examples.static_cache import Runner, Shape
from graphcomp._codegen.compile import Compilation
from graphcomp._compile.backend import backend
from graphcomp._observers import Observer, attached
from tests.fusion.decoders import DEVICE

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
TOLERANCE = 4 * torch.finfo(HALF).eps
BATCH, HEADS, KV_HEADS, LENGTH, SIZE = 2, 4, 2, 24, 16
WRITES, READS = "cache write + attention", "attention"


@pytest.fixture
def without_inductor(monkeypatch):
    """On a CPU, run what is left op by op: Inductor's C++ would take most of a test's time."""
    if DEVICE == "cpu":
        monkeypatch.setattr(Compilation, "_generate", lambda self, plain, *rest: lambda: plain)


def attention_in(compiled):
    return {name: count for name, count in graphcomp.stats(compiled).fusions.items() if "attention" in name}


def repeated(cache):
    return cache.repeat_interleave(HEADS // KV_HEADS, 1)


def seen(positions):
    return torch.arange(LENGTH, device=DEVICE) <= positions[:, None]


def attend(q, keys, values, positions, **options):
    return F.scaled_dot_product_attention(q, repeated(keys), repeated(values), seen(positions), **options)


def indexed(q, k, v, positions, cache):
    cache[0][:, :, positions], cache[1][:, :, positions] = k, v
    return attend(q, cache[0], cache[1], positions)


def expanded(q, k, v, positions, cache):
    keys, values = cache[0].index_copy_(2, positions, k), cache[1].index_copy_(2, positions, v)
    keys, values = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (keys, values))
    return F.scaled_dot_product_attention(q * 0.5, keys, values, seen(positions), scale=0.3)


def scattered(q, k, v, positions, cache):
    places = positions + torch.arange(BATCH, device=DEVICE)[:, None]
    index = places[:, None, :, None].expand_as(k)
    keys, values = cache[0].scatter_(2, index, k), cache[1].scatter_(2, index, v)
    return F.scaled_dot_product_attention(q, keys, values, seen(positions + 1), enable_gqa=True)


def by_hand(q, k, v, positions, cache):
    cache[0][:, :, positions], cache[1][:, :, positions] = k, v
    scores = q @ repeated(cache[0]).transpose(2, 3) / math.sqrt(SIZE)
    scores.masked_fill_(~seen(positions), -torch.inf)
    return scores.float().softmax(-1).type_as(q) @ repeated(cache[1])


def counting(q, k, v, positions, cache):
    """The positions move on between the write and attention."""
    mask = seen(positions)
    cache[0][:, :, positions], cache[1][:, :, positions] = k, v
    positions += 3
    return F.scaled_dot_product_attention(q, cache[0], cache[1], mask, enable_gqa=True)


def shared(q, k, v, positions, cache):
    """A second layer reads the first one's cache."""
    return attend(indexed(q, k, v, positions, cache), cache[0], cache[1], positions)


def cross(q, k, v, positions, cache):
    return F.scaled_dot_product_attention(q, cache[0, :, :1], cache[1, :, :1], enable_gqa=True)


def also_read(q, k, v, positions, cache):
    return indexed(q, k, v, positions, cache) + cache[0].mean()


def written_after(q, k, v, positions, cache):
    result = attend(q, cache[0], cache[1], positions)
    cache[0][:, :, positions], cache[1][:, :, positions] = k, v
    return result


def copied_before_the_write(q, k, v, positions, cache):
    keys, values = repeated(cache[0]), repeated(cache[1])
    cache[0][:, :, positions], cache[1][:, :, positions] = k, v
    return F.scaled_dot_product_attention(q, keys, values, seen(positions))


def side_by_side(q, k, v, positions, cache):
    """Only the order of the lines says that the second sees the write."""
    first = indexed(q, k, v, positions, cache)
    return attend(-q, cache[0], cache[1], positions) - first


def elsewhere(q, k, v, positions, cache):
    cache[0][:, :, positions], cache[1][:, :, positions + 1] = k, v
    return attend(q, cache[0], cache[1], positions)


def tiled(q, k, v, positions, cache):
    cache[0][:, :, positions], cache[1][:, :, positions] = k, v
    keys, values = (x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2) for x in (cache[0], cache[1]))
    return F.scaled_dot_product_attention(q, keys, values, seen(positions))


def causal(q, k, v, positions, cache):
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return F.scaled_dot_product_attention(q, repeated(cache[0]), repeated(cache[1]), is_causal=True)


def capped(q, k, v, positions, cache):
    return (q @ repeated(cache[0]).mT).tanh().softmax(-1) @ repeated(cache[1])


def over_heads(q, k, v, positions, cache):
    return (q @ repeated(cache[0]).mT * 0.2).softmax(1) @ repeated(cache[1])


def compare(step, tokens=1, **options):
    """Run `step` compiled and eagerly, each on its own copies. Gives the attention that was fused."""
    compiled = graphcomp.compile(lambda *args: step(*args), dynamic={}, **options)
    cache = torch.randn(2, BATCH, KV_HEADS, LENGTH, SIZE, device=DEVICE).to(HALF)
    caches = cache, cache.clone()
    for start in (3, 7, 11):
        qkv = [
            torch.randn(BATCH, n, tokens, SIZE, device=DEVICE).to(HALF) for n in (HEADS, KV_HEADS, KV_HEADS)
        ]
        results = [
            function(*qkv, torch.arange(start, start + tokens, device=DEVICE), own)
            for function, own in zip((compiled, step), caches, strict=True)
        ]
        torch.testing.assert_close(*results, rtol=TOLERANCE, atol=TOLERANCE)
        assert torch.equal(*caches)
    return attention_in(compiled)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (indexed, {WRITES: 1}),
        (expanded, {WRITES: 1}),
        (scattered, {WRITES: 1}),
        (by_hand, {WRITES: 1}),
        (counting, {WRITES: 1}),
        (shared, {WRITES: 1, READS: 1}),
        (cross, {READS: 1}),
        (also_read, {READS: 1}),
        (written_after, {READS: 1}),
        (copied_before_the_write, {READS: 1}),
        (side_by_side, {READS: 2}),
        (elsewhere, {READS: 1}),
        (tiled, {READS: 1}),
        (causal, {}),
        (capped, {}),
        (over_heads, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.usefixtures("without_inductor")
def test_each_spelling_equals_eager(step, expected):
    assert compare(step) == expected


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(("tokens", "expected"), [(3, {WRITES: 1}), (9, {})])
def test_torch_s_unfused_attention_is_recognised_for_a_few_tokens(tokens, expected):
    with sdpa_kernel(SDPBackend.MATH):
        assert compare(indexed, tokens) == expected


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_torch_s_gpu_kernels_are_recognised(kernel):
    """A CPU can trace these ops, and has nothing left of them to run."""
    fused = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")

    def step(q, keys, values, mask):
        return fused(q, repeated(keys), repeated(values), mask.expand(BATCH, HEADS, 1, LENGTH), False)[0]

    q = torch.randn(BATCH, HEADS, 1, SIZE, device=DEVICE).to(HALF)
    keys, values = (torch.randn(BATCH, KV_HEADS, LENGTH, SIZE, device=DEVICE).to(HALF) for _ in range(2))
    mask, compiled = torch.randn(1, LENGTH, device=DEVICE).to(HALF), graphcomp.compile(step, dynamic={})

    expected = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
    torch.testing.assert_close(compiled(q, keys, values, mask), expected, rtol=TOLERANCE, atol=TOLERANCE)
    assert attention_in(compiled) == {READS: 1}


@pytest.mark.usefixtures("without_inductor")
def test_one_trace_serves_a_batch_s_prompt_and_its_steps():
    eager = Runner(Shape(layers=1, batch=2)).to(DEVICE, HALF)
    model = graphcomp.compile(deepcopy(eager), dynamic={"ids": 1, "positions": 0}, padding="never")

    for positions in torch.arange(16, device=DEVICE).split([12, 1, 3]):
        ids = torch.randint(256, (2, len(positions)), device=DEVICE)
        expected = eager(ids, positions)
        # To choose cuDNN's kernel, torch asks whether there is just one query, which takes a second trace.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            torch.testing.assert_close(model(ids, positions), expected, rtol=TOLERANCE, atol=TOLERANCE)

    stats = graphcomp.stats(model)
    assert (stats.traces, stats.fusions[WRITES], stats.fusions["rms norm + linear + rope"]) == (1, 1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "batch"), [(Runner, 1), (SecondRunner, 3)])
def test_replayed_steps_follow_each_other_with_no_wait_between(kind, batch):
    """Each step reads before its waits, and the cache holds NaN until it is written."""
    shape = Shape(width=1024, inner=2048, layers=3, heads=16, kv_heads=4, length=640, batch=batch)
    eager = kind(shape).to(DEVICE, HALF)
    exact, model = deepcopy(eager).float(), graphcomp.compile(deepcopy(eager))
    for name, buffer in model.named_buffers():
        if name.endswith(("keys", "values", "cache")):
            buffer.fill_(torch.nan)
    ids, positions = torch.randint(256, (batch, 600), device=DEVICE), torch.arange(600, device=DEVICE)
    calls = [(ids[:, at].clone()[:, None], positions[at : at + 1]) for at in range(600)]

    logits, want = torch.cat([model(*call) for call in calls], 1), exact(ids, positions)

    assert (logits - want).norm() <= 1.25 * (eager(ids, positions) - want).norm()
    assert attention_in(model) == {WRITES: 3} and graphcomp.stats(model).replays > 590


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process's use of it")
@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize(("step", "position"), [(indexed, LENGTH), (expanded, -1)])
def test_a_position_outside_the_cache_fails_as_in_eager(step, position):
    q, cache = torch.randn(1, HEADS, 1, SIZE), torch.randn(2, 1, KV_HEADS, LENGTH, SIZE)

    with pytest.raises(RuntimeError, match="outside the KV cache"):
        graphcomp.compile(step, dynamic={})(q, q[:, :2], q[:, 2:], torch.tensor([position]), cache)


@pytest.mark.usefixtures("without_inductor")
def test_rope_in_complex_numbers_is_fused():
    linear = torch.nn.Linear(64, 4 * SIZE).to(DEVICE, HALF)

    def project(x, turns):
        pairs = torch.view_as_complex(linear(x).float().view(len(x), 4, -1, 2))
        return torch.view_as_real(pairs * turns[:, None]).flatten(2).type_as(x)

    compiled, x = graphcomp.compile(project), torch.randn(1, 64, device=DEVICE).to(HALF)
    turns = torch.randn(1, SIZE // 2, dtype=torch.complex64, device=DEVICE)

    torch.testing.assert_close(compiled(x, turns), project(x, turns), rtol=0.02, atol=0.02)
    assert graphcomp.stats(compiled).fusions == {"linear + rope": 1}


class Sources(Observer):
    def __init__(self):
        self.found = []

    def generated(self, piece, source):
        self.found.append(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "compile"),
    [(Runner, graphcomp.compile), (SecondRunner, functools.partial(torch.compile, backend=backend))],
    ids=["first", "second, under the backend"],
)
def test_a_whole_runner_has_five_kernels_a_layer_and_loses_no_precision(kind, compile):
    eager = kind(Shape(layers=3)).to(DEVICE, HALF)
    exact, model = deepcopy(eager).double(), compile(deepcopy(eager))

    with attached(sources := Sources()):
        for position in range(4):
            args = torch.randint(256, (1, 1), device=DEVICE), torch.tensor([position], device=DEVICE)
            want = exact(*args)
            assert (model(*args) - want).norm() <= 1.25 * (eager(*args) - want).norm()

    (source,) = sources.found
    lines = [line.strip() for line in source[source.index("def call(") :].splitlines()]
    launches = [
        line for line in lines if line.startswith(("cpp_", "triton_", "extern_")) or "= torch.ops" in line
    ]
    names = [line.partition("(")[0] for line in launches]
    # The first layer may have the mask's kernels in its midst.
    after_first = names[next(at for at, name in enumerate(names) if "_saving.default" in name) + 4 :]
    layer = ["_fused_linear", "_dense_attention_saving", *["_fused_linear"] * 3]
    assert [name.split(".")[-2] for name in after_first] == [*layer, *layer, "_fused_linear"]
    assert [line.endswith("True)") for line in launches if "_saving.default(" in line] == [False, True, True]
