"""An int8 cache under both backends, against dense attention over the dequantised keys and values."""

from contextlib import nullcontext

import pytest
import torch
from attention_rig import DEVICE, Int8Rig
from hypothesis import given, settings
from hypothesis import strategies as st

import graphcomp
from graphcomp import GraphcompError, GraphcompWarning
from graphcomp.custom_ops import Attention, Batch, KVCache, TorchBackend, TritonBackend, default_backend

BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)
LAYER = Attention(0, 2, 1, 32)
ONES = torch.ones(32)


@pytest.fixture(scope="module", params=[TorchBackend, TritonBackend])
def backend(request):
    if request.param is TritonBackend:
        pytest.importorskip("triton")
    return request.param


LAYERS = st.builds(
    Attention,
    st.just(3),
    st.sampled_from([2, 6]),
    st.integers(1, 2),
    st.sampled_from([32, 80]),
    value_size=st.sampled_from([None, 48]),
    window=st.none() | st.integers(1, 90),
    logit_cap=st.sampled_from([None, 2.0]),
)
REQUESTS = st.lists(st.tuples(st.integers(0, 70), st.just(1) | st.integers(0, 4)), min_size=1, max_size=3)


@settings(max_examples=settings().max_examples // 4)  # on a GPU each example compiles kernels
@given(
    LAYERS, st.sampled_from([5, 64]), REQUESTS, st.none() | st.integers(0, 3), st.booleans(), st.booleans()
)
def test_any_layer_matches_dense_attention(backend, layer, block_size, requests, padding, save, zero_points):
    rig = Int8Rig(backend, layer, block_size=block_size, dtype=torch.float16, zero_points=zero_points)
    rig.check(rig.batch(requests), padding=padding, save=save)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize(
    "requests",
    [[(0, 3), (300, 1), (21, 0), (70, 2), (0, 1), (5, 1)], [(0, 1), (300, 1), (9, 0), (64, 1)]],
    ids=["mixed", "decode"],
)
def test_long_and_short_requests_share_a_batch(backend, requests, dtype):
    rig = Int8Rig(backend, Attention(0, 3, 1, 64, logit_cap=4.0), block_size=64, dtype=dtype)
    rig.check(rig.batch(requests), padding=2)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(9, 3, 64), (32, 8, 128), (2, 1, 256)], ids=str)
def test_real_head_shapes(heads):
    rig = Int8Rig(TritonBackend, Attention(0, *heads), blocks=600, block_size=64, dtype=torch.bfloat16)
    for requests in ([(9000, 1)], [(3 * n, 1) for n in range(150)], [(0, 300), (700, 200), (2000, 1)]):
        rig.check(rig.batch(requests), padding=3)


@pytest.mark.parametrize("new", [[1], [2]], ids=["decode", "extend"])
def test_ties_round_to_even_and_the_ends_saturate(backend, new):
    cache = KVCache([LAYER], 1, kv_dtype=torch.int8, device=DEVICE)
    cache.set_scales(0, 2 * ONES, ONES, value_zero=ONES)
    x = torch.tensor([0.25, 0.75, -0.25, -0.75, 0.5, 1.5, 1e9, -1e9], device=DEVICE).repeat(new[0], 4)
    with graphcomp.forward_context(batch=Batch([[0]], [0], new), attention=backend(cache)):
        LAYER(x.new_zeros(new[0], 64), x, x)
    keys, values = (pages[0, 0, 0, :8].tolist() for pages in cache.tensors(0))
    assert keys == [0, 2, 0, -2, 1, 3, 127, -128]
    assert values == [1, 2, 1, 0, 2, 2, 127, -128]


def test_queries_and_keys_beyond_the_range_of_float16_are_read_correctly(backend):
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    rig = Int8Rig(backend, Attention(0, 2, 1, 32, scale=1e-7), dtype=dtype)
    rig.scales[0] /= 4000
    rig.cache.set_scales(0, *(each.flatten() for each in rig.scales + rig.zeros))
    batch = rig.batch([(40, 1)])
    qkv = rig.inputs(batch)
    qkv[:, :64] *= 1000  # so that q / scale passes 65,504
    rig.assert_output(rig.run(batch, qkv), rig.expect(batch, qkv)[0])


def test_int8_halves_the_cache():
    half, whole = (KVCache([LAYER], 3, dtype=torch.bfloat16, kv_dtype=kind) for kind in (torch.int8, None))
    assert (half.kv_dtype, whole.kv_dtype) == (torch.int8, torch.bfloat16)
    assert [2 * each.nbytes for each in half.tensors(0)] == [each.nbytes for each in whole.tensors(0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, ONES[:31], ONES), r"key_scale must be a torch.float32 tensor of shape \[32\].*\[31\]"),
        ((0, ONES, ONES.half()), "value_scale must be .* got torch.float16"),
        ((0, ONES, ONES, 0.0), "key_zero must be .* got float"),
        ((0, ONES, 0 * ONES), "value_scale must be positive"),
        ((0, ONES, ONES, ONES, ONES / 0), "value_zero finite"),
        ((1, ONES, ONES), "no int8 layer 1"),
    ],
)
def test_bad_scales_are_refused_and_leave_the_cache_unusable(arguments, message):
    cache = KVCache([LAYER], 1, kv_dtype=torch.int8)
    with pytest.raises(GraphcompError, match=message):
        cache.set_scales(*arguments)
    context = graphcomp.forward_context(batch=Batch([[0]], [0], [1]), attention=default_backend(cache))
    with context, pytest.raises(GraphcompError, match="no scales yet"):
        LAYER(torch.ones(1, 64), ONES[None], ONES[None])


def test_scales_cannot_change_under_allocated_blocks():
    cache = KVCache([LAYER], 1, kv_dtype=torch.int8)
    blocks = cache.allocate(1)
    cache.set_scales(0, ONES, ONES)
    with pytest.raises(GraphcompError, match="Free them first"):
        cache.set_scales(0, 2 * ONES, ONES)
    cache.free(blocks)
    cache.set_scales(0, 2 * ONES, ONES)
    assert cache.scales(0)[0].tolist() == [[[2] * 32, [0] * 32]]


def test_heads_that_the_kernels_cannot_take_go_to_torch():
    pytest.importorskip("triton")
    cache = KVCache([Attention(0, 1, 1, 16)], 1, kv_dtype=torch.int8, device=DEVICE)
    with pytest.warns(GraphcompWarning, match="much slower") if DEVICE == "cuda" else nullcontext():
        assert type(default_backend(cache)) is TorchBackend
    with pytest.raises(GraphcompError, match="even size above 16, got 16"):
        TritonBackend(cache)
