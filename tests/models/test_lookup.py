"""`draft="lookup"` gives the model's own tokens, and a draft of any kind is safe to leave on."""

import pytest
import torch

from graphcomp import GraphcompError
from tests.models import checkpoints
from tests.models.checkpoints import token_ids
from tests.models.eagle_heads import Head

# With so few tokens, even random weights repeat themselves.
TOKENS = 4
SIZES = {"vocab_size": TOKENS, "hidden_size": 64, "intermediate_size": 64, "eos_token_id": 0}
PROMPTS = [[token % TOKENS for token in prompt] for prompt in checkpoints.prompts(1, 60, 70, 17)]
GREEDY = {"max_new_tokens": 24, "ignore_eos": True}
SAMPLED = {**GREEDY, "temperature": 1.0, "top_k": 3, "seed": 5, "logprobs": True}
MIXED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
FAMILIES = {
    "GPT2": {},  # learned positions
    "GptOss": {**MIXED, "num_local_experts": 4},  # sinks
    "Gemma4Text": {  # heads of two sizes, and layers that share keys and values
        **MIXED,
        "layer_types": MIXED["layer_types"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": TOKENS,
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 64,
    },
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("target"), **SIZES, num_hidden_layers=2)


def check(engine, plain, prompts=PROMPTS, **request):
    completions, expected = (each.generate(prompts, **request) for each in (engine, plain))
    assert token_ids(completions) == token_ids(expected)
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.logprobs == (theirs.logprobs and pytest.approx(theirs.logprobs, abs=1e-3))


def count_rows(engine):
    """A list that gets the rows of each call of the head."""
    rows = []
    engine.model.head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    return rows


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tokens_are_the_models_own_in_recorded_rounds_and_steps(device, load, target):
    options = {"mode": "full", "capture_sizes": (2,), "strict": True, "prefill_chunk": 32, "max_batch": 4}
    engine, plain = load(target, draft="lookup", device=device, prefix_cache=True, **options), load(target)
    engine.warmup()
    graphs = [engine.stats()[name].graphs for name in ("decode", "plain")]

    check(engine, plain, **GREEDY)
    assert [engine.stats()[name].graphs for name in ("decode", "plain")] == graphs
    check(engine, plain, **SAMPLED)

    assert engine.stats()["decode"].replays and engine.stats()["plain"].replays
    assert engine.tokens_per_round > 1.2


def test_a_passage_is_copied_from_a_shared_prefix_a_whole_chain_at_a_time(load):
    engine, passage = load(draft="lookup", prefix_cache=True), list(range(10, 110))
    # A model that counts.
    engine.model.body.register_forward_hook(lambda _, inputs, hidden: hidden * 0 + inputs[0][:, None])
    engine.model.head.register_forward_hook(
        lambda _, inputs, logits: -(torch.arange(logits.shape[1]) - inputs[0][:, :1] - 1).abs()
    )
    rows = count_rows(engine)
    engine.generate([passage], max_new_tokens=20)
    assert rows == [1] * 20  # nothing has repeated

    (copied,) = engine.generate([passage + passage[:3]], max_new_tokens=3 + 4 * 9)

    assert copied.token_ids == passage[3:42] and copied._request.has_borrowed
    assert engine.tokens_per_round == (19 + 38) / (19 + 2 + 4)


@pytest.mark.parametrize("kind", ["lookup", "model", "head"])
def test_a_large_batch_takes_plain_steps_until_it_has_shrunk(kind, load, target, tmp_path):
    draft = Head(checkpoints.reference(target), 1).save(tmp_path) if kind == "head" else target
    options = {"draft": "lookup"} if kind == "lookup" else {"draft": draft, "draft_width": 1}
    engine, plain = load(target, **options, draft_max_batch=1, max_length=90), load(target, max_length=90)
    rows = count_rows(engine)

    check(engine, plain, PROMPTS[1:3], max_new_tokens=9, ignore_eos=True)
    assert rows == [2] * 9
    check(engine, plain, PROMPTS[1:3], ignore_eos=True)  # which end after 30 and 20 tokens
    assert max(rows) > 2
    if kind == "model":  # it has kept up, so all its proposals are right
        assert engine.tokens_per_round == (16 + 38 + 10) / (16 + 38 + 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["lookup", "model"])
def test_each_node_has_the_penalties_of_its_own_path(kind, device, load, target):
    options = {"draft": "lookup"} if kind == "lookup" else {"draft": target, "draft_width": 2}
    options |= {"device": device, "mode": "full", "capture_sizes": (4,), "strict": True}
    engine, plain = load(target, **options), load(target)

    check(engine, plain, **GREEDY, frequency_penalty=0.3, presence_penalty=1)
    check(engine, plain, **SAMPLED, repetition_penalty=2)
    check(engine, plain, max_new_tokens=24, min_new_tokens=17, logit_bias={0: 100})

    assert engine.stats()["decode"].replays and engine.tokens_per_round > 1.1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_of_transformers_runs_up_to_its_last_position(family, load, tmp_path):
    checkpoints.write(tmp_path, family, **SIZES, max_position_embeddings=90, **FAMILIES[family])
    engine = load(tmp_path, draft="lookup")

    check(engine, load(tmp_path), PROMPTS[1:3], ignore_eos=True)

    assert engine.max_length == 90 and engine.tokens_per_round > 1.2


def test_what_lookup_cannot_do_is_refused_by_name(load, tmp_path):
    with pytest.raises(GraphcompError, match="draft_width shapes a tree"):
        load(draft="lookup", draft_width=2)
    with pytest.raises(GraphcompError, match="less than the sliding window, which is 8"):
        load(checkpoints.write(tmp_path / "window", "Mistral", sliding_window=8), draft="lookup")
    hybrid = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}
    with pytest.raises(GraphcompError, match="draft cannot serve a model with recurrent layers"):
        load(checkpoints.write(tmp_path / "hybrid", "Lfm2", **hybrid), draft="lookup")
