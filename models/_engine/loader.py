"""From a checkpoint and the Engine's options to a runner: the weights, a drafter, the KV cache, its backend.

The options are checked against the model, and the device's memory is planned, before any weight is read.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graphcomp import custom_ops
from graphcomp._compile.ahead import importing_dynamo
from graphcomp._options import Options
from graphcomp.models._architectures import shard
from graphcomp.models._architectures.config import ModelConfig
from graphcomp.models._engine import memory
from graphcomp.models._engine.features import Features
from graphcomp.models._engine.runner import Runner
from graphcomp.models._engine.speculation.files import build_drafter
from graphcomp.models._engine.speculation.runner import SpeculativeRunner
from graphcomp.models._loading import checkpoint

_BACKENDS = {
    None: custom_ops.default_backend,
    "triton": custom_ops.TritonBackend,
    "torch": custom_ops.TorchBackend,
}


class Loader:
    """Making one checks the options against the model, and allocates nothing."""

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        features: Features,
        *,
        device: torch.device,
        dtype: torch.dtype,
        dummy_weights: bool,
    ) -> None:
        self._folder, self._features, self._is_dummy = folder, features, dummy_weights
        self._device, self._dtype, self._kv_dtype = device, dtype, features.kv.stored(dtype)
        config = features.weights.applied(config, None if dummy_weights else folder, device)
        self._sparsity = features.sparse.applied(features.attention, config, folder, dummy_weights)
        self._scales = features.kv.read(config, folder, dummy_weights)
        self._model = checkpoint.build(config)
        self._drafter = build_drafter(features.speculation, config, folder, device, weights=not dummy_weights)
        self._models: list[Any] = [self._model, *([self._drafter] if self._drafter else [])]

    def load(
        self, *, max_length: int | None, cache_tokens: int | None, max_batch: int, options: Mapping[str, Any]
    ) -> tuple[Runner, int]:
        """The runner, and the longest request that it takes. `options` are `graphcomp.compile`'s."""
        model, drafter = self._model, self._drafter
        with memory.explaining_shortage():
            with importing_dynamo(model.body, Options.parse(options)):
                max_length, blocks = memory.plan(
                    model.config, self._needs(), self._device, max_length, cache_tokens, max_batch
                )
                if model.config.shard:  # ranks have different room, but must admit the same requests
                    max_length, blocks = shard.least([max_length, blocks], self._device)
                self._fill_weights(max_length)
            backend = self._backend(blocks)
        if drafter is None:
            return Runner(model, backend, max_batch=max_batch, options=options), max_length
        trees = self._features.speculation
        return SpeculativeRunner(
            model, drafter, backend, trees, max_batch=max_batch, options=options
        ), max_length

    def _needs(self) -> memory.Needs:
        token = sum(each.config.kv_bytes(self._kv_dtype) for each in self._models)
        return memory.Needs(
            weights=sum(checkpoint.weight_bytes(each, self._dtype) for each in self._models),
            token=round(token * self._sparsity.kv_share) if self._sparsity else token,
            spare=self._features.speculation.spare,
        )

    def _fill_weights(self, max_length: int) -> None:
        positions = max_length + self._features.speculation.spare
        checkpoint.materialise(self._model, self._device, self._dtype, positions)
        if self._is_dummy:
            checkpoint.randomise(self._model)
        else:
            checkpoint.load(self._model, self._folder)
        if self._drafter:
            self._drafter.load(self._model)

    def _backend(self, blocks: int) -> custom_ops.AttentionBackend:
        model, sparsity = self._model, self._sparsity
        if sparsity:
            cache = sparsity.cache(model, blocks, self._dtype, self._device)
        else:
            cache = custom_ops.KVCache(
                nn.ModuleList(self._models),
                blocks,
                block_size=memory.BLOCK_SIZE,
                dtype=self._dtype,
                kv_dtype=self._kv_dtype,
                device=self._device,
            )
        self._features.kv.apply(model, cache, self._scales, self._folder, self._is_dummy)
        return sparsity.backend(model, cache) if sparsity else _BACKENDS[self._features.attention](cache)
