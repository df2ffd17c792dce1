"""bfloat16 weights in 12 bits: every bit comes back, from the reference and from the kernels."""

import copy
import pickle

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp import GraphcompError
from graphcomp.custom_ops import QuantizedLinear
from graphcomp.custom_ops._fusion import layer, op
from tests.fusion.decoders import DEVICE


def packed(weight):
    module = QuantizedLinear(*weight.shape[::-1], bias=False, scheme="lossless", device=DEVICE)
    module.weight.quantize_(weight)
    return module


def bits(floats):
    return floats.bfloat16().cpu().view(torch.int16)


def every_number():
    """Each finite one, in rows that need no list, and then in rows that are nearly all listed."""
    numbers = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    numbers = numbers.masked_fill(~numbers.isfinite(), 0)
    return numbers.view(-1, 256), numbers[torch.randperm(len(numbers))].view(-1, 256)


def test_every_finite_number_comes_back():
    for weight in every_number():
        assert torch.equal(bits(packed(weight).weight.dequantize()), bits(weight))


@pytest.mark.parametrize("kind", ["normal", "pruned", "subnormal", "huge outliers"])
@pytest.mark.parametrize("depth", [576, 4096])
def test_a_weight_takes_at_most_77_percent(kind, depth):
    weight = torch.randn(64, depth) * (1e-39 if kind == "subnormal" else 0.02)
    if kind == "pruned":
        weight *= torch.rand_like(weight) < 0.5  # which leaves zeros of both signs
    if kind == "huge outliers":
        weight[:, 5] = 1e30
    module, weight = packed(weight.bfloat16()), weight.bfloat16()

    assert torch.equal(bits(module.weight.dequantize()), bits(weight))
    assert sum(tensor.nbytes for tensor in module.state_dict().values()) <= 0.77 * weight.nbytes


@pytest.mark.parametrize("dtype", [torch.float32] + [torch.bfloat16] * (DEVICE == "cuda"))
def test_the_kernels_multiply_by_the_very_weights(dtype):
    """Through rows of an identity matrix, in each quarter of a row."""
    in_order, shuffled = every_number()
    weight = torch.cat((in_order[1::7], shuffled[:3].masked_fill(torch.arange(256) % 17 > 0, 0)))
    stored, columns = packed(weight).weight, [0, 68, 136, 255, 204]
    x = torch.eye(256, dtype=dtype, device=DEVICE)[columns]
    config = layer.LayerConfig(strides=(len(weight),), scheme="lossless")
    for rows in (slice(None), slice(1, 2), slice(4, 5)):
        operands = layer.Operands(x[rows], [stored.values], scales=[stored.scales], offsets=[stored.offsets])
        assert torch.equal(op.compute(operands, config)[0].float().cpu(), weight.float().T[columns][rows])


def test_longer_lists_survive_copies_and_state_dicts():
    weight = every_number()[1][:32]
    module, fresh = packed(weight), packed(torch.zeros_like(weight))
    fresh.load_state_dict(module.state_dict())

    for each in (fresh, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module.half()):
        assert torch.equal(bits(each.weight.dequantize()), bits(weight))


def test_layers_whose_lists_differ_in_length_are_fused_apart():
    weights = torch.randn(3, 32, 64).bfloat16()
    weights[1, :, :20] *= 2.0**-30

    class Three(nn.ModuleList):
        def forward(self, x):
            return [each(x) for each in self]

    model, x = graphcomp.compile(Three(map(packed, weights)), mode="none"), torch.randn(2, 64, device=DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(torch.stack(model(x)).cpu(), x.cpu() @ weights.float().mT)
    assert graphcomp.stats(model).fusions == {"2 lossless linears": 1, "lossless linear": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: packed(torch.randn(32, 64)), "would round these torch.float32 weights"),
        (lambda: packed(torch.zeros(32, 66)), "multiples of 4, got 66"),
        (lambda: packed(torch.zeros(2, 4)).weight.fill_(torch.zeros(2, 4), torch.ones(1)), "with quantize_"),
    ],
)
def test_what_would_lose_bits_is_refused(call, message):
    with pytest.raises(GraphcompError, match=message):
        call()
