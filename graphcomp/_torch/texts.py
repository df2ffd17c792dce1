"""Texts that traced code makes: f-strings, `str`, `format` and `%`.

Dynamo spells a text of constants at once, but guards less than the text shows. Any other text it puts off
until the graph has run, and meanwhile takes for unequal to every string. So such a pending text may be passed
around and dropped, as the message of a check is, but nothing may depend on it.
"""

import operator
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch._dynamo import guards, symbolic_convert, variables

from graphcomp._torch.taps import Taps, break_graph, builtin_of

_Pending = variables.StringFormatVariable

_SPELLERS = (str, repr, ascii, format, str.format)
_FORMATS = ("FORMAT_VALUE", "FORMAT_SIMPLE", "CONVERT_VALUE")
_SPEC_FLAG = 4  # a format spec lies on top of the value
_BUILDS = ("BUILD_MAP", "BUILD_SET")
_DECISIONS = (
    *_BUILDS,
    *"COMPARE_OP CONTAINS_OP BINARY_OP BINARY_SUBSCR STORE_SUBSCR DELETE_SUBSCR MAP_ADD SET_ADD".split(),
)
_WATCHED = frozenset((*_FORMATS, *_DECISIONS))


def _guard_spelled(translator: Any, spelled: Any) -> None:
    """A text shows all the keys of every dict in it, in their order."""
    holders = (
        variables.ConstDictVariable | variables.MappingProxyVariable | variables.UserDefinedObjectVariable
    )

    def guard(variable: Any) -> None:
        kind = variable.python_type() if isinstance(variable, holders) else object
        if kind is not dict and issubclass(kind, Mapping | types.SimpleNamespace):
            break_graph(
                f"It formats an object of type {kind.__name__}", "Dynamo misses some of what that shows."
            )
        if kind is dict and variable.source:
            guards.install_guard(variable.source.make_guard(guards.GuardBuilder.DICT_KEYS_MATCH))
            translator.output.guard_on_key_order.add(variable.source)

    variables.VariableTracker.visit(guard, spelled)


def _refuse_pending(operands: Iterable[Any]) -> None:
    # By `type`, because `isinstance` would make Dynamo look at a lazy value, and guard it.
    for operand in operands:
        if type(operand) is _Pending:
            break_graph(
                "It depends on a text made of a tensor, a size or an object",
                "The text is not known until the call runs. Format numbers one by one, as `int`.",
            )
        if issubclass(type(operand), variables.BaseListVariable):
            _refuse_pending(operand.items)


def _on_instruction(step: Callable[..., bool], translator: Any) -> bool:
    at = translator.instruction_pointer
    if at is None or (instruction := translator.instructions[at]).opname not in _WATCHED:
        return step(translator)
    if instruction.opname in _DECISIONS:
        count = 2 * instruction.arg if instruction.opname in _BUILDS else 2
        _refuse_pending(translator.stack[::-1][:count])
        return step(translator)
    has_spec = instruction.opname == "FORMAT_VALUE" and instruction.arg & _SPEC_FLAG
    value = translator.stack[-2 if has_spec else -1]
    goes_on = step(translator)
    _guard_spelled(translator, value)
    return goes_on


def _on_call(call: Callable[..., None], translator: Any, function: Any, args: Any, kwargs: Any) -> None:
    call(translator, function, args, kwargs)  # first, so that a `print` breaks for its own reason
    builtin = builtin_of(function)
    method = getattr(function, "method_name", None) or getattr(function, "name", None)  # torch 2.11's
    if builtin in _SPELLERS or method == "format":
        _guard_spelled(translator, [args, kwargs])
    elif (builtin or method) and builtin not in (callable, isinstance) and not _is_error(builtin):
        _refuse_pending([*args, *kwargs.values()])


def _is_error(builtin: Any) -> bool:
    return isinstance(builtin, type) and issubclass(builtin, BaseException)


def _on_builtin(call: Callable[..., Any], builtin: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Calls that no instruction of their own makes, as from `map` or `%`."""
    is_object = (
        builtin.fn is str and len(args) == 1 and isinstance(args[0], variables.UserDefinedObjectVariable)
    )
    if is_object and args[0].python_type().__str__ is object.__str__:
        builtin = variables.BuiltinVariable(repr)  # which it comes to. torch 2.11 would run it unguarded
    result = call(builtin, translator, args, kwargs)
    is_percent = builtin.fn in (operator.mod, operator.imod) and isinstance(
        result, variables.ConstantVariable
    )
    if is_percent or builtin.fn in _SPELLERS:
        _guard_spelled(translator, [args, kwargs])
    return result


def _on_reconstruct(reconstruct: Callable[..., None], text: Any, codegen: Any) -> None:
    """A pending text is spelled at the next break, when what it shows may have changed."""
    fixed = _Pending | variables.ConstantVariable | variables.SymNodeVariable | variables.TupleVariable

    def check(variable: Any) -> None:
        if isinstance(variable, variables.TensorVariable):
            is_fixed = not variable.as_proxy().node.meta["example_value"]._version
        else:
            is_fixed = isinstance(variable, fixed)
        if not is_fixed:
            break_graph("It keeps a text of something that can change", "Dynamo would spell it too late.")

    variables.VariableTracker.visit(check, text)
    reconstruct(text, codegen)


TAPS: Taps = {
    (symbolic_convert.InstructionTranslatorBase, "step"): _on_instruction,
    (symbolic_convert.InstructionTranslatorBase, "call_function"): _on_call,
    (variables.BuiltinVariable, "call_function"): _on_builtin,
    (_Pending, "reconstruct"): _on_reconstruct,
}
