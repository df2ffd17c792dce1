"""Find the code that a user has added to a model: hooks, adapters of their own, and patched `forward`s.

Our checks cover the model's own code. Added code may treat rows or columns differently, as a hook that steers
one row does, so it must see stock's `[batch, sequence]` and be called as often as stock would call it.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from graphcomp._torch import core
from graphcomp._torch.modules import children, has_hooks, has_keyword_hooks, hooked_or_patched
from graphcomp.models._architectures.hf.adapter import TransformersLM
from graphcomp.models._architectures.hf.parts import Unserved, text_modules

# The layers of these packages treat each token alike. PEFT's adapters for each row come with hooks.
_LIBRARIES = frozenset({"torch", "transformers", "kernels", "peft", "bitsandbytes", "graphcomp"})
_COLLECTS = "_output_capturing_hooks_installed"


class UserCode(NamedTuple):
    """The modules that have some. Code `inside` the decoder is traced with it; code `around` it is not."""

    inside: list[nn.Module]
    around: list[nn.Module]


def find_user_code(model: TransformersLM) -> UserCode:
    """It also catches the model up with the changes that a trace's guards cannot deal with."""
    remove_collecting_hooks([model.module, *model.trunk])
    inside = text_modules(model.decoder, model.trunk)[1:]
    outer = model.trunk[: model.trunk.index(model.decoder)]
    around = [] if model.module is model.decoder else text_modules(model.module, outer)
    held = {model.module, *inside, *children(*around)}
    attention = {*model.attention_modules, *model.recurrent.modules}
    if not held.issuperset([*model.trunk, *attention, *([model.rope.module] if model.rope else [])]):
        raise Unserved("its decoder, its RoPE or an attention layer has been replaced. Call optimize again")
    model.experts.find(inside)
    own = _package_of(model.decoder)
    check_attention(model.trunk[-1])
    for name in (config._experts_implementation for config in model.experts.configs):
        if name in ALL_EXPERTS_FUNCTIONS and _packages(ALL_EXPERTS_FUNCTIONS[name]) - {own}:
            raise Unserved(f"its experts function, {name!r}, is code of your own")

    inside, around = _with_user_code(inside, own), _with_user_code([*around, model.decoder], own)
    # We build no mask, keep no attention weights and pass no cache, so no code may be able to look for them.
    for module in inside:
        sees_keywords = _is_patched(module, own) or has_keyword_hooks(module)
        if (
            module in attention
            or module in model.trunk
            or (sees_keywords and attention & {*module.modules()})
        ):
            raise Unserved(f"its {type(module).__name__} has code of your own that can see into attention")
    return UserCode(inside, around)


def refuse_user_code(model: Any, modules: Sequence[nn.Module]) -> None:
    """Raise `Unserved` if any of these parts of `model` has some."""
    remove_collecting_hooks([model, *modules])
    for module in _with_user_code(modules, _package_of(model)):
        raise Unserved(f"its {type(module).__name__} has a hook or code of your own")


def check_attention(model: Any) -> None:
    name, own = model.config._attn_implementation, _package_of(model)
    if name in ALL_ATTENTION_FUNCTIONS and _packages(ALL_ATTENTION_FUNCTIONS[name]) - {own}:
        raise Unserved(f"its attention, {name!r}, is code of your own")


def _with_user_code(modules: Sequence[nn.Module], own: str) -> list[nn.Module]:
    present: set[Any] = set(map(type, modules))
    # It swaps its module's class and weight in every call, which no trace survives.
    if any(kind.__name__ == "ParamWrapper" for kind in present):
        raise Unserved("PEFT adapts a bare parameter of it, such as its experts'. Call merge_and_unload")
    has_foreign_class = any(_class_packages(kind.forward) - {own} for kind in present)
    suspects = modules if has_foreign_class else hooked_or_patched(modules)
    return [module for module in suspects if has_hooks(module) or _is_patched(module, own)]


def _is_patched(module: nn.Module, own: str) -> bool:
    forward = module.__dict__.get("forward")
    return bool((_packages(forward) if forward else _class_packages(type(module).forward)) - {own})


def _package_of(model: nn.Module) -> str:
    """It is not transformers for a model with remote code."""
    return type(model).__module__.partition(".")[0]


def _packages(function: Any) -> frozenset[str]:
    """Where a function and those that it wraps come from, but for the libraries that we trust."""
    function = getattr(function, "func", getattr(function, "__func__", function))  # of a partial or a method
    # `functools.wraps` would falsify `__module__`.
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(function, "__wrapped__", None)
    return (_packages(wrapped) if wrapped else frozenset()) | ({package} - _LIBRARIES)


_class_packages = functools.lru_cache(256)(_packages)


def remove_collecting_hooks(owners: Iterable[nn.Module]) -> None:
    """A call for hidden states leaves hooks that cannot be traced. The next such call adds them again."""
    for owner in owners:
        if vars(owner).get(_COLLECTS):
            for module in owner.modules():
                if vars(module).get(_COLLECTS):
                    vars(module)[_COLLECTS] = False
                for hooks in (getattr(module, name) for name in core.FORWARD_HOOKS):
                    for key, hook in list(hooks.items()):
                        if getattr(hook, "__module__", None) == output_capturing.__name__:
                            del hooks[key]
