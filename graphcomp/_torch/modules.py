"""Quick looks inside an `nn.Module`, for code that walks a whole model on every call."""

from collections.abc import Iterable

from torch import nn


def children(*modules: nn.Module) -> list[nn.Module]:
    return [child for module in modules for child in module._modules.values() if child is not None]


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def hooked_or_patched(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that have hooks, or a `forward` on the instance."""
    return [
        module
        for module in modules
        if (own := module.__dict__)["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own
    ]


def has_keyword_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks_with_kwargs or module._forward_pre_hooks_with_kwargs)


def first_float(module: nn.Module | None) -> nn.Parameter | None:
    """The first floating parameter, sooner than `parameters` would give it."""
    if module is None:
        return None
    for weight in module._parameters.values():
        if weight is not None and weight.is_floating_point():
            return weight
    for child in module._modules.values():
        if (weight := first_float(child)) is not None:
            return weight
    return None
