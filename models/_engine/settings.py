"""How to continue a prompt, and the limits on what a user may ask for."""

import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._options import flag, whole

Stop = str | int | Iterable[str | int] | None

TOP_LOGPROBS = 20  # a step finds this many or none, so the number that a request asks for needs no graph

_MAX_STOPS = 1024
_MAX_STOP_LENGTH = 4096
_MAX_TOKEN_IDS = 2**20  # in one setting
_MAX_BIAS = 10_000

# The settings that need a slot on the device (`penalties.py`).
_PENALTIES = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("min_new_tokens", "logit_bias", "allowed_token_ids"),
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `Engine.generate`. `parse` checks what a user passed."""

    max_new_tokens: int  # 0 scores the prompt and adds nothing
    min_new_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # each token at most once
    allowed_token_ids: frozenset[int] | None = None
    seed: int | None = None
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    logprobs: bool = False
    ignore_eos: bool = False
    # The server sets these, with `logprobs`.
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each place
    prompt_logprobs: bool = False

    @classmethod
    def parse(
        cls,
        *,
        max_new_tokens: int,
        min_new_tokens: int = 0,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        allowed_token_ids: Iterable[int] | None = None,
        seed: int | None = None,
        stop: Stop = None,
        logprobs: bool = False,
        ignore_eos: bool = False,
    ) -> "Settings":
        if not isinstance(temperature, int | float) or not 0 <= temperature <= 1e6:
            raise GraphcompError(f"temperature must be from 0 (greedy) to 1,000,000, got {temperature!r}.")
        if not isinstance(top_p, int | float) or not 0 < top_p <= 1:
            raise GraphcompError(f"top_p must be above 0 and at most 1, got {top_p!r}.")
        single = isinstance(stop, str | bytes) or not isinstance(stop, Iterable)
        stops: list[Any] = [] if stop is None else [stop] if single else list(stop)  # type: ignore[arg-type]
        if len(stops) > _MAX_STOPS:
            raise GraphcompError(f"stop has {len(stops):,} entries; the limit is {_MAX_STOPS:,}.")
        strings = tuple(item for item in stops if isinstance(item, str))
        for string in strings:
            whole("The length of a stop string", len(string), 1, _MAX_STOP_LENGTH)
        max_new_tokens = whole("max_new_tokens", max_new_tokens, 1, 2**63 - 1)
        return cls(
            max_new_tokens=max_new_tokens,
            min_new_tokens=whole("min_new_tokens", min_new_tokens, 0, max_new_tokens),
            temperature=float(temperature),
            top_k=0 if top_k is None else whole("top_k", top_k, 1, 2**31 - 1),
            top_p=float(top_p),
            min_p=number("min_p", min_p, 0, 1),
            repetition_penalty=number("repetition_penalty", repetition_penalty, 0.01, 100),
            presence_penalty=number("presence_penalty", presence_penalty, -2, 2),
            frequency_penalty=number("frequency_penalty", frequency_penalty, -2, 2),
            logit_bias=() if logit_bias is None else _biases(logit_bias),
            allowed_token_ids=(
                None
                if allowed_token_ids is None
                else frozenset(_token_ids("allowed_token_ids", allowed_token_ids))
            ),
            seed=None if seed is None else whole("seed", seed, 0, 2**63 - 1),
            stop_ids=frozenset(
                whole("A stop token", item, 0, 2**31 - 1) for item in stops if not isinstance(item, str)
            ),
            stop_strings=strings,
            logprobs=flag("logprobs", logprobs),
            ignore_eos=flag("ignore_eos", ignore_eos),
        )

    def check_tokens(self, vocab_size: int, eos: frozenset[int]) -> None:
        """Raise unless every token id is the model's, and some token is left to choose."""
        for name, tokens in (
            ("A stop token", self.stop_ids),
            ("A token of logit_bias", dict(self.logit_bias)),
            ("A token of allowed_token_ids", self.allowed_token_ids or ()),
        ):
            whole(name, max(tokens, default=0), 0, vocab_size - 1)
        if self.top_logprobs and vocab_size < TOP_LOGPROBS:
            raise GraphcompError(f"top_logprobs needs a vocabulary of at least {TOP_LOGPROBS} tokens.")
        suppressed = {token for token, bias in self.logit_bias if bias == -math.inf}
        if self.min_new_tokens:
            suppressed |= self.ends(eos)
        allowed = range(vocab_size) if self.allowed_token_ids is None else self.allowed_token_ids
        if all(token in suppressed for token in allowed):
            raise GraphcompError(
                "allowed_token_ids, logit_bias and min_new_tokens leave no token to choose. Allow one more."
            )

    def ends(self, eos: frozenset[int]) -> frozenset[int]:
        """The tokens that end a request, given the model's own."""
        return self.stop_ids if self.ignore_eos else self.stop_ids | eos

    @property
    def filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @functools.cached_property
    def penalties(self) -> tuple[str, ...]:
        """The names of the penalties and biases in use."""
        return tuple(name for name in _PENALTIES if getattr(self, name) != getattr(Settings, name))


def number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= value <= most:  # type: ignore[operator]
        raise GraphcompError(f"{name} must be a number from {least:,} to {most:,}, got {value!r:.60}.")
    return float(value)


def _token_ids(name: str, given: object) -> list[int]:
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise GraphcompError(f"{name} must be a list of token ids, got {given!r:.60}.")
    tokens = list(itertools.islice(given, _MAX_TOKEN_IDS + 1))
    if len(tokens) > _MAX_TOKEN_IDS:
        raise GraphcompError(f"{name} has more than the limit of {_MAX_TOKEN_IDS:,} entries.")
    return [whole(f"A token of {name}", token, 0, 2**31 - 1) for token in tokens]


def _biases(given: object) -> tuple[tuple[int, float], ...]:
    if not isinstance(given, Mapping):
        raise GraphcompError(f"logit_bias must be a dict from token ids to numbers, got {given!r:.60}.")
    name = "A value of logit_bias, unless it is -inf,"
    biases = {
        token: -math.inf if bias == -math.inf else number(name, bias, -_MAX_BIAS, _MAX_BIAS)
        for token, bias in zip(_token_ids("logit_bias", given), given.values(), strict=True)
    }
    return tuple(sorted(biases.items()))
