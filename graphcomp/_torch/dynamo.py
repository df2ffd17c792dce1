"""Dynamo, used as a library: one graph, and a list of all that it read to make it.

Importing this takes seconds, so it happens only when something must be traced.
"""

import contextlib
import functools
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dynamo import convert_frame, exc, symbolic_convert, utils, variables
from torch._dynamo.comptime import comptime

from graphcomp import _context, _observers
from graphcomp._torch import fstrings, patches, reads, stores
from graphcomp._torch.patch_helpers import break_graph
from graphcomp._torch.patches import When

lock = convert_frame.compile_lock  # Dynamo and Inductor keep global state while they work

_OURS = ("G['comptime']", "G['_inspect']")  # what `_entry` itself reads


class Unsupported(Exception):
    """Dynamo could not make one graph. `stack` is the traced code's, outermost first."""

    def __init__(self, reason: str, stack: Sequence[traceback.FrameSummary], is_first_use: bool) -> None:
        super().__init__(reason)
        self.stack, self.is_first_use = stack, is_first_use


@dataclass(frozen=True)
class Captured:
    graph: fx.GraphModule | None  # None if the code touches no tensor
    inputs: dict[fx.Node, str]  # the source of each placeholder
    layouts: dict[str, tuple[Any, Any]]  # symbolic shape and strides of every tensor looked at, by source
    reads: list[reads.Read]
    changed: list[str]  # the sources of Python objects that the call modifies
    scope: dict[str, Any]  # `G`
    code: set[types.CodeType]
    shape_env: Any
    fake_mode: Any
    rerun: Callable[[Callable[..., Any]], Any]  # builds the result around a stand-in for the graph


def _entry(function: Any, args: Any, kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    comptime(_inspect)
    return result


def _inspect(context: Any) -> None:
    """Runs inside Dynamo, once the traced function has returned."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    effects, seen = translator.output.side_effects, set()

    def realize(variable: Any) -> None:
        # A value that is only passed through to the result has no guard until something looks at it.
        if id(variable) not in seen:
            seen.add(id(variable))
            if isinstance(variable, variables.lists.SizeVariable):
                variable.source = None  # or `x.shape` is read off this call's tensor, and passes for constant
            if isinstance(variable, variables.StringFormatVariable):
                break_graph(
                    "It returns a formatted string made of a tensor, a size or an object",
                    "A replay would not make it again.",
                )
            for stored in effects.store_attr_mutations.get(variable, {}).values():
                variables.VariableTracker.visit(realize, variables.LazyVariableTracker.realize_all(stored))

    result = variables.LazyVariableTracker.realize_all(translator.symbolic_locals["result"])
    variables.VariableTracker.visit(realize, result)
    stores.current.get().finish(effects)
    translator.f_globals["notes"].update(output=translator.output, fake_mode=translator.fake_mode)


def capture(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured:
    """Trace one call, running none of it."""
    with _context.setting(fstrings.deferred_sizes, []) as deferred:
        try:
            return _capture(function, args, kwargs, When.WHOLE | When.DEFERRING_SIZES)
        except Unsupported:
            if not deferred:
                raise
    return _capture(function, args, kwargs, When.WHOLE)  # the code may need the string of a size


def _capture(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], when: When
) -> Captured:
    # Dynamo stores what it imports among the globals of the outermost frame, so that frame gets its own.
    stored = stores.Stores()
    notes: dict[str, Any] = {}
    symbolic_convert._import_module.cache_clear()  # or guards look into a module since replaced
    scope = {"__builtins__": __builtins__, "comptime": comptime, "_inspect": _inspect, "notes": notes}
    entry = types.FunctionType(_entry.__code__, scope)
    try:
        with (
            torch._dynamo.config.patch(patches.WHOLE_SETTINGS),
            utils.get_metrics_context(),
            utils.dynamo_timed("graphcomp"),
            _context.setting(stores.current, stored),
            patches.checked(when).applied(),
        ):
            result = convert_frame.fullgraph_capture(entry, (function, args, kwargs))
    except Exception as error:  # Dynamo's own faults too: eager will show whether the call has one
        reason = str(error).strip().split("\n")
        explanation = [line.split(":", 1)[1].strip() for line in reason if "Explanation:" in line]
        raise Unsupported(
            ": ".join([reason[0], *explanation[:1]]), exc.get_real_stack(error) or (), stored.fills_class
        ) from error

    output, backend = result.graph_capture_output, result.backend_input
    for observer in _observers.watching():
        observer.transformed(_entry.__code__, output.bytecode)
    graph = backend.graph_module if backend else None
    sources: Any = output.output_graph.export_metadata.graph_input_idx_to_local_source
    placeholders = graph.graph.find_nodes(op="placeholder") if graph else []
    tracked = notes["output"].input_source_to_sizes_strides
    guards = [each for each in output.output_graph.guards if each.name and not each.name.startswith(_OURS)]

    def rerun(stand_in: Callable[..., Any]) -> Any:
        scope[backend.backend_id if backend else ""] = stand_in
        return types.FunctionType(output.bytecode, scope)(function, args, kwargs)

    return Captured(
        graph=graph,
        inputs={node: sources[index].name for index, node in enumerate(placeholders)},
        layouts={source.name: (layout["size"], layout["stride"]) for source, layout in tracked.items()},
        reads=[*map(reads.of_guard, guards), *stored.reads],
        changed=stored.changed,
        scope=dict(scope),
        code=set(output.traced_code),
        shape_env=output.output_graph.shape_env,
        fake_mode=notes["fake_mode"],
        rerun=rerun,
    )


@contextlib.contextmanager
def marked(dims: Sequence[tuple[Tensor, int]]) -> Iterator[None]:
    """Trace with these dimensions as symbols."""
    before = [(tensor, dict(tensor.__dict__)) for tensor, _ in dims]
    try:
        for tensor, _ in dims:
            tensor._dynamo_weak_dynamic_indices = set()  # type: ignore[attr-defined]
        for tensor, dim in dims:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        yield
    finally:
        for tensor, attributes in before:  # the marks are attributes of the caller's tensors
            tensor.__dict__.clear()
            tensor.__dict__.update(attributes)


def mode_change(node: fx.Node) -> tuple[str, Any] | None:
    """What a node does to autocast or to grad mode, if that is its job."""
    if node.target is torch.amp.autocast_mode._enter_autocast:
        kind, dtype, enabled = (*node.args, *(None, None, True)[len(node.args) :])[:3]
        return "enter", (kind, (dtype or torch.get_autocast_dtype(kind)) if enabled else None)  # type: ignore[arg-type]
    if node.target is torch.amp.autocast_mode._exit_autocast:
        return "exit", None
    if node.target is torch._C._set_grad_enabled:
        return "grad", node.args[0]
    if node.target in (
        torch.autograd.grad_mode._enter_inference_mode,
        torch.autograd.grad_mode._exit_inference_mode,
    ):
        return "grad", False
    return None


def with_graph_breaks(
    function: Callable[..., Any], backend: Callable[..., Any], *, for_explain: bool = False
) -> Callable[..., Any]:
    """`torch.compile`, with the checks that it leaves off by default."""
    patches.check_all()
    compiled = torch.compile(function, backend=backend)
    on_frames = patches.checked(When.EXPLAIN_CALL if for_explain else When.CALL)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with on_frames.applied():
            return compiled(*args, **kwargs)

    return call


def is_static(tensor: Tensor) -> bool:
    """Whether Dynamo, or `mark_static_address`, took this tensor for a module's state."""
    return getattr(tensor, "_dynamo_static_input_type", None) is not None
