"""The attention layer, and the op at which the compiler cuts the graph.

Only the op's call carries the layer id, so the pieces between layers compare equal. The op finds all else
in the forward context: `batch`, and the backend as `attention`.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from graphcomp._context import get_forward_context
from graphcomp._errors import GraphcompError
from graphcomp._split_op import split_op
from graphcomp.custom_ops._attention.backend import AttentionBackend
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._checks import positive_number, whole_number
from graphcomp.custom_ops._gradients import without_gradient

_SETTINGS = ("layer_id", "heads", "kv_heads", "head_size", "value_size", "scale", "window", "logit_cap")


class Attention(nn.Module):
    """Causal attention over a paged KV cache. It has no weights, and its settings are fixed once made.

    Args:
        layer_id: Names this layer's part of the cache. Unique within a model.
        heads: Query heads, a multiple of `kv_heads`.
        kv_heads: Key and value heads.
        head_size: Channels of a query or key head.
        value_size: Channels of a value head. By default `head_size`.
        scale: Multiplies the scores. By default `head_size ** -0.5`.
        window: A token sees this many of the latest tokens, itself included. By default all.
        logit_cap: With a cap c, a scaled score s becomes `c * tanh(s / c)`.
    """

    def __init__(
        self,
        layer_id: int,
        heads: int,
        kv_heads: int,
        head_size: int,
        *,
        value_size: int | None = None,
        scale: float | None = None,
        window: int | None = None,
        logit_cap: float | None = None,
    ) -> None:
        super().__init__()
        self.layer_id = whole_number("layer_id", layer_id, least=0)
        self.heads = whole_number("heads", heads)
        self.kv_heads = whole_number("kv_heads", kv_heads)
        self.head_size = whole_number("head_size", head_size)
        self.value_size = head_size if value_size is None else whole_number("value_size", value_size)
        self.scale = head_size**-0.5 if scale is None else positive_number("scale", scale)
        self.window = None if window is None else whole_number("window", window)
        self.logit_cap = None if logit_cap is None else positive_number("logit_cap", logit_cap)
        if heads % kv_heads:
            raise GraphcompError(f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}.")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, save_kv_cache: bool = True) -> Tensor:
        """Take `[tokens, heads * size]` or `[tokens, heads, size]`; return `[tokens, heads * value_size]`."""
        output = q.new_empty((q.shape[0], self.heads * self.value_size))
        unified_attention_with_output(q, k, v, output, save_kv_cache, self.layer_id)
        return output

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and name in self.__dict__:
            raise GraphcompError(
                f"Attention.{name} cannot change, because caches and recorded graphs are built around it. "
                "Make a new Attention and a new KVCache."
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={self.__dict__[name]}" for name in _SETTINGS)


class _BackendHooks:
    """Hands the runtime's questions about capture to the backend in the forward context."""

    rows_are_tokens = True

    def key(self, context: Any) -> Hashable | None:
        batch, backend = _batch_and_backend(context)
        key = backend.graph_key(batch)
        return None if key is None else (backend._identity, key)

    def prepare(self, context: Any, padded_tokens: int) -> None:
        batch, backend = _batch_and_backend(context)
        if padded_tokens < batch.tokens:
            raise _wrong_token_count(padded_tokens, batch)
        backend._prepared = None
        backend.prepare_graph(batch, padded_tokens)
        backend._prepared = (batch, padded_tokens)


HOOKS = _BackendHooks()  # ops that share it have their backend prepared once


def attend_without_gradient(attend: Callable[[], None], output: Tensor, *inputs: Tensor | None) -> None:
    # The message is no global, because each replay would check a constant that an op names.
    why = (
        "Paged attention has no gradient: the KV cache keeps no history. "
        "Train with torch.nn.functional.scaled_dot_product_attention."
    )
    without_gradient(why, attend, output, *inputs)


@split_op("graphcomp::unified_attention_with_output", mutates=["output"], capturable=HOOKS)
def unified_attention_with_output(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, save_kv_cache: bool, layer_id: int
) -> None:
    """Attend to the cached tokens and the new ones, and store the new keys and values if asked."""
    if torch.is_grad_enabled():
        attend = functools.partial(_attend, q, k, v, output, save_kv_cache, layer_id)
        attend_without_gradient(attend, output, q, k, v)
    else:
        _attend(q, k, v, output, save_kv_cache, layer_id)


def _attend(q: Tensor, k: Tensor, v: Tensor, output: Tensor, save_kv_cache: bool, layer_id: int) -> None:
    batch, backend, layer = context_for(layer_id)
    if get_ready(q, k, v, output, layer, batch, backend):
        backend.forward(q, k, v, output, layer, batch, save_kv_cache)


def context_for(layer_id: int) -> tuple[Batch, AttentionBackend, Attention]:
    batch, backend = _batch_and_backend(get_forward_context(required=False))
    cache = backend._cache
    layer = cache._layers.get(layer_id)
    if layer is None:
        raise GraphcompError(
            f"The KV cache has no layer {layer_id}, only {list(cache.layers)}. Build it from this model."
        )
    return batch, backend, layer


def get_ready(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, layer: Attention, batch: Batch, backend: AttentionBackend
) -> bool:
    """Check the tensors and see that the backend is prepared. False if there is nothing to compute."""
    # Between graphs this runs for every layer of every step, mostly on tensors just like the last.
    form: tuple[Any, ...] = (q.shape, k.shape, v.shape, output.shape, q.dtype, k.dtype, v.dtype, output.dtype)
    form += (q.device, k.device, v.device, output.device)
    if backend._checked.get(layer) != form:
        _check(q, k, v, output, layer, backend)
        backend._checked[layer] = form
    rows = form[0][0]
    if backend._prepared != (batch, rows):
        if rows != batch.tokens:
            raise _wrong_token_count(rows, batch)
        backend._prepared = None
        backend.prepare(batch)
        backend._prepared = (batch, rows)
    return rows > 0


def _check(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, layer: Attention, backend: AttentionBackend
) -> None:
    cache, layer_id = backend.cache, layer.layer_id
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


def _batch_and_backend(context: Any) -> tuple[Batch, AttentionBackend]:
    batch, backend = getattr(context, "batch", None), getattr(context, "attention", None)
    if not isinstance(batch, Batch) or not isinstance(backend, AttentionBackend):
        raise GraphcompError(
            f"Attention needs a Batch and an AttentionBackend, got {type(batch).__name__} and "
            f"{type(backend).__name__}. Call the model inside "
            "`with graphcomp.forward_context(batch=batch, attention=backend):`."
        )
    return batch, backend


def _wrong_token_count(rows: int, batch: Batch) -> GraphcompError:
    return GraphcompError(
        f"Attention got {rows} tokens, but the batch describes {batch.tokens}. "
        "Pass the new tokens of all requests end to end, with no padding."
    )
