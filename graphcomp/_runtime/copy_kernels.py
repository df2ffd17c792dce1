"""The kernels that copy a tensor into or out of a graph. Their reference is `Staging.fill`."""

import triton
import triton.language as tl

_WIDTH = tl.constexpr(256)


# Its node gets other arguments for each replay, so nothing may be assumed of them.
@triton.jit(do_not_specialize=["tokens", *"abcdefg"])
def address_kernel(
    table: tl.tensor,
    tokens: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    e: tl.tensor,
    f: tl.tensor,
    g: tl.tensor,
) -> None:
    words = tokens, a, b, c, d, e, f, g
    for slot in tl.static_range(len(words)):
        tl.store(table + slot, words[slot].to(tl.int64))


# Nothing is assumed here either, so that one binary serves every tensor.
@triton.jit(do_not_specialize=["fixed", "slot", "size", "padded", "is_inward"])
def copy_node_kernel(
    table: tl.tensor,
    fixed: tl.tensor,  # [size] bytes, the graph's own
    slot: tl.tensor,  # where the table has the address of the caller's tensor
    size: tl.tensor,
    padded: tl.tensor,  # the tokens that `fixed` holds, or 0 if it does not grow with them
    is_inward: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    theirs, rows = tl.load(table + slot).to(tl.pointer_type(tl.uint8)), tl.maximum(padded, 1)
    real = (size * tl.where(padded > 0, tl.load(table), 1) // rows).to(tl.int32)
    row = tl.maximum(size // rows, 1)
    if is_inward != 0:
        copy_kernel(theirs, fixed, real, size, row, BLOCK)
    else:
        copy_kernel(fixed, theirs, real, real, row, BLOCK)


@triton.jit(do_not_specialize=["source", "target", "given", "wanted", "row"])
def copy_kernel(
    source: tl.tensor,  # [given] bytes
    target: tl.tensor,  # [wanted] bytes. Past `given`, the source's last `row` bytes repeat.
    given: tl.tensor,
    wanted: tl.tensor,
    row: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    if (source.to(tl.int64) | target.to(tl.int64) | given | wanted | row) % 8 == 0:
        words: tl.constexpr = tl.pointer_type(tl.int64)
        _copy(source.to(words), target.to(words), given // 8, wanted // 8, row // 8, BLOCK // 8)
    else:
        _copy(source, target, given, wanted, row, BLOCK)


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    given: tl.tensor,
    wanted: tl.tensor,
    row: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK
    for start in range(first, tl.minimum(first + BLOCK, wanted), _WIDTH):
        at = start + tl.arange(0, _WIDTH)
        values = tl.load(source + tl.where(at < given, at, given - row + at % row), at < wanted)
        tl.store(target + at, values, at < wanted)
