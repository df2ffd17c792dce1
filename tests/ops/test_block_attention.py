"""Block attention: fused against spliced, and both against a rotation written out pair by pair."""

import pytest
import torch
from attention_rig import DEVICE, HOOKS, Int8Rig, Rig
from hypothesis import given, settings
from hypothesis import strategies as st

import graphcomp
from graphcomp import GraphcompError
from graphcomp.custom_ops import Attention, Batch, KVCache, TorchBackend, TritonBackend, block_attention

pytest.importorskip("triton")


def uniform(*shape):
    return torch.rand(shape, device=DEVICE) * 2 - 1


def positions_of(batch, rows=0):
    real = [cached + j for cached, new in zip(batch.cached, batch.new, strict=True) for j in range(new)]
    return torch.tensor(real + [0] * (rows - len(real)), dtype=torch.int64, device=DEVICE)


def turned(x, cos, sin, weight, interleaved, norm_first):
    """x: [tokens, heads, size], cos and sin: [tokens, 1, columns]."""

    def norm(x):
        return x if weight is None else x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight

    x, size, columns = x.double(), x.shape[-1], cos.shape[-1]
    x = norm(x) if norm_first else x
    result = x.clone()
    for i in range((size if interleaved else columns) // 2):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + columns // 2)
        of_a, of_b = (i, i) if interleaved and columns < size else (a, b)
        result[..., a] = x[..., a] * cos[..., of_a] - x[..., b] * sin[..., of_a]
        result[..., b] = x[..., b] * cos[..., of_b] + x[..., a] * sin[..., of_b]
    return result if norm_first else norm(result)


def run(rig, batch, qkv, rotary, **options):
    with rig.context(batch) as context:
        if len(qkv) > batch.tokens:
            HOOKS.prepare(context, len(qkv))
        return block_attention(rig.layer, qkv, positions_of(batch, len(qkv)), rotary, **options)


def check(rig, requests, columns, *, padding=0, norms=(False, False), **style):
    layer, batch = rig.layer, rig.batch(requests)
    qkv, rotary = rig.inputs(batch, batch.tokens + padding), uniform(2, 1, 700, 1, columns)
    q_norm, k_norm = (1 + uniform(layer.head_size) / 2 if wanted else None for wanted in norms)
    cos, sin = rotary[:, 0, positions_of(batch, len(qkv))]
    q, k, v = qkv.split(rig.widths, 1)
    q, k = (
        turned(x.unflatten(1, (-1, layer.head_size)), cos, sin, weight, **style).flatten(1).to(x.dtype)
        for x, weight in ((q, q_norm), (k, k_norm))
    )
    expected, pages = rig.expect(batch, torch.cat((q, k, v), 1))
    before = [each.clone() for each in rig.pages]
    for fused in (True, False):
        for each, old in zip(rig.pages, before, strict=True):
            each.copy_(old)
        output = run(rig, batch, qkv, rotary, q_norm=q_norm, k_norm=k_norm, fused=fused, **style)
        rig.assert_output(output, expected)
        torch.testing.assert_close(list(rig.pages), pages, equal_nan=True)


@settings(max_examples=settings().max_examples // 3)  # on a GPU each example compiles a kernel
@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([0, 1, 1, 2, 3])), min_size=1, max_size=3),
    st.sampled_from([(False, 48), (False, 12), (True, 48), (True, 24)]),
    st.tuples(st.booleans(), st.booleans()),
    st.booleans(),
    st.integers(0, 2),
)
def test_any_rope_and_norm_match_the_formula(requests, rope, norms, norm_first, padding):
    rig = Rig(TritonBackend, Attention(0, 8, 2, 48, value_size=32), block_size=5)
    check(rig, requests, rope[1], padding=padding, norms=norms, interleaved=rope[0], norm_first=norm_first)


@pytest.mark.sanitize
@pytest.mark.parametrize("make", [Rig, Int8Rig])
@pytest.mark.parametrize("backend", [TorchBackend, TritonBackend])
def test_prefill_decode_and_several_tokens_share_a_batch(backend, make):
    rig = make(backend, Attention(0, 2, 1, 32), block_size=64)
    several = 31 if DEVICE == "cuda" else 3  # the interpreter takes each token in turn
    for requests in ([(0, 2), (260, 1), (7, 0), (62, several), (5, 1)], [(9, 1), (0, 1)]):
        check(rig, requests, 32, norms=(True, True), interleaved=False, norm_first=True)


@pytest.mark.gpu
def test_more_heads_than_one_program_takes():
    rig = Rig(TritonBackend, Attention(0, 34, 17, 32))
    check(rig, [(3, 1)], 32, interleaved=True, norm_first=False)


def test_a_position_outside_the_table_gives_nan_and_reads_nothing():
    rig = Rig(TritonBackend, Attention(0, 2, 1, 32))
    batch = rig.batch([(3, 1), (4, 1)])
    output = run(rig, batch, rig.inputs(batch), uniform(2, 1, 4, 1, 32))
    assert output[0].isfinite().all() and output[1].isnan().all()


def test_a_subclass_of_the_triton_backend_sees_every_call():
    class Counting(TritonBackend):
        calls = 0

        def forward(self, *arguments):
            self.calls += 1
            super().forward(*arguments)

    rig = Rig(Counting, Attention(0, 2, 1, 32))
    check(rig, [(3, 1)], 32, interleaved=False, norm_first=False)
    assert rig.backend.calls == 2


def test_backward_refuses():
    rig = Rig(TorchBackend, Attention(0, 2, 1, 8))
    batch, weight = rig.batch([(3, 2)]), uniform(8).requires_grad_()
    output = run(rig, batch, rig.inputs(batch), uniform(2, 1, 9, 1, 8), k_norm=weight)
    with pytest.raises(GraphcompError, match="no gradient"):
        output.sum().backward()


@pytest.mark.parametrize("fused", [True, False])
def test_wrong_arguments_are_refused_before_the_cache_is_written(fused):
    rig = Rig(TritonBackend, Attention(0, 2, 1, 32))
    batch = rig.batch([(0, 2)])
    qkv, positions, rotary = rig.inputs(batch), positions_of(batch), uniform(2, 1, 9, 1, 32)
    for change, message in [
        ({"qkv": qkv[:, 1:]}, r"qkv of shape \[tokens, 128\]"),
        ({"qkv": qkv.half()}, r"as torch\.float16"),
        ({"positions": positions[:1]}, r"positions must be int32 or int64 of shape \[2\]"),
        ({"rotary": rotary.half()}, "rotary must be float32"),
        ({"rotary": rotary[:, 0]}, r"shape \[2, 1, length, 1, R\]"),
        ({"rotary": rotary[..., :7]}, "even number of columns, up to 32, got 7"),
        ({"rotary": rotary[..., :8], "interleaved": True}, "got 8 for 32 channels"),
        ({"q_norm": uniform(31)}, r"q_norm must be floats of shape \[32\]"),
        ({"eps": 0}, "eps must be"),
    ]:
        arguments = {"qkv": qkv, "positions": positions, "rotary": rotary} | change
        with rig.context(batch), pytest.raises(GraphcompError, match=message):
            block_attention(rig.layer, **arguments, fused=fused)
    assert all(pages.isnan().all() for pages in rig.pages)


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("make", [Rig, Int8Rig])
@pytest.mark.parametrize(
    "batches",
    [
        [[(0, 1)], [(5000, 1), (3, 1)], [(n, 1) for n in range(256)]],
        [[(0, 2)], [(900, 31), (3000, 1)], [(9, 2)] * 128],
    ],
    ids=["decode", "mixed"],
)
def test_one_graph_serves_every_batch_of_its_kind(batches, make, fused):
    rig = make(TritonBackend, Attention(0, 32, 8, 128), blocks=700, block_size=64, dtype=torch.bfloat16)
    batch, rotary = rig.batch(batches[0]), uniform(2, 1, 8192, 1, 128)
    qkv, positions, graph = rig.inputs(batch, 257), positions_of(batch, 257), torch.cuda.CUDAGraph()
    with rig.context(batch) as context:
        HOOKS.prepare(context, 257)
        with torch.cuda.graph(graph):  # which a wait for the device would end with an error
            output = block_attention(rig.layer, qkv, positions, rotary, fused=fused)
    for requests in batches:
        batch = rig.batch(requests)
        qkv.copy_(rig.inputs(batch, 257))
        positions.copy_(positions_of(batch, 257))
        with rig.context(batch) as context:
            HOOKS.prepare(context, 257)
            graph.replay()
        pages = [each.clone() for each in rig.pages]
        expected = run(rig, batch, qkv, rotary, fused=False)
        assert torch.equal(output[: batch.tokens], expected[: batch.tokens])
        rig.assert_pages(pages)


def compare_at_full_size(layer, rotary, tables, kind, prefix, interleaved):
    """A prefill of 128 tokens, or its end again over a prefix, and a decode, with idle rows beside them."""
    int8, idle = kind != "bf16", [0] * (len(tables) - 1)
    qkv = uniform(128, (layer.heads + 2 * layer.kv_heads) * 128).bfloat16()
    placed = {"dtype": torch.bfloat16, "kv_dtype": torch.int8 if int8 else None, "device": DEVICE}
    cache = KVCache([layer], tables[-1].stop, **placed)
    if int8:
        scale = torch.full((layer.kv_heads * 128,), 127.0)
        cache.set_scales(0, scale, scale, *[0 * scale] * 2 * (kind == "zero points"))
    backend = TritonBackend(cache)

    def attend(cached, rows, fused):
        batch = Batch(tables, [cached, *idle], [len(rows), *idle])
        with graphcomp.forward_context(batch=batch, attention=backend):
            return block_attention(
                layer, rows, positions_of(batch), rotary, interleaved=interleaved, fused=fused
            )

    def from_fresh_caches(cached, rows, fused):
        for pages in cache.tensors(0):
            pages.zero_()
        output = attend(cached, rows, fused)
        if prefix and not cached:
            again = attend(prefix, rows[prefix:], fused)
            rtol, atol = (1e-1, 1e-2) if int8 else (1e-2, 1e-3)
            torch.testing.assert_close(again, output[prefix:], rtol=rtol, atol=atol)
            output = torch.cat((output, again))
        assert not any(pages[2:].any() for pages in cache.tensors(0))
        return output, [pages[:2].float() for pages in cache.tensors(0)]

    for cached, rows in ((0, qkv), (1, qkv[:1])):
        (fused, ours), (spliced, theirs) = (from_fresh_caches(cached, rows, fused) for fused in (True, False))
        torch.testing.assert_close(fused, spliced, rtol=1e-3, atol=1e-2)
        torch.testing.assert_close(ours, theirs, rtol=1e-2 if int8 else 1e-3, atol=1e-3 if int8 else 1e-2)
        assert all(pages.any() for pages in ours)
        if int8 and not cached:
            assert 0.02 < (ours[0].abs() >= 127).float().mean() < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("prefix", [0, 71])
@pytest.mark.parametrize(
    ("interleaved", "kind"), [(True, "bf16"), (True, "int8"), (True, "zero points"), (False, "bf16")]
)
def test_fused_equals_spliced_at_full_size(interleaved, kind, prefix):
    torch.manual_seed(0)
    tables = [range(128 * row, 128 * row + 128) for row in range(5)]
    compare_at_full_size(
        Attention(0, 64, 8, 128), uniform(2, 1, 8192, 1, 128), tables, kind, prefix, interleaved
    )


@pytest.mark.gpu
def test_partial_rope_over_caches_of_4_gb():
    torch.manual_seed(0)
    tables = [range(2050 * row, 2050 * row + 2050) for row in range(64)]
    compare_at_full_size(Attention(0, 24, 2, 128), uniform(2, 1, 131_072, 1, 64), tables, "bf16", 0, False)
