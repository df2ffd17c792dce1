"""Tile sizes for the attention kernels, by rule: an autotuner could not run under graph capture.

The rules were measured on an H100. Other GPUs get tiles that fit 99 KiB of shared memory.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from graphcomp._codegen.launch import power_of_two
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.plan import SPLIT_TOKENS

MAX_HEAD_SIZE = 512
HEAD_STEP = 16  # heads that one program of the write kernel takes
_MAX_SPLITS = 64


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

    decode_packs: int  # programs per decode item
    extend_packs: int  # programs per extend tile
    tile_tokens: int  # the most tokens that an extend tile holds
    splits: int  # decode items among which long requests are shared
    split_tokens: int  # a request is split into no more items than it takes to hold so many each
    decode: dict[float, dict[str, Any]]  # by the most rows. Latency decides for few, and bandwidth for many.
    extend: dict[str, Any]
    write: dict[str, Any]
    tma_tile: tuple[int, int] | None  # the shape that extend fetches by TMA, Hopper's copy engine


def tune(
    layer: Attention, block_size: int, dtype: torch.dtype, chip: Chip, *, int8: bool, pdl: bool
) -> Tuning:
    group = layer.heads // layer.kv_heads
    pack = max(count for count in range(1, 17) if group % count == 0)
    sizes = {
        "HEADS": layer.heads,
        "KV_HEADS": layer.kv_heads,
        "QK": layer.head_size,
        "V": layer.value_size,
        "BLOCK": block_size,
        "PDL": pdl,
    }
    shape = sizes | {"PACK": pack, "SETTINGS": layer.settings}
    width = max(64, power_of_two(max(layer.head_size, layer.value_size)))
    packs, room = layer.heads // pack, chip.multiprocessors
    # These stay under 48 KiB of shared memory, past which the kernels around them lose L1 cache.
    if dtype == torch.float32:  # exact products use no tensor cores, and large tiles compile slowly
        tile = 32 if width == 64 else 16
        few = many = _decode(tile, tile, stages=2)
        extend = _extend(32 if width < 256 else 16, tile, stages=1)
    elif width == 64:
        few, many = _decode(256, 64, stages=5), _decode(64, 64, stages=5)
        extend = _extend(64, 64, stages=3)
    elif width == 128:
        few, many = _decode(128, 32, stages=5), _decode(64, 64, stages=3)
        if int8:
            few, many = _decode(128, 64, stages=5), _decode(64, 64, stages=5)
        extend = _extend(64, 64, stages=3 if chip.hopper else 2)
    elif width == 256:
        few = many = _decode(32, 32, stages=3)
        extend = _extend(64, 32, stages=2)
    else:  # chosen to fit the registers, and not measured
        few = many = _decode(16, 16, stages=3, warps=8)
        extend = _extend(32, 32 if chip.hopper else 16, stages=2, warps=8)
    # All layers share the plan's tiles, so packing heads into these few rows would shorten the others' too.
    extend_pack = pack if width <= 256 else 1

    pack_rows = max(8, power_of_two(pack))  # less work for each warp, which matters where latency decides
    decode, splits = {2 * room // packs: few, math.inf: many}, 3 * room // (2 * packs)
    split_tokens = SPLIT_TOKENS
    if chip.hopper and dtype != torch.float32 and not int8 and width <= 128:
        # With a multiprocessor to itself, a program holds a whole split before its wait. After the wait, each
        # trip to memory would queue behind the next kernel's weights.
        decode = {
            room // packs: _decode(SPLIT_TOKENS, 8192 // width, stages=5, warps=8, rows=pack_rows)
        } | decode
        splits = splits if width == 64 else room // packs  # two of the narrower programs fit side by side
    elif chip.hopper and dtype != torch.float32 and not int8 and width == 256:
        # Wide heads fill a program with few tokens, so even a short request is split. Two such programs
        # fit side by side.
        split_tokens, splits = 64, 2 * room // packs
        decode = {room // packs: _decode(split_tokens, 32, stages=3, warps=8, rows=pack_rows)} | decode

    is_local = layer.settings.is_local
    fits_tma = dtype != torch.float32 and layer.head_size == layer.value_size == width <= 128
    return Tuning(
        decode_packs=packs,
        extend_packs=layer.heads // extend_pack,
        tile_tokens=extend["ROWS"] // extend_pack,
        splits=max(2, min(_MAX_SPLITS, splits)),
        split_tokens=split_tokens,
        decode={rows: shape | constants | {"SPLIT": split_tokens} for rows, constants in decode.items()},
        extend=shape | extend | {"PACK": extend_pack, "LOCAL": is_local},
        write=sizes | {"HEAD_STEP": HEAD_STEP, "num_warps": 4},
        tma_tile=(extend["TILE"], width) if chip.hopper and fits_tma and not is_local else None,
    )


def _decode(first: int, tile: int, stages: int, warps: int = 4, rows: int = 16) -> dict[str, int]:
    # The page lookup takes half of the stages, so 5 keeps two tiles in flight and 3 keeps one.
    return {"ROWS": rows, "FIRST": first, "TILE": tile, "num_warps": warps, "num_stages": stages}


def _extend(rows: int, tile: int, stages: int, warps: int = 4) -> dict[str, int]:
    return {"ROWS": rows, "TILE": tile, "num_warps": warps, "num_stages": stages}
