"""The tile sizes that were measured for the fused kernels. `tiles.py` fits them to a layer.

They were found on an H100 or an H200 by timing whole chains of layers. A kernel's best tiles depend on
what runs beside it, so timing one kernel alone chooses worse. The "transposed" ones are estimates.
"""

import math
from typing import NamedTuple

MANY_ROWS = 1024  # from here on, a quantised layer's tiles stay the same


class Tiles(NamedTuple):
    """How the work is shared out. A program computes `block_m` rows by `block_n` columns of the result."""

    block_n: int
    block_k: int  # input channels in each step of the loop
    warps: int
    stages: int = 1
    lanes: int = 1  # slices of K that a program takes side by side: by warps, or in `one_row` by threads
    l2_prefetch: int = 0  # columns of weights that a program asks the L2 cache for before its wait
    launch_next: int = 0  # the next kernel may start: 0 before the wait, 1 after it, 2 after the product
    split_k: int = 1  # slices of K that different programs take
    block_m: int = 1  # 1 uses no tensor cores
    rows_per_load: int = 1  # of a quantised weight, with one row of input
    holds_all: bool = False  # all the weights wait in registers, and each warp takes `block_k` of a step


_EIGHT_ROWS: dict[str, dict[float, Tiles]] = {
    "rope": {
        1024: Tiles(16, 64, 4, stages=4, lanes=4, l2_prefetch=1024, launch_next=1),
        math.inf: Tiles(16, 128, 4, stages=5, lanes=4, l2_prefetch=1024, launch_next=1),
    },
    "gated": {
        1024: Tiles(16, 64, 4, stages=4, lanes=4, l2_prefetch=1024, launch_next=1),
        1280: Tiles(64, 256, 4, stages=3, l2_prefetch=1024, launch_next=1),
        2048: Tiles(64, 256, 4, stages=3, l2_prefetch=1024, launch_next=2),
        math.inf: Tiles(16, 128, 4, stages=5, lanes=4, l2_prefetch=1024, launch_next=2),
    },
    "transposed": {math.inf: Tiles(64, 128, 4, stages=4)},
    "wide": {math.inf: Tiles(16, 64, 4, stages=4, lanes=4, l2_prefetch=1024, launch_next=1)},
    "plain": {
        1536: Tiles(16, 64, 4, stages=4, lanes=4, l2_prefetch=2048, launch_next=1),
        2048: Tiles(16, 128, 4, stages=5, lanes=4, l2_prefetch=2048),
        2560: Tiles(16, 64, 4, stages=4, lanes=4, l2_prefetch=512, launch_next=1),
        4096: Tiles(16, 128, 4, stages=5, lanes=4, l2_prefetch=1024, launch_next=1),
        8192: Tiles(16, 64, 4, stages=7, lanes=4, l2_prefetch=256, launch_next=1),
        math.inf: Tiles(16, 128, 4, stages=3, lanes=4, l2_prefetch=256, launch_next=1),
    },
}


def _deep(role: str, tiles: Tiles, most: float = math.inf) -> dict[float, Tiles]:
    """A role's table for eight rows, with `tiles` in its place for a K above 3,072 and up to `most`."""
    by_depth = _EIGHT_ROWS[role]
    return dict(sorted(({3072: by_depth[most]} | by_depth | {most: tiles}).items()))


# By the most rows, then by the layer's role (see `Shape`), then by the greatest K.
FLOATING: dict[int, dict[str, dict[float, Tiles]]] = {
    1: {
        "rope": {2048: Tiles(4, 1024, 4), math.inf: Tiles(4, 1024, 2)},
        "gated": {
            768: Tiles(1, 1024, 1),
            1024: Tiles(4, 1024, 2),
            1280: Tiles(2, 2048, 1),
            2048: Tiles(4, 1024, 2),
            2560: Tiles(4, 512, 2),
            math.inf: Tiles(2, 1024, 4),
        },
        "widening": {
            1024: Tiles(8, 1024, 2),
            2048: Tiles(8, 1024, 8),
            3072: Tiles(8, 1024, 4),
            math.inf: Tiles(8, 1024, 8),
        },
        "transposed": {math.inf: Tiles(16, 1024, 8)},
        "wide": {
            1024: Tiles(4, 1024, 4),
            1536: Tiles(4, 2048, 4),
            3072: Tiles(4, 1024, 4),
            math.inf: Tiles(4, 2048, 8),
        },
        "plain": {
            1024: Tiles(1, 1024, 4),
            1536: Tiles(2, 2048, 4),
            2048: Tiles(1, 2048, 1),
            3072: Tiles(2, 4096, 4),
            4096: Tiles(8, 2048, 8, l2_prefetch=512),
            7168: Tiles(4, 2048, 8),
            8192: Tiles(8, 4096, 8),
            10240: Tiles(2, 4096, 4),
            12288: Tiles(4, 4096, 8),
            math.inf: Tiles(4, 8192, 8),
        },
    },
    8: _EIGHT_ROWS,
    16: {  # Each program reads all the rows, so in deep layers it takes more columns.
        **_EIGHT_ROWS,
        "rope": _deep("rope", Tiles(64, 128, 4, stages=4, l2_prefetch=256, launch_next=1)),
        "gated": _deep("gated", Tiles(64, 128, 4, stages=3, l2_prefetch=512, launch_next=2)),
        "plain": _deep("plain", Tiles(32, 128, 4, stages=4, lanes=4, l2_prefetch=1024, launch_next=1), 4096),
    },
    64: {
        "rope": {
            1024: Tiles(32, 128, 4, stages=4, l2_prefetch=1024, launch_next=1),
            math.inf: Tiles(64, 128, 4, stages=4, l2_prefetch=256, launch_next=1),
        },
        "gated": {
            1024: Tiles(64, 64, 4, stages=5, l2_prefetch=1024, launch_next=1),
            2048: Tiles(64, 128, 4, stages=4, l2_prefetch=256, launch_next=1),
            math.inf: Tiles(64, 64, 4, stages=5, l2_prefetch=256, launch_next=2),
        },
        "transposed": {math.inf: Tiles(64, 128, 4, stages=4)},
        "wide": {math.inf: Tiles(64, 64, 4, stages=5, l2_prefetch=1024, launch_next=1)},
        "plain": {
            1024: Tiles(64, 64, 4, stages=5, l2_prefetch=1024, launch_next=1),
            8192: Tiles(64, 128, 4, stages=4, l2_prefetch=256, launch_next=1),
            math.inf: Tiles(64, 128, 4, stages=6, l2_prefetch=256),
        },
    },
}


def _held(block_n: int, warps: int, split_k: int = 1) -> Tiles:
    return Tiles(block_n, 256, warps, split_k=split_k, block_m=SMALL_ROWS, holds_all=True)


# Floating layers whose weights the GPU's registers hold all at once, for 2 to `SMALL_ROWS` rows. By role,
# then by the greatest K and number of columns.
SMALL_ROWS = 8
_SMALL_PAIRED = {(768, 4096): _held(8, 4), (1024, 5120): _held(16, 4)}
SMALL: dict[str, dict[tuple[int, int], Tiles]] = {
    "rope": _SMALL_PAIRED,
    "gated": _SMALL_PAIRED,
    "plain": {
        (1536, 640): _held(8, 8),
        (3072, 2048): _held(16, 8),
        (1024, 4096): _held(16, 4),
        (7168, 1280): _held(32, 4, split_k=4),
    },
}


def _roles(
    rope: Tiles, gated: Tiles, plain: Tiles, deep: Tiles, widening: Tiles | None = None
) -> dict[str, dict[float, Tiles]]:
    by_role = {"rope": rope, "gated": gated, "wide": deep, "widening": widening or plain}
    by_depth = {role: {math.inf: tiles} for role, tiles in by_role.items()}
    return by_depth | {"plain": {8192: plain, math.inf: deep}}


def _few(block_k: int, stages: int, launch_next: int = 2) -> Tiles:
    return Tiles(64, block_k, 4, stages, l2_prefetch=512, launch_next=launch_next)


def _many(block_n: int, block_k: int, stages: int = 3, warps: int = 4) -> Tiles:
    return Tiles(block_n, block_k, warps, stages, launch_next=1)


def _one(block_n: int, rows_per_load: int, block_k: int = 1024, l2_prefetch: int = 512) -> Tiles:
    """For one row, `block_k` is the input channels that each warp holds."""
    return Tiles(block_n, block_k, 0, l2_prefetch=l2_prefetch, rows_per_load=rows_per_load)


_ONE_ROW_OF_BYTES = _roles(_one(8, 2), _one(16, 2), _one(16, 8, 512), _one(32, 4))
# By `WeightFormat.product`, then likewise.
QUANTIZED: dict[str, dict[int, dict[str, dict[float, Tiles]]]] = {
    "int8 x int8": {
        1: _ONE_ROW_OF_BYTES,
        16: _roles(_few(256, 4, 1), _few(256, 4, 1), _few(256, 3), _few(256, 4)),
        64: _roles(_few(256, 3, 1), _few(128, 4), _few(256, 3, 1), _few(256, 3)),
        256: _roles(_many(64, 128), _many(64, 128), _many(64, 128, 4), _many(64, 128, 4)),
        MANY_ROWS: _roles(_many(64, 128), _many(64, 128), _many(128, 128), _many(128, 128)),
    },
    "int8 x float": {
        1: _ONE_ROW_OF_BYTES,
        16: _roles(_few(256, 3, 1), _few(256, 3, 1), _few(256, 3, 1), _few(256, 4)),
        64: _roles(_few(128, 4, 1), _few(128, 3), _few(128, 4, 1), _few(128, 4)),
        256: _roles(_many(64, 64, 4), _many(64, 64), _many(64, 64, 4), _many(64, 64, 4)),
        MANY_ROWS: _roles(_many(64, 64), _many(64, 64), _many(128, 64), _many(128, 64)),
    },
    "int4 x e4m3": {
        1: _roles(_one(8, 4), _one(32, 4), _one(8, 8), _one(32, 4)),
        16: _roles(_few(256, 4), _few(512, 3), _few(256, 4), _few(512, 3)),
        64: _roles(_few(256, 4, 1), _few(256, 3), _few(256, 4, 1), _few(256, 4)),
        MANY_ROWS: _roles(_many(64, 128), _many(128, 128, 4, warps=8), _many(64, 128), _many(64, 128, 4)),
    },
}


def _lanes(block_k: int, stages: int = 3, launch_next: int = 1, l2_prefetch: int = 512) -> Tiles:
    return Tiles(16, block_k, 4, stages, lanes=4, l2_prefetch=l2_prefetch, launch_next=launch_next)


_BLOCKS_OF_64 = _many(64, 128)._replace(block_m=64)
_DECODED = {
    16: _roles(_few(256, 3, 1), _few(256, 3)._replace(block_n=32), _few(256, 3, 1), _few(256, 3, 1)),
    64: _roles(_few(128, 4, 1), _few(128, 3), _few(128, 4, 1), _few(128, 4)),
    MANY_ROWS: _roles(_BLOCKS_OF_64, _many(64, 128, warps=8), _BLOCKS_OF_64, _BLOCKS_OF_64),
}
_GATED_LANES = _lanes(128, launch_next=2, l2_prefetch=0)
# Formats that are decoded, by their bits.
DECODED = {
    4: {
        1: _roles(_one(8, 4), _one(32, 4, l2_prefetch=0), _one(8, 8), _one(32, 8), _one(16, 8)),
        8: _roles(_lanes(128), _GATED_LANES, _lanes(128), _lanes(256)),
        **_DECODED,
    },
    8: {
        1: _roles(_one(8, 2), _one(32, 4, 512), _one(16, 8, 512), _one(16, 2, 2048, 2048)),
        8: _roles(_lanes(128), _GATED_LANES._replace(block_n=8), _lanes(128, l2_prefetch=0), _lanes(128)),
        **_DECODED,
    },
}
# A step takes a quarter of `block_k` from each quarter of a row. Below 256, loads would not fill cache lines.
LOSSLESS = {
    1: _roles(Tiles(2, 1024, 1), Tiles(1, 1024, 1), Tiles(2, 2048, 2), Tiles(4, 2048, 2), Tiles(4, 1024, 1)),
    8: _roles(_lanes(256, 2), _lanes(256, 2, 2), _lanes(256), _lanes(256)),
    16: _roles(*[_lanes(256, 2)] * 4),
    64: _roles(_few(256, 2, 1), _few(256, 3)._replace(warps=8), _few(256, 3, 1), _few(256, 2)),
    MANY_ROWS: _roles(_BLOCKS_OF_64, _many(64, 256, 2, warps=8), _BLOCKS_OF_64, _BLOCKS_OF_64),
}
