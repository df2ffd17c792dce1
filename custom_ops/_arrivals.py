"""Tell which of a kernel's programs finishes last, so that it can combine the results of all.

The counter is an int64 in uninitialised memory, and counts up from `FRESH`. Any other value is left over from
some tensor, and the first program to arrive replaces it. So a launch needs no zeroing before it and keeps no
memory after it. Leftover bits pass for a count about once in 2**60.
"""

import triton
import triton.language as tl

FRESH = tl.constexpr(0x7FB5A3C97F9E61D0)  # read as floats of any width, it holds a NaN that no op makes


@triton.jit
def look(counter: tl.tensor) -> tl.tensor:
    """Read the counter. Call it early, but after `gdc_wait`, so that its latency passes during the work."""
    return tl.load(counter, volatile=True)


@triton.jit
def arrive(counter: tl.tensor, found: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Whether this program is the last, which sees what the others stored. `found` is from `look`."""
    fresh = tl.full([], FRESH, tl.int64)
    is_counting = (found > fresh) & (found < fresh + programs)
    tl.atomic_cas(counter, tl.where(is_counting, fresh, found), fresh, sem="relaxed")
    tl.debug_barrier()  # every thread's stores come before the one thread's release
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == fresh + programs - 1
    if is_last:  # or a later tensor could overwrite just its low bits, and leave a likely count
        tl.store(counter, 0)
    return is_last
