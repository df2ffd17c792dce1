"""Apply penalties and biases to logits before sampling, from state that stays on the device.

Each request has a slot, which holds a count and a bias for every token of the vocabulary. `penalize` reads
the slots and `count` updates them, so a step needs nothing from the host.
"""

import torch
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._sampling.penalty_state import GENERATED, IN_PROMPT, IS_STOP, NO_SLOT, PenaltyState


def penalize(logits: Tensor, slots: Tensor, state: PenaltyState, drafted: Tensor | None = None) -> Tensor:
    """New float32 logits: plus the bias, then with the repetition penalty, then less the other two.

    Args:
        drafted: `[requests, nodes, n]`, where the logits have a row for each node of each request's tree: the
            tokens that lead to the node, which count as generated. Negative ones are padding.
    """
    if logits.shape[1] != state.bias.shape[1]:
        raise GraphcompError(f"There are {logits.shape[1]:,} logits for {state.bias.shape[1]:,} tokens.")
    if not has_kernels(logits.device):
        return penalize_reference(logits.detach(), slots, state, drafted)
    from graphcomp.custom_ops._sampling import penalty_kernels

    return penalty_kernels.penalize(logits, slots, state, drafted)


def count(tokens: Tensor, slots: Tensor, state: PenaltyState) -> None:
    """Note `tokens`, `[requests]` or `[requests, n]`, as generated. Negative ones are padding."""
    if not has_kernels(tokens.device):
        return count_reference(tokens, slots, state)
    from graphcomp.custom_ops._sampling import penalty_kernels

    return penalty_kernels.count(tokens, slots, state)


def penalize_reference(
    logits: Tensor, slots: Tensor, state: PenaltyState, drafted: Tensor | None = None
) -> Tensor:
    # logits: [rows, vocabulary], slots: [requests] -> [rows, vocabulary]
    slots = slots if drafted is None else slots.repeat_interleave(drafted.shape[1])
    state = PenaltyState(*(table.index_select(0, slots.clamp(min=0)) for table in state))
    if drafted is not None:  # each row has a copy of its slot by now
        count_reference(drafted.flatten(0, 1), torch.arange(len(slots), device=slots.device), state)
    counts, bias, penalties, countdown = state
    repetition, presence, frequency = penalties.split(1, dim=1)
    scores, generated = logits.float() + bias, counts // GENERATED
    repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
    scores = torch.where(counts >= IN_PROMPT, repeated, scores)
    scores = torch.where(generated > 0, scores - (presence + frequency * generated), scores)
    is_suppressed = (bias == -torch.inf) | (((counts & IS_STOP) != 0) & (countdown[:, None] > 0))
    return torch.where(
        slots[:, None] == NO_SLOT, logits.float(), scores.masked_fill(is_suppressed, -torch.inf)
    )


def count_reference(tokens: Tensor, slots: Tensor, state: PenaltyState) -> None:
    # tokens: [requests] or [requests, n], slots: [requests]
    tokens, slots = tokens.view(len(slots), -1), slots[:, None]
    is_real, slots = (slots != NO_SLOT) & (tokens >= 0), slots.clamp(min=0)
    entries = slots * state.counts.shape[1] + tokens.clamp(min=0)
    state.counts.view(-1).index_add_(0, entries.flatten(), is_real.flatten().int() * GENERATED)
    state.countdown.index_add_(0, slots[:, 0], -is_real.sum(1))
