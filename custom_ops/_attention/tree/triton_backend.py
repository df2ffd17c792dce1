"""Launch the kernels of tree attention. Their grids depend on shapes alone, so a graph serves any lengths."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.launch import dependent_launch, launch
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.cache import KVCache
from graphcomp.custom_ops._attention.kernels.arguments import SplitScratch, Tokens
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.plan import SPLIT_TOKENS
from graphcomp.custom_ops._attention.tree.backend import TreeBackend
from graphcomp.custom_ops._attention.tuning import Chip

_MAX_SPLITS = 16


class TritonTreeBackend(TreeBackend):
    def __init__(self, cache: KVCache, *, requests: int, pages: int, verifying: Sequence[int]) -> None:
        super().__init__(cache, requests=requests, pages=pages, verifying=verifying)
        from graphcomp.custom_ops._attention.tree import kernels  # which imports Triton

        self._kernels, self._is_capturable = kernels, True
        self._chip = Chip.of(cache.device)
        self._room = 2 * self._chip.multiprocessors  # programs of four warps that run at once
        moved = self._moved
        distances = [(tensor.data_ptr() - moved[0].data_ptr()) // tensor.itemsize for tensor in moved]
        with torch.inference_mode(False):
            self._distances = torch.tensor(distances, device=cache.device)
            self._arrivals = torch.zeros(self._room, dtype=torch.int32, device=cache.device)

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
        lengths, _, visible = self._pass
        (requests, nodes, members), group = visible.shape, layer.heads // layer.kv_heads
        tiles = self._tiles(layer, requests, nodes * group)
        grid = (requests * layer.kv_heads * -(-nodes * group // tiles["ROWS"]),)
        splits = max(1, min(_MAX_SPLITS, self._room * 4 // tiles["num_warps"] // grid[0]))
        partials = log_totals = None
        if splits > 1:
            log_totals = q.new_empty((grid[0], splits, tiles["ROWS"]), dtype=torch.float32)
            partials = log_totals.new_empty((*log_totals.shape, layer.value_size))
        launch(
            self._kernels.tree_attention_kernel,
            (*grid, splits),
            *(self.tables, Tokens.of(q, k, v, output), *self.cache.tensors(layer.layer_id)),
            None if sinks is None else sinks.contiguous(),
            *(SplitScratch(partials, log_totals, self._arrivals), *self._pass),
            *(self.tables.stride(0), lengths.stride(0), visible.stride(0), members - nodes),
            NODES=nodes,
            GROUP=group,
            KV_HEADS=layer.kv_heads,
            QK=layer.head_size,
            V=layer.value_size,
            BLOCK=self.cache.block_size,
            SETTINGS=layer.settings,
            LOCAL=layer.settings.is_local,
            PDL=dependent_launch(q.device),
            **tiles,
        )

    def _tiles(self, layer: Attention, requests: int, rows: int) -> dict[str, Any]:
        width = max(layer.head_size, layer.value_size)
        if self.cache.dtype == torch.float32 or width > 128:
            return {"ROWS": 16, "FIRST": 16, "TILE": 16, "num_warps": 4, "num_stages": 2}
        # As in decoding, a program with a multiprocessor to itself holds a whole split before its wait.
        if self._chip.hopper and rows <= 16 and 4 * requests * layer.kv_heads <= self._chip.multiprocessors:
            tiles = {"ROWS": 8 if rows <= 8 else 16, "FIRST": SPLIT_TOKENS, "TILE": 64}
            return tiles | {"num_warps": 8, "num_stages": 5}
        # Fewer rows make more programs, which is quicker until the GPU is full of reads of the same keys.
        if rows > 32 and requests * layer.kv_heads * rows > 4 * self._room:
            return {"ROWS": 64, "FIRST": 64, "TILE": 64, "num_warps": 4, "num_stages": 3}
        return {"ROWS": 32 if rows > 32 else 16, "FIRST": 128, "TILE": 32, "num_warps": 4, "num_stages": 5}

    def _compact(self, lengths: Tensor, rows: Tensor, counts: Tensor) -> None:
        _, heads, block_size, size = self._moved[0].shape
        launch(
            self._kernels.compact_kernel,
            (len(rows), len(self._moved), heads),
            *(self._moved[0], self._distances, self.tables, lengths, rows, counts),
            *(self.tables.stride(0), lengths.stride(0)),
            PATH=rows.shape[1],
            KV_HEADS=heads,
            SIZE=size,
            BLOCK=block_size,
        )
