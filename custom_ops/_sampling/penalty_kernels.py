"""The kernels for penalties and biases. Their references are in `penalties.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from graphcomp._codegen.launch import dependent_launch, launch
from graphcomp.custom_ops._device import padded
from graphcomp.custom_ops._sampling import penalty_state
from graphcomp.custom_ops._sampling.penalty_state import PenaltyState

NO_SLOT = tl.constexpr(penalty_state.NO_SLOT)
IS_STOP = tl.constexpr(penalty_state.IS_STOP)
IN_PROMPT = tl.constexpr(penalty_state.IN_PROMPT)
GENERATED = tl.constexpr(penalty_state.GENERATED)

_TILE = 1024


def penalize(logits: Tensor, slots: Tensor, state: PenaltyState, drafted: Tensor | None = None) -> Tensor:
    rows, vocabulary = logits.shape
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    nodes, ahead = (1, 0) if drafted is None else drafted.shape[1:]
    out = logits.new_empty((rows, vocabulary), dtype=torch.float32)
    launch(
        _penalize_kernel,
        (rows, triton.cdiv(vocabulary, _TILE)),
        *(logits, logits.stride(0), slots, *state, None if drafted is None else drafted.contiguous(), out),
        VOCABULARY=vocabulary,
        NODES=nodes,
        AHEAD=ahead,
        TILE=_TILE,
        PDL=dependent_launch(logits.device),
        num_warps=4,
    )
    return out


def count(tokens: Tensor, slots: Tensor, state: PenaltyState) -> None:
    launch(
        _count_kernel,
        (len(tokens),),
        *(tokens.contiguous(), slots, state.counts, state.countdown),
        VOCABULARY=state.counts.shape[1],
        COUNT=tokens.shape[1:].numel(),
        PDL=dependent_launch(tokens.device),
        num_warps=1,
    )


@triton.jit
def _penalize_kernel(
    logits: tl.tensor,  # [rows, VOCABULARY]
    logits_stride: tl.tensor,
    slots: tl.tensor,  # [rows / NODES]
    counts: tl.tensor,  # [slots, VOCABULARY]
    biases: tl.tensor,  # [slots, VOCABULARY]
    strengths: tl.tensor,  # [slots, 3]
    countdown: tl.tensor,  # [slots]
    drafted: tl.tensor,  # [rows, AHEAD], or None
    out: tl.tensor,  # [rows, VOCABULARY]
    VOCABULARY: tl.constexpr,
    NODES: tl.constexpr,
    AHEAD: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    live, slot = token < VOCABULARY, tl.load(slots + row // NODES)
    scores = tl.load(logits + row * logits_stride + token, live, 0.0).to(tl.float32)
    if slot != NO_SLOT:
        entry = tl.load(counts + slot * VOCABULARY + token, live, 0)
        bias = tl.load(biases + slot * VOCABULARY + token, live, 0.0)
        repetition = tl.load(strengths + slot * 3)
        presence, frequency = tl.load(strengths + slot * 3 + 1), tl.load(strengths + slot * 3 + 2)
        left = tl.load(countdown + slot)
        if drafted is not None:
            for index in range(AHEAD):
                earlier = tl.load(drafted + row * AHEAD + index)
                entry += tl.where(token == earlier, GENERATED, 0)
                left -= (earlier >= 0).to(tl.int64)
        scores += bias
        repeated = tl.where(scores < 0, scores * repetition, scores / repetition)
        scores = tl.where(entry >= IN_PROMPT, repeated, scores)
        generated = (entry // GENERATED).to(tl.float32)
        scores = tl.where(generated > 0, scores - (presence + frequency * generated), scores)
        held_back = tl.where(left > 0, IS_STOP, 0)
        scores = tl.where((bias == float("-inf")) | ((entry & held_back) != 0), float("-inf"), scores)
    tl.store(out + row * VOCABULARY + token, scores, live)


@triton.jit
def _count_kernel(
    tokens: tl.tensor,  # [rows, COUNT]
    slots: tl.tensor,  # [rows]
    counts: tl.tensor,  # [slots, VOCABULARY]
    countdown: tl.tensor,  # [slots]
    VOCABULARY: tl.constexpr,
    COUNT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
    row, index = tl.program_id(0), tl.arange(0, padded(COUNT))
    slot, token = tl.load(slots + row), tl.load(tokens + row * COUNT + index, index < COUNT, -1)
    if slot != NO_SLOT:
        # Atomic, since a row may have a token twice.
        tl.atomic_add(counts + slot * VOCABULARY + token, GENERATED, token >= 0, sem="relaxed")
        tl.store(countdown + slot, tl.load(countdown + slot) - tl.sum((token >= 0).to(tl.int32)))
