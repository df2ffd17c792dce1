"""Tokenise prompts and decode tokens as they stream. transformers is imported on first use."""

import codecs
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._chat import MARK, ControlTokens
from graphcomp.models._extras import require

# Vocabularies name raw bytes in two ways. SentencePiece has tokens such as `<0xE2>`. Byte-level BPE writes
# a printable byte as itself, and numbers the others from U+0100.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_HIDDEN = "\ud800"  # no decoded text has a surrogate


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.exists = (folder / "tokenizer.json").exists()
        self.spell = functools.lru_cache(2**16)(self._spell)

    @functools.cached_property
    def _loaded(self) -> Any:
        if not self.exists:
            raise GraphcompError(f"Text needs a tokenizer.json in {self._folder}. Add one, or use token ids.")
        transformers = require("transformers")
        try:
            # Unlike AutoTokenizer, this class does not import every model's code, which takes seconds.
            # Lengths are checked against the model's limit, so the tokenizer's own is not read.
            return transformers.PreTrainedTokenizerFast.from_pretrained(self._folder, model_max_length=None)
        except Exception as error:  # the tokenizers library raises plain `Exception`s
            raise GraphcompError(
                f"The tokenizer in {self._folder} is damaged ({error!r:.200}). Fetch it again."
            ) from None

    def load(self) -> None:
        _ = self._loaded

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise GraphcompError(f"Character {error.start} of the prompt is not valid Unicode.") from None
        if not special_tokens and MARK in text and self._loaded.chat_template:
            return self._controls.encode(text, self._loaded.unk_token_id)
        return self._loaded.encode(text, add_special_tokens=special_tokens, verbose=False)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int] | None:
        text = self.chat(messages)
        return None if text is None else self.encode(text, special_tokens=False)

    def chat(self, messages: list[dict[str, str]]) -> str | None:
        """The prompt that asks for the next reply, or `None` if the model has no chat template.

        Under `encode(prompt, special_tokens=False)`, only the template's own control tokens count as such.
        """
        if not self._loaded.chat_template:
            return None
        jinja = require("jinja2")
        try:
            marked = [self._controls.mark(message) for message in messages]
            return self._loaded.apply_chat_template(
                marked, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        except (jinja.TemplateError, ValueError) as error:
            raise GraphcompError(f"The chat template in {self._folder} failed: {error}") from None

    @property
    def _template(self) -> str:
        return self._loaded.get_chat_template().removeprefix("\N{BYTE ORDER MARK}")

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._loaded.backend_tokenizer, self._template)

    @functools.cached_property
    def special(self) -> dict[int, str]:
        """The tokens that `decode` leaves out, with their names."""
        added = self._loaded.backend_tokenizer.get_added_tokens_decoder()
        return {each: token.content for each, token in added.items() if token.special}

    @property
    def size(self) -> int:
        return len(self._loaded)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._loaded.backend_tokenizer.decode(token_ids) if self.exists else ""

    def _spell(self, token: int, previous: tuple[int, ...]) -> bytes:
        """The UTF-8 that `token` adds, which may be part of a character.

        `previous` holds the token before it, if any: SentencePiece drops the space that begins a text.
        """
        name, alone = self._loaded.backend_tokenizer.id_to_token(token) or "", self.decode([token])
        if alone != name and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if "\N{REPLACEMENT CHARACTER}" in alone and set(name) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in name)
        return self.decode([*previous, token])[len(self.decode(previous)) :].encode()


class Transcript:
    """The text that a growing list of tokens adds to `prompt`, up to the first stop string.

    `text` only grows. It never ends inside a character, or with what may turn out to be a stop string.
    It leaves out special tokens, though a stop string may name them.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), prompt: Sequence[int] = ()) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._prompt = prompt
        self._count = 0  # of the tokens read
        self._previous: tuple[int, ...] = ()  # the last token that is not special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # What may begin a stop string, and the same with `_HIDDEN` for each character of a special token.
        self._held = self._shown = ""

    def read(self, token_ids: list[int], end: int, *, final: bool) -> None:
        """Take in what is new in `token_ids[:end]`. `final` says that no token will follow."""
        if not self._tokenizer.exists:
            return
        special = self._tokenizer.special
        if self._count == 0:
            self._previous = next(((each,) for each in reversed(self._prompt) if each not in special), ())
        for token in token_ids[self._count : end]:
            if token not in special:
                self._add(self._utf8.decode(self._tokenizer.spell(token, self._previous)))
                self._previous = (token,)
            elif any(special[token] in stop for stop in self._stop):
                self._add(special[token], hidden=True)
        self._count = end
        if final:
            self._add(self._utf8.decode(b"", final=True), final=True)

    def _add(self, text: str, *, hidden: bool = False, final: bool = False) -> None:
        if self.stopped:
            return
        held, shown = self._held + text, self._shown + (_HIDDEN * len(text) if hidden else text)
        found = [index for stop in self._stop if (index := held.find(stop)) >= 0]
        self.stopped = bool(found)
        settled = min(found) if found else len(held) if final or not self._stop else self._possible_stop(held)
        self.text += shown[:settled].replace(_HIDDEN, "")
        self._held, self._shown = held[settled:], shown[settled:]

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        return next(starts, len(text))
