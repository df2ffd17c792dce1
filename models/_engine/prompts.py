"""Turn a prompt into token ids that a model can read, or refuse it.

This needs no weights, so a server's front end does it without waiting for the Engine.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._options import whole
from graphcomp.models._text import Tokenizer

Prompt = str | Sequence[int]

_LONGEST_TOKEN = 128  # characters


@dataclass(frozen=True)
class PromptReader:
    tokenizer: Tokenizer
    max_length: int
    vocab_size: int
    max_positions: int

    def read(self, prompt: Prompt, name: str, *, room: int = 1, special_tokens: bool = True) -> list[int]:
        """The ids of a prompt that leaves `room` for new tokens. Errors call it `name`."""
        most = self.max_length - room
        ids: Any
        if isinstance(prompt, str):
            self.check_size(prompt, name, room=room)
            ids = self.tokenizer.encode(prompt, special_tokens=special_tokens) if prompt else []
        else:
            ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, list | tuple | range):
            raise GraphcompError(
                f"{name} must be a string or a list of token ids, got {prompt!r:.60}. "
                "One prompt of ids looks like [[1, 2, 3]]."
            )
        if not ids:
            raise GraphcompError(f"{name} is empty. It needs at least one token.")
        if len(ids) > most:
            raise self._too_long(name, f"{len(ids):,} tokens", most)

        last = self.vocab_size - 1
        if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) > last:
            ids = [whole(f"{name}: a token id in this model's vocabulary", each, 0, last) for each in ids]
        return list(ids)

    def check_size(self, text: str, name: str, *, room: int = 1) -> None:
        """Refuse text that is far too long. Tokenising is slow, so this judges its size and its beginning."""
        most = self.max_length - room
        beginning = text[: 16 * most + 4096]
        if len(text) > most * _LONGEST_TOKEN or (
            len(beginning) < len(text) and len(self.tokenizer.encode(beginning)) > 2 * most
        ):
            raise self._too_long(name, f"{len(text):,} characters", most)

    def _too_long(self, name: str, size: str, most: int) -> GraphcompError:
        return GraphcompError(
            f"{name} is too long: it has {size}, and the limit is {most:,} tokens. Shorten it, or raise "
            f"max_length (now {self.max_length:,}; the model allows {self.max_positions:,})."
        )
