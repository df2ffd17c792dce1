"""The quantised kernels against their reference."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from graphcomp.custom_ops import QuantizedLinear
from graphcomp.custom_ops._fusion import layer, op
from graphcomp.custom_ops._fusion.kernels import run, unpacked
from graphcomp.custom_ops._quantized import formats, linear
from graphcomp.custom_ops._quantized.weight import QuantizedWeight
from tests.fusion.decoders import DEVICE
from tests.fusion.outliers import with_outliers
from tests.fusion.tilings import any_tiles
from tests.ops.test_portability import ROOT, python

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
MANY = 130 if DEVICE == "cuda" else 2  # the interpreter takes its time over each row
FORMATS = [  # of each format, its default, its smallest group and any whole row
    (name, size or "row")
    for name, each in formats.FORMATS.items()
    for size in each.group_sizes
    if size in (each.group_sizes[0], None, min(n or math.inf for n in each.group_sizes))
]


def make(scheme, group, rows, epilogue, depth=256, width=64, dtype=HALF, norm="", static=False, **config):
    def random(*shape):
        return torch.randn(shape).to(DEVICE, dtype)

    group = depth if group == "row" else group
    weights = [QuantizedWeight((width, depth), scheme, group_size=group, device=DEVICE) for _ in range(3)]
    weights = weights[: {"rope": 3, "gate": 2, "add": 1}[epilogue]]
    for weight in weights:
        floats = (random(width, depth) + 0.2) / math.sqrt(depth)
        weight.quantize_(with_outliers(floats) if scheme == "lossless" else floats)
    nudge = 0.25 if scheme == "w8a16" else 0  # whose offsets need not be whole
    operands = layer.Operands(
        x=(random(rows, depth + 8) ** 3)[:, :depth],  # with outliers, as real activations have
        weights=[weight.values for weight in weights],
        biases=[random(width) for _ in weights] if static else [],
        gain=random(depth) if norm else None,
        shift=random(depth) if norm == "layer" else None,
        residual=random(rows, width) if epilogue == "add" else None,
        tables=list(random(rows, 4, 16).unbind(1)) if epilogue == "rope" else [],
        scales=[weight.scales for weight in weights],
        offsets=[weight.offsets + nudge for weight in weights if weight.offsets is not None],
        input_scale=torch.tensor([0.02], device=DEVICE) if static and weights[0].format.activations else None,
    )
    return operands, layer.LayerConfig(
        strides=(width, width, width + 32)[: 3 if epilogue == "rope" else 1],
        scheme=scheme,
        norm=norm,
        eps=1e-5,
        activation="silu" if epilogue == "gate" else "",
        gated=epilogue == "gate",
        rotated=2 if epilogue == "rope" else 0,
        head_size=32 if epilogue == "rope" else 0,
        **config,
    )


def compute(operands, config, pick=0):
    return run.run(operands, config, any_tiles(operands, config, pick))


def assert_matches_reference(operands, config, pick=0):
    # FP8 tensor cores add with 14 bits. After a norm, a last bit can tip an activation to the next number.
    tolerance = 1e-2 if operands.x.dtype == torch.bfloat16 or config.norm else 2e-3
    for ours, theirs in zip(compute(operands, config, pick), layer.reference(operands, config), strict=True):
        assert ours.stride() == theirs.stride()
        assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


@pytest.mark.parametrize("rows", [1, 3])
def test_a_quantised_layer_takes_a_post_norm_and_partial_rope(rows):
    operands, config = make("w8a16", None, rows, "rope", depth=64, norm="rms", post_eps=0.1, unrotated=24)
    tables = [table[:, :4] for table in operands.tables]
    skip = torch.randn(operands.x.shape).to(operands.x)
    assert_matches_reference(operands._replace(skip=skip, post_gain=skip[0] + 1, tables=tables), config)


@pytest.mark.parametrize(("rows", "epilogue"), [(1, "rope"), (5, "add"), (MANY, "gate")])
@pytest.mark.parametrize(("scheme", "group"), FORMATS)
def test_every_format_matches_its_reference_in_every_regime(scheme, group, rows, epilogue):
    assert_matches_reference(*make(scheme, group, rows, epilogue, norm="" if epilogue == "add" else "rms"))


@settings(max_examples=8)
@given(
    st.sampled_from(FORMATS),
    st.sampled_from([1, 1, 3, MANY // 2, MANY]),
    st.sampled_from(["rope", "gate", "add"]),
    st.fixed_dictionaries(
        {
            "depth": st.sampled_from([128, 384]),
            "width": st.sampled_from([32, 96]),
            "dtype": st.sampled_from([HALF, torch.float16, torch.float32]),
            "norm": st.sampled_from(["", "rms", "layer"]),
            "static": st.booleans(),
            "gain_offset": st.sampled_from([0.0, 1.0]),
            "interleaved": st.booleans(),
            "prefetch": st.booleans(),
        }
    ),
    st.integers(0, 99),
)
def test_any_layer_matches_its_reference_with_any_tiles(format, rows, epilogue, rest, pick):
    torch.manual_seed(pick)
    assert_matches_reference(*make(*format, rows, epilogue, **rest), pick)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_new_format_needs_only_its_row_in_the_table(monkeypatch, rows):
    symmetric = formats.WeightFormat("symmetric", "int8", None, (64,), scale_dtype=torch.float16)
    monkeypatch.setitem(formats.FORMATS, "symmetric", symmetric)
    assert_matches_reference(*make("symmetric", 64, rows, "gate"))


def test_a_layer_that_no_compiler_has_fused_takes_the_kernel_on_a_gpu(monkeypatch):
    module = QuantizedLinear.from_linear(torch.nn.Linear(128, 64).to(DEVICE), "w8a16")
    args = torch.randn(1, 128, device=DEVICE), *module.weight.packed, module.bias, "w8a16"
    expected = linear.reference(*args)
    monkeypatch.setattr(op, "has_kernels", lambda device: True)
    monkeypatch.delattr(linear, "linear_reference")

    on_a_gpu = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    torch.testing.assert_close(linear.quantized_linear.redispatch(on_a_gpu, *args), expected)


@pytest.mark.parametrize(
    ("scheme", "group"), [each for each in FORMATS if not formats.FORMATS[each[0]].prepares_input]
)
def test_a_long_prompt_gets_the_dequantised_weight_a_part_at_a_time(monkeypatch, scheme, group):
    dtype, depth = torch.bfloat16 if scheme == "lossless" else HALF, 384 if group == 128 else 320
    operands, config = make(scheme, group, 1, "add", depth=depth, width=96, dtype=dtype)
    weight = formats.Packed(*operands.weights, *operands.scales, (operands.offsets or [None])[0], None)
    monkeypatch.setattr(unpacked, "_SCRATCH", 64 * depth)

    identity, bias = torch.eye(depth, dtype=dtype, device=DEVICE), operands.residual[0]
    floats, rounding = formats.dequantize(weight, config.format).T, torch.finfo(dtype).eps
    tolerances = {
        "rtol": 0 if scheme == "lossless" else 1.5 * rounding,
        "atol": 0 if scheme == "lossless" else 1e-7,
    }
    torch.testing.assert_close(
        unpacked.linear(identity, weight, config.format, None).float(), floats, **tolerances
    )
    assert torch.equal(unpacked.linear(0 * identity, weight, config.format, bias), bias.expand(depth, -1))


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
def test_what_a_weights_memory_held_before_it_was_filled_never_shows():
    """Six groups, whose scales are padded to eight."""
    operands, config = make("mxfp4", None, 3, "add", depth=192)
    weight = QuantizedWeight((64, 192), "mxfp4", device=DEVICE)
    weight.scales.fill_(-1)  # as `to_empty` may leave them
    weight.quantize_(torch.randn(64, 192))
    assert_matches_reference(operands._replace(weights=[weight.values], scales=[weight.scales]), config)


def test_rows_past_the_first_block_are_computed_too():
    assert_matches_reference(*make("w8a16", None, 20, "rope", depth=64, dtype=torch.float32))  # blocks of 16


@pytest.mark.parametrize("rows", [1, 20])
def test_a_lossless_layer_takes_any_number_of_outputs(rows):
    assert_matches_reference(*make("lossless", None, rows, "add", depth=64, width=41, dtype=torch.float32))


@pytest.mark.parametrize("pick", [1, 2])
@pytest.mark.parametrize("rows", [3, 20])
def test_a_lossless_layer_in_bfloat16_takes_the_tiles_of_a_gpu(rows, pick):
    assert_matches_reference(*make("lossless", None, rows, "gate", depth=576, dtype=torch.bfloat16), pick)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("scheme", "peak"), [("w8a8", 127), ("w4a8", 448)])
def test_activations_round_exactly_as_the_reference_does(scheme, peak, rows):
    """Through an identity weight: ties, subnormal numbers and their neighbours."""
    weight = QuantizedWeight((128, 128), scheme, device=DEVICE)
    weight.fill_(torch.eye(128, dtype=torch.int8), torch.ones(1))
    halves = torch.arange(-16, 16) + 0.5
    large = torch.cat((halves[:16], halves[:16].nextafter(torch.zeros(()))))
    large[0] = peak
    small = halves * 2.0**-9 if scheme == "w4a8" else halves
    x = torch.stack((large, small, -large, small)).flatten().repeat(rows, 1)  # no lane holds both kinds
    operands = layer.Operands(x.to(DEVICE), [weight.values], scales=[weight.scales])
    config = layer.LayerConfig(strides=(128,), scheme=scheme)
    torch.testing.assert_close(compute(operands, config), layer.reference(operands, config), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a8", "w4a16", "fp8", "mxfp4", "lossless"])
def test_zeros_give_zeros_and_a_nan_spoils_its_own_row_alone(scheme, rows):
    operands, config = make(scheme, None, rows, "add")
    operands.x.zero_()
    assert torch.equal(compute(operands, config)[0], operands.residual)
    for value in (math.nan, math.inf):
        operands.x[0, 7] = value
        (result,) = compute(operands, config)
        assert not result[0].isfinite().any() and torch.equal(result[1:], operands.residual[1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32] + [torch.bfloat16] * (DEVICE == "cuda"))
@pytest.mark.parametrize(("scheme", "group"), [("w4a16", 32), ("fp8", 128), ("nvfp4", 16), ("mxfp4", 32)])
def test_every_number_is_decoded_exactly(scheme, group, dtype):
    """Through rows of an identity matrix: subnormal numbers, both signs, and each place in a word."""
    weight = QuantizedWeight((64, 256), scheme, group_size=group, device=DEVICE)
    weight.fill_(
        torch.zeros(64, 256).to(formats.DTYPES[weight.format.numbers]),
        2.0 ** -torch.randint(4, (64, 256 // group)),
    )
    codes = (torch.arange(256).view(64, 4, 1) + torch.arange(weight.values.shape[1] // 4)).flatten(1) % 256
    weight.values.copy_(codes.masked_fill((codes % 128 == 127) & (scheme == "fp8"), 0).byte())
    columns = [0, 64, 128, 192, 37, 102, 255]
    x, config = (
        torch.eye(256, dtype=dtype, device=DEVICE)[columns],
        layer.LayerConfig(strides=(64,), scheme=scheme),
    )
    offsets = [] if weight.offsets is None else [weight.offsets]
    for rows in (slice(None), slice(4, 5)):
        operands = layer.Operands(x[rows], [weight.values], scales=[weight.scales], offsets=offsets)
        assert torch.equal(compute(operands, config)[0].float(), weight.dequantize().T[columns][rows])


# Each GPU gets every product that it has the hardware for, or an older one does. The tiles are the largest.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shared_kib", "cases"),
    [
        (80, 163, "w8a8:16 w4a16:1 w4a16:8 fp8:1 nvfp4:1 fp8:64 experts:mxfp4:8 lossless:1"),
        (86, 99, "rope:w4a16:16:32 rope:nvfp4:16"),
        (89, 99, "w8a16:64 w4a16:16 fp8a8:16 experts:fp8:256:64 lossless:8 experts:lossless:512"),
        (90, 227, "w4a8:1 w4a8:16"),
        (120, 99, "w4a8:16 fp8:8 fp8:256 nvfp4:64 experts:mxfp4:1 lossless:256"),
    ],
)
def test_the_kernels_build_within_a_gpus_shared_memory(capability, shared_kib, cases):
    script = ROOT / "tests/fusion/compile_quantized.py"
    shared = python(script, str(capability), str(shared_kib * 1024), *cases.split()).split()
    assert len(shared) >= 2 and max(map(int, shared)) <= shared_kib * 1024


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [1, 5, 130])
@pytest.mark.parametrize("scheme", ["w8a16", "w4a8", "w4a16", "fp8", "nvfp4", "mxfp4", "lossless"])
def test_a_depth_that_fills_no_tile_touches_only_its_own_memory(scheme, rows):
    group = None if scheme.endswith(("fp4", "lossless")) else 64
    assert_matches_reference(
        *make(scheme, group, rows, "rope", depth=576, width=96, norm="rms", prefetch=True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "fp8", "lossless", "w8a16"])
def test_a_prompt_repeats_bit_for_bit(scheme):
    """It takes this many programs for a race between their warps to show."""
    layer = make(scheme, None, 256, "gate", depth=1024, width=24576)
    (first,) = compute(*layer)
    assert all(torch.equal(compute(*layer)[0], first) for _ in range(11))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "depth"), [(1, 28672), (1, 53248), (3, 28672), (2200, 1024)])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "w4a16", "fp8", "lossless"])
def test_the_deepest_layers_and_several_bands_of_rows(scheme, rows, depth):
    assert_matches_reference(*make(scheme, None, rows, "add", depth=depth, width=256))
