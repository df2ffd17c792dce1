"""Requests that begin alike share blocks, and never a block that holds anything else."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from graphcomp import GraphcompError
from tests.models.checkpoints import prompts, write

BLOCK = 64
FIRST, SECOND, THIRD = prompts(200, 200, 200)


def counted(engine):
    """Make `engine.read` count the tokens that go through the model."""
    runner, engine.read = engine._scheduler.runner, 0
    hidden = runner.hidden

    def counting(requests, new, previous):
        engine.read += sum(new)
        return hidden(requests, new, previous)

    runner.hidden = counting
    return engine


def tokens(engine, *texts, count=4):
    engine.read = 0
    return [each.token_ids for each in engine.generate(texts, max_new_tokens=count, ignore_eos=True)]


def is_idle(engine):
    return engine._scheduler.pages.free_pages == engine._scheduler.runner.cache.blocks


@pytest.fixture
def sharing(load):
    engine = counted(load(prefix_cache=True, cache_tokens=8 * BLOCK, prefill_chunk=128))
    yield engine
    assert is_idle(engine)


@pytest.mark.parametrize(("length", "read"), [(200, 8), (128, 64), (129, 1), (63, 63)])
def test_a_repeated_prompt_is_read_only_from_its_last_block(engine, sharing, length, read):
    expected = tokens(engine, FIRST[:length], count=1)

    assert tokens(sharing, FIRST[:length], count=1) == expected
    assert sharing.read == length
    assert tokens(sharing, FIRST[:length], count=1) == expected
    assert sharing.read == read


def test_prompts_of_one_call_share_their_prefix(engine, sharing):
    texts = [FIRST[:128] + tail for tail in prompts(5, 9, 20, 31, 7)]  # 15 blocks if none were shared

    assert tokens(sharing, *texts) == tokens(engine, *texts)
    assert sharing.read == 128 + 5 + 9 + 20 + 31 + 7


def test_the_next_turn_of_a_chat_reuses_the_answer(engine, sharing):
    [answer] = tokens(sharing, FIRST[:50], count=20)
    turn = FIRST[:50] + answer + SECOND[:10]

    assert tokens(sharing, turn) == tokens(engine, turn)
    assert sharing.read == len(turn) - BLOCK


def test_an_answer_from_sparse_attention_is_read_again(load):
    sparse = {"ds_heavy_token_num": 8, "ds_sparse_decode_threshold": 16}
    sharing = counted(load(prefix_cache=True, attention="double-sparsity", **sparse))
    [answer] = tokens(sharing, FIRST[:120], count=12)

    tokens(sharing, FIRST[:120] + answer)
    assert sharing.read == 132 - BLOCK


def test_equal_blocks_after_different_starts_are_not_shared(engine, sharing):
    tokens(sharing, FIRST)
    other = SECOND[:BLOCK] + FIRST[BLOCK:]

    assert tokens(sharing, other) == tokens(engine, other)
    assert sharing.read == len(other)


def test_the_least_recently_used_are_evicted_from_their_end(sharing):
    for text in (FIRST, SECOND, FIRST, THIRD):  # the third needs two blocks more than are free
        tokens(sharing, text)

    tokens(sharing, FIRST)
    assert sharing.read == 200 - 3 * BLOCK
    tokens(sharing, SECOND)
    assert sharing.read == 200 - BLOCK


def test_scores_cover_a_cached_prefix(engine, sharing):
    tokens(sharing, FIRST)

    assert sharing.score(FIRST) == pytest.approx(engine.score(FIRST), abs=1e-4)


def scale_in_place(engine):
    engine.model.body.layers[0].down.weight.mul_(3)


def add_hook(engine):
    engine.model.body.layers[0].register_forward_hook(lambda module, args, output: -output)


def set_attribute(engine):
    engine.model.body.layers[1].attention_norm.eps = 10.0


def replace_data(engine):
    weight = engine.model.body.layers[0].down.weight
    weight.data = weight * 3


def write_one_value(engine):
    engine.model.body.layers[0].down.weight.data[0, 1] = 30


def clear(engine):
    engine.clear_prefix_cache()


@pytest.mark.parametrize(
    "change",
    [scale_in_place, add_hook, set_attribute, replace_data, write_one_value, clear],
)
def test_a_changed_model_reads_its_prompts_again(engine, sharing, change):
    tokens(sharing, FIRST)
    change(engine)
    change(sharing)

    assert tokens(sharing, FIRST) == tokens(engine, FIRST)
    assert sharing.read == len(FIRST)


@pytest.mark.parametrize("quantize", [None, "w8a8"])
def test_a_write_through_data_to_one_value_of_any_weight_is_noticed(load, tmp_path, quantize):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    write(tmp_path, "Mixtral", num_hidden_layers=1, num_local_experts=8)
    sharing = counted(load(tmp_path, prefix_cache=True, quantize=quantize, device=device))
    tokens(sharing, FIRST[:65], count=1)

    for name, weight in sharing.model.state_dict().items():
        tokens(sharing, FIRST[:65], count=1)
        assert sharing.read == 1
        weight.data[(-1,) * weight.dim()] += 1
        tokens(sharing, FIRST[:65], count=1)
        assert sharing.read == 65, name


def test_weights_that_no_caller_can_reach_are_not_read(sharing, monkeypatch):
    monkeypatch.setattr("graphcomp.models._engine.prefixes.Fingerprint", None)
    tokens(sharing, FIRST)

    tokens(sharing, FIRST)
    assert sharing.read == len(FIRST) - 3 * BLOCK


def test_a_failed_step_leaves_nothing_to_share(engine, sharing, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sharing._scheduler.runner, "decode", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tokens(sharing, FIRST)

    assert tokens(sharing, FIRST) == tokens(engine, FIRST)
    assert sharing.read == len(FIRST)


def test_graphs_replay_over_shared_blocks(engine, load):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    graphed = counted(load(prefix_cache=True, device=device, compiler="eager", mode="full"))
    texts = [FIRST[:140], FIRST[:128] + SECOND[:9]]

    for _ in range(3):
        assert tokens(graphed, *texts, count=6) == tokens(engine, *texts, count=6)
    assert graphed.read == 12 + 9
    assert graphed.stats()["decode"].replays > 0


spliced = st.builds(
    lambda cut, end: (FIRST[:cut] + SECOND[cut:])[:end], st.integers(0, 200), st.integers(1, 200)
)


@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(texts=st.lists(spliced, min_size=1, max_size=4), taken=st.integers(0, 9))
def test_any_history_gives_the_tokens_of_a_run_without_it(engine, sharing, texts, taken):
    abandoned = sharing.stream(texts[::-1], max_new_tokens=5)
    list(zip(range(taken), abandoned, strict=False))

    assert tokens(sharing, *texts) == tokens(engine, *texts)
    abandoned.close()
    assert is_idle(sharing)


def test_the_option_is_checked(load):
    with pytest.raises(GraphcompError, match="prefix_cache must be True or False"):
        load(prefix_cache="yes")
    with pytest.raises(GraphcompError, match="Did you mean 'prefix_cache'"):
        load(prefix_caching=True)
