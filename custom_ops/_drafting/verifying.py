"""Find the path through a tree that the target accepts.

The target first chooses a token at every node, with the sampler that plain decoding uses, and the path goes
to the child that holds the choice. So a child is accepted with its own probability, and a choice that is no
child is a sample from what the children leave. That is target-only sampling with both thresholds at 1, and
for equal seeds it gives the very tokens of plain decoding. Lower thresholds move choices to children first.
"""

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp.custom_ops._drafting.records import PAST_END, Accepted, Thresholds, Tree
from graphcomp.custom_ops._sampling.sample import Sampling, cutoff_reference, uniform_reference


def accept(tree: Tree, choices: Tensor, steps: int) -> Accepted:
    """Follow `choices`, which are `[requests * nodes]`, from the root. `NO_TOKEN` ends a path."""
    if not has_kernels(choices.device):
        return accept_reference(tree, choices, steps)
    from graphcomp.custom_ops._drafting import verifying_kernels

    return verifying_kernels.accept(tree, choices, steps)


def relax(tree: Tree, choices: Tensor, logits: Tensor, sampling: Sampling, thresholds: Thresholds) -> Tensor:
    """Replace each choice, which was sampled from `logits`, by the child that the thresholds accept."""
    thresholds = thresholds._replace(acc=max(thresholds.acc, 1e-9))
    if not has_kernels(choices.device):
        return relax_reference(tree, choices, logits, sampling, thresholds)
    from graphcomp.custom_ops._drafting import verifying_kernels

    return verifying_kernels.relax(tree, choices, logits, sampling, thresholds)


def accept_reference(tree: Tree, choices: Tensor, steps: int) -> Accepted:
    requests, nodes = tree.tokens.shape
    node = torch.zeros_like(tree.tokens[:, :1])
    path = [node]
    for _ in range(steps):
        matches = (tree.parents == node) & (tree.tokens == choices.view(requests, nodes).gather(1, node))
        found, child = matches.max(1, keepdim=True)
        path.append(node := torch.where(found, child, node))
    rows = torch.cat(path, 1) + torch.arange(requests, device=choices.device)[:, None] * nodes
    counts = (rows.diff() != 0).sum(1)
    is_repeat = torch.arange(steps + 1, device=choices.device) > counts[:, None]
    return Accepted(rows, choices[rows].clamp(min=0), choices[rows].masked_fill(is_repeat, PAST_END), counts)


def relax_reference(
    tree: Tree, choices: Tensor, logits: Tensor, sampling: Sampling, thresholds: Thresholds
) -> Tensor:
    # choices and each of sampling: [requests * nodes], logits: [requests * nodes, vocabulary]
    requests, nodes = tree.tokens.shape
    scores, heat = logits.float(), sampling.temperature.float()[:, None]
    cutoff = cutoff_reference(scores, heat, sampling.top_k, sampling.top_p, sampling.min_p)
    scores = scores.masked_fill(scores < cutoff, -torch.inf)
    # From here on a row is a node, and its columns are the nodes of its tree.
    tokens = tree.tokens[:, None].expand(-1, nodes, -1).flatten(0, 1)
    is_child = (tree.parents[:, None] == torch.arange(nodes, device=tokens.device)[:, None]).flatten(0, 1)
    odds = torch.where(is_child & (heat > 0), (scores / heat).softmax(-1).gather(1, tokens), 0)
    running = odds.cumsum(-1)

    # Lay the children end to end on [0, 1), before all other tokens. A uniform point in the sampled token's
    # interval is uniform over the whole, and if no child takes it, the token is a sample from the rest.
    drawn, child = (is_child & (tokens == choices[:, None])).max(1, keepdim=True)
    end = torch.where(drawn, running.gather(1, child), 1)
    length = torch.where(drawn, odds.gather(1, child), 1 - running[:, -1:])
    uniform = end - length * (1 - uniform_reference(sampling.seed, sampling.position)[:, None])

    passes = (odds > 0) & ((uniform < running / thresholds.acc) | (odds >= thresholds.single))
    found, child = passes.max(1, keepdim=True)
    return torch.where(found, tokens.gather(1, child), choices[:, None]).view(requests * nodes)
