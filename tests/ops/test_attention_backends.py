"""Both backends against dense attention: on a GPU if there is one, else under Triton's interpreter."""

import pytest
import torch
from attention_rig import DEVICE, HOOKS, Int8Rig, Rig
from hypothesis import given, settings
from hypothesis import strategies as st

from graphcomp import GraphcompWarning
from graphcomp.custom_ops import Attention, Batch, KVCache, TorchBackend, TritonBackend, default_backend
from graphcomp.custom_ops._attention import triton_backend
from graphcomp.custom_ops._attention.tuning import Chip

BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)
MIXED = [(0, 37), (530, 1), (21, 0), (70, 9), (0, 1), (5, 1)]
DECODE = [(0, 1), (600, 1), (63, 1), (9, 0), (64, 1)]


@pytest.fixture(scope="module", params=[TorchBackend, TritonBackend])
def backend(request):
    if request.param is TritonBackend:
        pytest.importorskip("triton")
    return request.param


@st.composite
def layers(draw):
    kv_heads = draw(st.integers(1, 2))
    return Attention(
        3,
        kv_heads * draw(st.sampled_from([1, 3, 4])),
        kv_heads,
        draw(st.sampled_from([32, 80])),
        value_size=draw(st.sampled_from([None, 48])),
        window=draw(st.none() | st.integers(1, 90)),
        logit_cap=draw(st.sampled_from([None, 2.0])),
        chunk=draw(st.none() | st.integers(1, 300)),
        sinks=draw(st.booleans()),
    )


def requests(new):
    return st.lists(st.tuples(st.integers(0, 70) | st.integers(250, 600), new), min_size=1, max_size=3)


BATCHES = requests(st.just(1)) | requests(st.integers(0, 2) | st.integers(0, 70))
PADDING = st.none() | st.integers(0, 5)


@settings(max_examples=settings().max_examples // 2)  # on a GPU each example compiles kernels
@given(layers(), st.sampled_from([1, 5, 64]), BATCHES, PADDING, st.booleans())
def test_any_layer_matches_dense_attention(backend, layer, block_size, requests, padding, save):
    rig = Rig(backend, layer, blocks=2100 // block_size + 3, block_size=block_size, dtype=torch.float16)
    rig.check(rig.batch(requests), padding=padding, save=save)


@given(BATCHES, PADDING, st.sampled_from([None, 1, 17, 64, 300]))  # each window is a kernel of its own
def test_any_batch_matches_dense_attention(backend, requests, padding, window):
    rig = Rig(backend, Attention(0, 2, 1, 32, window=window), blocks=140)
    rig.check(rig.batch(requests), padding=padding)


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "value_size"),
    [
        (9, 3, 64, 64),
        (32, 1, 128, 128),
        (2, 2, 96, 96),
        (2, 1, 256, 256),
        (7, 1, 192, 128),
        (8, 1, 512, 512),
        (4, 2, 320, 64),
    ],
)
def test_head_shapes(backend, dtype, heads, kv_heads, head_size, value_size):
    layer = Attention(0, heads, kv_heads, head_size, value_size=value_size, scale=0.07)
    rig = Rig(backend, layer, block_size=64, dtype=dtype)
    rig.check(rig.batch([(300, 1), (66, 19)]))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("requests", [MIXED, DECODE], ids=["mixed", "decode"])
def test_one_batch_runs_padded_and_unpadded_in_any_order(backend, requests, dtype):
    rig = Rig(backend, Attention(0, 3, 1, 80), block_size=64, dtype=dtype)
    batch = rig.batch(requests)
    for padding in (None, 3, None, 0):
        rig.check(batch, padding=padding)


@pytest.mark.sanitize
@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "misaligned"])
def test_hoppers_copy_engine_and_the_loads_that_stand_in_for_it(monkeypatch, shift):
    pytest.importorskip("triton")
    if DEVICE == "cpu":
        monkeypatch.setattr(Chip, "of", lambda device: Chip(8, hopper=True))
    rig = Rig(TritonBackend, Attention(0, 4, 2, 64), block_size=64, dtype=torch.float16)
    batch = rig.batch([(3, 5), (70, 140)])
    qkv = torch.nn.functional.pad(rig.inputs(batch), (shift, 0))[:, shift:]
    expected, _ = rig.expect(batch, qkv)
    rig.assert_output(rig.run(batch, qkv), expected)


@pytest.mark.parametrize("settings", [{}, {"window": 100, "sinks": True}], ids=str)
def test_wide_heads_split_even_short_requests(monkeypatch, settings):
    pytest.importorskip("triton")
    if DEVICE == "cpu":
        monkeypatch.setattr(Chip, "of", lambda device: Chip(8, hopper=True))
    layer = Attention(0, 3, 1, 192, value_size=128, **settings)
    rig = Rig(TritonBackend, layer, block_size=64, dtype=torch.float16)
    rig.check(rig.batch([(0, 1), (64, 1), (65, 1), (200, 1)]), padding=1)


def test_many_short_requests_outnumber_a_graphs_programs(backend):
    rig = Rig(backend, Attention(0, 2, 1, 32), blocks=200)
    count = 90 if DEVICE == "cuda" else 20
    rig.check(rig.batch([(request % 7, 2) for request in range(count)]), padding=0)


@pytest.mark.parametrize("head_size", [64, 128])
def test_decode_of_more_rows_than_the_chip_has_room_for(backend, head_size):
    rig = Rig(backend, Attention(0, 8, 8, head_size), blocks=200, dtype=torch.float16)
    count = 40 if DEVICE == "cuda" else 2
    rig.check(rig.batch([(300, 1)] + [(request, 1) for request in range(count)]), padding=1)


def test_long_decodes_of_like_length(backend):
    rig = Rig(backend, Attention(0, 2, 1, 32, window=70), block_size=64)
    rig.check(rig.batch([(600, 1), (3, 1), (900, 1), (513, 1), (700, 1)]))


@pytest.mark.sanitize
@pytest.mark.parametrize("settings", [{"chunk": 40}, {"chunk": 320, "window": 300}], ids=str)
def test_a_token_sees_only_its_own_chunk(backend, settings):
    rig = Rig(backend, Attention(0, 2, 1, 32, **settings), blocks=200)
    rig.check(rig.batch([(39, 1), (40, 1), (41, 1), (639, 1), (640, 1)]), padding=1)
    rig.check(rig.batch([(0, 41), (40, 40), (39, 2), (300, 90), (639, 1)]))


@pytest.mark.sanitize
@pytest.mark.parametrize("make", [Rig, Int8Rig])
def test_a_sink_is_counted_once_however_large_or_small(backend, make):
    rig = make(backend, Attention(0, 4, 2, 32, scale=0.3, logit_cap=3.0, sinks=True), blocks=100)
    rig.sinks = torch.tensor([[6.0, 0], [-torch.inf, 0], [200.0, 0], [0.5, 0]], device=DEVICE)[:, 0]
    for requests in (DECODE, MIXED):
        rig.check(rig.batch(requests), padding=2)


def test_a_gpu_that_gets_the_torch_backend_is_told_why(monkeypatch):
    cache = KVCache([Attention(0, 1, 1, 576)], 1)
    monkeypatch.setattr(KVCache, "device", torch.device("cuda"))
    for has_kernels, reason in [(True, "head sizes up to 512, got 576"), (False, "Ampere or later")]:
        monkeypatch.setattr(triton_backend, "has_kernels", lambda device, answer=has_kernels: answer)
        with pytest.warns(GraphcompWarning, match=reason):
            assert type(default_backend(cache)) is TorchBackend


def test_an_empty_batch_writes_nothing(backend):
    rig = Rig(backend, Attention(0, 2, 1, 32))
    for padding in (None, 2):
        rig.check(rig.batch([(5, 0)]), padding=padding)


def test_requests_share_a_prefix(backend):
    rig = Rig(backend, Attention(0, 2, 1, 32))
    prefix = rig.batch([(32, 0)], blocks=[1, 0]).block_tables[0]
    rig.check(Batch([[*prefix, 7], [*prefix, 8]], [32, 32], [1, 4]))


def test_inputs_and_output_may_have_any_strides(backend):
    rig = Rig(backend, Attention(0, 4, 2, 32))
    batch = rig.batch([(3, 5), (8, 1)])
    qkv = rig.inputs(batch)
    expected, _ = rig.expect(batch, qkv)
    q, k, v = qkv.split(rig.widths, 1)
    q = q.unflatten(1, (4, 32)).transpose(0, 1).contiguous().transpose(0, 1)
    output = rig.random(128, 6).T
    with rig.context(batch):
        op = torch.ops.graphcomp.unified_attention_with_output
        op(q, k.T.contiguous().T, v.unflatten(1, (2, 32)), output, True, 0)
    rig.assert_output(output, expected)


def test_graph_keys_follow_the_kind_of_batch_and_the_backend():
    def key(rig, requests):
        with rig.context(rig.batch(requests)) as context:
            return HOOKS.key(context)

    pytest.importorskip("triton")
    rig, other = (Rig(TritonBackend, Attention(0, 2, 1, 32)) for _ in range(2))
    assert key(rig, DECODE) == key(rig, [(0, 1)]) == key(rig, [(1000, 1)])
    assert key(rig, MIXED) == key(rig, [(0, 2)]) != key(rig, DECODE) != key(other, DECODE)


def test_a_plan_that_outgrows_its_buffer_gets_a_new_key():
    pytest.importorskip("triton")
    rig = Rig(TritonBackend, Attention(0, 1, 1, 32, window=4), blocks=1100, block_size=1)
    small = rig.batch([(1000, 1)], blocks=list(range(1001))[::-1])
    shared = Batch([[*range(1000), 1000 + request] for request in range(50)], [1000] * 50, [1] * 50)
    keys = []
    for batch in (small, shared, small):
        with rig.context(batch) as context:
            keys.append(HOOKS.key(context))
        rig.check(batch, padding=0)
    assert keys[0] != keys[1] == keys[2]
