"""Launch dense attention's kernels, with the tiles of the paged decode kernel."""

import functools
import math

import torch
from torch import Tensor

from graphcomp._codegen.launch import dependent_launch, launch
from graphcomp.custom_ops._attention.dense.kernels import Heads, dense_kernel, plan_kernel
from graphcomp.custom_ops._attention.dense.operands import Operands, Plan, empty_output
from graphcomp.custom_ops._attention.kernels.arguments import SplitScratch
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.settings import AttentionSettings
from graphcomp.custom_ops._attention.tuning import Chip, Tuning, tune

_PLAN_BLOCK = 4096


def make_plan(mask: Tensor, positions: Tensor | None) -> Plan:
    plan, (batch, heads, tokens, length) = Plan.empty(mask), mask.shape
    launch(
        plan_kernel, (tokens, heads, batch),
        mask, _strides(mask)[:3], positions, None if positions is None else _strides(positions),
        plan, length, 0 if positions is None else positions.shape[1],
        STEP=mask.stride(3), BLOCK=_PLAN_BLOCK, PDL=dependent_launch(mask.device), num_warps=8, num_stages=1,
    )  # fmt: skip
    return plan


def attend(operands: Operands, saves: bool) -> Tensor:
    q, keys, values, given_plan, new_keys, new_values, scale, is_safe, prefetch = operands
    (batch, heads, tokens, size), (_, kv_heads, length, value_size) = q.shape, values.shape
    out, rows, plan = empty_output(operands), batch * tokens, Plan(*given_plan) if given_plan else None
    plan_strides = None if plan is None else _strides(plan.peaks)
    # The heads of one program share a row of the mask.
    packed_heads = heads if plan_strides and plan_strides[1] else kv_heads
    tuning = _tuning(heads, packed_heads, size, value_size, q.dtype, q.device)
    tiles = next(tiles for most, tiles in tuning.decode.items() if rows <= most)
    splits = max(1, min(tuning.splits // rows, math.ceil(length / tuning.split_tokens)))
    scratch = SplitScratch(
        q.new_empty((rows, splits, heads, value_size), dtype=torch.float32),
        q.new_empty((rows, splits, heads), dtype=torch.float32),
        q.new_empty(rows * tuning.decode_packs, dtype=torch.int64),
    )
    launch(
        dense_kernel, (rows * tuning.decode_packs, splits),
        out, *map(_heads, (q, keys, values, new_keys, new_values)), plan, plan_strides, scratch,
        tokens, length, float(scale),
        HEADS=heads, KV_HEADS=kv_heads, QK=size, V=value_size, SAVE=saves, SAFE=is_safe, PREFETCH=prefetch,
        STEPS=(keys.stride(2), values.stride(2)), COUNT=0 if new_keys is None else new_keys.shape[2],
        SCALED=AttentionSettings(scale=1.0), PDL=dependent_launch(q.device),
        **{name: tiles[name] for name in ("PACK", "SPLIT", "FIRST", "TILE", "num_warps")},
        # The mask's lookup takes half of the stages, as the pages' does.
        num_stages=tiles["num_stages"] if plan else (tiles["num_stages"] + 1) // 2,
    )  # fmt: skip
    return out


@functools.cache
def _tuning(
    heads: int, kv_heads: int, size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> Tuning:
    layer = Attention(0, heads, kv_heads, size, value_size=value_size)
    return tune(layer, 1, dtype, Chip.of(device), int8=False, pdl=dependent_launch(device))


def _heads(tensor: Tensor | None) -> Heads | None:
    return None if tensor is None else Heads(tensor, *_strides(tensor)[:3])


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """A dimension of size 1 broadcasts."""
    return tuple(
        stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
