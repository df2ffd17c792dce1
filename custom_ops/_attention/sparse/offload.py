"""A KV cache in host memory, and the pool of device memory through which attention reads it.

The host always has every token, so the pool can be forgotten at any time. A batch uses it in one of 4 modes:

    hot        sparse decode. A request keeps the rows that it selected last, in a hot buffer per KV head.
    resident   dense, and its blocks fit each layer's share. They stay there, and writes go to both places.
    staged     dense, and larger. Each layer in turn copies its blocks into the whole pool.
    direct     dense, and larger still. The kernels read the host.

A change of mode forgets everything. A hot buffer lives only while each batch continues its request from where
the one before left it. Nobody else can have written that request's blocks, so no row is ever stale.
"""

from collections.abc import Hashable, Iterable, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.cache import KVCache
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.plan_buffer import PlanBuffer
from graphcomp.custom_ops._attention.sparse.step import SparseStep
from graphcomp.custom_ops._attention.sparse.swap_ops import REFERENCE, Buffers, Misses, Selection, ops_for

_HOT_SELECTIONS = 3  # a hot buffer holds this many times the rows that a step selects


class _CacheView(KVCache):
    """A cache whose tensors are kept elsewhere."""

    _pages: Mapping[int, tuple[Tensor, ...]]

    def tensors(self, layer_id: int) -> tuple[Tensor, Tensor]:
        keys, values = self._pages[layer_id]
        return keys, values

    def _empty(self, layer: Attention, size: int) -> Tensor:
        return torch.empty(0)


class HostKVCache(_CacheView):
    """A `KVCache` for `DoubleSparsityBackend`, whose tensors are in pinned host memory.

    `device` is still the model's. All layers must have the same KV heads and sizes.
    """

    def __init__(
        self,
        layers: nn.Module | Iterable[Attention],
        blocks: int,
        *,
        block_size: int = 64,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(layers, blocks, block_size=block_size, dtype=dtype, device=device)
        ops_for(self.device)  # which refuses a device that cannot read the host
        shapes = {(each.kv_heads, each.head_size, each.value_size) for each in self.layers.values()}
        if len(shapes) > 1:
            raise GraphcompError(
                f"A HostKVCache needs equal KV heads and sizes in all layers, got {sorted(shapes)}."
            )
        heads, *sizes = shapes.pop()
        shape, pinned = (len(self.layers), blocks, heads, block_size), self.device.type == "cuda"
        try:
            with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
                stacks = [
                    torch.empty(*shape, size, dtype=dtype, device="cpu", pin_memory=pinned) for size in sizes
                ]
        except RuntimeError as error:
            raise self._too_large("the host") from error
        self._stacks = stacks
        self._pages = _by_layer(self, stacks)


class DevicePool:
    """Takes each batch once through `plan`, in the order in which they run."""

    def __init__(self, cache: HostKVCache, share: float, heavy_tokens: int) -> None:
        layers, _, self._heads, size, _ = cache._stacks[0].shape
        blocks = min(cache.blocks, max(int(cache.blocks * share), -(-heavy_tokens // size)))  # of each layer
        self._cache, self._blocks, self.ops = cache, blocks, REFERENCE
        hot = min(_HOT_SELECTIONS * heavy_tokens, blocks * size)
        self._slots = blocks * size // hot if hot >= heavy_tokens else 0
        pairs = self._slots * self._heads
        with torch.inference_mode(False), torch.device(cache.device):
            stacks = [
                torch.empty(layers, blocks, *each.shape[2:], dtype=cache.dtype) for each in cache._stacks
            ]
            locs = torch.arange(pairs * hot, dtype=torch.int32).view(pairs, hot).repeat(layers, 1, 1)
            self._held = torch.full_like(locs, -1)
            self._fence = torch.zeros(1)
            self._in_order = torch.arange(layers * blocks, dtype=torch.int32)
        self._whole = tuple(each.flatten(0, 1) for each in stacks)
        self._shares, self._buffers = _by_layer(cache, stacks), _by_layer(cache, [self._held, locs])
        self._buffer = PlanBuffer(cache.device)
        self._mode = "direct"
        self._resident: dict[int, int] = {}  # host block: pool block
        self._owners: dict[Hashable, int] = {}  # a request's length and blocks after the last batch: its slot

        self.dense_view = _CacheView(
            cache.layers.values(), cache.blocks, block_size=size, dtype=cache.dtype, device=cache.device
        )
        self.dense_view._pages = cache._pages

    @property
    def key(self) -> Hashable:
        return self._mode, self._buffer.capacity

    def forget(self) -> None:
        self._resident, self._owners = {}, {}

    def plan(self, step: SparseStep) -> Batch:
        """The batch as the dense backend is to see it."""
        if step.sparse:
            self._enter("hot")
            self._assign(step)
            return step.batch
        blocks = list(dict.fromkeys(chain.from_iterable(step.tables)))
        if len(blocks) <= self._blocks:
            self._enter("resident")
            places = self._bring(blocks)
        elif len(blocks) <= len(self._in_order):
            self._enter("staged")
            self._buffer.set([len(blocks), *blocks])
            places = {block: place for place, block in enumerate(blocks)}
        else:
            self._enter("direct")
            return step.batch
        return Batch([[places[block] for block in table] for table in step.tables], step.cached, step.new)

    def upload(self) -> None:
        if self._mode in ("hot", "staged"):
            self._buffer.upload()

    def stage(self, layer_id: int) -> None:
        """Make `dense_view` show this layer's cached tokens."""
        if self._mode == "staged":
            numbers = self._buffer.tensor
            misses = Misses(numbers[None, 1:], self._in_order[None], numbers[:1])
            for host, device in zip(self._cache.tensors(layer_id), self._whole, strict=True):
                self.ops.copy(host, device, misses)
            # Dense decode reads cached tokens ahead of its wait. An ordinary kernel starts only after the
            # copies have ended, and so does all that follows it.
            self._fence.add_(1)

    def swap(self, layer_id: int, chosen: Tensor) -> tuple[Tensor, ...]:
        """Bring the chosen host rows into the hot buffers. Returns what `attend` takes as `hot`."""
        real, slots = self._buffer.tensor[:1], self._buffer.tensor[1:]
        hosts = [each.flatten(0, 2) for each in self._cache.tensors(layer_id)]
        held, locs = self._buffers[layer_id]
        buffers = Buffers(held, locs, scratch=None, page=0, host_locs=None)
        misses = Misses.empty(len(chosen), chosen.shape[1], chosen.device)
        rows = self.ops.resolve(buffers, Selection(chosen[:, None], None, slots, real), len(hosts[0]), misses)
        for host, device in zip(hosts, self._shares[layer_id], strict=True):
            self.ops.copy(host, device.flatten(0, 2), misses)
        return rows[:, 0], *self._shares[layer_id], slots

    def _enter(self, mode: str) -> None:
        if mode != self._mode:
            self.forget()
            self._mode = mode
            pooled = {"resident": self._shares, "staged": dict.fromkeys(self._shares, self._whole)}
            self.dense_view._pages = pooled.get(mode, self._cache._pages)

    def _assign(self, step: SparseStep) -> None:
        """Hand out slots. A request that gets none, or shares blocks with an owner, reads the host."""
        requests = list(zip(step.cached, step.tables, strict=True))
        size, before = step.block_size, self._owners
        kept = [before.pop((cached, *table[: -(-cached // size)]), -1) for cached, table in requests]
        free = sorted(set(range(self._slots)).difference(kept), reverse=True)
        self._owners, numbers = {}, [len(requests) * self._heads]
        taken: set[int] = set()
        for slot, (cached, table) in zip(kept, requests, strict=True):
            if not taken.isdisjoint(table):
                slot = -1
            elif slot < 0 and free:
                slot = free.pop()
                self._held[:, slot * self._heads : (slot + 1) * self._heads] = -1
            if slot >= 0:
                self._owners[(cached + 1, *table)] = slot
                taken.update(table)
            numbers += range(slot * self._heads, (slot + 1) * self._heads)
        self._buffer.set(numbers)

    def _bring(self, blocks: list[int]) -> dict[int, int]:
        """Copy in, for all layers at once, the blocks that are not resident yet."""
        absent = [block for block in blocks if block not in self._resident]
        if len(self._resident) + len(absent) > self._blocks:
            self._resident, absent = {}, blocks
        if absent:
            layers, places = len(self._shares), range(len(self._resident), len(self._resident) + len(absent))
            self._buffer.set([len(absent), *absent])
            self._buffer.upload()
            numbers, layer = self._buffer.tensor, self._in_order[:layers, None]
            src = numbers[1 : 1 + len(absent)] + layer * self._cache.blocks
            dst = self._in_order.view(layers, -1)[:, places.start : places.stop].contiguous()
            for host, device in zip(self._cache._stacks, self._whole, strict=True):
                self.ops.copy(host.flatten(0, 1), device, Misses(src, dst, numbers[:1].repeat(layers)))
            self._resident.update(zip(absent, places, strict=True))
        return self._resident


def _by_layer(cache: KVCache, stacks: list[Tensor]) -> dict[int, tuple[Tensor, ...]]:
    return dict(zip(cache.layers, zip(*stacks, strict=True), strict=True))
