"""Make a shallow copy of a module run itself, where we have wrapped a method on the instance.

Such a wrapper is a `functools.partial` that holds its module, and a shallow copy takes it over as it is.
Python tells an object of `copy.copy`, but not that its `__dict__` was copied by hand. Such a copy is bound
when it is first called, compiled or traced. Pickles name `_reduce` and `_empty_copy`.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from graphcomp._guards.snapshot import STATE

_TORCHS_MODULE = vars(sys.modules[nn.Module.__module__])


def bind_when_copied(module: nn.Module) -> None:
    vars(module)["__reduce_ex__"] = functools.partial(_reduce, module)


def bind(module: nn.Module) -> None:
    """Point the wrappers that a copy has from its original at the copy."""
    for name, wrapper in (held := dict(vars(module))).items():
        if isinstance(wrapper, functools.partial) and _is_ours(wrapper.func):
            owner: Any = next((arg for arg in wrapper.args if isinstance(arg, nn.Module)), None)
            if owner is not module and type(owner) is type(module) and _is_copy(held, vars(owner)):
                bound = functools.partial(wrapper.func, *(_moved(arg, owner, module) for arg in wrapper.args))
                vars(bound).update({key: _moved(item, owner, module) for key, item in vars(wrapper).items()})
                vars(module)[name] = bound


def bind_all(module: nn.Module) -> None:
    for each in module.modules():
        bind(each)


def called_module() -> nn.Module | None:
    """For a `forward` to ask: the module whose `__call__` has called it, if any."""
    frame = sys._getframe(1).f_back
    return frame.f_locals.get("self") if frame and frame.f_globals is _TORCHS_MODULE else None


def _is_ours(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and function.__module__.startswith("graphcomp.")


def _is_copy(held: dict[str, Any], owners: dict[str, Any]) -> bool:
    """A module that was only given another's `forward` has nothing else of ours in common with it."""
    return any(held[name] is owners.get(name) for name in held if name.startswith((STATE, "__reduce_ex__")))


def _moved(value: Any, owner: nn.Module, module: nn.Module) -> Any:
    if isinstance(value, types.MethodType) and value.__self__ is owner:
        return types.MethodType(value.__func__, module)
    return module if value is owner else value


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    make, args, *rest = reduced
    return (_empty_copy, (make, args), *rest) if rest else (make, args)


def _empty_copy(make: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    """A new module that binds its wrappers once it is given its state."""
    module = make(*args)

    def set_state(state: Any) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        bind(module)

    vars(module)["__setstate__"] = set_state
    return module
