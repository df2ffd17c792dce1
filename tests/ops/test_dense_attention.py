"""The dense attention kernel equals torch's attention, whatever the mask."""

import pytest
import torch
import torch.nn.functional as F

from graphcomp.custom_ops._attention.dense import op

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16  # the interpreter has no bfloat16
LENGTH = 600  # enough for splits


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def heads(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE).to(dtype)


def attend(q, keys, values, mask=None, new=(None, None), positions=None, is_safe=True):
    plan = [] if mask is None else op.dense_plan(mask, positions)
    return op.dense_attention_saving(q, keys, values, plan, *new, 0.2, is_safe, False)


def check(result, q, keys, values, mask=None):
    """The reference adds the mask in float32, as all of torch's kernels do."""
    if mask is not None:
        mask = (mask.float() if mask.is_floating_point() else mask).cpu()
    wide = [tensor.float().cpu() for tensor in (q, keys, values)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*wide, mask, scale=0.2, enable_gqa=True)
    tolerance = max(2 * torch.finfo(q.dtype).eps, 1e-5)
    torch.testing.assert_close(result.float().cpu(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def between(start, end):
    slots = torch.arange(LENGTH, device=DEVICE)
    return ((slots >= start) & (slots < end))[None, None, None]


def additive(mask, value, dtype=torch.float32):
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, value)


MASKS = {
    "a prefix": lambda: between(0, 129),
    "none": lambda: None,
    "a window": lambda: additive(between(203, 590), -torch.inf, HALF),
    "a split's worth of holes": lambda: between(0, 4) | between(597, 600),
    "scattered, for each token": lambda: torch.rand(2, 1, 2, LENGTH, device=DEVICE) < 0.3,
    "a bias for each head": lambda: 3 * heads(1, 4, 1, LENGTH),
    "strided": lambda: heads(1, 1, LENGTH, 2).mT,
    "a mild penalty": lambda: additive(between(0, 1), -3.0),
    "nothing seen": lambda: torch.cat((between(0, 0), between(5, 9))),
    "all of the lowest float": lambda: additive(between(0, 0), torch.finfo(torch.float32).min),
    "the lowest half": lambda: additive(between(7, 50), -65504.0, torch.float16),
    "a NaN": lambda: torch.cat((additive(between(0, 599), torch.nan), additive(between(0, 9), -1e9))),
}


@pytest.mark.parametrize("name", MASKS)
def test_any_mask(name):
    mask = MASKS[name]()
    batch, _, tokens, _ = (1, 1, 1, 1) if mask is None else mask.shape
    q, keys, values = heads(batch, 4, tokens, 32), heads(batch, 2, LENGTH, 32), heads(batch, 2, LENGTH, 48)

    check(attend(q, keys, values, mask), q, keys, values, mask)


@pytest.mark.parametrize(
    "positions",
    [[[128]], [[0], [599]], [[300, 301, 302]], [[-1, 5]], [[9, 9, 3]]],
    ids=["one", "for each sequence", "several", "from the end", "twice the same"],
)
@pytest.mark.sanitize
def test_new_rows_are_seen_and_stored_and_no_masked_slot_is_read(positions):
    positions = torch.tensor(positions, device=DEVICE)
    (batch, count), places = positions.shape, positions % LENGTH
    q, new = heads(batch, 4, count, 32), (heads(batch, 2, count, 32), heads(batch, 2, count, 32))
    mask = torch.arange(LENGTH, device=DEVICE) <= places[:, None, :, None]
    caches = heads(2, batch, LENGTH, 2, 32).transpose(2, 3)
    expected = caches.clone()
    for row, own in enumerate(places.tolist()):
        caches[:, row, :, max(own) :] = caches[:, row, :, own] = torch.nan
    stored = caches.clone()
    for row, own in enumerate(places.tolist()):
        for index, place in enumerate(own):
            expected[:, row, :, place] = stored[:, row, :, place] = torch.stack(new)[:, row, :, index]

    check(attend(q, *caches, mask, new, positions), q, *expected, mask)
    torch.testing.assert_close(caches, stored, rtol=0, atol=0, equal_nan=True)


def test_a_position_out_of_range_stores_nothing():
    q, new, caches = heads(1, 1, 1, 16), heads(2, 1, 1, 2, 16), heads(4, 1, 1, LENGTH, 16)
    before, positions = caches.clone(), torch.tensor([[LENGTH, -LENGTH - 1]], device=DEVICE)

    attend(q, *caches[1:3], between(0, 9), new, positions)

    assert torch.equal(caches, before)


def test_a_plain_softmax_over_nothing_gives_nan():
    q, keys, mask = heads(2, 1, 1, 16), heads(2, 1, LENGTH, 16), torch.cat((between(0, 0), between(0, 3)))

    result = attend(q, keys, keys, mask, is_safe=False)

    assert result[0].isnan().all() and result[1].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "query_heads", "kv_heads", "size", "dtype"),
    [
        (1, 32, 8, 64, HALF),
        (40, 32, 8, 128, torch.float16),
        (3, 32, 1, 80, HALF),
        (1, 4, 2, 256, torch.float32),
    ],
)
def test_real_shapes_from_the_first_slot_to_the_last(batch, query_heads, kv_heads, size, dtype):
    q, length = heads(batch, query_heads, 1, size, dtype=dtype), 9000 // batch
    caches, new = (heads(2, batch, kv_heads, rows, size, dtype=dtype) for rows in (length, 1))
    for place in (0, 128, length // 2, length - 1):
        positions = torch.full((1, 1), place, device=DEVICE)
        mask, expected = torch.arange(length, device=DEVICE) <= positions[None, None], caches.clone()
        expected[..., place : place + 1, :] = new

        check(attend(q, *caches, mask, new, positions), q, *expected, mask)
        assert torch.equal(caches, expected)
