"""The public names, and what compiling leaves as it was."""

import asyncio
import copy
import functools
import inspect
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch import Tensor, nn

import graphcomp
from graphcomp import GraphcompError
from tests.compiler.kit import DEVICE, Stack, assert_same, graphed, ids, rows, running_sum, seen, twins


@graphcomp.compile(compiler="eager")
class Decorated(nn.Module):
    """Its own words."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, device=DEVICE)

    def forward(self, x: Tensor, scale: float = 2.0) -> Tensor:
        return self.linear(x) * scale


def test_a_decorated_class_keeps_its_type_signature_and_state_dict():
    model = Decorated()
    model(rows(3))

    assert type(model) is Decorated and Decorated.__doc__ == "Its own words."
    assert list(inspect.signature(model.forward).parameters) == ["x", "scale"]
    assert list(model.state_dict()) == ["linear.weight", "linear.bias"]
    assert graphcomp.stats(model).traces == 1


def test_a_subclass_may_call_the_compiled_forward():
    class Child(Decorated):
        def forward(self, x):
            return super().forward(x) + 1

    model, x = Child(), rows(3)
    torch.testing.assert_close(model(x), model.linear(x) * 2 + 1)
    assert graphcomp.stats(model).traces == 1


@pytest.mark.parametrize("make", [Decorated, lambda: graphed(nn.Sequential(nn.Linear(8, 8, device=DEVICE)))])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_compiled_and_uses_its_own_weights(make, duplicate):
    model, x = make(), rows(3)
    before = [model(x) for _ in range(3)][-1]
    other = duplicate(model)
    for weight in other.parameters():
        weight.zero_()

    assert not other(x).any()
    assert graphcomp.stats(other).pieces == 1
    torch.testing.assert_close(model(x), before)


class Scaled(nn.Module):
    scale = 1

    def forward(self, x):
        return x * self.scale


def by_hand(module):
    """As `nn.DataParallel` copies one, and many a `__copy__`."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


@pytest.mark.parametrize(
    "duplicate", [copy.copy, by_hand, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_shallow_copy_runs_itself_and_so_does_a_copy_of_it(duplicate):
    model, x = graphed(Scaled()), rows(3)
    twin = copy.copy(model)
    twin.scale = 3
    third = duplicate(twin)
    assert third.scale == 3
    third.scale = 5
    for each, scale in ((model, 1), (twin, 3), (third, 5)):
        torch.testing.assert_close(each(x), x * scale)
        assert graphcomp.stats(each).pieces == 1


def test_a_copy_by_hand_runs_itself_under_a_hook_in_a_trace_and_when_compiled_again():
    model, x = graphed(Scaled()), rows(3)
    hooked, inner, again = twins = [by_hand(model) for _ in range(3)]
    for twin in twins:
        twin.scale = 3
    with hooked.register_forward_hook(lambda *_: None):
        torch.testing.assert_close(hooked(x), x * 3)
    torch.testing.assert_close(graphed(nn.Sequential(inner))(x), x * 3)
    torch.testing.assert_close(graphed(again).forward(x), x * 3)


def test_a_module_that_borrows_a_compiled_forward_runs_its_owner():
    owner, borrower, x = graphed(Scaled()), graphed(Scaled()), rows(3)
    owner.scale, borrower.forward = 3, owner.forward

    for each in (borrower, copy.copy(borrower)):
        torch.testing.assert_close(each(x), x * 3)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, device=DEVICE)

    def forward(self, x):
        return self.linear(x)


@pytest.mark.parametrize(
    "part", [lambda model: model.forward, lambda model: functools.partial(Parts.forward, model)]
)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_compiled_method_is_copied_with_its_module(part, duplicate):
    model, x = Parts(), rows(3)
    model.forward = graphed(part(model))
    before = [model(x) for _ in range(3)][-1]
    other = duplicate(model)
    for weight in other.parameters():
        weight.zero_()

    assert not any(other(x).any() for _ in range(3))
    assert graphcomp.stats(other.forward).graphs == 1
    torch.testing.assert_close(model(x), before)


def test_a_compiled_method_keeps_its_signature_joins_a_trace_and_may_be_compiled_again():
    model = Parts()
    method = graphcomp.compile(graphed(model.forward), capture_sizes=(16,))
    assert (method.__name__, list(inspect.signature(method).parameters)) == ("forward", ["x"])
    for traces in (1, 0):
        assert_same(outer := graphed(lambda x: method(x), strict=True), model, rows(3))
        assert (graphcomp.stats(outer).traces, graphcomp.stats(method).traces) == (traces, 0)
    assert_same(method, model, rows(9))
    assert graphcomp.stats(method).graphs == 1


def test_a_lazy_module_gets_eagers_weights():
    model, eager = twins(nn.Sequential(nn.LazyLinear(8), nn.Tanh()))
    x = rows(3)
    for each in (model, eager):
        torch.manual_seed(0)
        each(x)
    assert_same(model, eager, x)
    assert graphcomp.stats(model).graphs == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch makes no TorchScript")
def test_torchscript_is_refused():
    scripted = torch.jit.script(nn.Linear(8, 8))
    with pytest.raises(GraphcompError, match="TorchScript"):
        graphcomp.compile(scripted)
    with pytest.raises(GraphcompError, match="Compile a Python function"):
        graphcomp.compile(scripted.forward)


def test_a_method_of_tensors_is_refused():
    with pytest.raises(GraphcompError, match="Compile a Python function"):
        graphcomp.compile(Tensor.sin)


def test_a_module_is_compiled_in_place_and_keeps_its_signature():
    model = Stack()
    assert graphcomp.compile(model) is model
    assert list(inspect.signature(model.forward).parameters) == ["ids"]


def test_compiling_again_changes_only_the_options_given():
    model = graphcomp.compile(Decorated(), mode="piecewise")
    for _ in range(3):
        model(rows(3))
    assert graphcomp.stats(model).graphs == 1


def test_keyword_and_positional_calls_share_a_trace():
    model, x = Decorated(), rows(3)
    torch.testing.assert_close(model(x, 3.0), model(scale=3.0, x=x))
    assert graphcomp.stats(model).traces == 1


def test_a_compiled_part_of_a_compiled_model_joins_its_trace():
    model, eager = twins()
    for block in model.blocks:
        graphed(block)
    assert_same(model, eager, ids(3))
    assert (graphcomp.stats(model).traces, graphcomp.stats(model.blocks[0]).traces) == (1, 0)


def test_reset_drops_everything():
    model, eager = twins()
    assert_same(model, eager, ids(3))
    graphcomp.reset(model)
    assert graphcomp.stats(model).graphs == 0
    assert_same(model, eager, ids(3))
    assert graphcomp.stats(model).graphs == 1


def test_the_environment_can_turn_it_all_off(monkeypatch):
    monkeypatch.setenv("GRAPHCOMP_DISABLE", "1")
    model, eager = twins(Stack(running_sum))
    seen.clear()
    assert_same(model, eager, ids(3))
    assert graphcomp.stats(model).traces == graphcomp.stats(model).graphs == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mod": "full"}, "Did you mean 'mode'"),
        ({"mode": "fast"}, "'auto', 'full', 'piecewise', 'none'"),
        ({"capture_sizes": (4, 0)}, "positive token counts"),
        ({"split_ops": "lib::op"}, "a list of names"),
        ({"passes": [3]}, "functions"),
        ({"dynamic": {"ids": "tokens"}}, "dynamic must look like"),
        ({"dynamic": {"input_ids": 0}}, "the arguments are ids"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    with pytest.raises(GraphcompError, match=words):
        graphcomp.compile(Stack(), **options)


def test_misuse_is_named():
    with pytest.raises(GraphcompError, match="module class, a module or a function"):
        graphcomp.compile(3)
    with pytest.raises(GraphcompError, match="not a compiled"):
        graphcomp.stats(Stack())
    with pytest.raises(GraphcompError, match="tuple of arguments"):
        graphcomp.warmup(graphed(Stack()), ids(3))
    with pytest.raises(GraphcompError, match="dimension 1 of ids"):
        graphed(Stack(), dynamic={"ids": 1})(ids(3))
    with pytest.raises(GraphcompError, match="dimension 0 of b"):
        graphed(lambda a, b: a + b, dynamic={"a": 0, "b": 0})(rows(3), rows(1))


def test_a_split_op_needs_a_name_types_and_a_fake():
    def double(x: Tensor) -> Tensor:
        return 2 * x

    with pytest.raises(GraphcompError, match="name like"):
        graphcomp.split_op("double")
    with pytest.raises(GraphcompError, match="Pass fake="):
        graphcomp.split_op("api::double")(double)
    with pytest.raises(GraphcompError, match="signature"):
        graphcomp.split_op("api::untyped")(lambda x: None)


def test_contexts_nest_and_belong_to_their_task():
    async def task(value):
        with graphcomp.forward_context(value=value):
            await asyncio.sleep(0)
            context = graphcomp.get_forward_context()
            return context.value, context.outer

    async def both():
        return await asyncio.gather(task(1), task(2))

    with graphcomp.forward_context(value=0, outer="kept"):
        assert asyncio.run(both()) == [(1, "kept"), (2, "kept")]
        assert graphcomp.get_forward_context().value == 0
    assert graphcomp.get_forward_context(required=False) is None
    with pytest.raises(GraphcompError, match="no forward context"):
        graphcomp.get_forward_context()


def test_importing_is_light():
    script = (
        "import sys, torch, graphcomp\n"
        "assert not torch.cuda.is_initialized()\n"
        "assert not {'transformers', 'torch._dynamo', 'triton', 'sympy', 'depyf', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compiling_changes_no_global_setting_and_marks_no_tensor():
    import torch._dynamo
    import torch._inductor.config
    import torch.fx.experimental._config

    def settings():
        configs = (torch._dynamo.config, torch._inductor.config, torch.fx.experimental._config)
        return [config.get_config_copy() for config in configs], torch.get_rng_state().tolist()

    model, x = graphed(Stack(layers=1), compiler="inductor"), ids(3)
    before = settings()
    model(x)
    assert settings() == before
    assert not vars(x)


@pytest.mark.filterwarnings("ignore:.*compiled in parts")
def test_overlapping_calls_with_graph_breaks_change_no_global_setting():
    gates = {}

    @torch.compiler.disable
    def wait():
        if gate := gates.get(threading.current_thread()):
            gate.wait(60)  # until the call is seen to be here
            gate.wait(60)  # until it is let go

    def function(x):
        x = x + 1
        wait()
        return x * 2

    compiled, before = graphed(function), torch._dynamo.config.get_config_copy()
    for _ in range(3):
        compiled(rows(3))
    for _ in range(2):
        thread = threading.Thread(target=compiled, args=(rows(3),))
        gates[thread] = threading.Barrier(2)
        thread.start()
        gates[thread].wait(60)
    for thread, gate in gates.items():  # the first to enter is the first to leave
        gate.wait(60)
        thread.join()
    assert torch._dynamo.config.get_config_copy() == before
