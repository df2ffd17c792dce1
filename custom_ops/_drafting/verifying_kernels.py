"""The kernels that verify a tree. Their references are in `verifying.py`.

Neither is a dependent launch, which tree attention relies on: see `_attention/tree/kernels.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphcomp._codegen.launch import launch
from graphcomp.custom_ops._device import LOWEST, padded
from graphcomp.custom_ops._drafting import records
from graphcomp.custom_ops._drafting.records import Accepted, Thresholds, Tree
from graphcomp.custom_ops._sampling.bits import random_stream, uniform_at
from graphcomp.custom_ops._sampling.kernels import find_cutoffs
from graphcomp.custom_ops._sampling.sample import Sampling

PAST_END = tl.constexpr(records.PAST_END)
_TILE = 4096


def accept(tree: Tree, choices: Tensor, steps: int) -> Accepted:
    requests, nodes = tree.tokens.shape
    paths = (choices.new_empty((requests, steps + 1)) for _ in range(3))
    accepted = Accepted(*paths, counts=choices.new_empty(requests))  # type: ignore[misc]
    inputs = (tree.tokens, tree.parents, choices)
    launch(_accept_kernel, (requests,), *inputs, *accepted, NODES=nodes, STEPS=steps, num_warps=1)
    return accepted


def relax(tree: Tree, choices: Tensor, logits: Tensor, sampling: Sampling, thresholds: Thresholds) -> Tensor:
    relaxed = torch.empty_like(choices)
    launch(
        _relax_kernel,
        tuple(tree.tokens.shape),
        *(tree.tokens, tree.parents, choices, relaxed, logits, logits.stride(0)),
        find_cutoffs(logits, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
        *(column.contiguous() for column in (sampling.temperature, sampling.seed, sampling.position)),
        *map(float, thresholds),
        NODES=tree.tokens.shape[1],
        VOCABULARY=logits.shape[1],
        TILE=_TILE,
        num_warps=16,
    )
    return relaxed


@triton.jit
def _accept_kernel(
    tokens: tl.tensor,  # [requests, NODES]
    parents: tl.tensor,
    choices: tl.tensor,
    rows: tl.tensor,  # [requests, STEPS + 1]
    following: tl.tensor,
    emitted: tl.tensor,
    counts: tl.tensor,  # [requests]
    NODES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    request, node = tl.program_id(0), tl.arange(0, padded(NODES))
    first, live = request * NODES, node < NODES
    token, choice = tl.load(tokens + first + node, live), tl.load(choices + first + node, live)
    parent = tl.load(parents + first + node, live, -1)
    current, count = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for depth in tl.static_range(STEPS + 1):
        wanted = tl.sum(tl.where(node == current, choice, 0))
        at = request * (STEPS + 1) + depth
        tl.store(rows + at, first + current)
        tl.store(following + at, tl.maximum(wanted, 0))
        tl.store(emitted + at, tl.where(count == depth, wanted, PAST_END))
        if depth < STEPS:
            child = tl.min(tl.where((parent == current) & (token == wanted), node, NODES))
            current, count = tl.where(child < NODES, child, current), count + (child < NODES).to(tl.int32)
    tl.store(counts + request, count)


@triton.jit(do_not_specialize=["temperature", "seed", "position"])
def _relax_kernel(
    tokens: tl.tensor,  # [requests, NODES]
    parents: tl.tensor,
    choices: tl.tensor,
    relaxed: tl.tensor,
    logits: tl.tensor,  # [requests * NODES, VOCABULARY]
    logits_stride: tl.tensor,
    cutoffs: tl.tensor,  # or None
    temperature: tl.tensor,
    seed: tl.tensor,
    position: tl.tensor,
    single: tl.tensor,
    acc: tl.tensor,
    NODES: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first, node = tl.program_id(0).to(tl.int64) * NODES, tl.arange(0, padded(NODES))
    row = first + tl.program_id(1)
    logits += row * logits_stride
    choice, heat = tl.load(choices + row), tl.load(temperature + row).to(tl.float32)
    is_child = tl.load(parents + first + node, node < NODES, -1) == tl.program_id(1)
    if (heat > 0) & (tl.max(is_child.to(tl.int32)) > 0):
        cutoff = float("-inf") if cutoffs is None else tl.load(cutoffs + row)
        peaks, masses = tl.full([TILE], LOWEST, tl.float32), tl.zeros([TILE], tl.float32)
        for at in tl.range(0, VOCABULARY, TILE, num_stages=4):
            column = at + tl.arange(0, TILE)
            scores = _kept(logits + column, column < VOCABULARY, cutoff)
            higher = tl.maximum(peaks, scores)
            peaks, masses = (
                higher,
                masses * tl.exp((peaks - higher) / heat) + tl.exp((scores - higher) / heat),
            )
        top = tl.max(peaks)
        mass = tl.sum(masses * tl.exp((peaks - top) / heat))

        token = tl.load(tokens + first + node, is_child, 0)
        odds = tl.exp((_kept(logits + token, is_child, cutoff) - top) / heat) / mass
        running = tl.cumsum(odds, 0)
        drawn = tl.min(tl.where(is_child & (token == choice), node, NODES))
        end = tl.where(drawn < NODES, tl.sum(tl.where(node == drawn, running, 0.0)), 1.0)
        length = tl.where(drawn < NODES, tl.sum(tl.where(node == drawn, odds, 0.0)), 1 - tl.sum(odds))
        uniform = end - length * (1 - uniform_at(random_stream(tl.load(seed + row), tl.load(position + row))))

        child = tl.min(tl.where((odds > 0) & ((uniform < running / acc) | (odds >= single)), node, NODES))
        choice = tl.where(child < NODES, tl.sum(tl.where(node == child, token, 0)), choice)
    tl.store(relaxed + row, choice)


@triton.jit
def _kept(logits: tl.tensor, live: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    scores = tl.load(logits, live, float("-inf")).to(tl.float32)
    return tl.where(scores < cutoff, float("-inf"), scores)
