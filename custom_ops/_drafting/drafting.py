"""Grow a tree of candidate tokens for each request, and pick its likeliest nodes.

A candidate's score is the log-probability of its path from the root. It comes after its parent and never
scores higher, and ties go to the earlier one. So the best candidates always form a tree, whatever the logits.
"""

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp.custom_ops._drafting.records import Candidates, Tree


class Draft:
    """A growing tree. Call `expand`, then `advance` and `expand` for each further step, then `best`."""

    def __init__(self, roots: Tensor, *, steps: int, width: int) -> None:
        tokens = roots[:, None].repeat(1, candidate_count(steps, width))
        scores = torch.zeros_like(tokens, dtype=torch.float32)
        self.candidates = Candidates(tokens, scores, torch.full_like(tokens, -1))
        self._steps, self._width = steps, width
        self._newest = range(1)
        self._frontier = torch.zeros_like(roots)[:, None]
        self._held = self._frontier[:, :0]
        self._expand, self._select = expand_reference, select_reference
        if has_kernels(roots.device):
            from graphcomp.custom_ops._drafting import drafting_kernels

            self._expand, self._select = drafting_kernels.expand, drafting_kernels.select

    def expand(self, logits: Tensor, vocabulary: Tensor | None = None) -> None:
        """Give each node of the frontier its likeliest children. `vocabulary` has the token of each logit."""
        start = self._newest.stop
        self._expand(self.candidates, self._frontier, logits, vocabulary, start, self._width)
        self._newest = range(start, start + self._frontier.shape[1] * self._width)

    def advance(self, lengths: Tensor) -> Tree:
        """Make the best of the newest candidates the frontier. The drafter has read `lengths` tokens."""
        tree = self._select(self.candidates, self._newest, self._width, self._held, lengths, self._steps)
        self._held, self._frontier = tree.members, tree.members[:, -self._width :]
        return tree

    def best(self, count: int, lengths: Tensor) -> Tree:
        """The tree to verify, with its root at position `lengths`."""
        everything = range(self._newest.stop)
        return self._select(self.candidates, everything, count, self._held[:, :0], lengths, self._steps)


def candidate_count(steps: int, width: int) -> int:
    return 1 + width + (steps - 1) * width * width


def expand_reference(
    candidates: Candidates,
    frontier: Tensor,
    logits: Tensor,
    vocabulary: Tensor | None,
    start: int,
    width: int,
) -> None:
    # frontier: [requests, nodes], logits: [requests * nodes, size] -> candidates from `start` on
    logprobs = logits.float().log_softmax(-1).nan_to_num(-torch.inf, neginf=-torch.inf)
    scores, tokens = (part.view(len(frontier), -1) for part in logprobs.topk(width))
    parents = frontier[:, :, None].expand(-1, -1, width).flatten(1)
    children = slice(start, start + parents.shape[1])
    candidates.tokens[:, children] = tokens if vocabulary is None else vocabulary[tokens]
    candidates.scores[:, children] = candidates.scores.gather(1, parents) + scores
    candidates.parents[:, children] = parents


def select_reference(
    candidates: Candidates, span: range, count: int, held: Tensor, lengths: Tensor, steps: int
) -> Tree:
    # held: [requests, held], lengths: [requests]
    ranked = candidates.scores[:, span.start : span.stop].argsort(descending=True, stable=True)
    chosen = ranked[:, :count].sort().values + span.start
    members = torch.cat((held, chosen), 1)

    ancestor, is_ancestor = chosen, []  # a [requests, count, members] mask for each generation back
    for _ in range(steps + 1):
        is_ancestor.append(ancestor[:, :, None] == members[:, None])
        ancestor = candidates.parents.gather(1, ancestor.clamp(min=0))
    visible = torch.stack(is_ancestor).any(0)
    place = torch.arange(members.shape[1], device=members.device)
    parents = torch.where(is_ancestor[1], place, -1).amax(-1) - held.shape[1]
    positions = lengths[:, None] + visible.sum(-1) - 1
    return Tree(members, candidates.tokens.gather(1, chosen), positions, parents, visible)
