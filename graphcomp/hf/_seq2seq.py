"""Serve an encoder-decoder: its encoder as any other, and each decode step as one graph.

The model's own code reads the decoder's prompt, and so makes the keys of cross-attention once. The first step
then moves that cache into our buffers. Every method is called with the model's lock held.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache
from transformers.generation import GenerateEncoderDecoderOutput

import graphcomp
from graphcomp._codegen.launch import power_of_two
from graphcomp._compile.api import check_again, report_slow_paths
from graphcomp._reason import Kind, Reason
from graphcomp.hf._cache import PagedCache, make_paged
from graphcomp.hf._calls import CACHES, OPTIONAL_OUTPUTS, cache_in, check_mode, generating, is_set
from graphcomp.hf._encoder import EncoderRunner
from graphcomp.hf._step_graphs import StepGraph, StepRunner
from graphcomp.hf._steps import Seq2SeqSteps
from graphcomp.hf._user_code import check_attention, refuse_user_code
from graphcomp.models._architectures.hf.dense_kv import Buffers, DenseRows
from graphcomp.models._architectures.hf.parts import Unserved
from graphcomp.models._architectures.hf.seq2seq import Seq2SeqLM, form_of, halves, tensors_in

# The buffers' lengths are powers of two from these, so that few graphs serve all requests.
_LEAST_CAPACITY, _LEAST_SOURCE = 256, 64
_UNDERSTOOD = (
    *("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids", "attention_mask"),
    *("encoder_outputs", *CACHES, "use_cache", "return_dict", "logits_to_keep"),
)
_NO_KERNEL = Reason(Kind.UNFUSED, "our attention kernel does not take this GPU or this head size")


class StepCall(NamedTuple):
    """What the steps of one request need besides their tokens."""

    cache: Any
    own_mask: Tensor | None  # [rows, columns so far]
    source_mask: Tensor | None  # [rows, source]


class Seq2SeqRunner(StepRunner):
    model: Seq2SeqLM
    steps_type, output_type = Seq2SeqSteps, GenerateEncoderDecoderOutput

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        check_attention(model)
        super().__init__(Seq2SeqLM(model), model, model, options)
        self._encoder = EncoderRunner(self.model.encoder, options)
        self._buffers = Buffers(), Buffers()
        body = graphcomp.compile(self.model.body, **{**options, "frozen": True, "padding": "never"})
        self.parts += [*self._encoder.parts, body]

    def forward_of(self, module: nn.Module) -> Callable[..., Any] | None:
        return self.forward if module is self.model.module else self._encoder.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given, model = dict(zip(self._names, args, strict=False)) | kwargs, self.model.module
        ids: Any = given.get("decoder_input_ids")
        cache = cache_in(given)
        past = 0 if cache is None else int(cache.get_seq_length())
        is_one_token = ids is not None and ids.shape[1:] == (1,)
        if not (past and is_one_token):
            # A request reads its prompt once, as it does a first token from which to detect the language.
            is_prompt = not past and (is_one_token or self._setting(given, "use_cache", True))
            if not (is_prompt and generating.get()):
                raise Unserved("its decoder is compiled only for steps of one token after a cached prompt")
            return type(model).forward(model, *args, **kwargs)
        call, step = self.admit(given), self.borrow_step(len(ids))
        try:
            step.sampler.position.fill_(past)
            with torch.no_grad():
                (logits,) = self.run(
                    step, cache, ids[:, 0], None, self.masks(call), given.get("decoder_position_ids")
                )
        finally:
            self.return_step(step)
        fields = {self.cache_name: cache, "encoder_last_hidden_state": given["encoder_outputs"][0]}
        result = self.model.result_type(logits=logits[:, None].clone(), **fields)
        return result if self._setting(given, "return_dict") else result.to_tuple()

    def admit(self, given: Mapping[str, Any]) -> StepCall:
        """Read the arguments of a step, and take its cache into our buffers. Raises `Unserved`."""
        self._refresh()
        ids, encoded = given["decoder_input_ids"], given.get("encoder_outputs")
        extras = {name: self._setting(given, name) for name in OPTIONAL_OUTPUTS} | dict(given)
        for name in sorted(extras.keys() - _UNDERSTOOD):
            if is_set(extras[name]):
                raise Unserved(f"the call sets {name}")
        if not self._setting(given, "use_cache", True) or encoded is None or len(encoded) != 1:
            raise Unserved("the call turns the cache off, or its encoder_outputs are not just hidden states")
        if ids.device != self.device:
            raise Unserved(f"the input is on {ids.device}, and the model on {self.device}")
        check_mode(self.model.module, [encoded[0]])

        source_mask = given.get("attention_mask") if self.model.reads_source_mask else None
        call = StepCall(cache_in(given), given.get("decoder_attention_mask"), source_mask)
        own, source = self.rows_of(call.cache)
        if own.length >= self.model.longest_cache:
            raise Unserved(f"it has only {self.model.longest_cache:,} positions")
        if not len(ids) == len(own.starts) == len(source.starts) or own.data.dtype != self._dtype_in_use():
            raise Unserved("the cache does not fit this call")
        positions = given.get("decoder_position_ids")
        if positions is not None and positions.shape not in ((1, 1), ids.shape):
            raise Unserved("decoder_position_ids does not have the input's shape")
        for mask, length in ((call.own_mask, own.length + 1), (source_mask, source.length)):
            if mask is not None and (mask.shape != (len(ids), length) or not mask.any(1).all()):
                raise Unserved("a mask is not [batch, length], or hides all of a row")
        return call

    def rows_of(self, cache: Any) -> tuple[DenseRows, DenseRows]:
        """The cache's two halves in our buffers, with room for one more token."""
        own_half, source_half = halves(cache)
        own = self._adopted(own_half, is_source=False)
        if own.length == own.capacity:
            own.grow(2 * own.capacity)
        return own, self._adopted(source_half, is_source=True)

    def masks(self, call: StepCall) -> tuple[Tensor, Tensor | None]:
        """They serve until the buffers grow."""
        return self.model.masks(call.own_mask, call.source_mask, *self.rows_of(call.cache))

    def run(
        self, step: StepGraph, cache: Any, tokens: Tensor, method: Any, masks: Any, positions: Tensor | None
    ) -> Any:
        """What the sampler chose or, with no `method`, the logits. They last until the step's next run."""
        own, source = self.rows_of(cache)
        if positions is not None:
            positions = positions.expand(len(tokens), 1).contiguous()
        with self.on_device(), self.model.switched(own, source):
            results = step.run(tokens.contiguous(), method, False, None, *masks, positions)
        own.length += 1
        return results

    def release(self, kept: Iterable[Any]) -> None:
        """Give a cache that outlives its request memory of its own, so that the next one gets our buffers."""
        _ = [half.layers for each in kept if type(each) is EncoderDecoderCache for half in halves(each)]

    def _adopted(self, half: Any, *, is_source: bool) -> DenseRows:
        pool = self._buffers[is_source]
        if not isinstance(half, PagedCache) or half.rows.pool is not pool:
            tensors = tensors_in(half)
            if form_of(tensors) != self.model.forms[is_source]:
                raise Unserved("the cache does not fit this model")
            length = tensors[0].shape[2]
            if not is_source:
                length = max(_LEAST_CAPACITY, power_of_two(length + 1))
            elif self.model.reads_source_mask:  # or nothing could hide the spare slots
                length = max(_LEAST_SOURCE, power_of_two(length))
            make_paged(half, DenseRows(pool, tensors, length, is_fixed=is_source))
        return half.rows  # type: ignore[no-any-return]

    def _refresh(self) -> None:
        if not (self.options.frozen and self._has_looked):
            refuse_user_code(self.model.module, self.model.decoder_modules())
            check_again(self.model.body)
            self._has_looked = True
        if self.device.type == "cuda" and not self.model.body.uses_kernel:
            report_slow_paths(self.model.body, [_NO_KERNEL])

    def _dtype_in_use(self) -> torch.dtype:
        kind = self.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.dtype
