"""Random experts and routings, and the experts' maths written out one token at a time."""

import torch
import torch.nn.functional as F

from graphcomp.custom_ops._moe.experts import Experts, _tensors
from graphcomp.custom_ops._moe.layer import Layer
from graphcomp.custom_ops._quantized.formats import FORMATS, Packed
from tests.fusion.outliers import with_outliers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

KINDS = {
    "float": {},
    "w8a8": {"scheme": "w8a8"},
    "w8a16": {"scheme": "w8a16"},
    "w8a16-groups": {"scheme": "w8a16", "group_size": 64},
    "w4a8": {"scheme": "w4a8"},
    "w4a8-static": {"scheme": "w4a8", "group_size": 64, "static_input": True},
    "fp8a8": {"scheme": "fp8a8"},
    "fp8": {"scheme": "fp8", "group_size": 64},
    "w4a16": {"scheme": "w4a16", "group_size": 32},
    "nvfp4": {"scheme": "nvfp4"},
    "mxfp4": {"scheme": "mxfp4"},
    "lossless": {"scheme": "lossless"},
}


def make(kind, count=4, hidden=128, inner=128, dtype=torch.float32, device=DEVICE, **options):
    """Experts whose outputs are of the size of their inputs."""
    torch.manual_seed(0)
    experts = Experts(count, hidden, inner, device=device, dtype=dtype, **KINDS[kind], **options)
    for weight in (experts.w13, experts.w2):
        for expert in range(count):
            # Off centre, so that the offsets of weight-only int8 matter.
            rows = torch.randn(weight.shape[1:], device=device) + torch.randn(
                weight.shape[1], 1, device=device
            )
            rows /= weight.shape[2] ** 0.5
            if kind == "float":
                weight[expert] = rows
            else:
                weight.quantize_(with_outliers(rows) if kind == "lossless" else rows, expert=expert)
        if kind == "w4a8-static":
            weight.input_scale.fill_(2.5 / 448)  # small enough to clamp some
    return experts


def layer_of(experts):
    w13, w2 = Packed(*_tensors(experts.w13)), Packed(*_tensors(experts.w2))
    return Layer(w13, w2, FORMATS.get(experts.scheme), experts.first_expert, experts.routed_scaling_factor)


def routing(tokens, top_k, low, high, device=DEVICE):
    """Weights, and ids in [low, high) that may repeat within a row."""
    weights = torch.rand(tokens, top_k, device=device).softmax(1)
    return weights, torch.randint(low, high, (tokens, top_k), device=device)


def written_out(experts, x, weights, ids):
    """In double precision, with none of the op's code but `dequantize`."""
    ids = (ids - experts.first_expert).tolist()
    pairs = [(t, j, e) for t, row in enumerate(ids) for j, e in enumerate(row) if 0 <= e < experts.experts]
    total = torch.zeros_like(x, dtype=torch.float64)
    if pairs:
        rows = _rounded(x.double(), experts.scheme, experts.w13)
        inner = []
        for token, _, expert in pairs:
            gate, up = (_matrix(experts.w13, expert) @ rows[token]).chunk(2)
            inner.append(F.silu(gate) * up)
        rows = _rounded(torch.stack(inner), experts.scheme, experts.w2)
        for row, (token, slot, expert) in zip(rows, pairs, strict=True):
            total[token] += weights[token, slot] * (_matrix(experts.w2, expert) @ row)
    return total * experts.routed_scaling_factor


def _matrix(weight, expert):
    return (weight[expert] if isinstance(weight, torch.Tensor) else weight.dequantize(expert)).double()


def _rounded(rows, scheme, weight):
    if scheme is None or not FORMATS[scheme].activations:
        return rows
    peak = rows.abs().amax(1, keepdim=True).clamp_min(1e-10)
    if scheme == "w8a8":
        return rows.sign() * (rows.abs() / (peak / 127) + 0.5).floor() * (peak / 127)
    scale = peak / 448 if weight.input_scale is None else weight.input_scale.double()
    return (rows / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale


def assert_near(actual, expected, kind):
    """An activation on the edge between two numbers may round either way, so errors are judged as a whole."""
    bound = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[actual.dtype]
    if FORMATS[KINDS[kind].get("scheme", "w8a16")].activations:
        bound = max(bound, 3e-3 if kind == "w8a8" else 2e-2)
    assert actual.shape == expected.shape
    error, size = (actual.double() - expected.double()).norm(dim=1), expected.double().norm(dim=1)
    assert error.norm() <= bound * size.norm()
    assert (error <= 4 * bound * size).all()
