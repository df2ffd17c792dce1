"""Launch the Double Sparsity kernels. Each function does what its namesake in `reference.py` does.

Grids and scratch sizes follow from the padded row count and `step.room`, so a graph serves any lengths.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.launch import dependent_launch, launch
from graphcomp.custom_ops._attention.kernels.arguments import SplitScratch, Tokens
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.sparse.attend_kernel import attend_kernel
from graphcomp.custom_ops._attention.sparse.select_kernels import score_kernel, select_kernel, write_kernel
from graphcomp.custom_ops._attention.sparse.step import Labels, SparseStep
from graphcomp.custom_ops._attention.tuning import Chip
from graphcomp.custom_ops._device import padded

# Measured on an H100. A wave is one program for each multiprocessor.
_SCORE_TILE, _SCORE_WAVES = 128, 24
_SELECT_TILE, _SELECT_WAVES = 4096, 1
_ATTEND_TILE, _ATTEND_WAVES = 64, 3

_chip = functools.cache(Chip.of)


def write(step: SparseStep, plan: Tensor, tokens: Tokens, labels: Labels, pages: tuple[Tensor, ...]) -> None:
    k, v, (heads, width) = tokens.k, tokens.v, labels.channels.shape
    launch(
        write_kernel,
        (len(k),),
        *(k, v, plan, *labels, *(pages or (None, None)), k.stride(0), v.stride(0)),
        KV_HEADS=heads,
        QK=k.shape[1:].numel() // heads,
        V=v.shape[1:].numel() // heads,
        C=width,
        BLOCK=step.block_size,
        PDL=dependent_launch(k.device),
    )


def select(
    step: SparseStep, plan: Tensor, tokens: Tokens, layer: Attention, labels: Labels, count: int
) -> Tensor:
    q, k, pairs, width = tokens.q, tokens.k, len(tokens.q) * layer.kv_heads, labels.channels.shape[1]
    ranks = q.new_empty(step.room * layer.kv_heads * step.block_size + 16, dtype=torch.int32)
    chosen = q.new_empty((pairs, count), dtype=torch.int32)
    shared = {"KV_HEADS": layer.kv_heads, "BLOCK": step.block_size, "PDL": dependent_launch(q.device)}
    longest, tile = step.room * step.block_size, min(_SCORE_TILE, _rows_in(2**14, width, q))
    launch(
        score_kernel,
        _grid(q, pairs, _SCORE_WAVES, -(-longest // tile)),
        *(q, k, plan, *labels, ranks, q.stride(0), k.stride(0)),
        GROUP=layer.heads // layer.kv_heads,
        QK=layer.head_size,
        C=width,
        TILE=tile,
        num_warps=2,
        num_stages=1,
        **shared,
    )
    grid = _grid(q, pairs, _SELECT_WAVES, -(-longest // _SELECT_TILE))
    launch(select_kernel, grid, ranks, plan, chosen, COUNT=count, TILE=_SELECT_TILE, num_warps=16, **shared)
    return chosen


def attend(
    step: SparseStep, plan: Tensor, tokens: Tokens, layer: Attention, chosen: tuple[Tensor, ...], hot: Any
) -> None:
    q, (pairs, count), group = tokens.q, chosen[0].shape, layer.heads // layer.kv_heads
    width = max(layer.head_size, layer.value_size)
    tile = min(_ATTEND_TILE, _rows_in(2**14, width, q))  # which keeps shared memory under 48 KiB
    tiles = -(-count // tile)
    _, wanted = _grid(q, pairs, _ATTEND_WAVES, 16)
    splits = -(-tiles // -(-tiles // wanted))  # none is empty
    log_totals = q.new_empty((pairs, splits, group), dtype=torch.float32)
    partials = log_totals.new_empty((pairs, splits, group, layer.value_size))
    arrivals = q.new_empty(pairs, dtype=torch.int64)
    launch(
        attend_kernel,
        (pairs, splits),
        *(plan, tokens, *chosen, *(hot or [None] * 4), SplitScratch(partials, log_totals, arrivals)),
        KV_HEADS=layer.kv_heads,
        GROUP=group,
        QK=layer.head_size,
        V=layer.value_size,
        SETTINGS=layer.settings,
        COUNT=count,
        PDL=dependent_launch(q.device),
        TILE=tile,
    )


def _grid(like: Tensor, pairs: int, waves: int, most: int) -> tuple[int, int]:
    """Up to `most` programs for each (request, KV head) pair, and `waves` for each multiprocessor."""
    return pairs, max(1, min(waves * _chip(like.device).multiprocessors // pairs, most))


def _rows_in(size: int, width: int, like: Tensor) -> int:
    """The rows of a tile of `size` bytes. Float32 uses no tensor cores, and large tiles compile slowly."""
    return max(16, size // (padded(width) * (8 if like.dtype == torch.float32 else 2)))
