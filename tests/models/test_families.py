"""Each family gives transformers' tokens, from files that transformers wrote."""

import pytest
import safetensors.torch
import torch

from tests.models import checkpoints
from tests.models.checkpoints import token_ids

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
FAMILIES = {
    "llama-tied": ("Llama", {"tie_word_embeddings": True, "shard_size": "200KB"}),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-bfloat16": ("Llama", {"dtype": torch.bfloat16}),
    "llama3-rope": ("Llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "mistral-window": ("Mistral", {"sliding_window": 7}),
    "mistral-no-window": ("Mistral", {"sliding_window": None}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True, "shard_size": "200KB"}),
    "qwen2-windows": ("Qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"head_dim": 64}),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "shard_size": "200KB"}),
    "qwen3-moe": ("Qwen3Moe", {"norm_topk_prob": True, "mlp_only_layers": [1], **EXPERTS}),
}
PROMPTS = checkpoints.prompts(1, 6, 21, 70)


def assert_matches_transformers(engine, folder, prompts=PROMPTS, count=6):
    model = checkpoints.reference(folder)
    completions = engine.generate(prompts, max_new_tokens=count, ignore_eos=True, logprobs=True)
    for prompt, completion in zip(prompts, completions, strict=True):
        tokens, logprobs = checkpoints.greedy(model, prompt, count)
        assert completion.token_ids == tokens
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers(name, load, tmp_path):
    family, settings = FAMILIES[name]
    checkpoints.write(tmp_path, family, **settings)
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard_size" in settings)

    engine = load(
        tmp_path, compiler="eager", mode="piecewise", prefill_chunk=32, cache_dir=tmp_path / "cache"
    )

    assert_matches_transformers(engine, tmp_path)
    assert (engine.stats()["body"].traces, engine.stats()["body"].fallbacks) == (1, 0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mixtral", {"num_local_experts": 3, "sliding_window": 7, "stacked": True}),
        ("Qwen3Moe", {"decoder_sparse_step": 2, "attention_bias": True, "stacked": True, **EXPERTS}),
        (
            "Qwen3Moe",
            {"use_sliding_window": True, "sliding_window": 7, "tie_word_embeddings": True, **EXPERTS},
        ),
    ],
)
def test_a_mixture_s_other_settings_match_transformers(family, settings, load, tmp_path):
    checkpoints.write(tmp_path, family, **settings)
    names = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert ("model.layers.1.mlp.experts.gate_up_proj" in names) == ("stacked" in settings)

    assert_matches_transformers(load(tmp_path), tmp_path, PROMPTS[1:3], count=3)


def test_a_published_qwen3_moe_config_means_the_same(load, tmp_path):
    checkpoints.write(tmp_path, "Qwen3Moe", **EXPERTS)
    expected = load(tmp_path).score(PROMPTS[1])

    checkpoints.edit_config(tmp_path, without=["num_local_experts", "mlp_only_layers"], num_experts=5)

    assert load(tmp_path).score(PROMPTS[1]) == expected


@pytest.mark.parametrize("mode", ["none", "piecewise", "full"])
def test_the_triton_backend_matches_transformers(mode, load, tmp_path):
    checkpoints.write(tmp_path, "Mistral", sliding_window=7, num_hidden_layers=2)
    device = "cuda" if torch.cuda.is_available() else "cpu"  # a CPU runs the kernels in the interpreter
    engine = load(tmp_path, device=device, attention="triton", compiler="eager", mode=mode, prefill_chunk=16)

    assert_matches_transformers(engine, tmp_path, checkpoints.prompts(1, 6, 21), count=5)


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_transformers_4_spellings_mean_the_same(key, load, tmp_path):
    checkpoints.write(tmp_path, **FAMILIES["llama3-rope"][1])
    expected = load(tmp_path).score(PROMPTS[-1])

    checkpoints.edit_config(
        tmp_path,
        without=["rope_parameters", "dtype", "head_dim"],
        rope_theta=500,
        rope_scaling={key: "llama3", **LLAMA3},
        torch_dtype="float32",
    )

    assert load(tmp_path).score(PROMPTS[-1]) == expected


def test_a_window_that_qwen2_leaves_off_is_ignored(load, tmp_path):
    checkpoints.write(tmp_path, "Qwen2")
    checkpoints.edit_config(tmp_path, without=["layer_types"], sliding_window=3, max_window_layers=0)

    assert_matches_transformers(load(tmp_path), tmp_path)


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_checkpoint_that_also_stores_its_head(same, load, copy):
    if same:
        tensors = safetensors.torch.load((copy / "model.safetensors").read_bytes())
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        safetensors.torch.save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    checkpoints.edit_config(copy, tie_word_embeddings=True)

    engine = load(copy)

    assert_matches_transformers(engine, copy)
    assert (engine.model.head.output.weight is engine.model.body.embedding.weight) == same


def test_a_tied_checkpoint_that_stores_only_its_head(load, copy):
    tensors = safetensors.torch.load((copy / "model.safetensors").read_bytes())
    del tensors["model.embed_tokens.weight"]
    safetensors.torch.save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    checkpoints.edit_config(copy, tie_word_embeddings=True)

    engine = load(copy)

    assert_matches_transformers(engine, copy, PROMPTS[1:2])
    assert engine.model.head.output.weight is engine.model.body.embedding.weight


def test_dummy_weights_need_only_a_config_and_are_seeded(load, copy):
    for path in copy.iterdir():
        if path.name != "config.json":
            path.unlink()
    checkpoints.edit_config(copy, num_hidden_layers=32)
    first, second = (
        load(copy, dummy_weights=True, dtype="bfloat16").generate(
            PROMPTS[:2], max_new_tokens=3, logprobs=True
        )
        for _ in range(2)
    )

    assert token_ids(first) == token_ids(second)
    assert torch.tensor(first[0].logprobs).isfinite().all()
    assert first[0].text == ""
