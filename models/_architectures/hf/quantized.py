"""The modules of a transformers model that can be held quantised, and how each is replaced.

They are the projections and the experts of the decoder's layers, and for a lossless scheme the head. A linear
layer becomes a `QuantizedLinear`. An experts module keeps its class, and each of its two stacks
becomes a `QuantizedWeight`.
"""

import collections
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._quantized.linear import QuantizedLinear
from graphcomp.custom_ops._quantized.weight import QuantizedWeight
from graphcomp.models._architectures.hf import experts
from graphcomp.models._architectures.hf.parts import Unserved, text_modules, trunk_of
from graphcomp.models._architectures.quantized import Storage

_ROUTERS = frozenset(("gate", "router"))
_NARROW = 64  # a layer with fewer inputs or outputs saves nothing, and mostly steers others


class Matrix(NamedTuple):
    """A parameter that holds a product's weight, or one for each expert."""

    name: str
    shape: tuple[int, ...]  # [N, K] or [experts, N, K]
    is_transposed: bool  # the parameter is [..., K, N]


class Product(NamedTuple):
    """A linear layer or an experts module."""

    path: str
    matrices: list[Matrix]
    obstacle: str | None  # why it must stay floating

    @property
    def is_experts(self) -> bool:
        return len(self.matrices[0].shape) == 3


def products(model: Any, *, with_head: bool) -> Iterator[Product]:
    """The model may be on the meta device. A head is left out if anything else needs its floating weight."""
    head = model.get_output_embeddings() if with_head else None
    trunk = trunk_of(model)
    inside = set(text_modules(trunk[-1], trunk)) if trunk else set()
    uses = collections.Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules():
        words = path.split(".")
        is_in_layer = module in inside and any(map(str.isdigit, words)) and not _ROUTERS.intersection(words)
        if not is_in_layer and module is not head:
            continue
        own = dict(module.named_parameters(recurse=False))
        if isinstance(module, nn.Linear | Conv1D):
            weights, is_transposed = {"weight": module.weight}, isinstance(module, Conv1D)
            parent: type = type(model.get_submodule(path.rpartition(".")[0]))
            is_plain = type(module) in (nn.Linear, Conv1D) and words[-1] not in _weights_read_by(parent)
            obstacle = None if is_plain else "are used by code of the model's own"
        elif "experts" in words[-1] and (weights := {n: each for n, each in own.items() if each.dim() == 3}):
            is_transposed, obstacle = getattr(module, "is_transposed", False), experts.obstacle(module)
        else:
            continue
        matrices = [
            Matrix(f"{path}.{name}", tuple((each.mT if is_transposed else each).shape), is_transposed)
            for name, each in weights.items()
        ]
        if any(uses[each] > 1 for each in weights.values()):
            obstacle = "are shared between modules"
        elif any((each.shape[-2] % 32 and module is not head) or each.shape[-1] % 64 for each in matrices):
            obstacle = "have a shape that the kernels do not take"
        if all(min(each.shape[-2:]) >= _NARROW for each in matrices) and not (module is head and obstacle):
            yield Product(path, matrices, obstacle)


@functools.cache
def _weights_read_by(kind: type) -> frozenset[str]:
    """The children whose `weight` a class takes for a tensor, as some recurrent layers do."""
    if not kind.__module__.startswith("transformers."):
        return frozenset()
    return frozenset(re.findall(r"self\.(\w+)\.weight\b", inspect.getsource(kind)))


def replace(
    model: Any, product: Product, storage: Storage, device: torch.device
) -> list[tuple[QuantizedWeight, Tensor]]:
    """Make the quantised weights, which are yet to be filled. Beside each is the one that it replaces."""
    module = model.get_submodule(product.path)
    old = [model.get_parameter(each.name).detach() for each in product.matrices]
    old = [each.mT for each in old] if product.matrices[0].is_transposed else old
    if not product.is_experts:
        rows, columns = old[0].shape
        layer = QuantizedLinear(columns, rows, False, **storage.keywords(columns), device=device)
        layer.bias = module.bias
        model.set_submodule(product.path, layer.eval())
        return [(layer.weight, old[0])]
    experts.prepare_to_quantize(module)
    new = [QuantizedWeight(each.shape, **storage.keywords(each.shape[-1]), device=device) for each in old]
    for matrix, weight in zip(product.matrices, new, strict=True):
        delattr(module, name := matrix.name.rpartition(".")[2])
        setattr(module, name, weight.eval())
    return list(zip(new, old, strict=True))


def finish(model: Any, replaced: list[Product]) -> None:
    """Check the filled model's experts, which stock code can no longer run, and forbid what would fail."""
    modules = (model.get_submodule(each.path) for each in replaced if each.is_experts)
    for module in {type(each): each for each in modules}.values():
        try:
            experts.check_quantized(module)
        except Unserved as reason:
            raise GraphcompError(f"{type(model).__name__} cannot run quantised, because {reason}.") from None
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and any(
            isinstance(m, QuantizedWeight) for m in owner.modules()
        ):
            vars(owner)["save_pretrained"] = _refuse_to_save
    if isinstance(model.get_output_embeddings(), QuantizedLinear):
        vars(model)["resize_token_embeddings"] = _refuse_to_resize


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise GraphcompError(
        "save_pretrained cannot write this model: its quantised weights are in a layout that no checkpoint "
        "has. Keep the checkpoint that it was loaded from."
    )


def _refuse_to_resize(*args: Any, **kwargs: Any) -> NoReturn:
    raise GraphcompError(
        "resize_token_embeddings cannot resize this model's head, which is packed. Resize the floating "
        "model, save it, and load that with quantize."
    )
