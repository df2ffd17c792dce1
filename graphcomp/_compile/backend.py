"""The `torch.compile` backend: Dynamo traces and guards, and hands us one graph at a time.

`graphcomp.compile` takes this path too, for code that has graph breaks.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from graphcomp import _context, _observers, _split_op
from graphcomp._compile.shared_state import (
    NEEDS_GRADIENTS,
    OBSERVED,
    SharedState,
    cuts_nothing,
    needs_gradients,
)
from graphcomp._errors import GraphcompError, TraceError
from graphcomp._guards import describe
from graphcomp._options import Options
from graphcomp._reason import MOVE_IT, Kind, Reason
from graphcomp._runtime.executable import Executable
from graphcomp._runtime.plan import PlanCache, make_plan
from graphcomp._runtime.run import active
from graphcomp._splitting import effects
from graphcomp._splitting.build import Built, build
from graphcomp._splitting.split import Subgraph
from graphcomp._torch import core, dynamo, floats, symbolic
from graphcomp._tracing import tracer
from graphcomp._tracing.shapes import Spec
from graphcomp._tracing.template import Template
from graphcomp._tracing.trace import Graph

_calling = ContextVar[SharedState]("graphcomp.calling")

_ALIASED = Reason(Kind.EAGER, "it writes to inputs that share memory, which they did not when it was traced")


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The `torch.compile` backend."""
    if mode is not None:
        raise GraphcompError(f"mode={mode!r} is Inductor's. Leave it out, or pass options={{'mode': ...}}.")
    parsed = Options.parse(options or {})
    for name, is_set in (
        ("dynamic", parsed.dynamic),
        ("frozen", parsed.frozen),
        ("compiler=None", not parsed.compiler),
    ):
        if is_set:
            raise GraphcompError(
                f"Under torch.compile, Dynamo owns tracing and guards, so {name} needs graphcomp.compile."
            )
    floats.make_constant(module)
    shared = SharedState("torch.compile(backend='graphcomp')", parsed)
    shared.check_registered()
    part = DynamoGraph(module, inputs, parsed.split_ops)
    # Another of Dynamo's graphs may be cut at an op that this one lacks, so only a missed call is a fault.
    if part.built and parsed.split_ops:
        graphs = [each.graph for each in part.built.split.parts if isinstance(each, Subgraph)]
        graphs += [lowered.graph for lowered in part.built.modules]
        uncut = {effects.name_of(node) for graph in graphs for node in graph.nodes if "call" in node.op}
        for name in parsed.split_ops:
            if name.removeprefix("aten::") in uncut:
                shared.counters.fall_back(cuts_nothing(name))
    return functools.partial(part.call, shared)


def with_graph_breaks(function: Callable[..., Any], shared: SharedState) -> Callable[..., Any]:
    """`function`, compiled between its graph breaks."""
    compiled = dynamo.with_graph_breaks(function, _shared_backend(shared.options.split_ops))

    def call(*args: Any, **kwargs: Any) -> Any:
        with _context.setting(_calling, shared):
            return compiled(*args, **kwargs)

    return call


@functools.cache
def _shared_backend(split_ops: tuple[str, ...]) -> Callable[..., Any]:
    # Dynamo keeps what a backend returns for as long as the code lives, and allows few backends for one
    # function. So one serves every model, and holds nothing of any.
    def graphcomp(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        part = DynamoGraph(module, inputs, split_ops)
        return lambda *args: part.call(_calling.get(), *args)

    return graphcomp


class DynamoGraph:
    """One graph from Dynamo, built into a program. Each model that runs it gets its own CUDA graphs."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], split_ops: Sequence[str]) -> None:
        self._module = module
        self._executables = weakref.WeakKeyDictionary[SharedState, tuple[Executable, PlanCache]]()
        self._tensors = [index for index, value in enumerate(inputs) if isinstance(value, Tensor)]
        self._static = {at for at, index in enumerate(self._tensors) if _is_static(inputs[index])}
        self.built: Built | None = None
        self.problem: Reason | None = None
        try:
            if not all(describe.is_plain(value) or isinstance(value, int | torch.SymInt) for value in inputs):
                raise TraceError("it takes something other than plain tensors and sizes")
            tracer.check_graph(module)
            with torch.no_grad():
                self.built = build(self._graph(module), {*_split_op.registered, *split_ops})
            self._program = self.built.program
        except TraceError as error:
            self.problem = error.reason._replace(kind=Kind.PARTLY_EAGER)
        except LookupError as error:
            self.problem = Reason(Kind.PARTLY_EAGER, str(error), MOVE_IT)
        else:
            for observer in _observers.watching():
                observer.built_part(self.built)

    def _graph(self, module: fx.GraphModule) -> Graph:
        nodes = module.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in nodes]
        tensors = [examples[index] for index in self._tensors]
        fake_mode = symbolic.fake_mode_of(tensors)
        symbols = symbolic.Symbols(fake_mode.shape_env)

        # The first size counts the tokens: the first symbolic one of an activation, or else its first of all.
        self._origins: list[tuple[int, int | None] | None] = []
        sizes = [
            (index, dim)
            for at, index in enumerate(self._tensors)
            if at not in self._static
            for dim in range(examples[index].dim())
        ]
        first = next(
            (at for at in sizes if symbols.is_unnamed(examples[at[0]].shape[at[1]])), next(iter(sizes), None)
        )
        symbols.name(examples[first[0]].shape[first[1]] if first else 1)
        self._origins.append(first)
        for index, example in enumerate(examples):
            if symbols.is_unnamed(example):
                symbols.name(example)
                self._origins.append((index, None))

        given = {id(example): index for index, example in enumerate(examples) if isinstance(example, Tensor)}
        outputs: list[fx.Node] = []
        self._result = Template(None, [])  # Dynamo takes a flat tuple, and builds the rest itself
        for node in module.graph.output_node().args[0]:  # type: ignore[union-attr]
            example = node.meta["example_value"]  # type: ignore[union-attr]
            if id(example) in given:
                self._result.leaves.append(("input", given[id(example)]))
            elif isinstance(example, Tensor):
                self._result.leaves.append(("output", len(outputs)))
                outputs.append(node)  # type: ignore[arg-type]
            else:
                self._result.leaves.append(("size", symbols.expr(example)))
        inputs = {nodes[index]: at for at, index in enumerate(self._tensors)}
        return Graph(
            module, inputs, [Spec.of(tensor, symbols.expr) for tensor in tensors], outputs, symbols, fake_mode
        )

    def call(self, shared: SharedState, *args: Any) -> Any:
        tensors = [args[index] for index in self._tensors]
        ambient = core.ambient_state()
        problem = NEEDS_GRADIENTS if needs_gradients(tensors) else self.problem if ambient else OBSERVED
        if problem:
            shared.counters.fall_back(problem)
            return self._module(*args)
        sizes = tuple(
            1 if at is None else args[at[0]] if at[1] is None else args[at[0]].shape[at[1]]
            for at in self._origins
        )
        if ambient is None or active.run or min(sizes) < 1:
            return self._module(*args)

        if shared not in self._executables:
            self._executables[shared] = shared.executable(self._program, len(tensors)), PlanCache()
            self._executables[shared][0].bind([], has_moved=False)
        executable, plans = self._executables[shared]
        if executable.writes and not executable.expects_sharing(tensors):
            shared.counters.fall_back(_ALIASED)
            return self._module(*args)
        if (plan := plans.get(sizes)) is None:
            # One call of the user's may run this part many times, and keep each result.
            options = dataclasses.replace(shared.options, copy_outputs=True)
            plan = plans.add(sizes, make_plan(options, executable, sizes, self._static))
        return tuple(self._result.values(shared.execute(plan, tensors, ambient[0]), args, sizes))


def _is_static(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or dynamo.is_static(tensor)
