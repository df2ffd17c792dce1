"""One decoder for Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE, in plain PyTorch, on packed tokens.

All layers run the same code, so a dense body compiles to three pieces however deep it is. The head is
separate because it runs on one row per request, where the body runs on every token.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphcomp
from graphcomp._torch.collectives import summed
from graphcomp.custom_ops import Attention
from graphcomp.custom_ops._attention.block import block_attention
from graphcomp.custom_ops._moe.experts import Experts
from graphcomp.custom_ops._moe.routing import route
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.shard import WHOLE


def rotary_table(config: ModelConfig, length: int, device: torch.device) -> Tensor:
    """Cosines, then sines: `[length, 1, head_size]`."""
    channels = torch.arange(0, config.head_size, 2, dtype=torch.float32, device=device)
    frequency = 1 / config.rope_theta ** (channels / config.head_size)
    if scaling := config.rope_scaling:
        # Channels that turn few times within the trained length slow down; those that turn often do not.
        turns = scaling.original_max_position_embeddings * frequency / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequency = torch.lerp(frequency / scaling.factor, frequency, kept.clamp(0, 1))
    angle = torch.arange(length, dtype=torch.float32, device=device)[:, None, None] * frequency
    return torch.cat((angle.cos(), angle.sin()), dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # x: [tokens, heads, head_size], cos and sin: [tokens, 1, head_size / 2]
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        hidden, size, eps = config.hidden_size, config.head_size, config.norm_eps
        kv_heads, inner = config.held(config.kv_heads), config.held(config.intermediate_size)
        heads = kv_heads * config.heads // config.kv_heads
        self.heads, self.group = (heads, kv_heads, kv_heads), config.group
        self.attention_norm = nn.RMSNorm(hidden, eps)
        self.qkv = nn.Linear(hidden, sum(self.heads) * size, bias=config.qkv_bias)
        self.q_norm = nn.RMSNorm(size, eps) if config.qk_norm else None
        self.k_norm = nn.RMSNorm(size, eps) if config.qk_norm else None
        self.attention = Attention(index, heads, kv_heads, size, window=config.windows[index])
        self.block: str | None = None  # "fused" or "spliced" hands the packed qkv to block attention
        self.output = nn.Linear(heads * size, hidden, bias=config.output_bias)
        self.mlp_norm = nn.RMSNorm(hidden, eps)
        self.mixture = mixture = config.mixture_of(index)
        if mixture is None:
            self.gate_up = nn.Linear(hidden, 2 * inner, bias=config.mlp_bias)
            self.down = nn.Linear(inner, hidden, bias=config.mlp_bias)
        else:
            held, first = config.held(mixture.experts), (config.shard or WHOLE).span(mixture.experts).start
            self.router = nn.Linear(hidden, mixture.experts, bias=False)
            self.experts = Experts(held, hidden, mixture.intermediate_size, first_expert=first)

    def forward(self, x: Tensor, *angles: Tensor) -> Tensor:
        # angles: the cosines and sines; for block attention, the positions and its rotary table
        if self.block is None:
            return self.finish(x, self.attention(*self.project(x, *angles)))
        norms: dict[str, Any] = {}
        if self.q_norm is not None and self.k_norm is not None:
            norms = {"q_norm": self.q_norm.weight, "k_norm": self.k_norm.weight, "eps": self.q_norm.eps}
        qkv, fused = self.qkv(self.attention_norm(x)), self.block == "fused"
        attended = block_attention(self.attention, qkv, *angles, **norms, norm_first=True, fused=fused)
        return self.finish(x, attended)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        qkv = self.qkv(self.attention_norm(x))
        q, k, v = qkv.view(x.shape[0], sum(self.heads), -1).split(self.heads, dim=1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return rotate(q, cos, sin), rotate(k, cos, sin), v

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.whole(self.output(attended))
        return x + self.whole(self.mlp(self.mlp_norm(x)))

    def mlp(self, x: Tensor) -> Tensor:
        if (mixture := self.mixture) is not None:
            return self.experts(x, *route(self.router(x), mixture.top_k, renormalize=mixture.renormalize))
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)

    def whole(self, part: Tensor) -> Tensor:
        return part if self.group is None else summed(part, self.group)


@graphcomp.compile(dynamic={"input_ids": 0, "positions": 0})
class Body(nn.Module):
    rotary: Tensor
    block_rotary: Tensor | None  # set when the layers use block attention

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        # Initialising an embedding on the meta device would import Dynamo, which takes seconds.
        rows = config.held(config.vocab_size)
        self.embedding = nn.Embedding.from_pretrained(torch.empty(rows, config.hidden_size))
        self.group, self.first_token = config.group, (config.shard or WHOLE).span(config.vocab_size).start
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.register_buffer("rotary", torch.empty(0, 1, config.head_size), persistent=False)
        self.register_buffer("block_rotary", None, persistent=False)
        self.feature_layers: tuple[int, ...] = ()  # layers whose inputs a draft head reads

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "taps" in state:  # saved by release 0.1.0
            state["feature_layers"] = state.pop("taps")
        super().__setstate__(state)

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        # [tokens], [tokens] -> [tokens, hidden_size], before the final norm; and any features for a drafter
        x, features = self.embed(input_ids), []
        table = self.block_rotary
        angles = self.rotary[positions].chunk(2, dim=-1) if table is None else (positions, table)
        for index, layer in enumerate(self.layers):
            features += [x] * self.feature_layers.count(index)
            x = layer(x, *angles)
        return (x, torch.cat(features, -1)) if features else x

    def embed(self, input_ids: Tensor) -> Tensor:
        if self.group is None:
            return self.embedding(input_ids)
        rows = input_ids - self.first_token
        held = rows.clamp(0, self.embedding.num_embeddings - 1)
        return summed(torch.where((rows == held)[:, None], self.embedding(held), 0), self.group)


@graphcomp.compile(dynamic={"hidden": 0})
class Head(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.output = nn.Linear(config.hidden_size, config.held(config.vocab_size), bias=False)
        span = (config.shard or WHOLE).span(config.vocab_size)
        self.group, self.margins = config.group, (span.start, config.vocab_size - span.stop)

    def forward(self, hidden: Tensor) -> Tensor:
        # [rows, hidden_size] -> [rows, vocab_size]
        logits = self.output(self.norm(hidden))
        return logits if self.group is None else summed(F.pad(logits, self.margins), self.group)


class Decoder(nn.Module):
    """Our own `CausalLM`. It alone has tensor parallelism and drafters."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.body = Body(config)
        self.head = Head(config)
        if config.tied:
            self.head.output.weight = self.body.embedding.weight
        self.slow_paths = ()
        self.hidden_size, self.vocab_size = config.hidden_size, config.vocab_size
        self.max_positions, self.eos_token_ids = config.max_positions, config.eos_token_ids
        self.is_sharded = config.shard is not None

    @property
    def layers(self) -> list[Attention]:
        return [module for module in self.body.modules() if isinstance(module, Attention)]

    @property
    def recurrent_layers(self) -> tuple[()]:
        return ()

    @property
    def module(self) -> nn.Module:
        return self
