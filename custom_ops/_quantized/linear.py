"""The quantised linear layer, and the private op that stands for it in a graph.

The op here is the reference. Its GPU kernel is the fused layer's, and `_fusion/op.py` registers that.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._checks import FLOATS
from graphcomp.custom_ops._quantized.formats import FORMATS, Packed, linear_reference
from graphcomp.custom_ops._quantized.weight import QuantizedWeight


class QuantizedLinear(nn.Module):
    """`nn.Linear` for inference, with a weight of 12, 8 or 4 bits. The result has the input's dtype.

    Make one with `from_linear`, or fill `weight` with its `quantize_` or `fill_`, or load a state dict.

    Args:
        scheme: The name of a weight format, as listed in docs/quantization.md.
        group_size: Input channels that share a weight scale. The default depends on the scheme.
        static_input: Divide activations by `weight.input_scale`, not by a scale found for each token.
        reordered: A group's input channels need not be neighbours. See `QuantizedWeight.fill_`.
        dtype: Of the bias.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        scheme: str,
        group_size: int | None = None,
        static_input: bool = False,
        reordered: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = QuantizedWeight(
            (out_features, in_features),
            scheme,
            group_size=group_size,
            static_input=static_input,
            reordered=reordered,
            device=device,
        )
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self.bias = nn.Parameter(zeros, requires_grad=False) if bias else None

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, scheme: str, *, group_size: int | None = None
    ) -> "QuantizedLinear":
        """A quantised copy of `linear`, on its device."""
        layer = cls(
            linear.in_features,
            linear.out_features,
            linear.bias is not None,
            scheme=scheme,
            group_size=group_size,
            device=linear.weight.device,
            dtype=linear.weight.dtype,
        )
        layer.weight.quantize_(linear.weight)
        if layer.bias is not None:
            layer.bias.copy_(linear.bias.detach())
        return layer

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if x.shape[-1:] != (self.in_features,) or x.dtype not in FLOATS or x.device != weight.values.device:
            raise GraphcompError(
                f"This layer takes [..., {self.in_features}] in bfloat16, float16 or float32 on "
                f"{weight.values.device}, got {list(x.shape)} in {x.dtype} on {x.device}."
            )
        rows = x if x.dim() == 2 else x.reshape(-1, self.in_features)
        if weight.order is not None:
            rows = rows.index_select(1, weight.order)
        result = quantized_linear(
            rows, weight.values, weight.scales, weight.offsets, weight.input_scale, self.bias, weight.scheme
        )
        return result if x.dim() == 2 else result.view(*x.shape[:-1], self.out_features)


def reference(x: Tensor, *args: Any) -> Tensor:
    *tensors, bias, scheme = args
    result = linear_reference(x, Packed(*tensors), FORMATS[scheme])
    return (result if bias is None else result + bias).to(x.dtype)


def _refuse_gradient(*_: Any) -> NoReturn:
    raise GraphcompError(
        "QuantizedLinear has no gradient. Train a floating layer, and quantise it afterwards."
    )


_library = torch.library.Library("graphcomp", "FRAGMENT")
_library.define(
    "_quantized_linear(Tensor x, Tensor values, Tensor scales, Tensor? offsets, Tensor? input_scale, "
    "Tensor? bias, str scheme) -> Tensor"
)
_library.impl("_quantized_linear", reference, "CompositeExplicitAutograd")
_library.impl("_quantized_linear", lambda x, values, *_: x.new_empty(x.shape[0], values.shape[0]), "Meta")
quantized_linear = torch.ops.graphcomp._quantized_linear.default
torch.library.register_autograd(quantized_linear, _refuse_gradient, lib=_library)
