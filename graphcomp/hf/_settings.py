"""Translate transformers' logits processors and stopping criteria into the settings of our sampler.

Translating only saves time. Whatever has no translation is called as stock calls it, between two graphs.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import transformers

from graphcomp.models._engine.request import Settings

# In the order in which the sampler applies them, each with the attribute that holds its setting.
_WARPERS = (
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
)


class Plan(NamedTuple):
    settings: Settings
    processors: list[Any]  # to call before the sampler
    criteria: list[Any]  # to call after it
    pad: int | None  # what a finished row is given


def translate(processors: Sequence[Any], criteria: Sequence[Any], config: Any, width: int) -> Plan:
    """`width` is that of the prompt."""
    ends, lengths, others = set[int](), list[int](), list[Any]()
    for criterion in criteria:
        if type(criterion) is transformers.EosTokenCriteria:
            ends.update(criterion.eos_token_id.flatten().tolist())
        elif type(criterion) is transformers.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        else:
            others.append(criterion)
    settings = Settings(
        max_new_tokens=max(1, min(lengths, default=2**62) - width),
        temperature=float(bool(config.do_sample)),
        stop_ids=frozenset(ends),
    )

    left = list(processors)
    if config.do_sample and not (config.return_dict_in_generate and config.output_scores):
        for kind, name in reversed(_WARPERS):
            if left and type(left[-1]) is kind and _is_plain(left[-1]):
                settings = dataclasses.replace(settings, **{name: getattr(left.pop(), name)})
    has_pad = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    return Plan(settings, left, others, int(config._pad_token_tensor) if has_pad else None)


def _is_plain(warper: Any) -> bool:
    return (
        getattr(warper, "filter_value", -math.inf) == -math.inf
        and getattr(warper, "min_tokens_to_keep", 1) == 1
    )
