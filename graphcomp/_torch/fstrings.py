"""Patches for the strings that traced code formats: f-strings, `str`, `format` and `%`.

Dynamo formats constants at once, but guards less than the string shows. It defers any other string until the
graph has run, and meanwhile treats it as unequal to every string. So a deferred string may be passed around
and dropped, as the message of a check is, but to compare or hash it must break the graph.
"""

import contextlib
import operator
import re
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch._dynamo import exc, guards, symbolic_convert, variables

from graphcomp._torch.patch_helpers import break_graph, builtin_of

_Deferred = variables.StringFormatVariable
_HOLDERS = variables.ConstDictVariable | variables.MappingProxyVariable | variables.UserDefinedObjectVariable

_FORMATTERS = (str, repr, ascii, format, str.format)
_CONVERSIONS = {1: "{!s}", 2: "{!r}", 3: "{!a}"}  # by the low bits of an f-string's flags
_ATTRIBUTE_FIELD = re.compile(r"\{[^{}:!]*\.")  # as in "{0.name}"

# By each deferred string, the state of what it shows at the time that the code formatted it.
_shown: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
deferred_sizes: ContextVar[list[Any]] = ContextVar("graphcomp.deferred_sizes")  # in the trace under way


def _parts(formatted: Any) -> list[Any]:
    parts: list[Any] = []
    variables.VariableTracker.visit(lambda variable: parts.append(variable.realize()), formatted)
    return parts


def _is_misformatted(formatted: Any) -> bool:
    """Dynamo formats these wrongly, or misses their new members."""
    kinds = {part.python_type() for part in _parts(formatted) if isinstance(part, _HOLDERS)}
    return any(issubclass(kind, Mapping | types.SimpleNamespace) for kind in kinds - {dict})


def _reads_a_member(formatted: Any) -> bool:
    """Dynamo takes a class or a Python module for a constant, and lets `format` look into it unguarded."""
    parts = _parts(formatted)
    constants = (part.value for part in parts if isinstance(part, variables.ConstantVariable))
    has_field = any(isinstance(each, str) and _ATTRIBUTE_FIELD.search(each) for each in constants)
    owners = variables.UserDefinedClassVariable | variables.PythonModuleVariable
    return has_field and any(isinstance(part, owners) for part in parts)


def _guard_keys(translator: Any, formatted: Any) -> None:
    """A string shows all the keys of every dict in it, in their order."""
    for part in _parts(formatted):
        if part.source and isinstance(part, _HOLDERS) and part.python_type() is dict:
            guards.install_guard(part.source.make_guard(guards.GuardBuilder.DICT_KEYS_MATCH))
            translator.output.guard_on_key_order.add(part.source)


def on_convert(convert: Callable[..., Any], translator: Any, value: Any, flag: int) -> Any:
    if flag and _is_misformatted(value):
        return _Deferred(_CONVERSIONS[flag], [value], {})
    return convert(translator, value, flag)


def on_format(format_value: Callable[..., None], translator: Any, spec: Any, flags: int) -> None:
    """Dynamo cannot resume after a break inside an f-string, so there a doubtful string is deferred."""
    value = translator.stack[-1]
    if isinstance(value, variables.SymNodeVariable):  # Dynamo would apply the spec to its `str`
        value = translator.stack[-1] = variables.ConstantVariable.create(value.evaluate_expr())
    if _is_misformatted(value):
        converted = translator._convert_value(translator.pop(), flags & 3)
        translator.push(_Deferred(f"{{:{spec.as_python_constant()}}}", [converted], {}))
    else:
        format_value(translator, spec, flags)
        _after_formatting(translator, translator.stack[-1], value)


def defer_size(format_value: Callable[..., None], translator: Any, spec: Any, flags: int) -> None:
    """Formatting a size fixes its value, so even an unused message would cost a trace for each value."""
    if isinstance(translator.stack[-1], variables.SymNodeVariable):
        deferred_sizes.get().append(size := translator.pop())
        field = _CONVERSIONS.get(flags & 3, "{}").removesuffix("}")
        translator.push(_Deferred(f"{field}:{spec.as_python_constant()}}}", [size], {}))
    else:
        format_value(translator, spec, flags)


def _after_formatting(translator: Any, result: Any, formatted: Any) -> None:
    if type(result) is _Deferred:
        return
    if _is_misformatted(formatted):
        break_graph(
            "It formats a namespace, or a mapping that is no plain dict",
            "Such a string is followed only in an f-string.",
        )
    if _reads_a_member(formatted):
        break_graph("Its format string reads a member of a class or a module", "Use an f-string.")
    _guard_keys(translator, formatted)


@contextlib.contextmanager
def _as_strings(args: Any) -> Iterator[None]:
    """Dynamo may refuse a deferred string with an error that no real one causes, and that code can catch."""
    try:
        yield
    except exc.ObservedException:
        variables.VariableTracker.visit(lambda part: on_use() if type(part) is _Deferred else None, args)
        raise


def on_call(call: Callable[..., None], translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    with _as_strings(args):
        call(translator, function, args, kwargs)
    method = getattr(function, "method_name", None) or getattr(function, "name", None)  # `name` on torch 2.11
    if builtin_of(function) in _FORMATTERS or method in ("format", "__format__", "__repr__", "__str__"):
        _after_formatting(translator, translator.stack[-1], [function, args, kwargs])
    elif method == "format_map":
        _guard_keys(translator, args)


def on_builtin(call: Callable[..., Any], builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Calls that no instruction of their own makes, as from `map` or `%`."""
    is_object = builtin.fn is str and args and isinstance(args[0], variables.UserDefinedObjectVariable)
    if is_object and args[0].python_type().__str__ is object.__str__:
        builtin = variables.BuiltinVariable(repr)  # which it comes to. torch 2.11 would run it unguarded
    with _as_strings(args):
        result = call(builtin, translator, args, kwargs)
    is_percent = builtin.fn in (operator.mod, operator.imod) and isinstance(
        result, variables.ConstantVariable
    )
    if is_percent or builtin.fn in _FORMATTERS:
        _after_formatting(translator, result, [args, kwargs])
    return result


def on_use(*_: Any) -> None:
    """The code compares or hashes a deferred string, or calls one of its methods."""
    break_graph(
        "It depends on a formatted string made of a tensor, a size or an object",
        "A formatted string is known while tracing only if it is made of strings and Python numbers.",
    )


def _state(string: Any) -> list[tuple[int, int]]:
    """What a string shows, and how often each tensor has been written."""
    state = [(id(part), _writes(part.as_proxy().node) if part.is_tensor() else 0) for part in _parts(string)]
    if _shows_an_object(string):
        graph = symbolic_convert.InstructionTranslator.current_tx().output.graph
        state.append((0, sum(map(_writes, graph.find_nodes(op="placeholder")))))
    return state


def _writes(node: Any) -> int:
    return getattr(node.meta.get("example_value"), "_version", 0)


def _shows_an_object(string: Any) -> bool:
    """Dynamo does not know what an object holds, so its string may show anything."""
    return any(isinstance(part, variables.UserDefinedObjectVariable) for part in _parts(string))


def on_deferred(init: Callable[..., None], string: Any, *args: Any, **kwargs: Any) -> None:
    init(string, *args, **kwargs)
    _shown[string] = _state(string)


def on_reconstruct(reconstruct: Callable[..., None], string: Any, codegen: Any) -> None:
    """A deferred string is made at the next break: after the graph's writes, before Python's stores."""
    effects = codegen.tx.output.side_effects
    shown = [*_parts(string), *(effects.id_to_variable.values() if _shows_an_object(string) else ())]
    is_early = any(
        part in effects.store_attr_mutations or getattr(part.mutation_type, "is_modified", False)
        for part in shown
    )
    if is_early or _shown[string] != _state(string):
        break_graph(
            "It keeps a string", "It changes what the string shows, so Dynamo would format it wrongly."
        )
    reconstruct(string, codegen)
