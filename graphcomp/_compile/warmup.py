"""`warmup`: compile and capture every bucket, by resizing one example call to each."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from graphcomp import _context, _tree
from graphcomp._compile.bound_trace import Match
from graphcomp._compile.shared_state import SharedState
from graphcomp._errors import GraphcompError
from graphcomp._torch import core
from graphcomp._tracing import dims

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dims: dims.Dims


def untraced(example: Example, shared: SharedState, record: Callable[..., Any]) -> None:
    record(example.args, example.kwargs)
    rows = [*example.dims.token_dims, *(dim for dim in example.dims.guessed if dim[1] == 0)]
    if rows and shared.options.padding == "assume":
        _each_bucket(example, rows, shared, lambda call, size: record(*call))


def traced(example: Example, shared: SharedState, find: Callable[..., Match | None]) -> None:
    def record(match: Match) -> None:
        with core.only_autocast(()):
            # Zeros stand in for what the split ops give, and on a GPU a bad index ends the process.
            if match.traced.executable.program.needs_results and padding != "assume":
                match.plan.target.compile(match.plan.sizes)
            else:
                shared.replayer.warm_up(match.plan, match.tensors)

    def visit(call: Call, size: int) -> bool:
        found = None
        if size <= example.dims.tokens:
            found = find(*call)
        else:  # the code may not take so many tokens, and then no call will bring them
            with contextlib.suppress(GraphcompError), shared.counters.without_warnings():
                found = find(*call)
        if found and (size <= example.dims.tokens or found.traced.executable.allows(found.plan.sizes)):
            record(found)
        # If the code fixes the token count, every size would cost a trace.
        return found is not None and f"(s[0] == {size})" in found.traced.executable.program.condition

    if (match := find(example.args, example.kwargs)) is None:
        return
    executable, padding = match.traced.executable, shared.options.padding
    if not shared.options.uses_graphs(executable.device):
        for size in shared.options.capture_sizes:
            if executable.allows(sizes := (size, *match.plan.sizes[1:])):
                executable.compile(sizes)
    elif padding == "assume" or (padding == "auto" and not executable.unpaddable):
        specs = zip(match.tensors, executable.program.specs, strict=False)
        rows = [(tensor, spec.token_dim) for tensor, spec in specs if spec.token_dim is not None]
        _each_bucket(example, [*example.dims.token_dims, *rows], shared, visit)
    record(match)


def _each_bucket(
    example: Example, rows: Sequence[dims.Dim], shared: SharedState, visit: Callable[[Call, int], Any]
) -> None:
    """Visit the buckets until told to stop. The largest is first, so that the rest reuse its memory."""
    for size in reversed(shared.options.capture_sizes):
        # An op may refuse to prepare for fewer tokens than the example's batch has.
        refusals = (GraphcompError,) if size < example.dims.tokens else ()
        with contextlib.suppress(*refusals), _resized(example, rows, size) as call:
            if visit(call, size):
                return


@contextlib.contextmanager
def _resized(example: Example, rows: Sequence[dims.Dim], tokens: int) -> Iterator[Call]:
    """The call, in its context, with each of `rows` cut short or padded with its last row."""
    resized = {}
    for tensor, dim in rows:
        index = torch.arange(tokens, device=tensor.device).clamp(max=tensor.shape[dim] - 1)
        resized[id(tensor)] = tensor.index_select(dim, index)

    def is_leaf(value: Any) -> bool:
        # Whatever holds none of them must stay the same object, since keys may go by identity.
        inside = () if isinstance(value, torch.Tensor) else dims.tensors_in(value).values()
        return resized.keys().isdisjoint(map(id, inside))

    form, leaves = _tree.flatten((example.args, example.kwargs, _context.current.get()), is_leaf)
    args, kwargs, context = _tree.unflatten(form, (resized.get(id(leaf), leaf) for leaf in leaves))
    with _context.setting(_context.current, context):
        yield args, kwargs
