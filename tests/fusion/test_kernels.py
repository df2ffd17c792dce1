"""The fused kernels against their reference, and the race that dependent launch could bring."""

import math
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import graphcomp
from graphcomp.custom_ops._fusion import layer
from graphcomp.custom_ops._fusion.kernels import run, tiles
from tests.fusion.decoders import DEVICE, Decoder, Merged, inputs
from tests.fusion.tilings import any_tiles


@st.composite
def layers(draw):
    dtype = draw(st.sampled_from([torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")))
    rows = draw(st.sampled_from([1, 1, 2, 8, 13, 40] if dtype != torch.float32 else [1]))
    depth, epilogue = (
        draw(st.sampled_from([64, 192, 512])),
        draw(st.sampled_from(["", "act", "gate", "add", "rope"])),
    )
    count = {"": draw(st.integers(1, 3)), "rope": draw(st.integers(1, 3)), "gate": 2}.get(epilogue, 1)
    widths = (
        [draw(st.sampled_from([32, 96]))] * 2
        if epilogue == "gate"
        else [draw(st.sampled_from([32, 96])) for _ in range(count)]
    )
    norm = draw(st.sampled_from(["", "rms", "layer"]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))

    def random(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(DEVICE, dtype)

    config = layer.LayerConfig(
        strides=tuple(
            width + draw(st.sampled_from([0, 32])) for width in widths[: 1 if epilogue == "gate" else 3]
        ),
        norm=norm,
        eps=1e-5,
        gain_offset=draw(st.sampled_from([0.0, 1.0])),
        activation=draw(st.sampled_from(list(layer.ACTIVATIONS))) if epilogue in ("act", "gate") else "",
        gated=epilogue == "gate",
        rotated=draw(st.integers(1, count)) if epilogue == "rope" else 0,
        head_size=32,
        interleaved=draw(st.booleans()),
        prefetch=draw(st.booleans()),
    )
    operands = layer.Operands(
        x=random(rows, depth + 8)[:, :depth],
        weights=[random(width, depth, scale=1 / math.sqrt(depth)) for width in widths],
        biases=[random(width) for width in widths] if draw(st.booleans()) else [],
        gain=random(depth) if norm and draw(st.booleans()) else None,
        shift=random(depth) if norm and draw(st.booleans()) else None,
        residual=random(rows, widths[0]) if epilogue == "add" else None,
        tables=list(random(rows, 4, 16).unbind(1)) if epilogue == "rope" else [],
    )
    return operands, config, draw(st.integers(0, 1000))


def assert_matches_reference(operands, config, chosen):
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[operands.x.dtype]
    for ours, theirs in zip(
        run.run(operands, config, chosen), layer.reference(operands, config), strict=True
    ):
        assert ours.stride() == theirs.stride()
        assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


@given(layers())
def test_any_layer_matches_its_reference_with_any_tiles(case):
    operands, config, pick = case
    assert_matches_reference(operands, config, any_tiles(operands, config, pick))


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
