"""`optimize` and `restore`, and the choice between our path and the stock one.

The model keeps its class, its modules and its config. Only methods are wrapped, on the instances: those
in `_GENERATION`, and the `forward` of its decoder or encoder. Pickles of optimised models name `_Optimized`
and the wrappers in this module, so those keep their names.
"""

import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from graphcomp._compile.compiled import _is_disabled
from graphcomp._compile.copies import bind_when_copied
from graphcomp._errors import GraphcompError
from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._runtime.counters import Counters
from graphcomp._torch.modules import first_float
from graphcomp.hf._calls import generating
from graphcomp.hf._encoder import EncoderRunner, is_encoder
from graphcomp.hf._generate import prepare_config, with_our_loop
from graphcomp.hf._runner import DecoderRunner
from graphcomp.hf._seq2seq import Seq2SeqRunner
from graphcomp.models._architectures.hf.parts import Unserved, overriding, trunk_of

Model = TypeVar("Model", bound=nn.Module)
Runner = DecoderRunner | EncoderRunner | Seq2SeqRunner

_ATTRIBUTE = "_graphcomp_parts"  # where `graphcomp.stats` and `graphcomp.reset` look


def optimize(model: Model, **options: Any) -> Model:
    """Give a transformers model our attention, fusion and graphs. Works in place.

    It takes a causal LM, an encoder, an encoder-decoder, or a module that holds one, as a
    `SentenceTransformer` does. The options are those of `graphcomp.compile`, except `dynamic`.
    Calling it again starts afresh.
    """
    if Options.parse(options).dynamic is not None:
        raise GraphcompError("optimize declares the dynamic sizes itself. Leave out dynamic.")
    inner = _transformers_model(restore(model))
    state = _Optimized(inner, options)
    if not inner.training and not _is_disabled():
        try:
            state.runner()
        except Unserved as reason:
            state.fall_back(reason)
    state.wrap()
    bind_when_copied(inner)
    vars(model)[_ATTRIBUTE] = vars(inner)[_ATTRIBUTE] = state
    return model


def restore(model: Model) -> Model:
    """Undo `optimize`, and return the model. Caches that it has returned stay usable."""
    inner = _transformers_model(model)
    if (state := vars(inner).get(_ATTRIBUTE)) is not None and state.replaced and state.model is not inner:
        raise GraphcompError(
            "This model is a shallow copy of an optimised one, and shares its layers. Pass the original, or "
            "make the copy with copy.deepcopy."
        )
    vars(inner).pop(_ATTRIBUTE, None)
    vars(model).pop(_ATTRIBUTE, None)
    if state is not None:
        state.unwrap()
        vars(inner).pop("__reduce_ex__", None)
    return model


def _transformers_model(model: Any) -> Any:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT's wrapper
    held = (
        [each for each in inner.modules() if isinstance(each, PreTrainedModel)]
        if isinstance(inner, nn.Module)
        else []
    )
    if not held or not set(held) <= set(held[0].modules()):
        raise GraphcompError(
            f"graphcomp.hf takes a transformers model, or a module that holds just one, got a "
            f"{type(model).__name__}. For other models use graphcomp.compile."
        )
    return held[0]


def _kind_of(model: Any) -> tuple[Callable[..., Runner], list[Any]]:
    """The runner for a model, and the modules whose `forward` may be the one that it serves."""
    if model.config.is_encoder_decoder and model.can_generate():
        return Seq2SeqRunner, [model, model.get_encoder()]
    if not model.can_generate() and (model.config.is_encoder_decoder or is_encoder(model)):
        return lambda model, options: EncoderRunner(model.base_model, options), [model.base_model]
    return DecoderRunner, trunk_of(model)  # which of these is the decoder shows only in a run


class _Optimized:
    """Lives in the model. A copy or a pickle of the model keeps the options, and nothing compiled."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model, self.options = model, options
        self.lock = threading.RLock()  # the config says which attention runs, so even stock calls take it
        self.replaced: list[tuple[nn.Module, str, Any]] = []  # each method, with what the instance had there
        self.is_running_stock = False
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Optimized, (self.model, self.options), {"replaced": self.replaced}

    def __call__(self) -> tuple[Counters, list[Any]]:
        """The count of stock calls, and the compiled callables."""
        return self.counters, getattr(self._runner, "parts", [])

    def reset(self) -> None:
        """Let go of traces, graphs and pages."""
        with self.lock:
            self.counters = Counters(type(self.model).__name__, self.options.get("strict", False))
            self._runner: Runner | str | None = None  # or why there is none
            self._placement: Any = None

    def runner(self) -> Runner:
        """Made anew when the model has moved. Raises `Unserved` if the model must run stock for now."""
        if self.model.training:
            raise Unserved("the model is in training mode. Call model.eval() first")
        weight = first_float(self.model)
        if (placement := () if weight is None else (weight.device, weight.dtype)) != self._placement:
            self._runner = None
            try:
                make, modules = _kind_of(self.model)
                if any(_own_forward(module, self) for module in modules):
                    raise Unserved("something else has replaced its forward, as offloading does")
                with self.running_stock():  # for its checks
                    self._runner = make(self.model, self.options)
            except Unserved as reason:
                self._runner = str(reason)
            self._placement = placement
            if self.replaced:
                self.wrap()
        if self._runner is None or isinstance(self._runner, str):
            raise Unserved(str(self._runner))
        return self._runner

    def refuse_copy(self, module: nn.Module) -> None:
        """A shallow copy has our wrappers, but its own attributes, which the runner does not see."""
        if module is not self.model and not any(owner is module for owner, _, _ in self.replaced):
            raise Unserved("the model is a shallow copy of the one that was optimised")

    def running_stock(self) -> AbstractContextManager[None]:
        """In here, which is under the lock, the wrapped `forward`s pass their calls straight on."""
        return overriding([self], is_running_stock=True)

    def fall_back(self, reason: Unserved) -> None:
        self.counters.fall_back(Reason(Kind.STOCK, str(reason)))

    def wrap(self) -> None:
        methods = [(module, "forward", _forward) for module in _kind_of(self.model)[1]]
        methods += [(self.model, *item) for item in _GENERATION.items() if self.model.can_generate()]
        for owner, name, function in methods:
            if not any(item[0] is owner and item[1] == name for item in self.replaced):
                own = vars(owner).get(name)
                wrapper = functools.partial(function, self, owner, own)
                functools.update_wrapper(wrapper, getattr(owner, name), ("__name__", "__doc__"), updated=())
                self.replaced.append((owner, name, own))
                vars(owner)[name] = wrapper

    def unwrap(self) -> None:
        with self.lock:
            for owner, name, own in self.replaced:
                # A user's wrapper around ours stays, and ours then passes its calls on.
                if getattr(vars(owner).get(name), "func", None) in (_forward, *_GENERATION.values()):
                    del vars(owner)[name]
                    if own is not None:
                        vars(owner)[name] = own
            self.replaced = []
            self.reset()


def _own_forward(module: nn.Module, state: _Optimized) -> Any:
    """What the instance has, or had before it was wrapped, in place of its class's `forward`."""
    wrapped = (own for owner, name, own in state.replaced if owner is module and name == "forward")
    return next(wrapped, vars(module).get("forward"))


def _forward(state: _Optimized, module: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = own or functools.partial(type(module).forward, module)
    if torch.compiler.is_dynamo_compiling() or _is_disabled():
        return stock(*args, **kwargs)
    with state.lock:
        if state.is_running_stock or not state.replaced:
            return stock(*args, **kwargs)
        try:
            state.refuse_copy(module)
            return (state.runner().forward_of(module) or stock)(*args, **kwargs)
        except Unserved as reason:
            state.fall_back(reason)
        with state.running_stock():
            return stock(*args, **kwargs)


def _generate_with(state: _Optimized, model: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = own or functools.partial(type(model).generate, model)
    if _is_disabled() or not state.replaced:
        return stock(*args, **kwargs)
    reasons: list[str] = []
    runner: Any = None
    try:
        state.refuse_copy(model)
        with state.lock:
            runner = state.runner()
        if own is not None:
            raise Unserved("something else has replaced the model's generate")
        kwargs = with_our_loop(runner, state.lock, reasons.append, args, kwargs)
    except Unserved as reason:  # its `forward` is still ours, or else will say why not
        reasons.append(str(reason))
    token = generating.set(True)
    try:
        result = stock(*args, **kwargs)
    finally:
        generating.reset(token)
        state.counters.stock_loops.update(reasons[:1])
    if runner is not None:
        runner.release([*kwargs.values(), *(result.values() if isinstance(result, Mapping) else ())])
    return result


def _config_with(state: _Optimized, model: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    return own(*args, **kwargs) if own else prepare_config(model, *args, **kwargs)


_GENERATION = {"generate": _generate_with, "_prepare_generation_config": _config_with}
