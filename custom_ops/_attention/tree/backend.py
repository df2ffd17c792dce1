"""Attention for speculative decoding, where a request's new tokens form a tree: the torch reference.

A *round* drafts a tree, verifies it and keeps one path. A *pass* is one forward call of a model within it.
How much a round accepts is known only on the device. So the host's `Batch` gives only the block tables, and
`begin_pass` hands the backend the lengths and the tree's mask, inside the graph. A pass stores its nodes in
the next free slots, whatever their positions, and `compact` then moves the accepted ones into place.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphcomp._context import get_forward_context
from graphcomp._split_op import split_op
from graphcomp.custom_ops._attention.backend import AttentionBackend
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.cache import KVCache
from graphcomp.custom_ops._attention.layer import HOOKS, Attention
from graphcomp.custom_ops._attention.torch_backend import attention_reference


class TreePass(NamedTuple):
    lengths: Tensor  # [requests]: the cached tokens, which every node sees
    positions: Tensor  # [requests, nodes]
    visible: Tensor  # [requests, nodes, held + nodes]


@split_op("graphcomp::begin_tree_pass", capturable=HOOKS)
def begin_pass(lengths: Tensor, positions: Tensor, visible: Tensor) -> None:
    """Tell the `TreeBackend` of the forward context what its next layers attend to."""
    context: Any = get_forward_context()
    context.attention.begin(context.batch, TreePass(lengths, positions, visible))


@split_op("graphcomp::compact_tree", capturable=HOOKS)
def compact(lengths: Tensor, rows: Tensor, counts: Tensor) -> None:
    """End a round: move the accepted nodes' keys and values to their positions. See `Accepted`."""
    context: Any = get_forward_context()
    context.attention.end(context.batch, lengths, rows, counts)


class TreeBackend(AttentionBackend):
    """The reference, in torch. Requests past the batch's are padding, and touch no page.

    Args:
        requests: The most in a pass, padding included.
        pages: The most that a request has.
        verifying: The layers whose nodes `compact` moves. They have equal shapes.
    """

    supported_settings = ("window", "logit_cap", "sinks")

    def __init__(self, cache: KVCache, *, requests: int, pages: int, verifying: Sequence[int]) -> None:
        super().__init__(cache)
        with torch.inference_mode(False):
            self.tables = torch.full((requests, pages), -1, dtype=torch.int32, device=cache.device)
        self._moved = [tensor for layer_id in verifying for tensor in cache.tensors(layer_id)]
        self._batch = Batch([], [], [])
        self._pass: TreePass | None = None
        self._seen: Tensor | None = None
        self._is_capturable = cache.device.type == "cpu"  # where a replay calls `forward` again

    def prepare(self, batch: Batch) -> None:
        if batch is not self._batch:
            rows = max(len(batch.block_tables), len(self._batch.block_tables))
            tables = np.full((rows, self.tables.shape[1]), -1, dtype=np.int32)
            for row, table in zip(tables, batch.block_tables, strict=False):
                row[: len(table)] = table
            source = torch.from_numpy(tables)
            source = source.pin_memory() if self.tables.is_cuda else source  # so that the copy does not wait
            self.tables[:rows].copy_(source, non_blocking=True)
            self._batch = batch

    def graph_key(self, batch: Batch) -> Hashable | None:
        # Within a pass, it is one model that asks, for a graph that would outlive the pass's tensors.
        return "round" if self._pass is None and self._is_capturable else None

    def prepare_graph(self, batch: Batch, padded_tokens: int) -> None:
        self.prepare(batch)

    def begin(self, batch: Batch, this: TreePass) -> None:
        self.prepare(batch)
        self._pass, self._seen, self._prepared = this, None, (batch, this.positions.numel())

    def end(self, batch: Batch, lengths: Tensor, rows: Tensor, counts: Tensor) -> None:
        self.prepare(batch)
        if self._moved and rows.shape[1] > 1:  # a root is in its place already
            self._compact(lengths, rows, counts)
        self._pass = self._seen = None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        layer: Attention,
        batch: Batch,
        save: bool,
        sinks: Tensor | None = None,
    ) -> None:
        assert self._pass is not None
        real = len(batch.block_tables)
        lengths, positions, visible = (tensor[:real] for tensor in self._pass)
        (_, nodes, members), rows = visible.shape, positions.numel()
        if self._seen is None:
            # A shorter request repeats its first node, since a masked NaN would still spread.
            cached = torch.arange(int(lengths.max()), device=q.device).minimum(lengths[:, None])
            self._seen = torch.cat((cached, lengths[:, None] + torch.arange(members, device=q.device)), 1)
        cached = self._seen[:, None, :-members]
        sees = (cached < lengths[:, None, None]) & (
            cached >= layer.settings.oldest_seen(positions)[:, :, None]
        )

        # Slots before a window may hold NaN, so the oldest one in it stands in for them.
        blocks, offsets = self._slots(self._seen.maximum(layer.settings.oldest_seen(lengths)[:, None]))
        keys, values = self.cache.tensors(layer.layer_id)
        for pages, fresh in ((keys, k), (values, v)):
            by_head = fresh[:rows].reshape(real, nodes, layer.kv_heads, -1)
            pages[blocks[:, -nodes:], :, offsets[:, -nodes:]] = by_head
        result = attention_reference(
            q[:rows].reshape(real, nodes, layer.heads, -1),
            keys[blocks, :, offsets].transpose(1, 2),
            values[blocks, :, offsets].transpose(1, 2),
            torch.cat((sees, visible), 2)[:, None],
            layer,
            sinks,
        )
        output[:rows], output[rows:] = result.reshape(rows, *output.shape[1:]), 0

    def _compact(self, lengths: Tensor, rows: Tensor, counts: Tensor) -> None:
        real = len(self._batch.block_tables)
        nodes, depth = (rows - rows[:, :1])[:real], torch.arange(rows.shape[1], device=rows.device)
        start = lengths[:real, None]
        old, old_offsets = self._slots(start + torch.where(depth <= counts[:real, None], nodes, depth))
        new, new_offsets = self._slots(start + depth)
        for pages in self._moved:
            pages[new, :, new_offsets] = pages[old, :, old_offsets]

    def _slots(self, places: Tensor) -> tuple[Tensor, Tensor]:
        # [real requests, n] -> the block and the offset of each
        return self.tables.gather(1, places // self.cache.block_size), places % self.cache.block_size
