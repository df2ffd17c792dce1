"""Launch the kernels of one recurrent layer for a prepared batch."""

from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.launch import dependent_launch, launch, power_of_two
from graphcomp.custom_ops._recurrent.batch import SlotBatch
from graphcomp.custom_ops._recurrent.kernels import prompt, step
from graphcomp.custom_ops._recurrent.kernels.common import Conv, Rule
from graphcomp.custom_ops._recurrent.operands import Convolution, DeltaRule
from graphcomp.custom_ops._recurrent.slots import CHUNK, Recurrent

_CHANNELS = 128  # of the convolution, for one program
_VALUES = 32  # channels of a head, for one program of the scan
_REGISTERS = 128  # of a thread, so that a step can start beside the kernel before it
_CELLS = 2048  # of the memory, in one warp's registers


def run(batch: SlotBatch, layer: Recurrent, out: Tensor, conv: Convolution, rule: DeltaRule | None) -> None:
    cache, (steps, prompts, chunks) = batch.cache, batch.programs
    plan, (windows, memories) = cache.plan.tensor, cache.tensors(layer.layer_id)
    slot, pdl = cache.storage.shape[1], dependent_launch(cache.device)
    first = Conv(*_rows(conv.x), conv.weight.contiguous(), _dense(conv.bias), windows)
    window = {"SLOT": slot, "WIDTH": layer.width, "SILU": conv.silu}
    channels, blocks = {"CHANNELS": layer.channels, "BLOCK": _CHANNELS}, -(-layer.channels // _CHANNELS)
    if rule is None:
        if chunks:
            launch(prompt.convolution_kernel, (chunks, blocks), out, plan, first, **window, **channels)
        if steps:
            launch(
                step.convolution_step_kernel, (steps, blocks), out, plan, first, **window, **channels, PDL=pdl
            )
        return

    second = Rule(rule.rates.contiguous(), *_rows(rule.gate), _dense(rule.gain), memories)
    heads, values = layer.heads, layer.value_size
    sizes: dict[str, Any] = {"HEADS": heads, "KEY_HEADS": layer.key_heads, "K": layer.key_size, "V": values}
    if chunks:
        qkv = out.new_empty(conv.x.shape)
        products = out.new_empty((len(out), heads, 2, CHUNK), dtype=torch.float32)
        results = out if rule.gate is None else torch.empty_like(out, dtype=torch.float32)
        dots = sizes | {"PRECISION": "tf32x3" if out.dtype == torch.float32 else "tf32", "num_stages": 1}
        grid = (prompts, heads, -(-values // _VALUES))
        launch(prompt.convolution_kernel, (chunks, blocks), qkv, plan, first, **window, **channels)
        launch(prompt.solve_kernel, (chunks, heads), products, plan, qkv, second, **dots)
        launch(
            prompt.scan_kernel, grid, results, plan, qkv, second, products, **dots, SLOT=slot, BLOCK=_VALUES
        )
        if results is not out:
            norm = {"HEADS": heads, "V": values, "EPS": rule.eps}
            launch(prompt.gated_norm_kernel, (chunks, heads), out, plan, results, second, **norm)
    if steps:
        warps = min(max(power_of_two(layer.key_size) * power_of_two(values) // _CELLS, 1), 16)
        settings = window | sizes | {"EPS": rule.eps, "PDL": pdl, "num_warps": warps, "maxnreg": _REGISTERS}
        launch(step.delta_step_kernel, (steps, heads), out, plan, first, second, **settings)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _rows(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """The kernels take any stride between rows, and none within one."""
    if tensor is None:
        return None, 0
    tensor = tensor if tensor.stride(1) == 1 else tensor.contiguous()
    return tensor, tensor.stride(0)
