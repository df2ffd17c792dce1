"""A break inside a loop hides no other, and the line that only calls the block is never blamed."""

import itertools

import pytest
import torch
from torch import nn

import graphcomp


class Checks(nn.Module):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("NaN")
        return x + 1


class Prints(nn.Module):
    def forward(self, x):
        print("here")
        return x * 2


class Model(nn.Module):
    def __init__(self, walk):
        super().__init__()
        self.blocks = nn.ModuleList([Checks(), nn.ReLU(), Prints()])
        self.named = nn.ModuleDict(zip("abc", self.blocks, strict=True))
        self.sequence = nn.Sequential(*self.blocks)
        self.walk = walk

    def forward(self, x):
        for block in self.walk(self):
            x = block[-1](x) if isinstance(block, tuple) else block(x)
            torch._dynamo.graph_break()
        return x / x.sum().item()


WALKS = {
    "ModuleList": lambda model: model.blocks,
    "enumerate a slice": lambda model: enumerate(model.blocks[:3]),
    "zip": lambda model: zip(itertools.count(), model.sequence),
    "map": lambda model: map(lambda name: model.named[name], "abc"),  # noqa: C417
    "items": lambda model: model.named.items(),
    "inside Sequential": lambda model: [model.sequence],
}
IN_BLOCKS = ["if x.isnan().any():", 'print("here")']


def lines(model):
    report = graphcomp.explain(model, (torch.ones(3, 4),))
    assert "may hide" not in str(report) and "stopped early" not in str(report), str(report)
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize("walk", WALKS)
def test_every_site_is_listed_however_the_blocks_are_walked(walk):
    assert lines(Model(WALKS[walk])) == [
        *IN_BLOCKS,
        "torch._dynamo.graph_break()",
        "return x / x.sum().item()",
    ]


class Nested(Model):
    def forward(self, x):
        for block in self.named.values():
            for index in range(2):
                x = block(x) + index
        return x[x > 0]


def test_loops_can_nest():
    assert lines(Nested(None)) == [*IN_BLOCKS, "return x[x > 0]"]


class Endless(Model):
    def forward(self, x):
        for index, block in zip(itertools.count(), itertools.repeat(self.blocks[0])):
            x = block(x)
            if index == 1:
                break
        return x


def test_a_loop_that_cannot_be_resumed_says_so_at_the_real_break():
    (finding,) = graphcomp.explain(Endless(None), (torch.ones(3, 4),)).findings
    assert finding.code == IN_BLOCKS[0] and "may hide more findings" in finding.cause
