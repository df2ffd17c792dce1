"""Turn a checkpoint into a decoder on a device.

The decoder is built without storage and each tensor is copied from its file to its final place, so the
weights are never held twice. A file must supply every weight, in the right shape, and nothing unknown.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from graphcomp._errors import GraphcompError
from graphcomp.models._config import DTYPES, ModelConfig
from graphcomp.models._decoder import Decoder, rotary_table
from graphcomp.models._extras import require
from graphcomp.models._files import shards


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
    """Seeded weights, scaled so that each projection keeps its input's size."""
    generator = torch.Generator(model.body.rotary.device).manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.fill_(1)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator)


def load(model: Decoder, folder: Path) -> None:
    safetensors = require("safetensors")
    places = dict(_places(model))
    missing = set(places)
    for path in shards(folder):
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                for name in file.offset_keys():
                    if name in places:
                        places[name].copy_(_checked(file.get_tensor(name), places[name], f"{path}: {name}"))
                        missing.discard(name)
                    elif name == "lm_head.weight":
                        _untie(model, _checked(file.get_tensor(name), model.head.output.weight, name))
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


def _untie(model: Decoder, stored: Tensor) -> None:
    # As in transformers, a head stored in a tied checkpoint wins if it differs from the embedding.
    model.head.output.weight = nn.Parameter(stored.to(model.head.output.weight, copy=True), False)


def _checked(stored: Tensor, place: Tensor, name: str) -> Tensor:
    if stored.shape != place.shape:
        raise GraphcompError(
            f"{name} has shape {list(stored.shape)}, but config.json implies {list(place.shape)}. "
            "Check that the two belong to the same model."
        )
    if stored.dtype not in DTYPES.values():
        raise GraphcompError(f"{name} is stored as {stored.dtype}. Use a checkpoint that is not quantised.")
    return stored


def _places(model: Decoder) -> Iterator[tuple[str, Tensor]]:
    """Each tensor's name in a checkpoint, with the rows of our weights that it fills."""
    yield "model.embed_tokens.weight", model.body.embedding.weight
    yield "model.norm.weight", model.head.norm.weight
    if not model.config.tied:
        yield "lm_head.weight", model.head.output.weight

    config = model.config
    q, kv, inner = (
        config.heads * config.head_size,
        config.kv_heads * config.head_size,
        config.intermediate_size,
    )
    parts = {
        "attention_norm": {"input_layernorm": config.hidden_size},
        "qkv": {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv},
        "q_norm": {"self_attn.q_norm": config.head_size},
        "k_norm": {"self_attn.k_norm": config.head_size},
        "output": {"self_attn.o_proj": config.hidden_size},
        "mlp_norm": {"post_attention_layernorm": config.hidden_size},
        "gate_up": {"mlp.gate_proj": inner, "mlp.up_proj": inner},
        "down": {"mlp.down_proj": config.hidden_size},
    }
    for name, weight in model.body.layers.named_parameters():
        layer, module, kind = name.split(".")
        for part, rows in zip(parts[module], weight.split(list(parts[module].values())), strict=True):
            yield f"model.layers.{layer}.{part}.{kind}", rows
