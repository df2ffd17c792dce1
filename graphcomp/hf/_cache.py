"""A transformers cache whose contents live in our pages.

Callers expect the cache that they pass to be updated, so a `DynamicCache` becomes paged in place. It turns
back into a plain one, with the same contents, as soon as anything looks at its layers. So stock code, copies
and pickles never meet pages, and only the methods that generation calls at every step need paged versions.
"""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from graphcomp._errors import GraphcompError
from graphcomp.hf._body import PLAIN_LAYERS, Unserved
from graphcomp.hf._pages import Pool, Rows


class PagedCache(DynamicCache):
    rows: Rows
    is_compileable = False
    is_croppable = True

    @property
    def layers(self) -> list[Any]:  # type: ignore[override]
        rows = vars(self).pop("rows")
        self.__class__ = DynamicCache  # type: ignore[assignment]
        if rows.length:
            tensors = rows.read()
            for index, (keys, values) in enumerate(zip(tensors, tensors, strict=True)):
                self.update(keys, values, index)
        return self.layers

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.rows.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.rows.select(beam_idx.tolist())

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:  # its meaning differs between versions of transformers
            return DynamicCache.crop(self, tokens_to_remove)
        return self.rows.crop(max(0, self.rows.length + int(tokens_to_remove)))

    def __len__(self) -> int:
        return len(self.rows.pool.backend.cache.layers)

    def __repr__(self) -> str:
        return f"PagedCache(rows={len(self.rows.starts)}, length={self.rows.length})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        _ = self.layers
        return self.__reduce_ex__(protocol)


def check_kind(cache: Any) -> None:
    if cache is None or isinstance(cache, PagedCache):
        return
    if type(cache) is not DynamicCache or cache.offloading or {*map(type, cache.layers)} - {*PLAIN_LAYERS}:
        raise Unserved(f"the cache is a {type(cache).__name__}, or offloads. Use the default cache")


def rows_of(cache: Any, pool: Pool, starts: list[int]) -> Rows:
    """The rows of a cache, which is made paged if it is not. `starts` is the padding that the mask gives."""
    if isinstance(cache, PagedCache) and cache.rows.pool is pool and cache.rows.length:
        rows = cache.rows
        if len(starts) != len(rows.starts):
            raise GraphcompError(f"The cache has {len(rows.starts)} rows, but the input has {len(starts)}.")
        if any(start < old for start, old in zip(starts, rows.starts, strict=True)):
            raise GraphcompError(
                "attention_mask uncovers cached tokens that were padding before, and were never computed. "
                "Pass a mask that covers the cached tokens and the new ones."
            )
        if [min(start, rows.length) for start in starts] != rows.starts:
            raise Unserved("attention_mask hides tokens that are in the cache")
        return rows

    check_kind(cache)
    layers = cache.layers
    rows = Rows(pool, len(starts))
    if length := cache.get_seq_length():
        tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        wanted = [((len(starts), t.shape[1], length, t.shape[3]), t.dtype, t.device) for t in pool.tensors()]
        if [None if t is None else (t.shape, t.dtype, t.device) for t in tensors] != wanted:
            raise Unserved("the cache has dropped tokens outside a window, or does not fit this model")
        rows.write(tensors, [min(start, length) for start in starts])
        cache.layers = list(map(_emptied, layers))
    cache.rows, cache.__class__ = rows, PagedCache  # type: ignore[attr-defined]
    return rows


def _emptied(layer: Any) -> Any:
    empty = type(layer)(sliding_window=layer.sliding_window) if layer.is_sliding else type(layer)()
    if getattr(layer, "record_past", False):
        empty.activate_past_recording()
    return empty
