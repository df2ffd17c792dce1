"""What fuses in unmodified transformers models, in a decode step."""

import pytest
import torch

import graphcomp
from tests.hf.families import build, prompts, twins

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
