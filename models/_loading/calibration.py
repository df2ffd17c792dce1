"""Run a model over some text, and note the ranges of its keys and values and which channels matter.

The layers run eagerly, with dense attention and no KV cache, so nothing is compiled.
The result depends on the model and the text alone, and covers the heads that this rank holds.
"""

import contextlib
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Literal, cast

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError, GraphcompWarning
from graphcomp.custom_ops._attention.torch_backend import attention_reference
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.decoder import Decoder, Layer, rotary_table, rotate
from graphcomp.models._text import Tokenizer

Ranking = Literal["q", "k", "qk"]

LEAST_TOKENS = 1024  # on fewer, many channels never show their range
_BUNDLED_TOKENS = 2048
_BLOCK_TOKENS = 512
_HEADROOM = 1.25  # other text goes a little further, and clipping costs more than a coarser step
_CHAT = [{"role": "user", "content": "How do I repot a fern?"}]
# How each result of `_observe` joins that of earlier blocks.
_MERGES: list[Callable[..., Tensor]] = [torch.minimum, torch.maximum, torch.add, torch.add, torch.add]


@dataclass(frozen=True)
class Statistics:
    low: Tensor  # [layers, 2, kv_heads, head_size]: keys at any position, then values
    high: Tensor
    importance: dict[Ranking, Tensor]  # [layers, heads, head_size], summed over tokens; "k" has KV heads

    def rankings(self, kind: Ranking) -> Tensor:
        """Each head's channels, most important first: `[layers, heads, head_size]`."""
        return self.importance[kind].argsort(dim=-1, descending=True, stable=True)

    def scales(self, zero_points: bool) -> dict[str, Tensor]:
        """The keywords of `KVCache.set_scales`, each with a row for every layer."""
        middle = (self.low + self.high) / 2 * zero_points
        reach = torch.maximum(self.high - middle, middle - self.low) * _HEADROOM
        # A channel that never moved still needs a finite scale.
        least = (middle.abs() + reach).amax(-1, keepdim=True).clamp(min=1e-6) / 1024
        scale = 127 / torch.maximum(reach, least)
        parts = {"scale": scale, "zero": -middle * scale} if zero_points else {"scale": scale}
        return {
            f"{kind}_{name}": part[:, index].flatten(1).contiguous()
            for name, part in parts.items()
            for index, kind in enumerate(("key", "value"))
        }


Calibrate = Callable[[], Statistics]  # measures a model, for a feature that was given no file


def measure_bundled(model: Decoder, tokenizer: Tokenizer, dummy_weights: bool) -> Statistics:
    """Measure on the text that comes with graphcomp or, with no tokenizer, on seeded random tokens."""
    if not tokenizer.exists:
        if not dummy_weights:
            warnings.warn(
                "The model has no tokenizer.json, so it is calibrated on random tokens, which may cost "
                "accuracy. Add the tokenizer, or pass a file from `graphcomp calibrate`.",
                GraphcompWarning,
                stacklevel=4,
            )
        ids = random.Random(0).choices(range(model.config.vocab_size), k=_BUNDLED_TOKENS)
        return measure(model, _cut(ids, [], model.config))
    text = resources.files(__package__).joinpath("calibration.txt").read_text("utf-8")
    return measure(model, blocks_of(text, tokenizer, model.config, _BUNDLED_TOKENS))


def blocks_of(text: str, tokenizer: Tokenizer, config: ModelConfig, most: int) -> list[list[int]]:
    """Up to `most` tokens of `text`, in blocks that each begin as a prompt does."""

    def known(ids: list[int]) -> list[int]:
        return [token for token in ids if token < config.vocab_size]

    ids = known(tokenizer.encode(text, special_tokens=False))[:most]
    if len(ids) < LEAST_TOKENS:
        raise GraphcompError(
            f"Calibration needs at least {LEAST_TOKENS:,} tokens, but the text has {len(ids):,}. "
            "Give a longer one."
        )
    blocks = _cut(ids, known(tokenizer.encode("")), config)
    # A chat's markers have keys unlike those of any text. A template that fails is for chats to report.
    with contextlib.suppress(GraphcompError):
        blocks += _cut(known(tokenizer.encode_chat(_CHAT) or []), [], config)
    return blocks


@torch.inference_mode()
def measure(model: Decoder, blocks: Iterable[list[int]]) -> Statistics:
    config, device = model.config, model.body.rotary.device
    cos, sin = rotary_table(config, _BLOCK_TOKENS, device).chunk(2, dim=-1)
    sweep = torch.atan2(sin[1, 0], cos[1, 0]) * config.max_positions  # how far each pair of channels can turn

    totals: list[Tensor] = []
    for ids in blocks:
        angles = cos[: len(ids)], sin[: len(ids)]
        by_layer = [_observe(q, k, v, *angles, sweep) for q, k, v in _projections(model, ids, *angles)]
        seen = [torch.stack(column) for column in zip(*by_layer, strict=True)]
        totals = [merge(a, b) for merge, a, b in zip(_MERGES, totals, seen, strict=True)] if totals else seen

    low, high, q, k, qk = (total.cpu() for total in totals)
    if not all(each.isfinite().all() for each in (low, high, q, k, qk)):
        raise GraphcompError(
            f"Calibration met an infinite or NaN query, key or value in {model.body.rotary.dtype}. "
            "Use bfloat16 or float32, and check the weights."
        )
    return Statistics(low, high, {"q": q, "k": k, "qk": qk})


def _cut(ids: list[int], opening: list[int], config: ModelConfig) -> list[list[int]]:
    size = max(1, min(_BLOCK_TOKENS, config.max_positions) - len(opening))
    return [opening + ids[at : at + size] for at in range(0, len(ids), size)]


def _projections(model: Decoder, ids: list[int], cos: Tensor, sin: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each layer's q, k and v before RoPE, as float32 `[tokens, heads, head_size]`."""
    x = model.body.embed(torch.tensor(ids, device=cos.device))
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    causal = x.new_ones((1, 1, len(ids), len(ids)), dtype=torch.bool).tril()
    for layer in cast(Iterable[Layer], model.body.layers):
        q, k, v = layer.project(x, torch.ones_like(cos), torch.zeros_like(sin))
        yield q.float(), k.float(), v.float()
        mask = causal.triu(1 - (layer.attention.window or len(ids)))
        keys, values = rotate(k, cos, sin).transpose(0, 1)[None], v.transpose(0, 1)[None]
        attended = attention_reference(rotate(q, cos, sin)[None], keys, values, mask, layer.attention)
        x = layer.finish(x, attended.reshape(len(ids), -1))


def _observe(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, sweep: Tensor) -> tuple[Tensor, ...]:
    """One layer's share of `low`, `high` and the three kinds of importance."""
    product = rotate(q, cos, sin) * rotate(k, cos, sin).repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    low = torch.stack((-_highest_when_rotated(-k, sweep).amax(0), v.amin(0)))
    high = torch.stack((_highest_when_rotated(k, sweep).amax(0), v.amax(0)))
    return low, high, q.abs().sum(0), k.abs().sum(0), product.abs().sum(0)


def _highest_when_rotated(k: Tensor, sweep: Tensor) -> Tensor:
    """The most that each channel reaches as RoPE turns its pair by any angle from 0 to `sweep`.

    A slow pair hardly turns within a block of the text, but late in a long request it has turned far.
    """
    a, b = k.chunk(2, dim=-1)
    phase = torch.atan2(b, a)
    passes_peak = torch.cat([(peak - phase) % math.tau <= sweep for peak in (0, math.pi / 2)], dim=-1)
    at_the_ends = torch.maximum(k, rotate(k, sweep.cos(), sweep.sin()))
    return torch.where(passes_peak, torch.hypot(a, b).repeat(1, 1, 2), at_the_ends)
