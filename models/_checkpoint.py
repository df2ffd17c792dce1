"""Turn a checkpoint into a decoder on a device.

The decoder is built without storage and each tensor is copied from its file to its final place, so the
weights are never held twice. A file must supply every weight, in the right shape, and nothing unknown.
"""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graphcomp._errors import GraphcompError
from graphcomp.models._config import DTYPES, ModelConfig
from graphcomp.models._decoder import Decoder, rotary_table
from graphcomp.models._extras import require
from graphcomp.models._files import shards
from graphcomp.models._shard import WHOLE


class _Place(NamedTuple):
    """Where one tensor of a checkpoint goes."""

    target: Tensor
    shape: tuple[int, ...]  # in the checkpoint
    cut: tuple[slice, ...] | None  # the part that this rank holds, or `None` for zeros

    def fill(self, stored: Tensor) -> None:
        if self.cut is None:
            self.target.zero_()
        else:
            self.target.copy_(stored[self.cut])


def build(config: ModelConfig) -> Decoder:
    """A decoder with shapes but no storage."""
    with torch.device("meta"):
        return Decoder(config).eval().requires_grad_(False)


def materialise(model: Decoder, device: torch.device, dtype: torch.dtype, max_length: int) -> None:
    """Give a built decoder uninitialised weights and its rotary table."""
    made: dict[Tensor, nn.Parameter] = {}  # tied weights stay one tensor
    for module in model.modules():
        for name, shape_only in list(module.named_parameters(recurse=False)):
            if shape_only not in made:
                storage = torch.empty(shape_only.shape, device=device, dtype=dtype)
                made[shape_only] = nn.Parameter(storage, requires_grad=False)
            setattr(module, name, made[shape_only])
    model.body.rotary = rotary_table(model.config, max_length, device).to(dtype)


def randomise(model: Decoder) -> None:
    """Seeded weights, scaled so that each projection keeps its input's size. Shards are cut from the same."""
    generator = torch.Generator(model.body.rotary.device).manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.fill_(1)
            continue
        places = list(_places(model.config, name, weight).values())
        rows = [place.shape[0] for place in places]
        whole = weight.new_empty(sum(rows), *places[0].shape[1:]) if model.config.shard else weight
        whole.normal_(std=whole.shape[-1] ** -0.5, generator=generator)
        if whole is not weight:
            for place, part in zip(places, whole.split(rows), strict=True):
                place.fill(part)


def load(model: Decoder, folder: Path) -> None:
    safetensors, config = require("safetensors"), model.config
    places: dict[str, _Place] = {}
    for name, weight in model.named_parameters():  # a tied head is not listed
        places |= _places(config, name, weight)
    missing = set(places)
    for path in shards(folder):
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                for name in file.offset_keys():
                    if name == "lm_head.weight" and name not in places:
                        # As in transformers, a head stored in a tied checkpoint wins over the embedding.
                        head = model.head.output
                        head.weight = nn.Parameter(torch.empty_like(head.weight), requires_grad=False)
                        places |= _places(config, "head.output.weight", head.weight)
                    if name in places:
                        # The file is mapped, so only the part that is copied is read.
                        places[name].fill(_checked(file.get_tensor(name), places[name], f"{path}: {name}"))
                        missing.discard(name)
                    elif not name.endswith("rotary_emb.inv_freq"):  # old files hold this derived table
                        raise GraphcompError(
                            f"{path} holds {name}, for which config.json describes no place. "
                            "Check that the two belong to the same model."
                        )
        except (OSError, safetensors.SafetensorError) as error:
            raise GraphcompError(
                f"{path} is missing, cut short or damaged ({error}). Fetch it again."
            ) from None
    if missing:
        raise GraphcompError(
            f"The checkpoint in {folder} lacks {min(missing)} ({len(missing)} tensors in all). "
            "Fetch it again, and check that config.json belongs to it."
        )
    if model.config.tied and torch.equal(model.head.output.weight, model.body.embedding.weight):
        model.head.output.weight = model.body.embedding.weight


def _checked(stored: Tensor, place: _Place, name: str) -> Tensor:
    if stored.shape != place.shape:
        raise GraphcompError(
            f"{name} has shape {list(stored.shape)}, but config.json implies {list(place.shape)}. "
            "Check that the two belong to the same model."
        )
    if stored.dtype not in DTYPES.values():
        raise GraphcompError(f"{name} is stored as {stored.dtype}. Use a checkpoint that is not quantised.")
    return stored


def _places(config: ModelConfig, name: str, weight: Tensor) -> dict[str, _Place]:
    """The tensors of a checkpoint that fill one of our weights, by their names."""
    shard, size, everything = config.shard or WHOLE, config.head_size, slice(None)
    # Each is a dimension of the whole model, with this rank's share of it.
    hidden, head = (config.hidden_size, everything), (size, everything)
    q = config.heads * size, shard.span(config.kv_heads, config.heads // config.kv_heads * size)
    kv = config.kv_heads * size, shard.span(config.kv_heads, size)
    inner, tokens = ((count, shard.span(count)) for count in (config.intermediate_size, config.vocab_size))

    owner, _, kind = name.rpartition(".")
    layer, _, module = owner.removeprefix("body.layers.").partition(".")
    prefix, module = (f"model.layers.{layer}.", module) if layer.isdigit() else ("", owner)
    parts: dict[str, dict[str, list[tuple[int, slice]]]] = {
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
    }
    places, start = {}, 0
    for part, dims in parts[module].items():
        shape, cut = zip(*dims[: weight.dim()], strict=True)
        rows = len(range(shape[0])[cut[0]])
        is_summed_bias = kind == "bias" and module in ("output", "down")  # only the first rank adds it
        target = weight[start : start + rows]
        places[f"{prefix}{part}.{kind}"] = _Place(
            target, shape, None if is_summed_bias and shard.rank else cut
        )
        start += rows
    return places
