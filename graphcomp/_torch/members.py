"""Guards on the members of classes that Dynamo leaves out, and that `torch.compile` can build too."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch._dynamo import guards, variables
from torch._dynamo.source import AttrSource, TypeDictSource

from graphcomp._torch.taps import Taps

_Class = variables.UserDefinedClassVariable
_LOOKUP = next(name for name in ("tp_getattro_impl", "getattro_impl", "var_getattr") if name in vars(_Class))


def _on_class_member(get: Callable[..., Any], owner: Any, translator: Any, name: str) -> Any:
    """Dynamo works on a copy of a metaclass's plain data, and torch 2.11 of a class's too."""
    value = inspect.getattr_static(owner.value, name, object)
    if owner.source and (variables.ConstantVariable.is_literal(value) or isinstance(value, enum.Enum)):
        value = getattr(owner.value, name)  # a metaclass may have the last word, as on `__name__`
        return variables.VariableTracker.build(translator, value, AttrSource(owner.source, name))
    return get(owner, translator, name)


def _on_inherited(find: Callable[..., Any], instance: Any, name: str) -> Any:
    """torch 2.11 checks that no class in between comes to hide an inherited member, but skips the first."""
    if name not in vars(type(instance.value)):
        is_absent = functools.partial(guards.GuardBuilder.DICT_CONTAINS, key=name, invert=True)
        guards.install_guard(TypeDictSource(instance.cls_source).make_guard(is_absent))
    return find(instance, name)


TAPS: Taps = {(_Class, _LOOKUP): _on_class_member}

# For `torch.compile`. A whole trace gets this from `_tracing/blind_spots.py`.
BREAKS: Taps = dict(TAPS)
if not hasattr(guards.GuardBuilder, "DICT_NOT_CONTAINS"):
    BREAKS[variables.UserDefinedObjectVariable, "get_source_by_walking_mro"] = _on_inherited
