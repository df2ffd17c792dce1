"""Whatever changes after the first call is honoured."""

import gc
import os
import weakref
from unittest import mock

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import graphcomp
from graphcomp._compile.backend import backend
from tests.compiler import kit
from tests.compiler.kit import DEVICE, Block, Stack, assert_same, graphed, ids, rows, shift, twins

SCALE = 1
SETTINGS = {"offsets": [0.0]}


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.low_rank = base, nn.Parameter(torch.full((8, 8), 0.1, device=DEVICE))

    def forward(self, x):
        return self.base(x) + x @ self.low_rank


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def ones():
    return torch.ones(8, 8, device=DEVICE)


CHANGES = {
    "an attribute": lambda model: setattr(model.blocks[1], "scale", 2),
    "an attribute's type": lambda model: setattr(model.blocks[1], "scale", torch.tensor(3.0, device=DEVICE)),
    "a split op's argument": lambda model: setattr(model.blocks[0], "index", 5),
    "train()": lambda model: model.train(),
    "a hook": lambda model: model.blocks[0].up.register_forward_hook(lambda module, args, out: out * 3),
    "a pre-hook": lambda model: model.blocks[1].register_forward_pre_hook(lambda module, args: args[0] + 1),
    "a hook on the model": lambda model: model.register_forward_hook(lambda module, args, out: -out),
    "an adapter": lambda model: setattr(model.blocks[0], "up", Adapter(model.blocks[0].up)),
    "one more layer": lambda model: model.blocks.append(model.blocks[0]),
    "one layer fewer": lambda model: model.blocks.pop(0),
    "an instance's forward": lambda model: setattr(model.blocks[0].down, "forward", torch.cos),
    "a parametrization": lambda model: parametrize.register_parametrization(
        model.blocks[0].up, "weight", Doubled()
    ),
    "a new parameter": lambda model: setattr(model.blocks[0].up, "weight", nn.Parameter(ones())),
    "new data": lambda model: setattr(model.blocks[0].up.weight, "data", ones()),
    "the same data, transposed": lambda model: model.blocks[0].up.weight.t_(),
    "no bias": lambda model: setattr(model.blocks[0].up, "bias", None),
    "tied weights": lambda model: setattr(model.blocks[0].up, "weight", model.blocks[1].down.weight),
    "the dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("compiler", ["eager", None])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_is_honoured(name, compiler):
    model, eager = twins(mode="full", compiler=compiler)
    x = ids(3)
    assert_same(model, eager, x)
    before = eager(x)
    for each in (model, eager):
        CHANGES[name](each)

    assert not torch.equal(eager(x).double(), before.double())
    assert_same(model, eager, x)


def test_a_removed_hook_stops_and_needs_no_new_trace():
    model, eager = twins()
    assert_same(model, eager, ids(3))
    handle = model.blocks[0].register_forward_hook(lambda module, args, out: out * 0)
    model(ids(3))
    handle.remove()
    assert_same(model, eager, ids(3))
    assert graphcomp.stats(model).traces == 2


def test_a_patched_class_and_a_global_hook_are_honoured():
    model, eager = twins()
    assert_same(model, eager, ids(3))
    with mock.patch.object(Block, "forward", lambda self, x: x + 1):
        assert_same(model, eager, ids(3))
    with mock.patch.object(kit, "through", lambda op, x, layer: x):
        assert_same(model, eager, ids(3))
    halving = torch.nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 0.5)
    with halving, pytest.warns(graphcomp.GraphcompWarning, match="global module hook"):
        assert_same(model, eager, ids(3))
    assert_same(model, eager, ids(3))


def test_globals_closures_and_defaults_are_followed(monkeypatch):
    power = 1

    def helper(x, shift=0):
        return x + shift

    def function(x):
        return helper(x.abs() ** power) * SCALE + sum(SETTINGS["offsets"])

    compiled, x = graphed(function), rows(3)
    assert_same(compiled, function, x)
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert_same(compiled, function, x)
    monkeypatch.setitem(SETTINGS, "offsets", [0.0])
    assert_same(compiled, function, x)
    SETTINGS["offsets"].append(1.0)
    assert_same(compiled, function, x)
    power = 2
    assert_same(compiled, function, x)
    helper.__defaults__ = (7,)
    assert_same(compiled, function, x)
    assert "SCALE was 1, and is now 5" in graphcomp.stats(compiled).retraces[0]


def test_context_fields_read_in_traced_code_are_followed():
    def function(x):
        context = graphcomp.get_forward_context()
        return x * context.scale + context.bias + getattr(context, "extra", 0)

    compiled = graphed(function)
    for tokens, fields in (
        (3, {}),
        (2, {}),
        (4, {}),
        (3, {"scale": 2}),
        (3, {"extra": 1}),
        (3, {"unread": 1}),
    ):
        with graphcomp.forward_context(**{"scale": 1, "bias": rows(tokens)} | fields):
            assert_same(compiled, function, rows(tokens))
    assert (graphcomp.stats(compiled).traces, graphcomp.stats(compiled).graphs) == (3, 3)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_update_in_place_needs_no_recapture(frozen, mode):
    model, _ = twins(mode=mode, frozen=frozen)
    for _ in range(3):
        model(ids(3))
    trained = Stack()
    model.load_state_dict(trained.state_dict())

    assert_same(model, trained, ids(3))
    assert (graphcomp.stats(model).traces, graphcomp.stats(model).graphs) == (1, 1)


def test_a_replaced_weight_is_recaptured_but_not_retraced_and_is_freed():
    model, eager = twins()
    assert_same(model, eager, ids(3))
    old = weakref.ref(model.blocks[0].up.weight.untyped_storage())
    for each in (model, eager):
        each.blocks[0].up.weight = nn.Parameter(ones())

    assert_same(model, eager, ids(3))
    gc.collect()
    assert (graphcomp.stats(model).traces, graphcomp.stats(model).graphs, old()) == (1, 2, None)


@pytest.mark.filterwarnings("ignore:.*compiled in parts")
@pytest.mark.parametrize("path", ["traced", "frozen", "untraced", "graph break", "backend"])
def test_an_op_that_is_registered_again_is_the_one_that_runs(path):
    def register(factor):
        @graphcomp.split_op("changes::scale", mutates=["out"])
        def scale(x: torch.Tensor, out: torch.Tensor, layer: int) -> None:
            out.copy_(x * factor)

        return scale

    op, x = register(1), rows(3)

    def function(x):
        if path == "graph break":
            torch._dynamo.graph_break()
        return kit.through(op, x + 1) - 1

    if path == "backend":
        compiled = torch.compile(function, backend=backend, options={"compiler": "eager"})
    else:
        options = {"untraced": {"compiler": None, "padding": "never"}, "frozen": {"frozen": True}}
        compiled = graphed(function, **options.get(path, {}))
    for factor in (1, 2, 3):
        for each in (compiled, function):
            assert_same(each, lambda x, factor=factor: (x + 1) * factor - 1, x)
        newer = register(factor + 1)
        op = newer if factor == 2 else op  # the first time, the caller keeps the older function


def test_one_graph_spans_compiled_callables_and_follows_their_changes():
    (body, eager_body), (head, eager_head) = twins(Stack(shift)), twins(nn.Linear(8, 8))
    step = graphed(lambda x: head(body(x)).cos(), compiler=None, mode="full", padding="assume")

    def eager(x):
        return eager_head(eager_body(x)).cos()

    assert_same(step, eager, ids(3), calls=4)
    assert_same(step, eager, ids(2))
    assert (graphcomp.stats(step).graphs, graphcomp.stats(body).graphs, graphcomp.stats(body).traces) == (
        1,
        0,
        1,
    )
    for change in ("an attribute", "a new parameter", "a hook on the model"):
        for each in (body, eager_body):
            CHANGES[change](each)
        assert_same(step, eager, ids(3), calls=4)


class Base:
    factor = 2


def test_what_was_inherited_or_absent_may_appear(monkeypatch):
    class Settings(Base):
        pass

    class Linear(nn.Linear):
        pass

    settings, linear, x = Settings(), Linear(8, 8, device=DEVICE), rows(3)

    def function(x):
        return linear(x) * settings.factor + len(os.getenv("GRAPHCOMP_TEST_FLAG", ""))

    compiled = graphed(function)
    for change in (
        lambda: None,
        lambda: setattr(Settings, "factor", 9),
        lambda: object.__setattr__(linear, "weight", ones()),
        lambda: setattr(Linear, "__call__", lambda self, x: -x),
        lambda: monkeypatch.setenv("GRAPHCOMP_TEST_FLAG", "on"),
    ):
        change()
        assert_same(compiled, function, x)


def test_an_unset_variable_is_followed_through_a_helper(monkeypatch):
    name = "GRAPHCOMP_TEST_OTHER"

    def flag(name):
        return os.getenv(name, "0") == "1"

    def function(x):
        return x + flag("GRAPHCOMP_TEST_FLAG") + 2 * flag(name)

    compiled = graphed(function)
    for variable in ("GRAPHCOMP_TEST_FLAG", name):
        assert_same(compiled, function, rows(3))
        monkeypatch.setenv(variable, "1")
    assert_same(compiled, function, rows(3))


def test_code_that_asks_about_its_tensors_gets_todays_answers():
    class Curious(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = ones(), ones()

        def forward(self, x, y):
            facts = (self.a is self.b, x is y, self.a.requires_grad, isinstance(self.b, nn.Parameter))
            return x + y + sum(2**place for place, fact in enumerate(facts) if fact)

    (model, eager), x = twins(Curious()), rows(3)
    for change in (
        lambda each: None,
        lambda each: setattr(each, "b", each.a),
        lambda each: each.a.requires_grad_(),
        lambda each: setattr(each, "b", nn.Parameter(ones())),
    ):
        for each in (model, eager):
            change(each)
        assert_same(model, eager, x, x.clone())
        assert_same(model, eager, x, x)


def test_a_numpy_scalar_is_a_number_like_any_other():
    model, eager = twins(strict=True)
    for scale in (numpy.sqrt(8), numpy.float32(3)):
        model.blocks[0].scale = eager.blocks[0].scale = scale
        assert_same(model, eager, ids(3))


def test_the_forward_of_a_compiled_instances_own_class_may_be_patched():
    model, eager = twins()
    assert_same(model, eager, ids(3))
    with mock.patch.object(Stack, "forward", lambda self, ids: self.embedding(ids)):
        assert_same(model, eager, ids(3))
    assert_same(model, eager, ids(3))


def scaled(x, by=2):
    return x * by


class Negated(nn.Tanh):
    def forward(self, x):
        return -x


LATE_CHANGES = {
    "a first submodule": lambda model, _: model.extras.append(nn.Tanh()),
    "a class": lambda model, _: setattr(model.activation, "__class__", Negated),
    "a weight's dtype": lambda model, _: model.double(),
    "a default": lambda _, monkeypatch: monkeypatch.setattr(scaled, "__defaults__", (3,)),
}


@pytest.mark.parametrize("name", LATE_CHANGES)
def test_a_change_deep_in_a_module_is_seen_after_a_break(name, monkeypatch):
    model = nn.Module()
    model.extras, model.activation, model.norm = nn.ModuleList(), nn.Tanh(), nn.RMSNorm(8)

    def function(x):
        torch._dynamo.graph_break()
        for layer in (*model.extras, model.activation):
            x = layer(x)
        return scaled(x) * model.norm.weight.dtype.itemsize

    torch._dynamo.reset()  # or the cases add up to Dynamo's limit on traces, and run eagerly
    with pytest.warns(graphcomp.GraphcompWarning):
        assert_same(compiled := graphed(function), function, rows(3))
    LATE_CHANGES[name](model, monkeypatch)
    assert_same(compiled, function, rows(3))


def test_a_retrace_names_its_argument():
    def function(x, scale, *rest, offset=0):
        return x * scale * rest[0] + offset

    compiled = graphed(function)
    x = rows(3)
    for scale, extra, offset in [(1, 1, 1), (2, 1, 1), (2, 3, 1), (2, 3, 4)]:
        compiled(x, scale, extra, offset=offset)
    compiled(x.double(), 2, 3, offset=4)
    subjects = [reason.partition(" was ")[0] for reason in graphcomp.stats(compiled).retraces]
    assert subjects == ["scale", "rest[0]", "offset", "x.dtype"]
    compiled(rows(3, 5).double(), 2, 3, offset=4)
    assert "are now x [3, 5]" in graphcomp.stats(compiled).retraces[-1]
