"""Read a checkpoint's config.json for our own decoder, without importing transformers.

Every setting that changes the maths is either honoured or refused by name.
"""

from pathlib import Path
from typing import Any

import torch

from graphcomp._errors import GraphcompError
from graphcomp.models._architectures.config import Llama3Scaling, Mixture, ModelConfig
from graphcomp.models._loading.fields import Fields, UnsupportedSetting
from graphcomp.models._loading.formats import read_declaration

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# What a family means when its file leaves a setting out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "head_dim": 128,
    },
    "mixtral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}

_MIXTURES = ("mixtral", "qwen3_moe")

# Settings for which the decoder has one behaviour only.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
}

_MAX_LAYERS = 1024
_MAX_EXPERTS = 1024


def lacks(folder: Path) -> str | None:
    """The architecture or setting for which a checkpoint needs transformers, if our decoder cannot run it."""
    try:
        _read_maths(Fields.read(folder / "config.json"))
    except UnsupportedSetting as error:
        return str(error)
    return None


def read_config(folder: Path, **overrides: Any) -> ModelConfig:
    fields = Fields.read(folder / "config.json")
    fields.values |= overrides
    family, rope_theta, rope_scaling = _read_maths(fields)
    fields.choice("architectures", ([f"{family.title().replace('_', '')}ForCausalLM"],))

    hidden_size, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise fields.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if (head_size := fields.count("head_dim", hidden_size // heads)) % 2:
        raise GraphcompError(f"{fields.source}: rotary embeddings need an even head_dim, got {head_size}.")

    generation = folder / "generation_config.json"
    eos = Fields.read(generation).ids("eos_token_id") if generation.exists() else None
    attention_bias = family in ("llama", "qwen3", "qwen3_moe") and fields.flag("attention_bias")
    layers = fields.count("num_hidden_layers", most=_MAX_LAYERS)
    dtype_name = "dtype" if fields.get("dtype") else "torch_dtype"
    return ModelConfig(
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=_read_windows(fields, family, layers),
        max_positions=fields.count("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and fields.flag("mlp_bias"),
        qk_norm=family in ("qwen3", "qwen3_moe"),
        tied=fields.flag("tie_word_embeddings"),
        dtype=DTYPES[fields.choice(dtype_name, tuple(DTYPES), "float32")],
        eos_token_ids=eos or fields.ids("eos_token_id"),
        mixture=_read_mixture(fields, family, layers) if family in _MIXTURES else None,
        declaration=read_declaration(fields, folder),
    )


def _read_maths(fields: Fields) -> tuple[str, float, Llama3Scaling | None]:
    """The family and its RoPE. It also fills in the family's defaults."""
    family = fields.one_of("model_type", tuple(_FAMILIES))
    for name, choices in _FIXED.items():
        fields.choice(name, choices)
    fields.values = _FAMILIES[family] | fields.values
    return family, *_read_rope(fields)


def _read_rope(fields: Fields) -> tuple[float, Llama3Scaling | None]:
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = fields.section(name)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise fields.wrong(name, "the same for every layer")
    rope.choice("partial_rotary_factor", (1,))
    theta = (rope if "rope_theta" in rope.values else fields).number("rope_theta", 10000.0)
    if rope.choice("rope_type", ("default", "llama3"), rope.get("type")) != "llama3":
        return theta, None
    return theta, Llama3Scaling(**{key: rope.number(key) for key in Llama3Scaling.__annotations__})


def _read_windows(fields: Fields, family: str, layers: int) -> tuple[int | None, ...]:
    sliding = family in ("mistral", "mixtral") or (family != "llama" and fields.flag("use_sliding_window"))
    if not sliding or fields.get("sliding_window") is None:
        return (None,) * layers

    window = fields.count("sliding_window")
    if family in _MIXTURES:
        return (window,) * layers
    full = 0 if family == "mistral" else fields.count("max_window_layers", 28, least=0)
    names = ("full_attention", "sliding_attention")
    kinds = fields.get("layer_types", [names[layer >= full] for layer in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in names for kind in kinds):
        raise fields.wrong("layer_types", f"{' or '.join(names)} for each of {layers} layers")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _read_mixture(fields: Fields, family: str, layers: int) -> Mixture | None:
    name = "num_local_experts" if "num_local_experts" in fields.values else "num_experts"
    if not (experts := fields.count(name, least=0, most=_MAX_EXPERTS)):
        return None
    is_qwen, sparse = family == "qwen3_moe", frozenset(range(layers))
    if is_qwen:
        step = fields.count("decoder_sparse_step", 1)
        sparse = frozenset(range(step - 1, layers, step)) - fields.ids("mlp_only_layers")
    return Mixture(
        layers=sparse,
        experts=experts,
        top_k=fields.count("num_experts_per_tok", most=experts),
        intermediate_size=fields.count("moe_intermediate_size" if is_qwen else "intermediate_size"),
        renormalize=not is_qwen or fields.flag("norm_topk_prob"),
    )
