"""Tile sizes for the grouped products, by rule: an autotuner could not run under graph capture."""

from typing import NamedTuple


class Tiles(NamedTuple):
    rows: int  # of the weight
    depth: int
    warps: int
    stages: int
    band: int = 1
    trigger: int = 1
    unpack: str = "signed"


class Tiling(NamedTuple):
    pairs: int
    gate_up: Tiles
    down: Tiles


def choose(pairs: int, experts: int, scheme: str | None, itemsize: int) -> Tiling:
    depth = 128 if scheme else 64 if itemsize == 2 else 32
    each = pairs / experts
    tiles = Tiles(64, depth, 4, 4) if each <= 48 or itemsize == 4 else Tiles(128, depth, 8, 3, 8)
    return Tiling(16 if each <= 12 or itemsize == 4 else 64 if each <= 48 else 128, tiles, tiles)
