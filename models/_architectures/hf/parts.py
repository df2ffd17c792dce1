"""Find the parts of a transformers model, and run one with a submodule swapped for another.

The *trunk* is the chain of nested transformers models that leads to the input embedding: `model.model` in
Llama, and then `model.model.language_model` in a multimodal wrapper. Vision and audio towers are not on it.
"""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from graphcomp._torch import core
from graphcomp._torch.modules import children, has_hooks
from graphcomp.models._architectures.hf.ops import ATTENTION_KEY


class Unserved(Exception):
    """Stock transformers must take this call, and nothing has run yet. The message completes "because"."""


def trunk_of(model: Any) -> list[Any]:
    """Outermost first. A model that has a head is not part of its own trunk; a bare decoder is."""
    try:
        embedding = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):  # a speech model may have deleted it
        embedding = None
    nested = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each is not model]
    trunk = [each for each in nested if embedding in each.modules()]
    return trunk if model.can_generate() else [model, *trunk]


def text_modules(module: nn.Module, trunk: Iterable[nn.Module]) -> list[nn.Module]:
    """`module` and all that it holds, without the towers. Each call walks this, so it is lean."""
    found, level, trunk = list[nn.Module](), [module], set(trunk)
    while level:
        found += level
        level = children(*level)
        if towers := {kind for kind in set(map(type, level)) if issubclass(kind, PreTrainedModel)}:
            level = [each for each in level if type(each) not in towers or each in trunk]
    return found


def configs_of(modules: Iterable[nn.Module]) -> list[Any]:
    """The distinct configs from which these modules take the name of their attention."""
    configs = (vars(module).get("config") for module in modules)
    return list({id(config): config for config in configs if hasattr(config, ATTENTION_KEY)}.values())


class ModuleView:
    """Stands in for a module, with some attributes swapped. Other threads still see the module as it is.

    Calling it runs the module's `forward` without transformers' decorators. Those fill in defaults and
    collect optional outputs, through state that cannot be traced.
    """

    def __init__(self, module: nn.Module, swapped: Mapping[str, Any]) -> None:
        vars(self).update(swapped, _module=module, _forward=inspect.unwrap(type(module).forward))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(self, *args, **kwargs)


def view(module: nn.Module, trunk: Iterable[nn.Module], swaps: Mapping[nn.Module, Any]) -> ModuleView:
    """`module` with `swaps` made among its children, and so on down the trunk."""
    swapped = {
        name: swaps[child] if child in swaps else view(child, trunk, swaps)
        for name, child in module.named_children()
        if child in swaps or child in trunk
    }
    # Multimodal models leave a new tensor here in each `generate`, and pass it on in their result. Given
    # positions, they make no other use of it, but a trace that had read it would lose its graphs every time.
    return ModuleView(module, swapped | ({"rope_deltas": None} if hasattr(module, "rope_deltas") else {}))


@contextlib.contextmanager
def overriding(objects: Iterable[object], **attributes: Any) -> Iterator[None]:
    """Set these attributes on each object for the length of a `with` block, bypassing any property."""
    saved = [(fields, {name: fields.get(name) for name in attributes}) for fields in map(vars, objects)]
    try:
        for fields, _ in saved:
            fields.update(attributes)
        yield
    finally:
        for fields, values in saved:
            fields.update(values)


@contextlib.contextmanager
def without_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """A user's hooks must not see the runs that we make to check the model."""
    with contextlib.ExitStack() as stack:
        for module in filter(has_hooks, modules):
            stack.enter_context(overriding([module], **{name: OrderedDict() for name in core.FORWARD_HOOKS}))
        yield
