"""Map each weight of our decoder to the checkpoint tensors that it is made of, and to this rank's slice."""

from typing import NamedTuple

from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.shard import WHOLE

_Dim = tuple[int, slice]  # a dimension of the whole model, with this rank's share of it


class Placement(NamedTuple):
    """Where one tensor of a checkpoint goes in one of our weights."""

    name: str
    shape: tuple[int, ...]  # in the checkpoint
    cut: tuple[slice, ...]  # the part that this rank holds
    start: int  # its first row in our weight
    expert: int | None = None  # among those of this rank
    is_held: bool = True  # false for another rank's expert, and for a bias that another rank adds

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


def places(config: ModelConfig, weight: str) -> list[Placement]:
    """Those of a weight such as `body.layers.0.qkv.bias`: expert by expert, in the order of the rows."""
    owner, _, kind = weight.rpartition(".")
    layer, _, module = owner.removeprefix("body.layers.").partition(".")
    prefix, module = (f"model.layers.{layer}.", module) if layer.isdigit() else ("", owner)
    shard = config.shard or WHOLE
    if module == "experts" and (mixture := config.mixture):
        held = range(mixture.experts)[shard.span(mixture.experts)]
        dims = [_all(mixture.intermediate_size), _all(config.hidden_size)]
        parts = [("gate_proj", dims), ("up_proj", dims)] if kind == "w13" else [("down_proj", dims[::-1])]
        return [
            place._replace(expert=expert - held.start, is_held=expert in held)
            for expert in range(mixture.experts)
            for place in _stacked(f"{prefix}mlp.experts.{expert}.", parts)
        ]
    parts = [(part, dims[:1] if kind == "bias" else dims) for part, dims in _parts(config)[module].items()]
    is_summed_bias = kind == "bias" and module in ("output", "down")  # only the first rank adds it
    return [
        place._replace(is_held=not (is_summed_bias and shard.rank)) for place in _stacked(prefix, parts, kind)
    ]


def _parts(config: ModelConfig) -> dict[str, dict[str, list[_Dim]]]:
    """For each of our modules, the checkpoint's that it joins."""
    shard, size = config.shard or WHOLE, config.head_size
    hidden, head = _all(config.hidden_size), _all(size)
    q = config.heads * size, shard.span(config.kv_heads, config.heads // config.kv_heads * size)
    kv = config.kv_heads * size, shard.span(config.kv_heads, size)
    inner, tokens = ((count, shard.span(count)) for count in (config.intermediate_size, config.vocab_size))
    return {
        "body.embedding": {"model.embed_tokens": [tokens, hidden]},
        "head.norm": {"model.norm": [hidden]},
        "head.output": {"lm_head": [tokens, hidden]},
        "attention_norm": {"input_layernorm": [hidden]},
        "qkv": {f"self_attn.{x}_proj": [rows, hidden] for x, rows in zip("qkv", (q, kv, kv), strict=True)},
        "q_norm": {"self_attn.q_norm": [head]},
        "k_norm": {"self_attn.k_norm": [head]},
        "output": {"self_attn.o_proj": [hidden, q]},
        "mlp_norm": {"post_attention_layernorm": [hidden]},
        "gate_up": {"mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden]},
        "down": {"mlp.down_proj": [hidden, inner]},
        "router": {"mlp.gate": [_all(config.mixture.experts if config.mixture else 0), hidden]},
    }


def _stacked(prefix: str, parts: list[tuple[str, list[_Dim]]], kind: str = "weight") -> list[Placement]:
    found, start = [], 0
    for part, dims in parts:
        shape, cut = zip(*dims, strict=True)
        found.append(Placement(f"{prefix}{part}.{kind}", shape, cut, start))
        start += cut[0].stop - cut[0].start
    return found


def _all(count: int) -> _Dim:
    return count, slice(0, count)
