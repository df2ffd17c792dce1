"""The pool of KV pages that the Engine and `generate` both draw on, with the backend that attends over it."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

import graphcomp
from graphcomp.custom_ops import AttentionBackend, Batch, KVCache, default_backend
from graphcomp.models._architectures.contract import CausalLM

PAGE_TOKENS = 64


class PagePool:
    def __init__(self, model: CausalLM, backend: AttentionBackend) -> None:
        self._model, self.backend = model, backend
        self._returned: list[int] = []

    @property
    def cache(self) -> KVCache:
        return self.backend.cache

    @property
    def free_pages(self) -> int:
        return self.cache.free_blocks + len(self._returned)

    def take(self, count: int) -> list[int]:
        self.give_back([self._returned.pop() for _ in range(len(self._returned))])
        return self.cache.allocate(count)

    def give_back(self, pages: Iterable[int]) -> None:
        self.cache.free(pages)

    def give_back_later(self, page: int) -> None:
        """Safe in any thread at any moment, so a finaliser may call it."""
        self._returned.append(page)

    def grow(self, count: int) -> None:
        """Make room for `count` more pages. The cache moves, so graphs that read it are captured again."""
        old, used = self.cache, self.cache.blocks - self.free_pages
        size = max(2 * old.blocks, used + count + count // 4)
        new = KVCache(
            old.layers.values(), size, block_size=old.block_size, dtype=old.dtype, device=old.device
        )
        for target, source in zip(_tensors(new), _tensors(old), strict=True):
            target[: old.blocks] = source
        new.allocate(old.blocks)
        new.free(old.allocate(old.free_blocks))
        self.backend = default_backend(new)

    def tensors(self) -> Iterator[Tensor]:
        """Keys, then values, of each layer in turn: `[pages, kv_heads, page_tokens, size]`."""
        return _tensors(self.cache)

    def context(
        self,
        tables: Sequence[Sequence[int]],
        cached: Sequence[int],
        new: Sequence[int],
        *,
        prefill: bool = False,
    ) -> graphcomp.forward_context:
        """The forward context of a step in which each request adds `new` tokens to its `cached` ones."""
        batch = Batch(tables, cached, new, prefill=prefill)
        return graphcomp.forward_context(batch=batch, attention=self.backend, **self._model.context)


def _tensors(cache: KVCache) -> Iterator[Tensor]:
    return (tensor for layer in cache.layers for tensor in cache.tensors(layer))
