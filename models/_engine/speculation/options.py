"""The drafter, and the shape of its trees."""

import os
from dataclasses import dataclass, fields

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._drafting.drafting import candidate_count
from graphcomp.custom_ops._drafting.records import Thresholds
from graphcomp.models._options import option, whole


@dataclass(frozen=True, kw_only=True)
class SpeculationOptions:
    draft: str | None = option(
        None, "An EAGLE head or a smaller model that proposes tokens: a folder or a hub name."
    )
    draft_steps: int = option(4, "Passes of the drafter in a round, and so the depth of its tree.")
    draft_width: int = option(4, "Nodes that a pass expands, and children that each gets.")
    draft_nodes: int = option(16, "The most nodes that the model verifies in a round, with the root.")
    draft_threshold_single: float = option(
        1.0, "Accept a sampled token this likely outright. Below 1 it is biased."
    )
    draft_threshold_acc: float = option(
        1.0, "Divides the odds of accepting a sampled token. Below 1 it is biased."
    )

    def __post_init__(self) -> None:
        if self.draft is None:
            for field in fields(self):
                if getattr(self, field.name) != field.default:
                    raise GraphcompError(f"{field.name} needs a drafter. Name one with draft.")
        elif not isinstance(self.draft, str | os.PathLike) or not self.draft:
            raise GraphcompError(f"draft must be a folder or a name on the hub, got {self.draft!r:.60}.")
        for name, least, most in (("draft_steps", 1, 16), ("draft_width", 1, 16), ("draft_nodes", 2, 128)):
            self.__dict__[name] = whole(name, getattr(self, name), least, most)
        for name in ("draft_threshold_single", "draft_threshold_acc"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value <= 1:
                raise GraphcompError(f"{name} must be from 0 to 1, got {value!r:.60}.")

    @property
    def nodes(self) -> int:
        return min(self.draft_nodes, candidate_count(self.draft_steps, self.draft_width))

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.draft_threshold_single, self.draft_threshold_acc)

    @property
    def spare(self) -> int:
        """The slots that rounds can write past a request's last token."""
        if self.draft is None:
            return 0
        steps = self.draft_steps
        # The host sees a request end one round late, when it may be a whole path past its end already.
        return steps + max(self.nodes, (steps - 1) * self.draft_width, steps + 1)
