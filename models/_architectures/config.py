"""The sizes and settings of our own decoder."""

import dataclasses
from dataclasses import dataclass

import torch

from graphcomp._errors import GraphcompError
from graphcomp.models._architectures.quantized import Declaration, Storage
from graphcomp.models._architectures.shard import Shard


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


@dataclass(frozen=True, kw_only=True)
class Mixture:
    layers: frozenset[int]  # the others have a dense MLP
    experts: int
    top_k: int
    intermediate_size: int
    renormalize: bool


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
    mixture: Mixture | None = None
    declaration: Declaration | None = None  # how the checkpoint's files are quantised
    storage: tuple[tuple[str, Storage], ...] = ()  # the modules that we hold quantised, by their paths
    shard: Shard | None = None  # the sizes above are the whole model's in any case

    @property
    def layers(self) -> int:
        return len(self.windows)

    def mixture_of(self, layer: int) -> Mixture | None:
        return self.mixture if self.mixture and layer in self.mixture.layers else None

    def kv_bytes(self, dtype: torch.dtype) -> int:
        """What one token takes in the KV cache."""
        return 2 * self.layers * self.held(self.kv_heads) * self.head_size * dtype.itemsize

    @property
    def group(self) -> str | None:
        """The process group that shares the model, if any does."""
        return self.shard.group if self.shard else None

    def held(self, count: int) -> int:
        """How many of the model's KV heads, MLP channels, experts or tokens this process holds."""
        return self.shard.size(count) if self.shard else count

    def sharded(self, shard: Shard) -> "ModelConfig":
        if shard.ranks > (most := min(self.kv_heads, self.intermediate_size, self.vocab_size)):
            raise GraphcompError(
                f"Each rank needs a KV head, so this model runs on {most} at most, not {shard.ranks}."
            )
        if self.mixture and shard.ranks > (most := self.mixture.experts):
            raise GraphcompError(
                f"Each rank needs an expert, so this model runs on {most} at most, not {shard.ranks}."
            )
        return dataclasses.replace(self, shard=shard)
