"""One round on the device: draft a tree, verify it, keep the accepted path, and let the drafter read that.

Nothing in a round depends on a value that the host has seen, so it is one recording, and the next can be
launched before it has run. What a request carries from round to round waits on the device, in its seat.
"""

import torch
from torch import Tensor

from graphcomp.custom_ops import sample
from graphcomp.custom_ops._attention.tree.backend import begin_pass, compact
from graphcomp.custom_ops._drafting.drafting import Draft
from graphcomp.custom_ops._drafting.records import Accepted, Thresholds, Tree
from graphcomp.custom_ops._drafting.verifying import accept, relax
from graphcomp.custom_ops._sampling.sample import checked_argmax
from graphcomp.models._architectures.decoder import Decoder
from graphcomp.models._engine.sampler import Logprobs, Method, Sampler, log_probabilities
from graphcomp.models._engine.speculation.drafters import Drafter
from graphcomp.models._engine.speculation.options import SpeculationOptions


class Rounds:
    def __init__(
        self, model: Decoder, drafter: Drafter, options: SpeculationOptions, *, seats: int, requests: int
    ) -> None:
        like, path = model.body.rotary, options.draft_steps + 1
        self._model, self._drafter, self._options = model, drafter, options
        self.sampler = Sampler(requests * options.nodes, like.device)  # one for each node
        self.padding = seats  # the seat that all padding shares
        # The tokens in the target's cache, the token after them, and the drafter's state after that.
        self._lengths, self._roots = torch.zeros((2, seats + 1), dtype=torch.int64, device=like.device)
        self._states = like.new_zeros((seats + 1, drafter.config.hidden_size))
        self._requests = torch.arange(requests, device=like.device)[:, None]
        self._depths = torch.arange(path, device=like.device)
        self._causal = (self._depths <= self._depths[:, None]).expand(requests, -1, -1)

    def seat(self, seats: Tensor, lengths: Tensor, roots: Tensor, states: Tensor) -> None:
        self._lengths[seats], self._roots[seats], self._states[seats] = lengths, roots, states

    def run(self, seats: Tensor, method: Method, logprobs: Logprobs) -> tuple[Tensor, ...]:
        """As `Sampler.choose`, with `steps + 1` rows a request. The host's are padded with `PAST_END`."""
        model, drafter, count = self._model, self._drafter, len(seats)
        lengths = self._lengths[seats]
        drafted = lengths + drafter.lead if drafter.lead else lengths
        tree = self._draft(self._roots[seats], self._states[seats], drafted).best(
            self._options.nodes, lengths
        )

        begin_pass(lengths, tree.positions, tree.visible)
        hidden, features = hidden_and_features(model.body(tree.tokens.flatten(), tree.positions.flatten()))
        logits = model.head(hidden)
        accepted = self._verify(tree, logits, method)
        rows, tokens = accepted.rows.flatten(), accepted.following.flatten()

        # What the drafter stored for the path came from its own guesses at the target's states.
        positions = drafted[:, None] + self._depths
        begin_pass(drafted, positions, self._causal[:count])
        states = drafter(tokens, positions.flatten(), drafter.absorb(features[rows]))
        compact(lengths, accepted.rows, accepted.counts)
        last = states.unflatten(0, (count, -1))[self._requests[:count, 0], accepted.counts]
        self.seat(seats, lengths + accepted.counts + 1, accepted.following[:, -1], last)
        self._lengths[self.padding :].zero_()
        emitted = accepted.emitted.flatten()
        return tokens, emitted, *(log_probabilities(logits[rows], tokens, logprobs) if logprobs else ())

    def _draft(self, roots: Tensor, states: Tensor, lengths: Tensor) -> Draft:
        drafter, options, count = self._drafter, self._options, len(roots)
        draft = Draft(roots, steps=options.draft_steps, width=options.draft_width)
        draft.expand(drafter.logits(states), drafter.vocabulary)
        for _ in range(options.draft_steps - 1):
            frontier = draft.advance(lengths)
            # The parents are the last pass's nodes, so their negative numbers index its states from the end.
            inherited = states.unflatten(0, (count, -1))[self._requests[:count], frontier.parents]
            begin_pass(lengths, frontier.positions, frontier.visible)
            states = drafter(frontier.tokens.flatten(), frontier.positions.flatten(), inherited.flatten(0, 1))
            draft.expand(drafter.logits(states), drafter.vocabulary)
        return draft

    def _verify(self, tree: Tree, logits: Tensor, method: Method) -> Accepted:
        if method == "argmax":
            choices = checked_argmax(logits)
        else:
            sampling = self.sampler.sampling(len(logits), method)._replace(position=tree.positions.flatten())
            choices = logits.new_empty(len(logits), dtype=torch.int64)
            sample(logits, *sampling, checked=choices)
            if self._options.thresholds != Thresholds():
                choices = relax(tree, choices, logits, sampling, self._options.thresholds)
        return accept(tree, choices, self._options.draft_steps)


def hidden_and_features(output: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Of what the body returns: what its head reads, and what a drafter reads."""
    return output if isinstance(output, tuple) else (output, output)
