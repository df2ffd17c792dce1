"""Read typed values from a checkpoint's JSON files. An error names the file, the field and the fix."""

import json
import math
import re
from pathlib import Path
from typing import Any

from graphcomp._errors import GraphcompError, file_errors

_MAX_SIZE = 2**24


class UnsupportedSetting(GraphcompError):
    """A setting is well formed, but is not one that this reader runs."""


class Fields:
    """A JSON object whose values are checked as they are read."""

    def __init__(self, values: object, source: str) -> None:
        if not isinstance(values, dict):
            raise GraphcompError(f"{source} must be a JSON object, got {values!r:.60}.")
        self.values: dict[str, Any] = values
        self.source = source

    @classmethod
    def read(cls, path: Path) -> "Fields":
        try:
            with file_errors(f"read {path}"):
                return cls(json.loads(path.read_bytes()), str(path))
        except (ValueError, RecursionError) as error:
            raise GraphcompError(f"{path} is not valid JSON: {error}. Mend it or fetch it again.") from None

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def wrong(self, name: str, expected: str) -> GraphcompError:
        found = f"got {self.values[name]!r:.80}" if name in self.values else "but it is missing"
        return GraphcompError(f"{self.source}: {name} must be {expected}, {found}.")

    def count(self, name: str, default: int | None = None, *, least: int = 1, most: int = _MAX_SIZE) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(name, f"a whole number from {least} to {most:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value: Any = self.values.get(name, default)  # a null is a mistake, which a default would hide
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.wrong(name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        if not isinstance(value := self.get(name, default), bool):
            raise self.wrong(name, "true or false")
        return value

    def choice(self, name: str, choices: tuple[object, ...], default: Any = None) -> Any:
        value = self.get(name, default)
        if value is not None and value not in choices:
            fix = f"graphcomp runs {', '.join(map(repr, choices))}" if choices else "Use a model without it"
            raise UnsupportedSetting(f"{self.source}: {name} {value!r:.80} is not supported. {fix}.")
        return value

    def one_of(self, name: str, choices: tuple[object, ...]) -> Any:
        """A choice that may not be left out."""
        if (value := self.choice(name, choices)) is None:
            raise self.wrong(name, f"one of {', '.join(map(str, choices))}")
        return value

    def ids(self, name: str) -> frozenset[int]:
        value = self.get(name, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(each) is not int for each in ids):
            raise self.wrong(name, "an id or a list of them")
        return frozenset(ids)

    def strings(self, name: str) -> list[str]:
        value = self.get(name, [])
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise self.wrong(name, "a list of strings")
        return value

    def pattern(self, text: str) -> re.Pattern[str]:
        """Compile an expression that was found in here."""
        try:
            return re.compile(text)
        except re.error as error:
            raise GraphcompError(f"{self.source}: {text!r:.80} is no regular expression: {error}.") from None

    def section(self, name: str) -> "Fields":
        return Fields(self.get(name, {}), f"{self.source}: {name}")
