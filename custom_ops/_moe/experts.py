"""The experts of one layer, and the op at which the compiler cuts the graph."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphcomp._split_op import split_op
from graphcomp.custom_ops._checks import positive_number, whole_number
from graphcomp.custom_ops._moe import padding


class Experts(nn.Module):
    """Gated SiLU feed-forward networks, of which each token uses a few. The weights start uninitialised.

    Args:
        experts: How many this module holds.
        hidden_size: H, the channels of a token.
        intermediate_size: I, the channels inside an expert.
        first_expert: The id of the first one held. Ids of experts held elsewhere count as -1.
        routed_scaling_factor: Multiplies the result.

    Attributes:
        w13: `[experts, 2 * I, H]`: each expert's gate rows, then its up rows.
        w2: `[experts, H, I]`.
    """

    def __init__(
        self,
        experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        first_expert: int = 0,
        routed_scaling_factor: float = 1.0,
    ) -> None:
        super().__init__()
        self.experts = whole_number("experts", experts)
        self.hidden_size = whole_number("hidden_size", hidden_size)
        self.intermediate_size = whole_number("intermediate_size", intermediate_size)
        self.first_expert = whole_number("first_expert", first_expert, least=0)
        self.routed_scaling_factor = positive_number("routed_scaling_factor", routed_scaling_factor)
        self.w13 = nn.Parameter(torch.empty(experts, 2 * intermediate_size, hidden_size), requires_grad=False)
        self.w2 = nn.Parameter(torch.empty(experts, hidden_size, intermediate_size), requires_grad=False)

    def forward(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """Take `[tokens, H]`, and `[tokens, k]` twice; return `[tokens, H]`. Id -1 contributes nothing."""
        return _experts(
            x, topk_weights, topk_ids, self.w13, self.w2, self.first_expert, self.routed_scaling_factor
        )


@split_op("graphcomp::experts", fake=lambda x, *_: x.new_empty(x.shape), capturable=padding.Hooks(False))
def _experts(
    x: Tensor, weights: Tensor, ids: Tensor, w13: Tensor, w2: Tensor, first: int, factor: float
) -> Tensor:
    ids, total = ids - first, x.new_zeros(x.shape, dtype=torch.float32)
    if (real := padding.real_rows(x)) is not None:
        ids = ids[: int(real)]
    for expert in range(len(w13)):
        tokens, slots = torch.where(ids == expert)
        gate, up = F.linear(x[tokens], w13[expert]).chunk(2, dim=1)
        total.index_add_(
            0, tokens, F.linear(F.silu(gate) * up, w2[expert]) * weights[tokens, slots, None].float()
        )
    return (total * factor).to(x.dtype)
