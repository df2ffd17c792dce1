"""One token for each request, in one kernel a layer.

Before the wait a kernel reads only the plan and the slots. Both were final before the plan's copy to the
device ended, and no kernel starts across a copy.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._device import padded
from graphcomp.custom_ops._recurrent.kernels.common import (
    Conv,
    Rule,
    activate,
    gated_norm,
    inverse_length,
    load,
    read_entry,
)


@triton.jit
def convolution_step_kernel(
    out: tl.tensor,  # [rows, CHANNELS]
    plan: tl.tensor,
    conv: Conv,
    SLOT: tl.constexpr,  # the numbers in a slot
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = channel < CHANNELS
    row, source, target, cached, _, _ = read_entry(plan, tl.program_id(0), SLOT)
    if _is_idle(plan, PDL):
        return
    window = _load_window(conv, source, cached, channel, live, WIDTH, PDL)
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    y, window = _convolve(conv, window, row, channel, live, SILU)
    tl.store(out + row * CHANNELS + channel, y, live)
    _store_window(conv, window, target, cached, channel, live)


@triton.jit
def delta_step_kernel(
    out: tl.tensor,  # [rows, HEADS * V]
    plan: tl.tensor,
    conv: Conv,
    rule: Rule,
    SLOT: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The convolution, the norms of q and k, the delta rule and the gated norm. A program has one head."""
    head, i, j = tl.program_id(1), tl.arange(0, padded(K)), tl.arange(0, padded(V))
    # q and k are one vector. Triton would compute a shorter one in the memory's layout, many times over.
    both = tl.arange(0, 2 * padded(K))
    qk_channel = (both // padded(K) * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K + both % padded(K)
    v_channel, in_qk, in_value = 2 * KEY_HEADS * K + head * V + j, both % padded(K) < K, j < V
    cell, in_memory = head * (K * V) + i[:, None] * V + j[None, :], (i < K)[:, None] & in_value[None, :]
    row, source, target, cached, _, _ = read_entry(plan, tl.program_id(0), SLOT)
    if _is_idle(plan, PDL):
        return
    qk_window = _load_window(conv, source, cached, qk_channel, in_qk, WIDTH, PDL)
    v_window = _load_window(conv, source, cached, v_channel, in_value, WIDTH, PDL)
    memory = load(rule.memories + source + cell, in_memory & (cached > 0))
    if PDL:
        if rule.gain is not None:
            _prefetch(rule.gain + tl.minimum(j, V - 1))
        gdc_wait()
        gdc_launch_dependents()  # the next kernel's first weights load while this one works

    rates = rule.rates + (row * HEADS + head) * 2
    g, beta = tl.load(rates).to(tl.float32), tl.load(rates + 1).to(tl.float32)
    if rule.gate is not None:
        gate = load(rule.gate + row * rule.gate_stride + head * V + j, in_value)
        gain = load(rule.gain + j, in_value)
    qk, qk_window = _convolve(conv, qk_window, row, qk_channel, in_qk, SILU)
    v, v_window = _convolve(conv, v_window, row, v_channel, in_value, SILU)
    qk = tl.reshape(qk, [2, padded(K)])
    q, k = tl.split(tl.trans(qk * inverse_length(qk)))

    memory *= tl.exp(g)
    memory += k[:, None] * (beta * (v - tl.sum(memory * k[:, None], 0)))[None, :]
    tl.store(rule.memories + target + cell, memory, in_memory)
    y = tl.sum(memory * q[:, None], 0) * K**-0.5
    if rule.gate is not None:
        y = gated_norm(y, gate, gain, V, EPS)
    tl.store(out + (row * HEADS + head) * V + j, y, in_value)
    # Heads that share q and k store the same numbers, and change only the column that none of them uses.
    _store_window(conv, qk_window, target, cached, qk_channel, in_qk)
    _store_window(conv, v_window, target, cached, v_channel, in_value)


@triton.jit
def _is_idle(plan: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """A program reads its entry before it knows that there is one, which saves a trip to memory."""
    is_idle = tl.program_id(0) >= tl.load(plan)
    if PDL and is_idle & (tl.program_id(0) == 0):  # the other idle programs make room at once
        gdc_wait()
    return is_idle


@triton.jit
def _load_window(
    conv: Conv,
    source: tl.tensor,
    cached: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tuple:
    """The earlier inputs, oldest first, as vectors. A matrix would impose its layout on the memory."""
    if PDL:
        _prefetch(conv.weight + tl.where(live, channel, 0) * WIDTH)
    window = ()
    for tap in tl.static_range(WIDTH - 1):
        column = (cached + 1 + tap) % WIDTH
        window += (load(conv.windows + source + channel * WIDTH + column, live & (cached > 0)),)  # type: ignore[assignment]
    return window


@triton.jit
def _convolve(
    conv: Conv, window: tl.tuple, row: tl.tensor, channel: tl.tensor, live: tl.tensor, SILU: tl.constexpr
) -> tuple[tl.tensor, tl.tuple]:
    """The token's result, and the window with its input added."""
    window += (load(conv.x + row * conv.x_stride + channel, live),)
    y = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(len(window)):
        y += window[tap] * load(conv.weight + channel * len(window) + tap, live)
    return activate(y, conv.bias, channel, live, SILU), window


@triton.jit
def _store_window(
    conv: Conv, window: tl.tuple, target: tl.tensor, cached: tl.tensor, channel: tl.tensor, live: tl.tensor
) -> None:
    for tap in tl.static_range(len(window)):
        column = (cached + 1 + tap) % len(window)
        tl.store(conv.windows + target + channel * len(window) + column, window[tap], live)


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    """Ask the L2 cache for weights. Unlike a load, that is safe even if a kernel in flight computes them."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
