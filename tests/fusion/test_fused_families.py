"""What fuses in unmodified transformers models, in a decode step."""

import pytest
import torch

import graphcomp
from graphcomp.models._architectures.hf import dense_kv
from tests.hf import test_hf_encoders, test_hf_seq2seq
from tests.hf.families import build, prompts, twins
from tests.hf.test_hf_recurrent import hybrid

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fusion_alone")]


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


EXPECTED = {
    "gemma3_text": {
        "rms norm + 3 linears",
        "rms norm + rope",
        "linear",
        "post norm + rms norm + 2 linears + gated gelu_tanh",
        "post norm + rms norm + 3 linears",
    },
    "gpt2": {"layer norm + linear", "linear + residual", "layer norm + linear + gelu_tanh"},
    "llama with lora": {
        "rms norm + 3 linears + lora + rope",
        "linear + residual",
        "rms norm + 2 linears + gated silu",
        "linear + lora + residual",
    },
    "qwen3": {
        "rms norm + 3 linears",
        "rms norm + rope",
        "linear + residual",
        "rms norm + 2 linears + gated silu",
    },
}


@pytest.mark.parametrize("name", EXPECTED)
def test_every_layer_of_a_decoder_fuses(name):
    stock = build(name.split()[0], head_dim=32, num_attention_heads=2, num_key_value_heads=1).half()
    ours, stock = twins(with_lora(stock) if "lora" in name else stock, compiler="inductor", mode="none")

    torch.testing.assert_close(ours(**prompts(1)).logits, stock(**prompts(1)).logits, rtol=0.02, atol=0.02)
    fusions = graphcomp.stats(ours).fusions
    assert fusions.keys() | {"linear"} == EXPECTED[name] | {"linear"}  # which may be the head alone
    assert fusions.get("rms norm + rope", 2) == 2


def test_the_four_projections_of_gated_delta_net_share_a_kernel():
    heads = {"linear_num_value_heads": 16, "linear_value_head_dim": 4}  # so two are narrower than any tile
    ours, stock = twins(hybrid(**heads).half(), compiler="inductor", mode="none")

    torch.testing.assert_close(ours(**prompts(1)).logits, stock(**prompts(1)).logits, rtol=0.02, atol=0.02)
    assert graphcomp.stats(ours).fusions["rms norm + 4 linears"] == 1


def test_a_whisper_step_is_six_fused_kernels_a_layer_around_the_dense_attention_kernel(monkeypatch):
    monkeypatch.setattr(dense_kv, "has_kernel", lambda *args: True)  # in the interpreter too
    stock = test_hf_seq2seq.build("whisper").half()
    ours, stock = twins(stock, compiler="inductor", mode="none")
    encoded = stock.get_encoder()(test_hf_seq2seq.inputs("whisper", 5)["input_features"].half())

    settings = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    logits = (model.generate(encoder_outputs=encoded, **settings).logits for model in (ours, stock))
    torch.testing.assert_close(*logits, rtol=0.02, atol=0.02)
    assert graphcomp.stats(ours).fusions == {
        "layer norm + 3 linears + scale": 2,
        "layer norm + linear + scale": 1,
        "layer norm + linear + gelu": 2,
        "linear + residual": 5,
        "layer norm + linear": 1,
    }


def test_a_norm_whose_result_is_also_the_residual_is_computed_once():
    ours, stock = twins(test_hf_encoders.build(num_hidden_layers=1).half(), compiler="inductor", mode="none")
    given = test_hf_encoders.batch(2, 5)

    torch.testing.assert_close(ours(**given), stock(**given), rtol=0.02, atol=0.02)
    fusions = graphcomp.stats(ours).fusions
    assert fusions == {"3 linears": 1, "linear + residual": 2, "linear + gelu": 1, "linear + soft cap": 1}
