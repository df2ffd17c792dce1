"""Patches that report Dynamo's graph breaks and recompiles to the debugger. Each lasts one `with` block."""

import contextlib
import functools
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._dynamo import convert_frame, exc, pgo, side_effects, symbolic_convert
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.variables import IteratorVariable, lists
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphcomp import _observers
from graphcomp._torch import dynamo

MAX_RESUMES = 128  # inside loops, in one search; each is a nested Python call
MAX_ITEMS = 4096  # left in a loop's iterator at a break; more may mean that it never ends

Stack = list[tuple[str, int]]  # file and line, outermost first

_Translator = symbolic_convert.InstructionTranslatorBase
_frames = torch._C._dynamo.eval_frame


class Listener:
    def broke(self, stack: Stack, error: str, loop_in: str | None) -> None:
        """A graph break. `loop_in` names the function that Dynamo gives up, if it is inside a loop."""

    def abandoned(self, function: str) -> None:
        """Dynamo could not go on after the latest break, so it saw no more of this function."""

    def skipped(self, stack: Stack, function: str, error: str) -> None:
        """Dynamo gave up a whole frame, and no graph break was the reason."""

    def recompiled(self, code: CodeType, reason: str) -> None:
        """No cached form of a frame stood for a call."""

    def pinned(self, stack: Stack, size: int) -> None:
        """A symbolic size became a constant."""

    def mutated(self, stack: Stack, target: Any, attribute: str | None) -> None:
        """Traced code changes an object that is older than its frame. `target` is None for a global."""


_listeners: list[Listener] = []  # only the last one hears
_loops: list[str] = []
_compiling: list[CodeType] = []  # frames of torch.compile's; our own tracer reports its refusals itself


def live_stack() -> Stack:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)][::-1]


def _traced(stack: Any = None) -> Stack:
    return [
        (frame.filename, frame.lineno or 0) for frame in stack or torch._guards.TracingContext.extract_stack()
    ]


def _before(owner: Any, name: str, listen: Callable[..., None]) -> Any:
    original = getattr(owner, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        listen(*args, **kwargs)
        return original(*args, **kwargs)

    return patch.object(owner, name, method)


def _on_break(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
    loop_in = _loops.pop() if _loops else None
    if not _compiling or exc.logged:
        return
    ended_at = getattr(translator.output, "compile_subgraph_reason", None)
    if ended_at and ended_at.graph_break:  # Dynamo failed to resume after a break, by no fault of this line
        _listeners[-1].abandoned(_function_name(_compiling[-1]))
    else:
        _listeners[-1].broke(live_stack() + _traced(getattr(exc, "real_stack", None)), str(exc), loop_in)


def _on_replacement(env: Any, symbol: Any, value: Any, *rest: Any, **named: Any) -> None:
    if value.is_Integer and (stack := _traced()):
        _listeners[-1].pinned(stack, int(value))


def _on_store(effects: Any, item: Any, name: str | None = None, *rest: Any, **named: Any) -> None:
    if item.source is not None:
        keys = {key for key, variable in effects.id_to_variable.items() if variable is item}
        target = next((kept for kept in effects.keepalive if id(kept) in keys), None)
        # Dynamo lets a bare object stand for a global variable.
        _listeners[-1].mutated(_traced(), None if type(target) is object else target, name)


def _function_name(code: CodeType) -> str:
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", code.co_name)


def _flattened(value: Any, translator: Any) -> Any:
    """`value`, or if it is an iterator, one over a list of the items that it has left.

    A loop goes on after a break only over a list or a range. Dynamo cannot rebuild the iterator of a dict,
    which is what a `ModuleList` gives, and cannot trace a `zip` or a `map` that it has rebuilt.
    """
    resumable = (lists.ListIteratorVariable, lists.RangeIteratorVariable)
    if not isinstance(value, IteratorVariable) or isinstance(value, resumable):
        return value
    if "flattened" not in vars(value):  # Dynamo emits a frame's code twice
        items: list[Any] = []
        with (
            symbolic_convert.save_and_restart_speculation_log(translator),
            symbolic_convert.temporarely_allow_writes_to_output_graph(translator),
        ):
            try:
                while len(items) < MAX_ITEMS:
                    items.append(value.next_variable(translator))
                raise NotImplementedError  # which is how Dynamo learns that a value cannot be rebuilt
            except exc.ObservedUserStopIteration:
                exc.handle_observed_exception(translator)
        vars(value)["flattened"] = lists.ListIteratorVariable(items)
    return vars(value)["flattened"]


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell `listener` what Dynamo does, and change none of it."""
    compile_frame = convert_frame._compile
    find_reasons = convert_frame.get_and_maybe_log_recompilation_reasons

    def watched_compile(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        _compiling.append(code)
        try:
            return compile_frame(code, *args, **kwargs)
        except exc.Unsupported as error:
            if error.logged:
                _listeners[-1].abandoned(_function_name(code))
            else:
                stack = [*live_stack(), (code.co_filename, code.co_firstlineno), *_traced(error.real_stack)]
                _listeners[-1].skipped(stack, _function_name(code), str(error))
            raise
        finally:
            _compiling.remove(code)

    def watched_reasons(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = find_reasons(entries, frame, *args, **kwargs)
        if reasons and not kwargs.get("skip_logging"):
            _listeners[-1].recompiled(frame.f_code, reasons[0])
        return reasons

    with contextlib.ExitStack() as stack:
        for change in (
            _before(_Translator, "log_graph_break", _on_break),
            _before(ShapeEnv, "_set_replacement", _on_replacement),
            _before(side_effects.SideEffects, "store_attr", _on_store),
            _before(side_effects.SideEffects, "mutation", lambda effects, var: _on_store(effects, var)),
            patch.object(convert_frame, "_compile", watched_compile),
            patch.object(convert_frame, "get_and_maybe_log_recompilation_reasons", watched_reasons),
        ):
            if not _listeners:
                stack.enter_context(change)
        _listeners.append(listener)
        stack.callback(_listeners.remove, listener)
        yield


@contextlib.contextmanager
def resuming_in_loops(prepare: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Let Dynamo go on after a break inside a loop, and afterwards forget what it compiled.

    `prepare` gets the local variables of each frame before Dynamo does.
    """
    compile_frame, is_in_loop = convert_frame._compile, _Translator.maybe_has_backedge
    emit = PyCodegen.call_reconstruct
    seen: list[CodeType] = []
    resumes = iter(range(MAX_RESUMES))

    def noting_compile(code: CodeType, scope: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
        seen.append(code)
        prepare(variables)
        return compile_frame(code, scope, variables, *args, **kwargs)

    def gives_up(translator: Any) -> bool:
        # Dynamo refuses only because every turn of the loop would be compiled anew.
        if not is_in_loop(translator):
            return False
        _loops[:] = [_function_name(translator.f_code)]
        return next(resumes, None) is None

    # An earlier torch.compile may have marked the very frames of interest as not worth a look.
    default = _frames._FrameAction.DEFAULT
    for reference in convert_frame.input_codes.seen:
        if code := reference():
            _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(default, default))
    settings = {
        "automatic_dynamic_shapes": False,
        "recompile_limit": 4 * MAX_RESUMES,
        "accumulated_recompile_limit": 4 * MAX_RESUMES,
        "capture_scalar_outputs": False,
        "capture_dynamic_output_shape_ops": False,
    }
    log = logging.getLogger("torch._dynamo")
    level = log.level
    log.setLevel(logging.ERROR)  # its warnings are about the very breaks that are being collected
    try:
        with (
            torch._dynamo.config.patch(settings),
            patch.object(convert_frame, "_compile", noting_compile),
            patch.object(_Translator, "maybe_has_backedge", gives_up),
            patch.object(
                PyCodegen, "call_reconstruct", lambda code, value: emit(code, _flattened(value, code.tx))
            ),
            # Going on runs out the loop's iterator, and torch 2.11 refuses that for `enumerate`.
            patch.object(side_effects.SideEffects, "is_reconstructing_generator", lambda effects: False),
            patch.object(pgo, "_CODE_STATE", None),  # or later compiles would learn from the sizes seen here
        ):
            yield
    finally:
        log.setLevel(level)
        _loops.clear()
        with dynamo.lock:
            for code in seen:
                _frames.reset_code(code)


def keep_symbolic(tensor: Tensor, dim: int) -> None:
    """Let the graph after a break take this dimension as a symbol too."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def forget_modules() -> None:
    """Dynamo remembers modules by name, and each script is another `__main__`."""
    getattr(symbolic_convert._import_module, "cache_clear", lambda: None)()


def without_torch_compile(target: Any) -> Any:
    """What was passed to `torch.compile`, if `target` came from there."""
    if isinstance(target, nn.Module):
        return target._orig_mod if isinstance(target, torch._dynamo.OptimizedModule) else target
    return torch._dynamo.eval_frame.innermost_fn(target)


@functools.cache
def report_bytecode() -> None:
    """From now on, observers see what `torch.compile` makes of each frame. The hook only reads."""

    def hook(code: CodeType, new_code: CodeType) -> None:
        for observer in _observers.watching():
            observer.transformed(code, new_code)

    convert_frame.register_bytecode_hook(hook)
