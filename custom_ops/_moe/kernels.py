"""What surrounds the experts' products: sort the pairs into tiles, apply the gate, and add up.

A tile is up to `BM` pairs of one expert. How many there are is known only on the device, so grids are sized
for the most there can be. Nothing is added atomically, so results are the same from run to run.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp.custom_ops._fusion.kernels.epilogue import activation


@triton.jit
def follow(PDL: tl.constexpr) -> None:
    """Wait for the kernel before, and let the next one get ready."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """See `Gate`. Clamping by comparison keeps a NaN."""
    if GATE.limit > 0:
        up = tl.where(up > GATE.limit, GATE.limit, tl.where(up < -GATE.limit, -GATE.limit, up))
        if not GATE.limits_activation:
            gate = tl.where(gate > GATE.limit, GATE.limit, gate)
    if GATE.activation == "silu":
        gate = gate * tl.sigmoid(gate * GATE.slope)
    elif GATE.activation == "relu2":
        gate = tl.where(gate < 0, 0.0, gate * gate)
    else:
        gate = activation(gate, GATE)
    if GATE.limits_activation:
        gate = tl.where(gate > GATE.limit, GATE.limit, gate)
    return gate * (up + GATE.up_offset) if GATE.has_up else gate


@triton.jit
def shared_weight(x: tl.tensor, gate: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """`sigmoid(x @ gate)`, for one row."""
    total = tl.zeros((1024,), tl.float32)
    for at in tl.static_range(0, H, 1024):
        h = at + tl.arange(0, 1024)
        value = tl.load(x + h, h < H, 0.0).to(tl.float32)
        total += value * tl.load(gate + h, h < H, 0.0).to(tl.float32)
    return tl.sigmoid(tl.sum(total))


@triton.jit(do_not_specialize=["pairs", "tiles", "first"])
def sort_kernel(
    ids: tl.tensor,  # [pairs]
    real: tl.tensor,  # [1]: how many tokens are real; None if all are
    live_tokens: tl.tensor,  # [pairs / TOP_K]: whether the token is real
    live_pairs: tl.tensor,  # [pairs]: whether the pair's token is real, and its expert is held
    order: tl.tensor,  # [tiles, BM]: each tile's pairs, then -1
    owners: tl.tensor,  # [tiles]: each tile's expert, or -1
    pairs: tl.tensor,
    tiles: tl.tensor,
    first: tl.tensor,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
    BE: tl.constexpr,  # at least E
    BM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each expert. Each counts all pairs itself, which spares a second launch."""
    follow(PDL)
    expert, step, m = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, BM)
    end = pairs if real is None else tl.minimum(pairs, tl.load(real) * TOP_K)
    counts = tl.zeros((BE,), tl.int32)
    for at in range(0, pairs, BLOCK):
        pair = at + step
        owner = _owner(ids, pair, end, first, E)
        counts += tl.histogram(tl.maximum(owner, 0), BE, owner >= 0)
        if expert == 0:
            tl.store(live_pairs + pair, owner >= 0, pair < pairs)
            tl.store(live_tokens + pair // TOP_K, pair < end, (pair < pairs) & (pair % TOP_K == 0))
    needed = tl.cdiv(counts, BM)
    start = tl.sum(tl.where(tl.arange(0, BE) < expert, needed, 0))

    count = 0
    for at in range(0, end, BLOCK):
        is_mine = _owner(ids, at + step, end, first, E) == expert
        tl.store(order + start * BM + count + tl.cumsum(is_mine.to(tl.int32), 0) - 1, at + step, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    mine = tl.cdiv(count, BM)
    tl.store(order + start * BM + count + m, -1, count + m < mine * BM)
    for at in range(0, tiles - start if expert == E - 1 else mine, BLOCK):
        is_used = at + step < mine
        is_spare = (expert == E - 1) & (start + at + step < tiles)
        tl.store(owners + start + at + step, tl.where(is_used, expert, -1), is_used | is_spare)


@triton.jit
def _owner(ids: tl.tensor, pair: tl.tensor, end: tl.tensor, first: tl.tensor, E: tl.constexpr) -> tl.tensor:
    given = tl.load(ids + pair, pair < end, -1)
    return tl.where((given >= first) & (given - first < E), given - first, -1).to(tl.int32)


@triton.jit
def combine_kernel(
    results: tl.tensor,  # [tokens, TOP_K, H], unwritten where a pair is not live
    weights: tl.tensor,  # [tokens, TOP_K]
    live: tl.tensor,  # [tokens, TOP_K]
    out: tl.tensor,  # [tokens, H]
    residual: tl.tensor,  # [tokens, H]; it and the next three may be None
    shared: tl.tensor,  # [tokens, H]: a shared expert's result
    shared_gate: tl.tensor,  # [H]
    x: tl.tensor,  # [tokens, H]: what the shared expert's gate reads
    factor: tl.tensor,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
    BK: tl.constexpr,  # at least TOP_K
    BH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow(PDL)
    token, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BK)[:, None]
    pair, h = token * TOP_K + slot, tl.program_id(1) * BH + tl.arange(0, BH)
    # With few tokens the time goes by trips to memory, so all that can be asked for at once is.
    is_live = tl.load(live + pair, slot < TOP_K, 0) != 0
    weight = tl.load(weights + pair, slot < TOP_K, 0.0).to(tl.float32)
    skip = tl.load(residual + token * H + h, h < H).to(tl.float32) if residual is not None else 0.0
    added = tl.load(shared + token * H + h, h < H).to(tl.float32) if shared is not None else 0.0
    result = tl.load(results + pair * H + h[None, :], is_live & (h < H)[None, :], 0.0).to(tl.float32)
    if shared_gate is not None:
        added *= shared_weight(x + token * H, shared_gate, H)
    total = tl.sum(result * tl.where(is_live, weight, 0.0), 0) * factor + added + skip
    tl.store(out + token * H + h, total, h < H)
