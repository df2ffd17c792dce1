"""Between text and tokens. transformers is imported only when text is first needed."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._extras import require


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.exists = (folder / "tokenizer.json").exists()

    @functools.cached_property
    def _loaded(self) -> Any:
        if not self.exists:
            raise GraphcompError(f"Text needs a tokenizer.json in {self._folder}. Add one, or use token ids.")
        transformers = require("transformers")
        try:
            # Unlike AutoTokenizer, this class does not import every model's code, which takes seconds.
            return transformers.PreTrainedTokenizerFast.from_pretrained(self._folder)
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
        return self._loaded.encode(text, add_special_tokens=special_tokens, verbose=False)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int] | None:
        text = self.chat(messages)
        return None if text is None else self.encode(text, special_tokens=False)

    def chat(self, messages: list[dict[str, str]]) -> str | None:
        """The prompt that asks for the next reply, or `None` if the model has no chat template."""
        if not self._loaded.chat_template:
            return None
        jinja = require("jinja2")
        try:
            return self._loaded.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (jinja.TemplateError, ValueError) as error:
            raise GraphcompError(f"The chat template in {self._folder} failed: {error}") from None

    @property
    def size(self) -> int:
        return len(self._loaded)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._loaded.backend_tokenizer.decode(token_ids) if self.exists else ""


class Transcript:
    """The text of a growing list of tokens, up to the first stop string.

    `text` only grows. It never ends inside a character, or with what may turn out to be a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), prompt: Sequence[int] = ()) -> None:
        self._prompt = prompt
        self.text = ""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._held = ""
        # A token's spelling can depend on the one before, so tokens from `_context` on are decoded again.
        self._context = self._read = 0

    def read(self, token_ids: list[int], end: int, *, final: bool) -> None:
        """Take in what is new in `token_ids[:end]`. `final` says that no token will follow."""
        if self.stopped:
            return
        before = self._tokenizer.decode(token_ids[self._context : self._read])
        fresh = self._tokenizer.decode(token_ids[self._context : end])[len(before) :]
        pending = self._held + fresh
        found = [index for stop in self._stop if (index := pending.find(stop)) >= 0]
        if found:
            self.text += pending[: min(found)]
            self.stopped = True
        elif final or (fresh and not fresh.endswith("\N{REPLACEMENT CHARACTER}")):
            settled = len(pending) if final else self._possible_stop(pending)
            self.text += pending[:settled]
            self._held = pending[settled:]
            self._context, self._read = self._read, end

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts."""
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        return next(starts, len(text))
