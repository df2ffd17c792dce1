"""Tile sizes for the attention kernels, by rule: an autotuner could not run under graph capture.

The rules were measured on an H100. Other GPUs get tiles that fit 99 KiB of shared memory.
"""

from dataclasses import dataclass
from typing import Any

import torch

from graphcomp.custom_ops._attention import Attention

MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class Chip:
    multiprocessors: int
    hopper: bool

    @staticmethod
    def of(device: torch.device) -> "Chip":
        if device.type != "cuda":
            return Chip(multiprocessors=8, hopper=False)  # the interpreter
        properties = torch.cuda.get_device_properties(device)
        return Chip(properties.multi_processor_count, hopper=properties.major == 9)


@dataclass(frozen=True)
class Tuning:
    """One layer's kernel constants and launch options."""

    packs: int  # programs per decode item or extend tile
    tile_tokens: int  # the most tokens that an extend tile holds
    few_rows: dict[str, Any]  # decode with a multiprocessor per program, where latency decides
    many_rows: dict[str, Any]  # decode where bandwidth decides
    extend: dict[str, Any]


def tune(layer: Attention, block_size: int, dtype: torch.dtype, chip: Chip) -> Tuning:
    group = layer.heads // layer.kv_heads
    pack = max(count for count in range(1, 17) if group % count == 0)
    shape = {
        "HEADS": layer.heads,
        "KV_HEADS": layer.kv_heads,
        "PACK": pack,
        "QK": layer.head_size,
        "V": layer.value_size,
        "BLOCK": block_size,
        "SCALE": layer.scale,
        "CAP": layer.logit_cap,
    }
    width = max(64, 1 << (max(layer.head_size, layer.value_size) - 1).bit_length())
    if dtype == torch.float32:  # exact products use no tensor cores, and large tiles compile slowly
        tile = 32 if width == 64 else 16
        few = many = {"FIRST": tile, "TILE": tile, "num_warps": 4, "num_stages": 2}
        extend = {
            "ROWS": 32 if width < 256 else 16,
            "TILE": tile,
            "EDGE": tile,
            "num_warps": 4,
            "num_stages": 1,
        }
    elif chip.hopper and width <= 128:
        few = {"FIRST": 256, "TILE": 64, "num_warps": 8, "num_stages": 5}
        many = {"FIRST": 64, "TILE": 64, "num_warps": 4, "num_stages": 5}
        extend = {"ROWS": 128, "TILE": 64, "num_warps": 8, "num_stages": 3}
    else:
        tile = 64 if width <= 128 else 32
        few = many = {"FIRST": tile, "TILE": tile, "num_warps": 4, "num_stages": 3}
        extend = {"ROWS": 64, "TILE": tile, "EDGE": tile, "num_warps": 4, "num_stages": 2}
    return Tuning(
        packs=layer.heads // pack,
        tile_tokens=extend["ROWS"] // pack,
        few_rows=shape | few,
        many_rows=shape | many,
        extend=shape | extend | {"WINDOWED": layer.window is not None},
    )
