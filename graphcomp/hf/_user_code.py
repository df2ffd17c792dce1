"""Find the code that a user has added to a model: hooks, adapters of their own, and patched `forward`s.

Our checks cover the model's own code. Added code may treat rows or columns differently, as a hook that steers
one row does, so it must see stock's `[batch, sequence]` and be called as often as stock would call it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from transformers.utils import output_capturing

from graphcomp._torch import core
from graphcomp._torch.modules import children, has_hooks
from graphcomp.models._architectures.hf.adapter import TransformersLM
from graphcomp.models._architectures.hf.parts import Unserved, text_modules

# The layers of these packages treat each token alike. PEFT's adapters for each row come with hooks.
_LIBRARIES = frozenset({"torch", "transformers", "kernels", "peft", "graphcomp"})
_COLLECTS = "_output_capturing_hooks_installed"


class UserCode(NamedTuple):
    """The modules that have some. Code `inside` the decoder is traced with it; code `around` it is not."""

    inside: list[nn.Module]
    around: list[nn.Module]


def find_user_code(model: TransformersLM) -> UserCode:
    """It also catches the model up with the changes that a trace's guards cannot deal with."""
    _remove_collecting_hooks(model)
    inside = list(text_modules(model.decoder, model.trunk))[1:]
    outer = model.trunk[: model.trunk.index(model.decoder)]
    around = [] if model.module is model.decoder else list(text_modules(model.module, outer))
    held = {model.module, *inside, *(child for module in around for child in children(module))}
    if not held.issuperset(model.trunk) or (model.rope and model.rope.module not in held):
        raise Unserved("its decoder, or its RoPE, has been replaced. Call optimize again")
    model.find_experts(inside)
    own = type(model.decoder).__module__.partition(".")[0]  # differs for a model with remote code

    def has_some(module: nn.Module) -> bool:
        forward = vars(module).get("forward") or type(module).forward
        return has_hooks(module) or not _is_from_library(getattr(forward, "func", forward), own)

    found = UserCode([*filter(has_some, inside)], [*filter(has_some, {*around, model.decoder})])
    if skipped := set(found.inside) & set(model.trunk):
        raise Unserved(f"its {type(skipped.pop()).__name__} has a hook, or a forward of its own")
    return found


@functools.lru_cache(1024)
def _comes_from(function: Callable[..., Any]) -> frozenset[str]:
    """The packages of a function and of those that it wraps. `functools.wraps` would falsify `__module__`."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(function, "__wrapped__", None)
    return (_comes_from(wrapped) if wrapped else frozenset()) | ({package} - _LIBRARIES)


def _is_from_library(function: Any, own: str) -> bool:
    packages = _comes_from(getattr(function, "__func__", function))
    return not packages or packages == {own}


def _remove_collecting_hooks(model: TransformersLM) -> None:
    """A call for hidden states leaves hooks that cannot be traced. The next such call adds them again."""
    for owner in (model.module, *model.trunk):
        if vars(owner).get(_COLLECTS):
            for module in owner.modules():
                if vars(module).get(_COLLECTS):
                    vars(module)[_COLLECTS] = False
                for hooks in (getattr(module, name) for name in core.FORWARD_HOOKS):
                    for key, hook in list(hooks.items()):
                        if getattr(hook, "__module__", None) == output_capturing.__name__:
                            del hooks[key]
