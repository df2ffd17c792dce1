"""Make on the GPU what a piece makes on the host from sizes and literals alone.

Code often leaves the device out, as in `x[torch.arange(n)]` or `torch.arange(n).to(x.device)`. A CUDA graph
cannot hold the copy that follows, so one such line would cost a whole model its graphs.
"""

from typing import Any

import torch
from torch import fx

from graphcomp._splitting import effects
from graphcomp._torch import core, symbolic


def made_on(
    device: torch.device, module: fx.GraphModule, examples: list[Any], fake_mode: Any
) -> fx.GraphModule:
    """`module` with its host tensors made on `device`. It is unchanged unless that lets it be captured."""
    on_host = {
        node for node in module.graph.nodes if any(t.is_cpu and t.dim() for t in effects.tensors_of(node))
    }
    if device.type == "cpu" or not on_host or not all(_may_move(node, device) for node in on_host):
        return module
    try:
        moved = symbolic.lower(_Mover(module, on_host, device).run, examples, fake_mode)
    except RuntimeError:  # it meets a tensor that has to stay on the host
        return module
    is_alike = _output_devices(moved) == _output_devices(module)
    return moved if is_alike and not any(effects.capture_hazards(moved, device)) else module


def _may_move(node: fx.Node, device: torch.device) -> bool:
    """The host has random numbers of its own, and a custom op or a call of `cpu()` may need it."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_fetched = any(tensor.device == device for tensor in effects.read_by(node))
    is_opaque = any(
        isinstance(each.target, core.HigherOrderOp) or "::" in effects.name_of(each)
        for each in (node, *node.users)
    )
    return not (node.op == "placeholder" or is_random or is_fetched or is_opaque)


def _output_devices(module: fx.GraphModule) -> list[torch.device]:
    return [tensor.device for tensor in effects.tensors_of(module.graph.output_node().args)]


class _Mover(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, nodes: set[fx.Node], device: torch.device) -> None:
        super().__init__(module)
        self._nodes, self._device, self.extra_traceback = nodes, device, False

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> Any:
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        if n in self._nodes and "device" in kwargs:
            kwargs = {**kwargs, "device": self._device}
        elif n in self._nodes and effects.name_of(n) == "lift_fresh_copy":  # as in `torch.tensor([1, 2])`
            args = (symbolic.literal_on(self._device, args[0]),)
        return args, kwargs
