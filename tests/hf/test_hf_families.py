"""One mechanism serves every family, and models that it cannot serve run stock."""

import pytest
import torch
import transformers
from families import (
    DEVICE,
    FAMILIES,
    MIXED,
    MULTIMODAL,
    assert_same_logits,
    assert_same_tokens,
    build,
    build_multimodal,
    cache_of,
    multimodal_prompts,
    prompts,
    twins,
)

import graphcomp


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_stock_tokens_from_one_trace_of_each_half(family, empty_cache):
    ours, stock = twins(build(family), strict=True)
    batch = prompts(9, 3)

    assert_same_tokens(ours, stock, **batch)
    assert_same_tokens(ours, stock, **prompts(1), do_sample=True)
    with torch.no_grad():
        torch.testing.assert_close(ours(**batch).logits, stock(**batch).logits, rtol=1e-4, atol=1e-4)
    stats = graphcomp.stats(ours)
    assert (stats.traces, stats.fallbacks, stats.stock_loops) == (2, 0, {})
    assert stats.replays > 0


@pytest.mark.slow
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
        (
            "bamba",
            {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
            "state other than",
        ),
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
    mlp = stock.model.layers[0].mlp
    mlp.forward = lambda x: x.cumsum(1)

    with pytest.raises(graphcomp.GraphcompError, match="outside attention"):
        twins(stock, strict=True)


def test_chunks_are_served_up_to_the_length_at_which_the_cache_sets_a_temperature():
    """Llama 4 scales the queries of its global layers by a function of its cache's length."""
    settings = {"intermediate_size_mlp": 64, "moe_layers": [], "attention_chunk_size": 3, "floor_scale": 12}
    ours, stock = twins(
        build("llama4_text", **settings, no_rope_layers=[1, 0], attn_scale=5.0), compiler=None
    )

    assert_same_logits(ours, stock, **prompts(7, 3), max_new_tokens=5)
    with pytest.warns(graphcomp.GraphcompWarning, match="past 11 tokens"):
        assert_same_logits(ours, stock, **prompts(7, 3), max_new_tokens=9)


def test_sinks_are_served():
    ours, stock = twins(build("gpt_oss", num_local_experts=4, **MIXED), compiler=None, strict=True)
    for model in (ours, stock):
        model.model.layers[0].self_attn.sinks.data += torch.arange(4, device=DEVICE)

    assert_same_logits(ours, stock, **prompts(7, 3))
    with torch.no_grad():
        torch.testing.assert_close(
            *(model(**prompts(7, 3)).logits for model in (ours, stock)), rtol=1e-4, atol=1e-4
        )


def test_latent_attention_is_served_where_its_cache_is_not_seen():
    sizes = {
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    }
    ours, stock = twins(build("deepseek_v3", **sizes, num_key_value_heads=4, first_k_dense_replace=2))

    assert_same_tokens(ours, stock, **prompts(7, 3))
    assert graphcomp.stats(ours).replays and not graphcomp.stats(ours).stock_loops
    with pytest.warns(graphcomp.GraphcompWarning, match="latent attention"):
        assert_same_logits(ours, stock, **prompts(7, 3))


@pytest.mark.parametrize("family", ["roberta", "opt"])
def test_default_positions_are_the_models_own(family):
    """RoBERTa counts from its pad token's id, and OPT skips what the mask hides."""
    ours, stock = twins(build(family, is_decoder=True, word_embed_proj_dim=64), compiler=None)

    with torch.no_grad(), pytest.warns(graphcomp.GraphcompWarning, match="count positions"):
        for batch in (prompts(6), prompts(6, 3)):
            torch.testing.assert_close(ours(**batch).logits, stock(**batch).logits, rtol=1e-4, atol=1e-4)
    assert_same_tokens(ours, stock, **prompts(6, 3))


def test_a_head_that_is_called_decoder_is_not_taken_for_one():
    assert_same_tokens(*twins(build("modernbert-decoder"), compiler=None, strict=True), **prompts(6, 3))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_follows_the_length_as_stock_does(rope, empty_cache):
    rope = rope | {"rope_theta": 1e2, "original_max_position_embeddings": 8}
    positions = 8 if rope["rope_type"] == "dynamic" else 32
    ours, stock = twins(build(rope_parameters=rope, max_position_embeddings=positions), strict=True)

    for length in (4, 12, 3):
        assert_same_logits(ours, stock, **prompts(length, 2))
    assert graphcomp.stats(ours).traces == 2


@pytest.mark.filterwarnings("ignore:.*attention_mask is not a 2D")  # transformers 5.17 rereads one token
def test_a_model_that_rereads_its_prompt_at_some_length_gets_to():
    """Phi-3 drops its cache where `longrope` changes frequencies."""
    rope = {"rope_type": "longrope", "rope_theta": 1e2, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    ours, stock = twins(
        build("phi3", rope_parameters=rope, original_max_position_embeddings=8), compiler=None
    )

    assert_same_logits(ours, stock, **prompts(5), max_new_tokens=9)
    assert list(graphcomp.stats(ours).stock_loops) == ["the model prepares a step in its own way"]


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_model_is_served_on_text_and_after_an_image(family):
    ours, stock = twins(build_multimodal(family))
    text, image = multimodal_prompts(family)

    assert_same_logits(ours, stock, **text)
    with pytest.warns(graphcomp.GraphcompWarning, match="the call sets"):
        assert_same_logits(ours, stock, **image)
        assert_same_tokens(ours, stock, **image)
    stats = graphcomp.stats(ours)
    assert (stats.fallbacks, stats.stock_loops) == (2, {})  # the two prompts with an image


def test_a_multimodal_model_keeps_its_graphs_from_one_generate_to_the_next():
    ours, stock = twins(build_multimodal("qwen3_vl"))
    text, _ = multimodal_prompts("qwen3_vl")
    for _ in range(2):
        assert_same_tokens(ours, stock, **text)
    warm = graphcomp.stats(ours)

    assert_same_tokens(ours, stock, **text)

    stats = graphcomp.stats(ours)
    assert (stats.traces, stats.graphs) == (warm.traces, warm.graphs) and stats.replays > warm.replays


def test_a_bare_decoder_is_served_on_embeddings():
    stock = build().model
    del stock.embed_tokens
    ours, _ = twins(stock, strict=True)
    embeddings, results = torch.randn(2, 7, 64, device=DEVICE), []

    with torch.no_grad():
        for model in (ours, stock):
            first = model(inputs_embeds=embeddings[:, :6])
            second = model(inputs_embeds=embeddings[:, 6:], past_key_values=cache_of(first))
            results.append((first.last_hidden_state, second.last_hidden_state))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert graphcomp.stats(ours).traces == 1


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"])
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
