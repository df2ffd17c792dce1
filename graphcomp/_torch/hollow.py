"""Tensors that have a layout and a device, but no memory. torch's own fake tensors would import Dynamo."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class HollowTensor(Tensor):
    """ATen's ops give hollow results. A custom op runs its Python implementation."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, stride, dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.namespace != "aten":
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        device = next(leaf.device for leaf in tree_leaves(args) if isinstance(leaf, cls))
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs or {}))
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        return tree_map_only(Tensor, lambda t: cls(t.shape, t.stride(), t.dtype, device), op(*args, **kwargs))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
