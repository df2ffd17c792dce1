"""Which of a model's weights are quantised, and how: in its checkpoint's files, and in our memory."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Layout = Literal["plain", "words", "nibbles", "fp4", "awq", "gptq", "gptq_v2", "stacked_fp4"]


class Storage(NamedTuple):
    """How we hold a quantised weight."""

    scheme: str
    group_size: int | None  # `None` gives each row one scale
    static_input: bool = False
    reordered: bool = False

    def keywords(self, columns: int) -> dict[str, Any]:
        """Those of a `QuantizedLinear` or a `QuantizedWeight` with so many input channels."""
        return self._replace(group_size=self.group_size or columns)._asdict()


class Encoding(NamedTuple):
    """How the files hold a quantised weight. `_loading/layouts.py` gives the tensors that this implies."""

    scheme: str
    group_size: int | None  # the columns that share a scale; `None` for all
    layout: Layout
    group_rows: int | None = 1  # and the rows
    zero_points: bool = False
    reordered: bool = False  # there must be a tensor that gives each column's group


@dataclass(frozen=True)
class Declaration:
    ignored: tuple[re.Pattern[str], ...]
    named: Mapping[str, Encoding | None]  # by a module's whole name; there can be one for each expert
    patterns: tuple[tuple[re.Pattern[str], Encoding | None], ...]  # the first that matches decides
    static_experts: bool = False  # whether the experts' input scales are used, where the files have them

    def encoding(self, module: str, spelled: str) -> Encoding | None:
        """That of a module, which the files may spell otherwise than the model does."""
        if any(pattern.match(spelled) for pattern in self.ignored):
            return None
        if (name := spelled if spelled in self.named else module) in self.named:
            return self.named[name]
        found = (each for pattern, each in self.patterns if pattern.match(spelled) or pattern.match(module))
        return next(found, None)
