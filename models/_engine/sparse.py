"""The Engine's options for Double Sparsity and for a KV cache on the host, and the channel file.

A file is checked in full before the weights are loaded. It has SGLang's format, and ours add one entry that
names their model.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops import DoubleSparsityBackend, HostKVCache, KVCache
from graphcomp.custom_ops._attention.sparse.backend import DEVICE_SHARE, check_share
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._architectures.decoder import Decoder
from graphcomp.models._architectures.shard import WHOLE
from graphcomp.models._engine.memory import available
from graphcomp.models._engine.pool import PAGE_TOKENS
from graphcomp.models._loading.calibration import Calibrate, Ranking
from graphcomp.models._loading.calibration_files import digest
from graphcomp.models._loading.fields import Fields
from graphcomp.models._options import flag, option, whole

_VERSION = 1
_MAX_FILE_BYTES = 2**28  # the largest models' files, indented, have a quarter of this
_AGAIN = "Make one for this model with `graphcomp calibrate MODEL TEXTFILE`."


@dataclass(frozen=True, kw_only=True)
class SparseOptions:
    ds_channel_config_path: str | os.PathLike[str] | None = option(  # noqa: RUF009
        None, "Channel rankings from `graphcomp calibrate` or for SGLang. Default: calibrate at load."
    )
    ds_heavy_channel_num: int | None = option(
        None, "Double Sparsity scores tokens on this many channels. Default: 32, or all of a smaller head."
    )
    ds_heavy_token_num: int = option(256, "Double Sparsity attends to this many tokens.")
    ds_heavy_channel_type: Ranking = option("qk", "Which ranking picks the channels.")  # noqa: RUF009
    ds_sparse_decode_threshold: int = option(4096, "Decode is dense until a request has this many tokens.")
    kv_offload: bool = option(False, "With Double Sparsity, keep the KV cache in pinned host memory.")
    kv_device_share: float = option(DEVICE_SHARE, "With kv_offload, the share of the cache on the device.")

    def __post_init__(self) -> None:
        whole("ds_heavy_token_num", self.ds_heavy_token_num, 1, 2**20)
        whole("ds_sparse_decode_threshold", self.ds_sparse_decode_threshold, 0, 2**40)
        if self.ds_heavy_channel_type not in get_args(Ranking):
            raise GraphcompError(
                f"ds_heavy_channel_type must be 'q', 'k' or 'qk', got {self.ds_heavy_channel_type!r:.60}."
            )
        check_share("kv_device_share", self.kv_device_share)
        if not flag("kv_offload", self.kv_offload) and self.kv_device_share != DEVICE_SHARE:
            raise GraphcompError("kv_device_share is for a cache on the host. Add kv_offload=True.")
        if (path := self.ds_channel_config_path) is not None and not (
            isinstance(path, str | os.PathLike) and os.path.isfile(os.path.expanduser(path))
        ):
            raise GraphcompError(
                f"ds_channel_config_path must be a file, but there is none at {path!r:.200}."
            )


class Sparsity:
    """The options, checked against one model before its weights are loaded."""

    def __init__(
        self, options: SparseOptions, config: ModelConfig, folder: Path, dummy_weights: bool
    ) -> None:
        self.options, self.config = options, config
        if window := max(each or 0 for each in config.windows):
            raise GraphcompError(
                f"attention='double-sparsity' does not take a model with a sliding window, and this one has "
                f"one of {window:,} tokens. Leave out attention."
            )
        asked, size = options.ds_heavy_channel_num, config.head_size
        width = min(32, size) if asked is None else asked
        self.width = whole("For this model, ds_heavy_channel_num", width, 1, size)  # of a label
        self.rankings: Tensor | None = None  # from the file: [layers, heads, head_size]
        if options.ds_channel_config_path is not None:
            path = Path(options.ds_channel_config_path).expanduser()
            self.rankings = read_rankings(path, options.ds_heavy_channel_type, config, folder, dummy_weights)

    @property
    def kv_share(self) -> float:
        """What the cache and its labels take on the device, as a share of a plain cache."""
        labels = self.width / (2 * self.config.head_size)
        return labels + (self.options.kv_device_share if self.options.kv_offload else 1)

    def cache(self, model: Decoder, blocks: int, dtype: torch.dtype, device: torch.device) -> KVCache:
        if self.options.kv_offload:
            _check_host_memory(
                blocks * PAGE_TOKENS, self.config.kv_bytes(dtype), pinned=device.type == "cuda"
            )
        kind = HostKVCache if self.options.kv_offload else KVCache
        return kind(model, blocks, block_size=PAGE_TOKENS, dtype=dtype, device=device)

    def backend(self, cache: KVCache, calibrate: Calibrate) -> DoubleSparsityBackend:
        """Call this once the weights are in place."""
        options, rankings = self.options, self.rankings
        if rankings is None:
            rankings = calibrate().rankings(options.ds_heavy_channel_type)
        channels = merged(rankings, self.config.held(self.config.kv_heads))[..., : self.width]
        return DoubleSparsityBackend(
            cache,
            dict(enumerate(channels)),
            heavy_tokens=int(options.ds_heavy_token_num),
            threshold=int(options.ds_sparse_decode_threshold),
            device_share=options.kv_device_share,
        )


def merged(rankings: Tensor, kv_heads: int) -> Tensor:
    """One ranking for each KV head, by a channel's mean place in those of its query heads."""
    places = rankings.argsort(-1).unflatten(1, (kv_heads, -1))
    return places.sum(2).argsort(dim=-1, stable=True)


def read_rankings(
    path: Path, kind: Ranking, config: ModelConfig, folder: Path, dummy_weights: bool
) -> Tensor:
    """As from `Statistics.rankings`: the rows of this rank's heads."""
    if (size := path.stat().st_size) > _MAX_FILE_BYTES:
        raise GraphcompError(f"{path} has {size:,} bytes, and a channel file at most {_MAX_FILE_BYTES:,}.")
    fields = Fields.read(path)
    stamp = fields.section("graphcomp")
    stamp.choice("version", (_VERSION,))

    names = [f"model.layers.{layer}.self_attn.{kind}_proj" for layer in range(config.layers)]
    found = [name for name in fields.values if name.endswith(f".self_attn.{kind}_proj")]
    if set(found) != set(names):
        raise GraphcompError(
            f"{path} must have an entry for each of this model's {config.layers} layers, {names[0]} to "
            f"{names[-1]}, but has {len(found)} of that kind, and differs in "
            f"{min(set(found) ^ set(names)):.80}. {_AGAIN}"
        )
    heads = config.kv_heads if kind == "k" else config.heads
    for name in names:
        if flaw := _flaw(fields.values[name], heads, config.head_size):
            raise GraphcompError(
                f"{path}: for this model, {name} must have {heads} rows that each list the channels 0 to "
                f"{config.head_size - 1} once, but {flaw}. {_AGAIN}"
            )
    if stamp.values and stamp.get("digest") != (own := digest(config, folder, dummy_weights)):
        raise GraphcompError(
            f"{path} was made for another model: {stamp.get('model')!r:.200}, whose weights and RoPE have "
            f"the digest {stamp.get('digest')!s:.20}, where this one's is {own}. {_AGAIN} To use it all the "
            'same, delete its "graphcomp" entry.'
        )
    held = (config.shard or WHOLE).span(config.kv_heads, heads // config.kv_heads)
    return torch.tensor([fields.values[name] for name in names], device="cpu")[:, held]


def _flaw(rows: object, heads: int, size: int) -> str | None:
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        return f"it is {rows!r:.60}"
    if len(rows) != heads:
        return f"it has {len(rows)} rows"
    for index, row in enumerate(rows):
        if len(row) != size:
            return f"row {index} has {len(row)} channels"
        if set(map(type, row)) != {int} or set(row) != set(range(size)):
            return f"row {index} is {row!r:.80}"
    return None


def _check_host_memory(tokens: int, token_bytes: int, *, pinned: bool) -> None:
    size, free = tokens * token_bytes, available(torch.device("cpu"))
    if pinned:  # torch rounds each pinned allocation up to a power of two
        size = 1 << (size - 1).bit_length()
    if size > free:
        raise GraphcompError(
            f"Too little host memory: {free / 2**30:,.1f} GiB is free, but with kv_offload a KV cache of "
            f"{tokens:,} tokens takes {size / 2**30:,.1f} GiB. Lower cache_tokens and max_length."
        )
