"""Keep the text of a chat's messages from being read as control tokens, such as the one that ends a turn.

A template gives one string, in which its own `<|im_end|>` and a user's look alike. So a mark goes inside
each one that a message spells. The tokenizer then finds only the template's, and drops the marks before it
reads the rest as ordinary text. A chat that spells no control token is left as it is.
"""

import functools
from typing import Any

from graphcomp._errors import GraphcompError
from graphcomp.models._extras import require

MARK = "\ufdd0\ufdef"  # Unicode reserves these for a program's internal use


class ControlTokens:
    def __init__(self, backend: Any, template: str) -> None:
        """`backend` is a `tokenizers.Tokenizer`."""
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        # Some vocabularies add single characters and runs of spaces, which are ordinary text.
        words = [each for each in self._added.values() if len(each.content.strip()) > 1]
        self._special = [each.content for each in words if each.special]
        # Not every tokenizer calls its turn markers special. A plain word in the template is no marker.
        others = [each.content for each in words if not each.special and not each.content.strip().isalnum()]
        self._all = self._special + [token for token in others if token in template]

    def mark_message(self, message: dict[str, Any]) -> dict[str, Any]:
        marked = {key: value if key == "role" else self.mark(value) for key, value in message.items()}
        if message["role"] == "assistant":
            # An earlier reply may hold what the model wrote, such as `<think>`, and templates look for that.
            marked["content"] = _marked(message["content"], self._special)
        return marked

    def mark(self, value: Any) -> Any:
        """A JSON value with marks in all its strings, keys included."""
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mark(item) for item in value]
        return _marked(value, self._all) if isinstance(value, str) else value

    def encode(self, text: str, unknown: int | None) -> list[int]:
        """The ids of a prompt that has marks. `unknown` is the id of characters outside the vocabulary."""
        reader, original_ids = self._reader
        ids = [original_ids.get(each, each) for each in reader.encode_batch([text])[0].ids]
        for each in self._added.keys() & set(ids) - {unknown}:
            token = self._added[each].content
            if token in self._special and ids.count(each) > text.count(token):
                raise GraphcompError(f"This model's tokenizer cannot read {token!r} as text. Leave it out.")
        return ids

    @functools.cached_property
    def _reader(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that shares the backend's vocabulary but drops marks, and the real ids of its own."""
        library, backend, controls = require("tokenizers"), self._backend, set(self._all)
        reader = library.Tokenizer(backend.model)
        steps = [library.normalizers.Replace(MARK, ""), backend.normalizer]
        reader.normalizer = library.normalizers.Sequence([step for step in steps if step is not None])
        reader.pre_tokenizer = backend.pre_tokenizer
        reader.add_tokens(
            [
                library.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    # A normalized token is sought after the marks have gone.
                    normalized=token.normalized and token.content not in controls,
                )
                for token in self._added.values()
            ]
        )
        return reader, {reader.token_to_id(token.content): each for each, token in self._added.items()}


def _marked(text: str, tokens: list[str]) -> str:
    for token in tokens:
        while token in text:
            text = text.replace(token, token[0] + MARK + token[1:])
    return text
