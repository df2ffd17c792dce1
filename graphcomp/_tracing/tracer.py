"""Trace one call with Dynamo, and keep what later calls need. None of the call runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, fx

from graphcomp import _context, _lines, _tree
from graphcomp._errors import FirstUseError, TraceError
from graphcomp._guards import addresses, blind_spots, describe, guards, paths
from graphcomp._torch import core, dynamo, patches, reads, symbolic
from graphcomp._tracing.dims import Dims
from graphcomp._tracing.shapes import Spec, evaluate
from graphcomp._tracing.template import Leaf, Template
from graphcomp._tracing.trace import Graph, Origin, Trace

_RETURNABLE = "Return tensors, numbers and containers."
_SIZE_MARKER = 0x5A17_0000_0000_0000  # a `torch.Size` takes only integers, and does not keep their identity


@contextlib.contextmanager
def tracing(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dims: Dims
) -> Iterator[tuple[Trace, Graph]]:
    """Give the trace and its graph, and keep torch in the state that lowering the graph needs."""
    patches.check_all()
    # One mode for all callers, so that `no_grad` and `inference_mode` share a trace.
    with dynamo.lock, torch.inference_mode(False), torch.no_grad(), _context.pin():
        with dynamo.marked(dims.all), symbolic.size_one_stays_symbolic():
            trace, graph = _trace(function, args, kwargs, dims)
            if all(evaluate(condition, graph.symbols.hints) for condition in graph.conditions):
                yield trace, graph
                return
        yield _trace(function, args, kwargs, dims)  # this size is a special case, so nothing is symbolic


def _trace(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dims: Dims
) -> tuple[Trace, Graph]:
    try:
        captured = dynamo.capture(function, args, kwargs)
    except dynamo.Unsupported as error:
        kind = FirstUseError if error.is_first_use else TraceError
        raise kind(
            f"Dynamo stopped: {str(error).rstrip('. ')}", place=_lines.of_stack(error.stack)
        ) from error
    roots = {"function": function, "args": args, "kwargs": kwargs, "context": _context.current.get()}
    sources = guards.Sources(captured.scope, reads.COUNTS_AS_INSERTED, **roots)
    values = sources.values
    module = captured.graph or _empty_graph()
    check_graph(module)
    try:
        for source in captured.changed:
            path = sources.path(source)
            kind = FirstUseError if values[path] is None or values[path] is paths.Missing else TraceError
            raise kind(f"it changes {values.words(path)}, which a replay would not do")
        tested = guards.tests_of(captured.reads, sources, values)
        tested += guards.shared_cells(tested, values)
        tested += list(blind_spots.tests(tested, captured.code, values))
        checks = guards.answered(addresses.portable(tested, captured.code, values), sources, values)
        layouts = {sources.path(source): layout for source, layout in captured.layouts.items()}
        # Dynamo also looks at the bases of views, which no traced op can see.
        layouts = {path: layout for path, layout in layouts.items() if ("attr", "_base") not in path}
        placeholders = {
            node: sources.path(source) for node, source in captured.inputs.items() if _is_tensor(node)
        }
    except guards.UnknownRead as error:
        raise TraceError(f"it depends on {error}, which cannot be checked before each call") from None

    for node, path in list(placeholders.items()):
        if isinstance(values[path], numpy.generic):
            _make_literal(node, values[path].item())
            del placeholders[node]
    layouts = {
        path: layout for path, layout in layouts.items() if not isinstance(values[path], numpy.generic)
    }
    inputs = sorted(layouts, key=lambda path: not paths.is_per_call(path))
    tensors = [values[path] for path in inputs]
    for path, tensor in zip(inputs, tensors, strict=True):
        if not describe.is_plain(tensor):
            raise TraceError(
                f"{values.words(path)} is {describe.describe(tensor)}, and only plain tensors are compiled"
            )
    per_call = sum(map(paths.is_per_call, inputs))
    symbols = symbolic.Symbols(captured.shape_env)
    origins = _name_sizes(symbols, dims, tensors[:per_call], [layouts[path] for path in inputs[:per_call]])
    try:
        specs = [
            Spec(
                tuple(map(symbols.expr, shape)),
                tuple(map(symbols.expr, strides)),
                tensor.dtype,
                tensor.device,
            )
            for (shape, strides), tensor in zip(map(layouts.__getitem__, inputs), tensors, strict=True)
        ]
        places = {path: index for index, path in enumerate(inputs)}
        given = {node: places[path] for node, path in placeholders.items()}
        outputs, result, passed = _result(captured, module, given, tensors, symbols, values)
        conditions = tuple(_squeezed_sizes(module, symbols))
    except LookupError as error:
        raise TraceError(f"a size cannot be followed: {error}") from None

    trace = Trace(
        call_guards=[guard for guard in checks if paths.is_per_call(guard.path)],
        state_guards=[guard for guard in checks if not paths.is_per_call(guard.path)],
        call_tensors=inputs[:per_call],
        state_tensors=inputs[per_call:],
        origins=origins,
        result=result,
        passed=passed,
        held=sources.held,
    )
    return trace, Graph(module, given, specs, outputs, symbols, captured.fake_mode, conditions)


def _make_literal(node: fx.Node, number: Any) -> None:
    """Dynamo passes a NumPy scalar in as a tensor. Its guard fixes its value, as for any other number."""
    settings = {"dtype": node.meta["example_value"].dtype, "device": "cpu"}
    for user in list(node.users):  # one for each use, so that none crosses a cut as a tensor on the host
        with node.graph.inserting_before(user):
            literal = node.graph.call_function(torch.tensor, (number,), settings)
        literal.meta = dict(node.meta)
        user.replace_input_with(node, literal)
    node.graph.erase_node(node)


def check_graph(module: fx.GraphModule) -> None:
    """Refuse what Dynamo allows in one graph, but what cannot run as fixed steps on fixed shapes."""
    for node in module.graph.nodes:
        name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
        if symbolic.depends_on_data(node.meta.get("example_value")):
            problem = f"`{name}` gives a Python number or a shape that depends on a tensor's values"
        elif dynamo.mode_change(node) == ("grad", True):
            problem = "it turns gradients on"
        elif node.op == "call_method" and _reshapes_in_place(name):
            problem = f"`{name}` changes a tensor's shape in place"
        else:
            continue
        raise TraceError(problem, place=_lines.of_node(node))


def _reshapes_in_place(method: str) -> bool:
    packet = getattr(torch.ops.aten, method, None) if method.endswith("_") and method != "detach_" else None
    overloads = (
        [getattr(packet, name) for name in packet.overloads()] if isinstance(packet, core.OpPacket) else []
    )
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor)


def _empty_graph() -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(())
    return fx.GraphModule({}, graph)


def _name_sizes(symbols: Any, dims: Dims, tensors: list[Tensor], layouts: list[Any]) -> list[Origin | None]:
    """Name the declared sizes first, then whatever else stayed symbolic."""
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    origins: list[Origin | None] = []
    for group in dims.named:
        found = [Origin(places[id(tensor)], False, dim) for tensor, dim in group if id(tensor) in places]
        for position, at in enumerate(found):
            index, is_guess = len(origins) if position else None, position > 0 and not dims.is_declared
            symbols.name(layouts[at.tensor][0][at.dim], index, is_guess)
        origins += found[:1]
    for index, layout in enumerate(layouts):
        for is_stride in (False, True):
            for dim, size in enumerate(layout[is_stride]):
                if symbols.is_unnamed(size):
                    symbols.name(size)
                    origins.append(Origin(index, is_stride, dim))
    if not origins:
        symbols.name(1)
        origins.append(None)
    return origins


def _result(
    captured: dynamo.Captured,
    module: fx.GraphModule,
    given: dict[fx.Node, int],
    tensors: list[Tensor],
    symbols: Any,
    values: paths.Values,
) -> tuple[list[fx.Node], Template, list[paths.Path]]:
    """Let Dynamo's bytecode build the result around markers, and see where they end up."""
    older = {id(value): path for path, value in reversed(values.known.items()) if len(path) > 1}
    inputs = {id(node.meta["example_value"]): tensors[index] for node, index in given.items()}
    outputs: list[fx.Node] = []
    markers: list[Any] = []
    meanings: dict[int, Leaf] = {}
    for node in module.graph.output_node().args[0]:  # type: ignore[union-attr]
        example = node.meta["example_value"]  # type: ignore[union-attr]
        marker = (
            _SIZE_MARKER + len(markers) if isinstance(example, torch.SymInt) else torch.empty(0, device="cpu")
        )
        markers.append(inputs.get(id(example), marker))
        if not isinstance(example, Tensor):
            meanings[id(markers[-1])] = ("size", symbols.expr(example))
        elif id(example) not in inputs:
            meanings[id(markers[-1])] = ("output", len(outputs))
            outputs.append(node)  # type: ignore[arg-type]

    result, found = _rebuilt(captured, markers, older)
    # Whatever moves when the sizes do is made of them, as `slice(tokens)` is.
    moved, again = _rebuilt(captured, [each + 1 if type(each) is int else each for each in markers], older)
    if moved != result:
        raise TraceError("a size is a key in its result", "Return it as a value.")

    leaves: list[Leaf] = []
    passed: list[paths.Path] = []
    for value, other in zip(found, again, strict=True):
        if type(value) is int and 0 <= value - _SIZE_MARKER < len(markers):
            value = markers[value - _SIZE_MARKER]
        if id(value) in meanings:
            leaves.append(meanings[id(value)])
        elif describe.is_constant(value) and repr(value) == repr(other):
            leaves.append(("constant", value))
        elif id(value) in older:
            leaves.append(("input", len(passed)))
            passed.append(older[id(value)])
        else:
            raise TraceError(f"it returns a {describe.kind(value)}", _RETURNABLE)
    return outputs, Template(result, leaves), passed


def _rebuilt(
    captured: dynamo.Captured, markers: list[Any], older: dict[int, paths.Path]
) -> tuple[_tree.Tree, list[Any]]:
    try:
        built = captured.rerun(lambda *_: markers)
    except (TypeError, RuntimeError) as error:  # such as a float or a bool made of a size
        raise TraceError(f"its result cannot be rebuilt ({error})", _RETURNABLE) from None
    return _tree.flatten(built, lambda value: id(value) in older and not isinstance(value, tuple))


def _squeezed_sizes(module: fx.GraphModule, symbols: Any) -> Iterator[str]:
    """`squeeze` takes a symbolic size to be more than one, and leaves no guard to say so."""
    for node in module.graph.nodes:
        if "squeeze" in (node.target, getattr(node.target, "__name__", "").split(".")[0]):
            given = (
                *node.args,
                *sorted(node.kwargs.values(), key=lambda value: not isinstance(value, fx.Node)),
            )
            tensor, *rest = fx.node.map_arg(given, lambda n: n.meta["example_value"])
            named = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
            sizes = [tensor.shape[dim] for dim in named] if named and tensor.dim() else tensor.shape
            yield from (f"{expr} != 1" for expr in map(symbols.expr, sizes) if isinstance(expr, str))
