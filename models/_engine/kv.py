"""The Engine's options for the KV cache: int8 storage, and block attention.

An int8 cache's scales are fixed when the model loads, so one request cannot change another's result.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops import KVCache
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.decoder import Decoder, Layer, rotary_table
from graphcomp.models._loading.calibration import Calibrate
from graphcomp.models._loading.calibration_files import digest, read_scales
from graphcomp.models._options import flag, option


@dataclass(frozen=True, kw_only=True)
class KVOptions:
    kv_dtype: Literal["int8"] | None = option(
        None, "int8 halves a 16-bit KV cache. Default: the model's dtype."
    )
    kv_scales: str | os.PathLike[str] | None = option(  # noqa: RUF009
        None, "Scales for int8, from `graphcomp calibrate`. Default: calibrate at load, on a bundled text."
    )
    kv_zero_points: bool = option(False, "When calibrating at load, give each int8 channel a zero point too.")
    block_attention: Literal["fused", "spliced"] | None = option(
        None, "Hand each layer's packed qkv to block attention, which does RoPE and the cache write."
    )

    def __post_init__(self) -> None:
        if self.kv_dtype not in (None, "int8", torch.int8):
            raise GraphcompError(f"kv_dtype must be 'int8' or None, got {self.kv_dtype!r:.60}.")
        if self.block_attention not in (None, "fused", "spliced"):
            raise GraphcompError(
                f"block_attention must be 'fused', 'spliced' or None, got {self.block_attention!r:.60}."
            )
        has_file = self.kv_scales is not None
        if (flag("kv_zero_points", self.kv_zero_points) or has_file) and not self.kv_dtype:
            raise GraphcompError("kv_scales and kv_zero_points are for an int8 cache. Add kv_dtype='int8'.")
        if has_file and self.kv_zero_points:
            raise GraphcompError(
                "A scales file has its zero points or has none. Leave out kv_zero_points, and make the file "
                "with `graphcomp calibrate --zero-points`."
            )
        if has_file and not (isinstance(self.kv_scales, str | os.PathLike) and os.path.isfile(self._path)):
            raise GraphcompError(
                f"kv_scales must be a file from `graphcomp calibrate`, but there is none at "
                f"{self.kv_scales!r:.200}."
            )

    @property
    def _path(self) -> Path:
        return Path(os.path.expanduser(self.kv_scales or ""))

    def read(self, config: ModelConfig, folder: Path, dummy_weights: bool) -> dict[str, Tensor] | None:
        """The scales of the file, if there is one. This loads no weights, so a wrong file is refused soon."""
        if self.kv_scales is None:
            return None
        return read_scales(self._path, config, digest(config, folder, dummy_weights))

    def apply(
        self, model: Decoder, cache: KVCache, scales: dict[str, Tensor] | None, calibrate: Calibrate
    ) -> None:
        """Call this with what `read` gave, once the weights are in place and before the model first runs."""
        if self.block_attention:
            _use_block_attention(model, self.block_attention)
        if not self.kv_dtype:
            return
        if scales is None:
            scales = calibrate().scales(self.kv_zero_points)
        for layer in range(model.config.layers):
            cache.set_scales(layer, **{name: rows[layer] for name, rows in scales.items()})


def _use_block_attention(model: Decoder, kind: str) -> None:
    body = model.body
    halves = rotary_table(model.config, len(body.rotary), body.rotary.device).chunk(2, dim=-1)
    body.block_rotary = torch.stack(halves).repeat(1, 1, 1, 2)[:, None]  # [2, 1, length, 1, head_size]
    for layer in cast(Iterable[Layer], body.layers):
        layer.block = kind
