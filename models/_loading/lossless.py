"""What a lossless scheme adds to loading: its weights must be the floating model's, and take less room."""

from typing import Any

import torch
from torch import Tensor, nn

from graphcomp.custom_ops._quantized.linear import QuantizedLinear
from graphcomp.custom_ops._quantized.weight import QuantizedWeight


def as_held(floats: Tensor, weight: object, dtype: torch.dtype) -> Tensor:
    """What to fill a weight from. A lossless one gets what a floating model of `dtype` would hold."""
    return floats.to(dtype) if _is_lossless(weight) else floats


def unpack_if_larger(model: nn.Module, path: str, dtype: torch.dtype) -> None:
    """Make a linear layer, or experts, floating again if their rows have too many outliers to shrink."""
    module: Any = model.get_submodule(path)
    weights = {name: child for name, child in module.named_children() if _is_lossless(child)}
    if all(each.offsets.nbytes + each.scales.nbytes < each.values.nbytes / 3 for each in weights.values()):
        return
    if isinstance(module, QuantizedLinear):
        linear: Any = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
        linear.weight, linear.bias = _parameter(module.weight.dequantize().to(dtype)), module.bias
        model.set_submodule(path, linear.eval())
        return
    for name, weight in weights.items():
        stack = torch.stack([weight.dequantize(expert).to(dtype) for expert in range(weight.shape[0])])
        delattr(module, name)
        setattr(module, name, _parameter(stack.mT if getattr(module, "is_transposed", False) else stack))


def _is_lossless(weight: object) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.format.is_lossless


def _parameter(floats: Tensor) -> nn.Parameter:
    return nn.Parameter(floats.contiguous(), requires_grad=False)
