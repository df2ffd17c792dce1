"""The page allocator, and the checks on what a batch asks of the cache."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from graphcomp import GraphcompError
from graphcomp.custom_ops import Attention, Batch, KVCache, TorchBackend
from graphcomp.custom_ops._attention.plan import FIELDS, HEADER, make_plan

LAYER = Attention(0, 2, 1, 8, value_size=4)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 12)), max_size=40))
def test_a_block_has_at_most_one_owner_and_none_is_lost(actions):
    cache, held = KVCache([LAYER], 20, block_size=1), []
    for allocate, number in actions:
        if allocate and number > cache.free_blocks:
            with pytest.raises(GraphcompError, match="free blocks"):
                cache.allocate(number)
        elif allocate:
            held.append(cache.allocate(number))
            assert len(held[-1]) == number
        elif held:
            cache.free(held.pop(number % len(held)))
        assert cache.free_blocks == 20 - sum(map(len, held))
    everything = [block for table in held for block in table] + cache.allocate(cache.free_blocks)
    assert sorted(everything) == list(range(20))


@pytest.mark.parametrize("blocks", [[0, 0], [0, 3], [0, 99]])
def test_a_bad_free_frees_nothing(blocks):
    cache = KVCache([LAYER], 4)
    cache.allocate(2)
    with pytest.raises(GraphcompError, match="not allocated"):
        cache.free(blocks)
    assert cache.free_blocks == 2


def test_block_bytes_is_what_a_block_takes():
    model = torch.nn.Sequential(LAYER, Attention(5, 4, 4, 16))
    cache = KVCache(model, 3, block_size=7, dtype=torch.float16)
    taken = sum(tensor.nbytes for layer_id in (0, 5) for tensor in cache.tensors(layer_id))
    assert taken == 3 * KVCache.block_bytes(model, block_size=7, dtype=torch.float16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": [LAYER, Attention(0, 1, 1, 8)]}, "layer_id 0"),
        ({"layers": torch.nn.Linear(1, 1)}, "at least one"),
        ({"blocks": 0}, "blocks must be"),
        ({"blocks": 2**45}, "fewer blocks"),
        ({"dtype": torch.int8}, "torch.int8"),
    ],
)
def test_a_bad_cache_is_refused(arguments, message):
    with pytest.raises(GraphcompError, match=message):
        KVCache(**{"layers": [LAYER], "blocks": 4} | arguments)


@pytest.mark.parametrize(
    ("tables", "cached", "new", "message"),
    [
        ([[0]], [0, 0], [1], "one entry per request"),
        ([0], [0], [1], "list of block lists"),
        ([[0]], [0.5], [1], "integers"),
        ([[0.5]], [0], [1], "integers"),
        ([[0]], [-1], [1], "negative"),
        ([[0]], [2], [1], "take 2 blocks"),
        ([[4]], [0], [1], "Block 4 is outside"),
        ([[-1]], [0], [1], "Block -1 is outside"),
        ([[0], [0, 1]], [0, 2], [2, 1], "Request 0 writes to block 0"),
    ],
)
def test_a_bad_batch_is_refused(tables, cached, new, message):
    with pytest.raises(GraphcompError, match=message):
        TorchBackend(KVCache([LAYER], 4, block_size=2)).prepare(Batch(tables, cached, new))


def test_a_batch_keeps_its_own_copy_of_the_lists():
    tables = [[0]]
    batch = Batch(tables, [0], [1])
    tables[0][0] = 3
    assert batch.block_tables == ((0,),)


@given(
    st.lists(st.tuples(st.integers(0, 300) | st.integers(0, 50_000), st.sampled_from([0, 1, 1, 40]))),
    st.booleans(),
    st.integers(2, 64),
)
def test_a_plan_fits_the_grid_and_scratch_that_graphs_bake_in(requests, decode_only, splits):
    cached, new = [each[0] for each in requests], [1 if decode_only else each[1] for each in requests]
    batch = Batch([[block] for block in range(len(new))], cached, new)
    plan = make_plan(batch, KVCache([LAYER], 999, block_size=2**16, device="meta"), splits, 16)
    assert plan.items <= (batch.tokens + splits - 1 if plan.decode_only else splits)
    counts = plan.numbers[HEADER + FIELDS - 1 :: FIELDS][: plan.items]
    assert set(counts[splits:]) <= {1}


@given(
    st.lists(st.integers(0, 600) | st.integers(0, 9000), min_size=1, max_size=5),
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from(["step", "jump", "idle", "extend", "move"]))),
    st.sampled_from([1, 16, 48, 64, 4096]),
)
def test_a_plan_that_moves_on_equals_a_new_one(lengths, changes, block_size):
    cache, width = KVCache([LAYER], 10**5, block_size=block_size, device="meta"), 12_000 // block_size + 1
    tables = [range(row * width, (row + 1) * width) for row in range(len(lengths))]
    plan = make_plan(Batch(tables, lengths, [1] * len(lengths)), cache, 8, 16)
    for row, change in changes:
        row, new = row % len(lengths), [1] * len(lengths)
        lengths[row] += {"step": 1, "jump": 31}.get(change, 0)
        new[row] = {"idle": 0, "extend": 2}.get(change, 1)
        tables[row] = tables[row][:: -1 if change == "move" else 1]
        for batch in (Batch(tables, lengths, new), Batch(tables, [length ^ 1 for length in lengths], new)):
            fresh = make_plan(batch, cache, 8, 16)
            plan = plan if plan.update_lengths(batch) else fresh
            assert (plan.batch, plan.numbers, plan.decode_only) == (batch, fresh.numbers, fresh.decode_only)


def test_a_plan_lasts_until_a_request_needs_another_block():
    cache, tables = KVCache([LAYER], 16, device="meta"), [[0, 1], range(2, 16)]
    plan = make_plan(Batch(tables, [60, 700], [1, 1]), cache, 8, 16)
    moves = [plan.update_lengths(Batch(tables, [60 + step, 700 + step], [1, 1])) for step in range(1, 5)]
    assert moves == [True, True, True, False]


def test_a_plan_does_not_outlast_a_table_that_can_change_in_place():
    table = torch.tensor([1])
    plan = make_plan(Batch([table], [0], [1]), KVCache([LAYER], 4), 8, 16)
    table[0] = 2
    assert not plan.update_lengths(Batch([table], [1], [1]))
