"""The prompts that `bench serving` sends. The same seed and tokenizer give the same ones."""

import json
import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphcomp._errors import GraphcompError, file_errors
from graphcomp.models._text import Tokenizer

# The customary cut of ShareGPT, in tokens, which keeps results comparable with published ones.
_SHORTEST, _LONGEST_PROMPT, _LONGEST_EXCHANGE = 4, 1024, 2048
_NOT_BLANK = re.compile(r"\S")


@dataclass(frozen=True)
class Sample:
    prompt: str
    input_len: int
    output_len: int


def random_samples(
    tokenizer: Tokenizer, draw: random.Random, count: int, input_len: int, output_len: int, ratio: float
) -> list[Sample]:
    """Random text, with lengths drawn evenly from `ratio` times the given ones up to those."""
    # Tokens that are parts of characters would come back from text as several others.
    texts = (tokenizer.decode([token]) for token in range(tokenizer.size))
    plain = [token for token, text in enumerate(texts) if text and text.isascii() and text.isprintable()]
    added = len(tokenizer.encode(""))

    def length(most: int) -> int:
        return draw.randint(max(math.ceil(most * ratio), 1), most)

    def sample() -> Sample:
        wanted = max(length(input_len) - added, 1)
        # Neighbours merge when the text is read again, so too many are drawn and the result is cut.
        text = tokenizer.decode(draw.choices(plain, k=wanted + wanted // 2 + 8))
        prompt = tokenizer.decode(tokenizer.encode(text, special_tokens=False)[:wanted]) or text[:1]
        return Sample(prompt, len(tokenizer.encode(prompt)), length(output_len))

    return [sample() for _ in range(count)]


def sharegpt_samples(
    tokenizer: Tokenizer, draw: random.Random, count: int, path: Path, output_len: int | None
) -> list[Sample]:
    """Up to `count` first turns. Each asks for as many tokens as its real reply has, or for `output_len`."""
    pairs, samples = _first_turns(path), []
    draw.shuffle(pairs)
    for prompt, reply in pairs:
        read = len(tokenizer.encode(prompt))
        written = output_len or len(tokenizer.encode(reply, special_tokens=False))
        usual_reply = _SHORTEST <= written <= _LONGEST_EXCHANGE - read
        if _SHORTEST <= read <= _LONGEST_PROMPT and (output_len or usual_reply):
            samples.append(Sample(prompt, read, written))
        if len(samples) == count:
            break
    if not samples:
        raise GraphcompError(
            f"{path} has no prompt of {_SHORTEST} to {_LONGEST_PROMPT:,} tokens that has a reply."
        )
    return samples


def _first_turns(path: Path) -> list[tuple[str, str]]:
    with file_errors(f"read {path}"):
        data = path.read_bytes()
    try:
        turns = [
            [turn for turn in entry["conversations"] if str(turn.get("from")).strip().lower() != "system"]
            for entry in _entries(data)
        ]
        pairs = [(each[0]["value"], each[1]["value"]) for each in turns if len(each) >= 2]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise GraphcompError(
            f"{path} is not in ShareGPT's format ({type(error).__name__}: {error}). It should hold "
            '{"conversations": [{"value": "a prompt"}, {"value": "its reply"}]}, in a list or one a line.'
        ) from None
    return [pair for pair in pairs if all(isinstance(text, str) for text in pair)]


def _entries(data: bytes) -> Iterator[Any]:
    """The items of a JSON list, or of JSON Lines."""
    text, decoder, end = data.decode(json.detect_encoding(data)), json.JSONDecoder(), 0
    while start := _NOT_BLANK.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]
    if not end:
        raise ValueError("the file is empty")
