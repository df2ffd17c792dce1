"""Find the values that lie inside an argument, a context field or a module's attribute."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from graphcomp import _tree
from graphcomp._guards.paths import Path, Step

MAX_DEPTH = 5
MAX_VALUES = 4096


def reachable(value: Any, path: Path) -> dict[Path, Any]:
    """The values in and under `value`, nearest first, short of modules, functions and the limits above."""
    found, frontier = {path: value}, [path]
    for _ in range(MAX_DEPTH):
        steps = [((*route, step), child) for route in frontier for step, child in _children(found[route])]
        steps = steps[: MAX_VALUES - len(found)]
        found.update(steps)
        frontier = [route for route, _ in steps]
    return found


def _children(value: Any) -> Iterator[tuple[Step, Any]]:
    if isinstance(value, Tensor) or not _tree.is_container(value):
        return
    if isinstance(value, dict):
        yield from ((("item", key), item) for key, item in value.items() if type(key) in (str, int))
    elif isinstance(value, list | tuple):
        yield from ((("item", index), item) for index, item in enumerate(value[:MAX_VALUES]))
    else:
        yield from ((("attr", name), item) for name, item in _tree.attributes_of(value).items())
