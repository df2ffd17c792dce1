"""Padding is used only where it is proved not to change real rows."""

import pytest
import torch
import torch.nn.functional as F

import graphcomp
from graphcomp import GraphcompError, GraphcompWarning
from tests.compiler.kit import (
    DEVICE,
    assert_function,
    assert_same,
    graphed,
    positions,
    rows,
    running_sum,
    through,
)

TABLE = torch.randn(7, 8, device=DEVICE)  # shorter than the bucket of 8
SQUARE = torch.randn(8, 8, device=DEVICE)
LAST = torch.eye(8, device=DEVICE)[-1] * 1000


def into_buffer(x):
    buffer = x.new_zeros(16, 8)
    buffer[: x.shape[0]] = x
    return x + buffer.sum(0)


def scattered(x):
    y = x.clone()
    y[:, x.argmax(1)] = x.new_ones(())
    return y


def masked(x):
    y = x.clone()
    y[y > 0] = 0
    return y


def in_blocks(x):
    """As `[batch, tokens, width]` is flattened: each half of the rows has padding of its own."""
    return torch.stack([x, x.cos()]).view(-1, 8)


def one_of_each_row(x):
    y = x.clone()
    y[positions(x), x.argmax(1)] = x.mean(1)
    return y


def all_of_each_row(x):
    y = x.clone()
    y[positions(x)[:, None], through(running_sum, x).argmax(1)] = x.new_ones(())
    return y


def own_row_and_another(x):
    pairs = positions(x)[:, None].expand(-1, 2).clone()
    pairs[:, 1] = -2
    return through(running_sum, x)[pairs]


def cross_attention(x, **settings):
    memory = SQUARE.view(1, 2, 4, 8)
    return F.scaled_dot_product_attention(x.expand(1, 2, -1, 8), memory, memory, **settings)


MIXING = {
    "triangle": lambda x: x.tril(),
    "mean": lambda x: x - x.mean(0),
    "sum of all": lambda x: x / x.abs().sum(),
    "softmax": lambda x: x.softmax(0),
    "count as a value": lambda x: x / x.shape[0],
    "last row": lambda x: x + x[-1],
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "cat": lambda x: torch.cat([x, x]).view(-1, 16),
    "gram matrix": lambda x: x @ (x.t() @ x),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
    "reshape across tokens": lambda x: x.reshape(8, -1).t(),
    "transposed flatten": lambda x: x.t().flatten(),
    "sort": lambda x: x.sort(0).values,
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "convolution along tokens": lambda x: F.conv1d(
        x.t()[None], TABLE[:, :, None].expand(-1, -1, 3), padding=1
    ),
    "pad": lambda x: F.pad(x, (0, 0, 1, 0)),
    "positions after arithmetic": lambda x: x + TABLE[positions(x) * 1 + 1],
    "an argmax that may pass the table": lambda x: TABLE[(through(running_sum, x) - LAST).argmax(1)],
    "an index clamped on one side": lambda x: TABLE[through(running_sum, x).abs().long().clamp(max=6)],
    "an op's result as indices": lambda x: TABLE[through(running_sum, x).abs().long() % 7 * 1],
    "an argmax after arithmetic": lambda x: TABLE[through(running_sum, x).argmax(1) // 2],
    "positions as probabilities": lambda x: (positions(x) / 6).bernoulli() * 0,
    "tokens last in a linear layer": lambda x: (x.t().contiguous().view(-1, 8) @ SQUARE).view(8, -1),
    "a write into a fixed buffer": into_buffer,
    "a scatter by every token": scattered,
    "a flattened batch as the result": lambda x: in_blocks(x).sin(),
    "a flattened batch restored the wrong way": lambda x: in_blocks(x).view(-1, 2, 8),
    "a flattened batch beside plain rows": lambda x: (in_blocks(x) + x.repeat(1, 2).view(-1, 8)).view(
        2, -1, 8
    ),
    "each row written at every row's index": all_of_each_row,
    "rows picked in reverse": lambda x: x[-1 - positions(x), x.argmax(1)],
    "rows picked by their values": lambda x: x[x[:, :2].argmax(1), positions(x)],
    "row numbers that were overwritten": own_row_and_another,
    "every other row, twice": lambda x: x[positions(x) // 2 * 2],
    "causal cross-attention": lambda x: cross_attention(x, is_causal=True),
}

ROW_WISE = {
    "a masked write": masked,
    "triangles, buckets and gates": lambda x: (
        x.view(-1, 2, 4).triu().flatten(1) + torch.bucketize(x, TABLE[0].sort().values)
    ).unsafe_split(4, 1)[1],
    "norms": lambda x: F.layer_norm(F.rms_norm(x, (8,)), (8,)) + x.softmax(-1) * x.var(1, keepdim=True),
    "heads": lambda x: x.view(-1, 2, 4).transpose(0, 1).flip(-1).sum(0),
    "rows folded with heads": lambda x: (x.reshape(-1, 4) @ TABLE[:4]).view(x.shape[0], -1),
    "a batch dimension": lambda x: torch.cat([x[None], x[None].cos()], -1).squeeze(0),
    "lookup": lambda x: TABLE[x[:, :7].argmax(1)] + F.embedding((x[:, 0] > 0).long(), TABLE),
    "an op's argmax as indices": lambda x: SQUARE[through(running_sum, x).argmax(1).int()],
    "an op's result, clamped or wrapped": lambda x: (
        F.embedding(through(running_sum, x).long().clamp(0, 6), TABLE)
        + TABLE[through(running_sum, x).long() % 7]
    ),
    "an op's top k": lambda x: x.gather(1, through(running_sum, x).topk(2).indices),
    "an op's best two, flattened": lambda x: SQUARE[through(running_sum, x).argsort(1)[:, :2].flatten()],
    "a mask from an op": lambda x: masked(through(running_sum, x)),
    "positions that stop at the table's end": lambda x: x + TABLE[positions(x).clamp(max=6)],
    "top k": lambda x: x.topk(2).values + x.gather(1, x.topk(2).indices),
    "positions as values": lambda x: x * positions(x)[:, None],
    "a slice of a table": lambda x: x + TABLE.repeat(3, 1)[: x.shape[0]],
    "a linear layer over heads": lambda x: F.linear(
        x.view(-1, 2, 4).transpose(0, 1).contiguous(), TABLE[:, :4]
    ),
    "a batch flattened and restored": lambda x: (
        F.layer_norm(in_blocks(x) @ SQUARE, (8,)).relu().topk(3).values.view(2, -1, 3)
    ),
    "one of each row": lambda x: x[positions(x), x.argmax(1)] + one_of_each_row(x).sum(1),
    "a mask read by index": lambda x: (x > 0)[positions(x)[:, None, None], positions(TABLE)[None, None]],
    "indices read by index": lambda x: TABLE[(x > 0).long()[positions(x), x.argmax(1)]],
    "a mask from lengths": lambda x: x * (positions(SQUARE) < x.argmax(1)[:, None]),
    "cross-attention": lambda x: cross_attention(x, attn_mask=x[:, :4]),
    "in place": lambda x: torch.zeros_like(x).add_(x).masked_fill_(x > 0, 1.0),
    "images": lambda x: F.max_pool2d(F.conv2d(x.view(-1, 2, 2, 2), TABLE.view(7, 2, 2, 2), padding=1), 2),
}


@pytest.mark.parametrize("name", MIXING)
def test_code_that_mixes_tokens_gets_exact_graphs_and_one_warning_with_its_line(name):
    with pytest.warns(
        GraphcompWarning, match=r"test_padding.py:\d+: .*padding could change the result"
    ) as warned:
        stats = assert_function(MIXING[name], (rows(3),), (rows(5),), (rows(6),))
    assert len(warned) == 1 and stats.graphs == 3


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_code_is_proved_and_shares_a_graph(name):
    assert assert_function(ROW_WISE[name], (rows(5),), (rows(6),), (rows(7),), strict=True).graphs == 1


def test_strict_raises_and_never_is_quiet():
    with pytest.raises(GraphcompError, match="`mean` mixes tokens"):
        graphed(MIXING["mean"], strict=True)(rows(3))
    assert assert_function(MIXING["mean"], (rows(3),), (rows(2),), padding="never", strict=True).graphs == 2


def test_a_caller_may_vouch_for_padding():
    stats = assert_function(lambda x: x.cumsum(0), (rows(3),), (rows(2),), padding="assume", strict=True)
    assert stats.graphs == 1


def test_shapes_that_come_once_leave_room_and_running_out_is_reported():
    compiled = graphed(MIXING["mean"], capture_sizes=(512,), padding="never")
    for tokens in range(100, 150):
        compiled(rows(tokens))
    for tokens in range(1, 33):
        assert_same(compiled, MIXING["mean"], rows(tokens), calls=2)
    with pytest.warns(GraphcompWarning, match="graphs for 32 shapes") as warned:
        assert_same(compiled, MIXING["mean"], rows(33))
    stats = graphcomp.stats(compiled)
    assert (len(warned), stats.graphs, stats.fallbacks) == (1, 32, 3)


def written_at(x, mask):
    y = x.clone()
    y[positions(x), 2] = mask[:, 0]
    return y


@pytest.mark.parametrize("function", [lambda x, mask: x * mask[: len(x)], written_at])
def test_a_size_that_must_follow_the_tokens_is_named_until_it_is_declared(function):
    calls = [(rows(tokens), rows(tokens)) for tokens in (5, 6)]
    with pytest.warns(GraphcompWarning, match="dimension 0 of .* has to grow with the token count"):
        assert assert_function(function, *calls).graphs == 2
    assert assert_function(function, *calls, dynamic={"x": 0, "mask": 0}, strict=True).graphs == 1


def test_a_mask_is_padded_with_its_ids_unless_their_rows_have_differed(empty_cache):
    def function(ids, mask):
        return TABLE[ids] * mask[positions(ids)[:, None], positions(ids.t())][..., None]

    def call(count, masks):
        return torch.randint(7, (count, 3), device=DEVICE), rows(masks, 3) > 0

    stats = assert_function(function, call(5, 5), call(6, 6), call(7, 7), strict=True)
    assert (stats.traces, stats.graphs) == (1, 1)
    assert_function(function, call(5, 5), call(5, 6), call(6, 9))


@graphcomp.split_op("test_padding::add_mean", fake=lambda x, table: torch.empty_like(x), capturable=True)
def add_mean(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return x + table.float().mean(0)


def test_a_table_with_as_many_rows_by_chance_is_not_padded():
    call = rows(5), rows(5) > 0
    with pytest.warns(GraphcompWarning, match="only by chance"):
        assert_function(lambda x, table: add_mean(x, table), call)
    assert_function(lambda x, table: x + table.float().mean(0), call, padding="assume", strict=True)


def test_an_expanded_argument_is_not_padded_and_says_so():
    with pytest.warns(GraphcompWarning, match="rows share memory"):
        assert_function(lambda x: x * 2, (rows(1).expand(3, 8),))


def test_padded_rows_hold_valid_indices_whatever_came_before():
    def function(positions, offset):
        return F.embedding(positions - offset, TABLE)

    def call(start, tokens):
        return torch.arange(start, start + tokens, device=DEVICE), torch.tensor(start, device=DEVICE)

    assert assert_function(function, call(1000, 4), call(10, 3), call(500, 1)).graphs == 1


def learned_positions(x):
    return x + F.embedding(positions(x), TABLE)


def test_learned_positions_are_padded_as_far_as_their_table_goes():
    calls = [(rows(tokens),) for tokens in (2, 3, 4, 5, 7)]
    assert assert_function(learned_positions, *calls, strict=True).graphs == 3  # of 4, 5 and 7 tokens


def test_positions_with_an_offset_are_padded_as_far_as_their_table_goes():
    calls = [(rows(tokens),) for tokens in (2, 3, 4, 5, 6)]
    stats = assert_function(lambda x: x + F.embedding(positions(x) + 1, SQUARE), *calls, strict=True)
    assert stats.graphs == 3  # of 4, 5 and 6 tokens: a bucket of 8 would ask for row 8


def test_warmup_stops_at_the_end_of_a_table_of_positions():
    compiled = graphed(learned_positions, strict=True)
    graphcomp.warmup(compiled, (rows(3),))
    assert graphcomp.stats(compiled).graphs == 1


def test_a_bucket_past_a_branch_or_a_limit_is_not_used():
    def function(x):
        return x * 2 if x.shape[0] > 6 else x + TABLE[: x.shape[0]]

    assert assert_function(function, (rows(5),), (rows(7),), (rows(6),), (rows(8),)).traces == 2


@pytest.mark.filterwarnings("ignore:.*padding could change")
def test_rows_that_only_the_op_knows_to_be_as_many_are_not_padded_apart():
    columns = torch.tensor([1, 5], device=DEVICE)
    assert_function(lambda x, y: x.index_add(1, columns, y), (rows(3), rows(3, 2)))
