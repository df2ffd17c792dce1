"""The pool that the Engine and `generate` both draw on, with the backend that attends over it.

A request holds pages for its keys and values and, if the model has recurrent layers, a slot for their state.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

import graphcomp
from graphcomp.custom_ops import AttentionBackend, Batch, KVCache, TritonBackend, default_backend
from graphcomp.custom_ops._recurrent.batch import SlotBatch
from graphcomp.custom_ops._recurrent.slots import SlotCache
from graphcomp.models._architectures.contract import CausalLM

PAGE_TOKENS = 64


class PagePool:
    def __init__(self, model: CausalLM, backend: AttentionBackend, slots: int = 1) -> None:
        self._model, self.backend = model, backend
        self._returned: list[int] = []
        self.slots = self._slot_cache(slots) if model.recurrent_layers else None
        self._free_slots = list(reversed(range(slots))) if self.slots else []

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

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def take_slot(self) -> int:
        return self._free_slots.pop()

    def give_back_slot(self, slot: int) -> None:
        """Safe in any thread at any moment, so a finaliser may call it."""
        self._free_slots.append(slot)

    def grow_slots(self, count: int) -> None:
        """Make room for `count` more slots. They move, so graphs that read them are captured again."""
        old: Any = self.slots
        # A slot can take many megabytes, so they do not double as pages do.
        new = self._slot_cache(max(old.slots + old.slots // 4, old.slots - self.free_slots + count))
        new.storage[: old.slots] = old.storage
        self.slots = new
        self._free_slots += range(old.slots, new.slots)

    def tensors(self) -> Iterator[Tensor]:
        """Keys, then values, of each layer in turn: `[pages, kv_heads, page_tokens, size]`."""
        return _tensors(self.cache)

    def context(
        self,
        tables: Sequence[Sequence[int]],
        cached: Sequence[int],
        new: Sequence[int],
        slots: Sequence[int] = (0,),
        targets: Sequence[int] | None = None,
        *,
        prefill: bool = False,
    ) -> graphcomp.forward_context:
        """The forward context of a step in which each request adds `new` tokens to its `cached` ones.

        Recurrent layers read each request's state from `slots`, and leave it there or in `targets`.
        """
        batch = Batch(tables, cached, new, prefill=prefill)
        fields = {"slots": SlotBatch(self.slots, cached, new, slots, targets)} if self.slots else {}
        return graphcomp.forward_context(batch=batch, attention=self.backend, **fields)

    def _slot_cache(self, slots: int) -> SlotCache:
        kernels = isinstance(self.backend, TritonBackend) or None  # which a CPU has in Triton's interpreter
        return SlotCache(self._model.recurrent_layers, slots, self.cache.device, kernels=kernels)


def _tensors(cache: KVCache) -> Iterator[Tensor]:
    return (tensor for layer in cache.layers for tensor in cache.tensors(layer))
