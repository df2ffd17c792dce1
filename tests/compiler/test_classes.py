"""What a trace takes from classes is followed, in this process and through the cache."""

import copy
import dataclasses
import enum
import sys
import types
import typing

import pytest
import torch
from torch import Tensor, nn

import graphcomp
from tests.compiler.kit import assert_same, graphed, rows

HEADER = "import dataclasses, enum, typing, torch\n"

# Each is a module with a `function`, and two texts for its blank.
EDITS = {
    "a constant": ("class C: k = {}\nfunction = lambda x: x * C.k", "2", "3"),
    "a tuple": ("class C: k = ({},)\nfunction = lambda x: x * C.k[0]", "2", "3"),
    "a list": ("class C: k = [{}]\nfunction = lambda x: x * C.k[0]", "2", "3"),
    "a set": ("class C: k = set([{}])\nfunction = lambda x: x + (2 in C.k)", "2", "3"),
    "a constructor's default": (
        "class C:\n def __init__(self, k=dict(a=[{}])): self.k = k\nfunction = lambda x: x * C().k['a'][0]",
        "2",
        "3",
    ),
    "a class that is a default": (
        "class S: k = {}\nclass C:\n def __init__(self, s=S): self.k = s.k\nfunction = lambda x: x * C().k",
        "2",
        "3",
    ),
    "a constant under a computed name": (
        "class C: k_1 = {}\nn = 1\nfunction = lambda x: x * getattr(C, 'k_' + str(n))",
        "2",
        "3",
    ),
    "a class method's constant": (
        "class C:\n k = {}\n @classmethod\n def f(cls, x): return x * cls.k\nfunction = lambda x: C.f(x)",
        "2",
        "3",
    ),
    "a constant behind super": (
        "class B: k = {}\nclass C(B):\n k = 1\n def f(self, x): return x * super().k\n"
        "c = C()\nfunction = lambda x: c.f(x)",
        "2",
        "3",
    ),
    "a decorated method behind super": (
        "class B:\n @torch.no_grad()\n def f(self, x): return x * {}\n"
        "class C(B):\n def f(self, x): return super().f(x)\nc = C()\nfunction = lambda x: c.f(x)",
        "2",
        "3",
    ),
    "the order of fields": (
        "class N(typing.NamedTuple): {}\nfunction = lambda x: N(x, x + 1).a * 2",
        "a: int; b: int",
        "b: int; a: int",
    ),
    "a field's default": (
        "class N(typing.NamedTuple): k: int = {}\nfunction = lambda x: x * N().k",
        "2",
        "3",
    ),
    "a dataclass's default": (
        "@dataclasses.dataclass\nclass D: k: tuple = ({},)\nfunction = lambda x: x * D().k[0]",
        "2",
        "3",
    ),
    "a dataclass's factory": (
        "@dataclasses.dataclass\nclass D: k: list = dataclasses.field(default_factory=lambda: [{}])\n"
        "function = lambda x: x * D().k[0]",
        "2",
        "3",
    ),
    "a factory's closure": (
        "def make(k): return lambda: [k]\n"
        "@dataclasses.dataclass\nclass D: k: list = dataclasses.field(default_factory=make({}))\n"
        "function = lambda x: x * D().k[0]",
        "2",
        "3",
    ),
    "an enum's own attribute": (
        "class E(enum.Enum):\n A = 1\n def __init__(self, _): self.k = {}\nfunction = lambda x: x * E.A.k",
        "2",
        "3",
    ),
    "an enum's value": ("class E(enum.Enum): A = {}\nfunction = lambda x: x * E['A'].value", "2", "3"),
    "an enum's members": (
        "class E(enum.Enum): {}\nfunction = lambda x: x + (E(1) is E.A)",
        "A = 1; B = 2",
        "A = 2; B = 1",
    ),
    "a method between two others": (
        "class A:\n def f(self, x): return x * 2\nclass B(A):\n {}\n"
        "class C(B):\n def f(self, x): return super().f(x)\nc = C()\nfunction = lambda x: c.f(x)",
        "pass",
        "def f(self, x): return x * 3",
    ),
    "a special method": (
        "class C:\n {}\nc = C()\nfunction = lambda x: x + 1 if c else x - 1",
        "pass",
        "def __len__(self): return 0",
    ),
    "a protocol's method": (
        "@typing.runtime_checkable\nclass P(typing.Protocol):\n def f(self): ...\n"
        "class C:\n {}\nc = C()\nfunction = lambda x: x + isinstance(c, P)",
        "pass",
        "def f(self): ...",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_class_is_a_miss_and_the_same_class_a_hit(name, monkeypatch):
    source, before, after = EDITS[name]
    x, traces = rows(3), []
    for text in (before, before, after):
        monkeypatch.setitem(sys.modules, "edited", module := types.ModuleType("edited"))
        exec(HEADER + source.format(text), vars(module))
        assert_same(compiled := graphed(module.function, strict=True), module.function, x)
        traces.append(graphcomp.stats(compiled).traces)
    assert traces == [1, 0, 1]


def test_a_class_may_change_between_calls():
    class Settings:
        scale, dims = 2, (0,)

    class Base(nn.Module):
        shift = 0

        def forward(self, x):
            return x * Settings.scale + Settings.dims[0] + type(self).shift + self.own

    class Middle(Base):
        pass

    class Model(Middle):
        def forward(self, x):
            return super().forward(x) + 1

    eager = Model()
    eager.own = 0
    model = graphed(copy.deepcopy(eager), strict=True)
    for owner, name, value in (
        (Settings, "scale", 2),
        (Settings, "scale", 3),
        (Settings, "dims", (1,)),
        (Base, "shift", 1),
        (Middle, "shift", 2),
        (Base, "own", property(lambda self: 5)),
        (Middle, "forward", lambda self, x: -x),
    ):
        setattr(owner, name, value)
        assert_same(model, eager, rows(3))


# Each is a module with a `function`, which reads the list `k` by way of a class.
HOLDERS = {
    "a member": "class C: k = k\nfunction = lambda x: x * C.k[0]",
    "a default": "class C:\n def __init__(self, k=k): self.k = k\nfunction = lambda x: x * C().k[0]",
    "a field's default": "class N(typing.NamedTuple): k: list = k\nfunction = lambda x: x * N().k[0]",
    "an enum's value": "class E(enum.Enum): A = k\nfunction = lambda x: x * E.A.value[0]",
    "an enum's attribute": "class E(enum.Enum): A = 1\nE.A.k = k\nfunction = lambda x: x * E.A.k[0]",
}


@pytest.mark.parametrize("name", HOLDERS)
def test_what_a_class_holds_may_change_in_place(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "edited", module := types.ModuleType("edited"))
    module.k = [2]
    exec(HEADER + HOLDERS[name], vars(module))
    assert_same(compiled := graphed(module.function, strict=True), module.function, rows(3))
    module.k[0] = 3
    assert_same(compiled, module.function, rows(3))


@dataclasses.dataclass
class Argument:
    x: Tensor
    scale = 2


def test_the_class_of_an_argument_may_change(monkeypatch):
    def function(argument):
        return argument.x * type(argument).scale

    compiled = graphed(function, strict=True)
    assert_same(compiled, function, Argument(rows(3)))
    monkeypatch.setattr(Argument, "scale", 3)
    assert_same(compiled, function, Argument(rows(3)))
    namesake = dataclasses.make_dataclass("Argument", ["x"], namespace={"scale": 4})
    namesake.__module__ = __name__
    assert_same(compiled, function, namesake(rows(3)))


def test_a_class_in_a_closure_is_followed_though_some_members_have_guards():
    class Outer:
        class Inner:
            scale = 1

        settings = types.SimpleNamespace(offset=1)

    def function(x):
        return x * Outer.Inner.scale + Outer.settings.offset

    compiled = graphed(function, strict=True)
    for Outer.Inner.scale in (1, 2):
        assert_same(compiled, function, rows(3))


def test_a_class_that_a_closures_object_holds_may_be_swapped():
    class Double:
        def __call__(self, x):
            return x * 2

    class Negate:
        def __call__(self, x):
            return -x

    class Holder(nn.Module):
        def forward(self, x):
            return self.kind()(x)

    model = Holder()
    compiled = graphed(lambda x: model(x), strict=True)
    for model.kind in (Double, Negate):
        assert_same(compiled, model, rows(3))


@pytest.mark.filterwarnings("ignore:.*compiled in parts")
@pytest.mark.parametrize(
    ("read", "values"),
    [
        (lambda owner: owner.k[0], [(2,), (3,)]),
        (lambda owner: owner.k or 1, [None, 3]),
        (lambda owner: getattr(owner, "k", 1), [2, 3]),
        (lambda owner: owner.k.value, list(enum.Enum("Phase", "PREFILL DECODE"))),
    ],
)
def test_a_classes_data_is_followed_after_a_graph_break(read, values):
    class Owner:
        k = None

    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * read(Owner)

    compiled = graphed(function)
    for Owner.k in values:
        assert_same(compiled, function, rows(3))


@pytest.mark.filterwarnings("ignore:.*compiled in parts")
@pytest.mark.parametrize("has_break", [False, True])
def test_a_member_may_come_to_hide_that_of_a_base_or_a_metaclass(has_break):
    class Meta(type):
        scale = 2

    class Base(metaclass=Meta):
        shift = 0

    class Heir(Base):
        pass

    def function(x):
        if has_break:
            torch._dynamo.graph_break()
        return x * Heir.scale + heir.shift

    compiled, heir = graphed(function), Heir()
    assert_same(compiled, function, rows(3))
    for owner, name, value in ((Meta, "scale", 3), (Heir, "scale", 4), (Heir, "shift", 1)):
        setattr(owner, name, value)
        assert_same(compiled, function, rows(3))


def test_a_member_does_not_hide_the_name_of_its_class():
    class Named:
        __name__ = "of its instances"

    def function(x):
        return x * len(Named.__name__)

    assert_same(graphed(function, strict=True), function, rows(3))


def test_a_table_that_a_class_builds_on_first_use_costs_one_eager_call():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if Lazy.table is None:
                Lazy.table = torch.arange(8.0, device=x.device)
            return x + Lazy.table

    assert_same(model := graphed(Lazy()), Lazy(), rows(3), calls=4)
    assert (graphcomp.stats(model).traces, graphcomp.stats(model).fallbacks) == (1, 0)


def test_a_list_on_a_class_keeps_what_each_call_adds():
    class Log:
        entries: typing.ClassVar = []

    def function(x):
        Log.entries.append(1)
        return x * len(Log.entries)

    compiled, x = graphed(function), rows(3)
    with pytest.warns(graphcomp.GraphcompWarning, match="entries"):
        for call in range(1, 5):
            torch.testing.assert_close(compiled(x), x * call)
    assert Log.entries == [1] * 4


def test_an_instance_sees_what_the_call_has_stored_in_its_class():
    class Scaled(nn.Module):
        scale = 1

        def forward(self, x):
            before, Scaled.scale = Scaled.scale, 3
            x = x * self.scale
            Scaled.scale = before
            return x

    with pytest.warns(graphcomp.GraphcompWarning):
        assert_same(graphed(Scaled()), Scaled(), rows(3))


def test_a_count_of_calls_on_a_class_goes_on():
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x * Counted.calls + self.calls

    compiled, x = graphed(Counted()), rows(3)
    with pytest.warns(graphcomp.GraphcompWarning, match="calls"):
        for call in range(1, 13):  # past Dynamo's limit on traces
            torch.testing.assert_close(compiled(x), x * call + call)
    assert Counted.calls == 12


def test_counters_and_caches_on_a_class_cost_no_trace():
    class Counted(nn.Module):
        number = 0

        def __init__(self):
            super().__init__()
            self.number = 7
            Counted.number += 1

        def forward(self, x):
            return x * self.number

    first = graphed(Counted())
    first(rows(3))
    copy.deepcopy(Counted())  # which adds `__slotnames__`
    Counted.cached = Counted.__annotations__
    second = graphed(Counted())
    for model in (first, second):
        model(rows(3))
    assert [graphcomp.stats(model).traces for model in (first, second)] == [1, 0]


@pytest.mark.filterwarnings("ignore:.*compiled in parts")  # torch 2.11 does not trace some of these
@pytest.mark.parametrize("place", range(4))
def test_an_alias_of_a_tensor_method_may_change(place):
    holder, table, row, cell = nn.Module(), {"f": Tensor.sin}, [Tensor.sin], Tensor.sin
    holder.f = Tensor.sin
    function = [lambda x: holder.f(x), lambda x: table["f"](x), lambda x: row[0](x), lambda x: cell(x)][place]
    assert_same(compiled := graphed(function), function, rows(3))
    holder.f = table["f"] = row[0] = cell = Tensor.cos
    assert_same(compiled, function, rows(3))


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_compiled_class_runs_the_forward_that_it_inherits_now(is_inside):
    class Base(nn.Module):
        def forward(self, x):
            return x + 1

    class Heir(Base):
        pass

    class Mixin(Base):
        def forward(self, x):
            return x + 3

    class Both(graphed(Heir, strict=True), Mixin):
        pass

    heir, both, x = Heir(), Both(), rows(3)
    if is_inside:
        heir, both = (graphed(nn.Sequential(each), strict=True) for each in (heir, both))
    torch.testing.assert_close((heir(x), both(x)), (x + 1, x + 3))
    Base.forward = lambda self, x: x + 2
    torch.testing.assert_close(heir(x), x + 2)
