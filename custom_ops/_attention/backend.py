"""The contract between the attention op and the code that computes it.

Before `forward` sees a batch, exactly one of `prepare` and `prepare_graph` has described that batch to
the backend, and no other since. So a backend keeps one set of metadata, which all layers share.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.rope import Rope

if TYPE_CHECKING:
    from graphcomp.custom_ops._attention.cache import KVCache
    from graphcomp.custom_ops._attention.layer import Attention


class AttentionBackend:
    """Computes attention over one cache, for one thread and stream at a time.

    A subclass implements `prepare` and `forward`. To run inside CUDA graphs it adds `graph_key` and
    `prepare_graph`.
    """

    def __init__(self, cache: "KVCache") -> None:
        from graphcomp.custom_ops._attention.cache import KVCache  # which imports the op, which imports this

        if not isinstance(cache, KVCache):
            raise GraphcompError(f"An attention backend needs a KVCache, got {type(cache).__name__}.")
        self._cache = cache
        self._identity = object()  # graph keys keep it alive, so unlike an id() it is never reused
        self._prepared: tuple[Batch, int] | None = None  # the batch, and its rows with any padding
        self._checked: dict[Attention, Hashable] = {}  # the form of the tensors that each layer last took

    @property
    def cache(self) -> "KVCache":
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
        layer: "Attention",
        batch: Batch,
        save_kv_cache: bool,
    ) -> None:
        """Fill the first `batch.tokens` rows of `output`. Later rows are padding, and may hold NaN.

        Each tensor is `[rows, heads * size]` or `[rows, heads, size]`, with any strides. Shapes, dtypes
        and devices have been checked against the layer and the cache.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement forward(...).")

    def forward_block(
        self, q: Tensor, k: Tensor, v: Tensor, rope: Rope, output: Tensor, layer: "Attention", batch: Batch
    ) -> None:
        """Fused block attention: `forward`, with a cache write, on 3-D `q` and `k` that still need `rope`."""
        self.forward(*rope.apply(q, k), v, output, layer, batch, True)
