"""Constants that the Triton kernels of all ops share. Importing this loads Triton."""

import triton
import triton.language as tl

from graphcomp._codegen.launch import interpreted

INTERPRETED = tl.constexpr(interpreted())
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-1e30)  # finite, so that a row which has seen nothing yet gives no NaN


@triton.constexpr_function
def padded(size: int) -> int:
    """The smallest tile side that holds `size` and suits `tl.dot`."""
    return max(16, triton.next_power_of_2(size))
