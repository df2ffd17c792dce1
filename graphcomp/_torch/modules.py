"""Quick looks inside an `nn.Module`, for code that walks a whole model on every call."""

from collections.abc import Iterable

from torch import nn


def children(module: nn.Module) -> Iterable[nn.Module | None]:
    return module._modules.values()


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_keyword_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks_with_kwargs or module._forward_pre_hooks_with_kwargs)
