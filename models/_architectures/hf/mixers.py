"""Run transformers' recurrent layers, which it calls mixers, on our ops.

There is no registry for them, as there is for attention. But to a mixer, packed tokens look like a decode
step, in which it hands its cache's state to a few functions of its own Python module. So we run its `forward`
in a copy of that module where those functions are ours, with a stand-in for the cache.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import graphcomp
from graphcomp._torch.modules import has_hooks
from graphcomp.custom_ops._recurrent.ops import causal_convolution, gated_delta_net
from graphcomp.custom_ops._recurrent.slots import Recurrent

DELTA_RULE = "torch_recurrent_gated_delta_rule"
CONVOLUTIONS = ("causal_conv1d_update", "causal_conv1d_forward")
_IDENTITY = ("__name__", "__spec__", "__loader__")
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


class Mixer:
    def __init__(self, module: Any, layer: Recurrent, norm_name: str | None) -> None:
        """`norm_name` is that of a child which computes the gated norm that our op can."""
        self.module, self.layer, self.norm_name = module, layer, norm_name
        self.norm = getattr(module, norm_name) if norm_name else None
        self.cache_name = cache_keyword(module)
        self.code = _with_our_functions(inspect.unwrap(type(module).forward))

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the module's own."""
        context = graphcomp.get_forward_context(required=False)
        if context is None:  # another thread's call, and none of ours
            return type(self.module).forward(self.module, hidden_states, *args, **kwargs)
        if getattr(context, "mixers_run_stock", False):
            return _stock_mixer(hidden_states, self.layer.layer_id)
        return self.run(hidden_states)

    def run(self, hidden: Tensor) -> Tensor:
        # [tokens, 1, hidden_size] -> the same
        module, norm = self.module, self.norm
        # A norm that the user has since changed must really be called.
        is_plain = norm is not None and not has_hooks(norm) and "forward" not in norm.__dict__
        call = _Call(self.layer, norm if is_plain and getattr(module, self.norm_name or "") is norm else None)
        if call.norm is not None:
            module = _WithChild(module, self.norm_name, call.normalise)
        return self.code(module, hidden, **{self.cache_name: call})  # type: ignore[no-any-return]


def cache_keyword(module: nn.Module) -> str:
    names = inspect.signature(inspect.unwrap(type(module).forward)).parameters
    return next(name for name in names if name in _CACHE_NAMES)


def epsilon(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps  # type: ignore[no-any-return]


@graphcomp.split_op("graphcomp::stock_mixer", fake=lambda hidden, layer_idx: hidden)
def _stock_mixer(hidden: Tensor, layer_idx: int) -> Tensor:
    context: Any = graphcomp.get_forward_context()
    return context.run_mixer(hidden, layer_idx)  # type: ignore[no-any-return]


@contextlib.contextmanager
def replacing(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    """Give each module a `forward` of its own for the length of a `with` block."""
    saved = [(vars(module), vars(module).get("forward")) for module in forwards]
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for fields, own in saved:
            fields["forward"] = own
            if own is None:
                del fields["forward"]


class _Call:
    """One call of a mixer. It stands in for the cache, for the cache's layer, and for that layer's states.

    Gated DeltaNet's convolution, delta rule and norm are one op, which runs when the last of them is called.
    The others only note their operands, and return a tensor of the right shape whose uses are dead code.
    """

    record_past = False

    def __init__(self, layer: Recurrent, norm: Any) -> None:
        self.layer, self.norm = layer, norm
        self.operands: tuple[Any, ...] = ()

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        # [tokens, channels, 1] -> the same
        self.operands = (x[:, :, 0], weight, bias, {None: False, "silu": True, "swish": True}[activation])
        if self.layer.heads:
            return x
        return causal_convolution(*self.operands, self.layer.layer_id)[:, :, None]  # type: ignore[call-arg]

    def apply_rule(self, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        # [tokens, 1, heads, value_size] and [tokens, 1, heads] -> like `value`
        self.operands += (torch.stack((g[:, 0].float(), beta[:, 0].float()), dim=2),)  # one kernel makes both
        return self._finish(None, None, 0.0).view(value.shape) if self.norm is None else value

    def normalise(self, hidden: Tensor, gate: Tensor) -> Tensor:
        gate = gate.reshape(-1, self.layer.heads * self.layer.value_size)
        return self._finish(gate, self.norm.weight, epsilon(self.norm)).view(hidden.shape)

    def _finish(self, gate: Tensor | None, gain: Tensor | None, eps: float) -> Tensor:
        channels = self.layer.heads * self.layer.value_size
        return gated_delta_net(*self.operands, gate, gain, eps, channels, self.layer.layer_id)  # type: ignore[call-arg]

    # What mixers ask of their cache, in one version of transformers or another.

    @property
    def layers(self) -> dict[int, "_Call"]:
        return {self.layer.layer_id: self}

    @property
    def conv_states(self) -> list["_Call"]:
        return [self]

    recurrent_states = conv_states

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> "_Call":
        return self

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> None:
        pass


class _WithChild:
    """A module with one child swapped. Unlike a `ModuleView`, it can be made inside a trace."""

    def __init__(self, module: nn.Module, name: Any, child: Any) -> None:
        self._module, self._name, self._child = module, name, child

    def __getattr__(self, name: str) -> Any:
        return self._child if name == self._name else getattr(self._module, name)


def _update(x: Tensor, call: _Call, weight: Tensor, bias: Any = None, activation: Any = None) -> Tensor:
    return call.convolve(x, weight, bias, activation)


def _convolve(
    conv: Any, x: Tensor, call: _Call, layer_idx: int, activation: Any = None, **others: Any
) -> Tensor:
    return call.convolve(x, conv.weight.squeeze(1), conv.bias, activation)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, initial_state: _Call, **others: Any
) -> tuple[Tensor, None]:
    return initial_state.apply_rule(value, g, beta), None


@functools.cache
def _with_our_functions(forward: Any) -> Any:
    # Dynamo finds a function's globals by importing their `__name__`, so the copy must be a real module.
    name = "graphcomp_" + forward.__globals__["__name__"].replace(".", "_")
    names = vars(sys.modules.setdefault(name, types.ModuleType(name)))
    names |= {key: value for key, value in forward.__globals__.items() if key not in _IDENTITY}
    names |= dict(zip((*CONVOLUTIONS, DELTA_RULE), (_update, _convolve, _delta_rule), strict=True))
    copy = types.FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy
