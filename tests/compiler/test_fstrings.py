"""Strings that traced code formats are eager's, in a whole trace and after a graph break."""

import collections
import dataclasses
import types

import numpy
import pytest
import torch
from torch import nn

import graphcomp
from tests.compiler.kit import assert_same, graphed, rows

quietly = pytest.mark.filterwarnings("ignore:.*(compiled in parts|Each size needs)")


@pytest.fixture(params=["whole", "after a break"])
def compile_(request):
    def after_a_break(function):
        def broken(x):
            x = x + 0
            torch._dynamo.graph_break()
            return function(x)

        return graphed(broken)

    torch._dynamo.reset()  # or the cases add up to Dynamo's limit on traces, and run eagerly
    return graphed if request.param == "whole" else after_a_break


SPELLINGS = {
    "str": str,
    "repr": repr,
    "a method": lambda d: d.__repr__(),
    "format": lambda d: "{0}{0}".format(d),  # noqa: UP032
    "nested": lambda d: f"{[{0: d}]}",
    "with a spec": lambda d: f"{d!r:>4}",
    "percent": lambda d: "is %s" % d,  # noqa: UP031
    "map": lambda d: "".join(map(str, [d])),
}


@quietly
@pytest.mark.parametrize("name", SPELLINGS)
def test_any_text_of_a_dict_sees_the_keys_that_it_gains(name, compile_):
    table, spell = {"old": 1}, SPELLINGS[name]

    def function(x):
        return x * len(spell(table))

    compiled = compile_(function)
    for added in ({}, {"extra": 3}):
        table.update(added)
        assert_same(compiled, function, rows(3))


def test_a_key_made_by_an_f_string_leaves_the_other_keys_free():
    table = {"0.scale": 2}

    def function(x, layer=0):
        return x * table[f"{layer}.scale"]

    compiled = graphed(function, strict=True)
    for table["0.scale"], key in ((2, "a"), (2, "b"), (3, "c")):
        table[key] = 1
        assert_same(compiled, function, rows(3))
    assert graphcomp.stats(compiled).traces == 2


@dataclasses.dataclass
class Settings:
    width: int = 4


@quietly
@pytest.mark.parametrize(
    "make",
    [Settings, nn.Identity, types.SimpleNamespace, collections.OrderedDict, collections.defaultdict],
)
def test_the_text_of_an_object_follows_it(make, compile_):
    shown = make()

    def function(x):
        return x * len(str(shown))

    compiled = compile_(function)
    assert_same(compiled, function, rows(3))
    if isinstance(shown, dict):
        shown["width"] = 128
    else:
        shown.width = nn.Tanh()
    assert_same(compiled, function, rows(3))


@quietly
@pytest.mark.parametrize("change", ["a store before", "a write after"])
def test_the_text_of_an_object_shows_what_is_deep_inside_it_at_that_moment(change, compile_):
    def make():
        shown = Settings([torch.zeros(1)])

        def function(x):
            if change == "a store before":
                shown.width.append(1)
            text = f"{shown}"
            if change == "a write after":
                shown.width[0].add_(1)
            return x * 2, text

        return function

    compiled, twin = compile_(make()), make()
    assert [compiled(rows(3))[1] for _ in range(4)] == [twin(rows(3))[1] for _ in range(4)]


@quietly
@pytest.mark.parametrize("make", [lambda: type("Owner", (), {}), lambda: types.ModuleType("owner")])
def test_a_format_string_follows_the_member_that_it_names(make, compile_):
    owner = make()

    def function(x):
        return x * len("{.name}".format(owner))  # noqa: UP032

    compiled = compile_(function)
    for owner.name in ("a", "a", "a", "abc"):
        assert_same(compiled, function, rows(3))


TUNED = {"(3, 8)": 2, ("(3, 8)", 0): 2, "3": 2}
LAYER = numpy.int64(3)
DECISIONS = {
    "equal": lambda x: x + (f"{tuple(x.shape)}" == "(3, 8)"),
    "in": lambda x: x + (f"{tuple(x.shape)}" in TUNED),
    "get": lambda x: x * TUNED.get(f"{tuple(x.shape)}", 5),
    "part of a key": lambda x: x + ((f"{tuple(x.shape)}", 0) in TUNED),
    "a new dict's key": lambda x: x + ("(3, 8)" in {f"{tuple(x.shape)}": 0}),
    "format": lambda x: x + ("({}, {})".format(*x.shape) == "(3, 8)"),
    "in a list": lambda x: x + ("(3, 8)" in ["", f"{tuple(x.shape)}"]),
    "a generator": lambda x: x + len(set(f"{each.shape}" for each in (x, x + 1))),  # noqa: C401
    "zeros in front": lambda x: x * {"003": 2}.get(f"{x.shape[0]:03}", 9),
    "a width": lambda x: x + (f"{x.shape[0]:2}" == " 3"),
    "a number's spec": lambda x: x + (f"{x.shape[0]:d} {x.shape[0]!r:2}" == "3 3 "),
    "a NumPy integer": lambda x: x + (f"{LAYER}" in TUNED),
}


@quietly
@pytest.mark.parametrize("name", DECISIONS)
def test_a_text_of_a_size_may_choose_a_branch(name, compile_):
    compiled = compile_(DECISIONS[name])
    for tokens in (3, 2, 4, 3):
        assert_same(compiled, DECISIONS[name], rows(tokens))


@pytest.mark.parametrize("name", ["zeros in front", "a width", "a number's spec"])
def test_a_size_whose_text_is_needed_gets_a_whole_trace_for_each_value(name):
    compiled = graphed(DECISIONS[name], strict=True)
    for tokens in (3, 2, 3):
        assert_same(compiled, DECISIONS[name], rows(tokens))


USES = {
    "int": lambda x: int(f"{x.shape[0]}"),
    "len": lambda x: len(f"{x.shape}"),
    "percent": lambda x: len("is %s" % f"{x.shape}"),  # noqa: UP031
    "sum": lambda x: len("is " + f"{x.shape}"),
    "join": lambda x: len("".join([f"{x.shape}"])),
    "item": lambda x: ord(f"{x.shape}"[12]),
    "loop": lambda x: len([each for each in f"{x.shape}" if each != " "]),
}


@quietly
@pytest.mark.parametrize("name", USES)
def test_using_a_text_of_a_size_raises_nothing_for_the_code_to_catch(name, compile_):
    def function(x):
        try:
            return x * USES[name](x)
        except Exception:
            return x

    compiled = compile_(function)
    for tokens in (3, 2, 3):
        assert_same(compiled, function, rows(tokens))


def test_strict_names_the_line_that_depends_on_a_text():
    line = DECISIONS["in"].__code__.co_firstlineno
    with pytest.raises(
        graphcomp.GraphcompError, match=f"test_fstrings.py:{line}: .*It depends on a formatted string"
    ):
        graphed(DECISIONS["in"], strict=True)(rows(3))


def test_a_message_that_is_never_shown_costs_nothing():
    options = types.SimpleNamespace(table=collections.OrderedDict(scale=2))

    def check(message, holds):
        if not holds:
            raise ValueError(message() if callable(message) else message)

    def function(x):
        problems = []
        problems.append({"why": f"got {x.shape} from {x}"})
        check(problems[0]["why"], x.dim() == 2)
        check(f"got {x.shape[0]} tokens", x.dim() == 2)
        torch._assert(x.dim() == 2, f"got {x.shape} with {options} and {options.table!r}")
        return x * 2

    compiled = graphed(function, strict=True)
    for tokens in (3, 2, 4):
        assert_same(compiled, function, rows(tokens))
    assert graphcomp.stats(compiled).traces == 1


def test_a_printed_text_is_eagers_and_hides_no_later_break(capsys):
    options = types.SimpleNamespace(scale=2)

    def function(x):
        y = x * options.scale
        y += x
        print(f"{list(x.shape)} {y} {options}")
        y = y.tanh()
        return y if y.sum() > 0 else -y

    compiled, x = graphed(function), rows(3)
    assert len(graphcomp.explain(function, (x,)).findings) == 2
    with pytest.warns(graphcomp.GraphcompWarning):
        compiled(x)
    for options.extra in range(2):
        capsys.readouterr()
        assert (compiled(x), capsys.readouterr().out)[1] == (function(x), capsys.readouterr().out)[1]


@quietly
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_text_shows_a_tensor_as_it_was(mode):
    def function(x):
        y = x + 1
        text = f"{y}"
        return y.mul_(2), text

    compiled, x = graphed(function), rows(3)
    with mode():
        assert [compiled(x)[1] for _ in range(3)] == [function(x)[1]] * 3
