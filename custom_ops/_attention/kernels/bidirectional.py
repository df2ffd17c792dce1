"""The kernel of an encoder's attention. Its reference is in `../bidirectional.py`."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._attention.kernels.tiles import empty_state, load_rows, store_rows, weigh
from graphcomp.custom_ops._device import padded


@triton.jit(do_not_specialize=["tokens"])
def bidirectional_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    is_key: tl.tensor,
    length: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    STRIDES: tl.constexpr,  # between tokens and between heads, of q, k, v and out
    GROUP: tl.constexpr,  # query heads that share a key
    SIZE: tl.constexpr,
    SETTINGS: tl.constexpr,
    REACH: tl.constexpr,
    AVERAGES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program serves one head of `ROWS` queries at a time, which are all of one sequence."""
    width = tl.load(length).to(tl.int32)  # no kernel in the chain writes integers
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    head, per_sequence = tl.program_id(1), tl.cdiv(width, ROWS)
    # A graph's grid is fixed, and many short sequences make more tiles than it has programs.
    for tile in range(tl.program_id(0), tl.cdiv(tokens, width) * per_sequence, tl.num_programs(0)):
        start, first = tile // per_sequence * width, tile % per_sequence * ROWS
        end, column = tl.minimum(width, tokens - start), first + tl.arange(0, ROWS)
        token = (start + column).to(tl.int64)
        query = load_rows(q + token * STRIDES[0] + head * STRIDES[1], column < end, SIZE)
        keys = k + start.to(tl.int64) * STRIDES[2] + head // GROUP * STRIDES[3]
        values = v + start.to(tl.int64) * STRIDES[4] + head // GROUP * STRIDES[5]

        nearest, farthest = 0, end
        if REACH is not None:
            nearest, farthest = tl.maximum(first - REACH, 0), tl.minimum(first + ROWS + REACH, end)
        top, total, weighted = empty_state(ROWS, SIZE)
        for at in range(nearest, farthest, TILE):
            other = at + tl.arange(0, TILE)
            key = load_rows(keys + other * STRIDES[2], other < end, SIZE)
            value = load_rows(values + other * STRIDES[4], other < end, SIZE)
            visible = (tl.load(is_key + start + other, other < end, 0) != 0)[None, :]
            if REACH is not None:
                visible &= tl.abs(other[None, :] - column[:, None]) <= REACH
            # For float32, three passes through the tensor cores are as exact as torch's own kernel.
            scores = tl.dot(query, tl.trans(key), input_precision="tf32x3")
            top, total, weights, decay = weigh(top, total, scores, visible, SETTINGS)
            weighted = tl.dot(
                weights.to(value.dtype), value, weighted * decay[:, None], input_precision="tf32x3"
            )

        result = weighted * (1 / tl.where(total == 0, 1.0, total))[:, None]
        if AVERAGES and tl.min(tl.where(column < end, total, 1.0)) == 0:
            sums = tl.zeros([padded(SIZE)], tl.float32)
            for at in range(0, end, TILE):
                row = at + tl.arange(0, TILE)
                sums += tl.sum(load_rows(values + row * STRIDES[4], row < end, SIZE).to(tl.float32), 0)
            result = tl.where((total == 0)[:, None], (sums / end)[None, :], result)
        store_rows(out + token * STRIDES[6] + head * STRIDES[7], result, column < end, SIZE)
