"""Flatten nested containers into leaves and rebuild them, like torch's pytree, but for plain objects too."""

import dataclasses
import functools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

# None for a leaf; else (class, keys or None, attribute names, children: the items, then the attributes).
Tree = tuple[Any, tuple[Any, ...] | None, tuple[str, ...], tuple[Any, ...]] | None

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def is_op_argument(value: Any) -> bool:
    return not isinstance(value, tuple | list | dict)


def flatten(value: Any, is_leaf: Callable[[Any], bool] = is_tensor) -> tuple[Tree, list[Any]]:
    """The hashable structure of `value`, and its leaves. Whatever is no container is a leaf too."""
    leaves: list[Any] = []
    return _flatten(value, leaves, is_leaf), leaves


def _flatten(value: Any, leaves: list[Any], is_leaf: Callable[[Any], bool]) -> Tree:
    if is_leaf(value) or not is_container(value):
        leaves.append(value)
        return None
    keys = tuple(value) if isinstance(value, dict) else None
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    attributes = attributes_of(value)
    children = tuple(_flatten(child, leaves, is_leaf) for child in (*items, *attributes.values()))
    return type(value), keys, tuple(attributes), children


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    cls, keys, names, children = tree
    values = [next(leaves) if child is None else unflatten(child, leaves) for child in children]
    if cls is tuple or cls is list:
        return cls(values)
    items = values[: len(values) - len(names)]
    value: Any
    # None of the class's own code runs: it ran when the original was made, and its work is in the leaves.
    if issubclass(cls, tuple):
        is_python = isinstance(cls.__new__, types.FunctionType) or cls.__new__ is tuple.__new__
        value = tuple.__new__(cls, items) if is_python else cls(items)
    else:
        value = cls.__new__(cls)
        if isinstance(value, list):
            list.extend(value, items)
        elif keys:
            store: Any = OrderedDict.__setitem__ if isinstance(value, OrderedDict) else dict.__setitem__
            for key, item in zip(keys, items, strict=True):
                store(value, key, item)
    for name, attribute in zip(names, values[len(items) :], strict=True):
        object.__setattr__(value, name, attribute)
    return value


def is_container(value: Any) -> bool:
    """Whether `value` is no more than its items and attributes."""
    if isinstance(value, tuple | list | dict):
        return True
    if callable(value):
        return False
    bases = type(value).__mro__[:-1]
    is_python = bool(bases) and all(base.__flags__ & _HEAP_TYPE for base in bases)
    plain = is_python and type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
    return plain or dataclasses.is_dataclass(value) or type(value).__name__ == "SimpleNamespace"


def attributes_of(value: Any) -> dict[str, Any]:
    if isinstance(value, defaultdict):
        return {"default_factory": value.default_factory}
    own = getattr(value, "__dict__", {})
    if slots := _slots(type(value)):  # type: ignore[arg-type]
        return {name: getattr(value, name) for name in slots if hasattr(value, name)} | own
    return own


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    members = (pair for base in cls.__mro__ if "__slots__" in vars(base) for pair in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
