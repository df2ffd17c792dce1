"""What a round needs of whatever proposes its tokens, and how a drafter model provides that."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from graphcomp.custom_ops import Batch
from graphcomp.custom_ops._attention.tree.backend import begin_pass
from graphcomp.custom_ops._drafting.drafting import Draft
from graphcomp.custom_ops._drafting.records import Accepted, Tree
from graphcomp.models._engine.speculation.drafters import Drafter
from graphcomp.models._engine.speculation.options import SpeculationOptions


class Followed(NamedTuple):
    states: Tensor  # [requests, width]
    matches: Tensor | None = None  # [requests]: from a proposer that does not always have a proposal


class Proposer(Protocol):
    """It reads every token of a request, and sums them up in a *state*, from which it makes the next tree."""

    lead: int  # as `Drafter.lead`

    def blank(self, count: int) -> Tensor:
        """`count` states of zeros."""

    def read(self, batch: Batch, tokens: Tensor, positions: Tensor, features: Tensor) -> Tensor:
        """Read chunks of prompts, of which the model gave `features`. Returns the state after each token."""

    def propose(self, roots: Tensor, states: Tensor, lengths: Tensor) -> Tree:
        """The tree to verify, with its root at position `lengths`."""

    def follow(self, lengths: Tensor, accepted: Accepted, features: Tensor) -> Followed:
        """Read the path that the model has accepted."""


class TreeGrower:
    """Grows each tree from the odds that a drafter gives, a level with each pass."""

    def __init__(self, drafter: Drafter, options: SpeculationOptions, like: Tensor, requests: int) -> None:
        """`like` has the model's dtype and device."""
        self._drafter, self._options, self.lead = drafter, options, drafter.lead
        self._blank = like.new_zeros(drafter.config.hidden_size)
        self._requests = torch.arange(requests, device=like.device)[:, None]
        self._depths = torch.arange(options.steps + 1, device=like.device)
        self._causal = (self._depths <= self._depths[:, None]).expand(requests, -1, -1)
        self._itself = self._causal[:, :1, :1].contiguous()

    def blank(self, count: int) -> Tensor:
        return self._blank.repeat(count, 1)

    def read(self, batch: Batch, tokens: Tensor, positions: Tensor, features: Tensor) -> Tensor:
        return self._drafter(tokens, positions, features)  # type: ignore[no-any-return]

    def propose(self, roots: Tensor, states: Tensor, lengths: Tensor) -> Tree:
        drafter, options, count = self._drafter, self._options, len(roots)
        drafted = lengths + self.lead if self.lead else lengths
        draft = Draft(roots, steps=options.steps, width=options.draft_width)
        draft.expand(drafter.logits(states), drafter.vocabulary)
        for _ in range(options.steps - 1):
            frontier = draft.advance(drafted)
            # The parents are the last pass's nodes, so their negative numbers index its states from the end.
            inherited = states.unflatten(0, (count, -1))[self._requests[:count], frontier.parents]
            begin_pass(drafted, frontier.positions, frontier.visible)
            states = drafter(frontier.tokens.flatten(), frontier.positions.flatten(), inherited.flatten(0, 1))
            draft.expand(drafter.logits(states), drafter.vocabulary)
        return draft.best(options.nodes, lengths)

    def follow(self, lengths: Tensor, accepted: Accepted, features: Tensor) -> Followed:
        # What the drafter stored for the path came from its own guesses at the target's states.
        drafter, (count, path) = self._drafter, accepted.rows.shape
        drafted = lengths + self.lead if self.lead else lengths
        positions = drafted[:, None] + self._depths[:path]
        begin_pass(drafted, positions, (self._causal if path > 1 else self._itself)[:count])
        absorbed = drafter.absorb(features[accepted.rows.flatten()])
        states = drafter(accepted.following.flatten(), positions.flatten(), absorbed)
        return Followed(states.unflatten(0, (count, -1))[self._requests[:count, 0], accepted.counts])
