"""Double Sparsity, with and without a host cache, against float64 attention over the chosen tokens."""

import re
from pathlib import Path

import pytest
import torch
from attention_rig import DEVICE, HOOKS
from hypothesis import given, settings
from hypothesis import strategies as st
from sparse_rig import SparseRig

from graphcomp import GraphcompError
from graphcomp.custom_ops import (
    Attention,
    Batch,
    DoubleSparsityBackend,
    HostKVCache,
    KVCache,
    TorchBackend,
    TritonBackend,
)
from graphcomp.custom_ops._attention.kernels.arguments import Tokens
from graphcomp.custom_ops._attention.sparse.step import Labels, SparseStep

both = pytest.mark.parametrize("dense", [TorchBackend, TritonBackend])
# On a GPU only the kernels can read host memory.
OFFLOADING = TritonBackend if DEVICE == "cuda" else TorchBackend
few = settings(max_examples=settings().max_examples // 5)


@pytest.mark.sanitize
@both
def test_both_sides_of_each_switch(dense):
    rig = SparseRig(dense, heavy_tokens=8, threshold=16)
    rig.step({"a": 14, "b": 6})
    rig.step({"a": 1})  # 15 tokens: below the threshold
    rig.step({"a": 1, "b": 0}, padding=2)  # 16: sparse, whatever idle requests hold
    rig.step({"a": 1, "b": 1})  # b has 7, too few to choose from
    rig.step({"a": 1, "b": 1}, padding=1)  # and now 8
    rig.step({"a": 1, "b": 2}, padding=1)  # an extend makes the whole batch dense


@both
def test_choosing_every_token_is_dense_attention(dense):
    sparse, plain = (SparseRig(dense, heavy_tokens=20, threshold=threshold) for threshold in (0, 99))
    for new in (19, 1):
        torch.testing.assert_close(sparse.step({"a": new}), plain.step({"a": new}))


@both
def test_all_channels_select_the_true_best_tokens(dense):
    rig = SparseRig(dense, heads=(1, 1, 16), channels=16, heavy_tokens=3, threshold=0)
    rig.step({"a": 30})
    output = rig.step({"a": 1})
    q, k, v = rig.history["a"].split(16, 1)
    scores, best = (k @ q[-1] / 4).topk(3)
    torch.testing.assert_close(output[0, 0], scores.softmax(0) @ v[best])


@both
@few
@given(
    heads=st.sampled_from([(2, 2, 16), (3, 1, 24), (18, 1, 8)]),
    channels=st.sampled_from([1, 3, 8]),
    block_size=st.sampled_from([1, 6, 128]),
    count=st.sampled_from([1, 7, 70]),
    extra=st.lists(st.integers(0, 70), min_size=1, max_size=2),
    cap=st.sampled_from([None, 2.0]),
    value_size=st.sampled_from([None, 20]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_any_shape_matches_the_definition(dense, count, extra, **shape):
    rig = SparseRig(dense, blocks=300 // shape["block_size"] + 4, heavy_tokens=count, threshold=0, **shape)
    for name, more in enumerate(extra):
        batch, history = rig.batch({name: count - 1 + more}), rig.inputs(count - 1 + more)
        position, layer = torch.arange(len(history)), rig.layers[0]
        blocks = torch.tensor(batch.block_tables[0], dtype=torch.int64)[position // shape["block_size"]]
        for pages, part in zip(rig.cache.tensors(0), history.split(rig.widths, 1)[1:], strict=True):
            pages[blocks, :, position % shape["block_size"]] = part.unflatten(1, (layer.kv_heads, -1))
        rig.history[name] = history
    rig.backend.refresh()
    rig.step(dict.fromkeys(range(len(extra)), 1), padding=1)


SCORES = {
    "normal": lambda n: torch.randn(n),
    "equal": lambda n: torch.zeros(n),
    "few values": lambda n: torch.randint(-2, 2, (n,)).float(),
    "every magnitude": lambda n: torch.randn(n) * 2.0 ** torch.randint(-100, 100, (n,)),
    "neighbours": lambda n: (torch.randint(0, 9, (n,), dtype=torch.int32) + 2**30).view(torch.float32),
    "infinite": lambda n: torch.randn(n) / torch.randint(0, 2, (n,)),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", SCORES)
def test_the_selection_is_exact_whatever_the_scores(kind):
    from graphcomp.custom_ops._attention.sparse import kernels, reference

    torch.manual_seed(0)
    length, count = (70_000, 9000) if DEVICE == "cuda" else (4400, 100)
    layer, channels = Attention(0, 1, 1, 16), torch.zeros((1, 1), dtype=torch.int64, device=DEVICE)
    cache = KVCache([layer], 2, block_size=length // 2, device=DEVICE)
    step = SparseStep.of(Batch([[1, 0]], [length - 1], [1]), cache, count, 0)
    plan = torch.tensor(step.numbers(), dtype=torch.int32, device=DEVICE)
    labels, q = SCORES[kind](length).view(2, 1, -1, 1).to(DEVICE), torch.ones(1, 16, device=DEVICE)
    ours, theirs = (
        ops.select(step, plan, Tokens.of(q, q, q, q), layer, Labels(channels, labels), count)
        for ops in (kernels, reference)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("offload", [False, True])
def test_a_step_that_does_not_save_leaves_no_trace(offload):
    rig = SparseRig(OFFLOADING, offload=offload)
    rig.step({"a": 20})
    before = [pages.clone() for pages in rig.cache.tensors(0)]
    rig.step({"a": 1}, save=False)
    torch.testing.assert_close(list(rig.cache.tensors(0)), before, atol=0, rtol=0, equal_nan=True)
    rig.step({"a": 1})
    rig.step({"a": 1})


@pytest.mark.sanitize
def test_the_kernels_give_the_same_bits_from_a_host_cache():
    shape = {"heads": (2, 1, 16), "layers": 2, "heavy_tokens": 4, "threshold": 10}
    plain, host = (
        SparseRig(TritonBackend, **shape),
        SparseRig(TritonBackend, offload=True, device_share=1 / 16, **shape),
    )
    ways = []
    for new in [{"a": 8}, {"a": 1}, {"a": 1}, {"a": 1}, {"b": 20}, {"a": 1, "b": 1}, {"a": 1, "b": 2}]:
        assert torch.equal(host.step(new, padding=1), plain.step(new, padding=1))
        ways.append(host.backend._pool._mode)
    assert ways == ["resident", "resident", "hot", "hot", "staged", "hot", "direct"]


ACTIONS = st.one_of(
    st.dictionaries(st.sampled_from("abc"), st.just(1), min_size=1),
    st.just(dict.fromkeys("abc", 1)),
    st.dictionaries(st.sampled_from("abc"), st.integers(1, 12), min_size=1),
    st.tuples(st.sampled_from(["replace", "rewind", "plan only"]), st.sampled_from("abc")),
)


@given(st.lists(ACTIONS, min_size=8, max_size=20), st.sampled_from([0.001, 0.02, 0.05, 0.2]))
def test_a_host_cache_never_serves_a_stale_row(actions, share):
    rig = SparseRig(OFFLOADING, layers=2, blocks=128, offload=True, device_share=share, threshold=0)
    rig.step(dict.fromkeys("abc", 9))
    for action in actions:
        match action:
            case ("replace", name):  # by a request of the same length, in the same blocks
                length = len(rig.history[name])
                rig.finish(name)
                rig.step({name: length})
            case ("rewind", name):
                rig.history[name] = rig.history[name][: max(1, len(rig.history[name]) - 2)]
            case ("plan only", name):  # as a capture does
                with rig.context(rig.batch({name: 1})) as context:
                    HOOKS.key(context)
                    HOOKS.prepare(context, 1)
            case new:
                rig.step(new)


@pytest.mark.parametrize("offload", [False, True])
def test_requests_may_share_blocks(offload):
    rig = SparseRig(OFFLOADING, blocks=9, offload=offload, device_share=1)
    rig.step({"a": 48})
    for name in "bc":
        rig.tables[name], rig.history[name] = rig.tables["a"][:], rig.history["a"]
    for _ in range(3):
        rig.step(dict.fromkeys("abc", 1))


def test_rows_that_were_selected_before_come_from_the_device():
    rig = SparseRig(OFFLOADING, offload=True, heavy_tokens=8, threshold=0)
    rig.step({"a": 7})
    rig.step({"a": 1})  # selects all 8
    for pages in rig.cache.tensors(0):
        pages[rig.tables["a"][0], :, :7] = torch.nan
    rig.step({"a": 1})


@pytest.mark.parametrize(
    ("channels", "got"),
    [
        ({}, "KeyError"),
        ({0: [[0, 1]]}, r"\[1, 2\]"),
        ({0: [[0, 1], [2]]}, "ValueError"),
        ({0: [[0.0], [1.0]]}, "float32"),
        ({0: [[0, 1], [2, 2]]}, r"the row \[2, 2\]"),
        ({0: [[0, 1], [2, 16]]}, r"the row \[2, 16\]"),
    ],
)
def test_wrong_channels_are_refused(channels, got):
    with pytest.raises(GraphcompError, match=f"2 equally long rows .* from 0 to 15.*{got}"):
        DoubleSparsityBackend(KVCache([Attention(0, 4, 2, 16)], 4), channels)


def test_what_is_not_supported_is_refused_by_name():
    with pytest.raises(GraphcompError, match=r"DoubleSparsityBackend does not implement .* `window`"):
        DoubleSparsityBackend(KVCache([Attention(0, 1, 1, 16, window=8)], 4), {0: [[0]]})
    with pytest.raises(GraphcompError, match=r"device_share .* at most 1, got 20"):
        DoubleSparsityBackend(KVCache([Attention(0, 1, 1, 16)], 4), {0: [[0]]}, device_share=20)
    with pytest.raises(GraphcompError, match="int8"):
        DoubleSparsityBackend(KVCache([Attention(0, 1, 1, 16)], 4, kv_dtype=torch.int8), {0: [[0]]})
    with pytest.raises(GraphcompError, match="equal KV heads"):
        HostKVCache([Attention(0, 1, 1, 16), Attention(1, 2, 2, 16)], 4)


def test_the_manuals_example_runs():
    examples = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/sparse.md").read_text(), re.DOTALL
    )
    exec(next(each for each in examples if "DoubleSparsityBackend" in each), names := {})
    assert names["hidden"].shape == (1, 64) and names["hidden"].isfinite().all()


class GraphedRig(SparseRig):
    """Runs padded batches by replay, with one graph for each key, and lets nothing wait for the device."""

    def __init__(self, **settings):
        super().__init__(TritonBackend, heads=(32, 8, 128), block_size=64, dtype=torch.bfloat16, **settings)
        self.graphs = {}

    def run(self, batch, qkv, padded, save):
        if not padded:
            return super().run(batch, qkv, padded, save)
        with self.context(batch) as context:
            if (key := (HOOKS.key(context), len(qkv), save)) not in self.graphs:
                HOOKS.prepare(context, len(qkv))
                graph, staged = torch.cuda.CUDAGraph(), torch.empty_like(qkv)
                with torch.cuda.graph(graph):
                    self.graphs[key] = graph, staged, self.attend(staged, save)
        graph, staged, outputs = self.graphs[key]
        torch.cuda.set_sync_debug_mode("error")
        try:
            with self.context(batch) as context:
                HOOKS.prepare(context, len(qkv))
            staged.copy_(qkv)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return outputs.clone()


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "channels"), [(256, 32), (2048, 8)])
def test_graphs_replay_on_both_sides_and_offload_changes_no_bit(count, channels):
    shape = {"layers": 5, "blocks": 800, "channels": channels, "heavy_tokens": count, "threshold": 4096}
    plain, host = GraphedRig(**shape), GraphedRig(offload=True, **shape)

    def step(new):
        decodes = max(new.values()) == 1
        settings = {"padding": 4 - len(new) if decodes else None}
        assert torch.equal(
            host.step(new, check=False, **settings), plain.step(new, check=decodes, **settings)
        )

    step({"a": 4092, "b": 3000})
    for _ in range(8):
        step({"a": 1, "b": 1})
    assert len(plain.graphs) == len(host.graphs) == 2
    for _ in range(4):
        step({"c": 8191})
    for _ in range(6):
        step({"c": 1, "a": 1, "b": 1})
    step({"d": 10})
    step({"c": 1, "d": 1})
    for rig in (plain, host):
        rig.finish("c")
    step({"e": 9000})
    for _ in range(3):
        step({"b": 1, "e": 1})
    assert len(plain.graphs) == 2


@pytest.mark.gpu
def test_dense_decode_waits_for_its_staged_blocks():
    rig = GraphedRig(offload=True, layers=8, blocks=100, threshold=10_000)
    rig.step({"a": 4000}, check=False)
    torch.cuda.synchronize()
    for layer in range(0, 8, 2):  # so that a layer which reads the one before's blocks shows
        rig.cache.tensors(layer)[1].fill_(torch.nan)
    for save in (False, True):
        outputs = rig.step({"a": 1}, padding=0, save=save, check=False)
        assert outputs[::2].isnan().all() and outputs[1::2].isfinite().all()
    assert rig.backend._pool._mode == "staged"
