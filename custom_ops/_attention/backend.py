"""The base class of attention backends: what a subclass implements, and the checks that come before it.

Before `forward` sees a batch, exactly one of `prepare` and `prepare_graph` has described that batch to
the backend, and no other since. So a backend keeps one set of metadata, which all layers share.
"""

from collections.abc import Collection, Hashable
from typing import Any

from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.cache import KVCache
from graphcomp.custom_ops._attention.layer import Attention
from graphcomp.custom_ops._attention.rope import RopeAndNorms


class AttentionBackend:
    """Computes attention over one cache, for one thread and stream at a time.

    A subclass implements `prepare` and `forward`. To run inside CUDA graphs it adds `graph_key` and
    `prepare_graph`.
    """

    # The fields of `layer.settings` that `forward` honours, besides the scale. Any other is refused.
    supported_settings: Collection[str] = ("window", "logit_cap")

    def __init__(self, cache: KVCache) -> None:
        if not isinstance(cache, KVCache):
            raise GraphcompError(f"An attention backend needs a KVCache, got {type(cache).__name__}.")
        for layer_id, layer in cache.layers.items():
            for name in layer.settings.in_use():
                if name not in self.supported_settings:
                    raise GraphcompError(
                        f"{type(self).__name__} does not implement the attention setting `{name}`, and layer "
                        f"{layer_id} has {name}={getattr(layer.settings, name)}. Use default_backend."
                    )
        self._cache = cache
        self._identity = object()  # graph keys keep it alive, so unlike an id() it is never reused
        self._prepared: tuple[Batch, int] | None = None  # the batch, and its rows with any padding
        self._checked: dict[Attention, Hashable] = {}  # the form of the tensors that each layer last took

    @property
    def cache(self) -> KVCache:
        """Fixed, because graphs hold its addresses. Another cache takes another backend."""
        return self._cache

    def prepare(self, batch: Batch) -> None:
        """Build the metadata of an uncaptured pass. Called once, by the first layer that sees `batch`."""
        raise NotImplementedError(f"{type(self).__name__} does not implement prepare(batch).")

    def graph_key(self, batch: Batch) -> Hashable | None:
        """All that a graph of `forward` bakes in, apart from this backend and the padded token count.

        Batches with equal keys share a graph. `None`, the default, runs attention between graphs.
        """
        return None

    def prepare_graph(self, batch: Batch, padded_tokens: int) -> None:
        """Write the metadata into fixed buffers. Called outside capture, before each capture and replay."""
        raise NotImplementedError(
            f"{type(self).__name__} gives a graph key, but does not implement "
            "prepare_graph(batch, padded_tokens)."
        )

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
        """Fill the first `batch.tokens` rows of `output`. Later rows are padding, and may hold NaN.

        Each tensor is `[rows, heads * size]` or `[rows, heads, size]`, with any strides. Shapes, dtypes
        and devices have been checked against the layer and the cache. A backend that supports `sinks` also
        takes that keyword, which only layers with sinks pass.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement forward(...).")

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
        """Fused block attention: `forward`, with a cache write, on 3-D `q` and `k` that still need `rope`."""
        self.forward(*rope.apply(q, k), v, output, layer, batch, True)

    def _check_and_prepare(
        self, q: Tensor, k: Tensor, v: Tensor, output: Tensor, layer: Attention, batch: Batch
    ) -> bool:
        """What the ops do before each `forward`. False if there is nothing to compute."""
        # Between graphs this runs for every layer of every step, mostly on tensors just like the last.
        form: tuple[Any, ...] = (q.shape, k.shape, v.shape, output.shape)
        form += (q.dtype, k.dtype, v.dtype, output.dtype, q.device, k.device, v.device, output.device)
        if self._checked.get(layer) != form:
            _check(q, k, v, output, layer, self._cache)
            self._checked[layer] = form
        rows: int = form[0][0]
        if self._prepared != (batch, rows):
            self._prepare_rows(batch, rows, for_graph=False)
        return rows > 0

    def _prepare_rows(self, batch: Batch, rows: int, *, for_graph: bool) -> None:
        if rows < batch.tokens or (rows > batch.tokens and not for_graph):
            raise GraphcompError(
                f"Attention got {rows} tokens, but the batch describes {batch.tokens}. "
                "Pass the new tokens of all requests end to end, with no padding."
            )
        self._prepared = None  # in case the subclass raises halfway
        if for_graph:
            self.prepare_graph(batch, rows)
        else:
            self.prepare(batch)
        self._prepared = (batch, rows)


def _check(q: Tensor, k: Tensor, v: Tensor, output: Tensor, layer: Attention, cache: KVCache) -> None:
    layer_id = layer.layer_id
    if layer_id in cache._unscaled:
        raise GraphcompError(
            f"Layer {layer_id} of the int8 KV cache has no scales yet. Call set_scales first."
        )
    rows = q.shape[0] if q.dim() else 0
    for name, tensor, heads, size in (
        ("q", q, layer.heads, layer.head_size),
        ("k", k, layer.kv_heads, layer.head_size),
        ("v", v, layer.kv_heads, layer.value_size),
        ("output", output, layer.heads, layer.value_size),
    ):
        if tensor.shape not in ((rows, heads * size), (rows, heads, size)):
            raise GraphcompError(
                f"Attention layer {layer_id} needs {name} of shape [{rows}, {heads * size}] or "
                f"[{rows}, {heads}, {size}], got {list(tensor.shape)}."
            )
        if tensor.dtype != cache.dtype or tensor.device != cache.device:
            raise GraphcompError(
                f"Attention layer {layer_id} got {name} as {tensor.dtype} on {tensor.device}, but the KV "
                f"cache is {cache.dtype} on {cache.device}. Give the cache the model's dtype and device."
            )
