"""The private ops that stand for a fused mixture in a compiled piece. `patterns.py` puts them there."""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp.custom_ops._fusion.layer import normalise
from graphcomp.custom_ops._moe.gates import Gate
from graphcomp.custom_ops._moe.layer import Addends, Layer, contiguous, reference, uses_kernels
from graphcomp.custom_ops._moe.scores import Routing, Scores, route_reference
from graphcomp.custom_ops._quantized.formats import FORMATS, Packed


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    has_norm: bool = False
    eps: float = 0.0
    gain_offset: float = 0.0  # 1 where the norm multiplies by `1 + gain`
    prefetch: bool = False  # read the weight, gain and bias early: no kernel in flight can write them


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    gate: Gate
    routing: Routing | None = None  # with one, the op's `choice` is `Scores`; without, weights and ids
    scheme: str | None = None
    first_expert: int = 0
    factor: float = 1.0


def encode(config: RouterConfig | ExpertsConfig) -> str:
    """As text, since an op's schema has no type for a record."""
    return json.dumps(dataclasses.asdict(config))


@functools.cache
def _decode(text: str) -> Any:
    fields = json.loads(text)
    if "gate" not in fields:
        return RouterConfig(**fields)
    routing = fields["routing"] and Routing(**fields["routing"])
    return ExpertsConfig(**fields | {"gate": Gate(**fields["gate"]), "routing": routing})


def _empty_router(
    x: Tensor, gain: Any, weight: Tensor, bias: Any, dtype: torch.dtype, text: str
) -> list[Tensor]:
    logits = x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)
    return [logits, x.new_empty(x.shape)] if _decode(text).has_norm else [logits]


def _router(
    x: Tensor, gain: Tensor | None, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, text: str
) -> list[Tensor]:
    """The logits in `dtype`, and then, if there is an RMS norm before them, its result."""
    config, outputs = _decode(text), _empty_router(x, gain, weight, bias, dtype, text)
    if uses_kernels(x) and len(x):
        from graphcomp.custom_ops._moe import run  # it loads Triton

        run.router(x, gain, weight, bias, config, outputs)
        return outputs
    wide = x.float()
    if config.has_norm:
        outputs[1].copy_(wide := normalise(wide, gain, None, "rms", config.eps, config.gain_offset))
    outputs[0].copy_(F.linear(wide, weight.float(), None if bias is None else bias.float()))
    return outputs


def _experts(
    x: Tensor, choice: Any, real: Tensor | None, w13: Any, w2: Any, biases: Any, added: Any, text: str
) -> Tensor:
    config, addends = _decode(text), Addends(*map(contiguous, added))
    weights = Packed(*w13), Packed(*w2), FORMATS.get(config.scheme)
    layer = Layer(*weights, config.first_expert, config.factor, config.gate, *map(contiguous, biases))
    if addends.residual is not None:
        addends = addends._replace(residual=addends.residual.view(x.shape))
    if not len(x):
        return x.new_empty(x.shape)
    if not uses_kernels(x):
        topk_weights, ids = route_reference(Scores(*choice), config.routing) if config.routing else choice
        return reference(x, topk_weights, ids, layer, real, addends)
    from graphcomp.custom_ops._moe import run  # it loads Triton

    if config.routing:
        return run.routed_experts(x, Scores(*choice), config.routing, layer, real, addends)
    return run.experts(x, choice[0], choice[1], layer, real, addends)


_library = torch.library.Library("graphcomp", "FRAGMENT")
_library.define(
    "_fused_router(Tensor x, Tensor? gain, Tensor weight, Tensor? bias, ScalarType dtype, "
    "str config) -> Tensor[]"
)
_library.define(
    "_fused_experts(Tensor x, Tensor?[] choice, Tensor? real, Tensor?[] w13, Tensor?[] w2, Tensor?[] biases, "
    "Tensor?[] addends, str config) -> Tensor"
)
_library.impl("_fused_router", _router, "CompositeExplicitAutograd")
_library.impl("_fused_router", _empty_router, "Meta")
_library.impl("_fused_experts", _experts, "CompositeExplicitAutograd")
_library.impl("_fused_experts", lambda x, *rest: x.new_empty(x.shape), "Meta")
fused_router = torch.ops.graphcomp._fused_router.default
fused_experts = torch.ops.graphcomp._fused_experts.default
