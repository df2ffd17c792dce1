"""The tuples of tensors that drafting and verifying pass around, in torch and in the kernels alike."""

from typing import NamedTuple

from torch import Tensor

PAST_END = -2  # pads a path's tokens, and is not the sampler's `NO_TOKEN`
LONGEST = 16  # a lookup's matches of this many tokens or more count as equal


class Candidates(NamedTuple):
    """Each is `[requests, candidates]`, in the order of generation. The first is the root."""

    tokens: Tensor
    scores: Tensor
    parents: Tensor  # -1 for the root


class Tree(NamedTuple):
    """The nodes that one pass of a model reads. They may hang from `held` nodes that earlier passes read."""

    members: Tensor  # [requests, held + nodes]: which candidates they all are
    tokens: Tensor  # [requests, nodes]
    positions: Tensor  # [requests, nodes]
    parents: Tensor  # [requests, nodes]: counted from the first node, so negative for an earlier pass's
    visible: Tensor  # [requests, nodes, held + nodes]: a node's ancestors and itself


class Accepted(NamedTuple):
    """Each request's path, from the root. A path shorter than `steps + 1` repeats its last node."""

    rows: Tensor  # [requests, steps + 1]: `request * nodes + node`
    following: Tensor  # [requests, steps + 1]: the token after each node, safe to index with
    emitted: Tensor  # the choices as they came, with `PAST_END` in place of the repeats
    counts: Tensor  # [requests]: the accepted nodes, not counting the root


class Thresholds(NamedTuple):
    single: float = 1.0  # a child this likely is accepted outright
    acc: float = 1.0  # divides the running sum of the children's probabilities
