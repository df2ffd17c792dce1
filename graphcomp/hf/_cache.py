"""A transformers cache whose contents live in our pages.

Callers expect the cache that they pass to be updated, so a `DynamicCache` becomes paged in place. It turns
back into a plain one, with the same contents, as soon as anything looks at its layers. So stock code, copies
and pickles never meet pages, and only the methods that generation calls at every step need paged versions.
"""

from typing import Any

from torch import Tensor
from transformers import DynamicCache

from graphcomp._errors import GraphcompError
from graphcomp.hf._rows import PagedRows
from graphcomp.models._architectures.hf.checks import kv_layers, recurrent_layers, span
from graphcomp.models._architectures.hf.parts import Unserved
from graphcomp.models._engine.pool import PagePool


class PagedCache(DynamicCache):
    rows: Any  # `PagedRows`, or in an encoder-decoder `DenseRows`
    is_compileable = False

    @property
    def is_croppable(self) -> bool:
        return not self.rows.slots

    @property
    def layers(self) -> list[Any]:  # type: ignore[override]
        rows = vars(self).pop("rows")
        self.__class__ = DynamicCache  # type: ignore[assignment]
        if rows.length:
            tensors = rows.read()
            for index, keys, values in zip(rows.layer_ids, tensors, tensors, strict=True):
                self.update(keys, values, index)
            if rows.slots:
                rows.slots.read(recurrent_layers(self), rows.lengths, rows.length)
        return self.layers

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.rows.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.rows.select(beam_idx.tolist())

    def crop(self, tokens_to_remove: int) -> None:
        if self.rows.slots and tokens_to_remove:
            raise GraphcompError(
                "crop cannot take tokens out of a recurrent state. Call the cache's activate_past_recording "
                "before it reads them, or keep a copy of it."
            )
        length = max(0, self.rows.length + int(tokens_to_remove))
        # A positive number means different things in different versions of transformers.
        if tokens_to_remove > 0 or length < self.rows.shortest:
            return DynamicCache.crop(self, tokens_to_remove)
        return self.rows.crop(length)

    def __len__(self) -> int:
        return len(vars(self)["layers"]) or len(self.rows.layer_ids)

    def __repr__(self) -> str:
        return f"PagedCache(rows={len(self.rows.starts)}, length={self.rows.length})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        _ = self.layers
        return self.__reduce_ex__(protocol)


def check_cache(cache: Any, starts: list[int]) -> None:
    """`starts` is the padding that the call's mask gives."""
    if isinstance(cache, PagedCache):
        if any(start < old for start, old in zip(starts, cache.rows.starts, strict=False)):
            raise GraphcompError(
                "attention_mask uncovers cached tokens that were padding before, and that the cache does not "
                "hold. Pass a mask that covers the cached tokens and the new ones."
            )
        return
    if type(cache) is not DynamicCache or cache.offloading:
        raise Unserved(f"the cache is a {type(cache).__name__}, or offloads. Use the default cache")
    kv_layers(cache)
    if any(layer.record_past for layer in recurrent_layers(cache).values()):
        raise Unserved("the cache records its recurrent state so that it can be cropped, as for a drafter")


def rows_of(cache: Any, pool: PagePool, starts: list[int]) -> PagedRows:
    """The rows of a cache, which is made paged if it is not. `starts` is the padding that the mask gives."""
    if isinstance(cache, PagedCache) and cache.rows.pool is pool and cache.rows.length:
        rows = cache.rows
        if len(starts) != len(rows.starts):
            raise GraphcompError(f"The cache has {len(rows.starts)} rows, but the input has {len(starts)}.")
        if [min(start, rows.length) for start in starts] != rows.starts:
            raise Unserved("attention_mask hides tokens that are in the cache")
        return rows

    layers, recurrent = kv_layers(cache), recurrent_layers(cache)
    if list(recurrent) != list(pool.slots.layers if pool.slots else ()):
        raise Unserved("the cache does not fit this model")
    rows = PagedRows(pool, len(starts))
    if length := int(cache.get_seq_length()):
        tensors = [tensor for layer in layers.values() for tensor in (layer.keys, layer.values)]
        wanted = [((len(starts), t.shape[1], t.shape[3]), t.device) for t in pool.tensors()]
        if [
            t is not None and t.dim() == 4 and ((*t.shape[:2], t.shape[3]), t.device) for t in tensors
        ] != wanted:
            raise Unserved("the cache does not fit this model")
        for layer, ours in zip(layers.values(), pool.cache.layers.values(), strict=True):
            if not min(length, (span(ours) or length + 1) - 1) <= layer.keys.shape[2] <= length:
                raise Unserved("the cache has dropped tokens that attention needs")
        rows.write(tensors, length, [min(start, length) for start in starts])
        if rows.slots:
            rows.slots.write(recurrent, rows.lengths)
    make_paged(cache, rows)
    return rows


def take_back(cache: Any, rows: PagedRows) -> None:
    """Undo the last step, which added a column to `rows` and, if they have slots, kept the previous ones."""
    if not rows.slots:
        cache.crop(-1)
        return
    rows.slots.take_back()
    rows.crop(rows.length - 1)
    if not isinstance(cache, PagedCache):  # something has looked inside it since the step
        make_paged(cache, rows)


def make_paged(cache: Any, rows: Any) -> None:
    if rows.length or rows.slots:
        held = kv_layers(cache) | recurrent_layers(cache)
        cache.layers = [_emptied(layer) if at in held else layer for at, layer in enumerate(cache.layers)]
    cache.rows, cache.__class__ = rows, PagedCache


def _emptied(layer: Any) -> Any:
    is_sliding = getattr(layer, "is_sliding", False)
    empty = type(layer)(sliding_window=layer.sliding_window) if is_sliding else type(layer)()
    if getattr(layer, "record_past", False):
        empty.activate_past_recording()
    return empty
