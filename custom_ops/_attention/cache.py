"""The paged KV cache and its allocator.

The storage is made once and never moves, because graphs hold its addresses. It starts uninitialised:
no backend lets a slot that was not written reach a result.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._attention.int8 import pack_scales
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._checks import FLOATS, whole_number

_BLOCK_SIZE = 64


class KVCache:
    """Keys and values of every attention layer, in blocks of `block_size` tokens.

    Args:
        layers: A model, whose `Attention` modules are found, or those modules.
        blocks: How many blocks each layer has. A block id names the same tokens in all layers.
        block_size: Tokens per block. Any size works; multiples of 64 are the fastest on a GPU.
        dtype: That of the model's activations: float32, float16 or bfloat16.
        kv_dtype: `torch.int8` stores a byte a channel, and needs `set_scales`. By default `dtype`.
        device: The model's device.
    """

    def __init__(
        self,
        layers: nn.Module | Iterable[Attention],
        blocks: int,
        *,
        block_size: int = _BLOCK_SIZE,
        dtype: torch.dtype = torch.float32,
        kv_dtype: torch.dtype | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self._layers = _by_id(layers)
        self._blocks = whole_number("blocks", blocks)
        self._block_size = whole_number("block_size", block_size)
        if dtype not in FLOATS:
            raise GraphcompError(
                f"A KV cache's dtype is the model's: float32, float16 or bfloat16, got {dtype}. "
                "To store int8, pass kv_dtype=torch.int8."
            )
        if kv_dtype not in (None, dtype, torch.int8):
            raise GraphcompError(f"kv_dtype must be torch.int8 or the model's {dtype}, got {kv_dtype!r}.")
        self._dtype, self._kv_dtype = dtype, kv_dtype or dtype
        self._device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0", as on tensors
        try:
            self._storage = {
                layer_id: (self._empty(layer, layer.head_size), self._empty(layer, layer.value_size))
                for layer_id, layer in self._layers.items()
            }
        except RuntimeError as error:
            raise self._too_large(str(self._device)) from error
        self._unscaled = set(self._layers if kv_dtype == torch.int8 else ())
        self._scales = {layer_id: self._unit_scales(self._layers[layer_id]) for layer_id in self._unscaled}
        self._free = list(range(blocks - 1, -1, -1))
        self._taken: set[int] = set()

    @staticmethod
    def block_bytes(
        layers: nn.Module | Iterable[Attention],
        *,
        block_size: int = _BLOCK_SIZE,
        dtype: torch.dtype = torch.float32,
    ) -> int:
        """The memory that one block takes over all layers, for sizing a cache. `dtype` is what it stores."""
        channels = sum(each.kv_heads * (each.head_size + each.value_size) for each in _by_id(layers).values())
        return channels * block_size * dtype.itemsize

    @property
    def layers(self) -> Mapping[int, Attention]:
        return self._layers

    @property
    def blocks(self) -> int:
        return self._blocks

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def kv_dtype(self) -> torch.dtype:
        return self._kv_dtype

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def free_blocks(self) -> int:
        return len(self._free)

    def tensors(self, layer_id: int) -> tuple[Tensor, Tensor]:
        """One layer's keys and values, each `[blocks, kv_heads, block_size, size]`."""
        return self._storage[layer_id]

    def scales(self, layer_id: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """For int8 keys and values, `[kv_heads, 2, size]`: each head's scales, then its zero points."""
        return self._scales.get(layer_id, (None, None))

    def set_scales(
        self,
        layer_id: int,
        key_scale: Tensor,
        value_scale: Tensor,
        key_zero: Tensor | None = None,
        value_zero: Tensor | None = None,
    ) -> None:
        """Have a layer store `round(x * scale + zero)`. Each tensor is float32 `[kv_heads * size]`."""
        if layer_id not in self._scales:
            raise GraphcompError(
                f"The KV cache has no int8 layer {layer_id!r}. It stores {self._kv_dtype}, in layers "
                f"{list(self._layers)}."
            )
        if self._taken and layer_id not in self._unscaled:
            raise GraphcompError("New scales would change what the allocated blocks hold. Free them first.")
        layer = self._layers[layer_id]
        for_keys = pack_scales("key", key_scale, key_zero, layer.kv_heads, layer.head_size)
        for_values = pack_scales("value", value_scale, value_zero, layer.kv_heads, layer.value_size)
        for target, source in zip(self._scales[layer_id], (for_keys, for_values), strict=True):
            target.copy_(source)
        self._unscaled.discard(layer_id)

    def allocate(self, count: int) -> list[int]:
        """Take `count` blocks, or raise and take none."""
        if whole_number("count", count, least=0) > len(self._free):
            raise GraphcompError(
                f"The KV cache has {len(self._free)} free blocks of {self._blocks}, and {count} were asked "
                "for. Check free_blocks first, and wait for a request to finish or build a larger cache."
            )
        blocks = [self._free.pop() for _ in range(count)]
        self._taken.update(blocks)
        return blocks

    def free(self, blocks: Iterable[int]) -> None:
        """Give blocks back, or raise and give none."""
        blocks = list(blocks)
        if len(set(blocks)) < len(blocks) or not self._taken.issuperset(blocks):
            stray = next(block for block in blocks if block not in self._taken or blocks.count(block) > 1)
            raise GraphcompError(f"Block {stray!r} is not allocated, or is listed twice. Free a block once.")
        self._taken.difference_update(blocks)
        self._free += map(int, reversed(blocks))

    def _empty(self, layer: Attention, size: int) -> Tensor:
        shape = (self._blocks, layer.kv_heads, self._block_size, size)
        with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
            return torch.empty(shape, dtype=self._kv_dtype, device=self._device)

    def _unit_scales(self, layer: Attention) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            unit = torch.tensor([[[1.0], [0.0]]] * layer.kv_heads, dtype=torch.float32, device=self._device)
            return unit.repeat(1, 1, layer.head_size), unit.repeat(1, 1, layer.value_size)

    def _too_large(self, memory: str) -> GraphcompError:
        each = self.block_bytes(self._layers.values(), block_size=self._block_size, dtype=self._kv_dtype)
        return GraphcompError(
            f"A KV cache of {self._blocks} blocks takes {self._blocks * each / 2**30:.1f} GiB, which "
            f"{memory} cannot give. Ask for fewer blocks."
        )


def _by_id(layers: nn.Module | Iterable[Attention]) -> dict[int, Attention]:
    if isinstance(layers, nn.Module):
        layers = [module for module in layers.modules() if isinstance(module, Attention)]
    found: dict[int, Attention] = {}
    for layer in layers:
        if not isinstance(layer, Attention):
            raise GraphcompError(f"A KV cache needs a model or Attention layers, got {type(layer).__name__}.")
        if found.setdefault(layer.layer_id, layer) is not layer:
            raise GraphcompError(f"Two Attention layers have layer_id {layer.layer_id}. Give each its own.")
    if not found:
        raise GraphcompError("A KV cache needs at least one graphcomp.custom_ops.Attention layer, got none.")
    return found
