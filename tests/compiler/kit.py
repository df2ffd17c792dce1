"""Small models and ops. On a GPU the tests that use them record real CUDA graphs."""

from copy import deepcopy

import torch
from torch import Tensor, nn

import graphcomp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 8
seen = []  # the token count of each call of an op


@graphcomp.split_op("kit::running_sum", mutates=["out"])
def running_sum(x: Tensor, out: Tensor, layer: int) -> None:
    """Mixes tokens, so it would notice padding."""
    seen.append(len(x))
    out.copy_(x.cumsum(0) + x.mean(0) + layer)


@graphcomp.split_op("kit::shift", mutates=["out"], capturable=True)
def shift(x: Tensor, out: Tensor, layer: int) -> None:
    torch.add(x.sin(), layer, out=out)


def through(op, x, layer=0):
    out = torch.empty_like(x)
    op(x, out, layer)
    return out


class Block(nn.Module):
    def __init__(self, op, index, bias=True):
        super().__init__()
        self.op, self.index, self.scale = op, index, 1
        self.norm, self.drop = nn.RMSNorm(WIDTH), nn.Dropout(1.0)
        self.up, self.down = nn.Linear(WIDTH, WIDTH, bias), nn.Linear(WIDTH, WIDTH, bias)

    def forward(self, x):
        return x + self.scale * self.drop(
            self.down(through(self.op, self.up(self.norm(x)), self.index).tanh())
        )


class Stack(nn.Module):
    def __init__(self, op=shift, layers=2, bias=True):
        super().__init__()
        self.embedding = nn.Embedding(50, WIDTH)
        self.blocks = nn.ModuleList(Block(op, index, bias) for index in range(layers))
        self.to(DEVICE).eval()

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return x


def ids(tokens):
    return torch.randint(50, (tokens,), device=DEVICE)


def rows(tokens, width=WIDTH):
    return torch.randn(tokens, width, device=DEVICE)


def positions(x):
    return torch.arange(x.shape[0], device=x.device)


def graphed(target, **options):
    """Compiled with graphs, and without Inductor unless asked: most faults have nothing to do with it."""
    return graphcomp.compile(
        target, **{"compiler": "eager", "mode": "piecewise", "capture_sizes": (4, 8)} | options
    )


def twins(model=None, **options):
    model = (Stack() if model is None else model).to(DEVICE)
    return graphed(deepcopy(model), **options), model


def assert_same(compiled, eager, *args, calls=3, **kwargs):
    """Three calls rehearse, record and replay."""
    for _ in range(calls):
        torch.testing.assert_close(compiled(*args, **kwargs), eager(*args, **kwargs), rtol=1e-4, atol=1e-4)


def assert_function(function, *calls, **options):
    """Compile a function, check it on each tuple of arguments in turn, and give its counters."""
    compiled = graphed(function, **options)
    for args in calls:
        assert_same(compiled, function, *args)
    return graphcomp.stats(compiled)
