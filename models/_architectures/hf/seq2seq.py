"""One decode step of a transformers encoder-decoder, with the model's own code for all but attention.

The model is shown what looks like a static cache whose length is a tensor, as when transformers compiles it.
So it works out its own positions, masks and biases. The keys and values are really in `dense_kv.py`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    DynamicCache,
    EncoderDecoderCache,
    PreTrainedModel,
    StaticLayer,
)
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

import graphcomp
from graphcomp._errors import GraphcompError
from graphcomp._torch import core
from graphcomp.custom_ops._attention.dense.op import dense_plan
from graphcomp.models._architectures.hf import checks, dense_kv, ops
from graphcomp.models._architectures.hf.dense_kv import Buffers, DenseRows
from graphcomp.models._architectures.hf.parts import Unserved, configs_of, overriding, view, without_hooks

NAME = "graphcomp_dense"

_ROWS, _PROMPT, _SOURCE, _CAPACITY = 2, 3, 5, 16  # of the check


class Seq2SeqLM:
    """Making one compares a short run with stock's, and raises `Unserved` if they differ."""

    def __init__(self, model: Any) -> None:
        self.module, self.encoder = model, model.get_encoder()
        checks.check_placement(model, list(model.modules()))
        if not model._can_compile_fullgraph:
            raise Unserved(f"{type(model).__name__} does not work with a static cache")
        self.cache_name = checks.cache_keyword(model)
        self._configs = configs_of([model, *self.decoder_modules()])
        self.head = nn.Identity()  # the body goes on to the logits
        config = model.config.get_text_config(decoder=True)
        limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
        self.longest_cache: int = next(filter(None, limits), 2**62)
        with torch.no_grad(), core.only_autocast(()), without_hooks(model.modules()):
            self._check()

    def decoder_modules(self) -> list[nn.Module]:
        """All that a step may call."""
        found, level = list[nn.Module](), [self.module]
        while level := [child for each in level for child in each.children() if child is not self.encoder]:
            found += level
        return found

    @contextlib.contextmanager
    def switched(self, own: DenseRows, source: DenseRows) -> Iterator[None]:
        """The body runs only inside this."""
        with overriding(self._configs, **{ops.ATTENTION_KEY: NAME}), dense_kv.attending(own, source):
            yield

    def _check(self) -> None:
        model, name, device = self.module, self.cache_name, self.module.device
        ids = torch.arange(_ROWS * (_PROMPT + 2), device=device).view(_ROWS, -1) + 3
        own_mask, source_mask = torch.ones_like(ids), ids.new_ones((_ROWS, _SOURCE))
        own_mask[1, 0] = source_mask[1, -1] = 0

        def stock(start: int, stop: int, cache: Any) -> Any:
            given: dict[str, Any] = {"decoder_input_ids": ids[:, start:stop]}
            given |= {"decoder_attention_mask": own_mask[:, :stop]}
            given |= {"attention_mask": source_mask, "encoder_outputs": encoded, name: cache}
            return type(model).forward(model, **given, use_cache=True, return_dict=True)

        with checks.refusing("its decoder does not run on a few plain tokens"):
            shape = (_ROWS, _SOURCE, self.encoder.config.hidden_size)
            hidden = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
            encoded = BaseModelOutput(last_hidden_state=hidden.to(device, model.dtype))
            first = stock(0, _PROMPT, None)
            cache, self.result_type = first[name], type(first)
        tensors = list(map(tensors_in, halves(cache)))
        self.vocab_size, self.forms = first.logits.shape[-1], list(map(form_of, tensors))
        self.body = Seq2SeqBody(model, name, tensors, shape[2])

        found = _Attention(self.body.uses_kernel)
        with checks.refusing("its decoder does not run on our attention"):
            self.reads_source_mask = True
            self._steps(tensors, ids, own_mask, source_mask, found, 1)
            self.reads_source_mask = found.has_source_mask
            own, ours = self._steps(tensors, ids, own_mask, source_mask, None, 2)
        if sorted(found.calls) != sorted(
            (layer, is_own) for layer in own.layer_ids for is_own in (False, True)
        ):
            raise Unserved("not every layer attends once to its own tokens and once to the encoder's")
        theirs = [stock(at, at + 1, cache).logits[:, 0] for at in (_PROMPT, _PROMPT + 1)]
        pairs = [*zip(ours, theirs, strict=True), *zip(own.read(), tensors_in(halves(cache)[0]), strict=True)]
        if not all(checks.agree(*pair) for pair in pairs):
            raise Unserved("a step on a static cache does not give what it gives on a growing one")

    def _steps(
        self,
        tensors: Sequence[list[Tensor]],
        ids: Tensor,
        own_mask: Tensor,
        source_mask: Tensor,
        found: Any,
        count: int,
    ) -> tuple[DenseRows, list[Tensor]]:
        own = DenseRows(Buffers(), tensors[0], _CAPACITY, is_fixed=False)
        source = DenseRows(
            Buffers(), tensors[1], _CAPACITY if self.reads_source_mask else _SOURCE, is_fixed=True
        )
        masks, logits = self.masks(own_mask, source_mask, own, source), []
        with self.switched(own, source):
            for at in range(_PROMPT, _PROMPT + count):
                logits.append(self.body.run(ids[:, at], ids.new_full((_ROWS,), at), *masks, None, found))
                own.length += 1
        return own, logits

    def masks(
        self, own_mask: Tensor | None, source_mask: Tensor | None, own: DenseRows, source: DenseRows
    ) -> tuple[Tensor, Tensor | None]:
        """A call's masks, as wide as the buffers. The causal mask hides the slots of tokens yet to come."""
        ones = own.data.new_ones((own.data.shape[1], max(own.capacity, source.length)), dtype=torch.bool)
        if own_mask is not None:
            own_mask = F.pad(own_mask.bool(), (0, own.capacity - own_mask.shape[1]), value=True)
        own_mask = (ones[:, : own.capacity] if own_mask is None else own_mask).contiguous()
        if not self.reads_source_mask:
            return own_mask, None
        source_mask = ones[:, : source.length] if source_mask is None else source_mask.bool()
        return own_mask, F.pad(source_mask, (0, source.capacity - source.length)).contiguous()


def halves(cache: Any) -> tuple[Any, Any]:
    """The caches of self-attention and of cross-attention."""
    if type(cache) is not EncoderDecoderCache:
        raise Unserved(f"the cache is a {type(cache).__name__}. Use the default cache")
    return cache.self_attention_cache, cache.cross_attention_cache


def form_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What all caches of one model have in common."""
    return len(tensors), tensors[0].shape[1], tensors[0].shape[3], tensors[0].device


def tensors_in(half: Any) -> list[Tensor]:
    """Each layer's keys and values, by turns."""
    layers = half.layers
    if type(half) is not DynamicCache or half.offloading or {*map(type, layers)} != {DynamicLayer}:
        raise Unserved("its cache is static, offloads or has a window. Use the default cache")
    tensors = [tensor for layer in layers if layer.get_seq_length() for tensor in (layer.keys, layer.values)]
    if len({(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors}) != 1:
        raise Unserved("its layers do not all cache keys and values of one shape")
    return tensors


@graphcomp.compile(
    dynamic={
        **dict.fromkeys(("input_ids", "positions", "position_ids"), 0),
        "own_mask": {0: "tokens", 1: "capacity"},
        "source_mask": {0: "tokens", 1: "source"},
    }
)
class Seq2SeqBody(nn.Module):
    def __init__(
        self, model: Any, cache_name: str, tensors: Sequence[list[Tensor]], source_width: int
    ) -> None:
        super().__init__()
        self.model, self._cache_name, self._source_width = model, cache_name, source_width
        self.view = view(model, [each for each in model.modules() if isinstance(each, PreTrainedModel)], {})
        self._layers, self._dtype = len(tensors[0]) // 2, model.dtype
        _, self._source_heads, _, self._source_size = tensors[1][0].shape
        self.uses_kernel = all(dense_kv.has_kernel(half[0].shape[3], model.device) for half in tensors)

    def forward(
        self,
        input_ids: Tensor,  # [rows]
        positions: Tensor,  # [rows], all equal: the length of the cache
        own_mask: Tensor,  # [rows, capacity]
        source_mask: Tensor | None,  # [rows, source]
        position_ids: Tensor | None = None,  # [rows, 1], if the model is not to count them itself
    ) -> Tensor:
        return self.run(input_ids, positions, own_mask, source_mask, position_ids, None)

    def run(
        self,
        input_ids: Tensor,
        positions: Tensor,
        own_mask: Tensor,
        source_mask: Tensor | None,
        position_ids: Tensor | None,
        attention: Any,
    ) -> Tensor:
        rows, source = input_ids.shape[0], 1 if source_mask is None else source_mask.shape[1]
        blank = input_ids.new_zeros((), dtype=self._dtype)  # the model takes only shapes from these
        source_keys = blank.expand(rows, self._source_heads, source, self._source_size)
        layers = _OwnLayer(positions[0], own_mask.shape[1]), _SourceLayer(source_keys)
        attention = attention or _Attention(self.uses_kernel)
        attention.begin(positions[:1], source_keys)
        result = self.view(
            decoder_input_ids=input_ids[:, None],
            decoder_attention_mask=own_mask,
            attention_mask=source_mask,
            encoder_outputs=BaseModelOutput(last_hidden_state=blank.expand(rows, source, self._source_width)),
            use_cache=True,
            graphcomp_attention=attention,
            **({} if position_ids is None else {"decoder_position_ids": position_ids}),
            **{
                self._cache_name: EncoderDecoderCache(
                    *(Cache(layers=[each] * self._layers) for each in layers)
                )
            },
        )
        return result.logits[:, 0]  # type: ignore[no-any-return]


class _OwnLayer(StaticLayer):
    """Stores nothing. It gives the new token's key for every slot, so the length is right at no cost."""

    def __init__(self, position: Tensor, capacity: int) -> None:
        self.cumulative_length, self.max_cache_len, self.is_initialized = position, capacity, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return tuple(x.expand(-1, -1, self.max_cache_len, -1) for x in (key_states, value_states))


class _SourceLayer(StaticLayer):
    def __init__(self, blank: Tensor) -> None:
        self.keys = self.values = blank
        self.cumulative_length = self.max_cache_len = blank.shape[2]  # type: ignore[assignment]
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise GraphcompError("it makes the keys of cross-attention again in every step")


class _Attention:
    """The attention of one step. Each distinct mask is planned once, for all the layers that have it."""

    def __init__(self, uses_kernel: bool) -> None:
        self._uses_kernel = uses_kernel
        self.calls: list[tuple[int, bool]] = []
        self.has_source_mask = False

    def begin(self, position: Tensor, source_keys: Tensor) -> None:
        self._position, self._source_keys = position, source_keys
        self._plans: list[tuple[Any, Any, list[Tensor]]] = []

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, scale: float
    ) -> Tensor:
        # [rows, heads, 1, size] -> [rows, 1, heads, size]
        is_own = k is not self._source_keys
        known = [plan for old_mask, old_bias, plan in self._plans if old_mask is mask and old_bias is bias]
        plan = known[0] if known else self._plan(mask, bias, q.dtype, is_own)
        # Attention lets the next kernel start only after its own wait, so what an earlier call read is final.
        prefetch = len(known if plan else self.calls) > 0
        if not known:
            self._plans.append((mask, bias, plan))
        self.calls.append((layer, is_own))
        new = [x[:, :, :1].to(q.dtype) if is_own else None for x in (k, v)]
        return dense_kv.dense_kv_attention(q, new[0], new[1], plan, layer, scale, self._uses_kernel, prefetch)

    def _plan(self, mask: Any, bias: Any, dtype: torch.dtype, is_own: bool) -> list[Tensor]:
        plan: list[Tensor] = []
        if mask is not None:
            self.has_source_mask = self.has_source_mask or not is_own
            mask = mask if bias is None else torch.where(mask, bias, -torch.inf).to(dtype)
            position = self._position[None] if is_own else None
            plan = dense_plan(mask, position) if self._uses_kernel else [mask, self._position]
        elif is_own or bias is not None:
            raise GraphcompError("its attention gets no mask")
        return plan


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    graphcomp_attention: _Attention,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,  # the mask says so too
    **others: Any,
) -> tuple[Tensor, None]:
    ops.refuse_others(others)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    layer = module.layer_idx
    return graphcomp_attention.attend(layer, query, key, value, attention_mask, position_bias, scale), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, ops.full_mask)
