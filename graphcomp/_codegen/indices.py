"""Make Inductor refuse a negative index where eager does. It would count from the end, as `x[index]` does.

Such an index is moved past the end, where the check that Inductor makes anyway finds it. That adds no kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graphcomp._splitting.code import Function

aten = torch.ops.aten

_INDEX_PLACES: dict[Any, int] = {  # among the op's arguments
    aten.embedding: 1,
    **dict.fromkeys((aten.gather, aten.index_select), 2),
    **dict.fromkeys((aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_), 2),
}


def refusing_negative_indices(function: Function) -> Function:
    """`function` calls ATen ops."""

    def call(args: list[Any]) -> Any:
        with _Refusing():
            return function(args)

    return call


class _Refusing(TorchFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, packet = list(args), getattr(op, "overloadpacket", None)
        if place := _INDEX_PLACES.get(packet):
            args[place] = _past_the_end(args[place], args[place] < 0)
        elif packet is aten.nll_loss_forward:
            _, target, _, _, ignored = args
            args[1] = _past_the_end(target, (target < 0) & (target != ignored))
        return op(*args, **kwargs or {})


def _past_the_end(index: Tensor, is_wrong: Tensor) -> Tensor:
    return index.masked_fill(is_wrong, torch.iinfo(index.dtype).max // 2)  # Inductor adds the size to it
