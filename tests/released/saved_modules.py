"""The classes that the saved modules in files/ name. Moving or renaming one makes those unreadable."""

import torch
from torch import Tensor, nn

import graphcomp
from graphcomp import custom_ops


@graphcomp.split_op("released::running_sum", fake=torch.empty_like)
def running_sum(x: Tensor) -> Tensor:
    return x.cumsum(0)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.after(running_sum(self.before(x)))

    def twice(self, x):
        return 2 * Plain.forward(self, x)


@graphcomp.compile(dynamic={"x": 0}, compiler="eager", mode="piecewise")
class Decorated(Plain):
    def forward(self, x):
        return super().forward(x)


class Quantised(nn.Module):
    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(
            custom_ops.QuantizedLinear.from_linear(nn.Linear(64, 32), scheme, group_size=64)
            for scheme in ("fp8", "w4a8")
        )
        self.experts = custom_ops.Experts(1, 64, 64, scheme="fp8", group_size=64)
        self.experts.w13.quantize_(0.2 * torch.randn(128, 64), expert=0)
        self.experts.w2.quantize_(0.2 * torch.randn(64, 64), expert=0)

    def forward(self, x):
        return [linear(x) for linear in self.linears], self.experts(x, *custom_ops.route(x[:, :1], 1))


class WithOps(nn.Module):
    """Holds our layers, and all that a runner of them might keep as attributes."""

    def __init__(self):
        super().__init__()
        self.qkv = custom_ops.QuantizedLinear.from_linear(nn.Linear(32, 64), "w8a16")
        self.attention = custom_ops.Attention(0, 2, 1, 16, scale=0.5, window=4, logit_cap=2.0)
        self.experts = custom_ops.Experts(2, 32, 16)
        for weight in self.experts.parameters():
            nn.init.normal_(weight, std=0.2)
        self.cache = custom_ops.KVCache(self, 2, block_size=4)
        self.backend = custom_ops.TorchBackend(self.cache)
        self.host_cache = custom_ops.HostKVCache(self, 1, block_size=4)
        self.others = [getattr(custom_ops, name) for name in custom_ops.__all__]

    def forward(self, x):
        hidden = self.attention(*self.qkv(x).split([32, 16, 16], 1))
        return self.experts(hidden, *custom_ops.route(hidden[:, :2], 1))
