"""For ops with no gradient: the forward pass may run outside `no_grad`, and the backward pass raises."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError


def without_gradient(why: str, fill: Callable[[], object], output: Tensor, *inputs: Tensor | None) -> None:
    """Call `fill`, which writes `output` from `inputs`."""
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
        _WithoutGradient.apply(output, why, fill, *inputs)
    else:
        fill()


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, why: str, fill: Callable[[], object], *inputs: Tensor | None
    ) -> Tensor:
        fill()
        ctx.mark_dirty(output)
        ctx.why = why
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise GraphcompError(ctx.why)
