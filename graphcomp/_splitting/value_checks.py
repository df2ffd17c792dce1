"""The checks that eager ops make on their inputs' values, and that tracing or Inductor would drop.

Each is an assertion on the device. The padding proof knows the form of `_in_range`, so it costs no bucket.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._torch import core


def _in_range(values: Tensor, highest: int, message: str) -> None:
    core.assert_on_device((values == values.clamp(0, highest)).all(), message)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:  # it is counted from the values
        return F.one_hot(input, num_classes)
    _in_range(input, num_classes - 1, "one_hot: a class is negative, or not below num_classes.")
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def _binary_cross_entropy(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    for each in (input, target):
        _in_range(each, 1, "binary_cross_entropy: inputs and targets must be between 0 and 1.")
    return F.binary_cross_entropy(input, target, *args, **kwargs)


# By the target of a traced node.
CHECKED: dict[Any, Callable[..., Tensor]] = {
    F.one_hot: _one_hot,
    F.binary_cross_entropy: _binary_cross_entropy,
}
