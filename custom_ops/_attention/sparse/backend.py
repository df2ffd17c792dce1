"""Double Sparsity as an attention backend, which wraps a dense one and takes over long decodes.

Every write to the cache also stores a few channels of the key, its *label*, by which decode picks the tokens
to attend to. Whether a batch is sparse depends only on lengths, which the host knows. So that is part of the
graph key, and nothing waits for the device.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._attention.backend import AttentionBackend
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.cache import KVCache
from graphcomp.custom_ops._attention.kernels.arguments import Tokens
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.plan_buffer import PlanBuffer, refuse_capture
from graphcomp.custom_ops._attention.sparse import reference, swap_ops
from graphcomp.custom_ops._attention.sparse.offload import DevicePool, HostKVCache
from graphcomp.custom_ops._attention.sparse.step import Labels, SparseStep
from graphcomp.custom_ops._attention.triton_backend import TritonBackend, compile_ahead, default_backend
from graphcomp.custom_ops._checks import positive_number, whole_number

Channels = Tensor | Sequence[Sequence[int]]

DEVICE_SHARE = 0.2  # which, with the indices, stays below a quarter


class DoubleSparsityBackend(AttentionBackend):
    """Decode attends only to the tokens that score best on a few channels of their keys.

    Args:
        cache: A `KVCache`, or a `HostKVCache` to keep the keys and values off the device.
        channels: For each layer id, `[kv_heads, C]` channel indices.
        heavy_tokens: How many tokens each KV head of a request attends to.
        threshold: A batch is dense unless it only decodes, its shortest request has `heavy_tokens` tokens
            and its longest has this many.
        device_share: How much of a `HostKVCache` the device has room for. It takes at least `heavy_tokens`.
        dense: Makes the backend of dense batches. With a `TritonBackend`, sparse ones run in Triton too.
    """

    supported_settings = ("logit_cap",)

    def __init__(
        self,
        cache: KVCache,
        channels: Mapping[int, Channels],
        *,
        heavy_tokens: int = 256,
        threshold: int = 4096,
        device_share: float = DEVICE_SHARE,
        dense: Callable[[KVCache], AttentionBackend] = default_backend,
    ) -> None:
        super().__init__(cache)
        self._heavy_tokens = whole_number("heavy_tokens", heavy_tokens)
        self._threshold = whole_number("threshold", threshold, least=0)
        check_share("device_share", device_share)
        _check_cache(cache)
        self._labels = {key: _empty_labels(cache, channels, layer) for key, layer in cache.layers.items()}
        self._pool = DevicePool(cache, device_share, heavy_tokens) if isinstance(cache, HostKVCache) else None
        self._dense = dense(self._pool.dense_view if self._pool else cache)
        self._buffer = PlanBuffer(cache.device)
        self._planned: tuple[SparseStep, Batch] | None = None  # and the batch as the dense backend sees it
        self._ops: Any = reference
        if isinstance(self._dense, TritonBackend):
            self._use_kernels()
        elif self._pool and cache.device.type != "cpu":
            raise GraphcompError(
                f"On a GPU only TritonBackend can read a HostKVCache, got {type(self._dense).__name__}."
            )

    def refresh(self) -> None:
        """Call this after writing to the cache's tensors yourself. It rebuilds the labels."""
        for layer_id, (channels, labels) in self._labels.items():
            keys = self.cache.tensors(layer_id)[0].to(labels.device)
            labels.copy_(torch.take_along_dim(keys, channels[None, :, None], 3))
        self._planned = self._prepared = None
        if self._pool:
            self._pool.forget()

    def prepare(self, batch: Batch) -> None:
        self._prepare(batch, batch.tokens, self._dense.prepare)

    def graph_key(self, batch: Batch) -> Hashable | None:
        step, dense_batch = self._plan(batch)
        if not step.sparse:
            inner = self._dense.graph_key(dense_batch)
        else:  # the reference reads lengths on the host, so only a CPU can replay it
            inner = None if self._ops is reference and self.cache.device.type != "cpu" else step.room
        buffers = self._buffer.capacity, self._pool and self._pool.key
        return None if inner is None else (step.sparse, inner, buffers)

    def prepare_graph(self, batch: Batch, padded_tokens: int) -> None:
        self._prepare(batch, padded_tokens, lambda each: self._dense.prepare_graph(each, padded_tokens))

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        layer: Attention,
        batch: Batch,
        save_kv_cache: bool,
    ) -> None:
        (step, dense_batch), ops, pool, key = self._plan(batch), self._ops, self._pool, layer.layer_id
        plan, pages = self._buffer.tensor, self.cache.tensors(key)
        tokens, labels = Tokens.of(q, k, v, output), self._labels[key]
        if pool:
            pool.stage(key)
        if save_kv_cache:  # the dense backend writes the pages that it sees
            ops.write(step, plan, tokens, labels, pages if step.sparse or pool else ())
        if step.sparse:
            chosen = ops.select(step, plan, tokens, layer, labels, self._heavy_tokens)
            ops.attend(step, plan, tokens, layer, (chosen, *pages), pool and pool.swap(key, chosen))
            if tokens.out is not output:
                output.copy_(tokens.out)
        else:
            self._dense.forward(q, k, v, output, layer, dense_batch, save_kv_cache)

    def _use_kernels(self) -> None:
        """Also start compiling them, so that the first long request does not wait for that."""
        from graphcomp.custom_ops._attention.sparse import kernels  # which imports Triton

        self._ops, cache = kernels, self.cache
        if self._pool:
            self._pool.ops = swap_ops.KERNELS
        batch = Batch([[0]], [0], [1])
        self._planned = SparseStep.of(batch, cache, heavy_tokens=1, threshold=0), batch
        compile_ahead(self, batch)

    def _prepare(self, batch: Batch, rows: int, prepare_dense: Callable[[Batch], None]) -> None:
        refuse_capture(self.cache.device)
        step, dense_batch = self._plan(batch)
        if self._pool:
            self._pool.upload()
        self._buffer.upload()
        if not step.sparse:
            prepare_dense(dense_batch)
        self._prepared = (batch, rows)

    def _plan(self, batch: Batch) -> tuple[SparseStep, Batch]:
        if self._planned is None or self._planned[0].batch is not batch:
            step = SparseStep.of(batch, self.cache, self._heavy_tokens, self._threshold)
            self._planned = self._prepared = None
            self._buffer.set(step.numbers())
            self._planned = step, self._pool.plan(step) if self._pool else batch
        return self._planned


def check_share(name: str, share: float) -> None:
    if positive_number(name, share) > 1:
        raise GraphcompError(f"{name} is a share of the cache, above 0 and at most 1, got {share}.")


def _check_cache(cache: KVCache) -> None:
    if cache.kv_dtype != cache.dtype:
        raise GraphcompError("Double Sparsity does not take an int8 KV cache. Leave out kv_dtype.")
    for layer in cache.layers.values():
        if (rows := cache.blocks * layer.kv_heads * cache.block_size) >= 2**31:
            raise GraphcompError(
                f"Double Sparsity takes under 2**31 tokens times KV heads, got {rows:,}. Use fewer blocks."
            )


@torch.inference_mode(False)  # an inference tensor could not be written outside that mode
def _empty_labels(cache: KVCache, channels: Mapping[int, Channels], layer: Attention) -> Labels:
    chosen = _checked(channels, layer).to(cache.device)
    shape = (cache.blocks, layer.kv_heads, cache.block_size, chosen.shape[1])
    return Labels(chosen, chosen.new_empty(shape, dtype=cache.dtype))


def _checked(channels: Mapping[int, Channels], layer: Attention) -> Tensor:
    try:
        given = torch.as_tensor(channels[layer.layer_id], device="cpu")
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        got = repr(error)
    else:
        got = f"{given.dtype} {list(given.shape)}"
        if given.dtype in (torch.int32, torch.int64) and given.dim() == 2 and len(given) == layer.kv_heads:
            allowed = set(range(layer.head_size))
            wrong = [row for row in given.tolist() if not row or len(allowed.intersection(row)) < len(row)]
            if not wrong:
                return given.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
            got = f"the row {wrong[0]}"
    raise GraphcompError(
        f"channels[{layer.layer_id}] must have {layer.kv_heads} equally long rows of distinct integers "
        f"from 0 to {layer.head_size - 1}, one for each KV head; got {got}."
    )
