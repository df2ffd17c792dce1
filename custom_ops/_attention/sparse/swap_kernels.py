"""Find each selected token's device row, and copy the missing rows from the host.

The references are in `swap_ops.py`. One program serves a request, in phases with barriers between them. Each
call builds its index from tokens to entries anew, with no clearing, so the buffers are the only state.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit(do_not_specialize=["tokens_known", "host_rows", "buffers_known"])
def resolve_kernel(
    selected: tl.tensor,  # [requests, ENTRIES]
    lengths: tl.tensor,  # [requests, STEPS], or None for no limit
    buffers: tl.tensor,  # [requests]
    real: tl.tensor,  # [1]
    held: tl.tensor,  # [buffers, HOT + PAGE]: tokens, the least recently used first
    locs: tl.tensor,  # [buffers, HOT + PAGE]: their device rows
    scratch: tl.tensor,  # [buffers, SCRATCH]
    host_locs: tl.tensor,  # [buffers, tokens_known], or None: tokens are host rows, shared by no two
    rows: tl.tensor,  # [requests, ENTRIES]
    miss_src: tl.tensor,  # [requests, ENTRIES or more]
    miss_dst: tl.tensor,
    miss_count: tl.tensor,  # [requests]
    index: tl.tensor,  # [requests, tokens_known], or [tokens_known] without `host_locs`
    work: tl.tensor,  # [requests, 3 * HOT + ENTRIES]
    src_stride: tl.tensor,
    dst_stride: tl.tensor,
    tokens_known: tl.tensor,
    host_rows: tl.tensor,
    buffers_known: tl.tensor,
    STEPS: tl.constexpr,
    ENTRIES: tl.constexpr,  # over all steps
    HOT: tl.constexpr,
    PAGE: tl.constexpr,
    SCRATCH: tl.constexpr,
    TILE: tl.constexpr,  # below 2**15, so that two counts share an integer
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    request = tl.program_id(0).to(tl.int64)
    offset = tl.arange(0, TILE)
    rows += request * ENTRIES
    buffer = tl.load(buffers + request, request < tl.load(real), -1).to(tl.int64)
    if (buffer < 0) | (buffer >= buffers_known):
        for at in range(0, ENTRIES, TILE):
            tl.store(rows + at + offset, 0, at + offset < ENTRIES)
        tl.store(miss_count + request, 0)
        return
    selected += request * ENTRIES
    held, locs = held + buffer * (HOT + PAGE), locs + buffer * (HOT + PAGE)
    miss_src, miss_dst = miss_src + request * src_stride, miss_dst + request * dst_stride
    used = work + request * (3 * HOT + ENTRIES)
    by_age, missed = used + HOT, used + 3 * HOT
    if lengths is not None:
        lengths += request * STEPS
    if host_locs is not None:
        index += request * tokens_known

    # The index gives a token its highest claim: the extra page's, the hot buffer's, or its last entry's.
    for at in range(0, ENTRIES, TILE):
        token, valid = _read(selected, lengths, at + offset, tokens_known, STEPS, ENTRIES)
        tl.store(index + token, -1, valid)
    for at in range(0, HOT, TILE):
        tl.store(used + at + offset, 0, at + offset < HOT)
    tl.debug_barrier()
    for at in range(0, ENTRIES, TILE):
        token, valid = _read(selected, lengths, at + offset, tokens_known, STEPS, ENTRIES)
        tl.atomic_max(index + token, at + offset, valid, sem="relaxed", scope="cta")
    empty = 0
    for at in range(0, HOT + PAGE, TILE):
        token = tl.load(held + at + offset, at + offset < HOT + PAGE, -1)
        valid = (token >= 0) & (token < tokens_known)
        tl.atomic_max(index + token, ENTRIES + at + offset, valid, sem="relaxed", scope="cta")
        empty += tl.sum(((token < 0) & (at + offset < HOT)).to(tl.int32))
    tl.debug_barrier()

    misses, repeats = 0, 0
    for at in range(0, ENTRIES, TILE):
        entry = at + offset
        token, valid = _read(selected, lengths, entry, tokens_known, STEPS, ENTRIES)
        claim = tl.load(index + token, valid, -1, cache_modifier=".cg")  # atomics pass the L1 cache by
        hit = claim >= ENTRIES
        tl.store(used + claim - ENTRIES, 1, hit & (claim < ENTRIES + HOT))
        tl.store(rows + entry, tl.load(locs + claim - ENTRIES, hit, -1), entry < ENTRIES)
        if host_locs is None:
            source = token.to(tl.int64)
        else:
            source = tl.load(host_locs + buffer * tokens_known + token, claim == entry, -1)
        miss = (claim == entry) & (source >= 0) & (source < host_rows)
        place = misses + tl.cumsum(miss.to(tl.int32), 0) - 1
        tl.store(missed + place, entry, miss)
        tl.store(miss_src + place, source, miss)
        total = tl.sum(tl.where(miss, 1, tl.where((claim > entry) & (claim < ENTRIES), 1 << 16, 0)))
        misses, repeats = misses + (total & 0xFFFF), repeats + (total >> 16)
    tl.store(miss_count + request, misses)
    tl.debug_barrier()

    admitted = tl.minimum(misses, _sort_by_age(held, locs, used, by_age, empty, HOT, TILE))
    tl.debug_barrier()
    for at in range(0, HOT - admitted, TILE):  # those that stay move up
        stays = at + offset < HOT - admitted
        tl.store(held + at + offset, tl.load(by_age + admitted + at + offset, stays), stays)
        tl.store(locs + at + offset, tl.load(by_age + HOT + admitted + at + offset, stays), stays)
    for at in range(0, misses, TILE):
        miss = at + offset
        entry = tl.load(missed + miss, miss < misses, 0)
        # The last misses, which are the last step's, join the hot buffer.
        joins = (miss < misses) & (miss >= misses - admitted)
        row = tl.load(by_age + HOT + misses - 1 - miss, joins, 0)
        if SCRATCH:
            spare = scratch + buffer * SCRATCH + miss
            evicted, row = row, tl.where(miss < SCRATCH, tl.load(spare, miss < SCRATCH), row)
            tl.debug_barrier()  # threads may hold copies of one entry, and all must read it before it changes
            tl.store(spare, evicted, joins & (miss < SCRATCH))
        tl.store(held + HOT - misses + miss, tl.load(selected + entry), joins)
        tl.store(locs + HOT - misses + miss, row, joins)
        tl.store(miss_dst + miss, row, miss < misses)
        tl.store(rows + entry, row, miss < misses)

    if repeats > 0:
        tl.debug_barrier()
        for at in range(0, ENTRIES, TILE):
            token, valid = _read(selected, lengths, at + offset, tokens_known, STEPS, ENTRIES)
            claim = tl.load(index + token, valid, -1, cache_modifier=".cg")
            repeat = (claim > at + offset) & (claim < ENTRIES)
            tl.store(rows + at + offset, tl.load(rows + claim, repeat), repeat)


@triton.jit
def _read(
    selected: tl.tensor,
    lengths: tl.tensor,
    entry: tl.tensor,
    tokens_known: tl.tensor,
    STEPS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    token = tl.load(selected + entry, entry < ENTRIES, -1)
    valid = (token >= 0) & (token < tokens_known)
    if lengths is not None:
        valid &= token < tl.load(lengths + entry // (ENTRIES // STEPS), entry < ENTRIES, 0)
    return token, valid


@triton.jit
def _sort_by_age(
    held: tl.tensor,
    locs: tl.tensor,
    used: tl.tensor,
    by_age: tl.tensor,
    empty: tl.tensor,
    HOT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """List the empty entries, then the unused, then the used. Returns how many may be evicted."""
    offset = tl.arange(0, TILE)
    hits = tl.zeros([TILE], tl.int32)
    for at in range(0, HOT, TILE):
        hits += tl.load(used + at + offset, at + offset < HOT, 0)
    free = HOT - tl.sum(hits)
    seen_used, seen_empty = 0, 0
    for at in range(0, HOT, TILE):
        live = at + offset < HOT
        token, is_used = tl.load(held + at + offset, live, 0), tl.load(used + at + offset, live, 0)
        flags = tl.where(token < 0, 1 << 16, is_used)
        before = tl.cumsum(flags, 0) - flags
        used_before, empty_before = seen_used + (before & 0xFFFF), seen_empty + (before >> 16)
        place = tl.where(is_used > 0, free + used_before, empty + at + offset - used_before - empty_before)
        place = tl.where(token < 0, empty_before, place)
        tl.store(by_age + place, token, live)
        tl.store(by_age + HOT + place, tl.load(locs + at + offset, live), live)
        total = tl.sum(flags)
        seen_used, seen_empty = seen_used + (total & 0xFFFF), seen_empty + (total >> 16)
    return free


@triton.jit(do_not_specialize=["entries", "host_rows", "device_rows"])
def copy_kernel(
    miss_count: tl.tensor,  # [requests]
    miss_src: tl.tensor,  # [requests, entries]
    miss_dst: tl.tensor,
    host: tl.tensor,  # [host_rows, WIDTH] bytes
    device: tl.tensor,  # [device_rows, WIDTH] bytes
    src_stride: tl.tensor,
    dst_stride: tl.tensor,
    entries: tl.tensor,
    host_rows: tl.tensor,
    device_rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    request = tl.program_id(0).to(tl.int64)
    count = tl.minimum(tl.load(miss_count + request), entries)
    for at in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        miss = at + tl.arange(0, ROWS)
        source = tl.load(miss_src + request * src_stride + miss, miss < count, -1).to(tl.int64)
        target = tl.load(miss_dst + request * dst_stride + miss, miss < count, -1).to(tl.int64)
        inside = (source >= 0) & (source < host_rows) & (target >= 0) & (target < device_rows)
        for first in range(0, WIDTH, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            live = inside[:, None] & (column < WIDTH)
            data = tl.load(host + source[:, None] * WIDTH + column, live)
            tl.store(device + target[:, None] * WIDTH + column, data, live)
