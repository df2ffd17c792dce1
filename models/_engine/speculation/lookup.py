"""Propose tokens with no drafter, from the request's own text. A request's state is the tokens to propose."""

import numpy as np
import torch
from torch import Tensor

from graphcomp.custom_ops import Batch
from graphcomp.custom_ops._attention.tree.backend import TreeBackend
from graphcomp.custom_ops._drafting.lookup import look_up
from graphcomp.custom_ops._drafting.records import Accepted, Tree
from graphcomp.models._engine.speculation.proposers import Followed
from graphcomp.models._engine.transfer import staged

WORTH_A_ROUND = 3  # the length of a batch's matches, on average


class Lookup:
    lead = 1

    def __init__(self, backend: TreeBackend, *, steps: int, requests: int) -> None:
        """It proposes a chain of `steps` tokens, to batches of up to `requests`."""
        cache, self._tables, self._steps = backend.cache, backend.tables, steps
        self._texts = torch.zeros((cache.blocks, cache.block_size), dtype=torch.int64, device=cache.device)
        self._depths = depths = torch.arange(steps + 1, device=cache.device)
        self._nodes, self._parents = (row.repeat(requests, 1) for row in (depths, depths - 1))
        self._causal = (depths <= depths[:, None]).expand(requests, -1, -1)

    def blank(self, count: int) -> Tensor:
        return self._texts.new_zeros((count, self._steps))

    def read(self, batch: Batch, tokens: Tensor, positions: Tensor, features: Tensor | None = None) -> Tensor:
        size, chunks = self._texts.shape[1], zip(batch.block_tables, batch.cached, batch.new, strict=True)
        pages = np.concatenate([np.take(table, np.arange(at, at + new) // size) for table, at, new in chunks])
        on_device = staged(pages, tokens.device).to(tokens.device, non_blocking=True)
        self._texts[on_device, positions % size] = tokens
        return tokens[:, None].expand(-1, self._steps)  # the first search comes with the first step

    def propose(self, roots: Tensor, states: Tensor, lengths: Tensor) -> Tree:
        count, tokens = len(roots), torch.cat((roots[:, None], states), 1)
        positions = lengths[:, None] + self._depths
        return Tree(self._nodes[:count], tokens, positions, self._parents[:count], self._causal[:count])

    def follow(self, lengths: Tensor, accepted: Accepted, features: Tensor) -> Followed:
        new = accepted.following, accepted.counts
        return Followed(*look_up(lengths, *new, self._texts, self._tables, self._steps))
