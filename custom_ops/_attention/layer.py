"""The `Attention` layer, and the op that it calls, at which the compiler cuts the graph.

The op takes the layer's id and nothing else about it, so the code between two layers is the same for all
layers, and compiles once. It finds the batch and the backend in the forward context, and the backend does
the work.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from graphcomp._context import get_forward_context
from graphcomp._errors import GraphcompError
from graphcomp._split_op import split_op
from graphcomp.custom_ops._attention.batch import Batch
from graphcomp.custom_ops._attention.settings import AttentionSettings
from graphcomp.custom_ops._checks import FLOATS, positive_number, whole_number
from graphcomp.custom_ops._gradients import without_gradient

_SIZES = ("layer_id", "heads", "kv_heads", "head_size", "value_size")
_FIXED = (*_SIZES, "settings", *AttentionSettings._fields)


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
        chunk: Positions are cut into chunks of this many, and a token sees only its own chunk.
        sinks: Each call passes `sinks`, a `[heads]` tensor of logits that join the softmax's denominator.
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
        chunk: int | None = None,
        sinks: bool = False,
    ) -> None:
        super().__init__()
        self.layer_id = whole_number("layer_id", layer_id, least=0)
        self.heads = whole_number("heads", heads)
        self.kv_heads = whole_number("kv_heads", kv_heads)
        self.head_size = whole_number("head_size", head_size)
        self.value_size = head_size if value_size is None else whole_number("value_size", value_size)
        self.settings = AttentionSettings(
            scale=head_size**-0.5 if scale is None else positive_number("scale", scale),
            window=None if window is None else whole_number("window", window),
            logit_cap=None if logit_cap is None else positive_number("logit_cap", logit_cap),
            chunk=None if chunk is None else whole_number("chunk", chunk),
            sinks=sinks,
        )
        if not isinstance(sinks, bool):
            raise GraphcompError("sinks must be True or False. Give the tensor to each call of the layer.")
        if heads % kv_heads:
            raise GraphcompError(f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}.")

    @property
    def scale(self) -> float:
        return self.settings.scale

    @property
    def window(self) -> int | None:
        return self.settings.window

    @property
    def logit_cap(self) -> float | None:
        return self.settings.logit_cap

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, save_kv_cache: bool = True, *, sinks: Tensor | None = None
    ) -> Tensor:
        """Take `[tokens, heads * size]` or `[tokens, heads, size]`; return `[tokens, heads * value_size]`."""
        output = q.new_empty((q.shape[0], self.heads * self.value_size))
        unified_attention_with_output(q, k, v, output, save_kv_cache, self.layer_id, sinks)
        return output

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "settings" in self.__dict__:
            raise GraphcompError(
                f"Attention.{name} cannot change, because caches and recorded graphs are built around it. "
                "Make a new Attention and a new KVCache."
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "settings" not in state:  # saved by release 0.1.0
            state["settings"] = AttentionSettings(*map(state.pop, ("scale", "window", "logit_cap")))
        super().__setstate__(state)

    def extra_repr(self) -> str:
        shown = {name: getattr(self, name) for name in _SIZES} | self.settings._asdict()
        return ", ".join(f"{name}={value}" for name, value in shown.items())


class _BackendHooks:
    """Hands the runtime's questions about capture to the backend in the forward context."""

    rows_are_tokens = True

    def key(self, context: Any) -> Hashable | None:
        batch, backend = _batch_and_backend(context)
        key = backend.graph_key(batch)
        return None if key is None else (backend._identity, key)

    def prepare(self, context: Any, padded_tokens: int) -> None:
        batch, backend = _batch_and_backend(context)
        backend._prepare_rows(batch, padded_tokens, for_graph=True)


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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    save_kv_cache: bool,
    layer_id: int,
    sinks: Tensor | None = None,
) -> None:
    """Attend to the cached tokens and the new ones, and store the new keys and values if asked."""
    if torch.is_grad_enabled():
        attend = functools.partial(_attend, q, k, v, output, save_kv_cache, layer_id, sinks)
        attend_without_gradient(attend, output, q, k, v, sinks)
    else:
        _attend(q, k, v, output, save_kv_cache, layer_id, sinks)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, output: Tensor, save_kv_cache: bool, layer_id: int, sinks: Tensor | None
) -> None:
    batch, backend, layer = context_for(layer_id)
    extras = {}  # a backend that lacks a setting need not know its keyword
    if sinks is not None or layer.settings.sinks:
        extras["sinks"] = _checked_sinks(sinks, layer, q.device)
    if backend._check_and_prepare(q, k, v, output, layer, batch):
        backend.forward(q, k, v, output, layer, batch, save_kv_cache, **extras)


def _checked_sinks(sinks: Tensor | None, layer: Attention, device: torch.device) -> Tensor:
    if not layer.settings.sinks:
        raise GraphcompError(f"Attention layer {layer.layer_id} got sinks. Make it with sinks=True.")
    if sinks is None or (sinks.shape, sinks.device) != ((layer.heads,), device) or sinks.dtype not in FLOATS:
        got = "none" if sinks is None else f"{sinks.dtype} {list(sinks.shape)} on {sinks.device}"
        raise GraphcompError(
            f"Attention layer {layer.layer_id} needs sinks: floats of shape [{layer.heads}] on {device}, "
            f"got {got}."
        )
    return sinks


def context_for(layer_id: int) -> tuple[Batch, Any, Attention]:
    """The batch and the `AttentionBackend` of the forward context, and its cache's layer with this id."""
    batch, backend = _batch_and_backend(get_forward_context(required=False))
    layers = backend._cache._layers
    if layer_id not in layers:
        raise GraphcompError(
            f"The KV cache has no layer {layer_id}, only {list(layers)}. Build it from this model."
        )
    return batch, backend, layers[layer_id]


def _batch_and_backend(context: Any) -> tuple[Batch, Any]:
    batch, backend = getattr(context, "batch", None), getattr(context, "attention", None)
    if not isinstance(batch, Batch) or not hasattr(backend, "_check_and_prepare"):
        raise GraphcompError(
            f"Attention needs a Batch and an AttentionBackend, got {type(batch).__name__} and "
            f"{type(backend).__name__}. Call the model inside "
            "`with graphcomp.forward_context(batch=batch, attention=backend):`."
        )
    return batch, backend
