"""Why a call took a slower path, was traced again, missed the cache or was not fused.

The code that makes such a decision builds a `Reason`. Warnings, `stats` and `explain` turn it into words, and
nothing reads those words back.
"""

import enum
from typing import NamedTuple

MOVE_IT = "Move it into a split op, or out of the compiled function."


class Kind(enum.StrEnum):
    """What happened. The value starts the message."""

    BREAK = "It is compiled in parts, with Python between them"
    EAGER = "It runs uncompiled"
    PARTLY_EAGER = "Part of it runs uncompiled"
    STOCK = "It runs as stock transformers"
    NO_GRAPHS = "It runs without CUDA graphs"
    PIECEWISE = "Its graphs are piecewise"
    UNPADDABLE = "Each token count needs its own graph: padding could change the result"
    NO_BUCKET = "Each token count needs its own graph"
    PINNED = "Each size needs its own trace and graph"
    UNCUT = "An op is compiled in"
    RETRACE = "It was traced again"
    NEW_SHAPE = "It was traced for another shape"
    MISS = "It was not in the cache"
    UNSTORABLE = "Every start traces it again"
    UNFUSED = "It is not fused"


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Reason(NamedTuple):
    kind: Kind
    cause: str  # completes "because", with no full stop
    fix: str = ""  # whole sentences
    place: Place | None = None  # the user's innermost line, if one is at fault

    @property
    def summary(self) -> str:
        return f"{self.kind}, because {self.cause}."

    def __str__(self) -> str:
        return " ".join(filter(None, (self.place and f"{self.place}:", self.summary, self.fix)))


def unpaddable(cause: str, place: Place | None = None) -> Reason:
    fix = "Move that into a split op or out of the compiled code, or pass padding='never'."
    return Reason(Kind.UNPADDABLE, cause, fix, place)
