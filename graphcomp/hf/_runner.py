"""Serve the decoder's `forward`: drop the padding, run the compiled body on packed tokens, and pad again.

Whatever is not served raises `Unserved` before anything has changed, and the stock code takes the call.
Every method is called with the model's lock held.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import graphcomp
from graphcomp._compile.api import check_again
from graphcomp._options import Options
from graphcomp.hf._body import Body, Unserved
from graphcomp.hf._cache import check_kind, rows_of
from graphcomp.hf._choice import Choice, choose
from graphcomp.hf._pages import Pool, Rows

# What a step hands to the next: each row's token, its position and, for several rows, which have finished.
State = tuple[Tensor, Tensor, Tensor | None]

_OPTIONAL_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Runner:
    def __init__(self, model: Any, options: Mapping[str, Any]) -> None:
        self.model, self.decoder = model, model.get_decoder()
        self.body = Body(self.decoder)
        self._result = self.body.survey()
        self.pool = Pool(self.body.layers, self.decoder.dtype, self.decoder.device)
        self._names = list(inspect.signature(type(self.decoder).forward).parameters)[1:]
        self.cache_name = "cache" if "cache" in self._names else "past_key_values"
        self._is_stepping = False

        # Frozen, since a decode step has no time to look for changes. Each call of the user's looks once.
        parsed = self._options = Options.parse(options)
        own = {"dynamic": {"tokens": 0, "positions": 0}, "frozen": True}
        graphcomp.compile(self.body, **{**options, **own})
        self.step = graphcomp.compile(
            _step(model),
            compiler=None,
            mode=parsed.mode,
            capture_sizes=parsed.capture_sizes,
            padding="never",  # padded rows would draw random numbers that stock does not
            frozen=True,
            strict=parsed.strict,
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args, strict=False)) | kwargs
        if self._is_stepping:
            hidden = self.body(given["input_ids"][:, 0], given["position_ids"][:, 0])
            return self._result(last_hidden_state=hidden[:, None])

        config = self.decoder.config
        ids, embeds, mask, positions, cache, old_cache, use_cache, return_dict = (
            given.pop(name, None)
            for name in (
                *("input_ids", "inputs_embeds", "attention_mask", "position_ids"),
                *("cache", "past_key_values", "use_cache", "return_dict"),
            )
        )
        tokens, cache = embeds if ids is None else ids, old_cache if cache is None else cache
        if (ids is None) == (embeds is None) or tokens.dim() != 2 + (ids is None) or not tokens.numel():
            raise Unserved("the input is not one batch of ids or of embeddings")
        if tokens.device != self.pool.device:
            raise Unserved(f"the input is on {tokens.device}, and the model on {self.pool.device}")
        self.check(given, embeds)
        check_kind(cache)
        count, width = tokens.shape[:2]
        past = 0 if cache is None else int(cache.get_seq_length())
        starts = left_padding(mask, count, past + width)
        if min(starts) == past + width:
            raise Unserved("attention_mask hides every token")
        if cache is None and (getattr(config, "use_cache", False) if use_cache is None else use_cache):
            cache = DynamicCache(config=config)
        if positions is None:
            positions = torch.arange(past, past + width, device=tokens.device)[None]
        elif positions.shape not in ((1, width), (count, width)):
            raise Unserved("position_ids does not have the input's shape")
        elif cache is None and mask is None and (positions.diff() != 1).any():
            raise Unserved("position_ids packs several sequences into one row")

        rows = Rows(self.pool, count) if cache is None else rows_of(cache, self.pool, starts)
        hidden = self._hidden(tokens, positions.expand(count, width), rows, starts)
        result = self._result(last_hidden_state=hidden, **{self.cache_name: cache})
        return result if (config.return_dict if return_dict is None else return_dict) else result.to_tuple()

    def check(self, others: Mapping[str, Any], embeds: Tensor | None = None) -> None:
        """Refuse a call that wants more than hidden states and a cache."""
        defaults = {name: getattr(self.decoder.config, name, None) for name in _OPTIONAL_OUTPUTS}
        for name, value in (*defaults.items(), *others.items()):
            if value is not None and value is not False:
                raise Unserved(f"the call sets {name}")
        if torch.is_autocast_enabled(self.pool.device.type):
            raise Unserved("autocast is on. Cast the model instead")
        inputs = () if embeds is None else (embeds,)
        if torch.is_grad_enabled() and any(t.requires_grad for t in (*inputs, *self.decoder.parameters())):
            raise Unserved("gradients are needed. For inference, call it under torch.no_grad()")

    def decode(self, rows: Rows, state: State, choice: Choice) -> State:
        """Add a column to `rows`, and choose the tokens that follow it. It does not wait for the device."""
        self._is_stepping = True
        try:
            with self._growing(rows, rows.length + 1, rows.starts):
                return self.step(*state, choice)
        finally:
            self._is_stepping = False

    def _hidden(self, tokens: Tensor, positions: Tensor, rows: Rows, starts: list[int]) -> Tensor:
        count, width = positions.shape
        tokens, positions, real = tokens.flatten(0, 1), positions.flatten().long(), None
        if max(starts) > rows.length:
            columns = torch.arange(rows.length, rows.length + width, device="cpu")
            is_real = columns >= torch.tensor(starts, device="cpu")[:, None]
            real = is_real.flatten().nonzero()[:, 0].to(tokens.device)
            tokens, positions = tokens[real], positions[real]
        self.body.refresh()
        if not self._options.frozen:
            check_again(self.body)
        with self._growing(rows, rows.length + width, starts), torch.no_grad():
            hidden = self.body(_fresh(tokens), _fresh(positions))
        if real is not None:
            hidden = hidden.new_zeros((count * width, hidden.shape[1])).index_copy_(0, real, hidden)
        return hidden.unflatten(0, (count, width))

    @contextlib.contextmanager
    def _growing(self, rows: Rows, length: int, starts: list[int]) -> Iterator[None]:
        batch, device = rows.plan(length, starts), self.pool.device
        with (
            torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
            self.body.switched(batch=batch, attention=self.pool.backend),
        ):
            yield
        rows.length, rows.starts = length, starts


def left_padding(mask: Any, count: int, length: int) -> list[int]:
    """How many columns of padding each row starts with. Raises `Unserved` for any other kind of mask."""
    if mask is None:
        return [0] * count
    if not isinstance(mask, Tensor) or mask.shape != (count, length):
        raise Unserved("attention_mask is not a 2D tensor that covers the cached tokens and the new ones")
    kept = mask.cpu().bool()
    if (kept[:, :-1] > kept[:, 1:]).any():
        raise Unserved("attention_mask has padding after a token. Pad on the left")
    return (length - kept.sum(1)).tolist()


def _fresh(tensor: Tensor) -> Tensor:
    """One layout for all callers, so that they share a trace."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _step(model: Any) -> Callable[..., State]:
    def step(tokens: Tensor, positions: Tensor, finished: Tensor | None, choice: Choice) -> State:
        # Each family finishes its logits in its own way, so its own `forward` is what is recorded.
        given = {"input_ids": tokens[:, None], "position_ids": positions[:, None], "return_dict": True}
        tokens, finished = choose(type(model).forward(model, **given).logits[:, -1], finished, choice)
        return tokens, positions + 1, finished

    return step
