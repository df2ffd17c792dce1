"""Read a checkpoint's config.json without importing transformers.

Every setting that changes the maths is either honoured or refused by name.
"""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from graphcomp._errors import GraphcompError
from graphcomp.models._shard import Shard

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
}

# Settings for which the decoder has one behaviour only.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
}

_MAX_LAYERS = 1024
_MAX_SIZE = 2**24


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one for each layer; `None` sees the whole sequence
    max_positions: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    dtype: torch.dtype
    eos_token_ids: frozenset[int]
    shard: Shard | None = None  # the sizes above are the whole model's in any case

    @property
    def layers(self) -> int:
        return len(self.windows)

    def kv_bytes(self, dtype: torch.dtype) -> int:
        """What one token takes in the KV cache."""
        return 2 * self.layers * self.held(self.kv_heads) * self.head_size * dtype.itemsize

    @property
    def group(self) -> str | None:
        """The process group that shares the model, if any does."""
        return self.shard.group if self.shard else None

    def held(self, count: int) -> int:
        """How many of the model's KV heads, MLP channels or tokens this process holds."""
        return self.shard.size(count) if self.shard else count

    def sharded(self, shard: Shard) -> "ModelConfig":
        if shard.ranks > (most := min(self.kv_heads, self.intermediate_size, self.vocab_size)):
            raise GraphcompError(
                f"Each rank needs a KV head, so this model runs on {most} at most, not {shard.ranks}."
            )
        return dataclasses.replace(self, shard=shard)


class Fields:
    """A JSON object whose values are checked as they are read."""

    def __init__(self, values: object, source: str) -> None:
        if not isinstance(values, dict):
            raise GraphcompError(f"{source} must be a JSON object, got {values!r:.60}.")
        self.values: dict[str, Any] = values
        self.source = source

    @classmethod
    def read(cls, path: Path) -> "Fields":
        try:
            return cls(json.loads(path.read_bytes()), str(path))
        except OSError as error:
            raise GraphcompError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise GraphcompError(f"{path} is not valid JSON: {error}. Mend it or fetch it again.") from None

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def wrong(self, name: str, expected: str) -> GraphcompError:
        found = f"got {self.values[name]!r:.80}" if name in self.values else "but it is missing"
        return GraphcompError(f"{self.source}: {name} must be {expected}, {found}.")

    def count(self, name: str, default: int | None = None, *, least: int = 1, most: int = _MAX_SIZE) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(name, f"a whole number from {least} to {most:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = self.values.get(name, default)  # a null is a mistake, which a default would hide
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.wrong(name, "a positive number")
        return float(value)

    def flag(self, name: str) -> bool:
        if not isinstance(value := self.get(name, False), bool):
            raise self.wrong(name, "true or false")
        return value

    def choice(self, name: str, choices: tuple[object, ...], default: Any = None) -> Any:
        value = self.get(name, default)
        if value is not None and value not in choices:
            fix = f"graphcomp runs {', '.join(map(repr, choices))}" if choices else "Use a model without it"
            raise GraphcompError(f"{self.source}: {name} {value!r:.80} is not supported. {fix}.")
        return value

    def token_ids(self, name: str) -> frozenset[int]:
        value = self.get(name, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.wrong(name, "a token id or a list of them")
        return frozenset(ids)


def is_known_family(folder: Path) -> bool:
    """False only for a config that names an architecture, and one that the decoder is not."""
    family = Fields.read(folder / "config.json").get("model_type")
    return not isinstance(family, str) or family in _FAMILIES


def read_config(folder: Path) -> ModelConfig:
    fields = Fields.read(folder / "config.json")
    if (family := fields.choice("model_type", tuple(_FAMILIES))) is None:
        raise fields.wrong("model_type", f"one of {', '.join(_FAMILIES)}")
    fields.choice("architectures", ([f"{family.capitalize()}ForCausalLM"],))
    for name, choices in _FIXED.items():
        fields.choice(name, choices)
    fields.values = _FAMILIES[family] | fields.values

    hidden_size, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise fields.wrong("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if (head_size := fields.count("head_dim", hidden_size // heads)) % 2:
        raise GraphcompError(f"{fields.source}: rotary embeddings need an even head_dim, got {head_size}.")

    generation = folder / "generation_config.json"
    eos = Fields.read(generation).token_ids("eos_token_id") if generation.exists() else None
    attention_bias = family in ("llama", "qwen3") and fields.flag("attention_bias")
    rope_theta, rope_scaling = _read_rope(fields)
    dtype_name = "dtype" if fields.get("dtype") else "torch_dtype"
    return ModelConfig(
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=_read_windows(fields, family),
        max_positions=fields.count("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and fields.flag("mlp_bias"),
        qk_norm=family == "qwen3",
        tied=fields.flag("tie_word_embeddings"),
        dtype=DTYPES[fields.choice(dtype_name, tuple(DTYPES), "float32")],
        eos_token_ids=eos or fields.token_ids("eos_token_id"),
    )


def _read_rope(fields: Fields) -> tuple[float, Llama3Scaling | None]:
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = Fields(fields.get(name, {}), f"{fields.source}: {name}")
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise fields.wrong(name, "the same for every layer")
    rope.choice("partial_rotary_factor", (1,))
    theta = (rope if "rope_theta" in rope.values else fields).number("rope_theta", 10000.0)
    if rope.choice("rope_type", ("default", "llama3"), rope.get("type")) != "llama3":
        return theta, None
    return theta, Llama3Scaling(**{key: rope.number(key) for key in Llama3Scaling.__annotations__})


def _read_windows(fields: Fields, family: str) -> tuple[int | None, ...]:
    layers = fields.count("num_hidden_layers", most=_MAX_LAYERS)
    sliding = family == "mistral" or (family != "llama" and fields.flag("use_sliding_window"))
    if not sliding or fields.get("sliding_window") is None:
        return (None,) * layers

    window = fields.count("sliding_window")
    full = 0 if family == "mistral" else fields.count("max_window_layers", 28, least=0)
    names = ("full_attention", "sliding_attention")
    kinds = fields.get("layer_types", [names[layer >= full] for layer in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in names for kind in kinds):
        raise fields.wrong("layer_types", f"{' or '.join(names)} for each of {layers} layers")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
