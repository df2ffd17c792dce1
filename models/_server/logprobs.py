"""Log-probabilities in OpenAI's two shapes. Each token that `usage` counts has an entry.

This runs for every token and each of its alternatives, so their spellings come from a table.
"""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from graphcomp.models._server.link import PromptOutput
from graphcomp.models._server.wire import NO_ALTERNATIVES, Score
from graphcomp.models._text import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class _Table(dict[int, tuple[str, bytes]]):
    def __init__(self, tokenizer: Tokenizer, *, is_first: bool) -> None:
        self._tokenizer, self._is_first = tokenizer, is_first

    def __missing__(self, token: int) -> tuple[str, bytes]:
        tokenizer = self._tokenizer
        if not tokenizer.exists:
            utf8 = b"token_id:%d" % token
        elif token in tokenizer.special:
            utf8 = tokenizer.special[token].encode()
        else:
            utf8 = tokenizer.spell(token, () if self._is_first else (token,))
        try:
            name = utf8.decode()
        except UnicodeDecodeError:  # part of a character
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)
        return self.setdefault(token, (name, utf8))


class Spellings:
    """Each token's name and UTF-8, for all requests. SentencePiece drops a first token's space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.special = tokenizer.special if tokenizer.exists else {}
        self.first, self.later = (_Table(tokenizer, is_first=is_first) for is_first in (True, False))


class _Writer:
    """Follows one choice."""

    def __init__(self, spellings: Spellings, before: Sequence[int] = ()) -> None:
        self._spellings, self._count = spellings, 0
        self._has_text = any(token not in spellings.special for token in before)

    def _unread(self, output: PromptOutput, skipped: int = 0) -> Iterator[tuple[int, Score]]:
        """The tokens that are new since the last call. The first `skipped` scores are the prompt's."""
        start, self._count = self._count, output.count
        return zip(output.token_ids[start : output.count], output.scores[skipped + start :], strict=False)

    def _table_at(self, token: int) -> _Table:
        """The spellings of the next token, and of those that could have taken its place."""
        if self._has_text:
            return self._spellings.later
        self._has_text = token not in self._spellings.special
        return self._spellings.first


class ChatLogprobs(_Writer):
    def take(self, output: PromptOutput) -> dict[str, Any]:
        """Those that are new since the last call."""
        content = []
        for token, (logprob, (highest, ids)) in self._unread(output):
            spelled = map(self._table_at(token).__getitem__, (token, *ids))
            chosen, *top = [
                {"token": name, "logprob": max(value, _IMPOSSIBLE), "bytes": list(utf8)}
                for (name, utf8), value in zip(spelled, (logprob, *highest), strict=True)
            ]
            content.append(chosen | {"top_logprobs": top})
        return {"content": content, "refusal": None}


class CompletionLogprobs(_Writer):
    """`text_offset` counts characters from the start of the prompt, echoed or not."""

    def __init__(self, spellings: Spellings, prompt: list[int], text: str, *, echo: bool) -> None:
        super().__init__(spellings, () if echo else prompt)
        self._text, self._offset = text, 0
        self._unechoed, self._skipped = (prompt, len(prompt) - 1) if echo else ([], 0)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, output: PromptOutput) -> dict[str, Any]:
        """Those that are new since the last call."""
        columns: dict[str, Any] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if prompt := self._unechoed:
            for token, score in zip(prompt, [(0.0, NO_ALTERNATIVES), *output.scores], strict=False):
                self._add(columns, token, score)
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None  # nothing predicts the first
        if not self._count:
            self._unechoed, self._offset = [], len(self._text)
        for token, score in self._unread(output, self._skipped):
            self._add(columns, token, score)
        return columns

    def _add(self, columns: dict[str, Any], token: int, score: Score) -> None:
        table, logprob = self._table_at(token), max(score[0], _IMPOSSIBLE)
        top: dict[str, float] = {}
        name, utf8 = table[token]
        for value, other in zip(*score[1], strict=True):  # of tokens that are spelled alike, the likeliest
            top.setdefault(table[other][0], value if value > _IMPOSSIBLE else _IMPOSSIBLE)
        top.setdefault(name, logprob)
        columns["tokens"].append(name)
        columns["token_logprobs"].append(logprob)
        columns["top_logprobs"].append(top)
        columns["text_offset"].append(self._offset)
        # A special token takes up room only where the prompt spells it.
        if token not in self._spellings.special or self._text.startswith(name, self._offset):
            self._offset += len(self._characters.decode(utf8))
