"""What is fused, however it is written, and what must not be."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphcomp
from tests.fusion.decoders import DEVICE, WIDTH, Decoder, Interleaved, Merged, Offset, Separate, inputs


def error(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


def fusions(model):
    return graphcomp.stats(model).fusions


# The first layer's projection is in one piece, a layer's worth in the next, and the rest in the last.
EXPECTED = {
    Merged: {"rms norm + linear + rope": 2, "rms norm + linear + gated silu": 2, "rms norm + linear": 1},
    Separate: {
        "rms norm + 3 linears + rope": 2,
        "rms norm + 2 linears + gated silu": 2,
        "rms norm + linear": 1,
    },
    Offset: {
        "rms norm + 3 linears + rope": 2,
        "rms norm + 2 linears + gated gelu_tanh": 2,
        "rms norm + linear": 1,
    },
    Interleaved: {
        "layer norm + linear + rope": 2,
        "layer norm + linear + gelu_tanh": 2,
        "layer norm + linear": 1,
    },
}


@pytest.mark.parametrize("layer", EXPECTED)
def test_every_spelling_gets_four_kernels_a_layer_and_loses_no_precision(layer):
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    eager = Decoder(layer).to(DEVICE, dtype)
    exact, model = deepcopy(eager).double(), graphcomp.compile(deepcopy(eager))

    fused = []
    for tokens in (1, 5, 16, 1, 5):
        args = inputs(tokens, dtype)
        want = exact(*(arg.double() for arg in args))
        assert error(model(*args), want) <= 1.25 * error(eager(*args), want)
        fused.append(fusions(model))

    assert fused[0] == EXPECTED[layer] | {"linear + residual": 4}
    # On a GPU, Inductor compiles what is left of a piece once for a single token, and once for more.
    assert fused[-1] == fused[DEVICE == "cuda"] and fused[-1].keys() == fused[0].keys()
    assert graphcomp.stats(model).traces == 1


@pytest.mark.slow
def test_many_rows_take_the_unfused_path_of_the_same_trace():
    eager = Decoder(Merged, layers=2).to(DEVICE)
    model = graphcomp.compile(deepcopy(eager))

    for tokens, fused, compiled in ((100, 0, 3), (1, 9, 6), (300, 9, 6)):
        args = inputs(tokens)
        torch.testing.assert_close(model(*args), eager(*args), rtol=1e-4, atol=1e-4)
        stats = graphcomp.stats(model)
        assert (stats.traces, stats.fused, stats.compiled) == (1, fused, compiled)


def test_fusion_can_be_turned_off():
    model = graphcomp.compile(nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 64)).to(DEVICE), fusion=False)
    model(inputs(1)[0])
    assert graphcomp.stats(model).fused == 0


class Variation(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.linear = body, nn.Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, cos, sin):
        return self.body(self, x, cos, sin)


def rope(y, cos, sin, sign=-1):
    a, b = y.view(len(y), -1, 32).chunk(2, -1)
    return torch.cat((a * cos[:, None] + sign * b * sin[:, None], b * cos[:, None] + a * sin[:, None]), -1)


def reused(self, x, cos, sin):
    y = self.linear(x)
    return x + y, y


NEAR_MISSES = {
    "a mean over all tokens": lambda s, x, *_: s.linear(x * torch.rsqrt(x.pow(2).mean() + 1e-5)),
    "a sum in place of the mean": lambda s, x, *_: s.linear(x * torch.rsqrt(x.pow(2).sum(-1, True) + 1e-5)),
    "the epsilon outside the root": lambda s, x, *_: s.linear(x / (x.pow(2).mean(-1, True).sqrt() + 1e-5)),
    "the unbiased variance": lambda s, x, *_: s.linear(
        (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()
    ),
    "two plus the gain": lambda s, x, *_: s.linear(F.rms_norm(x, (WIDTH,), 2 + s.gain, 1e-5)),
    "a little of the input": lambda s, x, *_: s.linear(F.layer_norm(x, (WIDTH,), eps=1e-12) + 0.02 * x),
    "a capped ReLU": lambda s, x, *_: (y := s.linear(x)).relu() - (y - 20).relu(),
    "the quick GELU": lambda s, x, *_: (y := s.linear(x)) * torch.sigmoid(1.702 * y),
    "a scale on the residual itself": lambda s, x, *_: torch.add(s.linear(x), x, alpha=0.5),
    "a product that is also returned": reused,
    "RoPE with a wrong sign": lambda s, x, cos, sin: rope(s.linear(x), cos, sin, sign=1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_resembles_a_pattern_is_left_as_it_is(name):
    eager = Variation(NEAR_MISSES[name]).to(DEVICE)
    model = graphcomp.compile(deepcopy(eager), mode="none")

    args = inputs(1)
    torch.testing.assert_close(model(*args), eager(*args), rtol=1e-4, atol=1e-4)
    extras = ("norm", "silu", "gelu", "residual", "rope")
    assert (
        not [name for name in fusions(model) if any(extra in name for extra in extras)]
        or name == "two plus the gain"
    )


def fused_in(bodies, x):
    """Compile each body around a linear layer of its own, all in one graph, and compare with eager."""
    parts = nn.ModuleList(map(Variation, bodies)).to(DEVICE)

    def function(x):
        return [part(row, None, None) for part, row in zip(parts, x, strict=True)]

    compiled = graphcomp.compile(function, mode="none", strict=True)
    torch.testing.assert_close(compiled(x), function(x), rtol=1e-4, atol=1e-4)
    return fusions(compiled)


def rms(x):
    return F.rms_norm(x, (WIDTH,), eps=1e-5)


def gated(y, product):
    return product(*y.chunk(2, -1))


def test_a_constant_is_never_dropped_however_small():
    tiny = 1e-30
    bodies = [
        lambda s, x, *_: s.linear(x).relu().add(tiny).log().clamp_max(-10),
        lambda s, x, *_: gated(s.linear(x), lambda a, b: (F.gelu(a) + tiny) * b),
        lambda s, x, *_: (y := s.linear(x)).relu() + tiny * y,
        lambda s, x, *_: gated(s.linear(x), lambda a, b: F.silu(a) * (b + tiny)),
        lambda s, x, *_: s.linear(rms(x) + tiny),
        lambda s, x, *_: s.linear(rms(x + tiny) * s.gain),
        lambda s, x, *_: s.linear(rms(x) * (s.gain + tiny)),
        lambda s, x, *_: s.linear((rms(x) + tiny) * s.gain + s.linear.bias),
    ]
    assert fused_in(bodies, [inputs(1)[0] for _ in bodies]) == {
        "linear": 6,
        "linear + relu": 1,
        "rms norm + linear": 1,
    }


def test_the_activations_and_norms_of_transformers_fuse():
    from transformers.activations import ACT2FN
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    names = "gelu gelu_python gelu_new gelu_fast gelu_accurate gelu_pytorch_tanh silu relu".split()
    activations = [ACT2FN[name] for name in names]
    activations.append(lambda y: y * 0.5 * (1.0 + torch.tanh(0.79788456 * y * (1 + 0.044715 * y * y))))
    norms = [kind(WIDTH).to(DEVICE) for kind in (LlamaRMSNorm, GemmaRMSNorm, CohereLayerNorm)]
    bodies = [lambda s, x, *_, f=f: f(s.linear(x)) for f in activations]
    bodies += [lambda s, x, *_, f=f: s.linear(f(x)) for f in norms]

    assert fused_in(bodies, [inputs(1)[0] for _ in bodies]) == {
        "linear + gelu": 2,
        "linear + gelu_tanh": 5,
        "linear + silu": 1,
        "linear + relu": 1,
        "rms norm + linear": 2,
        "layer norm + linear": 1,
    }


@pytest.mark.parametrize("rows", [1, 3])
def test_a_norm_takes_any_layout(rows):
    layouts = [
        lambda x: x[:WIDTH].expand(rows, WIDTH),
        lambda x: x.unfold(0, WIDTH, 3)[:rows],
        lambda x: x[:rows, None].expand(rows, WIDTH),
        lambda x: x[:WIDTH].expand(1, rows, WIDTH),
    ]
    norm, linear = nn.RMSNorm(WIDTH, 1e-5).to(DEVICE).half(), nn.Linear(WIDTH, WIDTH).to(DEVICE).half()

    def function(x):
        return [linear(norm(layout(x + index))) + layout(x) for index, layout in enumerate(layouts)]

    compiled = graphcomp.compile(
        function, dynamic={}, mode="none", strict=True
    )  # x's length counts no tokens
    x = torch.randn(WIDTH + 9).to(norm.weight)
    torch.testing.assert_close(compiled(x), function(x), rtol=5e-3, atol=5e-3)
    assert sum(count for name, count in fusions(compiled).items() if "norm" in name) >= 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: (nn.Linear(WIDTH, 10), torch.randn(1, WIDTH)),
        lambda: (nn.Linear(100, 64), torch.randn(1, 100)),
        lambda: (nn.Linear(WIDTH, 64).double(), torch.randn(1, WIDTH).double()),
    ],
    ids=["narrow", "odd depth", "float64"],
)
def test_odd_layers_take_the_unfused_path(make):
    eager, x = (item.to(DEVICE) for item in make())
    model = graphcomp.compile(deepcopy(eager))
    torch.testing.assert_close(model(x), eager(x))
    assert graphcomp.stats(model).fused == 0


def test_weights_are_read_in_place_so_an_update_needs_no_recapture():
    eager = Decoder(Separate, layers=1).to(DEVICE)
    model, args = graphcomp.compile(deepcopy(eager), mode="full"), inputs(1)
    for _ in range(3):
        model(*args)

    eager = Decoder(Separate, layers=1).to(DEVICE)
    model.load_state_dict(eager.state_dict())

    torch.testing.assert_close(model(*args), eager(*args), rtol=1e-4, atol=1e-4)
    assert graphcomp.stats(model).graphs == 1


def test_a_fused_kernel_reads_an_input_before_the_code_changes_it():
    linear = nn.Linear(WIDTH, WIDTH).to(DEVICE)

    def step(x, last):
        y = linear(F.rms_norm(x, (WIDTH,))) + last
        last.copy_(x)
        x.mul_(-2)
        return y

    compiled, ours = graphcomp.compile(step), torch.randn(2, 1, WIDTH, device=DEVICE)
    ours, theirs = ([row.clone() for row in ours] for _ in range(2))
    for _ in range(3):
        torch.testing.assert_close((compiled(*ours), ours), (step(*theirs), theirs), rtol=1e-4, atol=1e-4)
    assert fusions(compiled) == {"rms norm + linear + residual": 1}


@pytest.mark.parametrize(
    "tokens, pick",
    [(9, lambda x, table: (x[7:8], x[-1:])), (3, lambda x, table: (table[7:8], table[len(x) - 1 : len(x)]))],
    ids=["of the tokens", "of a table"],
)
def test_rows_that_coincide_at_one_size_are_not_one_input(tokens, pick):
    first, second = (nn.Linear(WIDTH, 64).to(DEVICE) for _ in range(2))
    table = inputs(16)[0]

    def function(x):
        one, other = pick(x, table)
        return first(one), second(other)

    compiled, x = graphcomp.compile(function, mode="none"), inputs(tokens)[0]
    torch.testing.assert_close(compiled(x), function(x), rtol=1e-4, atol=1e-4)
    assert fusions(compiled) == {"linear": 2}


def test_a_users_pass_runs_before_ours():
    def relu_to_silu(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.silu.default

    linear, x = nn.Linear(WIDTH, 64).to(DEVICE), inputs(1)[0]
    model = graphcomp.compile(nn.Sequential(linear, nn.ReLU()), passes=[relu_to_silu])

    torch.testing.assert_close(model(x), F.silu(linear(x)), rtol=1e-4, atol=1e-4)
    assert fusions(model) == {"linear + silu": 1}
