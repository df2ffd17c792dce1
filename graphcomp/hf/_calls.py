"""Read a call of a transformers model: its arguments, their defaults, and what surrounds it."""

import inspect
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from graphcomp._torch import core
from graphcomp.models._architectures.hf.parts import Unserved

CACHES = ("cache", "past_key_values")  # transformers has renamed it
OPTIONAL_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")

# True inside `generate`, which reads no logits at padded columns. Any other caller may, as a loss does.
generating = ContextVar("graphcomp.generating", default=False)
# The cache of the running `generate`, if its caller can never see it.
unseen_cache = ContextVar[Any]("graphcomp.unseen_cache", default=None)


def argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def cache_in(given: Mapping[str, Any]) -> Any:
    return next((given[name] for name in CACHES if given.get(name) is not None), None)


def is_set(value: Any) -> bool:
    return value is not None and value is not False and not (isinstance(value, dict) and not value)


def check_mode(module: nn.Module, inputs: Iterable[Any]) -> None:
    """Raise `Unserved` if a call must run op by op."""
    if core.ambient_state() is None:
        raise Unserved("a torch mode, a transform or a global module hook must see every op")
    if torch.is_grad_enabled() and any(
        isinstance(each, Tensor) and each.requires_grad for each in (*inputs, *module.parameters())
    ):
        raise Unserved("gradients are needed. For inference, call it under torch.no_grad()")
