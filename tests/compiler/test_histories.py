"""Random models, put through random histories, always give what an eager twin gives.

`HISTORY_STEPS=20000` makes a longer run, with new random choices each time.
"""

import itertools
import os
from collections import Counter
from copy import deepcopy

import hypothesis
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from torch import Tensor, nn

import graphcomp
from tests.compiler.kit import DEVICE, positions, running_sum, shift, through

WIDTH = 64  # the least that fuses

# Models that mix tokens do fall back. A failure to trace or compile them would be a finding.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(padding could change|is not capturable|has been traced 16)"
)


@graphcomp.split_op("histories::one", fake=lambda x: torch.empty_like(x))
def one(x: Tensor) -> Tensor:
    return x.flip(0) + graphcomp.get_forward_context().offset


@graphcomp.split_op("histories::two", fake=lambda x: (torch.empty_like(x), x.new_empty(x.shape[1])))
def two(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.roll(1, 0), x.mean(0)


@graphcomp.split_op("histories::many", fake=lambda xs, n: [torch.empty_like(x) for x in xs])
def many(xs: list[Tensor], n: int) -> list[Tensor]:
    return [x / n for x in xs]


@graphcomp.split_op("histories::inside", fake=lambda x: torch.empty_like(x), capturable=True)
def inside(x: Tensor) -> Tensor:
    context = graphcomp.get_forward_context()
    return x.cos() * context.table + context.offset


def counted(self, x):
    self.count += 1
    return x + self.count.sin()


def sliced(self, x):
    """Equal stretches, each with its own slice of one tensor."""
    gate, *slices = torch.cat([x.tanh(), x.sin(), x.cos()], 1).chunk(3, 1)
    for each in slices:
        x = sum(many([x * gate, each.view(-1, WIDTH)], 2))
    return x


def written_through_a_view(self, x):
    y = x.tanh()
    left, right = y.chunk(2, 1)
    running_sum(left, right, self.scale)
    return y * 0.1


@graphcomp.split_op("histories::halves", mutates=["left", "right"])
def halves(left: Tensor, right: Tensor) -> None:
    left.view(-1, left.shape[-1]).add_(right.mean())
    right.mul_(left)


def tokens_inside(self, x):
    y = torch.stack([x.sin(), x.cos()])
    halves(*y.chunk(2, 2))
    return y.sum(0)


LAYERS = {
    "linear": lambda self, x: self.linear(x) * self.scale,
    "norm": lambda self, x: nn.functional.layer_norm(x, (WIDTH,)) + self.scale,
    "norm and linear": lambda self, x: (
        self.linear(nn.functional.rms_norm(x, (WIDTH,), eps=1e-5)) * self.scale
    ),
    "linear and residual": lambda self, x: x + self.linear(x),
    "dropout": lambda self, x: x + nn.functional.dropout(x, 1.0, self.training),
    "branch on size": lambda self, x: x.sin() if x.shape[0] > 5 else x.cos(),
    "context": lambda self, x: x * graphcomp.get_forward_context().table,
    "mean": lambda self, x: x - x.mean(0) * self.scale,
    "count": lambda self, x: x / x.shape[0],
    "learned positions": lambda self, x: x + self.linear.weight[positions(x).clamp(max=WIDTH - 1)],
    "buffer": counted,
    "in place": lambda self, x: x.mul_(0.5),
    "op with no result": lambda self, x: through(running_sum, x, self.scale) * 0.1,
    "op with one result": lambda self, x: one(x),
    "op with two results": lambda self, x: sum(two(x)),
    "op with a list": lambda self, x: sum(many([x, x.tanh()], x.shape[0])),
    "op with slices": sliced,
    "op that writes a view": written_through_a_view,
    "op with tokens inside": tokens_inside,
    "captured op": lambda self, x: through(shift, x, self.scale),
    "captured op with context": lambda self, x: inside(x),
}
FUSING = ["norm and linear", "linear and residual"]


class Layer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.body, self.scale, self.linear = LAYERS[name], 1, nn.Linear(WIDTH, WIDTH)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.body(self, x)


class Model(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, names))

    def forward(self, x, extra=None):
        for layer in self.layers:
            x = layer(x)
        return x + (0 if extra is None else extra)


PLACES = st.integers(0, 4)
SEEDS = st.integers(0, 1000)


class History(RuleBasedStateMachine):
    dtype, capture_sizes = torch.float64, (2, 4, 8)

    def __init__(self, totals):
        super().__init__()
        self.totals = totals

    @initialize(
        names=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=5),
        mode=st.sampled_from(["piecewise", "full", "auto"]),
        compiler=st.sampled_from(["eager"] * 11 + ["inductor"]),
        seed=SEEDS,
    )
    def start(self, names, mode, compiler, seed):
        self.build(names, mode, compiler, seed)

    def build(self, names, mode, compiler, seed):
        torch.manual_seed(seed)
        self.eager = Model(names).to(DEVICE, self.dtype).eval()
        self.model = graphcomp.compile(
            deepcopy(self.eager), mode=mode, compiler=compiler, capture_sizes=self.capture_sizes
        )
        self.fields = {"offset": 0, "table": self.random(seed, WIDTH)}
        self.hooks, self.results = [], []
        self.has_graphs = mode != "auto" or DEVICE == "cuda"

    def random(self, seed, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, self.dtype)

    def twins(self, place):
        return [model.layers[place % len(model.layers)] for model in (self.model, self.eager)]

    @rule(
        tokens=st.integers(0, 11),
        seed=SEEDS,
        with_extra=st.booleans(),
        inference=st.booleans(),
        times=st.integers(1, 3),
    )
    def call(self, tokens, seed, with_extra, inference, times):
        before = graphcomp.stats(self.model).replays
        for time in range(times):
            with torch.inference_mode(inference), torch.no_grad(), graphcomp.forward_context(**self.fields):
                ours, extra = (
                    self.random(seed + time, tokens, WIDTH),
                    self.random(seed, tokens, WIDTH) if with_extra else None,
                )
                theirs = ours.clone()
                self.results.append((self.model(ours, extra), self.eager(theirs, extra)))
            torch.testing.assert_close(ours, theirs)
        self.totals["replays"] += graphcomp.stats(self.model).replays - before

    @rule(tokens=st.integers(1, 8), seed=SEEDS)
    def call_until_replayed(self, tokens, seed):
        before = graphcomp.stats(self.model)
        self.call(tokens, seed, with_extra=False, inference=True, times=3)
        after = graphcomp.stats(self.model)
        if self.has_graphs and after.fallbacks == before.fallbacks:
            assert after.replays > before.replays

    @rule(place=PLACES, scale=st.integers(1, 2))
    def change_an_attribute(self, place, scale):
        for layer in self.twins(place):
            layer.scale = scale

    @rule(place=PLACES, seed=SEEDS, how=st.sampled_from(["in place", "data", "parameter", "buffer"]))
    def change_a_weight(self, place, seed, how):
        for layer in self.twins(place):
            weight = self.random(seed, WIDTH, WIDTH) / WIDTH**0.5
            if how == "in place":
                layer.linear.weight.data.copy_(weight)
            elif how == "data":
                layer.linear.weight.data = weight
            elif how == "parameter":
                layer.linear.weight = nn.Parameter(weight)
            else:
                layer.count = weight[0, 0].clone()

    @rule(place=PLACES)
    def toggle_a_hook(self, place):
        for handle in self.hooks:
            handle.remove()
        self.hooks = [] if self.hooks else [each.register_forward_hook(halve) for each in self.twins(place)]

    @rule(training=st.booleans())
    def set_training(self, training):
        self.model.train(training)
        self.eager.train(training)

    @rule(seed=SEEDS, how=st.sampled_from(["offset", "table", "in place"]))
    def change_the_context(self, seed, how):
        if how == "in place":
            self.fields["table"].copy_(self.random(seed, WIDTH))
        else:
            self.fields[how] = seed % 2 if how == "offset" else self.random(seed, WIDTH)

    @rule(choice=st.integers(0, 5), seed=SEEDS)
    def reset_or_warm_up(self, choice, seed):
        if choice == 0:
            graphcomp.reset(self.model)
        elif choice == 1:
            with graphcomp.forward_context(**self.fields):
                graphcomp.warmup(self.model, (self.random(seed, 3, WIDTH), None))

    @invariant()
    def every_result_and_buffer_is_eagers(self):
        self.totals["steps"] += 1
        for ours, theirs in self.results[-6:]:  # the earlier ones too, which a replay could have overwritten
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        torch.testing.assert_close(list(self.model.buffers()), list(self.eager.buffers()))


class FusedHistory(History):
    """Short models, which round little in float32. A call of one token is fused, and a longer one is not."""

    dtype, capture_sizes = torch.float32, (1, 8)

    @initialize(
        names=st.lists(st.sampled_from(FUSING), min_size=2, max_size=2),
        op=st.sampled_from(["op with one result", "captured op with context"]),
        mode=st.sampled_from(["piecewise", "full"]),
        seed=SEEDS,
    )
    def start(self, names, op, mode, seed):
        self.build([names[0], op, names[1]], mode, "inductor", seed)
        self.decode(seed)

    @rule(seed=SEEDS)
    def decode(self, seed):
        before = graphcomp.stats(self.model)
        self.call_until_replayed(1, seed)
        after = graphcomp.stats(self.model)
        assert after.fused or after.fallbacks > before.fallbacks
        self.totals["fused replays"] += after.replays - before.replays


def halve(module, args, output):
    return output * 0.5


def run_histories(machine, count, length, counted, least):
    """Hypothesis's draws change with the loaded modules, so too few replays earn another round."""
    totals, wanted = Counter(), int(os.environ.get("HISTORY_STEPS", 0))
    chosen = settings(max_examples=count, stateful_step_count=length, derandomize=False)
    for turn in itertools.count():
        factory = hypothesis.seed(None if wanted else turn)(lambda: machine(totals))
        run_state_machine_as_test(factory, settings=chosen)
        if totals["steps"] > wanted and (totals[counted] >= least or turn >= 3):
            break
    print(dict(totals))
    assert totals[counted] >= least


@pytest.mark.slow
def test_random_histories_match_an_eager_twin():
    run_histories(History, 10, 40, "replays", 50)


@pytest.mark.slow
def test_random_histories_of_fused_models_match_an_eager_twin():
    run_histories(FusedHistory, 3, 40, "fused replays", 10)
