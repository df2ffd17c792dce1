"""The GPU's attention backend: plan a batch on the host, and launch the Triton kernels.

The kernels read all that varies between batches from one device buffer, the plan. So a CUDA graph depends
only on that buffer, the cache, and whether the batch is decode-only. Copying a new plan also orders the
kernels: all earlier writes to the cache are complete before any kernel of this batch starts, which lets
decode read the cache while the kernel before it still runs.
"""

import math
import warnings
from collections.abc import Hashable

import torch
from torch import Tensor

from graphcomp._codegen.binaries import compiling_ahead
from graphcomp._codegen.launch import dependent_launch, has_kernels, interpreted, launch
from graphcomp._errors import GraphcompError, GraphcompWarning
from graphcomp.custom_ops._attention.backend import AttentionBackend
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.cache import KVCache
from graphcomp.custom_ops._attention.kernels.arguments import LayerCache, SplitScratch, Tokens, dense_rows
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.plan import FIELDS, HEADER, MAX_DECODE_ROWS, AttentionPlan, make_plan
from graphcomp.custom_ops._attention.plan_buffer import PlanBuffer, refuse_capture
from graphcomp.custom_ops._attention.rope import RopeAndNorms
from graphcomp.custom_ops._attention.torch_backend import TorchBackend
from graphcomp.custom_ops._attention.tuning import HEAD_STEP, MAX_HEAD_SIZE, Chip, tune

_HARDWARE = "Triton and an NVIDIA GPU, Ampere or later"


def default_backend(cache: KVCache) -> AttentionBackend:
    """`TritonBackend` where its kernels can serve, and otherwise `TorchBackend`, which on a GPU warns."""
    if isinstance(cache, KVCache) and cache.device.type == "cuda":
        limit = _unfit_heads(cache) if has_kernels(cache.device) else _HARDWARE
        if limit is None:
            backend = TritonBackend(cache)
            backend._compile_ahead()
            return backend
        warnings.warn(
            f"Attention runs in the much slower TorchBackend, outside CUDA graphs: the kernels need {limit}.",
            GraphcompWarning,
            stacklevel=2,
        )
    return TorchBackend(cache)


class TritonBackend(AttentionBackend):
    """Needs an NVIDIA GPU, Ampere or later, or `TRITON_INTERPRET=1`. Every batch can be captured."""

    supported_settings = ("window", "logit_cap", "chunk", "sinks")

    def __init__(self, cache: KVCache) -> None:
        super().__init__(cache)
        _check_support(cache)
        from graphcomp.custom_ops._attention.kernels import decode, extend, write  # these import Triton

        self._decode_kernel, self._extend_kernel = decode.decode_kernel, extend.extend_kernel
        self._write_kernel, self._describe = write.write_kernel, extend.describe
        self._int8 = cache.kv_dtype == torch.int8
        pdl = dependent_launch(cache.device)
        chip = Chip.of(cache.device)
        layers = cache.layers.values()
        self._tunings = {
            each.layer_id: tune(each, cache.block_size, cache.dtype, chip, int8=self._int8, pdl=pdl)
            for each in layers
        }
        self._tile_tokens = min(tuning.tile_tokens for tuning in self._tunings.values())
        self._splits = min(tuning.splits for tuning in self._tunings.values())
        self._split_tokens = min(tuning.split_tokens for tuning in self._tunings.values())

        heads = self._splits * max(layer.heads for layer in layers)
        self._scratch = SplitScratch(
            _zeros(heads * _widest_head(cache), torch.float32, cache.device),
            _zeros(heads, torch.float32, cache.device),
            _zeros(heads, torch.int32, cache.device),
        )
        # Enough for any batch whose requests share no blocks.
        entries = MAX_DECODE_ROWS + self._splits + cache.blocks * (1 + cache.block_size // self._tile_tokens)
        self._buffer = PlanBuffer(cache.device, HEADER + FIELDS * entries + cache.blocks)
        self._plan: AttentionPlan | None = None
        self._decode_only, self._items, self._tiles = False, 0, 0  # what the grids cover

    def prepare(self, batch: Batch) -> None:
        refuse_capture(self.cache.device)
        plan = self._plan_for(batch)
        self._buffer.upload()
        self._decode_only, self._items, self._tiles = plan.decode_only, plan.items, plan.tiles
        self._prepared = (batch, batch.tokens)

    def graph_key(self, batch: Batch) -> Hashable | None:
        plan = self._plan_for(batch)
        return plan.decode_only, self._buffer.capacity

    def prepare_graph(self, batch: Batch, padded_tokens: int) -> None:
        plan = self._plan_for(batch)
        self._buffer.upload()
        self._decode_only = plan.decode_only
        if plan.decode_only:
            self._items, self._tiles = min(padded_tokens, MAX_DECODE_ROWS) + self._splits - 1, 0
        else:
            # Each request may end in a part-filled tile. Programs loop if there are more of those.
            tiles = padded_tokens // self._tile_tokens + self._splits
            self._items, self._tiles = self._splits, min(tiles, padded_tokens)
        self._prepared = (batch, padded_tokens)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        layer: Attention,
        batch: Batch,
        save_kv_cache: bool,
        sinks: Tensor | None = None,
    ) -> None:
        if self._int8 and self._tiles:  # a new token is rounded once here, not by every tile that sees it
            self._attend(*self._write(q, k, v, None, layer, save_kv_cache), output, layer, False, sinks)
        else:
            self._attend(q, k, v, output, layer, save_kv_cache, sinks)

    def forward_block(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rope: RopeAndNorms,
        output: Tensor,
        layer: Attention,
        batch: Batch,
    ) -> None:
        if type(self).forward is not TritonBackend.forward:  # the kernel would bypass a subclass's work
            super().forward_block(q, k, v, rope, output, layer, batch)
        else:
            self._attend(*self._write(q, k, v, rope, layer, save=True), output, layer, save=False)

    def _write(
        self, q: Tensor, k: Tensor, v: Tensor, rope: RopeAndNorms | None, layer: Attention, save: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Write the cache in a kernel of its own, and return q, k and v as attention is to see them."""
        q, k, v = map(dense_rows, (q, k, v))
        ready = q.new_empty(q.shape) if rope else q, k.new_empty(k.shape), v.new_empty(v.shape)
        constants = self._tunings[layer.layer_id].write | {"SAVE": save}
        rope_args: tuple[Tensor | int | None, ...] = (None,) * 5
        if rope:
            *_, length, _, columns = rope.rotary.shape
            norms = (None if weight is None else weight.contiguous() for weight in (rope.q_norm, rope.k_norm))
            rope_args = (rope.positions.contiguous(), rope.rotary.contiguous(), length, *norms)
            constants |= {"COLUMNS": columns, "INTERLEAVED": rope.interleaved}
            constants |= {"NORM_FIRST": rope.norm_first, "EPS": rope.eps}
        heads = layer.heads if rope else layer.kv_heads
        grid = (self._items + self._tiles, self._tile_tokens if self._tiles else 1, -(-heads // HEAD_STEP))
        args = (q, k, v, *ready, self._layer_cache(layer), self._buffer.tensor)
        launch(
            self._write_kernel, grid, *args, q.stride(0), k.stride(0), v.stride(0), *rope_args, **constants
        )
        return ready

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        layer: Attention,
        save: bool,
        sinks: Tensor | None = None,
    ) -> None:
        tokens, tuning = Tokens.of(q, k, v, output), self._tunings[layer.layer_id]
        args = (
            self._buffer.tensor,
            tokens,
            self._layer_cache(layer),
            None if sinks is None else sinks.contiguous(),
        )
        if self._items:
            rows = q.shape[0] if self._decode_only else 0
            constants = next(each for most, each in tuning.decode.items() if rows <= most)
            grid = (self._items * tuning.decode_packs,)
            launch(self._decode_kernel, grid, *args, self._scratch, **constants, SAVE=save)
        if self._tiles:
            tile = tuning.tma_tile
            described = self._describe(tokens.k, tokens.v, layer.kv_heads, tile) if tile else (None, None)
            grid = (self._tiles * tuning.extend_packs,)
            launch(self._extend_kernel, grid, *args, *described, **tuning.extend, SAVE=save)
        if tokens.out is not output:
            output.copy_(tokens.out)

    def _layer_cache(self, layer: Attention) -> LayerCache:
        return LayerCache(*self._cache.tensors(layer.layer_id), *self._cache.scales(layer.layer_id))

    def _compile_ahead(self) -> None:
        self._decode_only, self._items, self._tiles, self._prepared = False, 1, 1, None
        compile_ahead(self, Batch([[0]], [0], [1]))
        # Larger decode batches have kernels of their own, each from one row past the limit of the last.
        self._decode_only, self._tiles = True, 0
        for most in {most for tuning in self._tunings.values() for most in tuning.decode} - {math.inf}:
            compile_ahead(self, Batch([[0]], [0], [1]), int(most) + 1)

    def _plan_for(self, batch: Batch) -> AttentionPlan:
        plan, capacity = self._plan, self._buffer.capacity
        if plan is None or plan.batch is not batch:
            if plan is None or not plan.update_lengths(batch):
                plan = make_plan(batch, self.cache, self._splits, self._tile_tokens, self._split_tokens)
            self._buffer.set(plan.numbers)
            self._plan = plan
            if self._buffer.capacity != capacity:  # the new buffer is empty
                self._prepared = None
        return plan


def compile_ahead(backend: AttentionBackend, batch: Batch, rows: int = 1) -> None:
    """Start compiling the kernels for this one-token batch in the background, while a model loads."""
    if interpreted():
        return
    cache = backend.cache
    kinds = {
        (each.heads, each.kv_heads, each.head_size, each.settings): each for each in cache.layers.values()
    }
    for layer in kinds.values():
        q, k, output, v = (
            torch.empty((rows, heads * size), dtype=cache.dtype, device=cache.device)
            for size in (layer.head_size, layer.value_size)
            for heads in (layer.heads, layer.kv_heads)
        )
        extras = {"sinks": q.new_empty(layer.heads)} if layer.settings.sinks else {}
        with compiling_ahead():
            backend.forward(q, k, v, output, layer, batch, True, **extras)


def _zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # an inference tensor could not be written outside that mode
        return torch.zeros(size, dtype=dtype, device=device)


def _widest_head(cache: KVCache) -> int:
    return max(max(layer.head_size, layer.value_size) for layer in cache.layers.values())


def _unfit_heads(cache: KVCache) -> str | None:
    if _widest_head(cache) > MAX_HEAD_SIZE:
        return f"head sizes up to {MAX_HEAD_SIZE}, got {_widest_head(cache)}"
    for layer in cache.layers.values():  # a tile of int8 values is taken as two, of at least 16 channels each
        if cache.kv_dtype == torch.int8 and (layer.value_size % 2 or layer.value_size <= 16):
            return f"int8 values of an even size above 16, got {layer.value_size}"
    return None


def _check_support(cache: KVCache) -> None:
    if not has_kernels(cache.device) and not interpreted():
        raise GraphcompError(
            f"TritonBackend needs {_HARDWARE}, but the cache is on {cache.device}. "
            "Use TorchBackend, or let default_backend choose."
        )
    if interpreted() and cache.dtype == torch.bfloat16:
        raise GraphcompError("Triton's interpreter multiplies bfloat16 wrongly. Use float32 or float16.")
    if limit := _unfit_heads(cache):
        raise GraphcompError(f"TritonBackend takes {limit}. Use TorchBackend.")
