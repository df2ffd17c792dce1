"""What a trace depends on though Dynamo leaves no guard for it: aliases, stores, order and absence."""

import argparse
import os
import random
import threading
import types
from collections import OrderedDict

import pytest
import torch
from torch import Tensor, nn

import graphcomp
from graphcomp import GraphcompWarning, forward_context, get_forward_context
from tests.compiler.kit import DEVICE, WIDTH, Stack, assert_same, graphed, ids, rows, through, twins


class Settings:
    def __init__(self, **fields):
        vars(self).update(fields)


TABLE = torch.ones(WIDTH, device=DEVICE)
DEFAULT = Settings(scale=2)
STATE = Settings(scale=1, items={"scale": 1}, stack=[1])
last = None


@graphcomp.split_op("reads::scaled", mutates=["out"])
def scaled(x: Tensor, out: Tensor, layer: int) -> None:
    context = get_forward_context(required=False)
    scale = STATE.scale * STATE.items["scale"] * STATE.stack[-1]
    out.copy_(x * scale + (context.layer if context else 0))


def linear():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH)).to(DEVICE)


def times(scale):
    return lambda x: x * scale


def test_a_context_field_that_was_also_an_argument_can_differ_from_it():
    def forward(x, positions):
        return x + positions[:, None] + 100 * get_forward_context().slots[:, None]

    compiled, positions = graphed(forward, strict=True), torch.arange(3, device=DEVICE)
    for slots in (positions, positions + 16, positions):
        with forward_context(slots=slots):
            assert_same(compiled, forward, rows(3), positions)


def test_a_global_that_was_also_an_argument_can_differ_from_it():
    for function in (lambda x, bias: x * TABLE + bias, lambda x, bias: (x + bias) * TABLE):
        compiled = graphed(function, strict=True)
        assert_same(compiled, function, rows(3), TABLE)
        assert_same(compiled, function, rows(3), TABLE + 1)


def test_a_model_built_with_the_default_settings_does_not_stand_for_another():
    class Model(nn.Module):
        def __init__(self, settings):
            super().__init__()
            self.settings = settings

        def forward(self, x):
            return x * DEFAULT.scale + self.settings.scale

    for settings, traces in ((DEFAULT, 1), (Settings(scale=5), 1), (DEFAULT, 0)):
        compiled = graphed(Model(settings), strict=True)
        assert_same(compiled, Model(settings), rows(3))
        assert graphcomp.stats(compiled).traces == traces


def test_a_closure_given_twice_does_not_stand_for_two():
    def forward(x, first, second):
        return first(x) + second(x + 1)

    compiled, double = graphed(forward, strict=True), times(2)
    for pair in ((double, double), (double, times(3)), (times(4), times(3))):
        assert_same(compiled, forward, rows(3), *pair)


@pytest.mark.parametrize("place", ["hook", "forward"])
def test_a_closure_on_two_layers_does_not_stand_for_two(place):
    def steer(vector):
        return (lambda module, args, output: output + vector) if place == "hook" else (lambda x: x + vector)

    def build(*functions):
        model = nn.Sequential(nn.Identity(), nn.Identity())
        for layer, function in zip(model, functions, strict=True):
            if place == "hook":
                layer.register_forward_hook(function)
            else:
                layer.forward = function
        return model

    shared = steer(rows(1))
    for pair in ((shared, shared), (shared, steer(rows(1)))):
        assert_same(graphed(build(*pair), strict=True), build(*pair), rows(3))


def test_a_store_of_what_is_there_is_made_once_something_else_is():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.steer = None

        def forward(self, x, reset):
            if reset:
                self.steer = None
            return x if self.steer is None else x + self.steer

    model, x = graphed(Model()), rows(3)
    model(x, True)
    model.steer = rows(1)
    with pytest.warns(GraphcompWarning, match="it changes self.steer"):
        model(x, True)
    assert model.steer is None


@pytest.mark.parametrize("kind", ["constant", "tensor", "object"])
def test_an_item_that_held_the_stored_value_gets_the_next(kind):
    def forward(x, notes, value):
        notes["last"] = value
        return x + 1

    old, new = {"constant": (1, 2), "tensor": (rows(1), rows(1)), "object": (Settings(), Settings())}[kind]
    compiled, notes = graphed(forward), {"last": old}
    compiled(rows(3), notes, old)
    with pytest.warns(GraphcompWarning, match="it changes"):
        compiled(rows(3), notes, new)
    assert notes["last"] is new


def test_a_global_and_a_cell_are_reset_though_they_needed_none_when_traced():
    global last
    cell = None

    def reset_global(x):
        global last
        last = None
        return x + 1

    def reset_cell(x):
        nonlocal cell
        cell = None
        return x + 1

    both = graphed(reset_global), graphed(reset_cell)
    for compiled in both:
        compiled(rows(3))
    last = cell = 5
    for compiled in both:
        with pytest.warns(GraphcompWarning, match="it changes"):
            compiled(rows(3))
    assert last is None and cell is None


def set_attribute(x):
    old, STATE.scale = STATE.scale, 3
    x = through(scaled, x)
    STATE.scale = old
    return x


def set_item(x):
    STATE.items["scale"] = 3
    x = through(scaled, x)
    STATE.items["scale"] = 1
    return x


def push(x):
    STATE.stack.append(3)
    x = through(scaled, x)
    STATE.stack.pop()
    return x


def count_layers(x):
    for layer in range(3):
        get_forward_context().layer = layer
        x = through(scaled, x)
    return x


def set_after_a_break(x):
    return set_attribute(x * x.sum().sign().item())


@pytest.mark.parametrize("function", [set_attribute, set_item, push, count_layers, set_after_a_break])
def test_a_split_op_sees_what_was_stored_before_it(function):
    with forward_context(layer=2), pytest.warns(GraphcompWarning) as warned:
        assert_same(graphed(function), function, rows(3), calls=4)
    assert len(warned) == 1


def test_a_store_that_is_undone_before_any_op_costs_nothing():
    def forward(x):
        old, STATE.scale = STATE.scale, 3
        x = x * STATE.scale
        STATE.scale = old
        return through(scaled, x)

    assert_same(graphed(forward, strict=True), forward, rows(3))


def test_a_stand_in_for_a_context_variable_can_be_set_around_an_op():
    variable = type("CompileableContextVar", (), {})()
    variable.value = None

    def forward(x):
        if torch.compiler.is_compiling():
            variable.value = 1
        x = through(scaled, x)
        variable.value = None
        return x

    assert_same(graphed(forward, strict=True), forward, rows(3))


def test_hooks_run_in_their_order_whatever_it_becomes():
    def hook(scale):
        return lambda module, args, output: output * scale + 1

    layers = linear()
    compiled, x = graphed(lambda x: layers(x), strict=True), rows(3)
    layers[0].register_forward_hook(hook(rows(1)))
    first = layers[0].register_forward_hook(hook(rows(1)), prepend=True)
    layers[0].register_forward_hook(lambda module, args, output: output.sin())
    assert_same(compiled, layers, x)
    layers[0]._forward_hooks.move_to_end(first.id)
    assert_same(compiled, layers, x)


def test_an_ordered_dict_with_objects_for_keys_is_read_in_its_order():
    scales = OrderedDict((kind, rows(1)) for kind in (nn.Linear, nn.SiLU))
    scales.move_to_end(nn.Linear)

    def forward(x):
        for scale in scales.values():
            x = x * scale + 1
        return x

    assert_same(graphed(forward, strict=True), forward, rows(3))


def test_a_hook_that_comes_back_with_kwargs_gets_them():
    def hook(module, args, kwargs=None):
        return None if kwargs is None else ((2 * args[0],), kwargs)

    layers = linear()
    compiled = graphed(lambda x: layers(x), strict=True)
    for with_kwargs in (False, True, False):
        with layers[0].register_forward_pre_hook(hook, with_kwargs=with_kwargs):
            assert_same(compiled, layers, rows(3))


def add_by_expert(x):
    out, chosen = torch.zeros_like(x), x.argmax(-1)
    for expert in chosen.unique().tolist():
        out[chosen == expert] += x[chosen == expert] * expert
    return out


def remember_by_size(x, known={}):  # noqa: B006
    if (len(x), x.device) not in known:
        known[len(x), x.device] = torch.arange(len(x), device=x.device)[:, None]
    return x + known[len(x), x.device]


@pytest.mark.parametrize("function", [add_by_expert, remember_by_size])
def test_code_that_dynamo_fails_on_still_runs(function):
    with pytest.warns(GraphcompWarning):
        assert_same(graphed(function), function, rows(4))


def test_a_hook_can_keep_outputs_by_module():
    layers, outputs, x = linear(), {}, rows(3)
    layers[0].register_forward_hook(lambda module, args, output: outputs.update({module: output}))
    with pytest.warns(GraphcompWarning, match="it changes"):
        torch.testing.assert_close(graphed(layers)(x), outputs[layers[0]])


def test_an_fx_module_runs():
    layers = linear()
    with pytest.warns(GraphcompWarning):
        assert_same(graphed(torch.fx.symbolic_trace(layers)), layers, rows(3))


def test_squeeze_takes_its_arguments_by_name_in_any_order():
    def forward(x):
        return torch.squeeze(dim=0, input=x + 1)

    compiled = graphed(forward, strict=True)
    for tokens in (3, 1):
        assert_same(compiled, forward, rows(tokens))


def by_except(x, owner):
    try:
        return x * owner.extra
    except AttributeError:
        return x


def by_default(x, owner):
    return x * getattr(owner, "extra", 1)


def by_namespace(x, owner):
    return x * owner.__dict__.get("extra", 1)


OWNERS = {
    "object": Settings,
    "module": nn.Module,
    "class": lambda: type("Options", (), {}),
    "python module": lambda: types.ModuleType("options"),
    "function": lambda: times(2),
}


@pytest.mark.parametrize(
    ("lookup", "kind"),
    [*((lookup, kind) for lookup in (by_except, by_default) for kind in OWNERS), (by_namespace, "object")],
)
def test_an_attribute_that_was_absent_is_found_later(lookup, kind):
    owner = OWNERS[kind]()

    def forward(x):
        return lookup(x, owner)

    compiled = graphed(forward, strict=True)
    assert_same(compiled, forward, rows(3))
    owner.extra = 3
    assert_same(compiled, forward, rows(3))


@pytest.mark.parametrize("key", ["extra", (1, 2), nn.Linear])
def test_a_key_that_was_absent_is_found_later(key):
    scales = {}

    def forward(x):
        try:
            return x * scales[key]
        except KeyError:
            return x + (torch.float16 in scales)

    compiled = graphed(forward, strict=True)
    assert_same(compiled, forward, rows(3))
    scales[key] = 3
    assert_same(compiled, forward, rows(3))


@pytest.mark.parametrize("scales", [{}, {"other": 1}])
def test_a_pattern_or_a_text_sees_the_keys_that_a_dict_gains(scales):
    def by_pattern(x):
        match scales:
            case {"extra": scale}:
                return x * scale
        return -x

    def by_text(x):
        return x * len(f"{scales}")

    functions = {function: graphed(function) for function in (by_pattern, by_text)}
    for added in ({}, {"extra": 3}):
        scales.update(added)
        for function, compiled in functions.items():
            assert_same(compiled, function, rows(3))


def test_a_namespace_can_gain_a_field():
    def forward(x, options):
        return x + ("extra" in options)

    compiled = graphed(forward, strict=True)
    for options in (argparse.Namespace(), argparse.Namespace(extra=1)):
        assert_same(compiled, forward, rows(3), options)


@pytest.mark.filterwarnings("ignore:.*compiled in parts")  # torch 2.11 cannot trace it
def test_fields_passed_as_keywords_can_grow():
    def forward(x, settings):
        return (lambda scale=1, shift=0: x * scale + shift)(**vars(settings))

    compiled = graphed(forward)
    for settings in (Settings(scale=2), Settings(scale=2, shift=1)):
        assert_same(compiled, forward, rows(3), settings)


@pytest.mark.parametrize("read", [lambda name: os.getenv(name, "0"), lambda name: os.environ.get(name, "0")])
def test_an_environment_variable_is_followed_through_a_helper(read, monkeypatch):
    def forward(x):
        return x + int(read("READS_FLAG"))

    compiled = graphed(forward, strict=True)
    assert_same(compiled, forward, rows(3))
    monkeypatch.setenv("READS_OTHER", "1")
    assert_same(compiled, forward, rows(3))
    assert graphcomp.stats(compiled).traces == 1
    for value in ("1", "2"):
        monkeypatch.setenv("READS_FLAG", value)
        assert_same(compiled, forward, rows(3))


def test_each_thread_reads_its_own_locals():
    local, x, results = threading.local(), rows(3), []
    compiled = graphed(lambda x: x * local.scale, strict=True)

    def call(scale):
        local.scale = scale
        results.append(compiled(x))

    call(2)
    thread = threading.Thread(target=call, args=(3,))
    thread.start()
    thread.join()
    torch.testing.assert_close([*results, compiled(x)], [2 * x, 3 * x, 2 * x])


def test_an_object_can_be_given_another_namespace():
    settings = Settings(scale=1)

    def forward(x):
        return x * settings.scale

    compiled = graphed(forward, strict=True)
    assert_same(compiled, forward, rows(3))
    settings.__dict__ = {"scale": 2}
    assert_same(compiled, forward, rows(3))


def test_a_failed_trace_draws_no_random_number():
    def forward(x):
        return x * random.random()

    def draws(function):
        random.seed(0)
        return [function(TABLE) for _ in range(4)]

    with pytest.warns(GraphcompWarning):
        torch.testing.assert_close(draws(graphed(forward)), draws(forward))


def test_dynamo_is_left_as_it_was_found():
    from torch._dynamo import output_graph, symbolic_convert
    from torch._dynamo.variables import builder

    def functions():
        translator = symbolic_convert.InstructionTranslatorBase
        return translator.step, output_graph.OutputGraph.create_proxy, builder.make_dupe_guard

    before = functions()
    assert_same(*twins(Stack()), ids(3))
    with pytest.warns(GraphcompWarning):
        assert_same(graphed(set_after_a_break), set_after_a_break, rows(3))
    assert functions() == before
