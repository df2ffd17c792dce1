"""The mixtures of transformers' families, fused: a norm, the family's own block, and the residual."""

from copy import deepcopy
from unittest import mock

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp._codegen import fused_calls
from graphcomp.custom_ops._moe import fused
from graphcomp.custom_ops._quantized.weight import QuantizedWeight

pytest.importorskip("triton")
transformers = pytest.importorskip("transformers")
from graphcomp.models._architectures.hf.experts import ModelExperts, prepare_to_quantize  # noqa: E402
from tests.hf.families import DEVICE, SHAPE  # noqa: E402

SOME = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
GROUPED = SOME | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
DEEPSEEK = GROUPED | {"first_k_dense_replace": 0, "n_shared_experts": 2}
WHOLE, SHARED = "routing + experts + residual", "routing + experts + shared expert + residual"
BLOCKS = {
    "qwen3_moe": (SOME | {"num_experts": 5, "norm_topk_prob": True}, WHOLE),
    "gpt_oss": ({"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48}, WHOLE),
    "deepseek_v2": (DEEPSEEK | {"topk_method": "group_limited_greedy"}, SHARED),
    "deepseek_v3": (DEEPSEEK, SHARED),
    "qwen2_moe": (SOME | {"num_experts": 4, "shared_expert_intermediate_size": 64}, SHARED),
}


class Block(nn.Module):
    def __init__(self, family, **settings):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SHAPE | {"num_hidden_layers": 1} | settings)
        layer = transformers.AutoModel.from_config(config, experts_implementation="eager").layers[0]
        self.norm, self.mlp = layer.post_attention_layernorm, layer.mlp
        for tensor in self.state_dict().values():  # large enough to reach any clamp
            tensor.normal_(0, 0.4)

    def forward(self, x):
        result = self.mlp(self.norm(x))
        return x + (result[0] if isinstance(result, tuple) else result)


def fusions_of(stock, dtype=torch.float32, change=lambda block: None):
    """Run the block on the kernels, at one row and at a few, and hold it to stock in float32."""
    ours = deepcopy(stock).to(DEVICE, dtype).eval()
    stock = deepcopy(ours).float()
    change(ours)
    ModelExperts(list(ours.modules())).switch()
    graphcomp.compile(ours, dynamic={"x": 0}, mode="none", strict=True)
    with torch.no_grad(), mock.patch.object(fused, "uses_kernels", lambda *_: True):
        for tokens in (1, 3) if dtype != torch.float32 else (1,):
            x = torch.randn(tokens, 1, 64).to(DEVICE, dtype)
            expected = stock(x.float())
            assert (ours(x) - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()
    return graphcomp.stats(ours).fusions


@pytest.mark.parametrize("family", BLOCKS)
def test_a_mixture_fuses_whole_and_gives_what_stock_does(family):
    settings, name = BLOCKS[family]
    expected = {"rms norm + router": 1, name: 1}
    if name == SHARED:  # One row has a variant of its own. For more, the shared expert's end is a layer.
        expected = {"rms norm + router": 2, name: 2, "2 linears + gated silu": 2, "linear": 1}

    assert fusions_of(Block(family, **settings), torch.float16) == expected


def test_quantised_experts_with_a_gate_and_biases_fuse_whole():
    stock = Block("gpt_oss", **BLOCKS["gpt_oss"][0] | {"intermediate_size": 64})
    weights = {}
    for name in ("gate_up_proj", "down_proj"):
        floats = getattr(stock.mlp.experts, name).data.mT
        weights[name] = weight = QuantizedWeight(floats.shape, "mxfp4")
        for expert, each in enumerate(floats):
            weight.quantize_(each, 0, expert)
        floats.copy_(weight.dequantize())

    def quantize(block):
        prepare_to_quantize(block.mlp.experts)
        for name, weight in weights.items():
            delattr(block.mlp.experts, name)
            setattr(block.mlp.experts, name, weight.to(DEVICE))

    name = "routing + mxfp4 experts + residual"
    assert fusions_of(stock, torch.float16, quantize) == {"rms norm + router": 1, name: 1}


@pytest.mark.parametrize(("tokens", "kernels"), [(1, 3), (3, 5)])
def test_a_mixtures_kernels_can_be_started_with_no_memory(tokens, kernels):
    calls = []
    with mock.patch.object(fused_calls, "start_kernels", lambda found, sizes: calls.extend(found)):
        model = Block("qwen2_moe", **BLOCKS["qwen2_moe"][0]).to(DEVICE).half().eval()
        ModelExperts(list(model.modules())).switch()
        graphcomp.compile(model, dynamic={"x": 0}, mode="none")
        with torch.no_grad():
            for rows in (2, 4):
                model(torch.zeros(rows, 1, 64).to(DEVICE).half())

    with (
        mock.patch.object(fused_calls, "interpreted", lambda: False),
        mock.patch.object(fused, "uses_kernels", lambda *_: True),
        mock.patch("graphcomp.custom_ops._moe.run.launch") as launch,
    ):
        fused_calls.start_kernels([call for call in calls if "linear" not in call.op], (tokens,))
    assert len({id(call.args[0]) for call in launch.call_args_list}) == kernels
