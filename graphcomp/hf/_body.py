"""A transformers decoder as a function of packed tokens, with our attention in it.

transformers looks up its attention and its experts by a name in the config. That name is ours only for the
length of a call, so between calls the model is stock. No architecture is known by name: one small run shows
what each layer asks of attention, and that nothing else carries information between tokens.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.utils import output_capturing

import graphcomp
from graphcomp._errors import GraphcompError
from graphcomp._torch import core
from graphcomp.custom_ops import Attention

_NAME = "graphcomp"
_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
_COLLECTS = "_output_capturing_hooks_installed"
_IDLE_KEYWORDS = ("position_ids", "use_cache", "return_dict")  # they reach attention, and mean nothing to it

PLAIN_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class Unserved(Exception):
    """The stock code must take this call. Nothing has run yet. The message completes "because ..."."""


class Body(nn.Module):
    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.decoder = decoder
        self.layers = nn.ModuleList()
        # Its decorators fill in defaults and collect optional outputs, through state that cannot be traced.
        self.stock_forward = inspect.unwrap(type(decoder).forward)
        self._find_experts()

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # ids [tokens] or embeddings [tokens, hidden], and [tokens] -> [tokens, hidden]
        return self.run(tokens, positions, self.layers).last_hidden_state[0]

    def run(self, tokens: Tensor, positions: Tensor, layers: Any) -> Any:
        given = {"input_ids" if tokens.dim() == 1 else "inputs_embeds": tokens[None]}
        given["attention_mask"] = torch.ones_like(positions)[
            None
        ]  # or some models look for padding, and warn
        return self.stock_forward(
            self.decoder, **given, position_ids=positions[None], use_cache=False, graphcomp_layers=layers
        )

    @contextlib.contextmanager
    def switched(self, **fields: Any) -> Iterator[None]:
        """Make the config name our functions, and open a forward context."""
        settings = vars(self.decoder.config)
        stock = {key: settings.get(key) for key in (_ATTENTION, _EXPERTS)}
        settings.update(dict.fromkeys(stock, _NAME))
        try:
            with graphcomp.forward_context(experts=(self.experts, stock[_EXPERTS]), **fields):
                yield
        finally:
            settings.update(stock)

    def _find_experts(self) -> None:
        self.experts = [module for module in self.decoder.modules() if hasattr(module, "_apply_gate")]
        for index, module in enumerate(self.experts):
            module._graphcomp_index = index

    def refresh(self) -> None:
        """Catch up with changes to the model that the trace's guards cannot deal with."""
        if self.experts:
            self._find_experts()
        # A call for hidden states leaves hooks that cannot be traced. The next one adds them again.
        if getattr(self.decoder, _COLLECTS, False):
            setattr(self.decoder, _COLLECTS, False)
            for hooks in (getattr(m, name) for m in self.decoder.modules() for name in core.FORWARD_HOOKS):
                for key, hook in list(hooks.items()):
                    if getattr(hook, "__module__", None) == output_capturing.__name__:
                        del hooks[key]

    def survey(self) -> type:
        """Make the attention layers, and give the class of the decoder's result. Raises `Unserved`."""
        decoder = self.decoder
        kinds = _cache_layers(decoder)
        tokens, found = torch.arange(3, device=decoder.device), _Survey()
        try:
            with self.switched(), torch.no_grad(), torch.autocast(decoder.device.type, enabled=False):
                result = self.run(tokens, tokens, found)
                turned = self.run(tokens.flip(0), tokens.flip(0), _Survey()).last_hidden_state.flip(1)
        except (GraphcompError, TypeError, ValueError, AttributeError) as error:
            raise Unserved(f"its decoder does not run on our attention ({error})") from None

        if list(found) != list(range(len(kinds))):
            raise Unserved("not every layer calls transformers' attention interface")
        if [layer.window for layer in found.values()] != [getattr(k, "sliding_window", None) for k in kinds]:
            raise Unserved("its attention masks differ from what its layers ask of attention")
        hidden = result.last_hidden_state.float()
        if (hidden - turned).norm() > max(1e-4, 4 * torch.finfo(turned.dtype).eps) * hidden.norm():
            raise Unserved("its tokens affect each other outside attention, or it ignores position_ids")
        self.layers.extend(found.values())
        return type(result)


def _cache_layers(decoder: Any) -> list[Any]:
    """The layers of the stock cache, for a model that passes the checks that need no run."""
    if not decoder.is_backend_compatible():
        raise Unserved(f"{type(decoder).__name__} does not use transformers' attention interface")
    devices = {weight.device for weight in decoder.parameters()}
    if len(devices) > 1 or decoder.device.type not in ("cpu", "cuda"):
        raise Unserved(
            f"its weights are on {', '.join(sorted(map(str, devices)))}. Use one CPU or CUDA device"
        )
    if decoder.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Unserved(f"its weights are {decoder.dtype}. Use float32, float16 or bfloat16")
    if not getattr(decoder.config, "is_causal", True):
        raise Unserved("its config says that it is not causal")
    for module in decoder.modules():
        rope = str(getattr(module, "rope_type", ""))
        if "dynamic" in rope or "longrope" in rope:
            raise Unserved(f"its RoPE ({rope}) changes with the length of the batch")
    layers = DynamicCache(config=decoder.config).layers
    for layer in layers:
        if type(layer) not in PLAIN_LAYERS:
            raise Unserved(f"it has layers that keep a {type(layer).__name__}, and not keys and values")
    return layers


class _Survey(dict[int, Attention]):
    """Collects the layers. Meanwhile each token attends to nothing but itself."""

    def attend(self, index: int, settings: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if index in self:
            raise GraphcompError(f"layer {index} attends twice")
        self[index] = Attention(index, **settings)
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
        return v * (q * k).mean(-1, keepdim=True).sigmoid()


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    graphcomp_layers: Any,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # [1, heads, tokens, size] each -> [1, tokens, heads, size]
    for name, given in {"a mask of its own": attention_mask, **others}.items():
        if name not in _IDLE_KEYWORDS and (isinstance(given, Tensor) or given):
            raise GraphcompError(f"its attention takes {name}")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise GraphcompError("its attention is not causal")

    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    settings = {
        "heads": q.shape[1],
        "kv_heads": k.shape[1],
        "head_size": q.shape[2],
        "value_size": v.shape[2],
        "scale": q.shape[2] ** -0.5 if scaling is None else scaling,
        "window": sliding_window,
        "logit_cap": softcap,
    }
    if isinstance(graphcomp_layers, _Survey):
        return graphcomp_layers.attend(module.layer_idx, settings, q, k, v)[None], None
    layer = graphcomp_layers[module.layer_idx]
    for name, setting in settings.items():
        if getattr(layer, name) != setting:
            raise GraphcompError(f"The {name} of an attention layer has changed. Call optimize again.")
    return layer(q, k, v).view(1, q.shape[0], q.shape[1], -1), None


@graphcomp.split_op("graphcomp::stock_experts", mutates=["out"])
def _stock_experts(hidden: Tensor, chosen: Tensor, weights: Tensor, out: Tensor, index: int) -> None:
    """Experts sort and count their tokens, so they run between graphs, where there is no padding."""
    context: Any = graphcomp.get_forward_context()
    modules, name = context.experts
    module = modules[index]
    forward = ALL_EXPERTS_FUNCTIONS.get_interface(name, inspect.unwrap(type(module).forward))
    out.copy_(forward(module, hidden, chosen, weights))


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    out = torch.empty_like(hidden_states)
    _stock_experts(hidden_states, top_k_index, top_k_weights, out, module._graphcomp_index)
    return out


# With no mask function under this name, transformers builds no masks.
AttentionInterface.register(_NAME, _attention)
ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts)
