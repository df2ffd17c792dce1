"""Log-probabilities in OpenAI's two shapes. Each token that `usage` counts has an entry."""

import codecs
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphcomp.models._server.fields import Json
from graphcomp.models._server.link import PromptOutput
from graphcomp.models._server.wire import Score
from graphcomp.models._text import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class _Entry(NamedTuple):
    utf8: bytes
    logprob: float

    @property
    def token(self) -> str:
        try:
            return self.utf8.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.utf8)


class _Speller:
    """Follows one choice, since a token's text depends on the one before it."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer, self._count = tokenizer, 0
        self._special = tokenizer.special if tokenizer.exists else {}
        self._previous = next(((each,) for each in reversed(before) if each not in self._special), ())

    def _unread(self, output: PromptOutput, skipped: int = 0) -> Iterator[tuple[int, Score]]:
        """The tokens that are new since the last call. The first `skipped` scores are the prompt's."""
        start, self._count = self._count, output.count
        return ((output.token_ids[at], output.scores[skipped + at]) for at in range(start, output.count))

    def _spell(self, token: int, score: Score) -> list[_Entry]:
        """The next token, then the likeliest in its place."""
        pairs = [(token, score[0]), *score[1]]
        entries = [_Entry(self._utf8(each), max(logprob, _IMPOSSIBLE)) for each, logprob in pairs]
        if token not in self._special:
            self._previous = (token,)
        return entries

    def _utf8(self, token: int) -> bytes:
        if not self._tokenizer.exists:
            return b"token_id:%d" % token
        if token in self._special:
            return self._special[token].encode()
        return self._tokenizer.spell(token, self._previous)


class ChatLogprobs(_Speller):
    def take(self, output: PromptOutput) -> Json:
        """Those that are new since the last call."""
        content = []
        for token, score in self._unread(output):
            chosen, *top = (
                {"token": each.token, "logprob": each.logprob, "bytes": list(each.utf8)}
                for each in self._spell(token, score)
            )
            content.append(chosen | {"top_logprobs": top})
        return {"content": content, "refusal": None}


class CompletionLogprobs(_Speller):
    """`text_offset` counts characters from the start of the prompt, echoed or not."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], text: str, *, echo: bool) -> None:
        super().__init__(tokenizer, () if echo else prompt)
        self._text, self._offset = text, 0
        self._unechoed, self._skipped = (prompt, len(prompt) - 1) if echo else ([], 0)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, output: PromptOutput) -> Json:
        """Those that are new since the last call."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if prompt := self._unechoed:
            for token, score in zip(prompt, [(0.0, []), *output.scores], strict=False):
                self._add(columns, token, score)
            columns["token_logprobs"][0] = columns["top_logprobs"][0] = None  # nothing predicts the first
        if not self._count:
            self._unechoed, self._offset = [], len(self._text)
        for token, score in self._unread(output, self._skipped):
            self._add(columns, token, score)
        return columns

    def _add(self, columns: Json, token: int, score: Score) -> None:
        chosen, *others = self._spell(token, score)
        top: dict[str, float] = {}
        for each in (*others, chosen):
            top.setdefault(each.token, each.logprob)  # of tokens that are spelled alike, the likeliest
        for column, value in zip(
            columns.values(), (chosen.token, chosen.logprob, top, self._offset), strict=True
        ):
            column.append(value)
        # A special token takes up room only where the prompt spells it.
        if token not in self._special or self._text.startswith(chosen.token, self._offset):
            self._offset += len(self._characters.decode(chosen.utf8))
