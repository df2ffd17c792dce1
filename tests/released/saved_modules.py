"""The classes that the saved modules in files/ name. Moving or renaming one makes those unreadable."""

import torch
from torch import Tensor, nn

import graphcomp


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
