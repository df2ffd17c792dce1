"""The tiles of the fused kernels, before they are fitted to a layer.

They were found on an H100 by timing whole chains of layers. A kernel's best tiles depend on what runs
beside it, so timing one kernel alone chooses worse.
"""

import math
from typing import NamedTuple

MANY = 1024  # rows from which a quantised layer's tiles stay the same


class Tiles(NamedTuple):
    """See the kernel's parameters of the same meaning."""

    columns: int
    depth: int
    warps: int
    stages: int = 1
    lanes: int = 1
    ahead: int = 0
    trigger: int = 0
    splits: int = 1
    rows: int = 1
    burst: int = 1


# By the most rows, then by role, then by the greatest depth.
FLOATING: dict[int, dict[str, dict[float, Tiles]]] = {
    1: {
        "rope": {2048: Tiles(4, 1024, 4), math.inf: Tiles(4, 1024, 2)},
        "gated": {1024: Tiles(1, 1024, 1), 2048: Tiles(4, 1024, 2), math.inf: Tiles(2, 1024, 4)},
        "wide": {2048: Tiles(4, 1024, 4), math.inf: Tiles(4, 2048, 8)},
        "plain": {
            1024: Tiles(1, 1024, 4),
            1536: Tiles(2, 2048, 4),
            2048: Tiles(1, 2048, 1),
            4096: Tiles(8, 2048, 8, ahead=512),
            8192: Tiles(8, 4096, 8),
            math.inf: Tiles(4, 8192, 8),
        },
    },
    16: {
        "rope": {
            1024: Tiles(16, 64, 4, stages=4, lanes=4, ahead=1024, trigger=1),
            math.inf: Tiles(16, 128, 4, stages=5, lanes=4, ahead=1024, trigger=1),
        },
        "gated": {
            1024: Tiles(16, 64, 4, stages=4, lanes=4, ahead=1024, trigger=1),
            2048: Tiles(64, 256, 4, stages=3, ahead=1024, trigger=2),
            math.inf: Tiles(16, 128, 4, stages=5, lanes=4, ahead=1024, trigger=2),
        },
        "wide": {math.inf: Tiles(16, 64, 4, stages=4, lanes=4, ahead=1024, trigger=1)},
        "plain": {
            1536: Tiles(16, 64, 4, stages=4, lanes=4, ahead=2048, trigger=1),
            2048: Tiles(16, 128, 4, stages=5, lanes=4, ahead=2048),
            4096: Tiles(16, 128, 4, stages=5, lanes=4, ahead=1024, trigger=1),
            8192: Tiles(16, 64, 4, stages=7, lanes=4, ahead=256, trigger=1),
            math.inf: Tiles(16, 128, 4, stages=3, lanes=4, ahead=256, trigger=1),
        },
    },
    64: {
        "rope": {
            1024: Tiles(32, 128, 4, stages=4, ahead=1024, trigger=1),
            math.inf: Tiles(64, 128, 4, stages=4, ahead=256, trigger=1),
        },
        "gated": {
            1024: Tiles(64, 64, 4, stages=5, ahead=1024, trigger=1),
            2048: Tiles(64, 128, 4, stages=4, ahead=256, trigger=1),
            math.inf: Tiles(64, 64, 4, stages=5, ahead=256, trigger=2),
        },
        "wide": {math.inf: Tiles(64, 64, 4, stages=5, ahead=1024, trigger=1)},
        "plain": {
            1024: Tiles(64, 64, 4, stages=5, ahead=1024, trigger=1),
            8192: Tiles(64, 128, 4, stages=4, ahead=256, trigger=1),
            math.inf: Tiles(64, 128, 4, stages=6, ahead=256),
        },
    },
}


def _roles(rope: Tiles, gated: Tiles, plain: Tiles, deep: Tiles) -> dict[str, dict[float, Tiles]]:
    by_role = {"rope": rope, "gated": gated, "wide": deep}
    return {role: {math.inf: tiles} for role, tiles in by_role.items()} | {
        "plain": {8192: plain, math.inf: deep}
    }


def _few(depth: int, stages: int, trigger: int = 2) -> Tiles:
    return Tiles(64, depth, 4, stages, ahead=512, trigger=trigger)


def _many(columns: int, depth: int, stages: int = 3, warps: int = 4) -> Tiles:
    return Tiles(columns, depth, warps, stages, trigger=1)


def _one(columns: int, burst: int, depth: int = 1024) -> Tiles:
    """`depth` is the columns that each warp holds."""
    return Tiles(columns, depth, 0, ahead=512, burst=burst)


_ONE_ROW_OF_BYTES = _roles(_one(8, 2), _one(16, 2), _one(16, 8, 512), _one(32, 4))
# By scheme, then likewise.
QUANTIZED: dict[str, dict[int, dict[str, dict[float, Tiles]]]] = {
    "w8a8": {
        1: _ONE_ROW_OF_BYTES,
        16: _roles(_few(256, 4, 1), _few(256, 4, 1), _few(256, 3), _few(256, 4)),
        64: _roles(_few(256, 3, 1), _few(128, 4), _few(256, 3, 1), _few(256, 3)),
        256: _roles(_many(64, 128), _many(64, 128), _many(64, 128, 4), _many(64, 128, 4)),
        MANY: _roles(_many(64, 128), _many(64, 128), _many(128, 128), _many(128, 128)),
    },
    "w8a16": {
        1: _ONE_ROW_OF_BYTES,
        16: _roles(_few(256, 3, 1), _few(256, 3, 1), _few(256, 3, 1), _few(256, 4)),
        64: _roles(_few(128, 4, 1), _few(128, 3), _few(128, 4, 1), _few(128, 4)),
        256: _roles(_many(64, 64, 4), _many(64, 64), _many(64, 64, 4), _many(64, 64, 4)),
        MANY: _roles(_many(64, 64), _many(64, 64), _many(128, 64), _many(128, 64)),
    },
    "w4a8": {
        1: _roles(_one(8, 4), _one(32, 4), _one(8, 8), _one(32, 4)),
        16: _roles(_few(256, 4), _few(512, 3), _few(256, 4), _few(512, 3)),
        64: _roles(_few(256, 4, 1), _few(256, 3), _few(256, 4, 1), _few(256, 4)),
        MANY: _roles(_many(64, 128), _many(128, 128, 4, warps=8), _many(64, 128), _many(64, 128, 4)),
    },
}
