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
    """The convolution, the norms of q and k, the delta rule and the gated norm. A program has one head.

    Its time goes by its trips to memory, which queue behind the next kernel's weights. So after the wait it
    makes one. For that q, k and v are rows of one vector, with a channel to a thread: Triton would compute
    a vector of their own in the memory's layout, many times over.
    """
    ROW: tl.constexpr = padded(max(K, V))
    head, i, j = tl.program_id(1), tl.arange(0, padded(K)), tl.arange(0, padded(V))
    part, at = tl.arange(0, 4 * ROW) // ROW, tl.arange(0, 4 * ROW) % ROW
    key_head = part * KEY_HEADS + head // (HEADS // KEY_HEADS)
    channel = tl.where(part < 2, key_head * K, 2 * KEY_HEADS * K + head * V) + at
    live, in_value = (part < 3) & (at < tl.where(part < 2, K, V)), j < V
    cell, in_memory = head * (K * V) + i[:, None] * V + j[None, :], (i < K)[:, None] & in_value[None, :]
    row, source, target, cached, _, _ = read_entry(plan, tl.program_id(0), SLOT)
    if _is_idle(plan, PDL):
        return
    window = _load_window(conv, source, cached, channel, live, WIDTH, PDL)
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
    qkv, window = _convolve(conv, window, row, channel, live, SILU)
    # Heads that share q and k store the same numbers, and change only the column that none of them uses.
    _store_window(conv, window, target, cached, channel, live)
    qkv = tl.reshape(qkv, (4, ROW))
    qkv *= tl.where(tl.arange(0, 4)[:, None] < 2, inverse_length(qkv), 1.0)
    qk, v = tl.split(tl.permute(tl.reshape(qkv, (2, 2, ROW)), (2, 1, 0)))
    q, k = tl.split(qk)
    q, k, v = _shortened(q, padded(K)), _shortened(k, padded(K)), _shortened(tl.split(v)[0], padded(V))

    memory *= tl.exp(g)
    memory += k[:, None] * (beta * (v - tl.sum(memory * k[:, None], 0)))[None, :]
    tl.store(rule.memories + target + cell, memory, in_memory)
    y = tl.sum(memory * q[:, None], 0) * K**-0.5
    if rule.gate is not None:
        y = gated_norm(y, gate, gain, V, EPS)
    tl.store(out + (row * HEADS + head) * V + j, y, in_value)


@triton.jit
def _shortened(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The start of a vector whose rest is zeros."""
    return x if x.shape[0] == SIZE else tl.sum(tl.reshape(x, (x.shape[0] // SIZE, SIZE)), 0)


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
    taps = ()  # asked for before the input, whose change of layout would hold up later loads
    for tap in tl.static_range(len(window) + 1):
        taps += (load(conv.weight + channel * (len(window) + 1) + tap, live),)  # type: ignore[assignment]
    window += (load(conv.x + row * conv.x_stride + channel, live),)
    y = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(len(window)):
        y += window[tap] * taps[tap]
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
