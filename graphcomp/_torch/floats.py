"""Under `torch.compile`, keep Python floats out of a graph's inputs.

Dynamo passes a float that may change as a CPU tensor, which no CUDA graph could read. With `dynamic=True`
that is every float, down to a norm's epsilon.
"""

from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState


def make_constant(module: fx.GraphModule) -> None:
    """If the graph has symbolic floats, have Dynamo trace it again with each as a guarded constant."""
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    floats: list[Any] = [value.node for value in values if isinstance(value, torch.SymFloat)]
    given = {
        symbol for each in floats for symbol in each.shape_env.backed_var_to_val if not symbol.is_integer
    }
    names = [name for name in map(str, given) if not TensorifyState.should_specialize(name)]
    for name in names:
        TensorifyState.specialize(name)
    if names:
        raise TensorifyScalarRestartAnalysis
