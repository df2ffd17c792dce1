"""Patches for the two places where torch mishandles a symbolic size: `in`, and the bound of a slice."""

from collections.abc import Callable
from typing import Any

import torch.fx.experimental._config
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
