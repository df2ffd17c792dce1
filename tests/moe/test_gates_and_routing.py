"""Gates and routers are known by what they compute, and the kernels compute each as its reference does."""

import pytest
import torch
import torch.nn.functional as F

import graphcomp
from graphcomp.custom_ops import route
from graphcomp.custom_ops._moe.gates import Gate, recognise
from graphcomp.custom_ops._moe.layer import Layer, floating, linear_of_pairs, reference
from graphcomp.custom_ops._moe.scores import Routing, Scores, route_reference
from tests.moe.experts_rig import DEVICE, assert_near, make, routing

run = pytest.importorskip("graphcomp.custom_ops._moe.run")


def halves(function):
    return lambda both: function(*both.chunk(2, dim=1))


GATES = {
    Gate(): halves(lambda g, u: F.silu(g.float()) * u.float()),
    Gate(activation="gelu"): halves(lambda g, u: F.gelu(g) * u),
    Gate(activation="gelu_tanh", limit=1.5, limits_activation=True): halves(
        lambda g, u: F.gelu(g, approximate="tanh").clamp(max=1.5) * u.clamp(-1.5, 1.5)
    ),
    Gate(interleaved=True, slope=1.702, limit=2.0, up_offset=1.0): lambda y: (
        (g := y[:, ::2].clamp(max=2)) * torch.sigmoid(1.702 * g) * (y[:, 1::2].clamp(-2, 2) + 1)
    ),
    Gate(activation="relu2", has_up=False): lambda y: F.relu(y) ** 2,
}


@pytest.mark.parametrize("gate", GATES, ids=lambda gate: gate.activation)
def test_a_gate_is_recognised_and_runs_on_weights_of_either_layout(gate):
    assert recognise(GATES[gate], 32) == gate

    torch.manual_seed(0)
    w13, w2 = torch.randn(3, 48 * (1 + gate.has_up), 40) / 4, torch.randn(3, 40, 48) / 4
    w13, w2, bias13, bias2 = (t.to(DEVICE).half() for t in (w13, w2, w13[:, :, 0] * 4, w2[:, :, 0] * 4))
    for tokens, is_transposed in ((1, False), (1, True), (3, gate.has_up)):
        stored = [floating(w.mT.contiguous().mT if is_transposed else w) for w in (w13, w2)]
        layer = Layer(*stored, None, 0, 1.0, gate, bias13, bias2)
        x, (weights, ids) = torch.randn(tokens, 40, device=DEVICE).half(), routing(tokens, 3, 0, 3)
        ids[0, 1] = 3
        assert_near(
            run.experts(x, weights, ids, layer, None), reference(x, weights, ids, layer, None), "float"
        )


@pytest.mark.parametrize(
    "function",
    [
        lambda g, u: F.silu(u) * g,
        lambda g, u: F.silu(g) * u + 1e-8,
        lambda g, u: F.silu(g.clamp(max=1e4)) * u,
        lambda g, u: F.silu(g) * u.clamp(max=7),
        lambda g, u: F.silu(g) * u.flip(1),
    ],
)
def test_a_gate_that_is_nearly_one_of_ours_is_not(function):
    assert recognise(halves(function), 32) is None


@pytest.mark.parametrize("is_summed", [False, True])
def test_one_product_alone_matches_its_reference(is_summed):
    weight, bias = torch.randn(3, 20, 24, device=DEVICE).half().mT, torch.randn(3, 24, device=DEVICE).half()
    x, (weights, ids) = torch.randn(8 if is_summed else 4, 20, device=DEVICE).half(), routing(4, 2, -1, 4)
    real = torch.tensor([3], dtype=torch.int32, device=DEVICE)
    arguments = x, ids, real, weight, bias, weights if is_summed else None
    assert_near(run.expert_linear(*arguments), linear_of_pairs(*arguments), "float")


@pytest.mark.parametrize(
    "how",
    [
        Routing(top_k=3, is_sigmoid=True, eps=1e-6, factor=2.5, groups=4, top_groups=2, group_top=2),
        Routing(top_k=4, is_sigmoid=True, groups=3, top_groups=1, zeroes_others=True, renormalize=False),
    ],
)
def test_grouped_routing_with_a_bias_matches_its_reference(how):
    torch.manual_seed(0)
    scores = Scores(torch.randn(6, 12, device=DEVICE), *torch.randn(2, 12, device=DEVICE))
    torch.testing.assert_close(run.route(scores, how), route_reference(scores, how))


def scaled_by_expert(logits, vector):
    weights, ids = logits.softmax(1).topk(2)
    return weights * vector[ids], ids


def weighted_with_its_bias(logits, vector):
    return (logits.sigmoid() + vector).topk(2)


@torch.no_grad()
@pytest.mark.parametrize(
    ("router", "name"),
    [
        (lambda logits, _: route(logits, 2), "routing + experts"),
        (scaled_by_expert, "routing + experts"),
        (weighted_with_its_bias, "experts"),
    ],
)
def test_a_router_is_fused_only_if_it_is_one_of_ours(router, name):
    experts = make("float", hidden=16, inner=16)
    inputs = [torch.randn(shape, device=DEVICE) for shape in ((5, 16), (5, 4), (4,))]

    def mixture(x, logits, vector):
        return experts(x, *router(logits, vector))

    compiled = graphcomp.compile(mixture, mode="none", strict=True)
    torch.testing.assert_close(compiled(*inputs), mixture(*inputs))
    assert graphcomp.stats(compiled).fusions == {name: 1}


@graphcomp.split_op("test_moe::doubled", fake=torch.empty_like)
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@torch.no_grad()
def test_verify_follows_experts_between_split_ops():
    experts = make("float", hidden=16, inner=16)

    def layer(x):
        return doubled(experts(doubled(x), *route(x[:, :4], 2)))

    assert not graphcomp.verify(layer, [torch.randn(3, 16, device=DEVICE)], compiler="eager").findings
