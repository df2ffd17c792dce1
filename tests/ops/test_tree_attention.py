"""A node attends as the last token of its own path would, and compaction leaves that path in the cache."""

import pytest
import torch
from attention_rig import DEVICE

import graphcomp
from graphcomp.custom_ops import Attention, Batch, KVCache
from graphcomp.custom_ops._attention.tree.backend import TreeBackend, begin_pass, compact
from graphcomp.custom_ops._attention.tree.triton_backend import TritonTreeBackend

pytest.importorskip("triton")

both = pytest.mark.parametrize("backend", [TreeBackend, TritonTreeBackend])


class Rig:
    """Requests with random keys and values in scattered pages, then one of padding. All else is NaN."""

    def __init__(self, backend, layer, lengths, *, block_size=16, dtype=torch.float32):
        torch.manual_seed(0)
        pages = (max(lengths) + 128) // block_size + 1
        self.cache = KVCache([layer], len(lengths) * pages, block_size=block_size, dtype=dtype, device=DEVICE)
        self.layer, self.tables = layer, torch.randperm(self.cache.blocks).view(-1, pages)
        self.lengths = torch.tensor([*lengths, 0], device=DEVICE)
        self.sinks = self.random(layer.heads) + 3 if layer.settings.sinks else None
        for stored in self.cache.tensors(0):
            stored.fill_(torch.nan)
            for request, length in enumerate(lengths):
                stored[self.slots(request, length)] = self.random(length, layer.kv_heads, layer.head_size)
                if layer.window:  # what a cache that was taken over from transformers lacks
                    stored[self.slots(request, max(0, length - layer.window + 1))] = torch.nan
        batch = Batch(self.tables.tolist(), lengths, [1] * len(lengths))
        attention = backend(self.cache, requests=len(lengths) + 1, pages=pages, verifying=[0])
        self.context = graphcomp.forward_context(batch=batch, attention=attention)

    def random(self, *shape):
        return torch.randn(shape, device=DEVICE).to(self.cache.dtype)

    def slots(self, request, count):
        place = torch.arange(count)
        return (
            self.tables[request, place // self.cache.block_size],
            slice(None),
            place % self.cache.block_size,
        )

    def stored(self, request, count):
        return [pages[self.slots(request, count)] for pages in self.cache.tensors(0)]

    def expected(self, request, query, k, v):
        """Plain attention of one query to the request's cached tokens and then `k` and `v`."""
        layer, old = self.layer, self.stored(request, int(self.lengths[request]))
        k, v = (
            torch.cat(pair)[-(layer.window or 10**9) :].double() for pair in zip(old, (k, v), strict=True)
        )
        scores = torch.einsum("kgd,lkd->kgl", query.double().unflatten(0, (layer.kv_heads, -1)), k)
        scores = scores * layer.scale
        if self.sinks is not None:
            scores = torch.cat((scores, self.sinks.view(layer.kv_heads, -1, 1)), -1)
        return torch.einsum("kgl,lkd->kgd", scores.softmax(-1)[..., : len(v)], v).flatten()


def random_trees(requests, nodes):
    visible = torch.eye(nodes, dtype=torch.bool).repeat(requests, 1, 1)
    for tree in visible:
        for node in range(1, nodes):
            tree[node] |= tree[torch.randint(min(node, 4), ())]
    return visible.to(DEVICE)


def check_passes(rig, passes, tolerance):
    layer, requests, nodes = rig.layer, len(rig.lengths), sum(passes)
    visible = random_trees(requests, nodes)
    positions = rig.lengths[:, None] + visible.sum(-1) - 1
    heads = (layer.heads, layer.kv_heads, layer.kv_heads)
    qkv, outputs, held = rig.random(requests, nodes, sum(heads), layer.head_size), [], 0
    with rig.context:
        for count in passes:
            these = slice(held, held := held + count)
            begin_pass(rig.lengths, positions[:, these].contiguous(), visible[:, these, :held].contiguous())
            output = layer(*qkv[:, these].flatten(0, 1).split(heads, 1), sinks=rig.sinks)
            outputs.append(output.view(requests, count, -1))

    q, k, v = qkv.split(heads, 2)
    for request, output in enumerate(torch.cat(outputs, 1)[:-1]):
        paths = enumerate(visible[request])
        expected = [
            rig.expected(request, q[request, n], k[request, path], v[request, path]) for n, path in paths
        ]
        torch.testing.assert_close(output.double(), torch.stack(expected), atol=tolerance, rtol=tolerance)
    assert all(output[-1].isfinite().all() for output in outputs)
    kept = rig.lengths.clamp(max=layer.window - 1) if layer.window else rig.lengths
    written = sum(kept.tolist()) + (requests - 1) * nodes
    assert all(pages[:, 0, :, 0].isfinite().sum() == written for pages in rig.cache.tensors(0))


@both
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("layer", "lengths", "passes", "block_size"),
    [
        (Attention(0, 6, 2, 24), [1, 37], [7], 5),
        (Attention(0, 2, 1, 16), [300], [18, 2, 3], 16),
        (Attention(0, 1, 1, 16, window=20), [3, 70], [3, 3], 16),
        (Attention(0, 4, 2, 16, sinks=True), [300], [1], 16),
    ],
    ids=["odd sizes", "splits and held nodes", "window", "sinks and a root alone"],
)
def test_a_node_sees_the_cache_and_its_ancestors(backend, layer, lengths, passes, block_size):
    check_passes(Rig(backend, layer, lengths, block_size=block_size), passes, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "lengths", "passes"),
    [
        (Attention(0, 32, 8, 128), [9000], [16, 16]),
        (Attention(0, 15, 5, 64, window=300), [5, 513, 2000], [64]),
        (Attention(0, 32, 8, 128), [600, 3, 64, 65, 200, 7, 8, 9, 300], [16]),
        (Attention(0, 28, 4, 128), [130, 1, 700], [4, 4, 4]),
        (Attention(0, 64, 8, 64, sinks=True), [130, 2000], [9]),
        (Attention(0, 32, 8, 128), [130, 1500], [1, 2, 4]),
        (Attention(0, 8, 2, 64, window=300, sinks=True), [700], [1]),
    ],
)
def test_real_shapes_in_bfloat16(layer, lengths, passes):
    check_passes(Rig(TritonTreeBackend, layer, lengths, block_size=64, dtype=torch.bfloat16), passes, 2e-2)


@both
@pytest.mark.sanitize
def test_compaction_moves_overlapping_paths(backend):
    rig = Rig(backend, Attention(0, 2, 2, 24), [20, 9], block_size=4)
    before = [rig.stored(0, 20), rig.stored(1, 9)]
    paths = torch.tensor([[0, 2, 3, 5], [6, 9, 9, 9], [12, 14, 15, 15]], device=DEVICE)

    with rig.context:
        compact(torch.tensor([14, 3, 0], device=DEVICE), paths, torch.tensor([3, 1, 2], device=DEVICE))

    for request, order in enumerate(([*range(15), 16, 17, 19, 18, 19], [0, 1, 2, 3, 6, 5, 6, 7, 8])):
        torch.testing.assert_close(rig.stored(request, len(order)), [old[order] for old in before[request]])
