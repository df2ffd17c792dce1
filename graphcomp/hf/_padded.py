"""Attention for a batch whose padding must be computed too, as it must for a loss.

What attention gives at a padded position depends on the implementation that the model was loaded with. So the
compiled body runs on every column, and between its graphs that implementation attends, with stock's own masks
and stock's own cache. Recurrent layers run there as stock too.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import graphcomp
from graphcomp.custom_ops import Attention, AttentionBackend, Batch, KVCache
from graphcomp.models._architectures.hf import checks
from graphcomp.models._architectures.hf.adapter import TransformersLM
from graphcomp.models._architectures.hf.ops import ATTENTION_KEY
from graphcomp.models._architectures.hf.parts import Unserved, overriding, view


class StockBackend(AttentionBackend):
    supported_settings = ("window", "logit_cap", "chunk", "sinks")

    def __init__(self, model: TransformersLM) -> None:
        text = model.trunk[-1]
        super().__init__(KVCache(model.layers, 1, block_size=1, dtype=text.dtype, device=text.device))
        self._model, self._config = model, text.config
        self._modules: dict[Any, Any] = {each.layer_idx: each for each in model.attention_modules}
        self._agrees: dict[str, bool] = {}  # with stock, for each implementation that has been tried
        self._call: Any = None

    def check(self) -> None:
        """Raise `Unserved` if the model uses its mask for more than attention. Call it with hooks off."""
        lm, name = self._model, self._config._attn_implementation
        if name not in self._agrees:
            given = checks.example_tokens(lm.trunk[-1], 2, 4)
            mask = torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]], device=self.cache.device)
            positions, (tokens,) = torch.arange(4, device=mask.device).repeat(2, 1), given.values()
            with checks.refusing("it does not take a padded batch"), torch.no_grad():
                stock = view(lm.decoder, lm.trunk, {})(**given, attention_mask=mask, position_ids=positions)
                lm.follow_length(4)
                with self.attending(mask, 4, None):
                    ours = lm.body.run(
                        tokens.flatten(0, 1), positions.flatten(), graphcomp_layers=lm.body.layers
                    )
            self._agrees[name] = checks.agree(ours, stock.last_hidden_state.flatten(0, 1))
        if not self._agrees[name]:
            raise Unserved("the input has padding, which the model treats in its own way")

    @contextlib.contextmanager
    def attending(self, mask: Tensor, width: int, cache: Any) -> Iterator[None]:
        """The body runs in here, on all `[rows, width]` new tokens. `mask` covers the cached ones too."""
        like = torch.empty((len(mask), width, 0), dtype=self.cache.dtype, device=self.cache.device)
        makers = set(map(_mask_maker, self._model.layers))
        masks = {make: make(self._config, like, mask, cache) for make in makers}
        self._call = (len(mask), width), masks, cache, self._config._attn_implementation, {}
        batch = Batch([[]], [0], [len(mask) * width])
        try:
            with (
                self._model.switched(),
                self._model.recurrent.as_stock(len(mask), mask, cache),
                graphcomp.forward_context(batch=batch, attention=self),
            ):
                yield
        finally:
            self._call = None

    def prepare(self, batch: Batch) -> None:
        pass

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        output: Tensor,
        layer: Attention,
        batch: Batch,
        save_kv_cache: bool,
        sinks: Tensor | None = None,
    ) -> None:
        shape, masks, cache, name, stored = self._call
        q, k, v = (x.unflatten(0, shape).transpose(1, 2) for x in (q, k, v))  # [rows, heads, width, size]
        if cache is not None:
            if save_kv_cache:
                stored[layer] = cache.update(k, v, layer.layer_id)
            k, v = stored[layer]
        module = self._modules[layer.layer_id]
        eager: Any = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        settings = {"scaling": layer.scale, "sliding_window": layer.window, "softcap": layer.logit_cap}
        with overriding(self._model.configs, **{ATTENTION_KEY: name}):
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)
            attended, _ = attend(module, q, k, v, masks[_mask_maker(layer)], **settings, s_aux=sinks)
        output.copy_(attended.reshape(output.shape))


def _mask_maker(layer: Attention) -> Callable[..., Any]:
    if layer.settings.chunk:
        return masking_utils.create_chunked_causal_mask
    return (
        masking_utils.create_sliding_window_causal_mask if layer.window else masking_utils.create_causal_mask
    )
