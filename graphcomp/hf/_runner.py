"""Serve the decoder's `forward`: pack the tokens, run the compiled body, and restore stock's layout.

Whatever is not served raises `Unserved` before anything has changed, and the stock code takes the call.
Every method is called with the model's lock held.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput

import graphcomp
from graphcomp._compile.api import call_repeatable, check_again, report_slow_paths
from graphcomp.custom_ops import KVCache, default_backend
from graphcomp.hf._cache import PagedCache, check_cache, rows_of
from graphcomp.hf._calls import (
    CACHES,
    OPTIONAL_OUTPUTS,
    cache_in,
    check_mode,
    generating,
    is_set,
    unseen_cache,
)
from graphcomp.hf._inputs import Inputs
from graphcomp.hf._padded import StockBackend
from graphcomp.hf._rows import PagedRows
from graphcomp.hf._step_graphs import StepRunner
from graphcomp.hf._steps import Steps
from graphcomp.hf._user_code import UserCode, find_user_code
from graphcomp.models._architectures.hf.adapter import TransformersLM
from graphcomp.models._architectures.hf.parts import Unserved, without_hooks
from graphcomp.models._engine.pool import PAGE_TOKENS, PagePool

_FIRST_PAGES = 64
_FIRST_SLOTS = 4
_UNDERSTOOD = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", *CACHES),
    *("use_cache", "return_dict", "logits_to_keep"),
)


class DecoderCall(NamedTuple):
    """A call of the decoder that we can serve."""

    tokens: Tensor  # ids [rows, columns] or embeddings [rows, columns, hidden]
    positions: Tensor  # [rows, columns] or [rows, columns, axes]
    starts: list[int]  # each row's columns of padding, the cached ones included
    rows: PagedRows | None  # None where the padding is computed too, and the cache stays a stock one
    cache: Any


class DecoderRunner(StepRunner):
    model: TransformersLM
    steps_type, output_type = Steps, GenerateDecoderOnlyOutput

    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        lm = TransformersLM(model)
        super().__init__(lm, lm.decoder, lm.trunk[-1], options)
        cache = KVCache(lm.layers, _FIRST_PAGES, block_size=PAGE_TOKENS, dtype=self.dtype, device=self.device)
        self.pool = PagePool(lm, default_backend(cache), _FIRST_SLOTS)
        self.user_code = UserCode([], [])
        self._inputs, self._stock_backend = Inputs(lm), StockBackend(lm)

        # Frozen, since a decode step has no time to look for changes. Each call of the user's looks once.
        self.parts += [graphcomp.compile(part, **{**options, "frozen": True}) for part in (lm.body, lm.head)]
        # Those of `_lookup.py`, by the pool's backend, so that none keeps an outgrown cache alive.
        self.idle_lookups: WeakKeyDictionary[Any, dict[Any, list[Any]]] = WeakKeyDictionary()

    def forward_of(self, module: nn.Module) -> Callable[..., Any] | None:
        """What serves a wrapped module's calls, or None if it only goes on to call one that is served."""
        decoder, trunk = self.model.decoder, self.model.trunk
        if module is not decoder and module not in trunk[: trunk.index(decoder)]:
            raise Unserved(f"only calls of its {type(decoder).__name__} are served")
        return self.forward if module is decoder else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given, lm = dict(zip(self._names, args, strict=False)) | kwargs, self.model
        self.refresh()
        call = self.admit(given)
        if lm.rope:
            lm.rope.follow(int(call.positions.max()) + 1)
        with torch.no_grad():
            hidden = self._hidden(call, given.get("attention_mask")).unflatten(0, call.tokens.shape[:2])
        result = lm.result_type(last_hidden_state=hidden, **{self.cache_name: call.cache})
        return result if self._setting(given, "return_dict") else result.to_tuple()

    def refresh(self) -> None:
        """Look for changes to the model. Call this once before `admit`, for each call of the user's."""
        if not (self.options.frozen and self._has_looked):
            self.user_code, self._has_looked = find_user_code(self.model), True
            for part in self.parts:
                check_again(part)
            report_slow_paths(self.model.body, self.model.slow_paths)

    def admit(self, given: Mapping[str, Any]) -> DecoderCall:
        """Read the arguments of a call, and take its cache into our pages. Raises `Unserved`."""
        ids, embeds, mask = given.get("input_ids"), given.get("inputs_embeds"), given.get("attention_mask")
        name, tokens = ("inputs_embeds", embeds) if ids is None else ("input_ids", ids)
        cache = cache_in(given)
        if tokens is None or (ids is None) == (embeds is None) or tokens.dim() != 2 + (ids is None):
            raise Unserved("the input is not one batch of ids or of embeddings")
        self._check_surroundings(given, tokens)

        count, width = tokens.shape[:2]
        past = 0 if cache is None else int(cache.get_seq_length())
        starts, has_gaps = _read_mask(mask, count, past + width)
        if cache is not None:
            check_cache(cache, starts)
        if min(starts) == past + width:
            raise Unserved("attention_mask hides every token")
        inside, around = self.user_code
        if inside and self.options.compiler is None:
            raise Unserved(f"a replay would not run the code added to its {type(inside[0]).__name__}")
        if inside and (width > 1 or max(starts) > past):
            raise Unserved(
                f"its {type(inside[0]).__name__} has a hook or code of your own, which must see a prompt as "
                "[batch, sequence]. Decoding is compiled all the same"
            )
        # Dropping the padding is an optimisation, so nothing may be able to tell that it happened.
        can_tell = bool(around) or not generating.get() or self.model.recurrent.see_padding
        keeps_padding = has_gaps or (max(starts) > past and can_tell)
        if keeps_padding:
            with without_hooks(inside):
                self._stock_backend.check()
        if cache is None and self._setting(given, "use_cache"):
            cache = DynamicCache(config=self.model.decoder.config)
        if cache is not None and not self.model.fills_stock_cache:
            is_ours = cache is unseen_cache.get() and (isinstance(cache, PagedCache) or not past)
            if keeps_padding or not is_ours:
                raise Unserved(
                    "its cache holds other tensors than its attention reads, as with latent attention. It is "
                    "served with use_cache=False, and in a generate that neither takes nor returns a cache"
                )
        if past + width > self.model.longest_cache:
            raise Unserved(
                f"past {self.model.longest_cache:,} tokens it takes positions from the length of its cache"
            )

        extras = {name: self._setting(given, name) for name in OPTIONAL_OUTPUTS} | dict(given)
        extras = {key: value for key, value in extras.items() if key not in _UNDERSTOOD and is_set(value)}
        if wanted := extras.keys() & OPTIONAL_OUTPUTS:
            raise Unserved(f"the call sets {min(wanted)}")
        plain = {name: tokens, "attention_mask": mask, "position_ids": given.get("position_ids")}
        positions = self._inputs.positions(plain, extras, past, self.user_code.inside)
        if positions.dim() > 3 or positions.shape[-2:] not in ((1, width), (count, width)):
            raise Unserved("position_ids does not have the input's shape")
        if cache is None and mask is None and (positions.diff() != 1).any():
            raise Unserved("position_ids packs several sequences into one row")
        positions = positions.long().expand(*positions.shape[:-2], count, width)
        rows = None
        if not keeps_padding:
            rows = PagedRows(self.pool, count) if cache is None else rows_of(cache, self.pool, starts)
        return DecoderCall(tokens, positions.movedim((-2, -1), (0, 1)), starts, rows, cache)

    @contextlib.contextmanager
    def extending(
        self, rows: PagedRows, length: int, starts: list[int], *, undoable: bool = False
    ) -> Iterator[None]:
        """The body runs in here. If it succeeds, `rows` has grown to `length` columns."""
        tables, lm = rows.plan(length, starts), self.model
        slots = rows.slots.plan(tables[2], undoable) if rows.slots else ()
        with self.on_device(), lm.switched(), self.pool.context(*tables, *slots):
            yield
        rows.length, rows.starts = length, starts
        if rows.slots:
            rows.slots.commit(undoable)

    def _hidden(self, call: DecoderCall, mask: Any) -> Tensor:
        # -> [rows * columns, hidden], with zeros for any padding that was dropped
        body, rows, (count, width) = self.model.body, call.rows, call.tokens.shape[:2]
        tokens, positions = call.tokens.flatten(0, 1), call.positions.flatten(0, 1)
        if rows is None:
            with self.on_device(), self._stock_backend.attending(mask, width, call.cache):
                flags = {"mixers_run_stock": True} if self.pool.slots else {}
                return body(_fresh(tokens), _fresh(positions), **flags)  # type: ignore[no-any-return]
        real = None
        if max(call.starts) > rows.length:
            columns = torch.arange(rows.length, rows.length + width, device="cpu")
            is_real = columns >= torch.tensor(call.starts, device="cpu")[:, None]
            real = is_real.flatten().nonzero()[:, 0].to(tokens.device)
            tokens, positions = tokens[real], positions[real]
        with self.extending(rows, rows.length + width, call.starts):
            # A second run writes the same pages again, but would start from the first one's recurrent state.
            run = body if rows.slots else functools.partial(call_repeatable, body)
            hidden: Tensor = run(_fresh(tokens), _fresh(positions))
        if real is None:
            return hidden
        return hidden.new_zeros((count * width, hidden.shape[1])).index_copy_(0, real, hidden)

    def _check_surroundings(self, given: Mapping[str, Any], tokens: Tensor) -> None:
        if not tokens.numel():
            raise Unserved("the input is empty")
        if tokens.device != self.device:
            raise Unserved(f"the input is on {tokens.device}, and the model on {self.device}")
        if self._setting(given, "is_causal") is False:
            raise Unserved("the call is not causal")
        check_mode(self.model.decoder, [tokens])


def _read_mask(mask: Any, count: int, length: int) -> tuple[list[int], bool]:
    """How many columns of padding each row starts with, and whether any has padding after a token."""
    if mask is None:
        return [0] * count, False
    if not isinstance(mask, Tensor) or mask.shape != (count, length):
        raise Unserved("attention_mask is not a 2D tensor that covers the cached tokens and the new ones")
    kept = mask.cpu().bool()
    return (kept.cumsum(1) == 0).sum(1).tolist(), bool((kept[:, :-1] > kept[:, 1:]).any())


def _fresh(tensor: Tensor) -> Tensor:
    """One layout for all callers, so that they share a trace."""
    return tensor.clone(memory_format=torch.contiguous_format)
