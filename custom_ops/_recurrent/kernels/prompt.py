"""Many tokens for each request, a chunk at a time. `../reference.py` explains the chunked delta rule.

The convolution, the triangular systems and the gated norm take all chunks at once. Only the scan goes through
a request's chunks in order, with its part of the memory in registers.
"""

import triton
import triton.language as tl

from graphcomp.custom_ops._device import padded
from graphcomp.custom_ops._recurrent import slots
from graphcomp.custom_ops._recurrent.kernels.common import (
    Conv,
    Rule,
    activate,
    gated_norm,
    inverse_length,
    load,
    read_entry,
)

CHUNK = tl.constexpr(slots.CHUNK)
_DOUBLINGS = tl.constexpr(slots.CHUNK.bit_length() - 1)


@triton.jit
def convolution_kernel(
    out: tl.tensor,  # [rows, CHANNELS]
    plan: tl.tensor,
    conv: Conv,
    SLOT: tl.constexpr,  # the numbers in a slot
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = channel < CHANNELS
    first, end = _chunks(plan)
    for index in range(first, end, tl.num_programs(0)):
        row, source, target, cached, new, offset = read_entry(plan, index, SLOT)
        token = offset + tl.arange(0, CHUNK)[:, None]
        y = tl.zeros([CHUNK, BLOCK], tl.float32)
        for tap in tl.static_range(WIDTH):
            x = _new_inputs(conv, row, token + (tap + 1 - WIDTH), channel, live & (token < new))
            y += x * load(conv.weight + channel * WIDTH + tap, live)
        if offset == 0:  # no other chunk sees the old window
            for back in tl.static_range(1, WIDTH):
                old = _old_inputs(conv, source, cached, -back, channel, live, WIDTH)
                for at in tl.static_range(WIDTH - back):  # the tokens that reach this far back
                    weight = load(conv.weight + channel * WIDTH + (WIDTH - 1 - back - at), live)
                    y += tl.where(token == at, old * weight, 0.0)
            age = tl.arange(0, triton.next_power_of_2(WIDTH))[:, None]
            last, exists = new - 1 - age, live & (age < WIDTH)
            window = _new_inputs(conv, row, last, channel, exists)
            window += _old_inputs(conv, source, cached, last, channel, exists & (last < 0), WIDTH)
            tl.debug_barrier()  # every thread's loads come before any thread's stores
            tl.store(
                conv.windows + target + channel * WIDTH + (cached + last + WIDTH) % WIDTH, window, exists
            )
        y = activate(y, conv.bias, channel, live, SILU)
        tl.store(out + (row + token) * CHANNELS + channel, y, live & (token < new))


@triton.jit
def solve_kernel(
    products: tl.tensor,  # [rows, HEADS, 2, CHUNK], float32
    plan: tl.tensor,
    qkv: tl.tensor,  # [rows, 2 * KEY_HEADS * K + HEADS * V]
    rule: Rule,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """For each chunk: the matrix that solves its system, and the scores of its queries for its keys."""
    head, i = tl.program_id(1), tl.arange(0, CHUNK)
    down, across = i[:, None], i[None, :]
    first, end = _chunks(plan)
    for index in range(first, end, tl.num_programs(0)):
        row, _, _, _, new, offset = read_entry(plan, index, 0)
        rows, live = row + offset + i, offset + i < new
        q, k, q_scale, k_scale = _queries_and_keys(qkv, rows, live, head, HEADS, KEY_HEADS, K, V)
        g, beta = _rates(rule, rows, live, head, HEADS)
        decay = tl.exp(tl.where(down >= across, g[:, None] - g[None, :], float("-inf"))) * tl.trans(k_scale)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * q_scale * decay
        system = tl.dot(k, tl.trans(k), input_precision=PRECISION) * (k_scale * beta[:, None]) * decay

        # Invert `1 + system`, below the diagonal, in blocks that double. A power series would cancel badly.
        inverse = tl.where(down == across, 1.0, tl.where((down ^ across) == 1, -system, 0.0))
        for level in tl.static_range(1, _DOUBLINGS):
            corner = tl.where((down ^ across) >> level == 1, system, 0.0)
            corner = tl.dot(corner, inverse, input_precision=PRECISION)
            inverse -= tl.dot(inverse, corner, input_precision=PRECISION)
        places = products + (rows[:, None] * HEADS + head) * (2 * CHUNK) + across
        tl.store(places, inverse * beta[None, :], live[:, None])
        tl.store(places + CHUNK, scores, live[:, None])


@triton.jit
def scan_kernel(
    out: tl.tensor,  # [rows, HEADS * V]
    plan: tl.tensor,
    qkv: tl.tensor,
    rule: Rule,
    products: tl.tensor,
    SLOT: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,  # value channels, which never mix
) -> None:
    head, i = tl.program_id(1), tl.arange(0, CHUNK)
    key, value = tl.arange(0, padded(K))[:, None], tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    cell, in_memory = head * (K * V) + key * V + value, (key < K) & (value < V)
    steps = tl.load(plan)
    for index in range(steps + tl.program_id(0), steps + tl.load(plan + 1), tl.num_programs(0)):
        row, source, target, cached, new, _ = read_entry(plan, index, SLOT)
        memory = load(rule.memories + source + cell, in_memory & (cached > 0))
        for offset in range(0, new, CHUNK):
            rows, live = row + offset + i, offset + i < new
            q, k, q_scale, k_scale = _queries_and_keys(qkv, rows, live, head, HEADS, KEY_HEADS, K, V)
            values = qkv + rows[:, None] * (2 * KEY_HEADS * K + HEADS * V) + (2 * KEY_HEADS * K + head * V)
            v = load(values + value, live[:, None] & (value < V))
            places = products + (rows[:, None] * HEADS + head) * (2 * CHUNK) + i[None, :]
            solver, scores = load(places, live[:, None]), load(places + CHUNK, live[:, None])
            g, _beta = _rates(rule, rows, live, head, HEADS)
            total, decay = tl.sum(tl.where(i == CHUNK - 1, g, 0.0)), tl.exp(g)[:, None]

            v -= tl.dot(k, memory, input_precision=PRECISION) * (k_scale * decay)
            u = tl.dot(solver, v, input_precision=PRECISION)
            y = tl.dot(q, memory, input_precision=PRECISION) * (q_scale * decay)
            y = tl.dot(scores, u, y, input_precision=PRECISION)
            tl.store(out + (rows[:, None] * HEADS + head) * V + value, y, live[:, None] & (value < V))
            u *= k_scale * tl.exp(total - g)[:, None]
            memory = tl.dot(tl.trans(k), u, memory * tl.exp(total), input_precision=PRECISION)
        tl.store(rule.memories + target + cell, memory, in_memory)


@triton.jit
def gated_norm_kernel(
    out: tl.tensor,  # [rows, HEADS * V]
    plan: tl.tensor,
    results: tl.tensor,  # the same, in float32
    rule: Rule,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    j = tl.arange(0, padded(V))[None, :]
    channel = tl.program_id(1) * V + j
    first, end = _chunks(plan)
    for index in range(first, end, tl.num_programs(0)):
        row, _, _, _, new, offset = read_entry(plan, index, 0)
        token = offset + tl.arange(0, CHUNK)[:, None]
        at, live = (row + token) * (HEADS * V) + channel, (token < new) & (j < V)
        gate = load(rule.gate + (row + token) * rule.gate_stride + channel, live)
        tl.store(
            out + at, gated_norm(load(results + at, live), gate, load(rule.gain + j, j < V), V, EPS), live
        )


@triton.jit
def _chunks(plan: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The entry of this program's first chunk, and the end of all chunks."""
    start = tl.load(plan) + tl.load(plan + 1)
    return start + tl.program_id(0), start + tl.load(plan + 2)


@triton.jit
def _new_inputs(
    conv: Conv, row: tl.tensor, token: tl.tensor, channel: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Zeros for the tokens before the new ones, which count from 0."""
    return load(conv.x + (row + token) * conv.x_stride + channel, live & (token >= 0))


@triton.jit
def _old_inputs(
    conv: Conv,
    source: tl.tensor,
    cached: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    column = (cached + token + WIDTH) % WIDTH
    return load(conv.windows + source + channel * WIDTH + column, live & (cached > 0))


@triton.jit
def _queries_and_keys(
    qkv: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """q and k, and the factors that normalise them. Left as they are, 16-bit numbers are exact in TF32."""
    i = tl.arange(0, padded(K))[None, :]
    places = qkv + rows[:, None] * (2 * KEY_HEADS * K + HEADS * V) + head // (HEADS // KEY_HEADS) * K + i
    q, k = load(places, live[:, None] & (i < K)), load(places + KEY_HEADS * K, live[:, None] & (i < K))
    return q, k, inverse_length(q) * K**-0.5, inverse_length(k)


@triton.jit
def _rates(
    rule: Rule, rows: tl.tensor, live: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the decay since the chunk began, and beta."""
    places = rule.rates + (rows * HEADS + head) * 2
    return tl.cumsum(load(places, live), 0), load(places + 1, live)
