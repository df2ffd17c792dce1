"""Run a transformers model's experts on our op, on their weights where they lie.

transformers looks an experts function up by a name in the config. Ours calls the two products, with the
module's own gate between them. So a trace guards the module like any other, and fusion recognises the gate.
Quantised experts are one op, which is told the gate that was recognised when they were loaded.
"""

import contextlib
import copy
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from graphcomp._reason import Kind, Reason
from graphcomp._torch import core
from graphcomp._torch.modules import children, has_hooks
from graphcomp.custom_ops._moe import gated, gates
from graphcomp.custom_ops._moe.experts import expert_linear
from graphcomp.custom_ops._moe.padding import traced_real_rows
from graphcomp.custom_ops._quantized.weight import QuantizedWeight
from graphcomp.models._architectures.hf.checks import agree, refusing
from graphcomp.models._architectures.hf.ops import NAME
from graphcomp.models._architectures.hf.parts import Unserved, overriding, without_hooks

_KEY = "_experts_implementation_internal"
_DENSE_PARTS = frozenset(("router", "experts", "shared_expert"))


class _Parts(NamedTuple):
    up: Tensor  # [E, 2 * I, H], or [E, I, H] with no gate
    down: Tensor  # [E, H, I]
    gate: Callable[[Tensor], Tensor]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None  # of each expert's result, given its id


def _parts(module: Any) -> _Parts:
    name, gate = ("gate_up_proj", module._apply_gate) if module.has_gate else ("up_proj", module.act_fn)
    up, down = getattr(module, name), module.down_proj
    biases = (getattr(module, f"{name}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    post_norm = module._apply_post_expert_norm if getattr(module, "has_post_expert_norm", False) else None
    if module.is_transposed and not _is_quantized(module):
        up, down = up.transpose(1, 2), down.transpose(1, 2)
    return _Parts(up, down, gate, biases[0], biases[1], post_norm)


def _run(parts: _Parts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    dtype, real = parts.up.dtype, traced_real_rows(x)  # autocast may have changed the dtype of x
    inner = parts.gate(expert_linear(x.to(dtype), ids, real, parts.up, parts.up_bias, None)).to(dtype)
    if parts.post_norm is None:
        return expert_linear(inner, ids, real, parts.down, parts.down_bias, weights).to(x.dtype)
    results = parts.post_norm(
        expert_linear(inner, ids, real, parts.down, parts.down_bias, None), ids.flatten()
    )
    return (results.unflatten(0, ids.shape) * weights[:, :, None]).sum(1).to(x.dtype)


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    parts: Any = _parts(module)
    if not _is_quantized(module):
        return _run(parts, hidden_states, top_k_index, top_k_weights)
    layer = parts.up, parts.down, [parts.up_bias, parts.down_bias], module._graphcomp_gate
    return gated.quantized_experts(hidden_states, top_k_weights, top_k_index, *layer)


def _is_quantized(module: Any) -> bool:
    return isinstance(getattr(module, "down_proj", None), QuantizedWeight)


ALL_EXPERTS_FUNCTIONS.register(NAME, _experts)


def obstacle(module: Any) -> str | None:
    """Why a module's stacks of weights cannot be quantised, if they cannot."""
    if not hasattr(module, "_apply_gate"):
        return "are used by code of the model's own"
    cause = _slowness(_parts(module))
    return cause and f"are those of a module that {cause}"


def prepare_to_quantize(module: Any) -> None:
    """Only our op will be able to run it, so its config names that for good."""
    parts = _parts(module)
    module._graphcomp_gate = gated.encode(gates.recognise(parts.gate, parts.up.shape[1]))  # type: ignore[arg-type]
    vars(module.config)[_KEY] = NAME


def check_quantized(module: Any) -> None:
    """Compare with stock on a floating copy of two of the experts. Raises `Unserved`."""
    twin = copy.copy(module)
    vars(twin).update(_parameters={}, _modules={})
    for name, child in module.named_children():
        if isinstance(child, QuantizedWeight):
            child = torch.stack([child.dequantize(expert) for expert in range(min(2, child.shape[0]))])
            child = child.mT if module.is_transposed else child
        setattr(twin, name, child)
    for name, bias in module.named_parameters(recurse=False):
        setattr(twin, name, bias[:2].float())
    with torch.no_grad(), core.only_autocast(()):
        _check_experts(twin)


def _dense_parts(experts: Any) -> _Parts:
    def gate(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return experts.act_fn(gate) * up  # type: ignore[no-any-return]

    return _Parts(experts.gate_up_proj.transpose(1, 2), experts.down_proj.transpose(1, 2), gate)


def _sparse_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """For a block that gives every token to every expert, scaled by a score that is zero for most."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    (weights, ids), out = scores.topk(block.top_k), block.shared_expert(x)
    for slot in range(block.top_k):
        weight, chosen = weights[:, slot : slot + 1], ids[:, slot : slot + 1]
        out = out + _run(_dense_parts(block.experts), x * weight, chosen, torch.ones_like(weight))
    return out, logits


class _Checked(NamedTuple):
    inside: list[Any]  # the module's children at the time
    is_ours: bool
    slow_path: Reason | None


class ModelExperts:
    """A model's experts. Each module is compared with stock's on a few tokens when it is first seen."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._checked: weakref.WeakKeyDictionary[nn.Module, _Checked] = weakref.WeakKeyDictionary()
        self._blocks: dict[nn.Module, Callable[..., Any]] = {}  # the dense ones, each with our `forward`
        self.find(modules)

    def find(self, modules: Sequence[Any]) -> None:
        """Call it again when modules may have been replaced. Raises `Unserved`."""
        kinds = {kind for kind in set(map(type, modules)) if hasattr(kind, "_apply_gate")}
        experts = [module for module in modules if type(module) in kinds]
        blocks = [module for module in modules if "top_k" in vars(module) and _may_be_dense(module)]
        found = {module: self._check(module, _check_experts) for module in experts}
        found |= {block: self._check(block, _check_block) for block in blocks}
        self.configs = list({id(module.config): module.config for module in experts}.values())
        self._blocks = {
            block: self._blocks.get(block) or types.MethodType(_sparse_forward, block)
            for block in blocks
            if found[block].is_ours
        }
        self.slow_paths = list(dict.fromkeys(each.slow_path for each in found.values() if each.slow_path))

    def switch(self) -> None:
        for config in self.configs:
            vars(config)[_KEY] = NAME
        for block, forward in self._blocks.items():
            vars(block)["forward"] = forward

    @contextlib.contextmanager
    def switched(self) -> Iterator[None]:
        blocks = [block for block in self._blocks if "forward" not in vars(block)]
        with overriding(self.configs, **{_KEY: NAME}):
            try:
                for block in blocks:
                    vars(block)["forward"] = self._blocks[block]
                yield
            finally:
                for block in blocks:
                    del vars(block)["forward"]

    def _check(self, module: nn.Module, check: Callable[[Any], tuple[bool, str | None]]) -> _Checked:
        inside = list(children(module))
        if module not in self._checked or self._checked[module].inside != inside:
            with torch.no_grad(), core.only_autocast(()), without_hooks(module.modules()):
                is_ours, cause = check(module)
            reason = Reason(Kind.UNFUSED, f"its {type(module).__name__} {cause}") if cause else None
            self._checked[module] = _Checked(inside, is_ours, reason)
        return self._checked[module]


def _may_be_dense(block: Any) -> bool:
    """Our `forward` would pass by any code that a user has put on the block or its experts."""
    if not _DENSE_PARTS.issubset(dict(block.named_children())) or hasattr(block.experts, "_apply_gate"):
        return False
    return not has_hooks(block.experts) and not any("forward" in vars(m) for m in (block, block.experts))


def _check_experts(module: Any) -> tuple[bool, str | None]:
    """Whether our op runs it, which it must, and what makes it slow, if anything does."""
    if _is_quantized(module):  # it was checked when it was loaded
        return True, None
    with refusing(f"its {type(module).__name__} does not run on our experts"):
        parts = _parts(module)
        x = _tokens(parts.up)
        ids = torch.arange(2 * len(x), device=x.device).view(-1, 2) % len(parts.up)
        arguments, results = (x, ids, x[:, :2].sigmoid()), []
        for name in ("eager", NAME):
            with overriding([module.config], **{_KEY: name}):
                results.append(type(module).forward(module, *arguments))
    if not agree(results[1], results[0]):
        raise Unserved(f"its {type(module).__name__} computes more than transformers' experts interface says")
    return True, _slowness(parts)


def _check_block(block: Any) -> tuple[bool, str | None]:
    """A block that we cannot take over is traced as it is."""
    with contextlib.suppress(Unserved), refusing("it is another kind of block"):
        parts = _dense_parts(block.experts)
        x = _tokens(parts.up)[:, None]
        if all(map(agree, _sparse_forward(block, x), type(block).forward(block, x))):
            return True, _slowness(parts)
    return False, "has experts that our op cannot run"


def _slowness(parts: _Parts) -> str | None:
    if parts.post_norm is not None:
        return "normalises each expert's result"
    with contextlib.suppress(RuntimeError):  # the gate has weights of its own
        if gates.recognise(parts.gate, parts.up.shape[1]):
            return None
    return "has a gate that the experts' kernels do not know"


def _tokens(up: Tensor) -> Tensor:
    numbers = torch.randn((3, up.shape[2]), device="cpu", generator=torch.Generator().manual_seed(0))
    return numbers.to(up.device, up.dtype)
