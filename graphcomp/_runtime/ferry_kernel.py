"""The kernel that copies a tensor into or out of a graph. Its reference is `Staging.fill`."""

import triton
import triton.language as tl

_WIDTH = tl.constexpr(256)


# A graph's node gets other arguments for each replay, so nothing may be assumed of them.
@triton.jit(do_not_specialize=["source", "target", "given", "wanted", "row"])
def ferry_kernel(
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
