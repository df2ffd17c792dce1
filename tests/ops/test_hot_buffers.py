"""HiSparse swap. The named cases run at full size on a GPU, and by the reference elsewhere."""

import dataclasses
from unittest.mock import patch

import pytest
import torch
from attention_rig import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st

from graphcomp import GraphcompError
from graphcomp.custom_ops import HotBuffers, copy_misses
from graphcomp.custom_ops._attention.sparse import swap_ops

STATE = ("device_cache", "device_buffer_tokens", "device_buffer_locs", "scratch_locs")


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values).to(DEVICE, dtype).contiguous()


def rows_of(tokens, words):
    return 1_000_003 * tokens.long()[..., None] + torch.arange(words, device=tokens.device)


def make(*, requests=1, hot=4096, page=64, scratch=4096, length=16384, words=72, preloaded=None):
    """Slot r's token t has the host row r * length + t, and the hot buffers start with the first tokens."""
    host = rows_of(torch.arange(requests * length), words)
    locs = torch.randperm(requests * (hot + page + scratch), generator=torch.Generator().manual_seed(0))
    locs, host_locs = locs.view(requests, -1), torch.arange(requests * length).view(requests, length)
    preloaded = hot if preloaded is None else preloaded
    tokens, device = torch.full((requests, hot + page), -1), torch.full((locs.numel(), words), -1)
    tokens[:, :preloaded] = torch.arange(preloaded)
    device[locs[:, :preloaded]] = host[host_locs[:, :preloaded]]
    return HotBuffers(
        host_cache=host.pin_memory() if DEVICE == "cuda" else host,
        device_cache=device.to(DEVICE),
        host_cache_locs=host_locs.to(DEVICE),
        device_buffer_tokens=ints(tokens),
        device_buffer_locs=ints(locs[:, : hot + page]),
        scratch_locs=ints(locs[:, hot + page :]),
        page_size=page,
    )


def arguments(steps, lengths=(16384,) * 4):
    return ints(torch.stack(steps)[None]), ints(lengths), ints([0], torch.int64), ints([1])


def plan(requests=1, entries=8192):
    src = torch.full((requests, entries), -1, device=DEVICE)
    return {"miss_src": src, "miss_dst": src.int(), "miss_count": ints([123] * requests)}


def swap(buffers, args, **extra):
    rows, counts = buffers.swap_speculative(*args, **extra)
    assert_gathered(buffers, rows, args[0])
    return rows, counts.tolist()


def assert_gathered(buffers, rows, tokens):
    assert rows.min() >= 0
    assert torch.equal(buffers.device_cache[rows], rows_of(tokens, buffers.device_cache.shape[1]))


def run_of(start, count):
    return torch.arange(start, start + count)


def disjoint_misses():
    return [
        torch.cat((run_of(0, 4096).roll(137 * step)[: 2048 - count], run_of(4096 + 200 * step, count)))
        for step, count in enumerate((196, 196, 195, 195))
    ]


@pytest.mark.sanitize
def test_a_miss_that_all_steps_share_is_copied_once():
    tokens, *rest = arguments([torch.cat((run_of(0, 1852), run_of(5000, 196)))])
    rows, counts = swap(make(), (tokens.expand(1, 4, -1), *rest))
    assert counts == [196]
    assert (rows == rows[:, :1]).all()


def test_the_misses_of_all_steps_are_resident_together():
    assert swap(make(), arguments(disjoint_misses()))[1] == [782]


def test_another_layer_replays_the_plan():
    buffers, misses = make(), plan()
    swap(buffers, arguments(disjoint_misses()), **misses)
    assert misses["miss_count"].tolist() == [782]
    blank = torch.zeros_like(buffers.device_cache)
    copy_misses(buffers.host_cache, blank, **misses)
    src, dst = misses["miss_src"][0, :782], misses["miss_dst"][0, :782]
    assert torch.equal(blank[dst].cpu(), buffers.host_cache[src.cpu()])
    assert torch.equal(blank[dst], buffers.device_cache[dst])
    assert blank.any(1).sum() == 782


def test_a_padded_request_gets_zeros_and_keeps_its_state():
    buffers, misses = make(requests=2, length=8192), plan(2)
    before = [getattr(buffers, name)[1].clone() for name in STATE[1:]]
    tokens = ints(run_of(0, 2048).repeat(2, 4, 1))
    rows, _ = buffers.swap_speculative(
        tokens, ints([8192] * 8), ints([0, 1], torch.int64), ints([1]), **misses
    )
    assert_gathered(buffers, rows[0], tokens[0])
    assert misses["miss_count"].tolist() == [0, 0]
    assert not rows[1].any()
    torch.testing.assert_close([getattr(buffers, name)[1] for name in STATE[1:]], before)


def test_the_newest_tokens_come_from_the_extra_page():
    buffers, newest, entries = make(), ints(run_of(8188, 4)), ints([0, 7, 31, 63]) + 4096
    buffers.device_buffer_tokens[0, entries] = newest
    buffers.host_cache_locs[0, newest] = -1
    slots = buffers.device_buffer_locs[0, entries]
    buffers.device_cache[slots] = rows_of(newest, 72)
    steps = [torch.cat((run_of(0, 2047), run_of(8188 + step, 1))) for step in range(4)]
    rows, counts = swap(buffers, arguments(steps, run_of(8189, 4)))
    assert counts == [0]
    assert torch.equal(rows[0, :, -1], slots)


@pytest.mark.sanitize
def test_misses_beyond_the_scratch_overwrite_unused_hot_rows():
    buffers, misses, steps = make(), plan(), run_of(4096, 8192).split(2048)
    rows, counts = swap(buffers, arguments(steps), **misses)
    assert counts == [8192] == [len(rows.unique())]
    assert misses["miss_src"].min() >= 0 and misses["miss_dst"].min() >= 0
    assert swap(buffers, arguments([steps[-1]] * 4))[1] == [0]  # the last step's were kept


def test_a_million_tokens():
    buffers = make(length=1_048_648, words=1)
    args = arguments([torch.cat((run_of(0, 2047), run_of(1_048_647, 1)))] * 4, [1_048_648] * 4)
    assert [swap(buffers, args)[1] for _ in range(2)] == [[1], [0]]


@pytest.mark.gpu
def test_a_swap_replays_in_a_graph():
    def steps(first):
        return [
            torch.cat((run_of(0, 2048 - count), run_of(first + 2048 * step, count)))
            for step, count in enumerate((164, 102, 61, 20))
        ]

    buffers, args = make(length=65536), arguments(steps(8192), run_of(65533, 4))
    assert swap(buffers, args)[1] == [347]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows, counts = buffers.swap_speculative(*args)
    for first, misses in [(8192, 0)] * 4 + [(20_000, 347), (20_000, 0)]:
        args[0].copy_(torch.stack(steps(first)))
        graph.replay()
        assert_gathered(buffers, rows, args[0])
        assert counts.tolist() == [misses]


@pytest.mark.parametrize("steps", [1, 5])
def test_a_wrong_step_count_is_refused_before_any_launch(steps):
    buffers = make(hot=8, scratch=0, length=8)
    with patch.object(swap_ops, "ops_for", None), pytest.raises(ValueError, match="2-4 steps") as caught:
        buffers.swap_speculative(*arguments([run_of(0, 1)] * steps, [8] * steps))
    assert isinstance(caught.value, GraphcompError)


def test_one_step_decode_evicts_the_least_recently_used():
    buffers = dataclasses.replace(make(hot=4, page=0, scratch=0, length=9, preloaded=0), scratch_locs=None)
    for tokens, misses in [([0, 1], 2), ([2, 3], 2), ([1, 0], 0), ([4, 5], 2), ([0, 1], 0), ([2, 3], 2)]:
        rows, counts = buffers.swap_decode(ints([tokens]), ints([9]), ints([0], torch.int64), ints([1]))
        assert_gathered(buffers, rows, ints([tokens]))
        assert counts.tolist() == [misses]


@settings(max_examples=settings().max_examples // 2)
@given(
    sizes=st.sampled_from([(1, 6, 6, 0, 0), (2, 5, 7, 2, 3), (4, 5, 3, 4, 17), (3, 7, 37, 1, 2)]),
    words=st.sampled_from([1, 3]),
    real=st.integers(1, 3),
    seed=st.integers(0, 2**32),
)
def test_the_kernels_leave_what_the_reference_leaves(sizes, words, real, seed):
    steps, top_k, hot, page, scratch = sizes
    random = torch.Generator().manual_seed(seed)
    shape = {"hot": hot, "page": page, "scratch": scratch, "words": words, "preloaded": hot // 2}
    ours = make(requests=3, length=48, **shape)
    ours.host_cache_locs[:, 40:] = -1
    ours.device_buffer_tokens[:, hot:] = ints(run_of(40, page))
    theirs = dataclasses.replace(
        ours, **{name: getattr(ours, name).cpu().clone() for name in (*STATE, "host_cache_locs")}
    )
    for _ in range(2):
        tokens = torch.randint(-2, 50, (3, steps, top_k), generator=random).int()
        lengths = torch.randint(20, 52, (3 * steps,), generator=random).int()
        args, results = (tokens, lengths, torch.randperm(3, generator=random), torch.tensor([real]).int()), []
        for buffers, ops in ((ours, swap_ops.KERNELS), (theirs, swap_ops.REFERENCE)):
            device = buffers.device_cache.device
            misses = [each.to(device) for each in plan(3, steps * top_k + 1).values()]
            with (
                patch.object(swap_ops, "ops_for", lambda _, ops=ops: ops),
                patch.object(swap_ops, "_RESOLVE_TILE", 16),
            ):
                rows, _ = buffers._swap(*(each.to(device) for each in args), misses)
            results.append(
                [each.cpu() for each in (rows, *misses, *(getattr(buffers, name) for name in STATE))]
            )
        torch.testing.assert_close(*results, atol=0, rtol=0)

        wanted = (tokens >= 0) & (tokens < lengths.view(3, steps, 1))
        assert torch.equal(rows[:real] >= 0, (wanted & (tokens < 40 + page))[:real])
        stored = (wanted & (tokens < 40))[:real]
        expected = rows_of(args[2][:, None, None] * 48 + tokens, words)
        assert torch.equal(theirs.device_cache[rows[:real][stored]], expected[:real][stored])
        owned = torch.cat((theirs.device_buffer_locs, theirs.scratch_locs), 1)
        assert len(owned.unique()) == owned.numel()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k_tokens": torch.zeros(1, 2, 4, dtype=torch.int64)}, r"int32 \[B, steps, top_k\].*int64"),
        ({"top_k_tokens": torch.zeros(1, 2, 7, dtype=torch.int32)}, r"2 x 7 tokens.*8 \+ 4 rows"),
        ({"seq_lens": torch.zeros(1, dtype=torch.int32)}, r"seq_lens must be torch.int32 \[2\]"),
        ({"req_pool_indices": torch.zeros(1, dtype=torch.int32)}, "req_pool_indices must be torch.int64"),
        ({"num_real_reqs": 1}, "num_real_reqs .* got int"),
        ({"miss_count": torch.zeros(1, dtype=torch.int32)}, "all of miss_src, miss_dst and miss_count"),
        (None, "need steps . top_k = 8 entries"),
    ],
)
def test_wrong_arguments_are_refused_with_what_was_expected(change, message):
    names = ("top_k_tokens", "seq_lens", "req_pool_indices", "num_real_reqs")
    args = dict(zip(names, arguments([run_of(0, 4)] * 2, [8, 8]), strict=True)) | (change or plan(1, 7))
    args = {name: each.to(DEVICE) if torch.is_tensor(each) else each for name, each in args.items()}
    with pytest.raises(GraphcompError, match=message):
        make(hot=8, scratch=4, length=8).swap_speculative(**args)


def test_caches_with_different_rows_are_refused():
    buffers = make(hot=8, scratch=4, length=8)
    with pytest.raises(GraphcompError, match=r"equal rows.*72.*71"):
        dataclasses.replace(buffers, device_cache=buffers.device_cache[:, :71].clone())
