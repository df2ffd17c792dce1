"""Every patch that graphcomp puts on Dynamo, and every setting that it gives Dynamo.

They make a trace report the reads that Dynamo leaves unguarded, and break the graph where Dynamo would give
another result than eager. So none is optional: if one does not fit this release of torch, nothing is traced.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch._dynamo

from graphcomp._torch import caches, fstrings, members, reads, sizes, stores
from graphcomp._torch.patching import CheckedPatches, Patch, UnsupportedTorch


class When(enum.Flag):
    """The occasions on which a patch applies."""

    WHOLE = enum.auto()  # tracing a call as one graph
    DEFERRING_SIZES = enum.auto()  # the first try at that, which formats no size
    FRAME = enum.auto()  # `torch.compile` compiles a frame of a call that has graph breaks
    EXPLAIN_FRAME = enum.auto()  # the same, for `explain`
    CALL = enum.auto()  # a call that has graph breaks is running
    EXPLAIN_CALL = enum.auto()  # the same, for `explain`
    SYMBOLIC = enum.auto()  # sizes are symbols that may stand for one; all that the backend relies on
    ANY_FRAME = FRAME | EXPLAIN_FRAME
    TRACING = WHOLE | ANY_FRAME


SETTINGS = {
    "skip_nnmodule_hook_guards": False,  # or hooks added later are ignored
    "skip_guards_on_constant_func_defaults": False,
    # With these, an object whose `__dict__` has not changed is not looked into.
    "use_recursive_dict_tags_for_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "specialize_float": True,  # or a float that changes becomes a CPU tensor
}
WHOLE_SETTINGS = SETTINGS | {"automatic_dynamic_shapes": False, "specialize_int": True}
# A frame that Dynamo crashes on runs eagerly. None of it has run by then.
FRAME_SETTINGS = SETTINGS | {"suppress_errors": True}

_CONVERT = "torch._dynamo.symbolic_convert"
_TRANSLATOR = f"{_CONVERT}:InstructionTranslatorBase"
_FRAMES = "torch._dynamo.convert_frame:ConvertFrame"
_GRAPH = "torch._dynamo.output_graph:OutputGraph"
_EFFECTS = "torch._dynamo.side_effects:SideEffects"
_VARIABLES = "torch._dynamo.variables"
_BUILDER = f"{_VARIABLES}.builder"
_BUILTIN = f"{_VARIABLES}:BuiltinVariable"
_CLASS = f"{_VARIABLES}:UserDefinedClassVariable"
_OBJECT = f"{_VARIABLES}:UserDefinedObjectVariable"
_FSTRING = f"{_VARIABLES}:StringFormatVariable"
_WRAPPER = f"{_VARIABLES}.functions:WrapperUserFunctionVariable"


def _on_frame(when: When, compile_frame: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Only now: most calls compile nothing, and torch 2.11's settings are global, so they need Dynamo's lock.
    settings = FRAME_SETTINGS if when is When.FRAME else SETTINGS
    with torch._dynamo.config.patch(settings), checked(when).applied():
        return compile_frame(*args, **kwargs)


# Of two patches on one function, the later wraps the earlier.
TABLE: list[tuple[When, Patch]] = [
    (When.WHOLE, Patch(_BUILDER, "make_dupe_guard", reads.on_second_source)),
    (When.WHOLE, Patch(_BUILDER, "is_from_closure_source", reads.is_taken_for_super)),
    (When.WHOLE, Patch(_TRANSLATOR, "step", reads.on_instruction)),
    (When.WHOLE, Patch(_TRANSLATOR, "call_function", reads.on_call)),
    (When.WHOLE, Patch(_CONVERT, "is_stdlib", reads.is_taken_for_fixed)),
    (When.WHOLE, Patch(f"{_VARIABLES}.user_defined", "call_random_fn", reads.on_random)),
    (When.TRACING, Patch(_WRAPPER, "call_function", caches.on_call)),
    (When.TRACING, Patch(_CLASS, "tp_getattro_impl getattro_impl var_getattr", members.on_class_member)),
    (When.ANY_FRAME, Patch(_OBJECT, "get_source_by_walking_mro", members.on_inherited)),
    (When.TRACING, Patch(f"{_VARIABLES}.lists", "iter_contains", sizes.on_search)),
    (When.WHOLE, Patch(_BUILTIN, "call_function", sizes.on_matmul)),
    (When.SYMBOLIC, Patch("torch._subclasses.fake_impls", "_compute_slice_index", sizes.on_slice_index)),
    (When.TRACING, Patch(_TRANSLATOR, "_convert_value", fstrings.on_convert)),
    (When.TRACING, Patch(_TRANSLATOR, "_format_value", fstrings.on_format)),
    (When.DEFERRING_SIZES, Patch(_TRANSLATOR, "_format_value", fstrings.defer_size)),
    (When.TRACING, Patch(_TRANSLATOR, "call_function", fstrings.on_call)),
    (When.TRACING, Patch(_BUILTIN, "call_function", fstrings.on_builtin)),
    (When.TRACING, Patch(_FSTRING, "__init__", fstrings.on_deferred)),
    (When.TRACING, Patch(_FSTRING, "reconstruct", fstrings.on_reconstruct)),
    (When.TRACING, Patch(_FSTRING, "call_method", fstrings.on_use)),
    (When.TRACING, Patch(_FSTRING, "tp_hash_impl hash_impl is_python_hashable", fstrings.on_use)),
    (When.TRACING, Patch(_FSTRING, "tp_richcompare_impl richcompare_impl", fstrings.on_use, since=(2, 13))),
    (When.WHOLE, Patch(_GRAPH, "create_proxy", stores.compare_before_op)),
    (When.FRAME, Patch(_GRAPH, "create_proxy", stores.break_before_op)),
    (When.WHOLE | When.FRAME, Patch(_EFFECTS, "store_attr", stores.break_at_class_store)),
    (When.WHOLE, Patch(_EFFECTS, "store_attr", stores.on_store)),
    (When.WHOLE, Patch(_BUILTIN, "call_function", stores.on_builtin)),
    (When.CALL, Patch(_FRAMES, "__call__", functools.partial(_on_frame, When.FRAME))),
    (When.EXPLAIN_CALL, Patch(_FRAMES, "__call__", functools.partial(_on_frame, When.EXPLAIN_FRAME))),
]


def checked(when: When) -> CheckedPatches:
    """The patches for an occasion, not yet applied. Raises `UnsupportedTorch` if one does not fit."""
    return CheckedPatches(patch for occasions, patch in TABLE if occasions & when)


def check_all() -> None:
    """Raise `UnsupportedTorch` unless every patch and every setting fits this release of torch."""
    CheckedPatches(patch for _, patch in TABLE)
    for name in WHOLE_SETTINGS | FRAME_SETTINGS:
        if not hasattr(torch._dynamo.config, name):
            raise UnsupportedTorch(f"it has no setting torch._dynamo.config.{name}")
