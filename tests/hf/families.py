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
GEMMA4 = {
    "sliding_window": 4,
    "layer_types": MIXED["layer_types"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "global_head_dim": 32,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, **MIXED},
    "gemma3_text": MIXED,
    "gemma4_text": GEMMA4,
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


IMAGE = VOCABULARY - 8  # the id of the image token; the next few are special too
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": {
        "text_config": SHAPE | MIXED,
        "vision_config": VISION | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
    },
    "qwen3_vl": {
        "text_config": SHAPE
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [4, 2, 2]}},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "patch_size": 2,
        }
        | {"out_hidden_size": 64, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        "image_token_id": IMAGE,
        "video_token_id": IMAGE + 1,
        "vision_start_token_id": IMAGE + 2,
    },
}


def build_multimodal(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **deepcopy(MULTIMODAL[family]))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.dim() == 2 and not weight.any():  # a projection of zeros would hide the image
            torch.nn.init.normal_(weight)
    return model.to(DEVICE).eval()


def multimodal_prompts(family):
    """What the family's processor gives for text alone, and for text with an image."""
    types = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
    text = prompts(7, 4)
    ids = torch.tensor([[5, IMAGE + 2, *[IMAGE] * 4, 6, 7]])
    image = {"input_ids": ids, "attention_mask": torch.ones_like(ids), types: (ids == IMAGE).long()}
    if family == "gemma3":
        image["pixel_values"] = torch.randn(1, 3, 8, 8)
    else:
        image |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image = {name: tensor.to(DEVICE) for name, tensor in image.items()}
    return text | {types: torch.zeros_like(text["input_ids"])}, image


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


def assert_same_logits(ours, stock, **settings):
    """At every step of `generate`."""
    settings = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True} | settings
    torch.testing.assert_close(
        *(model.generate(**settings).logits for model in (ours, stock)), rtol=1e-4, atol=1e-4
    )
