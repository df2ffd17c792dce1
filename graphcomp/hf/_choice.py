"""Choose the next tokens as transformers would, in a form that a graph can record.

It draws the same random numbers as `torch.multinomial`, so a seed gives the stock sample.
"""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

# Top-k also keeps tokens that tie with its last. Up to this many of those stay in the running.
MAX_TIES = 256

# The warpers that depend on nothing but the scores, each with the attribute that holds its setting.
_WARPERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
}


class Choice(NamedTuple):
    """Only constants, so that equal choices share a graph."""

    samples: bool
    warpers: tuple[tuple[str, Any], ...]
    ends: tuple[int, ...]
    pad: int | None
    may_end: bool = True


def describe_warper(processor: Any) -> tuple[str, Any] | None:
    """A logits processor as an item of `Choice.warpers`, if it can be one."""
    name = type(processor).__name__
    if name not in _WARPERS or type(processor) is not getattr(transformers, name):
        return None
    setting = getattr(processor, _WARPERS[name])
    return (name, setting) if vars(type(processor)(setting)) == vars(processor) else None


def choose(logits: Tensor, finished: Tensor | None, choice: Choice) -> tuple[Tensor, Tensor | None]:
    # [rows, vocabulary], which it changes, and [rows] -> tokens [rows], finished [rows]
    if not choice.may_end:
        for token in choice.ends:
            logits[:, token : token + 1].fill_(-torch.inf)
    tokens = _sample(logits, choice.warpers) if choice.samples else logits.argmax(-1)
    if finished is not None and choice.pad is not None:
        tokens = tokens.masked_fill(finished, choice.pad)
        for token in choice.ends:
            finished = finished | (tokens == token)
    return tokens, finished


def _sample(logits: Tensor, warpers: tuple[tuple[str, Any], ...]) -> Tensor:
    noise, candidates = logits.new_empty(logits.shape, dtype=torch.float32).exponential_(), None
    name, top_k = next((item for item in warpers if _WARPERS[item[0]] != "temperature"), ("", 0))
    if name == "TopKLogitsWarper" and top_k + MAX_TIES < logits.shape[1]:
        # Sorting a whole vocabulary takes as long as several layers. The order of ids decides ties.
        candidates = logits.topk(top_k + MAX_TIES, sorted=False).indices.sort().values
        logits, noise = logits.gather(1, candidates), noise.gather(1, candidates)
    scores = logits.float()
    for name, setting in warpers:
        scores = getattr(transformers, name)(setting)(None, scores)
    best = (scores - noise.log()).argmax(-1, keepdim=True)
    return (best if candidates is None else candidates.gather(1, best))[:, 0]
