"""Device functions for picking tokens: floats as integers that sort alike, and stateless random numbers."""

import triton
import triton.language as tl

from graphcomp.custom_ops._sampling import constants

STEP = tl.constexpr(constants.STEP)
FIRST_MULTIPLIER = tl.constexpr(constants.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(constants.SECOND_MULTIPLIER)
NO_TOKEN = tl.constexpr(constants.NO_TOKEN)
LEAST_KEY = tl.constexpr(-(2**63))


@triton.jit
def sort_key(scores: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Pack a score and its index into an int64, so that a maximum is an argmax that prefers low indices."""
    return (to_rank(scores).to(tl.int64) << 32) + (~index).to(tl.uint32).to(tl.int64)


@triton.jit
def key_index(key: tl.tensor) -> tl.tensor:
    return ~key.to(tl.int32)


@triton.jit
def key_score(key: tl.tensor) -> tl.tensor:
    return from_rank((key >> 32).to(tl.int32))


@triton.jit
def to_rank(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with both zeros equal."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_rank(rank: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(rank).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def random_stream(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _mix(_mix(seed.to(tl.int64) + STEP) + position.to(tl.int64) * STEP)


@triton.jit
def uniform_at(place: tl.tensor) -> tl.tensor:
    return tl.minimum((_shift(_mix(place), 1) | 1).to(tl.float32) * 2.0**-63, 1 - 2.0**-24)


@triton.jit
def gumbel(stream: tl.tensor, token: tl.tensor) -> tl.tensor:
    uniform = uniform_at(stream + (token + 1).to(tl.int64) * STEP)
    # -log(1 - u), by its series where 1 - u would round away the digits that matter
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ _shift(bits, 30)) * FIRST_MULTIPLIER
    bits = (bits ^ _shift(bits, 27)) * SECOND_MULTIPLIER
    return bits ^ _shift(bits, 31)


@triton.jit
def _shift(bits: tl.tensor, BY: tl.constexpr) -> tl.tensor:
    return (bits.to(tl.uint64, bitcast=True) >> BY).to(tl.int64, bitcast=True)
