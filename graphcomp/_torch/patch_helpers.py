"""Helpers for patches, which work on Dynamo's variables: its stand-ins for Python values while it traces."""

from typing import Any

from torch._dynamo import exc, variables


def break_graph(cause: str, why: str) -> None:
    exc.unimplemented(gb_type=cause, context="", explanation=why, hints=[])


def builtin_of(function: Any) -> Any:
    """The builtin that one of Dynamo's variables stands for, or None."""
    # By its module, because newer releases give some builtins a class of their own.
    is_builtin = type(function.realize()).__module__ == variables.BuiltinVariable.__module__
    return function.as_python_constant() if is_builtin else None
