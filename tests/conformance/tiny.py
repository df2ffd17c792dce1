"""Build a tiny random model of any causal-LM family in transformers, and inputs for it.

A family's default config is shrunk by the names of its fields. It keeps one layer of each kind that it has.
"""

import dataclasses
import re
from copy import deepcopy

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, WIDTH, HEADS, HEAD = 256, 64, 4, 16
FIRST_SPECIAL = 200  # prompts stay below it
MAX_PARAMETERS = 20e6

LAYERS = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth|num_blocks"
# The first pattern that matches a whole name gives the field its value.
SIZES = {
    LAYERS: 2,
    r"index(er_kv|_num)_heads": 1,
    r".*vocab_size(_per_layer_input|_base)?|.*_group_vocab": VOCABULARY,
    r"hidden_size_per_layer_input|.*_rank|.*_lowrank|(mamba_d_|ssm_)?state(_size)?": 16,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"(mamba_n|mamba_num|n_mamba)_heads": 2 * WIDTH // HEAD,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*head_(dim|size)|(mamba_)?d_head|dim_head|kv_channels": HEAD,
    r".*(key_value|kv|num_key)_heads": 2,
    r"(.*_)?(n|num|attention)_(.*_)?heads?|attention_heads": HEADS,
    r".*(intermediate|ffn|feed_forward).*_(size|dim)(_mlp)?|ffn_dim|d_inner|dff|dim_ff": 96,
    r".*hidden_size(_global)?|d_model|n_embd|.*emb(ed|edding)?_(dim|size)": WIDTH,
    r"num_experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"n_groups?|mamba_n_groups|topk_group|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
    r"n_shared_experts|n_(in|out)put_layers": 1,
    r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size": 6,  # shorter than the prompts
    r"(mamba_)?chunk_size|image_size|index_topk|indexer_budget": 8,
    r"indexer_compress_ratio": 2,
    r"patch_size|mm_tokens_per_image|image_seq_length": 4,
    r"initializer_range|init_std": 0.15,
}

SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KV["layer_types"] = ["sliding_attention", "full_attention"] * 2
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [4, 2, 2]}}
# What the names cannot tell, and what a family's checkpoints use although its defaults do not.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gemma3n_text": SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": SHARED_KV | {"global_head_dim": 2 * HEAD},
    "gemma4_text+experts": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 96},
    "gemma4": {"vision_config": {}},
    "gemma4_vision": {"pooling_kernel_size": 2, "position_embedding_size": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "qk_nope_head_dim": 8},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD},
    "qwen2_5_vl_text": MROPE,
    "qwen2_5_vl_vision": {"window_size": 16, "fullatt_block_indexes": [1]},
    "qwen3_vl_text": MROPE,
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
}
WITH_IMAGES = ("gemma3", "gemma4", "llava", "qwen2_5_vl", "qwen3_vl")
FAMILIES = sorted(
    {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_IMAGES, *(key for key in SETTINGS if "+" in key)}
)


def candidates(family):
    """Functions that each build a model. Use the first whose model runs: the later ones are larger."""
    for layers in (None, 4, 8):
        for fills_blanks in (False, True):
            yield lambda plan=(layers, fills_blanks): _model(family, *plan)


def _model(family, layers, fills_blanks):
    kind = CONFIG_MAPPING[family.partition("+")[0]]
    config = kind(
        **_shrunk(kind(), layers, fills_blanks) | deepcopy(SETTINGS[family] if "+" in family else {})
    )
    auto = (
        transformers.AutoModelForImageTextToText
        if family in WITH_IMAGES
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        if (count := auto.from_config(deepcopy(config)).num_parameters()) > MAX_PARAMETERS:
            raise MemoryError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight.data += 0.2 * torch.randn_like(weight)  # zeros and ones would hide what they take part in
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


def _shrunk(config, layers, fills_blanks):
    """Arguments for a small config of the same class."""
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    special = iter(range(FIRST_SPECIAL, VOCABULARY))
    settings = {}
    for name, default in fields.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
        is_number = type(default) in (int, float) and default > 0 and default != 1  # 0 and 1 are switches
        if size and (is_number or (default is None and fills_blanks)):
            settings[name] = size
        elif re.search(r"token_(id|index)$", name) and type(default) is int and default >= FIRST_SPECIAL:
            settings[name] = next(special)
        elif isinstance(part := vars(config).get(name), PreTrainedConfig):
            settings[name] = type(part)(**_shrunk(part, layers, fills_blanks))
    if "is_decoder" in fields:  # BERT's relatives
        settings["is_decoder"] = True
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:  # latent attention has no groups
        settings["num_key_value_heads"] = HEADS
    counts = [name for name in fields if re.fullmatch(LAYERS, name) and name in settings]
    if counts and not layers:
        layers, lists = _one_layer_of_each_kind(config, fields, getattr(config, counts[0]))
        settings |= lists
    settings |= dict.fromkeys(counts, layers)
    for name, value in deepcopy(SETTINGS.get(config.model_type, {})).items():
        if value == {}:  # a part that is absent by default
            kind = config.sub_configs[name]
            value = kind(**_shrunk(kind(), None, False))
        settings[name] = value
    return settings


def _one_layer_of_each_kind(config, fields, count):
    """How many layers that takes, and each list that has an item for every layer, cut down to them."""
    lists = {name: vars(config).get(name) for name in fields}
    lists = {name: items for name, items in lists.items() if isinstance(items, list) and len(items) == count}
    lists = {name: items for name, items in lists.items() if items != list(range(count or 0))}
    kinds = list(map(repr, zip(*lists.values(), strict=True)))
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else [0, -1]
    return len(kept), {name: [items[index] for index in kept] for name, items in lists.items()}


def text_prompts():
    """One prompt, and a batch that is padded on the left."""
    ids = torch.randint(5, 100, (2, 9), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    ids[1, :4] = mask[1, :4] = 0
    return [{"input_ids": ids[:rows], "attention_mask": mask[:rows]} for rows in (1, 2)]


def image_prompt(config):
    """What the family's processor would give for text around an image of four tokens."""
    start = getattr(config, "vision_start_token_id", 6)
    ids = torch.tensor([[5, start, *[config.image_token_id] * 4, 7, 8]])
    is_image, generator = (ids == config.image_token_id).long(), torch.Generator().manual_seed(2)
    if config.model_type.startswith("qwen"):  # 4 x 4 patches of two frames, merged 2 x 2
        shape, others = (16, 96), {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": is_image}
    elif config.model_type == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
        shape, others = (1, 16, 48), {"image_position_ids": places, "mm_token_type_ids": is_image}
    else:
        shape, others = (1, 3, 8, 8), {"token_type_ids": is_image} if config.model_type == "gemma3" else {}
    pixels = torch.rand(shape, generator=generator)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels, **others}
