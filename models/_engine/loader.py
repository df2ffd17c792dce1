"""From a checkpoint and the Engine's options to a runner: the weights, a drafter, the KV cache, its backend.

For our own decoder the options are checked against the model, and the device's memory is planned, before any
weight is read. Any other model is loaded by transformers first, since only a run shows what its layers need.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graphcomp._compile.ahead import importing_dynamo
from graphcomp._errors import GraphcompError
from graphcomp._options import Options
from graphcomp.custom_ops import AttentionBackend, KVCache, TorchBackend, TritonBackend, default_backend
from graphcomp.custom_ops._recurrent.slots import SlotCache
from graphcomp.models._architectures import shard
from graphcomp.models._architectures.contract import CausalLM
from graphcomp.models._engine import memory
from graphcomp.models._engine.features import Features
from graphcomp.models._engine.pool import PAGE_TOKENS, PagePool
from graphcomp.models._engine.runner import Runner
from graphcomp.models._engine.sparse import Sparsity
from graphcomp.models._engine.speculation.drafters import Drafter
from graphcomp.models._engine.speculation.files import build_drafter
from graphcomp.models._engine.speculation.runner import SpeculativeRunner
from graphcomp.models._extras import require
from graphcomp.models._loading import checkpoint
from graphcomp.models._loading.calibration import measure_bundled
from graphcomp.models._loading.config import lacks, read_config
from graphcomp.models._text import Tokenizer

_BACKENDS = {None: default_backend, "triton": TritonBackend, "torch": TorchBackend}


@dataclass(frozen=True, kw_only=True)
class Loader:
    """The fields are the keywords of `Engine.from_pretrained`."""

    features: Features
    device: torch.device
    dtype: torch.dtype | None
    dummy_weights: bool
    max_length: int | None
    cache_tokens: int | None
    max_batch: int
    tensor_parallel: bool
    options: Mapping[str, Any]  # of `graphcomp.compile`

    def check(self, folder: Path) -> None:
        """Refuse a feature that the model cannot have. This reads only config.json."""
        needs = ["tensor_parallel"] * self.tensor_parallel + self.features.need_our_decoder()
        if needs and (lacking := lacks(folder)):
            raise GraphcompError(f"{needs[0]} needs graphcomp's own decoder, so leave it out. {lacking}")

    def load(self, folder: Path) -> tuple[Runner, int]:
        """The runner, and the longest request that it takes."""
        # Weights made in inference mode could never be updated outside it.
        with torch.inference_mode(False), torch.no_grad(), memory.explaining_shortage():
            return self._with_transformers(folder) if lacks(folder) else self._with_our_decoder(folder)

    def _with_transformers(self, folder: Path) -> tuple[Runner, int]:
        require("transformers")
        from graphcomp.models._loading import pretrained  # it imports transformers

        how = self.device, self._dtype(None), self.features.weights
        model = pretrained.serve(pretrained.load(folder, *how, dummy_weights=self.dummy_weights))
        dtype = model.module.get_input_embeddings().weight.dtype  # type: ignore[operator]
        needs = memory.Needs(
            0, KVCache.block_bytes(model.layers, block_size=1, dtype=dtype), self.features.speculation.spare
        )
        max_length, pages = self._plan(model.max_positions, needs)
        cache = KVCache(model.layers, pages, block_size=PAGE_TOKENS, dtype=dtype, device=self.device)
        slot_bytes = SlotCache.slot_bytes(model.recurrent_layers)
        slots = memory.plan_slots(slot_bytes, self.device, min(self.max_batch, pages))
        pool = PagePool(model, self._backend(cache), slots)
        return self._runner(model, None, pool, max_length), max_length

    def _with_our_decoder(self, folder: Path) -> tuple[Runner, int]:
        features, device, is_dummy = self.features, self.device, self.dummy_weights
        config = read_config(folder)
        if self.tensor_parallel:
            config = config.sharded(shard.Shard.of_this_process())
        dtype: Any = self._dtype(config.dtype)
        features.weights.check_dtype(dtype)
        config = features.weights.applied(config, None if is_dummy else folder, device)
        sparsity = Sparsity(features.sparse, config, folder, is_dummy) if features.is_sparse else None
        scales = features.kv.read(config, folder, is_dummy)
        kv_dtype = torch.int8 if features.kv.kv_dtype else dtype
        model = checkpoint.build(config)
        drafter = build_drafter(features.speculation, config, folder, device, weights=not is_dummy)
        models: list[Any] = [model, drafter] if drafter else [model]

        token = sum(each.config.kv_bytes(kv_dtype) for each in models)
        needs = memory.Needs(
            weights=sum(checkpoint.weight_bytes(each, dtype) for each in models),
            token=round(token * sparsity.kv_share) if sparsity else token,
            spare=features.speculation.spare,
        )
        with importing_dynamo(model.body, Options.parse(self.options)):
            max_length, pages = self._plan(model.max_positions, needs)
            if model.is_sharded:  # ranks have different room, but must admit the same requests
                max_length, pages = shard.least([max_length, pages], device)
            checkpoint.materialise(model, device, dtype, max_length + needs.spare)
            if is_dummy:
                checkpoint.randomise(model)
            else:
                checkpoint.load(model, folder)
            if drafter:
                drafter.load(model)

        if sparsity:
            cache = sparsity.cache(model, pages, dtype, device)
        else:
            layers = nn.ModuleList(models)
            cache = KVCache(
                layers, pages, block_size=PAGE_TOKENS, dtype=dtype, kv_dtype=kv_dtype, device=device
            )
        calibrate = functools.partial(measure_bundled, model, Tokenizer(folder), is_dummy)
        features.kv.apply(model, cache, scales, calibrate)
        pool = PagePool(model, sparsity.backend(cache, calibrate) if sparsity else self._backend(cache))
        return self._runner(model, drafter, pool, max_length), max_length

    def _runner(self, model: CausalLM, drafter: Drafter | None, pool: PagePool, max_length: int) -> Runner:
        speculation = self.features.speculation
        shared: dict[str, Any] = {"max_batch": self.max_batch, "options": self.options}
        if speculation.draft is None:
            return Runner(model, pool, **shared)
        return SpeculativeRunner(model, drafter, pool, speculation, max_length=max_length, **shared)

    def _dtype(self, checkpoints: torch.dtype | None) -> torch.dtype | None:
        return self.dtype or (checkpoints if self.device.type == "cuda" else torch.float32)

    def _plan(self, max_positions: int, needs: memory.Needs) -> tuple[int, int]:
        return memory.plan(
            max_positions, needs, self.device, self.max_length, self.cache_tokens, self.max_batch
        )

    def _backend(self, cache: KVCache) -> AttentionBackend:
        choice = self.features.attention
        backend = (choice if callable(choice) else _BACKENDS[choice])(cache)
        if not isinstance(backend, AttentionBackend) or backend.cache is not cache:
            raise GraphcompError(
                f"attention must make an AttentionBackend over the given cache, got {backend!r:.60}."
            )
        return backend
