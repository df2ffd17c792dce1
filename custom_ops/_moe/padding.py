"""Tell the experts which rows of a padded batch are real, in a way that a CUDA graph can replay.

The count lives on the device, in a buffer for each attention backend: like the backend's own buffers, it
serves one thread and stream at a time. It is written only when it changes, so steady decoding pays nothing.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp._context import get_forward_context
from graphcomp._split_op import hoisted, split_op
from graphcomp.custom_ops._attention.backend import AttentionBackend
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.tree.backend import TreeBackend

_REAL_ROWS = "graphcomp::real_rows"


@dataclass
class _Count:
    buffer: Tensor  # int32 [1]
    value: int = 0
    prepared: tuple[Batch, int] | None = None  # the batch, and its rows with padding


_counts: weakref.WeakKeyDictionary[AttentionBackend, _Count] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Hooks:
    """Where no batch gives the count, padded rows are computed like real ones."""

    def key(self, context: Any) -> Hashable | None:
        if (found := _batch_and_backend(context)) is None:
            return ()
        _, backend = found
        waits = backend.cache.device.type != "cpu" and not has_kernels(backend.cache.device)
        return None if waits else backend._identity

    def prepare(self, context: Any, padded_tokens: int) -> None:
        if (found := _batch_and_backend(context)) is None:
            return
        batch, backend = found
        _written(batch, backend).prepared = (batch, padded_tokens)


def real_rows(rows: int, device: torch.device) -> Tensor | None:
    """How many of `rows`, from the first, are real: int32 `[1]`. None if all are, or if nobody can tell."""
    if (found := _batch_and_backend(get_forward_context(required=False))) is None:
        return None
    batch, backend = found
    if backend.cache.device != device:
        return None
    if isinstance(backend, TreeBackend):  # each request has a row for each node of the pass
        return backend._pass and _written(batch, backend).buffer * backend._pass.positions.shape[1]
    count = _counts.get(backend)
    return count.buffer if count and count.prepared == (batch, rows) else None


def traced_real_rows(x: Tensor) -> Tensor | None:
    """A compiled piece cannot ask the forward context, so it takes the count as an input."""
    return _real_rows(x.shape[0], x.device) if torch.compiler.is_compiling() else None


def _fake(rows: int, device: torch.device) -> Tensor:
    return torch.empty(1, dtype=torch.int32, device=device)


@split_op(_REAL_ROWS, fake=_fake, capturable=Hooks())
def _real_rows(rows: int, device: torch.device) -> Tensor:
    """Between graphs, `rows` has no padding."""
    real = real_rows(rows, device)
    return _fake(rows, device).fill_(rows) if real is None else real


hoisted.add(_REAL_ROWS)


def _written(batch: Batch, backend: AttentionBackend) -> _Count:
    if (count := _counts.get(backend)) is None:
        with torch.inference_mode(False):
            count = _counts[backend] = _Count(torch.zeros(1, dtype=torch.int32, device=backend.cache.device))
    value = len(batch.block_tables) if isinstance(backend, TreeBackend) else batch.tokens
    if count.value != value:
        count.buffer.fill_(value)
        count.value = value
    return count


def _batch_and_backend(context: Any) -> tuple[Batch, AttentionBackend] | None:
    batch, backend = getattr(context, "batch", None), getattr(context, "attention", None)
    return (batch, backend) if isinstance(batch, Batch) and isinstance(backend, AttentionBackend) else None
