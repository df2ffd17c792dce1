"""Which of a model's weights are quantised, and how: in its checkpoint's files, and in our memory."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Storage(NamedTuple):
    """How we hold a quantised weight: the keywords of `QuantizedLinear` and of `Experts`."""

    scheme: str
    group_size: int | None
    static_input: bool = False


class Encoding(NamedTuple):
    """How the files hold a quantised weight."""

    scheme: str
    group_size: int | None  # `None` gives each row one scale
    layout: Literal["plain", "words", "nibbles", "blocks"]
    zero_points: bool = False

    @property
    def tensors(self) -> tuple[str, ...]:
        """The numbers, their scales, and whatever else belongs to them."""
        if self.layout in ("nibbles", "blocks"):
            return "weight", "weight_scale_inv"
        others = ("weight_zero_point",) * self.zero_points + ("weight_shape",) * (self.layout == "words")
        return "weight_packed" if self.layout == "words" else "weight", "weight_scale", *others


@dataclass(frozen=True)
class Declaration:
    ignored: tuple[re.Pattern[str], ...]
    named: Mapping[str, Encoding | None]  # by a module's whole name; there can be one for each expert
    patterns: tuple[tuple[re.Pattern[str], Encoding | None], ...]  # the first that matches decides
    static_experts: bool = False  # whether the experts' input scales are used, where the files have them

    def encoding(self, module: str, spelled: str) -> Encoding | None:
        """That of a module, which the files may spell otherwise than we do."""
        if any(pattern.match(spelled) for pattern in self.ignored):
            return None
        if (name := spelled if spelled in self.named else module) in self.named:
            return self.named[name]
        found = (each for pattern, each in self.patterns if pattern.match(spelled) or pattern.match(module))
        return next(found, None)
