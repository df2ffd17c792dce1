"""Tokenise prompts and decode tokens as they stream. transformers is imported on first use."""

import codecs
import functools
import inspect
import json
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
        self._spell_within = functools.cache(lambda token: self._spell(token, (token,)))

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
        return self._encoder.encode_batch_fast([text], add_special_tokens=special_tokens)[0].ids

    @functools.cached_property
    def _encoder(self) -> Any:
        """The backend, which is quicker to call without transformers, and without offsets."""
        self._loaded.encode("")  # which sets it up: no padding or truncation, whatever tokenizer.json says
        return self._loaded.backend_tokenizer

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int] | None:
        text = self.chat(messages)
        return None if text is None else self.encode(text, special_tokens=False)

    def chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> str | None:
        """The prompt that asks for the next reply, or `None` if the model has no chat template.

        Under `encode(prompt, special_tokens=False)`, only the template's own control tokens count as such.
        """
        if not self._loaded.chat_template:
            return None
        require("jinja2")
        if reserved := self._reserved.intersection(variables or ()):
            raise GraphcompError(f"chat_template_kwargs cannot set {min(reserved)!r}. Leave it out.")
        try:
            template = self.chat_template(tools)
            messages = list(map(self._controls.mark_message, messages))
            if "<tool_call>" in template and not re.search(r"\btool_calls\b", template):
                messages = list(map(_with_calls_as_text, messages))
            used = {"tools": tools, "tool_calls": any("tool_calls" in message for message in messages)}
            for name, is_used in used.items():
                if is_used and not re.search(rf"\b{name}\b", template):
                    raise ValueError(
                        f"it has no place for {name}. Use a model that was trained to call tools."
                    )
            return self._loaded.apply_chat_template(
                messages,
                tools=self._controls.mark(tools),
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
                **self._controls.mark(variables or {}),
            )
        except Exception as error:  # a template is a program, so it can raise anything
            raise GraphcompError(f"The model's chat template failed: {error}") from None

    def chat_template(self, tools: list[dict[str, Any]] | None) -> str:
        """A model may have another one for tools."""
        return self._loaded.get_chat_template(tools=tools).removeprefix("\N{BYTE ORDER MARK}")

    @property
    def has_response_template(self) -> bool:
        return bool(self._loaded.response_template)

    def response_parser(self, prompt: str, tools: list[dict[str, Any]], otherwise: dict[str, Any]) -> Any:
        """transformers' parser for the reply to `prompt`, by the model's response template or `otherwise`."""
        if self.has_response_template:
            return self._loaded.get_response_parser(prefix=prompt, tools=tools)
        return self._loaded.get_response_parser(otherwise, prefix="", tools=tools)

    @functools.cached_property
    def _reserved(self) -> set[str]:
        """Names that would reach transformers itself, or replace what it gives the template."""
        keywords = inspect.signature(self._loaded.apply_chat_template).parameters
        return {*keywords, *self._loaded.special_tokens_map, "messages", "conversations"}

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        templates = self._loaded.chat_template  # a model may have another one for tools
        text = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        return ControlTokens(self._loaded.backend_tokenizer, text)

    @functools.cached_property
    def special(self) -> dict[int, str]:
        """The tokens that `decode` leaves out, with their names."""
        added = self._loaded.backend_tokenizer.get_added_tokens_decoder()
        return {each: token.content for each, token in added.items() if token.special}

    @property
    def size(self) -> int:
        return len(self._loaded)

    def decode(self, token_ids: Sequence[int], *, special_tokens: bool = False) -> str:
        return self._loaded.backend_tokenizer.decode(token_ids, not special_tokens) if self.exists else ""

    def spell(self, token: int, previous: tuple[int, ...]) -> bytes:
        """The UTF-8 that `token` adds, which may be part of a character.

        `previous` holds the token before it, if any: SentencePiece drops the space that begins a text.
        Which token that is matters to few decoders, so the others spell each token only once.
        """
        if previous and not self._looks_back:
            return self._spell_within(token)
        return self._spell(token, previous)

    def _spell(self, token: int, previous: tuple[int, ...]) -> bytes:
        name = self._loaded.backend_tokenizer.id_to_token(token) or ""
        names_bytes = _BYTE_OF.keys() >= set(name) and token not in self.special
        if names_bytes and self._decoder.startswith('{"type":"ByteLevel"'):
            return bytes(map(_BYTE_OF.__getitem__, name))
        alone = self.decode([token])
        if alone != name and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if names_bytes and "\N{REPLACEMENT CHARACTER}" in alone:
            return bytes(map(_BYTE_OF.__getitem__, name))
        return self.decode([*previous, token])[len(self.decode(previous)) :].encode()

    @functools.cached_property
    def _decoder(self) -> str:
        """Its part of tokenizer.json."""
        decoder = self._loaded.backend_tokenizer.decoder
        return decoder.__getstate__().decode() if decoder else ""

    @functools.cached_property
    def _looks_back(self) -> bool:
        """These decoders write a word's end only when a token follows, or merge repeated tokens."""
        return '"BPEDecoder"' in self._decoder or '"CTC"' in self._decoder


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """For a template that asks for calls in tags, and expects earlier ones as the model wrote them."""
    rest = dict(message)
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in rest.pop("tool_calls", ())]
    parts = [rest["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return rest | {"content": "\n".join(filter(None, parts))}


class Transcript:
    """The text that a growing list of tokens adds to `prompt`, up to the first stop string.

    `text` only grows. It never ends inside a character, or with what may turn out to be a stop string.
    Without `special_tokens` it leaves those out, though a stop string may name them. No stop string is
    sought in the first `min_tokens` tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        prompt: Sequence[int] = (),
        *,
        min_tokens: int = 0,
        special_tokens: bool = False,
    ) -> None:
        self.text = ""
        self.stopped = False
        self.count = 0  # of the tokens read, which end with the one that completes a stop string
        self._tokenizer = tokenizer
        self._later_stop, self._min_tokens = stop, min_tokens
        self._stop: Sequence[str] = ()
        self._shows_special = special_tokens
        self._prompt = prompt
        self._previous: tuple[int, ...] = ()  # the last token that is not special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # What may begin a stop string, and the same with `_HIDDEN` for each character of a special token.
        self._held = self._shown = ""

    def read(self, token_ids: list[int], end: int, *, final: bool) -> None:
        """Take in what is new in `token_ids[:end]`. `final` says that no token will follow."""
        if self.stopped or not self._tokenizer.exists:
            return
        special = self._tokenizer.special
        if self.count == 0:
            self._previous = next(((each,) for each in reversed(self._prompt) if each not in special), ())
        for token in token_ids[self.count : end]:
            if self.count == self._min_tokens:
                self._stop = self._later_stop
            self.count += 1
            if token not in special:
                self._add(self._utf8.decode(self._tokenizer.spell(token, self._previous)))
                self._previous = (token,)
            elif self._shows_special or any(special[token] in stop for stop in self._stop):
                self._add(special[token], hidden=not self._shows_special)
            if self.stopped:
                return
        if final:
            self._add(self._utf8.decode(b"", final=True), final=True)

    def _add(self, text: str, *, hidden: bool = False, final: bool = False) -> None:
        if not self._stop:
            self.text += text
            return
        held, shown = self._held + text, self._shown + (_HIDDEN * len(text) if hidden else text)
        found = [index for stop in self._stop if (index := held.find(stop)) >= 0]
        self.stopped = bool(found)
        settled = min(found) if found else len(held) if final else self._possible_stop(held)
        self.text += shown[:settled].replace(_HIDDEN, "")
        self._held, self._shown = held[settled:], shown[settled:]

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        return next(starts, len(text))
