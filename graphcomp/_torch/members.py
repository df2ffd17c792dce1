"""Patches that guard the members of classes, with guards that `torch.compile` can build too."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch._dynamo import guards, variables
from torch._dynamo.source import AttrSource, TypeDictSource

_Guards: Any = guards.GuardBuilder
_IS_ABSENT = getattr(_Guards, "DICT_NOT_CONTAINS", None) or functools.partial(
    _Guards.DICT_CONTAINS, invert=True
)


def on_class_member(get: Callable[..., Any], owner: Any, translator: Any, name: str) -> Any:
    """Dynamo works on a copy of a metaclass's plain data, and torch 2.11 of a class's too."""
    value = inspect.getattr_static(owner.value, name, object)
    if owner.source and (variables.ConstantVariable.is_literal(value) or isinstance(value, enum.Enum)):
        value = getattr(owner.value, name)  # a metaclass may have the last word, as on `__name__`
        return variables.VariableTracker.build(translator, value, AttrSource(owner.source, name))
    return get(owner, translator, name)


def on_inherited(find: Callable[..., Any], instance: Any, *args: Any) -> Any:
    """An instance's own class may come to hide an inherited member, which torch 2.14 and older miss.

    A trace with no graph break leaves this to `_guards/blind_spots.py`.
    """
    if (name := args[-1]) not in vars(type(instance.value)):
        guard = functools.partial(_IS_ABSENT, key=name)
        guards.install_guard(TypeDictSource(instance.cls_source).make_guard(guard))
    return find(instance, *args)
