"""Translate transformers' logits processors and stopping criteria into the settings of our sampler.

Translating only saves time. Whatever has no translation is called as stock calls it, between two graphs.
The sampler runs last, so it takes processors from the end of the list, for as long as their order is its own.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import transformers
from torch import Tensor

from graphcomp.models._engine.request import Row
from graphcomp.models._engine.settings import Settings

# In the order in which the sampler applies them, each with the attribute that holds its setting.
_WARPERS = (
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.MinPLogitsWarper, "min_p"),
)
_BIASES = (transformers.SequenceBiasLogitsProcessor, transformers.NoBadWordsLogitsProcessor)
_MIN_LENGTHS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)


class Plan(NamedTuple):
    settings: Settings
    rows: list[Row]
    processors: list[Any]  # to call before the sampler
    at_first: list[Any]  # to call after those, in the first step alone
    criteria: list[Any]  # to call after it
    pad: int | None  # what a finished row is given


def translate(
    processors: Sequence[Any], criteria: Sequence[Any], config: Any, ids: Tensor, vocab_size: int
) -> Plan:
    """`ids` is the prompt, `[rows, width]`."""
    ends, lengths, others = set[int](), list[int](), list[Any]()
    for criterion in criteria:
        if type(criterion) is transformers.EosTokenCriteria:
            ends.update(criterion.eos_token_id.flatten().tolist())
        elif type(criterion) is transformers.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        else:
            others.append(criterion)
    settings = Settings(
        max_new_tokens=max(1, min(lengths, default=2**62) - ids.shape[1]),
        temperature=float(bool(config.do_sample)),
        stop_ids=frozenset(ends),
    )

    left, taken = list(processors), _Penalties(ids, settings.stop_ids, vocab_size)
    if not (config.return_dict_in_generate and config.output_scores):  # the sampler does not show its scores
        for kind, name in reversed(_WARPERS if config.do_sample else ()):
            if left and type(left[-1]) is kind and _is_plain(left[-1]):
                settings = dataclasses.replace(settings, **{name: getattr(left.pop(), name)})
        while left and taken.take(left[-1]):
            left.pop()
    settings = dataclasses.replace(
        settings,
        repetition_penalty=taken.repetition,
        min_new_tokens=taken.min_new_tokens,
        logit_bias=tuple(taken.bias.items()),
    )
    rows = [Row(settings, prompt, settings.stop_ids) for prompt in taken.prompts]
    has_pad = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    return Plan(
        settings, rows, left, taken.at_first, others, int(config._pad_token_tensor) if has_pad else None
    )


class _Penalties:
    """Collects processors, from the last to the first.

    The sampler adds a bias and then applies the repetition penalty. Suppressing a token gives the same result
    at any point.
    """

    def __init__(self, ids: Tensor, ends: frozenset[int], vocab_size: int) -> None:
        self._ids, self._ends, self._vocab_size = ids, ends, vocab_size
        self.repetition, self.min_new_tokens = 1.0, 0
        self.bias: dict[int, float] = {}
        self.at_first: list[Any] = []
        self.prompts: list[Sequence[int]] = [()] * len(ids)

    def take(self, processor: Any) -> bool:
        """Whether the sampler will do this processor's work, before that of those taken so far."""
        kind = type(processor)
        if kind is transformers.RepetitionPenaltyLogitsProcessor:
            return self._take_repetition(processor)
        if kind in _MIN_LENGTHS:
            return self._take_min_length(processor)
        if kind is transformers.SuppressTokensLogitsProcessor:
            self.bias |= dict.fromkeys(processor.suppress_tokens.flatten().tolist(), -math.inf)
            return True
        if (
            kind is transformers.SuppressTokensAtBeginLogitsProcessor
            and processor.begin_index <= self._ids.shape[1]
        ):
            self.at_first.append(processor)
            return True
        if kind in _BIASES and all(len(tokens) == 1 for tokens in processor.sequence_bias):
            return self._take_bias({token: bias for (token,), bias in processor.sequence_bias.items()})
        return False

    def _take_repetition(self, processor: Any) -> bool:
        # Newer versions of transformers skip each row's padding, and older ones penalise the pad token.
        (count, width), skip = self._ids.shape, processor.prompt_ignore_length
        skips = skip.tolist() if isinstance(skip, Tensor) else [skip or 0] * count
        if self.repetition != 1 or len(skips) != count or not all(0 <= each <= width for each in skips):
            return False
        if any(bias != -math.inf for bias in self.bias.values()):
            return False
        self.repetition = processor.penalty
        self.prompts = [row[each:] for row, each in zip(self._ids.tolist(), skips, strict=True)]
        return True

    def _take_min_length(self, processor: Any) -> bool:
        if set(processor.eos_token_id.flatten().tolist()) != self._ends:
            return False
        if type(processor) is transformers.MinLengthLogitsProcessor:
            length = processor.min_length
        else:
            length = processor.prompt_length_to_skip + processor.min_new_tokens
        self.min_new_tokens = max(self.min_new_tokens, min(length - self._ids.shape[1], 2**62))
        return True

    def _take_bias(self, biases: dict[int, float]) -> bool:
        # transformers has its own error for an unknown token, and its own meaning for +inf.
        if not all(token < self._vocab_size and bias < math.inf for token, bias in biases.items()):
            return False
        for token, bias in biases.items():
            self.bias[int(token)] = self.bias.get(token, 0.0) + bias
        return True


def _is_plain(warper: Any) -> bool:
    return (
        getattr(warper, "filter_value", -math.inf) == -math.inf
        and getattr(warper, "min_tokens_to_keep", 1) == 1
    )
