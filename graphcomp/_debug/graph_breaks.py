"""Find every graph break in a call, by running it under `torch.compile` and going on after each.

The call really runs, since the code after a break needs real values. Its side effects are then undone.
"""

import contextlib
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from graphcomp import _context, _lines
from graphcomp._compile.backend import DynamoGraph
from graphcomp._compile.compiled import Uncompiled
from graphcomp._debug import advice, checks, timing
from graphcomp._debug.findings import BREAK, EAGER
from graphcomp._debug.sites import Findings, Stack
from graphcomp._debug.state import SavedState
from graphcomp._observers import ObservedCall
from graphcomp._splitting.build import Built
from graphcomp._torch import debugging, dynamo, symbolic
from graphcomp._tracing import dims


class BreakSearch(debugging.Listener):
    def __init__(self, call: ObservedCall, findings: Findings, *, pads: bool, owns_python: bool) -> None:
        """`owns_python` is for `graphcomp.compile`, whose replays run none of the call's Python."""
        self.parts: list[tuple[Built, float]] = []  # as they ran, with their seconds
        self.has_obstacle = False  # to being one graph
        self.error: Exception | None = None
        self._call, self._findings, self._owns_python = call, findings, owns_python
        self._breaks: dict[Any, tuple[Stack, advice.Advice]] = {}
        self._effects: dict[Any, str] = {}  # of breaks, on the function around them
        self._latest: Any = None
        self._mutations: list[tuple[Stack, Any, str | None]] = []
        self._is_pinned = False
        self._known = WeakIdKeyDictionary()  # tensors whose symbolic sizes need no guess
        self._later = Findings(findings.root)  # a break explains its line better than the graphs beside it do
        self._dims = dims.Dims([], [])
        if pads:
            context, options = _context.current.get(), call.shared.options
            self._dims, _ = dims.choose(call.function, call.args, call.kwargs, context, options, {})

    def run(self) -> None:
        call, saved = self._call, SavedState(self._call)
        self._known.update((tensor, True) for tensor in saved.tensors)
        with (
            saved,
            torch.no_grad(),
            Uncompiled(),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            debugging.listening(self),
            debugging.resuming_in_loops(self._guess_token_dims),
            dynamo.marked(self._dims.all),
            symbolic.size_one_stays_symbolic(),
            _context.pin() if self._owns_python else contextlib.nullcontext(),
        ):
            try:
                # A store is one finding, at its own line, and not one more at each op after it.
                searched = dynamo.with_graph_breaks(call.function, self._backend, for_explain=True)
                searched(*call.args, **call.kwargs)
            except Exception as error:  # the call's own, or Dynamo's: only an eager run can tell
                self.error = error
            changes = [where for where, *change in self._mutations if saved.has_changed(*change)]

        for site, (where, (kind, cause, fix)) in self._breaks.items():
            self._findings.add(kind, where, cause + self._effects.get(site, ""), fix)
        for where in changes if self._owns_python else ():
            self.has_obstacle = True
            self._findings.add(
                BREAK,
                where,
                "It changes Python state, which a replay would not do.",
                "Keep the state in a buffer and change that in place, or change it outside the call.",
            )
        self._findings.extend(self._later)

    def broke(self, stack: Stack, error: str, loop_in: str | None) -> None:
        self.has_obstacle, self._latest = True, _lines.innermost(stack)
        self._breaks.setdefault(self._latest, (stack, advice.for_break(error)))
        if loop_in:
            self._effects.setdefault(self._latest, f" It is in a loop, so all of `{loop_in}` is left eager.")

    def abandoned(self, function: str) -> None:
        self._effects[self._latest] = (
            f" Dynamo cannot go on here, so all of `{function}` is left eager, and may hide more findings."
        )

    def skipped(self, stack: Stack, function: str, error: str) -> None:
        _, cause, fix = advice.for_break(error)
        self._later.add(EAGER, stack, f"All of `{function}` runs eagerly. {cause}", fix)

    def pinned(self, stack: Stack, size: int) -> None:
        if self._dims.named and size == self._dims.tokens:
            self._is_pinned = True
            checks.add_pin(self._later, stack, size)

    def mutated(self, stack: Stack, target: Any, attribute: str | None) -> None:
        self._mutations.append((stack, target, attribute))

    def _backend(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        shared, was_pinned, self._is_pinned = self._call.shared, self._is_pinned, False
        examples: list[Any] = [node.meta.get("example_value") for node in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        part = DynamoGraph(module, inputs, shared.options.split_ops)
        is_symbolic = not was_pinned and any(isinstance(value, torch.SymInt) for value in inputs)
        if built := part.built:
            checks.check(built, shared, self._later)
        elif self._dims.named and part.problem:
            self.has_obstacle = self.has_obstacle or bool(part.problem.place)
            self._later.add_reason(part.problem, checks.start_of(module))

        def run(*args: Any) -> Any:
            outputs, seconds = timing.timed(lambda: module(*args))
            if built:
                self.parts.append((built, seconds))
            for output, example in zip(outputs, examples, strict=True):
                if isinstance(output, Tensor) and is_symbolic and output not in self._known:
                    self._known[output] = True
                    for dim, size in enumerate(example.shape):
                        if isinstance(size, torch.SymInt):
                            debugging.keep_symbolic(output, dim)
            return outputs

        return run

    def _guess_token_dims(self, variables: dict[str, Any]) -> None:
        """Eager code and pinned graphs do not say which sizes count tokens, which would hide later faults."""
        if not self._dims.named or self._dims.tokens == 1:
            return
        dim = self._dims.named[0][0][1]
        for value in variables.values():
            is_new = isinstance(value, Tensor) and value not in self._known
            if is_new and value.shape[dim : dim + 1] == (self._dims.tokens,):
                debugging.keep_symbolic(value, dim)
