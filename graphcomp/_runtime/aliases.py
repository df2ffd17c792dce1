"""Make a replay's results share memory as eager's do: with arguments, buffers and each other.

A graph works on padded copies of the arguments, and its results are copied out. So a result that is a view
is not copied, but made again afterwards from the tensor that the caller has.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphcomp._codegen.loader import ALIGNMENT
from graphcomp._guards.describe import PLAIN_TENSORS, is_plain
from graphcomp._runtime.gaps import has_gaps
from graphcomp._runtime.run import Run
from graphcomp._torch import core
from graphcomp._tracing.shapes import Layout


class OutputAlias(NamedTuple):
    """How to make one output from its base. Distances are in bytes, at the padded size."""

    base: int  # among the results, or else among the inputs
    is_input: bool = False
    like: Tensor | None = None  # on the meta device; None if the output is the base itself
    token_dim: int | None = None
    offset: int = 0
    steps: tuple[tuple[int, int], ...] = ()  # (stride, dim) of a base that is copied, outermost first

    def of(self, base: Tensor, tokens: int, padded: int) -> Tensor:
        if (like := self.like) is None:
            return base
        shape, size = list(like.shape), like.itemsize
        if self.token_dim is not None and tokens != padded:
            shape[self.token_dim] = shape[self.token_dim] // padded * tokens
        strides = [self._within(base, stride * size) // size for stride in like.stride()]
        start = int(base.storage_offset()) * base.itemsize + self._within(base, self.offset, is_start=True)
        if like.dtype == base.dtype:  # this way autograd sees a write to the view as one to the base
            view = base.detach().as_strided(shape, strides, start // size)
        else:
            view = base.new_empty(0, dtype=like.dtype)
            view.set_(base.untyped_storage(), start // size, shape, strides)
        return core.with_signs_of(like, view)

    def _within(self, base: Tensor, distance: int, is_start: bool = False) -> int:
        """The distance in `base` that spans the same indices as `distance` did in its padded copy."""
        total = 0
        for stride, dim in self.steps:
            index, distance = divmod(distance, stride)
            if is_start:  # a padded row stands for the last real one
                index = min(index, base.shape[dim] - 1)
            total += index * base.stride(dim) * base.itemsize
        return total + distance


class GraphResults(NamedTuple):
    """What a graph leaves behind. No two of the tensors overlap, and none lies in an input."""

    tensors: list[Tensor]
    dims: list[int | None]  # that count tokens
    aliases: list[OutputAlias] | None  # one for each output, unless the tensors are just the outputs


def separate(
    outputs: list[Tensor],
    dims: Sequence[int | None],
    inputs: Mapping[int, Tensor],
    staged: Collection[int],
    run: Run,
) -> GraphResults:
    """Take the views out of a run's outputs. Of the `inputs`, those that are `staged` are copies."""
    owners: dict[int, list[int]] = {}
    for index, tensor in inputs.items():
        if is_plain(tensor) and tensor.numel():
            owners.setdefault(core.storage_id(tensor), []).append(index)

    aliases: dict[int, OutputAlias] = {}
    own: dict[int, Tensor] = {}
    for at, output in enumerate(outputs):
        if type(output) not in PLAIN_TENSORS or output.layout != torch.strided or not output.numel():
            continue
        if shared := owners.get(core.storage_id(output)):
            index = max(shared, key=lambda i: (inputs[i] is output, output.data_ptr() in _bytes(inputs[i])))
            aliases[at] = _alias(output, dims[at], inputs[index], index, True, is_copied=index in staged)
        else:
            own[at] = output
    groups = [group for group in _overlapping(own) if len(group) > 1]
    if not aliases and not groups:
        return GraphResults(outputs, list(dims), None)

    results: list[tuple[Tensor, int | None]] = []
    for group in groups:
        base, dim = _base_of([(outputs[at], dims[at]) for at in group], run)
        for at in group:
            aliases[at] = _alias(outputs[at], dims[at], base, len(results), False, is_copied=True)
        results.append((base, dim))
    for at in sorted(set(range(len(outputs))) - aliases.keys()):
        aliases[at] = OutputAlias(len(results))
        results.append((outputs[at], dims[at]))
    in_order = [aliases[at] for at in range(len(outputs))]
    return GraphResults([tensor for tensor, _ in results], [dim for _, dim in results], in_order)


def _alias(
    view: Tensor, dim: int | None, base: Tensor, index: int, is_input: bool, is_copied: bool
) -> OutputAlias:
    if view is base:
        return OutputAlias(index, is_input)
    like = core.with_signs_of(view, Layout.of(view)._replace(device=torch.device("meta")).empty())
    steps = [
        (base.stride(d) * base.itemsize, d) for d in range(base.dim()) if is_copied and base.shape[d] > 1
    ]
    return OutputAlias(
        index, is_input, like, dim, view.data_ptr() - base.data_ptr(), tuple(sorted(steps)[::-1])
    )


def _bytes(tensor: Tensor) -> range:
    """The addresses from its first element to its last."""
    return range(tensor.data_ptr(), tensor.data_ptr() + Layout.of(tensor).span * tensor.itemsize)


def _overlapping(tensors: dict[int, Tensor]) -> list[list[int]]:
    """Their keys, in groups whose ranges of memory run into each other."""
    groups: list[list[int]] = []
    memory, end = None, 0
    for key in sorted(tensors, key=lambda key: (core.storage_id(tensors[key]), tensors[key].data_ptr())):
        tensor = tensors[key]
        if core.storage_id(tensor) != memory or tensor.data_ptr() >= end:
            groups.append([])
            memory, end = core.storage_id(tensor), 0
        groups[-1].append(key)
        end = max(end, _bytes(tensor).stop)
    return groups


def _base_of(views: list[tuple[Tensor, int | None]], run: Run) -> tuple[Tensor, int | None]:
    """A dense tensor that covers the views, and its token dimension. It is one of them, if one will do."""
    first = views[0][0]
    start, stop = first.data_ptr(), max(_bytes(view).stop for view, _ in views)
    whole = [
        (view, dim)
        for view, dim in views
        if is_plain(view) and view.nbytes == stop - start and not Layout.of(view).overlaps
    ]
    if whole:
        return max(whole, key=lambda pair: pair[1] is not None)
    memory = first.untyped_storage()
    start, stop = start - memory.data_ptr(), stop - memory.data_ptr()
    for view, dim in views:
        # Memory is then a series of blocks that each end in padding, which the copy must leave out.
        if dim is not None and has_gaps(view, dim):
            block = view.shape[dim] * view.stride(dim) * view.itemsize
            row = block // run.padded
            if memory.nbytes() % block == 0 and (view.data_ptr() - memory.data_ptr()) % block < row:
                return _as_bytes(first, 0, (memory.nbytes() // block, run.padded, row), run), 1
    start -= start % ALIGNMENT
    return _as_bytes(first, start, (stop - start,), run), None


def _as_bytes(tensor: Tensor, offset: int, shape: tuple[int, ...], run: Run) -> Tensor:
    """Part of the memory under `tensor`, made as a step of the run so that a tape repeats it."""

    def view(args: list[Any]) -> Tensor:
        return args[0].new_empty(0, dtype=torch.uint8).set_(args[0].untyped_storage(), offset, shape)

    return run.launch(view, [tensor], launches=False)
