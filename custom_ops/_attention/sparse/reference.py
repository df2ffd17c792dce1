"""Double Sparsity in plain torch: what the CPU runs, and the reference for `kernels.py`.

`plan` is the device's copy of `step`, which only the kernels read. `step.py` explains *row* and *pair*.
"""

from typing import Any

import torch
from torch import Tensor

from graphcomp.custom_ops._attention.kernels.arguments import Tokens
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.sparse.step import NEWEST, Labels, SparseStep
from graphcomp.custom_ops._attention.torch_backend import attention_reference


def write(step: SparseStep, plan: Tensor, tokens: Tokens, labels: Labels, pages: tuple[Tensor, ...]) -> None:
    """Store the new tokens' labels, and their keys and values too if there are `pages` for them."""
    place, channels = torch.tensor(step.places, device=tokens.k.device), labels.channels
    slot = (place // step.block_size, slice(None), place % step.block_size)
    k, v = (x[: len(place)].reshape(len(place), len(channels), -1) for x in (tokens.k, tokens.v))
    labels.pages[slot] = torch.take_along_dim(k, channels[None], 2)
    for each, fresh in zip(pages, (k, v), strict=False):
        each[slot] = fresh


def select(
    step: SparseStep, plan: Tensor, tokens: Tokens, layer: Attention, labels: Labels, count: int
) -> Tensor:
    """The `count` best rows of each request's KV heads, in position order: `[rows * kv_heads, count]`.

    A token's score is the highest that one of the KV head's queries gives its label. The scale and the cap
    keep that order, so they are left out. NaN counts as the highest score, and earlier tokens win ties.
    """
    q, k, channels = tokens.q, tokens.k, labels.channels
    chosen = torch.full((len(q), layer.kv_heads, count), NEWEST, dtype=torch.int32, device=q.device)
    for request, rows in enumerate(step.rows(layer.kv_heads, q.device)):
        query = torch.take_along_dim(
            q[request].reshape(layer.kv_heads, -1, layer.head_size), channels[:, None], 2
        )
        newest = k[request].reshape(layer.kv_heads, -1).gather(1, channels)
        seen = torch.cat((_rows_of(labels.pages, rows), newest[:, None]), 1)
        scores = (query.float() @ seen.float().mT).amax(1)
        best = scores.sort(stable=True, descending=True).indices[:, :count].sort().values
        chosen[request] = torch.nn.functional.pad(rows, (0, 1), value=NEWEST).gather(1, best)
    return chosen.flatten(0, 1)


def attend(
    step: SparseStep, plan: Tensor, tokens: Tokens, layer: Attention, chosen: tuple[Tensor, ...], hot: Any
) -> None:
    """Exact attention over the chosen rows.

    `chosen` is (rows, keys, values). `hot` is the same for the hot buffers, and then each pair's buffer. A
    pair whose buffer is negative has none, and reads `chosen`.
    """
    q, k, v, out = tokens[:4]
    for request in range(len(step.places)):
        pairs = slice(request * layer.kv_heads, (request + 1) * layer.kv_heads)
        rows, *pages = hot[:3] if hot and hot[3][pairs.start] >= 0 else chosen
        newest = (rows[pairs] == NEWEST)[:, :, None]
        keys, values = (
            torch.where(newest, fresh[request].reshape(layer.kv_heads, 1, -1), _rows_of(each, rows[pairs]))
            for each, fresh in zip(pages, (k, v), strict=True)
        )
        query = q[request].reshape(1, 1, layer.heads, -1)
        result = attention_reference(query, keys[None], values[None], None, layer)
        out[request] = result.reshape(out.shape[1:])


def _rows_of(pages: Tensor, rows: Tensor) -> Tensor:
    return torch.nn.functional.embedding(rows.clamp(min=0), pages.flatten(0, -2))
