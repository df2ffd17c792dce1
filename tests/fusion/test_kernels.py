"""The fused kernels against their reference, and the race that dependent launch could bring."""

import math
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import graphcomp
from graphcomp.custom_ops._fusion import heads, layer
from graphcomp.custom_ops._fusion.kernels import heads as heads_kernel
from graphcomp.custom_ops._fusion.kernels import run, tiles
from tests.fusion.decoders import DEVICE, Decoder, Merged, inputs
from tests.fusion.tilings import any_tiles

DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")


def randomiser(draw, dtype):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    return lambda *shape, scale=1.0: (torch.randn(shape, generator=generator) * scale).to(DEVICE, dtype)


@st.composite
def layers(draw):
    dtype = draw(st.sampled_from(DTYPES))
    rows = draw(st.sampled_from([1, 1, 2, 8, 13, 40] if dtype != torch.float32 else [1]))
    depth = draw(st.sampled_from([64, 192, 512]))
    epilogue = draw(st.sampled_from(["", "act", "gate", "add", "cap", "rope"]))
    count = {"": draw(st.integers(1, 4)), "rope": draw(st.integers(1, 3)), "gate": 2}.get(epilogue, 1)
    is_transposed = draw(st.sampled_from([False, False, True]))
    may_be_ragged = epilogue != "rope" and not is_transposed
    widths = [draw(st.sampled_from([32, 96] + [75, 16] * may_be_ragged)) for _ in range(count)]
    widths = [widths[0]] * 2 if epilogue == "gate" else widths
    norm, has_skip = draw(st.sampled_from(["", "rms", "layer"])), draw(st.booleans())
    rank, adapter_dtype = draw(st.sampled_from([0, 0, 4, 40])), draw(st.sampled_from([dtype, torch.float32]))
    scales = [draw(st.sampled_from([0.5, 0.0, 2.0])) if rank else 0.0 for _ in widths]
    adapted = [width for width, scale in zip(widths, scales, strict=True) if scale]
    unrotated, random = draw(st.sampled_from([0, 8, 24])), randomiser(draw, dtype)
    unbiased = draw(st.sampled_from([(), (0,), (count - 1,)])) if count > 1 and epilogue != "gate" else ()
    biased = [width for at, width in enumerate(widths) if at not in unbiased]

    def weight(width):
        size = 1 / math.sqrt(depth)
        return random(depth, 96, scale=size).T[:width] if is_transposed else random(width, depth, scale=size)

    config = layer.LayerConfig(
        strides=tuple(
            width + draw(st.sampled_from([0, 32])) for width in widths[: 1 if epilogue == "gate" else 4]
        ),
        norm=norm,
        eps=1e-5,
        gain_offset=draw(st.sampled_from([0.0, 1.0])),
        post_eps=0.1,
        post_gain_offset=draw(st.sampled_from([0.0, 1.0])),
        adapter_scales=tuple(scales) if adapted else (),
        activation=draw(st.sampled_from(list(layer.ACTIVATIONS))) if epilogue in ("act", "gate") else "",
        gated=epilogue == "gate",
        scale=draw(st.sampled_from([1.0, -0.3])) if epilogue in ("", "add", "cap") else 1.0,
        unbiased=unbiased,
        cap=1.5 if epilogue == "cap" else 0.0,
        rotated=draw(st.integers(1, count)) if epilogue == "rope" else 0,
        head_size=32,
        unrotated=unrotated,
        interleaved=draw(st.booleans()),
        prefetch=draw(st.booleans()),
    )
    operands = layer.Operands(
        x=random(rows, depth + 8)[:, :depth],
        weights=[weight(width) for width in widths],
        biases=[random(width) for width in biased] if draw(st.booleans()) else [],
        gain=random(depth) if norm and draw(st.booleans()) else None,
        shift=random(depth) if norm and draw(st.booleans()) else None,
        residual=random(rows, widths[0]) if epilogue == "add" else None,
        tables=list(random(rows, 4, 16 - unrotated // 2).unbind(1)) if epilogue == "rope" else [],
        skip=random(rows, depth) if has_skip else None,
        post_gain=random(depth) if has_skip and draw(st.booleans()) else None,
        downs=[random(rank, depth, scale=1 / math.sqrt(depth)).to(adapter_dtype) for _ in adapted],
        ups=[random(width, rank, scale=1 / math.sqrt(rank)).to(adapter_dtype) for width in adapted],
    )
    return operands, config, draw(st.integers(0, 1000))


@st.composite
def head_steps(draw):
    random = randomiser(draw, draw(st.sampled_from(DTYPES)))
    rows, size = draw(st.sampled_from([1, 3, 1, 3, 65])), draw(st.sampled_from([32, 80, 256]))
    counts, norm = (
        draw(st.sampled_from([(1,), (5, 2), (4, 1, 3)])),
        draw(st.sampled_from(["rms", "", "layer"])),
    )
    is_across = bool(norm) and draw(st.booleans())
    config = heads.HeadsConfig(
        starts=tuple(draw(st.sampled_from([0, 32])) for _ in counts),
        counts=counts,
        head_size=size,
        head_stride=size if is_across else size * draw(st.sampled_from([1, 3])),
        interleaved=draw(st.booleans()),
        norm=norm,
        is_across_heads=is_across,
        eps=0.1,
        gain_offset=draw(st.sampled_from([0.0, 1.0])),
        prefetch=draw(st.booleans()),
    )
    gains, shifts = (
        [random(size * (count if is_across else 1)) for count in counts if is_given]
        for is_given in (norm and draw(st.booleans()), norm and draw(st.booleans()))
    )
    tables = random(draw(st.sampled_from([rows, 1])), draw(st.sampled_from([size // 2, 6])), 4).unbind(2)
    inputs = [random(rows, 32 + count * config.head_stride) + 0.5 for count in counts]
    return heads.HeadsOperands(inputs, gains, shifts, tables), config


def assert_same(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[ours.dtype]
        assert ours.stride() == theirs.stride()
        assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


@given(layers())
def test_any_layer_matches_its_reference_with_any_tiles(case):
    operands, config, pick = case
    assert_same(
        run.run(operands, config, any_tiles(operands, config, pick)), layer.reference(operands, config)
    )


@pytest.mark.parametrize(
    ("depth", "is_gated", "has_skip"), [(576, True, False), (1152, False, True), (3136, False, False)]
)
def test_a_small_layer_normalises_each_row_by_itself(depth, is_gated, has_skip):
    """These depths end within a step, and the last is split. Row 0 times the gain overflows float16."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(DEVICE, torch.float16)

    x = random(5, depth) * torch.tensor([1e4, 1, torch.nan, 0.01, 1], device=DEVICE).half()[:, None]
    weights = [random(32, depth, scale=0.003) for _ in range(1 + is_gated)]
    operands = layer.Operands(x, weights, gain=random(depth, scale=8))
    if has_skip:
        operands = operands._replace(skip=random(5, depth), post_gain=random(depth))
    config = layer.LayerConfig(
        strides=(32,), norm="rms", eps=1e-5, post_eps=1e-6, post_gain_offset=1.0, gated=is_gated
    )
    results = run.run(operands, config, tiles._for_small_layer(tiles.Shape.of(operands, config)))
    expected = layer.reference(operands, config)
    for row in (0, 1, 3, 4):
        assert_same([each[row] for each in results], [each[row] for each in expected])


@given(head_steps())
def test_any_norm_and_rope_of_heads_matches_its_reference(case):
    assert_same(heads_kernel.run(*case), heads.reference(*case))


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [1, 5, 64])
def test_a_whole_decoder_touches_only_its_own_memory(rows):
    eager = Decoder(Merged, layers=1).to(DEVICE, torch.float16)
    args = inputs(rows, torch.float16)
    torch.testing.assert_close(
        graphcomp.compile(deepcopy(eager), mode="none")(*args), eager(*args), rtol=0.02, atol=0.02
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8, 64])
def test_ten_thousand_replays_are_bit_identical(rows):
    model = graphcomp.compile(Decoder(Merged, layers=4).to(DEVICE, torch.bfloat16))
    args = inputs(rows, torch.bfloat16)
    first, differing = model(*args), torch.zeros((), dtype=torch.int64, device=DEVICE)
    for _ in range(10_000):
        differing += (model(*args) != first).sum()
    assert differing == 0 and graphcomp.stats(model).replays == 10_000


class Learning(nn.Module):
    """Each call writes the second layer's weight from the first layer's result, just before it is read."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2048, 2048, bias=False), nn.Linear(2048, 2048, bias=False)

    def forward(self, x):
        y = self.first(x)
        overwrite(self.second.weight, y)
        return self.second(y)[:, :64]


@graphcomp.split_op("fusion_tests::overwrite", mutates=["weight"], capturable=True)
def overwrite(weight: torch.Tensor, y: torch.Tensor) -> None:
    # One of our own kernels, which lets its successor start at once.
    config = layer.LayerConfig(strides=(2048,), prefetch=True)
    operands = layer.Operands(y[:1], [SOURCE[0]])
    run.run(operands, config, tiles.choose(tiles.Shape.of(operands, config)), outputs=[weight[:1]])


SOURCE = []


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["none", "full"])
def test_a_weight_that_a_kernel_in_flight_writes_is_not_read_early(mode):
    SOURCE[:] = [torch.randn(2048, 2048, device=DEVICE, dtype=torch.float16) / 45]
    model = graphcomp.compile(Learning().to(DEVICE, torch.float16), mode=mode)
    for _ in range(200):
        x = torch.randn(1, 2048, device=DEVICE, dtype=torch.float16)
        torch.cuda._sleep(1_000_000)  # so that the launches queue up, and start back to back
        result = model(x)
        y = model.first(x)
        torch.testing.assert_close(result[0, 0], (y @ SOURCE[0].T @ y.T)[0, 0], rtol=0.02, atol=0.3)
    assert graphcomp.stats(model).fusions == {"linear": 2}
