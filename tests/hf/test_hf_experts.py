"""transformers' experts run inside the graph, on our op."""

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp import GraphcompWarning

pytest.importorskip("transformers")
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import graphcomp.hf  # before `agree` is patched, so that only the whole model's check is exact
from graphcomp.models._architectures.hf import checks
from tests.conformance import tiny
from tests.hf.families import assert_same_logits, build, prompts, twins

SOME = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTURES = {
    "glm4_moe": SOME | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "llama4_text": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size_mlp": 64,
        "layer_types": ["full_attention"],
        "attn_temperature_tuning": False,
    },
}


def one_layer(family, **settings):
    if family == "gemma4_text":
        settings |= {"layer_types": ["full_attention"], "num_kv_shared_layers": 0}
    model = build(family, num_hidden_layers=1, **settings)
    for name, tensor in model.state_dict().items():
        if "correction_bias" in name or "per_expert_scale" in name or "router" in name:
            tensor.normal_(0, 0.5)
    return model


@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_is_padded_and_replayed_with_no_slower_path(family):
    ours, stock = twins(one_layer(family, **MIXTURES[family]), strict=True)
    for length in (5, 7, 6):
        assert_same_logits(ours, stock, **prompts(length), max_new_tokens=3)

    assert graphcomp.stats(ours).graphs == 2  # for the prompts, and for a decode step
    assert not any("forward" in vars(module) for module in ours.model.layers.modules())


def test_a_gate_that_is_swapped_for_an_unknown_one_runs_right_and_says_that_it_is_slow():
    ours, stock = twins(one_layer("mixtral"))
    assert_same_logits(ours, stock, **prompts(5), max_new_tokens=2)

    for model in (ours, stock):
        model.model.layers[0].mlp.experts.act_fn = nn.Softsign()
    with pytest.warns(GraphcompWarning, match="MixtralExperts has a gate that"):
        assert_same_logits(ours, stock, **prompts(5), max_new_tokens=2)
    assert graphcomp.stats(ours).fallbacks


def test_experts_that_do_more_than_they_declare_run_as_stock():
    stock = one_layer("mixtral")
    stock.model.layers[0].mlp.experts._apply_gate = torch.nn.functional.glu  # which its own forward ignores

    with pytest.warns(GraphcompWarning, match="computes more than"):
        assert_same_logits(*twins(stock), **prompts(5), max_new_tokens=2)


def test_an_experts_function_of_the_users_own_still_runs(monkeypatch):
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "silent", lambda module, hidden, *routing: hidden * 0)
    stock = one_layer("mixtral")
    stock.config._experts_implementation = "silent"

    with pytest.warns(GraphcompWarning, match="'silent', is code of your own"):
        assert_same_logits(*twins(stock), **prompts(5), max_new_tokens=2)


def test_lora_on_the_experts_runs_as_stock_until_it_is_merged():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    ours, stock = twins(peft.get_peft_model(one_layer("mixtral"), config).eval())
    with pytest.warns(GraphcompWarning, match="merge_and_unload"):
        assert_same_logits(ours, stock, **prompts(5), max_new_tokens=2)

    ours = ours.merge_and_unload()
    assert_same_logits(ours, stock, **prompts(5), max_new_tokens=4)
    assert graphcomp.stats(ours).graphs


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_the_first_check_rounds_just_as_stock_does(family, monkeypatch):
    """At full depth, routing makes a large error of any last bit, and the model would run stock."""
    monkeypatch.setattr(checks, "agree", torch.equal)

    model = graphcomp.hf.optimize(next(tiny.candidates(family))().bfloat16(), compiler=None, strict=True)

    assert not graphcomp.stats(model).fallbacks
