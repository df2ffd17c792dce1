"""The files that calibration gives: scales for an int8 cache, and channel rankings for Double Sparsity.

Each names the model that it was made for, by a digest that no dtype, device or sharding changes.
"""

import hashlib
import json
import typing
from pathlib import Path

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.shard import WHOLE
from graphcomp.models._extras import require
from graphcomp.models._loading.calibration import Ranking, Statistics
from graphcomp.models._loading.files import shards
from graphcomp.models._loading.tensors import _open

FORMAT, VERSION = "graphcomp-kv-scales", "1"
_SCALES, _ZEROS = {"key_scale", "value_scale"}, {"key_zero", "value_zero"}
_SAMPLE = 1024  # numbers of each tensor that the digest reads
_AGAIN = "Make one with `graphcomp calibrate MODEL TEXTFILE`."


def digest(config: ModelConfig, folder: Path, dummy_weights: bool) -> str:
    """Of what decides the ranges: RoPE, and the start of each tensor of the key and value projections."""
    samples = {}
    for path in () if dummy_weights else shards(folder):
        with _open(path) as file:
            for name in file.offset_keys():
                if ".k_proj." in name or ".v_proj." in name:
                    start = file.get_tensor(name).flatten()[:_SAMPLE]
                    samples[name] = start.view(torch.uint8).numpy().tobytes()
    scaling = vars(config.rope_scaling) if config.rope_scaling else None
    rope = json.dumps([config.rope_theta, scaling, config.max_positions], sort_keys=True).encode()
    return hashlib.sha256(b"".join([rope, *(samples[name] for name in sorted(samples))])).hexdigest()[:16]


def encode_scales(statistics: Statistics, zero_points: bool, model: str, model_digest: str) -> bytes:
    metadata = {"format": FORMAT, "version": VERSION, "model": model, "digest": model_digest}
    return require("safetensors.torch").save(statistics.scales(zero_points), metadata)


def encode_channels(statistics: Statistics, model: str, model_digest: str) -> bytes:
    """SGLang's format, with one more key, which SGLang does not look at."""
    channels = {
        f"model.layers.{layer}.self_attn.{kind}_proj": rows
        for kind in typing.get_args(Ranking)
        for layer, rows in enumerate(statistics.rankings(kind).tolist())
    }
    return json.dumps(
        {"graphcomp": {"version": 1, "model": model, "digest": model_digest}, **channels}
    ).encode()


def read_scales(path: Path, config: ModelConfig, model_digest: str) -> dict[str, Tensor]:
    """As from `Statistics.scales`: the columns of this rank's heads."""
    safetensors, shape = require("safetensors"), [config.layers, config.kv_heads * config.head_size]
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata, names = file.metadata() or {}, set(file.offset_keys())
            if (found := (metadata.get("format"), metadata.get("version"))) != (FORMAT, VERSION):
                raise GraphcompError(
                    f"{path} must have the format {FORMAT!r}, version {VERSION}, but gives {found[0]!r:.60}, "
                    f"version {found[1]!s:.20}. {_AGAIN}"
                )
            if names not in (_SCALES, _SCALES | _ZEROS):
                raise GraphcompError(
                    f"{path} must hold {sorted(_SCALES)}, with or without {sorted(_ZEROS)}, "
                    f"but holds {sorted(names)!s:.200}. {_AGAIN}"
                )
            tensors = {name: file.get_tensor(name) for name in sorted(names)}
    except (OSError, safetensors.SafetensorError) as error:
        raise GraphcompError(f"Cannot read KV scales from {path} ({error}). {_AGAIN}") from None

    made_for = f"{metadata.get('model')!r:.200}"
    for name, tensor in tensors.items():
        if list(tensor.shape) != shape or tensor.dtype != torch.float32:
            raise GraphcompError(
                f"{path}, made for {made_for}: {name} is {tensor.dtype} {list(tensor.shape)}, but this model "
                f"needs torch.float32 {shape}, for {config.layers} layers of {config.kv_heads} KV heads with "
                f"{config.head_size} channels. {_AGAIN}"
            )
        if not tensor.isfinite().all() or (name in _SCALES and tensor.min() <= 0):
            raise GraphcompError(f"{path}: {name} must be finite, and a scale positive. {_AGAIN}")
    if metadata.get("digest") != model_digest:
        raise GraphcompError(
            f"{path} was made for another model: {made_for}, whose weights and RoPE have the digest "
            f"{metadata.get('digest')!s:.20}, where this one's is {model_digest}. {_AGAIN}"
        )
    held = (config.shard or WHOLE).span(config.kv_heads, config.head_size)
    return {name: tensor[:, held] for name, tensor in tensors.items()}
