"""Make an example call at another token count, for warming up."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphcomp import _context
from graphcomp._tracing import dims, tree


@contextlib.contextmanager
def call_of(
    tokens: int, rows: Sequence[dims.Dim], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The call, in its context, with each of `rows` cut short or padded with its last row."""
    resized = {}
    for tensor, dim in rows:
        index = torch.arange(tokens, device=tensor.device).clamp(max=tensor.shape[dim] - 1)
        resized[id(tensor)] = tensor.index_select(dim, index)

    def is_leaf(value: Any) -> bool:
        # Whatever holds none of them must stay the same object, since keys may go by identity.
        return isinstance(value, torch.Tensor) or resized.keys().isdisjoint(
            map(id, dims.tensors_in(value).values())
        )

    leaves: list[Any] = []
    form = tree.flatten((args, kwargs, _context.current.get()), leaves, is_leaf)
    args, kwargs, context = tree.unflatten(form, (resized.get(id(leaf), leaf) for leaf in leaves))
    token = _context.current.set(context)
    try:
        yield args, kwargs
    finally:
        _context.current.reset(token)
