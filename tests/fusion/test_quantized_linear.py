"""Quantised layers as users meet them: what they compute, store and refuse, and how they compile."""

import math
from copy import deepcopy

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp import GraphcompError
from graphcomp.custom_ops import QuantizedLinear
from graphcomp.custom_ops._quantized.weight import QuantizedWeight
from tests.fusion.decoders import DEVICE, WIDTH, Decoder, Merged, Separate, inputs

# Each goes past the rows up to which a floating layer is fused.
DTYPE, TOKENS = (torch.bfloat16, (1, 5, 70)) if DEVICE == "cuda" else (torch.float32, (1, 2))


def error(result, exact):
    return ((result.double() - exact.double()).norm() / exact.double().norm()).item()


def quantized(decoder, scheme):
    for layer in decoder.layers:
        for name, child in layer.named_children():
            if isinstance(child, nn.Linear):
                group_size = 64 if scheme.startswith("w4") else None
                setattr(layer, name, QuantizedLinear.from_linear(child, scheme, group_size=group_size))
    return decoder


def test_w8a8_rounds_halves_away_from_zero_with_a_scale_for_each_token():
    layer = QuantizedLinear(4, 4, bias=False, scheme="w8a8")
    layer.weight.fill_(torch.eye(4, dtype=torch.int8), torch.tensor([[1.0], [1.0], [1.0], [3.0]]))
    x = torch.tensor([[127, 0.5, -2.5, 1.4], [-254, 1, 5, 0], [0, 0, 0, 0]])
    assert layer(x).tolist() == [[127, 1, -3, 3], [-254, 2, 6, 0], [0, 0, 0, 0]]


def test_a_static_scale_clamps_and_rounds_to_fp8():
    layer = QuantizedLinear(128, 1, bias=False, scheme="w4a8", static_input=True)
    layer.weight.fill_(torch.full((1, 128), -8, dtype=torch.int8), torch.tensor(0.5))
    layer.weight.input_scale.fill_(2)
    x = torch.zeros(2, 128).index_copy(1, torch.tensor([70]), torch.tensor([[1e4], [35.0]]))
    assert layer(x).flatten().tolist() == [-4 * 448 * 2, -4 * 18 * 2]


@pytest.mark.parametrize(
    ("scheme", "group", "largest"),
    [("w8a16", 64, 128), ("w4a16", 32, 8), ("w4a16", 256, 8), ("w4a8", 64, 8), ("w4a8", 128, 8)],
)
def test_numbers_come_back_as_they_went_in(scheme, group, largest):
    with torch.device("meta"):
        weight = QuantizedWeight((2, 6, 256), scheme, group_size=group)
    numbers, scales = (
        torch.randint(-largest, largest, (4, 256), dtype=torch.int8),
        torch.randn(4, 256 // group).half().float(),
    )
    offsets = {"w8a16": torch.randn_like(scales), "w4a16": torch.randint_like(scales, -8, 9)}.get(scheme)
    weight.to_empty(device="cpu").fill_(numbers, scales, offsets, start=2, expert=1)
    shifted = numbers + (0 if offsets is None else offsets.repeat_interleave(group, 1))
    assert torch.equal(weight.dequantize(1)[2:], shifted * scales.repeat_interleave(group, 1))


@pytest.mark.parametrize(
    ("scheme", "scales", "options", "expected"),
    [
        ("mxfp4", torch.tensor([[125]], dtype=torch.uint8), {}, 0.25),
        ("nvfp4", torch.tensor([[1.5]]).to(torch.float8_e4m3fn), {"global_scale": torch.tensor(0.5)}, 0.75),
    ],
)
def test_the_codes_of_four_bit_floats_mean_what_the_standard_says(scheme, scales, options, expected):
    weight, sizes = QuantizedWeight((1, 32), scheme), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    weight.fill_(torch.arange(32, dtype=torch.uint8)[None] % 16, scales, **options)
    assert (weight.dequantize() / expected).tolist() == [(sizes + [-size for size in sizes]) * 2]


def test_the_channels_of_a_group_need_not_be_neighbours():
    layer = QuantizedLinear(128, 32, bias=False, scheme="w4a16", group_size=32, reordered=True, device=DEVICE)
    numbers, scales = torch.randint(-8, 8, (32, 128), dtype=torch.int8), torch.rand(32, 4).half().float()
    index, x = torch.randperm(128) // 32, torch.randn(1, 128, device=DEVICE)
    for start in (16, 0):
        layer.weight.fill_(numbers[start:][:16], scales[start:][:16], start=start, group_index=index)
    expected = (numbers * scales[:, index]).to(DEVICE)
    assert torch.equal(layer.weight.dequantize(), expected)
    assert error(layer(x), x @ expected.T) < 1e-5
    with pytest.raises(GraphcompError, match="same group_index"):
        layer.weight.fill_(numbers[:16], scales[:16], group_index=index.flip(0))


def test_searching_a_range_beats_rounding_over_all_of_it():
    floats, weight = torch.randn(64, 128), QuantizedWeight((64, 128), "w4a16")
    weight.quantize_(floats)
    step = (floats.amax(1, keepdim=True) - floats.amin(1, keepdim=True)) / 15
    assert error(weight.dequantize(), floats) < 0.97 * error((floats / step).round() * step, floats)


def test_fp8_with_a_static_input_scale_quantises_its_activations():
    layer = QuantizedLinear(128, 1, bias=False, scheme="fp8", static_input=True)
    layer.weight.fill_(torch.ones(1, 128).to(torch.float8_e4m3fn), torch.ones(1))
    layer.weight.input_scale.fill_(1)
    assert layer(torch.full((1, 128), 1e4)).item() == 128 * 448


SIZES = {"w8a16": 8.25, "w8a8": 8.25, "fp8": 8.25, "w4a8": 4.25, "w4a16": 4.25, "nvfp4": 4.54, "mxfp4": 4.25}


@pytest.mark.parametrize(
    ("scheme", "most"), [*zip(SIZES, (0.01, 0.02, 0.05, 0.1, 0.1, 0.1, 0.13), strict=True)]
)
def test_a_quantised_copy_is_small_and_close(scheme, most):
    linear = nn.Linear(1024, 64).to(DEVICE)
    linear.weight[3] = 0
    layer, x = QuantizedLinear.from_linear(linear, scheme), torch.randn(2, 3, 1024, device=DEVICE)
    assert error(layer(x), linear(x)) < most
    assert layer(x[:0]).shape == (0, 3, 64)
    assert sum(buffer.nbytes for buffer in layer.buffers()) <= linear.weight.numel() * SIZES[scheme] / 8


def test_casting_a_model_leaves_the_scales_as_they_are():
    layer = QuantizedLinear.from_linear(nn.Linear(128, 32), "w8a16")
    before = layer.weight.dequantize()
    assert torch.equal(layer.to(torch.bfloat16).weight.dequantize(), before)
    assert layer.bias.dtype == torch.bfloat16


def test_a_gradient_is_refused():
    with torch.enable_grad():
        result = QuantizedLinear.from_linear(nn.Linear(8, 8), "w8a8")(torch.ones(1, 8, requires_grad=True))
        with pytest.raises(GraphcompError, match="no gradient"):
            result.sum().backward()


def ints(value, *shape):
    return torch.full(shape, value, dtype=torch.int8)


MISTAKES = {
    "Unknown quantisation scheme 'w2a2'": lambda: QuantizedWeight((8, 128), "w2a2"),
    "128, does not divide a layer's 576 .* group size of 64": lambda: QuantizedWeight((8, 576), "w4a8"),
    "must be 128 or 64, got 32": lambda: QuantizedWeight((8, 128), "w4a8", group_size=32),
    "no static input scale": lambda: QuantizedWeight((8, 128), "w8a16", static_input=True),
    r"in \[-8, 7\], got 8": lambda: QuantizedWeight((8, 128), "w4a8").fill_(ints(8, 8, 128), torch.ones(1)),
    "no room .* at row 4": lambda: QuantizedWeight((8, 4), "w8a8").quantize_(torch.ones(8, 4), start=4),
    r"must broadcast to \[8, 1\], got \[8\]": lambda: QuantizedWeight((8, 4), "w8a8").fill_(
        ints(1, 8, 4), torch.ones(8)
    ),
    "scales of mxfp4 must fit .* got 3": lambda: QuantizedWeight((1, 32), "mxfp4").fill_(
        ints(1, 1, 32).byte(), torch.tensor(3.0)
    ),
    "offsets of w4a16 must fit .* got 0.5": lambda: QuantizedWeight((1, 128), "w4a16").fill_(
        ints(1, 1, 128), torch.ones(1), torch.tensor(0.5)
    ),
    "must put 32 of the 64": lambda: QuantizedWeight((1, 64), "w4a16", group_size=32, reordered=True).fill_(
        ints(1, 1, 64), torch.ones(1), group_index=torch.zeros(64)
    ),
    "not finite": lambda: QuantizedWeight((1, 4), "w8a8").quantize_(torch.full((1, 4), math.nan)),
    r"takes \[..., 8\] .* got \[2, 4\]": lambda: QuantizedLinear(8, 8, scheme="w8a8")(torch.ones(2, 4)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_by_name(message):
    with pytest.raises(GraphcompError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(("layer", "scheme"), [(Merged, "w8a16"), (Separate, "w8a8"), (Merged, "w4a8")])
def test_a_quantised_layer_is_four_fused_products_at_any_size(layer, scheme):
    full = Decoder(layer, layers=1).to(DEVICE, DTYPE)
    full.norm = full.head = nn.Identity()
    eager = quantized(deepcopy(full), scheme)
    model = graphcomp.compile(deepcopy(eager), mode="none")

    for tokens in TOKENS:
        args = inputs(tokens, DTYPE)
        exact = deepcopy(full).double()(*(arg.double() for arg in args))
        assert error(model(*args), exact) <= 1.25 * error(eager(*args), exact)

    qkv, gate_up = (f"{n} {scheme} linears" if layer is Separate else f"{scheme} linear" for n in (3, 2))
    assert graphcomp.stats(model).fusions == {
        f"rms norm + {qkv} + rope": 1,
        f"rms norm + {gate_up} + gated silu": 1,
        f"{scheme} linear + residual": 2,
    }
    assert graphcomp.stats(model).compiled == 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        kinds = [("w8a16", None), ("w8a16", 64), ("w8a8", None), ("w8a8", None)]
        self.layers = nn.ModuleList(
            QuantizedLinear.from_linear(nn.Linear(WIDTH, 32), scheme, group_size=size)
            for scheme, size in kinds
        )
        self.layers.append(nn.Linear(WIDTH, 32))

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def test_only_layers_of_one_format_share_a_launch():
    eager, x = Mixed().to(DEVICE), inputs(1)[0]
    model = graphcomp.compile(deepcopy(eager), mode="none")
    torch.testing.assert_close(model(x), eager(x))
    assert graphcomp.stats(model).fusions == {"w8a16 linear": 2, "2 w8a8 linears": 1, "linear": 1}


@pytest.mark.filterwarnings("ignore:.* slow reference")
def test_a_batch_is_padded_and_replayed_with_no_change_to_its_rows():
    eager = QuantizedLinear.from_linear(nn.Linear(100, 50), "w8a8").to(DEVICE)  # too odd for the kernels
    options = {"mode": "full", "capture_sizes": (8,), "strict": True, "dynamic": {"x": 1}}
    model = graphcomp.compile(deepcopy(eager), compiler="eager", **options)
    for tokens in (3, 5, 7, 2):
        x = torch.randn(2, tokens, 100, device=DEVICE)
        torch.testing.assert_close(model(x), eager(x))
    assert (graphcomp.stats(model).graphs, graphcomp.stats(model).fallbacks) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "lossless"])
def test_a_long_prompt_is_left_to_cublas_and_short_ones_stay_fused(scheme):
    eager = quantized(Decoder(Separate).to(DEVICE, DTYPE), scheme)
    model = graphcomp.compile(deepcopy(eager), strict=True)
    for tokens, compiled in ((5, 3), (300, 6), (40, 6)):
        args = inputs(tokens, DTYPE)
        assert error(model(*args), eager(*args)) < 0.02
        assert (graphcomp.stats(model).compiled, graphcomp.stats(model).fused) == (compiled, 9)


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "rows"), [("w4a8", 1), ("w8a16", 1), ("w4a8", 8), ("w8a8", 64)])
def test_thousands_of_replays_are_bit_identical(scheme, rows):
    model = graphcomp.compile(quantized(Decoder(Merged, layers=4).to(DEVICE, DTYPE), scheme))
    args = inputs(rows, DTYPE)
    first, differing = model(*args), torch.zeros((), dtype=torch.int64, device=DEVICE)
    for _ in range(3000):
        differing += (model(*args) != first).sum()
    assert differing == 0 and graphcomp.stats(model).replays == 3000
