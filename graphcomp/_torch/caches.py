"""A patch that keeps Dynamo from tracing through `functools.cache` and `functools.lru_cache`.

Dynamo ignores the cache, so the function would run again in each call: a random table would be drawn anew,
and a kept value would follow later changes. After a graph break, Python makes the call through the cache.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from graphcomp._torch.patch_helpers import break_graph

# These cache only to save time, so running their functions again gives the same result.
_PURE_PACKAGES = frozenset(("torch", "transformers", "einops", "graphcomp", *sys.stdlib_module_names))


def _is_pure(wrapper: Any) -> bool:
    """A cache takes its function's names, so a user's own around `torch.randn` seems to be torch's too."""
    is_python = inspect.isfunction(wrapper.__wrapped__)
    return is_python and str(wrapper.__module__).partition(".")[0] in _PURE_PACKAGES


def on_call(call: Callable[..., Any], function: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    wrapper = function.wrapper_obj
    if hasattr(wrapper, "cache_info") and not _is_pure(wrapper):
        break_graph(
            f"It calls `{wrapper.__name__}`, which is behind a `functools` cache",
            "A trace would run it again in each call. Keep its result in an attribute or a buffer.",
        )
    return call(function, translator, args, kwargs)
