"""The kernels against their references: in the interpreter, or on a GPU where there is one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from graphcomp.custom_ops._moe.experts import Experts
from graphcomp.custom_ops._moe.gates import Gate
from graphcomp.custom_ops._moe.layer import reference
from graphcomp.custom_ops._moe.routing import route
from graphcomp.custom_ops._moe.scores import Routing, Scores, route_reference
from graphcomp.custom_ops._quantized.formats import Packed
from tests.moe.experts_rig import DEVICE, KINDS, assert_near, layer_of, make, routing, written_out

run = pytest.importorskip("graphcomp.custom_ops._moe.run")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on NaN in the interpreter

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def agree(experts, kind, x, weights, ids, real=None):
    layer = layer_of(experts)
    actual = run.experts(x, weights, ids, layer, real)
    assert_near(actual, reference(x, weights, ids, layer, real), kind)
    return actual


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", KINDS)
def test_padding_that_holds_nan_reads_no_expert_and_changes_no_real_row(kind):
    experts = make(kind, count=3, hidden=256, dtype=torch.float16, routed_scaling_factor=2.5)
    x, (weights, ids) = torch.randn(5, 256, device=DEVICE).half(), routing(5, 2, -1, 2)
    ids[0], ids[1], ids[3:] = 1, -1, 2
    x[3], x[4], weights[3:] = torch.nan, 6e4, torch.nan
    poisoned = experts.w13 if kind == "float" else experts.w13.scales
    poisoned[2] = torch.nan if poisoned.is_floating_point() else -1 << 23 if kind == "lossless" else -1

    padded = agree(experts, kind, x, weights, ids, torch.tensor([3], dtype=torch.int32, device=DEVICE))
    assert torch.equal(padded[:3], agree(experts, kind, x[:3], weights[:3], ids[:3]))
    assert not padded[[1, 3, 4]].any()


@settings(max_examples=12)
@given(st.data())
def test_any_routing_of_any_shape(data):
    kind, dtype = data.draw(st.sampled_from(list(KINDS))), data.draw(st.sampled_from(DTYPES))
    sizes = (7, 48, 200) if kind == "float" else (128, 384) if kind in ("w4a8", "fp8a8") else (64, 192)
    hidden, inner = data.draw(st.sampled_from(sizes)), data.draw(st.sampled_from(sizes[:2]))
    count, first = data.draw(st.integers(1, 3)), data.draw(st.sampled_from((0, 2)))
    tokens, top_k = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 3))
    experts = make(kind, count, hidden, inner, dtype, first_expert=first)
    x = torch.randn(tokens, 2 * hidden, device=DEVICE).to(dtype)[:, hidden:]
    weights, ids = routing(tokens, top_k, first - 1, first + count + 1)
    agree(experts, kind, x, weights, ids.to(data.draw(st.sampled_from((torch.int32, torch.int64)))))


@pytest.mark.sanitize
@pytest.mark.parametrize(("count", "tokens"), [(40, 90), (4, 60), (2, 150)])
def test_a_crowded_expert_takes_several_tiles(count, tokens):
    experts = make("float", count, hidden=32, inner=16, dtype=torch.float16)
    weights, ids = routing(tokens, 2, -1, 2)
    ids[:, 0] = count - 1
    agree(experts, "float", torch.randn(tokens, 32, device=DEVICE).half(), weights, ids)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("kind", "tokens", "gate"),
    [
        ("mxfp4", 1, Gate(interleaved=True, slope=1.702, limit=2.0, up_offset=1.0)),
        ("mxfp4", 3, Gate(interleaved=True, slope=1.702, limit=2.0, up_offset=1.0)),
        ("nvfp4", 1, Gate()),
        ("lossless", 1, Gate(interleaved=True, slope=1.702, limit=2.0, up_offset=1.0)),
        ("lossless", 1, Gate()),
        ("w4a16", 1, Gate(activation="gelu")),
        ("fp8", 1, Gate(activation="relu2", has_up=False)),
    ],
)
def test_weight_only_experts_take_biases_and_any_gate(kind, tokens, gate):
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float16
    layer = layer_of(make(kind, count=2, hidden=192, inner=64))
    if not gate.has_up:
        layer = layer._replace(w13=Packed(*(t if t is None else t[:, :64].contiguous() for t in layer.w13)))
    bias13, bias2 = (torch.randn(w.values.shape[:2], device=DEVICE).to(dtype) for w in layer[:2])
    layer = layer._replace(gate=gate, bias13=bias13, bias2=bias2)
    x, (weights, ids) = torch.randn(tokens, 192, device=DEVICE).to(dtype), routing(tokens, 2, 0, 2)
    ids[0, 0], ids[0, 1] = (-1, 1) if kind == "nvfp4" else (1, 0)
    assert_near(run.experts(x, weights, ids, layer, None), reference(x, weights, ids, layer, None), kind)


@pytest.mark.parametrize("kind", ["w8a8", "w4a8"])
def test_a_token_that_overflowed_spoils_only_itself(kind):
    experts, x = make(kind, count=2), torch.randn(3, 128, device=DEVICE)
    weights, ids = routing(3, 1, 0, 2)
    x[2] = torch.nan
    actual = run.experts(x, weights, ids, layer_of(experts), None)
    assert_near(actual[:2], written_out(experts, x[:2], weights[:2], ids[:2]), kind)
    assert actual[2].isnan().all()


@pytest.mark.sanitize
@settings(max_examples=12)
@given(st.sampled_from((1, 5, 8, 160)), st.integers(1, 8), st.booleans(), st.sampled_from(DTYPES))
def test_routing_matches_its_reference_on_ties_and_nan(count, top_k, renormalize, dtype):
    torch.manual_seed(count)
    logits, top_k = torch.randn(5, count, device=DEVICE).to(dtype), min(top_k, count)
    logits[1], logits[2, 1::2], logits[3] = logits[1].round(), -torch.inf, torch.nan
    how = Scores(logits), Routing(top_k=top_k, renormalize=renormalize)
    torch.testing.assert_close(run.route(*how), route_reference(*how), equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_prefill_sizes_match_and_repeat_bit_for_bit(kind):
    experts = make(kind, 16, 1024, 768, torch.bfloat16)
    for tokens in (1, 70, 150, 3000):
        x = torch.randn(tokens, 1024, device=DEVICE).bfloat16()
        weights, ids = route(torch.randn(tokens, 20, device=DEVICE), 4)
        assert torch.equal(agree(experts, kind, x, weights, ids), experts(x, weights, ids))


@pytest.mark.gpu
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("held", "inner"), [(32, 2048), (256, 256)])
def test_w4a8_at_full_size(held, inner, static):
    torch.manual_seed(0)
    experts = Experts(held, 7168, inner, scheme="w4a8", static_input=static, device=DEVICE)
    for weight, peak in ((experts.w13, 5.0), (experts.w2, 60.0)):
        weight.values.random_(-128, 128)
        weight.scales.normal_(0, 0.005)
        if static:
            weight.input_scale.fill_(peak / 448)
    for tokens in (1, 2, 4, 8, 16):
        x = torch.randn(tokens, 7168, device=DEVICE).bfloat16()
        weights, ids = route(torch.randn(tokens, 256, device=DEVICE), 8)
        ids[0, 0] = 0
        ids[ids >= held] = -1
        expected = written_out(experts, x, weights, ids)
        assert expected.abs().max() > 0.5
        torch.testing.assert_close(experts(x, weights, ids).double(), expected, rtol=1e-2, atol=0.1)
