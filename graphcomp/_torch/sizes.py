"""Patches for where torch mishandles a symbolic size: `in`, the bound of a slice, and an outer product."""

import operator
from collections.abc import Callable
from typing import Any

import torch.fx.experimental._config
from torch import Tensor
from torch._dynamo import variables


def _contains(items: tuple[Any, ...], wanted: Any) -> bool:
    for item in items:  # noqa: SIM110, since a branch makes a size a condition of the trace, and not a value
        if item == wanted:
            return True
    return False


def on_search(
    search: Callable[..., Any], items: Any, wanted: Any, translator: Any, *more: Any, **named: Any
) -> Any:
    """Searching for a constant, torch skips the items that are not, so `1 in x.shape` misses a symbol."""
    # That is right for None, and Dynamo could not trace its comparison with a tensor.
    is_value = wanted.is_python_constant() and wanted.as_python_constant() is not None
    if not is_value or all(item.is_python_constant() for item in items):
        return search(items, wanted, translator, *more, **named)
    if not isinstance(wanted.as_python_constant(), int | float | complex):  # nothing else equals a tensor
        items = [item for item in items if not item.is_tensor()]
    traced = variables.VariableTracker.build(translator, _contains)
    return traced.call_function(translator, [variables.TupleVariable(list(items)), wanted], {})


def on_slice_index(compute: Callable[..., Any], size: Any, index: Any) -> Any:
    """For `table[:tokens]` torch must look at the example sizes, or the slice's length would be unknown."""
    with torch.fx.experimental._config.patch(backed_size_oblivious=False):  # type: ignore[attr-defined]
        return compute(size, index)


def _outer_product(column: Tensor, row: Tensor) -> Tensor:
    return (column * row).contiguous()


def on_matmul(call: Callable[..., Any], builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Trace `[..., n, 1] @ [..., 1, m]` as a multiplication, as transformers' RoPE has it in some releases.

    A batched `@` folds its leading sizes into one, which hides the token count from the padding proof and
    makes torch assume that it is not one.
    """
    if builtin.fn is operator.matmul and all(arg.is_tensor() for arg in args):
        left, right = (arg.as_proxy().node.meta["example_value"] for arg in args)
        is_plain = left.dtype == right.dtype and not torch.is_autocast_enabled(left.device.type)
        if is_plain and min(left.dim(), right.dim()) > 2:
            inner = left.shape[-1], right.shape[-2]
            if all(type(size) is int and size == 1 for size in inner):
                return variables.VariableTracker.build(translator, _outer_product).call_function(
                    translator, args, {}
                )
    return call(builtin, translator, args, kwargs)
