"""`optimize` and `restore`, and the choice between our path and the stock one.

The model keeps its class, its modules and its config. Two methods are wrapped, on the instances: its
decoder's `forward` and its own `generate`.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from graphcomp._compile.compiled import _is_disabled
from graphcomp._errors import GraphcompError
from graphcomp._options import Options
from graphcomp._runtime.counters import Counters
from graphcomp.hf import _generate
from graphcomp.hf._body import Unserved
from graphcomp.hf._runner import Runner

Model = TypeVar("Model", bound=nn.Module)

_ATTRIBUTE = "_graphcomp_parts"  # where `graphcomp.stats` and `graphcomp.reset` look


def optimize(model: Model, **options: Any) -> Model:
    """Give a transformers causal LM our attention, fusion and graphs, in place, and return it.

    The options are those of `graphcomp.compile`, except `dynamic`. Calling it again starts afresh.
    """
    if Options.parse(options).dynamic is not None:
        raise GraphcompError("optimize declares the dynamic sizes itself. Leave out dynamic.")
    inner = _causal_lm(restore(model))
    state = _Optimized(inner, options)
    if not inner.training and not _is_disabled():
        try:
            state.runner()
        except Unserved as reason:
            state.fall_back(reason)
    state.wrap(inner.get_decoder(), "forward", _forward)
    state.wrap(inner, "generate", _generate_with)
    vars(model)[_ATTRIBUTE] = vars(inner)[_ATTRIBUTE] = state
    return model


def restore(model: Model) -> Model:
    """Undo `optimize`, and return the model. Caches that it has returned stay usable."""
    inner = _causal_lm(model)
    state = vars(inner).pop(_ATTRIBUTE, None)
    vars(model).pop(_ATTRIBUTE, None)
    if state is not None:
        state.unwrap()
    return model


def _causal_lm(model: Any) -> Any:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT's wrapper
    generates = isinstance(inner, PreTrainedModel) and isinstance(inner, GenerationMixin)
    if not generates or inner.config.is_encoder_decoder or inner.get_decoder() is inner:
        raise GraphcompError(
            f"graphcomp.hf takes a transformers causal LM, such as AutoModelForCausalLM gives, got a "
            f"{type(model).__name__}. For other models use torch.compile(model, backend='graphcomp')."
        )
    return inner


class _Optimized:
    """Lives in the model. A copy or a pickle of the model keeps the options, and nothing compiled."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self.lock = threading.RLock()  # the config says which attention runs, so even stock calls take it
        self.counters = Counters(type(model).__name__, options.get("strict", False))
        self.replaced: list[tuple[nn.Module, str, Any]] = []
        self._runner: Runner | Unserved | None = None
        self._placement: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Optimized, (self.model, self.options), {"replaced": self.replaced}

    def __call__(self) -> tuple[Counters, list[Any]]:
        """The count of stock calls, and the compiled callables."""
        runner = self._runner
        return self.counters, [runner.body, runner.step] if isinstance(runner, Runner) else []

    def runner(self) -> Runner:
        """Made anew when the model has moved. Raises `Unserved` if the model must run stock for now."""
        if self.model.training:
            raise Unserved("the model is in training mode. Call model.eval() first")
        if any(name == "forward" and own is not None for _, name, own in self.replaced):
            raise Unserved("something else has replaced the decoder's forward, as offloading does")
        if (placement := (self.model.device, self.model.dtype)) != self._placement:
            try:
                self._runner = Runner(self.model, self.options)
            except Unserved as reason:
                self._runner = reason.with_traceback(None)
            self._placement = placement
        if not isinstance(self._runner, Runner):
            raise Unserved(str(self._runner))
        return self._runner

    def fall_back(self, reason: Unserved) -> None:
        self.counters.fall_back(f"It runs as stock transformers, because {reason}.")

    def wrap(self, owner: nn.Module, name: str, function: Callable[..., Any]) -> None:
        own = vars(owner).get(name)
        wrapper = functools.partial(function, self, owner, own)
        functools.update_wrapper(wrapper, getattr(owner, name), ("__name__", "__doc__"), updated=())
        self.replaced.append((owner, name, own))
        vars(owner)[name] = wrapper

    def unwrap(self) -> None:
        with self.lock:
            for owner, name, own in self.replaced:
                vars(owner).pop(name, None)
                if own is not None:
                    vars(owner)[name] = own
            for module in self.model.modules():
                vars(module).pop("_graphcomp_index", None)
            self._runner = self._placement = None


def _forward(state: _Optimized, decoder: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = own or functools.partial(type(decoder).forward, decoder)
    if torch.compiler.is_dynamo_compiling() or _is_disabled():
        return stock(*args, **kwargs)
    with state.lock:
        try:
            return state.runner().forward(*args, **kwargs)
        except Unserved as reason:
            state.fall_back(reason)
        return stock(*args, **kwargs)


def _generate_with(state: _Optimized, model: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = own or functools.partial(type(model).generate, model)
    if own is None and not _is_disabled() and _generate.is_plain(model, args, kwargs):
        kwargs["custom_generate"] = _generate.loop(state.runner, state.lock, kwargs.get("streamer"))
    return stock(*args, **kwargs)
