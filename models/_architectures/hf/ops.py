"""Our attention, registered with transformers.

transformers looks it up by a name in the model's config. The adapter puts ours there while it runs the
model. No mask function has that name, so transformers builds no masks meanwhile.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.masking_utils import sdpa_mask

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops import Attention
from graphcomp.custom_ops._attention.settings import AttentionSettings

NAME = "graphcomp"
ATTENTION_KEY = "_attn_implementation_internal"
SWITCH = {ATTENTION_KEY: NAME}

# Models hand their keywords down to attention. These mean nothing to it.
_IGNORED = ("position_ids", "use_cache", "return_dict", "logits_to_keep")
_SETTINGS = AttentionSettings._fields


class PagedLayers(nn.Module):
    """A model's attention layers, by transformers' `layer_idx`."""

    def __init__(self, layers: dict[int, Attention], dtype: torch.dtype) -> None:
        """A layer that reuses an earlier one's keys and values is listed as that same `Attention`."""
        super().__init__()
        self.layers, self.dtype = nn.ModuleDict({str(at): each for at, each in layers.items()}), dtype

    def attend(
        self, module: Any, asked: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, sinks: Any
    ) -> Tensor:
        # [tokens, heads, 1, size] each -> [tokens, 1, heads, value_size]
        layer: Any = self.layers[str(module.layer_idx)]
        if name := differing(layer, asked):
            raise GraphcompError(f"The {name} of an attention layer has changed. Call optimize again.")
        inputs = [x[:, :, 0].to(self.dtype) for x in (q, k, v)]  # autocast may give them in several dtypes
        # The kernels want a token's heads side by side. A copy made here stays in the dependent-launch chain.
        inputs = [x if x.shape[1] == 1 or x.stride(1) == x.shape[2] else x.contiguous() for x in inputs]
        attended = layer(*inputs, layer.layer_id == module.layer_idx, sinks=sinks)
        return attended.view(q.shape[0], 1, q.shape[1], -1).to(v.dtype)  # type: ignore[no-any-return]


def differing(layer: Attention, asked: dict[str, Any]) -> str | None:
    """The first of these keywords of `Attention` for which `layer` has another value."""
    for name, value in asked.items():
        if getattr(layer.settings if name in _SETTINGS else layer, name) != value:
            return name
    return None


def full_mask(**arguments: Any) -> Tensor | None:
    """The boolean mask, even where `scaled_dot_product_attention` would need none."""
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(**arguments)


def refuse_others(keywords: dict[str, Any]) -> None:
    """Those that an attention function has no use for must mean nothing."""
    for name, given in keywords.items():
        if name not in _IGNORED and (isinstance(given, Tensor) or given):
            raise GraphcompError(f"its attention takes {name}")


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    graphcomp_layers: Any = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`graphcomp_layers` is the model's `PagedLayers`, or the stand-in that the first check runs with."""
    if graphcomp_layers is None:
        raise GraphcompError("its layers do not hand their keywords on to attention")
    refuse_others({"a mask of its own": attention_mask, **others})
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise GraphcompError("its attention is not causal")
    asked = {
        "heads": query.shape[1],
        "kv_heads": key.shape[1],
        "head_size": query.shape[3],
        "value_size": value.shape[3],
        "scale": query.shape[3] ** -0.5 if scaling is None else scaling,
        "window": sliding_window,
        "logit_cap": softcap,
        "sinks": s_aux is not None,
    }
    return graphcomp_layers.attend(module, asked, query, key, value, s_aux), None


AttentionInterface.register(NAME, _attention)
