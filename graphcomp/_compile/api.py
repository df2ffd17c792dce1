"""`compile`, `warmup`, `reset` and `stats`, and how compiled state is attached to what users pass.

A module keeps its class, its attributes and its hooks: only `forward` is wrapped. Pickles of compiled modules
name functions and classes of this file, so those keep their names.
"""

import functools
import inspect
import types
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn

from graphcomp._compile import copies
from graphcomp._compile.compiled import Compiled
from graphcomp._errors import GraphcompError
from graphcomp._guards.snapshot import STATE
from graphcomp._options import Options
from graphcomp._reason import Reason
from graphcomp._runtime.counters import Stats
from graphcomp._tracing import dims

Target = TypeVar("Target", bound=Callable[..., Any])


_PARTS = "_graphcomp_parts"  # on a model that is run by several compiled callables, as under graphcomp.hf
_INSTANCE = "instance"


@overload
def compile(target: Target, **options: Any) -> Target: ...
@overload
def compile(target: None = None, **options: Any) -> Callable[[Target], Target]: ...
def compile(target: Any = None, **options: Any) -> Any:
    """Compile a module class, a module (in place) or a function. Works as a decorator, bare or with options.

    Nothing is traced until the first call. Compiling something again changes the options given, keeps the
    others, and starts afresh. The options are described in docs/compile.md.
    """
    options = {name: getattr(Options.parse(options), name) for name in options}
    if target is None:
        return functools.partial(compile, **options)
    if isinstance(target, nn.Module):
        if not _has_signature(target.forward):
            raise GraphcompError("This module's forward is not Python. For TorchScript, compile its source.")
        _compile_module(target, options)
    elif isinstance(target, type) and issubclass(target, nn.Module):
        _compile_class(target, options)
    elif callable(target) and not isinstance(target, type):
        if inspect.isbuiltin(target) or not _has_signature(target):
            name = getattr(target, "__name__", None) or f"This {type(target).__name__}"
            raise GraphcompError(f"{name} is a builtin. Compile a Python function that calls it.")
        return _compile_function(target, options)
    else:
        raise GraphcompError(f"compile takes a module class, a module or a function, got {target!r}.")
    return target


def _has_signature(target: Any) -> bool:
    try:
        return all(inspect.signature(target, follow_wrapped=follow) for follow in (False, True))
    except ValueError:
        return False


def warmup(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> None:
    """Compile and capture every size now, from one example call.

    Split ops do not run, and buffers, arguments and the random state are left as they were.
    """
    check_arguments(args)
    compiled = _compiled(target)
    compiled(tuple(args), dict(kwargs or {}), compiled.warm_up)


def check_arguments(args: object) -> None:
    if isinstance(args, torch.Tensor | str) or not isinstance(args, Sequence):
        raise GraphcompError(f"args must be a tuple of arguments, such as (x,), got a {type(args).__name__}.")


def compile_for(target: Any, args: Sequence[Any], tokens: int) -> None:
    """Trace a call and compile it for another token count. Nothing runs, so our kernels build meanwhile."""
    compiled = _compiled(target)
    compiled(tuple(args), {}, functools.partial(compiled.compile_for, tokens))


def call_repeatable(target: Any, *args: Any) -> Any:
    """Call `target`, checking most guards while its graph already runs. If one fails, it is called again.

    So its split ops must be safe to run twice.
    """
    compiled = _ready(target, _INSTANCE) or _compiled(target)
    return compiled(args, {}, compiled.call_repeatable)


def reset(target: Any) -> None:
    """Drop every trace and graph, with their memory and the counters. The cache on disk stays."""
    if parts := getattr(target, "__dict__", {}).get(_PARTS):
        for part in parts()[1]:
            reset(part)
        parts.reset()
    else:
        _compiled(target).reset()


def stats(target: Any) -> Stats:
    """What `target` has done since it was compiled or reset."""
    if parts := getattr(target, "__dict__", {}).get(_PARTS):
        counters, compiled = parts()
        each = [vars(part) for part in (counters.snapshot(), *map(stats, compiled))]
        return Stats(**{name: _total([part[name] for part in each]) for name in each[0]})
    return _compiled(target).shared.counters.snapshot()


def _total(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return dict(sum(map(Counter, values), Counter()))
    return sum(values[1:], values[0])


def check_again(target: Any) -> None:
    """Make a frozen callable check its module at the next call, when it may have changed."""
    _compiled(target).shared.rechecks += 1


def before_new_trace(target: Any, look: Callable[[], None]) -> None:
    """Have `look` called whenever no trace fits a call, as after any change to the module. It may raise."""
    _compiled(target).before_new_trace = look


def report_slow_paths(target: Any, reasons: Iterable[Reason]) -> None:
    """Warn of, and count, slower paths that only the owner of a compiled callable knows of."""
    for reason in reasons:
        _compiled(target).shared.counters.fall_back(reason)


class _Wrapped:
    """Marks one of our wrappers. `functools.wraps` copies marks, so each names the wrapper that it is for."""

    def __init__(self, wrapper: Any, original: Any, options: dict[str, Any], key: str) -> None:
        self.wrapper, self.original, self.options, self.key = wrapper, original, options, key
        self.heir: type | None = None  # the class that it is in, if that only inherited `original`
        setattr(wrapper, STATE, self)

    def forward_for(self, module: nn.Module) -> Any:
        """What would run without the wrapper. A base may be patched, and a subclass may bring other bases."""
        if self.heir is None:
            return self.original
        inherited = super(self.heir, type(module)).forward  # type: ignore[arg-type]
        mark = _Wrapped.of(inherited)
        return mark.forward_for(module) if mark and mark.key else inherited

    @classmethod
    def of(cls, function: Any) -> "_Wrapped | None":
        function = getattr(function, "__func__", function)
        mark = getattr(function, STATE, None)
        return mark if isinstance(mark, cls) and mark.wrapper is function else None


class _State:
    """Lives in a module. A copy or a pickle of the module keeps the options, and nothing compiled."""

    def __init__(self, options: dict[str, dict[str, Any]] | None = None) -> None:
        self.options = options or {}  # given for this instance, by the forward that they are for
        self.compiled: dict[str, Compiled] = {}
        self.owner: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _State, (dict(self.options),)

    def __call__(self) -> None:
        """Never called. Code that walks containers skips callables, so it stays out of compiled state."""


def _state(module: nn.Module) -> _State:
    state = module.__dict__.get(STATE)
    if state is None or state.owner not in (None, id(module)):  # a shallow copy shares the original's
        state = module.__dict__[STATE] = _State(state and dict(state.options))
    state.owner = id(module)
    return state


def _ready(module: nn.Module, key: str) -> Compiled | None:
    """The module's `Compiled`, if it has one yet. This is the fast path of every call but the first."""
    state = module.__dict__.get(STATE)
    return state.compiled.get(key) if state is not None and state.owner == id(module) else None


def _of_module(module: nn.Module, key: str, function: Any, options: dict[str, Any]) -> Compiled:
    state = _state(module)
    if (earlier := state.compiled.get(key)) and earlier.function != function:
        state.compiled.pop(key, earlier).reset()  # the class has been patched or swapped
    if key not in state.compiled:
        merged = Options(**options | state.options.get(key, {}))
        state.compiled.setdefault(key, Compiled(function, merged, _is_traced))
    return state.compiled[key]


def _of_class(module: nn.Module, mark: _Wrapped) -> Compiled:
    return _of_module(module, mark.key, types.MethodType(mark.forward_for(module), module), mark.options)


def _compile_class(cls: type[nn.Module], given: dict[str, Any]) -> None:
    earlier = _Wrapped.of(cls.forward)
    original, options = (earlier.original, earlier.options | given) if earlier else (cls.forward, given)
    dims.check_names(original, Options(**options))
    key = f"{cls.__module__}.{cls.__qualname__}"
    inherits = "forward" not in vars(cls) or (earlier is not None and earlier.heir is cls)

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # part of a larger trace
            return super(cls, self).forward(*args, **kwargs) if inherits else original(self, *args, **kwargs)
        compiled: Any = _ready(self, key)
        if compiled is None or (inherits and compiled.function != super(cls, self).forward):
            compiled = _of_class(self, mark)
        return compiled(args, kwargs)

    mark = _Wrapped(forward, original, options, key)
    mark.heir = cls if inherits else None
    cls.forward = forward  # type: ignore[method-assign]


def _compile_module(module: nn.Module, given: dict[str, Any]) -> None:
    copies.bind(module)
    mark = _Wrapped.of(module.forward)
    key, state = mark.key if mark else _INSTANCE, _state(module)
    dims.check_names(module.forward, Options(**given))
    if mark is None and not _is_instance_forward(module.forward):
        _wrap_instance(module, module.__dict__.get("forward"))
    state.options[key] = state.options.get(key, {}) | given
    if earlier := state.compiled.pop(key, None):
        earlier.reset()  # which tells any graph that spans it


def _wrap_instance(module: nn.Module, replaced: Any) -> None:
    original = replaced or types.MethodType(type(module).forward, module)
    forward = functools.partial(_instance_forward, module, replaced)
    vars(module)["forward"] = functools.update_wrapper(forward, original, updated=())
    copies.bind_when_copied(module)


def _instance_forward(module: nn.Module, replaced: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`replaced` is what the instance had as its own `forward`, if anything."""
    if torch.compiler.is_dynamo_compiling():
        return replaced(*args, **kwargs) if replaced else type(module).forward(module, *args, **kwargs)
    if (called := copies.called_module()) is not module and called is not None:
        copies.bind(called)
        if _is_instance_forward(own := vars(called).get("forward")):
            module, replaced = own.args  # type: ignore[union-attr]
    compiled: Any = _ready(module, _INSTANCE)
    if compiled is None or (replaced is None and compiled.function.__func__ is not type(module).forward):
        compiled = _of_instance(module, replaced)
    return compiled(args, kwargs)


def _of_instance(module: nn.Module, replaced: Any) -> Compiled:
    return _of_module(module, _INSTANCE, replaced or types.MethodType(type(module).forward, module), {})


def _is_instance_forward(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _instance_forward


class _CompiledObject:
    """A compiled method, partial or callable object. Unlike a function, it is copied with what it holds."""

    def __init__(self, original: Callable[..., Any], compiled: Compiled) -> None:
        functools.update_wrapper(self, original)
        self.__original, self.__compiled = original, compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__original(*args, **kwargs)
        return self.__compiled(args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _compile_function, (self.__original, getattr(self, STATE).options)


def _compile_function(function: Callable[..., Any], given: dict[str, Any]) -> Callable[..., Any]:
    earlier = _Wrapped.of(function) if isinstance(function, types.FunctionType | _CompiledObject) else None
    original, options = (earlier.original.function, earlier.options | given) if earlier else (function, given)
    dims.check_names(original, Options(**options))
    compiled = Compiled(original, Options(**options), _is_traced)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return compiled(args, kwargs)

    # What would bind as a method, if it were put in a class, must stay a function.
    is_bound = isinstance(original, types.MethodType | functools.partial)
    binds = hasattr(type(original), "__get__") and not is_bound
    wrapper = call if binds else _CompiledObject(original, compiled)
    _Wrapped(wrapper, compiled, options, "")
    return wrapper


def find(target: Any) -> Compiled | None:
    if not isinstance(target, nn.Module):
        mark = getattr(target, STATE, None)
        return mark.original if isinstance(mark, _Wrapped) and isinstance(mark.original, Compiled) else None
    if _is_instance_forward(target.forward):
        if target.forward.args[0] is not target:  # type: ignore[attr-defined]
            copies.bind(target)
        return _of_instance(*target.forward.args)  # type: ignore[attr-defined]
    # A subclass may override a compiled `forward`, and call it through `super()`.
    marks = (_Wrapped.of(vars(cls).get("forward")) for cls in type(target).__mro__)
    mark = next((mark for mark in marks if mark and mark.key), None)
    return _of_class(target, mark) if mark else None


def _compiled(target: Any) -> Compiled:
    if (compiled := find(target)) is None:
        name = getattr(target, "__qualname__", None) or f"This {type(target).__name__}"
        raise GraphcompError(
            f"{name} is not a compiled module or function. Pass what graphcomp.compile returned."
        )
    return compiled


def _is_traced(module: nn.Module) -> bool:
    """Whether a module's whole `forward` is traced, and so checks itself."""
    is_ours = _is_instance_forward(module.forward) or _Wrapped.of(module.forward) is not None
    return is_ours and _compiled(module).options.compiler is not None
