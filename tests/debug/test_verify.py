import pytest
import torch
from torch import Tensor, nn

import graphcomp
from graphcomp.custom_ops._fusion.fusion_pass import Fusion
from graphcomp.custom_ops._fusion.kernels import run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@graphcomp.split_op("debug::mix", mutates=["out"])
def mix(x: Tensor, out: Tensor) -> None:
    out.copy_(x.cumsum(0))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)
        self.to(DEVICE)

    def forward(self, x):
        out = torch.empty_like(x)
        mix(self.first(x), out)
        return nn.functional.silu(self.last(out))


def rows(dtype=torch.float32):
    return (torch.randn(3, 64, device=DEVICE).to(dtype),)


def only_finding(report):
    assert len(report.findings) == 1 and not report.ok, report
    return report.findings[0]


def test_rounding_in_bfloat16_is_no_finding():
    report = graphcomp.verify(Layers().bfloat16(), rows(torch.bfloat16), fusion=False)

    assert report.ok, report
    assert "compiled: matches\n" in str(report) and str(report).endswith("replayed: matches")


def silu_to_relu(module):
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.silu.default):
        node.target = torch.ops.aten.relu.default


def test_a_wrong_pass_is_traced_to_its_piece():
    finding = only_finding(graphcomp.verify(Layers(), rows(), compiler="eager", passes=[silu_to_relu]))

    assert "fused stage" in finding.cause and "piece 1" in finding.cause
    assert finding.code == "return nn.functional.silu(self.last(out))"


@pytest.mark.skipif(not Fusion().applies(torch.device(DEVICE)), reason="needs Triton")
def test_a_fused_kernel_that_is_off_by_a_thousandth_is_found(monkeypatch):
    model, args, right = Layers(), (rows()[0][:1],), run.run  # float32 fuses for one token
    report = graphcomp.verify(model, args)
    assert report.ok and "fused: matches; fused kernels: 2\n" in str(report), report

    def wrong(operands, form, *rest):
        return [out * 1.001 if form.activation else out for out in right(operands, form, *rest)]

    monkeypatch.setattr(run, "run", wrong)
    finding = only_finding(graphcomp.verify(model, args))
    assert "fused stage" in finding.cause and "piece 1" in finding.cause


@graphcomp.split_op("debug::halve", fake=torch.empty_like)
def halve(x: Tensor) -> Tensor:
    return x[:, :32].clone()


@graphcomp.split_op("debug::scribble", fake=torch.empty_like)
def scribble(x: Tensor) -> Tensor:
    return x.neg_().clone()


@pytest.mark.parametrize(
    ("op", "kind", "fact"), [(halve, "wrong fake", "[3, 32]"), (scribble, "undeclared mutation", "`x`")]
)
def test_a_split_op_that_lies_is_found_at_its_call(op, kind, fact):
    def model(x):
        y = op(x)
        return y + 1

    args = rows()
    before = args[0].clone()
    finding = only_finding(graphcomp.verify(model, args))

    assert (finding.kind, finding.code) == (kind, "y = op(x)") and fact in finding.cause
    assert torch.equal(args[0], before)


def centred(x):
    x = x * 2
    return x - x.mean(0)


def test_padding_that_was_wrongly_vouched_for_shows_in_the_replay():
    finding = only_finding(graphcomp.verify(centred, rows(), compiler="eager", padding="assume"))

    assert "replayed stage" in finding.cause and finding.code == "return x - x.mean(0)"
    assert graphcomp.verify(centred, rows(), compiler="eager").ok


def two_faced(x):
    out = torch.empty_like(x)
    mix(x + torch.compiler.is_compiling(), out)
    return out * 2


def test_code_that_traces_differently_shows_in_the_split():
    finding = only_finding(graphcomp.verify(two_faced, rows()))
    assert "split stage" in finding.cause and "piece 0" in finding.cause
