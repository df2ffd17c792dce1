"""Collectives that name their process group by a string.

A trace of `torch.distributed.all_reduce` holds the group itself, so no other process could load it.
"""

import importlib

import torch
from torch import Tensor


def default_group() -> str:
    importlib.import_module("torch.distributed._functional_collectives")  # registers the ops' fakes
    return torch.distributed.group.WORLD.group_name  # type: ignore[union-attr]


def summed(x: Tensor, group: str) -> Tensor:
    """The sum of `x` over the ranks of a group."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(x, "sum", group))
