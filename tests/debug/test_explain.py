import importlib
import linecache
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

import graphcomp

EXAMPLES = Path(__file__).parents[2] / "examples"
SEEN = []


def found(report):
    return [
        (finding.kind, linecache.getline(finding.file, finding.line).strip()) for finding in report.findings
    ]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: importlib.import_module(name).Model()


def test_each_problem_of_the_broken_example_is_listed_once_at_its_line(example, capsys):
    model = example("broken_model")
    report = graphcomp.explain(model, (torch.arange(5),))

    assert found(report) == [
        ("graph break", "if x.abs().amax() > 100:"),
        ("graph break", "self.calls += 1"),
        ("capture hazard", "x = self.embedding(ids) + torch.linspace(0, 1, WIDTH).to(ids.device)"),
        ("padding unsound", "x = x - x.mean(0)"),
        ("graph break", 'print("finished block", index)'),
        ("capture hazard", "x = x / self.temperature.item()"),
        ("capture hazard", "x[ids == 0] = x[ids == 0] * 0.5"),
        ("graph break", 'x = x + zlib.crc32(b"salt") % 2'),
        ("frame left eager", "x = soften(x)"),
        ("token count pinned", "return torch.stack([row / row.norm() for row in x])"),
    ]
    assert report.findings[0].module == "Model.blocks.*"
    assert "torch.where" in report.findings[0].fix and "left eager" in report.findings[0].cause
    assert "Printing" in report.findings[4].cause and "`zlib.crc32`" in report.findings[7].cause
    assert not report.ok and sum(1 + len(row) // 80 for row in str(report).splitlines()) < 100
    assert model.calls == 0 and not capsys.readouterr().out


def test_the_mended_twin_computes_the_same_and_has_no_findings(example, monkeypatch):
    broken, mended, ids = example("broken_model"), example("mended_model"), torch.arange(5)
    report = graphcomp.explain(mended, (ids,))

    assert report.ok, report
    assert mended.calls == 0 and graphcomp.stats(mended).traces == 0
    for fact in ("cut x3: example::attend", "rms norm + linear + silu", "1024 tokens", " ms"):
        assert fact in str(report)
    monkeypatch.setenv("GRAPHCOMP_DISABLE", "1")
    mended.load_state_dict(broken.state_dict(), strict=False)
    torch.testing.assert_close(mended(ids), broken(ids))


def innermost(x):
    torch._dynamo.graph_break()
    return x + 1


def three_calls_deep(x):
    return (lambda y: innermost(y * 2) * 3)(x.sin()) - 1


def test_a_break_three_calls_deep_is_one_finding_each_time():
    torch.compile(three_calls_deep, backend="eager")(torch.ones(3))
    for _ in range(2):
        report = graphcomp.explain(three_calls_deep, (torch.ones(3),))
        assert found(report) == [("graph break", "torch._dynamo.graph_break()")]


def guarded(x):
    try:
        x = x.nonzero()
    except ValueError:
        x = x + 1
    return x


def test_a_break_that_ends_the_search_of_a_function_says_so():
    (finding,) = graphcomp.explain(guarded, (torch.ones(3),)).findings
    assert finding.code == "x = x.nonzero()" and "may hide more findings" in finding.cause


def mixes_twice(x):
    x = x.cumsum(0)
    x = x * len(x)
    return x + torch.ones(4)


def test_one_graph_can_have_several_findings_and_options_waive_them():
    assert found(graphcomp.explain(mixes_twice, (torch.ones(3, 4),))) == [
        ("padding unsound", "x = x.cumsum(0)"),
        ("padding unsound", "x = x * len(x)"),
        ("capture hazard", "return x + torch.ones(4)"),
    ]
    assert graphcomp.explain(mixes_twice, (torch.ones(3, 4),), mode="none").ok


def fixed_batch(x):
    x = x * 2
    return x.view(3, 2, 2)


def test_a_fixed_size_pins_the_token_count():
    report = graphcomp.explain(fixed_batch, (torch.ones(3, 4),))
    assert found(report) == [("token count pinned", "return x.view(3, 2, 2)")]


def test_a_linear_layer_that_nearly_fuses_is_named():
    assert "linear 48 -> 64: the inputs must be" in str(
        graphcomp.explain(nn.Linear(48, 64), (torch.ones(3, 48),))
    )


def test_code_that_is_not_traced_shows_its_hazards_too():
    def scaled(x):
        return x * x.sum().item()

    report = graphcomp.explain(scaled, (torch.ones(4),), compiler=None)
    assert found(report) == [("capture hazard", "return x * x.sum().item()")]


@graphcomp.split_op("debug::remember")
def remember(x: Tensor) -> None:
    graphcomp.get_forward_context().cache.add_(1)


class Restless(nn.Module):
    def __init__(self, has_break):
        super().__init__()
        self.has_break, self.history = has_break, []
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        remember(x.mul_(2))
        if self.has_break:
            self.history.append(x)
            SEEN.append(1)
        return x + torch.rand_like(x)


@pytest.mark.parametrize("has_break", [False, True])
@pytest.mark.parametrize("tool", [graphcomp.explain, graphcomp.verify])
def test_nothing_is_left_changed(tool, has_break):
    model, x, cache, random = Restless(has_break), torch.ones(3, 2), torch.zeros(2), torch.get_rng_state()
    with graphcomp.forward_context(cache=cache):
        report = tool(model, (x,), compiler="eager")

    if tool is graphcomp.explain and has_break:
        assert found(report) == [("graph break", "self.history.append(x)"), ("graph break", "SEEN.append(1)")]
    else:
        assert report.ok, report
    assert (model.steps, model.history, SEEN, cache.sum(), x.sum(), vars(x)) == (0, [], [], 0, 6, {})
    assert torch.equal(random, torch.get_rng_state())


def test_a_wrong_call_raises_as_eager_would():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        graphcomp.explain(nn.Linear(4, 4), (torch.ones(2, 3),))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (torch.ones(2), {}, "tuple"),
        ((torch.ones(2),), {"mood": 1}, "mode"),
        ((torch.ones(0),), {}, "no tokens"),
    ],
)
def test_bad_input_is_refused(args, options, message):
    with pytest.raises(graphcomp.GraphcompError, match=message):
        graphcomp.explain(fixed_batch, args, **options)
