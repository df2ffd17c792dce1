"""Describe Python values as strings that guards compare: equal if a trace would treat the values alike.

A description reads well in a message, and means the same in another process. The exception is an object
that matters by identity, whose description holds its address.
"""

import dis
import enum
import functools
import hashlib
import re
import sys
import types
from typing import Any, get_args, get_origin

import numpy
import torch

from graphcomp import _lines
from graphcomp._torch import core

BY_IDENTITY = " at 0x"
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_SCALARS = frozenset(
    (type(None), bool, int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented))
) | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}


def is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_neg() or tensor.is_conj())


def is_constant(value: Any) -> bool:
    """Whether `value` is immutable, and its description says all there is to it."""
    return type(value) in _SCALARS or isinstance(value, enum.Enum | numpy.generic | numpy.dtype)


def is_literal(value: Any) -> bool:
    """Whether Dynamo may fold `value` into a trace without saying where it came from."""
    if isinstance(value, tuple | list | set | frozenset):
        return all(map(is_literal, value))
    return is_constant(value) or isinstance(value, C_METHODS)


def is_importable(cls: type) -> bool:
    found = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is cls


def own_bases(cls: Any) -> list[type]:
    """The class and its bases, but for those of Python, torch and graphcomp, which their versions fix."""
    return [base for base in cls.__mro__ if not _is_library(base)]


def describe(value: Any) -> str:
    if is_constant(value):
        return repr(value)
    if isinstance(value, int | float | str):
        return f"{kind(value)}({value!r})"
    if isinstance(value, torch.Tensor):
        name = "Tensor" if type(value) in PLAIN_TENSORS else kind(value)
        layout = f"strides {list(value.stride())}" if value.layout == torch.strided else value.layout
        conjugate = ", conjugated" * value.is_conj()
        return f"{name}({list(value.shape)}, {value.dtype}, {value.device}, {layout}{conjugate})"
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({', '.join(map(describe, value))})"
    if isinstance(value, set | frozenset):
        return f"set({', '.join(sorted(map(describe, value)))})"
    if isinstance(value, type):
        return _class_name(value) + _outline(value)
    if (origin := get_origin(value)) is not None:  # such as `Tensor | None`
        return f"{origin!r}[{', '.join(map(describe, get_args(value)))}]"
    if isinstance(value, types.ModuleType | core.Op | core.OpPacket):
        return getattr(value, "__name__", "") if isinstance(value, types.ModuleType) else str(value)
    if isinstance(value, types.CodeType):
        return f"{value.co_qualname}#{_digest(value)}"
    if (function := function_in(value)) is not None:
        cached = ", cached" * hasattr(value, "cache_info")
        return f"{function.__globals__.get('__name__')}.{describe(function.__code__)}{cached}"
    if isinstance(value, (types.BuiltinFunctionType, *C_METHODS)):
        return f"{getattr(value, '__module__', None)}.{value.__qualname__}"
    return f"<{kind(value)}{BY_IDENTITY}{id(value):x}>"


def kind(value: Any) -> str:
    cls: Any = type(value)
    return _class_name(cls)


def keys(mapping: Any) -> str:
    if type(mapping) is dict and not mapping:  # as the keywords of most calls are
        return "keys()"
    return f"keys({', '.join(map(describe, mapping))})"


def shadows(module: torch.nn.Module) -> str:
    """The plain attributes that hide a module's parameters, buffers or submodules of the same name."""
    own = vars(module)
    return keys(name for store in core.MODULE_STORES for name in own.get(store, ()) if name in own)


def function_in(value: Any) -> types.FunctionType | None:
    """The Python function behind a method, property or cache, or the function itself."""
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        value = value.__func__
    elif isinstance(value, property):
        value = value.fget
    elif isinstance(value, type(functools.cache(len))):
        value = value.__wrapped__
    return value if isinstance(value, types.FunctionType) else None


def global_names(code: types.CodeType) -> list[str]:
    """The globals that `code` loads, in nested functions and comprehensions too."""
    own = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    nested = [
        name for item in code.co_consts if isinstance(item, types.CodeType) for name in global_names(item)
    ]
    return list(dict.fromkeys(own + nested))


@functools.lru_cache(maxsize=1024)
def _class_name(cls: Any) -> str:
    # The bases are part of it, because `isinstance` leaves no other mark in a trace.
    bases = [base.__name__ for base in cls.__mro__[1:-1]]
    name = cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"
    return f"{name}({', '.join(bases)})" if bases else name


@functools.lru_cache(maxsize=1024)
def _is_library(cls: Any) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or (_lines.is_library(file) and is_importable(cls))


def _outline(cls: Any) -> str:
    """A hash of the methods and properties that each base has, and of what the class declares.

    A new method may hide an inherited one or an attribute, or change what `bool` or a protocol says.
    """
    if not (bases := own_bases(cls)):
        return ""
    parts: list[Any] = [
        sorted(name for name, member in vars(base).items() if hasattr(type(member), "__get__"))
        for base in bases
    ]
    if issubclass(cls, enum.Enum):
        for name, member in cls.__members__.items():
            parts += [name, member.value, {key: item for key, item in vars(member).items() if key[0] != "_"}]
    elif issubclass(cls, tuple):
        parts += [getattr(cls, name, None) for name in ("_fields", "_field_defaults")]
    text = re.sub(f"{BY_IDENTITY}[0-9a-f]+", "", repr(parts))
    return f"#{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _digest(code: types.CodeType) -> str:
    """A hash of what `code` does, but not of its file or line."""
    parts = (code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, code.co_freevars)
    return hashlib.sha256(repr((parts, describe(code.co_consts))).encode()).hexdigest()[:16]
