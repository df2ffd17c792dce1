"""One mechanism serves every family, and models that it cannot serve run stock."""

import pytest
import torch
import transformers
from families import DEVICE, FAMILIES, assert_same_tokens, build, prompts, twins

import graphcomp


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_stock_tokens_from_one_trace(family, empty_cache):
    ours, stock = twins(build(family), strict=True)
    batch = prompts(9, 3)

    assert_same_tokens(ours, stock, **batch)
    assert_same_tokens(ours, stock, **prompts(1), do_sample=True)
    with torch.no_grad():
        real = batch["attention_mask"].bool()
        torch.testing.assert_close(
            ours(**batch).logits[real], stock(**batch).logits[real], rtol=1e-4, atol=1e-4
        )
    stats = graphcomp.stats(ours)
    assert (stats.traces, stats.fallbacks) == (1, 0)
    assert stats.replays > 0


def test_llama_gets_four_fused_kernels_a_layer():
    stock = build(hidden_size=128, head_dim=32, num_hidden_layers=3)
    ours, _ = twins(stock.half(), compiler="inductor", mode="none", strict=True)

    with torch.no_grad():
        torch.testing.assert_close(
            ours(**prompts(2)).logits, stock(**prompts(2)).logits, rtol=0.03, atol=0.03
        )
    assert graphcomp.stats(ours).fusions == {
        "rms norm + 3 linears + rope": 2,
        "linear + residual": 4,
        "rms norm + 2 linears + gated silu": 2,
    }


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE"),
        ("gpt_oss", {"num_local_experts": 4}, "s_aux"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "keys and values"),
        ("bloom", {}, "attention interface"),
    ],
)
def test_a_model_that_cannot_be_served_runs_stock_with_one_warning(family, settings, cause):
    with pytest.warns(graphcomp.GraphcompWarning, match=cause) as warned:
        ours, stock = twins(build(family, **settings))
        assert_same_tokens(ours, stock, **prompts(5, 2))

    assert sum(each.category is graphcomp.GraphcompWarning for each in warned) == 1
    with pytest.raises(graphcomp.GraphcompError, match=cause):
        twins(stock, strict=True)


def test_a_model_that_mixes_tokens_outside_attention_is_noticed():
    stock = build()
    stock.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(1))

    with pytest.raises(graphcomp.GraphcompError, match="outside attention"):
        twins(stock, strict=True)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-14m"]
)
def test_a_trained_model_gives_the_stock_text_through_a_pipeline(name):
    pipe = transformers.pipeline("text-generation", name, dtype=torch.float32, device=DEVICE)
    pipe.tokenizer.pad_token, pipe.tokenizer.padding_side = pipe.tokenizer.eos_token, "left"
    texts, settings = ["The capital of France is", "Hello"], {"max_new_tokens": 8, "batch_size": 2}
    expected = pipe(texts, do_sample=False, **settings)

    graphcomp.hf.optimize(pipe.model, compiler="eager", strict=True)

    assert pipe(texts, do_sample=False, **settings) == expected
    assert graphcomp.stats(pipe.model).pieces > 0


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "mixtral"])
def test_the_defaults_give_the_stock_tokens_on_a_gpu(family):
    stock = build(family)
    ours = graphcomp.hf.optimize(build(family), strict=True)

    for _ in range(3):  # rehearse, record, replay
        assert_same_tokens(ours, stock, **prompts(9, 3))
        assert_same_tokens(ours, stock, **prompts(5), do_sample=True, top_p=0.9, temperature=0.7)
        assert_same_tokens(ours, stock, **prompts(5), num_beams=3)
    assert graphcomp.stats(ours).replays > 40
