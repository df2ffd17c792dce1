"""`in`, where Dynamo gets it wrong.

Looking for a constant, torch 2.11 skips all items that are not, so `1 in x.shape` misses the token count.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.variables import lists

from graphcomp._torch.taps import Taps


def _contains(items: tuple[Any, ...], wanted: Any) -> bool:
    for item in items:  # noqa: SIM110, since a branch makes a size a condition of the trace, and not a value
        if item == wanted:
            return True
    return False


def _on_search(search: Callable[..., Any], items: Any, wanted: Any, translator: Any) -> Any:
    # That is right for None, and Dynamo could not trace its comparison with a tensor.
    is_value = wanted.is_python_constant() and wanted.as_python_constant() is not None
    if not is_value or all(item.is_python_constant() for item in items):
        return search(items, wanted, translator)
    if not isinstance(wanted.as_python_constant(), int | float | complex):  # nothing else equals a tensor
        items = [item for item in items if not item.is_tensor()]
    traced = variables.VariableTracker.build(translator, _contains)
    return traced.call_function(translator, [variables.TupleVariable(list(items)), wanted], {})


TAPS: Taps = {(lists, "iter_contains"): _on_search} if hasattr(lists, "iter_contains") else {}
