"""`route` and `Experts`, as a user calls them: eagerly, and in compiled graphs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp import GraphcompError
from graphcomp.custom_ops import Attention, AttentionBackend, Batch, Experts, KVCache, route
from tests.moe.experts_rig import DEVICE, KINDS, assert_near, make, routing, written_out

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("kind", KINDS)
def test_each_token_sums_its_experts(kind):
    experts = make(kind, first_expert=2, routed_scaling_factor=2.5)
    x, (weights, ids) = torch.randn(9, 128, device=DEVICE), routing(9, 3, 0, 8)
    ids[0], ids[1], ids[2, 0], weights[0] = -1, 3, 2**40, torch.nan

    result = experts(x, weights, ids)
    assert_near(result, written_out(experts, x, weights, ids), kind)
    assert not result[0].any()
    assert not experts(x, weights, torch.full_like(ids, -1)).any()
    assert not experts(x * 0, weights, ids).any()
    assert experts(x[:0], *route(x[:0], 3)).shape == (0, 128)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_token_leaves_its_neighbours_as_they_are(kind):
    experts, x, (weights, ids) = make(kind), torch.randn(4, 128, device=DEVICE), routing(4, 2, 0, 4)
    expected = experts(x, weights, ids)
    x[0] *= 1000

    assert torch.equal(experts(x, weights, ids)[1:], expected[1:])


def test_routing_keeps_the_likeliest_and_breaks_ties_by_id():
    logits = torch.tensor([[1.0, 4.0, 1.0, 4.0, 0.0], [2.0, 1.0, 1.0, 1.0, 5.0]], device=DEVICE).log()
    weights, ids = route(logits, 3, renormalize=False)

    assert ids.tolist() == [[1, 3, 0], [4, 0, 1]]
    torch.testing.assert_close(weights.cpu(), torch.tensor([[0.4, 0.4, 0.1], [0.5, 0.2, 0.1]]))
    torch.testing.assert_close(route(logits, 3)[0], weights / weights.sum(1, keepdim=True))


def test_floating_experts_have_a_gradient():
    experts = make("float", hidden=4, inner=3)
    x, logits = (torch.randn(3, 4, device=DEVICE, requires_grad=True) for _ in range(2))
    results = experts(x, *route(logits, 2)), written_out(experts, x, *route(logits, 2))
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (x, logits)) for result in results))


def test_quantised_experts_have_none():
    x = torch.randn(3, 128, device=DEVICE, requires_grad=True)
    experts = make("w8a8")
    result = x + experts(x, *route(x[:, :4], 2))
    with torch.no_grad():
        torch.testing.assert_close(result, x + experts(x, *route(x[:, :4], 2)), rtol=1e-2, atol=1e-2)
    with pytest.raises(GraphcompError, match="no gradient"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda experts, x, weights, ids: experts(x[:, :64], weights, ids), r"\[tokens, 128\]"),
        (lambda experts, x, weights, ids: experts(x, weights[:, :1], ids), r"both be \[3, k\]"),
        (lambda experts, x, weights, ids: experts(x, ids, weights), "then int32 or int64"),
        (lambda experts, x, weights, ids: experts(x.half(), weights, ids), "Convert one"),
        (lambda experts, x, weights, ids: route(x, 129), "from 1 to 128"),
        (lambda experts, x, weights, ids: route(x[0], 1), r"\[tokens, experts\]"),
        (lambda *_: Experts(2, 128, 192, scheme="w4a8"), "does not divide"),
        (lambda *_: Experts(2, 128, 96, scheme="w8a8"), "multiples of 64"),
        (lambda *_: Experts(2, 128, 128, scheme="nf4"), "Unknown quantisation scheme 'nf4'"),
        (lambda *_: Experts(2, 128, 128, group_size=128), "Pass a scheme"),
        (lambda *_: Experts(5000, 8, 8), "at most 4096"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(GraphcompError, match=message):
        call(make("float"), torch.randn(3, 128, device=DEVICE), *routing(3, 2, 0, 4))


class Mixture(nn.Module):
    """Its padded rows outgrow the real ones, so a scale that saw them would differ."""

    def __init__(self, kind, layers=1):
        super().__init__()
        self.experts = nn.ModuleList(make(kind) for _ in range(layers))
        self.routers = nn.ModuleList(nn.Linear(128, 4, device=DEVICE) for _ in range(layers))

    def forward(self, x):
        x = x * 4.0 ** torch.arange(x.shape[0], device=x.device)[:, None]
        for router, experts in zip(self.routers, self.experts, strict=True):
            x = x + experts(x, *route(router(x), 2))
        return x


@torch.no_grad()
@pytest.mark.parametrize(("kind", "has_batch"), [("float", False), ("w4a8", False), ("w4a8", True)])
def test_one_trace_and_one_recording_serve_a_bucket_and_padding_changes_nothing(kind, has_batch, empty_cache):
    model = Mixture(kind, layers=3 if kind == "float" else 1)
    backend = AttentionBackend(KVCache([Attention(0, 1, 1, 16)], 1, device=DEVICE))
    inputs = [torch.randn(tokens, 128, device=DEVICE) / 64 for tokens in (2, 3, 1, 4, 2)]
    expected = list(map(model, inputs))
    graphcomp.compile(model, dynamic={"x": 0}, compiler="eager", mode="full", capture_sizes=(4,), strict=True)

    for x, result in zip(inputs, expected, strict=True):
        fields = {"batch": Batch([[0]], [0], [len(x)]), "attention": backend} if has_batch else {}
        with graphcomp.forward_context(**fields):
            torch.testing.assert_close(model(x), result, rtol=1e-4, atol=1e-5)
    stats = graphcomp.stats(model)
    assert (stats.traces, stats.graphs, stats.fallbacks) == (1, 1, 0)
    assert stats.compiled <= 3 and stats.replays >= 3


REPORT = """
import json, sys
stats = graphcomp.stats(layer)
heavy = [name for name in ("torch._dynamo", "torch._inductor", "sympy") if name in sys.modules]
print(json.dumps([stats.traces, heavy, float(y.float().abs().sum())]))
"""


@pytest.mark.gpu
def test_the_manuals_example_starts_again_with_no_compiler(empty_cache):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/experts.md").read_text(), re.DOTALL)[1]
    command = [sys.executable, "-c", "import torch; torch.manual_seed(0)\n" + example + REPORT]
    cold, warm = (json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ)) for _ in range(2))
    assert cold[0] == 1
    assert warm == [0, [], cold[2]]


@torch.no_grad()
def test_tokens_are_not_padded_where_their_routing_would_not_be():
    experts, (weights, ids) = make("float"), routing(3, 2, 0, 4)
    x = torch.randn(3, 128, device=DEVICE)
    compiled = graphcomp.compile(
        lambda x: experts(x, weights, ids),
        dynamic={"x": 0},
        compiler="eager",
        mode="full",
        capture_sizes=(4,),
    )

    with pytest.warns(graphcomp.GraphcompWarning, match="experts"):
        torch.testing.assert_close(compiled(x), experts(x, weights, ids))
