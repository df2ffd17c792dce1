"""The drafter, and the shape of its trees."""

import os
from dataclasses import dataclass, fields

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._drafting.drafting import candidate_count
from graphcomp.custom_ops._drafting.records import Thresholds
from graphcomp.models._options import option, whole

MOST_STEPS = 16
_RANGES = (
    ("draft_steps", 1, MOST_STEPS),
    ("draft_width", 1, 16),
    ("draft_nodes", 2, 128),
    ("draft_max_batch", 1, 2**14),
)
# Of a round, by default. Past about this many, arithmetic takes longer than reading the weights.
_MOST_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class SpeculationOptions:
    draft: str | None = option(
        None,
        "What proposes tokens: 'lookup' for the request's own text, or the folder or hub name of an EAGLE "
        "head or a smaller model.",
    )
    draft_steps: int | None = option(None, "The depth of a round's tree. By default 4, or 8 with lookup.")
    draft_width: int = option(4, "Nodes that a pass expands, and children that each gets.")
    draft_nodes: int = option(16, "The most nodes that the model verifies in a round, with the root.")
    draft_max_batch: int | None = option(
        None, "Larger batches take plain steps. By default as many requests as have 256 nodes in all."
    )
    draft_threshold_single: float = option(
        1.0, "Accept a sampled token this likely outright. Below 1 it is biased."
    )
    draft_threshold_acc: float = option(
        1.0, "Divides the odds of accepting a sampled token. Below 1 it is biased."
    )

    def __post_init__(self) -> None:
        given = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        if self.draft is None:
            if given:
                raise GraphcompError(f"{given[0]} needs a drafter. Name one with draft.")
        elif not isinstance(self.draft, str | os.PathLike) or not self.draft:
            raise GraphcompError(
                f"draft must be a folder, a name on the hub or 'lookup', got {self.draft!r:.60}."
            )
        for name, least, most in _RANGES:
            if name in given or getattr(self, name) is not None:
                self.__dict__[name] = whole(name, getattr(self, name), least, most)
        for name in ("draft_width", "draft_nodes"):
            if self.is_lookup and name in given:
                raise GraphcompError(f"{name} shapes a tree, but lookup proposes a chain. Set draft_steps.")
        for name in ("draft_threshold_single", "draft_threshold_acc"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value <= 1:
                raise GraphcompError(f"{name} must be from 0 to 1, got {value!r:.60}.")

    @property
    def is_lookup(self) -> bool:
        return self.draft == "lookup"

    @property
    def steps(self) -> int:
        return self.draft_steps or (8 if self.is_lookup else 4)

    @property
    def width(self) -> int:
        return 1 if self.is_lookup else self.draft_width

    @property
    def nodes(self) -> int:
        candidates = candidate_count(self.steps, self.width)
        return candidates if self.is_lookup else min(self.draft_nodes, candidates)

    @property
    def max_batch(self) -> int:
        """The most requests in a round."""
        return self.draft_max_batch or _MOST_ROWS // self.nodes

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.draft_threshold_single, self.draft_threshold_acc)

    @property
    def spare(self) -> int:
        """The slots that rounds can write past a request's last token."""
        if self.draft is None:
            return 0
        steps = self.steps
        # The host sees a request end one round late, when it may be a whole path past its end already.
        return steps + max(self.nodes, (steps - 1) * self.width, steps + 1)
