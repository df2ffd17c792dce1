"""The penalties' kernels do what their references do."""

import pytest
import torch
from attention_rig import DEVICE

from graphcomp.custom_ops import sample
from graphcomp.custom_ops._sampling import penalties
from graphcomp.custom_ops._sampling.penalty_state import NO_SLOT, PenaltyState
from graphcomp.custom_ops._sampling.sample import sample_reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def twin_states(vocabulary):
    torch.manual_seed(0)
    state = PenaltyState.zeros(3, vocabulary, torch.device(DEVICE))
    state.counts.random_(12)
    state.bias.normal_()[:, ::7] = -torch.inf
    state.penalties.copy_(torch.tensor([[1.5, 0.5, -0.25], [1, 0, 0], [0.5, -1, 2]]))
    state.countdown.copy_(torch.tensor([1, 5, 0]))
    return state, PenaltyState(*(table.clone() for table in state))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_match_the_references_and_spare_rows_without_a_slot(dtype):
    kernels = pytest.importorskip("graphcomp.custom_ops._sampling.penalty_kernels")
    state, twin = twin_states(1031)
    slots, tokens = torch.tensor([[2, NO_SLOT, 0], [1030, 4, 8]], device=DEVICE)
    logits = torch.randn(3, 2, 1031, device=DEVICE).to(dtype)[:, 1]
    logits[:, :3] = torch.tensor([torch.inf, torch.nan, -torch.inf])

    for _ in range(2):
        scores = kernels.penalize(logits, slots, state)
        torch.testing.assert_close(scores, penalties.penalize_reference(logits, slots, twin), equal_nan=True)
        assert torch.equal(scores[1, 2:], logits[1, 2:].float())
        kernels.count(tokens, slots, state)
        penalties.count_reference(tokens, slots, twin)
        assert all(map(torch.equal, state, twin))


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["references", "kernels"])
def test_a_drafted_token_is_penalised_as_if_it_had_been_generated(kind):
    ops = penalties
    if kind == "kernels":
        ops = pytest.importorskip("graphcomp.custom_ops._sampling.penalty_kernels")
    slots, logits = torch.tensor([1, NO_SLOT, 0], device=DEVICE), torch.randn(3, 3, 1031, device=DEVICE)
    paths = [[-1] * 5, [-2, 1030, -1, -1, -1], [8, 8, 3, 8, 1030]]
    drafted = torch.tensor([paths] * 3, device=DEVICE)

    scores = ops.penalize(logits.flatten(0, 1), slots, twin_states(1031)[0], drafted).view_as(logits)

    for node, path in enumerate(paths):
        state, twin = twin_states(1031)
        ops.count(drafted[:, node], slots, state)
        for token in [token for token in path if token >= 0]:
            penalties.count_reference(torch.full_like(slots, token), slots, twin)
        assert all(map(torch.equal, state, twin))
        torch.testing.assert_close(
            scores[:, node], penalties.penalize_reference(logits[:, node], slots, twin)
        )


@pytest.mark.gpu
def test_each_replayed_step_sees_the_counts_of_the_one_before():
    state, twin = twin_states(128_256)
    slots = torch.tensor([2, NO_SLOT, 0], device=DEVICE)
    logits = torch.zeros(3, 128_256, device=DEVICE, dtype=torch.bfloat16)
    seed, ones = torch.arange(3, device=DEVICE), torch.ones(3, device=DEVICE)
    settings = (0.8 * ones, 25 * seed, 0.9 * ones, seed, seed, 0.01 * ones)

    def steps(penalize, choose, count, state):
        for _ in range(3):
            count(tokens := choose(penalize(logits, slots, state), *settings), slots, state)
            yield tokens

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ids = list(steps(penalties.penalize, sample, penalties.count, state))
    for _ in range(30):
        logits.normal_(std=3)
        graph.replay()
        expected = steps(penalties.penalize_reference, sample_reference, penalties.count_reference, twin)
        assert [each.tolist() for each in ids] == [each.tolist() for each in expected]
