"""Guards on values that Dynamo constant-folds without reporting where they came from.

It does so with some class members, and with the defaults and closure of a function that it did not reach by
name. There is no telling which part of such a value it read, so all of it is guarded.
"""

import types
from collections.abc import Iterator
from typing import Any

from graphcomp._guards import describe
from graphcomp._guards.guards import KEYS, KIND, LENGTH, VALUE
from graphcomp._guards.paths import Missing, Path, Values, is_per_call


class Folded:
    def __init__(self, reported: dict[Path, Any], code: set[types.CodeType], values: Values) -> None:
        self._code, self._values = code, values
        self._routes = {id(value): path for path, value in reported.items() if not is_per_call(path)}

    def tests(self, path: Path) -> Iterator[Path]:
        value = self._values[path]
        if describe.is_literal(value):
            yield *path, VALUE
        elif not self._could_fold(value):
            return
        elif id(value) in self._routes:  # it has its tests by that route
            if self._routes[id(value)] != path:
                yield *path, ("is", self._routes[id(value)])
        else:
            self._routes[id(value)] = path
            yield from self._contents(path, value)

    def _could_fold(self, value: Any) -> bool:
        """Dynamo stops at any other object that has no source."""
        if type(value) is types.FunctionType:
            return value.__code__ in self._code
        if isinstance(value, dict):
            return all(type(key) in (str, int) for key in value)
        return isinstance(value, list | tuple | type) and value is not Missing

    def _contents(self, path: Path, value: Any) -> Iterator[Path]:
        if not isinstance(value, dict | list | tuple):
            yield *path, VALUE
            return
        yield from ((*path, test) for test in (KIND, KEYS if isinstance(value, dict) else LENGTH))
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from self.tests((*path, ("item", key)))
