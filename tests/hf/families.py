"""Small random transformers models, each beside a stock twin."""

from copy import deepcopy

import torch
import transformers

import graphcomp

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 384

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, **MIXED},
    "gemma3_text": MIXED,
    "phi3": {},
    "olmo2": {},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


def build(family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(DEVICE).eval()


def twins(stock=None, **options):
    """With graphs, and without Inductor unless asked."""
    stock = build() if stock is None else stock
    defaults = {"compiler": "eager", "mode": "piecewise", "capture_sizes": (1, 4, 32)}
    return graphcomp.hf.optimize(deepcopy(stock), **defaults | options), stock


def prompts(*lengths):
    """A left-padded batch."""
    ids = torch.randint(
        2, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1)
    )
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def assert_same_tokens(ours, stock, **settings):
    """And the same random state afterwards."""
    results = []
    for model in (ours, stock):
        torch.manual_seed(7)
        tokens = model.generate(**{"max_new_tokens": 8} | settings)
        results.append((tokens.tolist(), torch.rand((), device=DEVICE).item()))
    assert results[0] == results[1]
    return tokens
