"""Find a model's recurrent layers, and check each against stock before it is served.

Our ops round differently from transformers' functions, and over many layers that would add up. So each layer
is compared by itself, and the check of the whole model runs these layers as stock does.
"""

import contextlib
import inspect
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

import graphcomp
from graphcomp.custom_ops._recurrent.batch import SlotBatch
from graphcomp.custom_ops._recurrent.slots import Recurrent, SlotCache
from graphcomp.models._architectures.hf import mixers
from graphcomp.models._architectures.hf.checks import COLUMNS, ROWS, agree, recurrent_layers, refusing
from graphcomp.models._architectures.hf.parts import Unserved


class RecurrentLayers:
    """Make it without gradients and hooks. Raises `Unserved` for a layer that our ops do not compute."""

    def __init__(self, decoder: Any, modules: Sequence[Any]) -> None:
        indices = recurrent_layers(DynamicCache(config=decoder.config))
        found = [_checked(decoder, _find(index, modules)) for index in indices]
        self.layers = [mixer.layer for mixer in found]
        self.modules = [mixer.module for mixer in found]
        self.forwards = {mixer.module: mixer.forward for mixer in found}
        # Stock sets padding to zeros, which a bias turns into something that later tokens see.
        parts = (part for module in self.modules for part in module.modules())
        self.see_padding = any(isinstance(getattr(part, "bias", None), Tensor) for part in parts)

    def switched(self) -> contextlib.AbstractContextManager[None]:
        return mixers.replacing(self.forwards)

    def as_stock(self, rows: int, mask: Tensor | None = None, cache: Any = None) -> graphcomp.forward_context:
        """In here the tokens are whole `rows`, and transformers' own code mixes them, between graphs."""
        modules = {module.layer_idx: module for module in self.modules}

        def run(hidden: Tensor, layer_idx: int) -> Tensor:
            return _run_stock(modules[layer_idx], hidden, rows, mask, cache)

        return graphcomp.forward_context(**({"mixers_run_stock": True, "run_mixer": run} if modules else {}))


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    """Our checks run stock's layers, which would tell the user to install packages that we do not use."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "falling back to its reference" not in record.getMessage()

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)


def _find(index: int, modules: Sequence[Any]) -> Any:
    for module in modules:
        if vars(module).get("layer_idx") == index and not _names(module).isdisjoint(mixers.CONVOLUTIONS):
            if "forward" in vars(module):
                raise Unserved(f"something else has replaced the forward of its {type(module).__name__}")
            return module
    raise _unknown(f"layer {index}")


def _checked(decoder: Any, module: Any) -> mixers.Mixer:
    name, index, cache = type(module).__name__, module.layer_idx, DynamicCache(config=decoder.config)
    hidden = _random(decoder.device, decoder.dtype, ROWS * COLUMNS, 1, decoder.config.hidden_size)
    with refusing(f"its {name} does not run by itself"):
        stock = _run_stock(module, hidden, ROWS, None, cache)
    state = cache.layers[index]
    window, memory = state.conv_states[0], state.recurrent_states[0]
    if (
        window is None
        or state.number_of_states > 1
        or (memory is None) == (mixers.DELTA_RULE in _names(module))
    ):
        raise _unknown(name)

    layer = Recurrent(index, *window.shape[1:], *(() if memory is None else memory.shape[1:]))
    norms = (key for key, child in module.named_children() if _is_gated_norm(child, layer.value_size))
    slots, rows = SlotCache([layer], ROWS, hidden.device, kernels=False), range(ROWS)
    batch = SlotBatch(slots, [0] * ROWS, [COLUMNS] * ROWS, rows)
    with refusing(f"its {name} does not run on our ops"), graphcomp.forward_context(slots=batch):
        mixer = mixers.Mixer(module, layer, next(norms, None))
        ours = mixer.run(hidden), *slots.read(index, rows, [COLUMNS] * ROWS)
    if not all(agree(*pair) for pair in zip(ours, (stock, window), strict=False)) or (
        memory is not None and not agree(ours[2], memory.to(window.dtype))
    ):
        raise _unknown(name)
    return mixer


def _run_stock(module: Any, hidden: Tensor, rows: int, mask: Tensor | None, cache: Any) -> Tensor:
    by_row = hidden.reshape(rows, -1, hidden.shape[-1])
    given = {mixers.cache_keyword(module): cache}
    if mask is not None and by_row.shape[1] > 1:  # transformers never masks a single column
        given["attention_mask"] = mask[:, -by_row.shape[1] :]
    result: Tensor = type(module).forward(module, by_row, **given)
    return result.reshape(hidden.shape).to(hidden.dtype)


def _is_gated_norm(module: Any, size: int) -> bool:
    """Whether it computes `rms_norm(x) * weight * silu(gate)`."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, nn.Parameter) or weight.shape != (size,) or any(module.children()):
        return False
    x, gate = _random(weight.device, torch.float32, 2, 8, size)
    try:
        eps = mixers.epsilon(module)
        x = x * eps**0.5  # so that `eps` matters
        return agree(module(x, gate), F.rms_norm(x, (size,), weight.float(), eps) * F.silu(gate))
    except (AttributeError, TypeError):
        return False


def _names(module: nn.Module) -> set[str]:
    """The globals and attributes that its `forward` mentions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set(code.co_names if code else ())


def _random(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)


def _unknown(name: str) -> Unserved:
    return Unserved(f"its {name} keeps a state other than a short convolution's or gated DeltaNet's")
