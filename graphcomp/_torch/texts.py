"""Texts that traced code makes: f-strings, `str`, `format` and `%`.

Dynamo spells a text of constants at once, but guards less than the text shows. Any other text it puts off
until the graph has run, and meanwhile takes for unequal to every string. So such a pending text may be passed
around and dropped, as the message of a check is, but to compare or hash it is a graph break.
"""

import contextlib
import operator
import re
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch._dynamo import exc, guards, symbolic_convert, variables

from graphcomp._torch.taps import Taps, break_graph, builtin_of

_Pending = variables.StringFormatVariable
_Translator = symbolic_convert.InstructionTranslatorBase
_HOLDERS = variables.ConstDictVariable | variables.MappingProxyVariable | variables.UserDefinedObjectVariable

_SPELLERS = (str, repr, ascii, format, str.format)
_CONVERSIONS = {1: "{!s}", 2: "{!r}", 3: "{!a}"}  # by the low bits of an f-string's flags
_ATTRIBUTE_FIELD = re.compile(r"\{[^{}:!]*\.")  # as in "{0.name}"
# Through these Dynamo compares and hashes. Each release has some of them.
_DECISIONS = (
    "call_method is_python_hashable hash_impl tp_hash_impl richcompare_impl tp_richcompare_impl".split()
)

_shown: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by each pending text, when made


def _parts(spelled: Any) -> list[Any]:
    parts: list[Any] = []
    variables.VariableTracker.visit(lambda variable: parts.append(variable.realize()), spelled)
    return parts


def _is_misspelled(spelled: Any) -> bool:
    """Dynamo gets the text of these wrong, or misses their new members."""
    kinds = {part.python_type() for part in _parts(spelled) if isinstance(part, _HOLDERS)}
    return any(issubclass(kind, Mapping | types.SimpleNamespace) for kind in kinds - {dict})


def _reads_a_member(spelled: Any) -> bool:
    """Dynamo takes a class or a Python module for a constant, and lets `format` look into it unguarded."""
    parts = _parts(spelled)
    texts = (part.value for part in parts if isinstance(part, variables.ConstantVariable))
    has_field = any(isinstance(text, str) and _ATTRIBUTE_FIELD.search(text) for text in texts)
    owners = variables.UserDefinedClassVariable | variables.PythonModuleVariable
    return has_field and any(isinstance(part, owners) for part in parts)


def _guard_keys(translator: Any, spelled: Any) -> None:
    """A text shows all the keys of every dict in it, in their order."""
    for part in _parts(spelled):
        if part.source and isinstance(part, _HOLDERS) and part.python_type() is dict:
            guards.install_guard(part.source.make_guard(guards.GuardBuilder.DICT_KEYS_MATCH))
            translator.output.guard_on_key_order.add(part.source)


def _on_convert(convert: Callable[..., Any], translator: Any, value: Any, flag: int) -> Any:
    if flag and _is_misspelled(value):
        return _Pending(_CONVERSIONS[flag], [value], {})
    return convert(translator, value, flag)


def _on_format(format_value: Callable[..., None], translator: Any, spec: Any, flags: int) -> None:
    """Dynamo cannot resume after a break inside an f-string, so there a doubtful text is put off."""
    value = translator.stack[-1]
    if isinstance(value, variables.SymNodeVariable):  # Dynamo would apply the spec to its `str`
        value = translator.stack[-1] = variables.ConstantVariable.create(value.evaluate_expr())
    if _is_misspelled(value):
        converted = translator._convert_value(translator.pop(), flags & 3)
        translator.push(_Pending(f"{{:{spec.as_python_constant()}}}", [converted], {}))
    else:
        format_value(translator, spec, flags)
        _after_spelling(translator, translator.stack[-1], value)


class PendingSizes:
    """Puts off the text of a size. Spelled, even a message that is dropped costs a trace for each value."""

    was_used = False

    def taps(self) -> Taps:
        return {(_Translator, "_format_value"): self._on_format}

    def _on_format(self, format_value: Callable[..., None], translator: Any, spec: Any, flags: int) -> None:
        if isinstance(translator.stack[-1], variables.SymNodeVariable):
            self.was_used, field = True, _CONVERSIONS.get(flags & 3, "{}").removesuffix("}")
            translator.push(_Pending(f"{field}:{spec.as_python_constant()}}}", [translator.pop()], {}))
        else:
            format_value(translator, spec, flags)


def _after_spelling(translator: Any, result: Any, spelled: Any) -> None:
    if type(result) is _Pending:
        return
    if _is_misspelled(spelled):
        break_graph(
            "It formats a namespace, or a mapping that is no plain dict",
            "Such a text is followed only in an f-string.",
        )
    if _reads_a_member(spelled):
        break_graph("Its format string reads a member of a class or a module", "Use an f-string.")
    _guard_keys(translator, spelled)


@contextlib.contextmanager
def _as_strings(args: Any) -> Iterator[None]:
    """Dynamo may refuse a pending text with an error that no string would cause, and that code can catch."""
    try:
        yield
    except exc.ObservedException:
        variables.VariableTracker.visit(lambda part: _on_decision() if type(part) is _Pending else None, args)
        raise


def _on_call(call: Callable[..., None], translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    with _as_strings(args):
        call(translator, function, args, kwargs)
    method = getattr(function, "method_name", None) or getattr(function, "name", None)  # `name` on torch 2.11
    if builtin_of(function) in _SPELLERS or method in ("format", "__format__", "__repr__", "__str__"):
        _after_spelling(translator, translator.stack[-1], [function, args, kwargs])
    elif method == "format_map":
        _guard_keys(translator, args)


def _on_builtin(call: Callable[..., Any], builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Calls that no instruction of their own makes, as from `map` or `%`."""
    is_object = builtin.fn is str and args and isinstance(args[0], variables.UserDefinedObjectVariable)
    if is_object and args[0].python_type().__str__ is object.__str__:
        builtin = variables.BuiltinVariable(repr)  # which it comes to. torch 2.11 would run it unguarded
    with _as_strings(args):
        result = call(builtin, translator, args, kwargs)
    is_percent = builtin.fn in (operator.mod, operator.imod) and isinstance(
        result, variables.ConstantVariable
    )
    if is_percent or builtin.fn in _SPELLERS:
        _after_spelling(translator, result, [args, kwargs])
    return result


def _on_decision(*_: Any) -> None:
    break_graph(
        "It depends on a text made of a tensor, a size or an object",
        "A text is known while tracing only if it is made of strings and Python numbers.",
    )


def _state(text: Any) -> list[tuple[int, int]]:
    """What is in a text, and how often each tensor has been written."""
    state = [(id(part), _writes(part.as_proxy().node) if part.is_tensor() else 0) for part in _parts(text)]
    if _shows_an_object(text):
        graph = symbolic_convert.InstructionTranslator.current_tx().output.graph
        state.append((0, sum(map(_writes, graph.find_nodes(op="placeholder")))))
    return state


def _writes(node: Any) -> int:
    return getattr(node.meta.get("example_value"), "_version", 0)


def _shows_an_object(text: Any) -> bool:
    """Dynamo does not know what an object holds, so its text may show anything."""
    return any(isinstance(part, variables.UserDefinedObjectVariable) for part in _parts(text))


def _on_pending(init: Callable[..., None], text: Any, *args: Any, **kwargs: Any) -> None:
    init(text, *args, **kwargs)
    _shown[text] = _state(text)


def _on_reconstruct(reconstruct: Callable[..., None], text: Any, codegen: Any) -> None:
    """A pending text is spelled at the next break: after the graph's writes, and before Python's stores."""
    effects = codegen.tx.output.side_effects
    shown = [*_parts(text), *(effects.id_to_variable.values() if _shows_an_object(text) else ())]
    is_early = any(
        part in effects.store_attr_mutations or getattr(part.mutation_type, "is_modified", False)
        for part in shown
    )
    if is_early or _shown[text] != _state(text):
        break_graph(
            "It keeps a text", "It changes what a text shows, so Dynamo would spell the text wrongly."
        )
    reconstruct(text, codegen)


TAPS: Taps = {
    (_Translator, "_convert_value"): _on_convert,
    (_Translator, "_format_value"): _on_format,
    (_Translator, "call_function"): _on_call,
    (variables.BuiltinVariable, "call_function"): _on_builtin,
    (_Pending, "__init__"): _on_pending,
    (_Pending, "reconstruct"): _on_reconstruct,
    **{(_Pending, name): _on_decision for name in _DECISIONS if hasattr(_Pending, name)},
}
