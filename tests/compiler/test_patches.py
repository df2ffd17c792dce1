"""With a torch that our patches do not fit, calls run eagerly and say so."""

import inspect
import pkgutil
import re
import sys

import pytest
import torch

import graphcomp
from graphcomp._torch import patches, patching
from tests.compiler.kit import graphed, rows

TARGETS = list(patching.CheckedPatches(patch for _, patch in patches.TABLE).replacements)
NAMES_THE_VERSION = f"does not support torch {re.escape(torch.__version__)}"


def double(x):
    return 2 * x


def functions():
    return [vars(owner).get(name) for owner, name in TARGETS]


def assert_eager(cause):
    compiled, x, before = graphed(double), rows(3), functions()
    with pytest.warns(graphcomp.GraphcompWarning, match=f"{NAMES_THE_VERSION}: .*{cause}") as warned:
        for _ in range(20):  # more than the limit on traces
            torch.testing.assert_close(compiled(x), 2 * x)
    assert len(warned) == 1
    assert (graphcomp.stats(compiled).pieces, graphcomp.stats(compiled).fallbacks) == (0, 20)
    assert functions() == before


@pytest.mark.parametrize(("owner", "name"), TARGETS, ids=lambda each: getattr(each, "__name__", each))
def test_without_any_one_patched_function_a_call_runs_eagerly(owner, name, monkeypatch):
    for each in owner.__mro__[:-1] if inspect.isclass(owner) else [owner]:
        if name in vars(each):
            monkeypatch.delattr(each, name)
    assert_eager(name)


@pytest.mark.parametrize("name", patches.WHOLE_SETTINGS | patches.FRAME_SETTINGS)
def test_without_any_one_setting_a_call_runs_eagerly(name, monkeypatch):
    monkeypatch.delitem(torch._dynamo.config._config, name)
    assert_eager(name)


@pytest.mark.parametrize("step", [lambda: None, lambda self, more: None, lambda self, *, more: None])
def test_a_patched_function_with_other_arguments_makes_a_call_run_eagerly(step, monkeypatch):
    monkeypatch.setattr("torch._dynamo.symbolic_convert.InstructionTranslatorBase.step", step)
    assert_eager("step takes other arguments")


def test_if_the_patches_cannot_be_imported_a_call_runs_eagerly(monkeypatch):
    for module in ("_tracing.tracer", "_torch.dynamo", "_torch.patches", "_torch.fstrings"):
        package, name = f"graphcomp.{module}".rsplit(".", 1)
        pkgutil.resolve_name(f"{package}.{name}")
        monkeypatch.delitem(sys.modules, f"{package}.{name}")
        monkeypatch.delattr(sys.modules[package], name)
    monkeypatch.delattr("torch._dynamo.variables.StringFormatVariable")
    assert_eager("StringFormatVariable")


def test_strict_makes_it_an_error(monkeypatch):
    monkeypatch.delattr("torch._dynamo.symbolic_convert.is_stdlib")
    with pytest.raises(graphcomp.GraphcompError, match=NAMES_THE_VERSION):
        graphed(double, strict=True)(rows(3))


def test_the_backend_runs_op_by_op_without_the_function_that_it_patches(monkeypatch):
    from graphcomp._compile.backend import backend

    monkeypatch.delattr("torch._subclasses.fake_impls._compute_slice_index")
    x = rows(3)
    with pytest.warns(graphcomp.GraphcompWarning, match=NAMES_THE_VERSION):
        torch.testing.assert_close(torch.compile(lambda x: 2 * x, backend=backend)(x), 2 * x)


def test_a_failure_while_patching_undoes_the_patches_before_it(monkeypatch):
    checked = patches.checked(patches.When.WHOLE)
    monkeypatch.delattr("torch._dynamo.output_graph.OutputGraph.create_proxy")
    before = functions()
    with pytest.raises(AttributeError), checked.applied():
        pass
    assert functions() == before
