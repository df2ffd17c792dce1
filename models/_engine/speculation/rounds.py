"""One round on the device: propose a tree, verify it, keep the accepted path, and let the proposer read that.

A *plain step* is a round whose tree is only its root. The proposer reads its token too, so either can follow
the other. Neither depends on a value that the host has seen, so each is one recording, and the next can be
launched before it has run. What a request carries from one to the next waits on the device, in its seat.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp._errors import GraphcompError
from graphcomp.custom_ops import Attention, TritonBackend, sample
from graphcomp.custom_ops._attention.tree.backend import TreeBackend, begin_pass, compact
from graphcomp.custom_ops._attention.tree.triton_backend import TritonTreeBackend
from graphcomp.custom_ops._drafting.records import Accepted, Thresholds, Tree
from graphcomp.custom_ops._drafting.verifying import accept, relax
from graphcomp.custom_ops._sampling.sample import checked_argmax
from graphcomp.models._architectures.contract import CausalLM
from graphcomp.models._engine.pool import PagePool
from graphcomp.models._engine.sampler import Logprobs, Method, Pick, Sampler, log_probabilities, parts_of
from graphcomp.models._engine.speculation.options import SpeculationOptions
from graphcomp.models._engine.speculation.proposers import Proposer


class Rounds:
    """`run` and `step` return what `Sampler.choose` does, with a row for each place in a request's path.

    The host's tokens are padded with `PAST_END`, and followed by any `Followed.matches`.
    """

    def __init__(
        self,
        model: CausalLM,
        proposer: Proposer,
        options: SpeculationOptions,
        sampler: Sampler,
        *,
        seats: int,
        requests: int,
    ) -> None:
        """Plain steps choose with `sampler`, which also keeps the penalties. A round has up to `requests`."""
        device, size = sampler.position.device, len(sampler.position)
        self._model, self._proposer, self._options = model, proposer, options
        # Not the sampler itself: the compiler would take the growth of its slots for a change to the model.
        self._choose, self._position = sampler.choose, sampler.position
        self._penalize, self._count = sampler.penalize, sampler.count
        self.sampler = Sampler(requests * options.nodes, device)  # a row for each node
        self.padding = seats  # the seat that all padding shares
        # The tokens in the model's cache, the token after them, and the proposer's state after that.
        self._lengths, self._roots = torch.zeros((2, seats + 1), dtype=torch.int64, device=device)
        self._states = proposer.blank(seats + 1)
        self._rows = torch.arange(size, device=device)[:, None]
        self._zeros = torch.zeros(size, dtype=torch.int64, device=device)
        self._itself = torch.ones((size, 1, 1), dtype=torch.bool, device=device)

    def seat(self, seats: Tensor, lengths: Tensor, roots: Tensor, states: Tensor) -> None:
        self._lengths[seats], self._roots[seats], self._states[seats] = lengths, roots, states

    def run(self, seats: Tensor, method: Method, logprobs: Logprobs) -> tuple[Tensor, ...]:
        lengths, (pick, is_penalized) = self._lengths[seats], parts_of(method)
        tree = self._proposer.propose(self._roots[seats], self._states[seats], lengths)
        logits, features = self._forward(lengths, tree.tokens, tree.positions, tree.visible)
        scores = logits
        if is_penalized:  # the root was counted when it was chosen
            scores = self._penalize(logits, tree.tokens[:, None, 1:].where(tree.visible[:, :, 1:], -1))
        accepted = self._verify(tree, scores, pick)
        if is_penalized:
            self._count(accepted.emitted)
        chosen = tokens, _ = self._keep(seats, lengths, accepted, features)
        if not logprobs:
            return chosen
        return *chosen, *log_probabilities(logits[accepted.rows.flatten()], tokens, logprobs)

    def step(self, seats: Tensor, method: Method, logprobs: Logprobs) -> tuple[Tensor, ...]:
        count, lengths = len(seats), self._lengths[seats]
        self._position[:count] = lengths
        logits, features = self._forward(lengths, self._roots[seats], lengths[:, None], self._itself[:count])
        tokens, checked, *odds = self._choose(logits, method, logprobs)
        accepted = Accepted(self._rows[:count], tokens[:, None], checked[:, None], self._zeros[:count])
        return *self._keep(seats, lengths, accepted, features), *odds

    def _forward(
        self, lengths: Tensor, tokens: Tensor, positions: Tensor, visible: Tensor
    ) -> tuple[Tensor, Tensor]:
        model = self._model
        begin_pass(lengths, positions, visible)
        # Nodes past a request's end are never used, but a table of learned positions has no rows for them.
        positions = positions.flatten().clamp(max=model.max_positions - 1)
        hidden, features = hidden_and_features(model.body(tokens.flatten(), positions))
        return model.head(hidden), features

    def _verify(self, tree: Tree, logits: Tensor, pick: Pick) -> Accepted:
        if pick == "argmax":
            choices = checked_argmax(logits)
        else:
            sampling = self.sampler.sampling(len(logits), pick)._replace(position=tree.positions.flatten())
            choices = logits.new_empty(len(logits), dtype=torch.int64)
            sample(logits, *sampling, checked=choices)
            if self._options.thresholds != Thresholds():
                choices = relax(tree, choices, logits, sampling, self._options.thresholds)
        return accept(tree, choices, self._options.steps)

    def _keep(
        self, seats: Tensor, lengths: Tensor, accepted: Accepted, features: Tensor
    ) -> tuple[Tensor, Tensor]:
        states, matches = self._proposer.follow(lengths, accepted, features)
        compact(lengths, accepted.rows, accepted.counts)
        self.seat(seats, lengths + accepted.counts + 1, accepted.following[:, -1], states)
        self._lengths[self.padding :].zero_()
        emitted = accepted.emitted.flatten()
        return accepted.following.flatten(), emitted if matches is None else torch.cat((emitted, matches))


def hidden_and_features(output: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Of what the body returns: what its head reads, and what a drafter reads."""
    return output if isinstance(output, tuple) else (output, output)


def tree_backend(pool: PagePool, **sizes: Any) -> TreeBackend:
    """Tree attention over the pool's cache, in kernels if the pool's own attention is."""
    is_triton = isinstance(pool.backend, TritonBackend) and has_kernels(pool.cache.device)
    return (TritonTreeBackend if is_triton else TreeBackend)(pool.cache, **sizes)


def check_layers(model: CausalLM, layers: Iterable[Attention], steps: int) -> None:
    """Refuse a model that cannot read a tree, or take back its nodes. `layers` has any drafter's too."""
    if model.recurrent_layers:
        raise GraphcompError(
            "draft cannot serve a model with recurrent layers, whose state cannot take back a rejected "
            "token. Leave it out."
        )
    for layer in layers:
        if lacking := set(layer.settings.in_use()) - set(TreeBackend.supported_settings):
            raise GraphcompError(f"draft cannot serve attention with a {min(lacking)}. Leave it out.")
        if layer.window and layer.window <= steps:
            raise GraphcompError(
                f"draft_steps must be less than the sliding window, which is {layer.window}."
            )
