"""Log-probabilities in OpenAI's two shapes. Each token that `usage` counts has an entry.

This runs for every token and each of its alternatives, so their spellings come from a table.
"""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from graphcomp.models._server.link import PromptOutput
from graphcomp.models._server.wire import NO_ALTERNATIVES, Score
from graphcomp.models._text import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class _Table:
    def __init__(self, tokenizer: Tokenizer, size: int, *, is_first: bool) -> None:
        self._tokenizer, self._is_first = tokenizer, is_first
        self._names = [""] * size  # a dict this large would take several trips to memory for each

    def names(self, tokens: Iterable[int]) -> list[str]:
        known = self._names
        return [known[token] or self._name(token) for token in tokens]

    def utf8(self, token: int) -> bytes:
        tokenizer = self._tokenizer
        if not tokenizer.exists:
            return b"token_id:%d" % token
        if token in tokenizer.special:
            return tokenizer.special[token].encode()
        return tokenizer.spell(token, () if self._is_first else (token,))

    def _name(self, token: int) -> str:
        try:
            self._names[token] = self.utf8(token).decode()
        except UnicodeDecodeError:  # part of a character
            self._names[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.utf8(token))
        return self._names[token]


class Spellings:
    """Each token's name and UTF-8, for all requests. SentencePiece drops a first token's space."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.special = tokenizer.special if tokenizer.exists else {}
        self.first, self.later = (_Table(tokenizer, vocab_size, is_first=each) for each in (True, False))


class _Writer:
    """Follows one choice."""

    def __init__(self, spellings: Spellings, before: Sequence[int] = ()) -> None:
        self._spellings, self._count = spellings, 0
        self._has_text = any(token not in spellings.special for token in before)

    def _unread(self, output: PromptOutput) -> Iterator[tuple[int, Score]]:
        """The tokens that are new since the last call."""
        tokens, self._count = output.token_ids[self._count : output.count], output.count
        return zip(tokens, _take_scores(output, len(tokens)), strict=True)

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
            table, tokens = self._table_at(token), (token, *ids)
            chosen, *top = [
                {"token": name, "logprob": max(value, _IMPOSSIBLE), "bytes": list(table.utf8(each))}
                for each, name, value in zip(tokens, table.names(tokens), (logprob, *highest), strict=True)
            ]
            content.append(chosen | {"top_logprobs": top})
        return {"content": content, "refusal": None}


class CompletionLogprobs(_Writer):
    """`text_offset` counts characters from the start of the prompt, echoed or not."""

    def __init__(self, spellings: Spellings, prompt: list[int], text: str, *, echo: bool) -> None:
        super().__init__(spellings, () if echo else prompt)
        self._text, self._offset, self._unechoed = text, 0, prompt if echo else []
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, output: PromptOutput) -> dict[str, Any]:
        """Those that are new since the last call."""
        columns: dict[str, Any] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if prompt := self._unechoed:
            scores = [(0.0, NO_ALTERNATIVES), *_take_scores(output, len(prompt) - 1)]
            self._add(columns, zip(prompt, scores, strict=True))
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None  # nothing predicts the first
        if not self._count:
            self._unechoed, self._offset = [], len(self._text)
        self._add(columns, self._unread(output))
        return columns

    def _add(self, columns: dict[str, Any], scored: Iterable[tuple[int, Score]]) -> None:
        names, logprobs, tops, offsets = columns.values()
        for token, (logprob, (highest, ids)) in scored:
            table, logprob = self._table_at(token), logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
            name, *others = table.names((token, *ids))
            top: dict[str, float] = {}
            for rank, value in enumerate(highest):  # of tokens that are spelled alike, the likeliest
                top.setdefault(others[rank], value if value > _IMPOSSIBLE else _IMPOSSIBLE)
            top.setdefault(name, logprob)
            names.append(name)
            logprobs.append(logprob)
            tops.append(top)
            offsets.append(self._offset)
            # A special token takes up room only where the prompt spells it.
            if token not in self._spellings.special or self._text.startswith(name, self._offset):
                self._offset += len(self._characters.decode(table.utf8(token)))


def _take_scores(output: PromptOutput, count: int) -> list[Score]:
    """Scores that were kept until their request ended would keep the garbage collector busy."""
    taken, output.scores = output.scores[:count], output.scores[count:]
    return taken
