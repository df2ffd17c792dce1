"""transformers' usual logits processors run inside the step's graph, with stock's results."""

import pytest
import transformers
from families import VOCABULARY, assert_same_tokens, prompts, twins

from graphcomp.hf import _generate, _settings

SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9}
REPETITION = transformers.RepetitionPenaltyLogitsProcessor


@pytest.fixture(scope="module")
def models():
    return twins(strict=True)


@pytest.fixture
def outside(monkeypatch):
    """The processors that were left to run between graphs."""
    left = []

    def translate(*arguments):
        plan = _settings.translate(*arguments)
        left.extend(plan.processors)
        return plan

    monkeypatch.setattr(_generate, "translate", translate)
    return left


def bias(*pairs):
    return transformers.SequenceBiasLogitsProcessor([[[token], value] for token, value in pairs])


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        (SAMPLED | {"min_p": 0.3, "repetition_penalty": 1.5, "num_return_sequences": 5}, 0),
        # Whether the pad token, 0, counts as seen depends on the version.
        ({"repetition_penalty": 50.0, "sequence_bias": {(0,): 9.0, (5,): 8.0}}, 0),
        (SAMPLED | {"eos_token_id": [5, 6], "sequence_bias": [[[5], 9.0]], "min_new_tokens": 3}, 0),
        ({"eos_token_id": 5, "sequence_bias": [[[5], 9.0]], "min_length": 9}, 0),
        ({"suppress_tokens": [*range(200), VOCABULARY], "bad_words_ids": [[i] for i in range(200, 380)]}, 0),
        ({"logits_processor": [REPETITION(0.1, prompt_ignore_length=6)]}, 0),
        ({"logits_processor": [REPETITION(0.1, prompt_ignore_length=9)]}, 1),
        ({"logits_processor": [REPETITION(50.0), bias((5, 9.0))]}, 1),
        ({"repetition_penalty": 1.5, "bad_words_ids": [[3, 4]], "suppress_tokens": [7]}, 2),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_the_sampler_takes_the_processors_that_come_in_its_order(models, outside, settings, left):
    assert_same_tokens(*models, **prompts(7, 2), **settings)
    assert len(outside) == left


def test_a_penalty_follows_a_resized_vocabulary():
    ours, stock = twins(compiler=None)
    assert_same_tokens(ours, stock, **prompts(4), repetition_penalty=0.5)
    for model in (ours, stock):
        model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    ours.load_state_dict(stock.state_dict())

    assert_same_tokens(ours, stock, **prompts(4), repetition_penalty=0.5)
