"""The sampler's reference and its kernels keep the same promises."""

import pytest
import torch
from attention_rig import DEVICE
from hypothesis import given
from hypothesis import strategies as st

from graphcomp import GraphcompError
from graphcomp.custom_ops import sample
from graphcomp.custom_ops._sampling.sample import sample_reference

# NumPy, which the interpreter computes with, warns of the infinities that these tests are about.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def kernels(logits, temperature, top_k, top_p, seed, position, min_p=None):
    module = pytest.importorskip("graphcomp.custom_ops._sampling.kernels")
    out, checked = torch.full((2, len(logits)), -9, device=DEVICE)
    module.sample_with_kernels(logits, temperature, top_k, top_p, seed, position, out, checked, min_p=min_p)
    assert ((out >= 0) & (out < logits.shape[1]) & ((out == checked) | (checked == -1))).all()
    return checked


both = pytest.mark.parametrize("sampler", [sample_reference, kernels])


def draw(sampler, logits, temperature=1.0, top_k=None, top_p=None, seed=0, position=0, min_p=None):
    def column(value):
        return None if value is None else torch.as_tensor(value, device=DEVICE).expand(len(logits))

    return sampler(logits.to(DEVICE), *map(column, (temperature, top_k, top_p, seed, position, min_p))).cpu()


def odds(logits, temperature, top_k, top_p):
    """The distribution, one token at a time."""
    ranked = sorted(range(len(logits)), key=lambda token: -logits[token])[: top_k or None]
    result = torch.zeros(len(logits), dtype=torch.float64)
    for token, chance in zip(ranked, (logits[ranked].double() / temperature).softmax(0), strict=True):
        if result.sum() < (top_p or 1):
            result[token] = chance
    return result / result.sum()


@both
@pytest.mark.sanitize
def test_greedy_picks_the_lowest_id_among_equals(sampler):
    logits = torch.randn(4, 5001, generator=torch.manual_seed(0))
    logits[1, [4999, 2100, 2101]] = 9.0
    logits[2, :4000] = -torch.inf
    logits[3] = -1.0
    logits[3, [7, 3000]] = torch.tensor([-0.0, 0.0])
    assert torch.equal(draw(sampler, logits, 0.0), logits.argmax(-1))
    assert torch.equal(draw(sampler, logits, 0.0, 5, 0.5), logits.argmax(-1))


@both
@pytest.mark.sanitize
@pytest.mark.parametrize("settings", [(0.0,), (1.0,), (1.0, 3, 0.5), (1.0, 0, 0.5)])
def test_a_row_that_is_no_distribution_is_marked(sampler, settings):
    logits = torch.zeros(4, 2500)
    logits[0, 2400], logits[1, 7], logits[2:], logits[3, 9] = torch.nan, torch.inf, -torch.inf, -1e38
    assert draw(sampler, logits, *settings).tolist() == [-1, -1, -1, 9]


@pytest.mark.parametrize("sampler", [sample, lambda *arguments: kernels(*arguments).clamp(min=0)])
@pytest.mark.sanitize
@pytest.mark.parametrize("filters", [(None, None), (3, 0.5), (0, 0.5)])
def test_padding_rows_give_ids_inside_the_vocabulary(sampler, filters):
    logits = torch.tensor([torch.nan, torch.nan, -torch.inf, torch.inf, 1.0, -torch.inf]).repeat(2500, 1).T
    ids = draw(sampler, logits, [0.0, 1.0, 1.0, 1.0, torch.nan, torch.inf], *filters)
    assert ((ids >= 0) & (ids < 2500)).all()


@pytest.mark.parametrize("sampler", [sample_reference, pytest.param(kernels, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("top_k", "top_p", "vary"), [(None, None, "position"), (6, 0.8, "seed")])
def test_samples_follow_the_distribution(sampler, top_k, top_p, vary):
    draws = 20_000
    logits = torch.tensor([0.3, -1.0, 1.2, 0.0, -torch.inf, 0.9, -0.4, 0.6, 0.1])
    ids = draw(sampler, logits.expand(draws, -1), 0.7, top_k, top_p, **{vary: torch.arange(draws)})
    counts, expected = ids.bincount(minlength=9), odds(logits, 0.7, top_k, top_p) * draws
    assert counts[expected == 0].sum() == 0
    chi_squared = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    assert chi_squared < 24.3  # the 0.999 quantile at 7 degrees of freedom


@given(
    vocabulary=st.sampled_from([1, 50, 9000]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    spread=st.sampled_from([0.1, 3.0]),
    temperature=st.sampled_from([0.0, 1e-6, 0.6, 1.0, 50.0]),
    top_k=st.none() | st.sampled_from([0, 1, 2, 40, 5000, 10**6]),
    top_p=st.none() | st.sampled_from([0.0, 0.31, 0.93, 1.0]),
    min_p=st.none() | st.sampled_from([0.0, 0.05, 0.8, 1.0]),
    seed=st.integers(-(2**63), 2**63 - 1),
)
def test_kernels_pick_what_the_reference_picks(
    vocabulary, dtype, spread, temperature, top_k, top_p, min_p, seed
):
    logits = (torch.randn(2, vocabulary, generator=torch.manual_seed(seed % 99)) * spread).to(dtype)
    settings = (temperature, top_k, top_p, seed, [0, 77], min_p)
    assert torch.equal(draw(kernels, logits, *settings), draw(sample_reference, logits, *settings))


@both
def test_filters_keep_tokens_that_equal_the_last_one_kept(sampler):
    logits = torch.tensor([-1.0, -2.0, -1.0, -1.01]).expand(10, -1)
    for filters in ((1, None), (None, 0.1)):
        assert set(draw(sampler, logits, 1.0, *filters, seed=torch.arange(10)).tolist()) == {0, 2}


@both
def test_min_p_is_a_share_of_the_top_probability_after_the_temperature(sampler):
    logits = (2 * torch.tensor([0.29, 0.4, 0.31]).log()).expand(10, -1)
    assert set(draw(sampler, logits, 2.0, seed=torch.arange(10), min_p=0.75).tolist()) == {1, 2}


@both
def test_a_sample_depends_on_neither_its_row_nor_its_neighbours(sampler):
    logits = torch.randn(5, 3000, generator=torch.manual_seed(0))
    together = draw(sampler, logits, [0.0, 1.0, 2.0, 0.9, 1.0], [0, 3, 0, 0, 0], 1.0, [1, 2, 3, 4, 5], 8)
    assert together[3] == draw(sampler, logits[3:4], 0.9, seed=4, position=8)


def test_settings_may_be_columns_of_a_table_and_torch_random_state_is_untouched():
    logits = torch.randn(3, 100, device=DEVICE)
    table = torch.tensor([[5, 1, 9, 0], [0, 2, 9, 0], [1, 3, 9, 0]], device=DEVICE, dtype=torch.int32)
    floats = torch.tensor([[1.0, 0.9]] * 3, device=DEVICE)
    settings = (floats[:, 0], table[:, 0], floats[:, 1], table[:, 1], table[:, 2])
    state = torch.get_rng_state()
    sample(logits, *settings, out=table[:, 3], checked=(checked := table.clone()[:, 0]))
    assert table[:, 3].tolist() == checked.tolist() == sample_reference(logits, *settings).tolist()
    assert torch.equal(state, torch.get_rng_state())


def test_wrong_arguments_are_named():
    logits, temperature, zeros = torch.zeros(2, 5), torch.zeros(2), torch.zeros(2, dtype=torch.int64)
    with pytest.raises(GraphcompError, match="logits must be"):
        sample(logits[0], temperature, None, None, zeros, zeros)
    with pytest.raises(GraphcompError, match=r"temperature must be .* got float"):
        sample(logits, 0.5, None, None, zeros, zeros)
    with pytest.raises(GraphcompError, match=r"top_k must be a tensor of shape \[2\]"):
        sample(logits, temperature, zeros[:1], None, zeros, zeros)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "filtered"), [(1, False), (64, False), (3, True)])
def test_replays_follow_new_logits_and_seeds(rows, filtered):
    logits = torch.zeros(rows, 128_256, device=DEVICE, dtype=torch.bfloat16)
    seed = torch.arange(rows, device=DEVICE)
    temperature = (seed % 2 == 0) * 0.8
    settings = (temperature, *((seed * 20, temperature + 0.1) if filtered else (None, None)), seed, seed)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ids = [sample(logits, *settings) for _ in range(3)]  # each reuses the last one's scratch memory
    torch.manual_seed(0)
    for _ in range(100):
        logits.normal_(std=3)
        seed += 1
        graph.replay()
        assert [each.tolist() for each in ids] == [sample_reference(logits, *settings).tolist()] * 3
