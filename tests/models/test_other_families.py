"""The Engine, the server and the commands run any causal LM that `graphcomp.hf` serves."""

import json

import pytest
import torch

from graphcomp import GraphcompError
from graphcomp.custom_ops import TorchBackend
from graphcomp.models import Engine
from graphcomp.models._text import Tokenizer
from tests.cli.conftest import run  # noqa: F401
from tests.models import checkpoints
from tests.models.checkpoints import EAGER, prompts, token_ids

WINDOWS = {"sliding_window": 8, "num_hidden_layers": 2, "attn_logit_softcapping": 5.0}
FAMILIES = {
    "Gemma2": WINDOWS,
    "GPT2": {},
    "Phi3": {"pad_token_id": 0},
    "Olmo2": {},
    "Mixtral": {"hidden_act": "gelu", "num_local_experts": 3},  # a setting that our decoder lacks
}


def stocks(folder, texts, count):
    reference = checkpoints.reference(folder)
    reference.set_attn_implementation("eager")  # the others leave out the soft cap
    return [checkpoints.greedy(reference, text, count)[0] for text in texts]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    # The first 94 tokens are the printable ASCII characters, so its text is readable.
    folder = checkpoints.write(tmp_path_factory.mktemp("gpt2"), "GPT2", vocab_size=94, eos_token_id=None)
    return checkpoints.write_tokenizer(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_stocks_tokens_as_requests_join_and_leave(family, tmp_path):
    checkpoints.write(tmp_path, family, **FAMILIES[family])
    graphs = {"compiler": "eager", "mode": "piecewise", "capture_sizes": (2, 32), "strict": True}
    engine = Engine.from_pretrained(tmp_path, max_batch=2, prefill_chunk=32, prefix_cache=True, **graphs)
    long, *others = prompts(70, 3, 9)
    texts = [long, *others, long[:66]]

    completions = engine.generate(texts, max_new_tokens=5, ignore_eos=True)

    assert token_ids(completions) == stocks(tmp_path, texts, 5)
    assert completions[-1]._request.has_borrowed
    assert engine.stats()["decode"].replays > 0


@pytest.mark.parametrize(
    "feature",
    [
        {"tensor_parallel": True},
        {"kv_dtype": "int8"},
        {"draft": "other"},
        {"attention": "double-sparsity"},
    ],
    ids=str,
)
def test_a_feature_that_needs_our_decoder_is_refused_by_name(feature, gpt2):
    ((name, value),) = feature.items()
    with pytest.raises(GraphcompError, match=f"({name}|{value}) needs graphcomp's own decoder.*'gpt2'"):
        Engine.from_pretrained(gpt2, **feature)


def test_a_model_that_cannot_be_served_is_refused_with_the_reason(tmp_path):
    checkpoints.write(tmp_path, "Llama", is_causal=False)

    with pytest.raises(GraphcompError, match=r"cannot run LlamaForCausalLM, because .* not causal"):
        Engine.from_pretrained(tmp_path, **EAGER)


def test_the_engine_takes_a_backend_of_your_own(gpt2, tiny):
    class Counting(TorchBackend):
        calls = 0

        def forward(self, *args):
            Counting.calls += 1
            super().forward(*args)

    for folder in (gpt2, tiny):
        engine, Counting.calls = Engine.from_pretrained(folder, attention=Counting, **EAGER), 0
        completions = engine.generate([[5, 6, 7]], max_new_tokens=2, ignore_eos=True)
        assert (token_ids(completions), Counting.calls) == (stocks(folder, [[5, 6, 7]], 2), 2 * 3)
    with pytest.raises(GraphcompError, match="must make an AttentionBackend"):
        Engine.from_pretrained(tiny, attention=lambda cache: None, **EAGER)


def test_dummy_weights_are_seeded_and_leave_the_random_state_alone(gpt2):
    state = torch.get_rng_state()
    first, second = (
        Engine.from_pretrained(gpt2, device="cpu", dummy_weights=True, **EAGER) for _ in range(2)
    )

    assert first.score([1, 2, 3]) == second.score([1, 2, 3])
    assert torch.equal(torch.get_rng_state(), state)


def test_the_server_answers_with_stocks_text(gpt2):
    pytest.importorskip("uvicorn")
    from tests.server import servers

    tokenizer, engine = Tokenizer(gpt2), Engine.from_pretrained(gpt2, **EAGER)
    with servers.around(engine, gpt2, max_requests=4) as address:
        _, reply = address.ask("/v1/completions", {"prompt": "hi", "max_tokens": 6, "temperature": 0})

    assert reply["choices"][0]["text"] == tokenizer.decode(*stocks(gpt2, [tokenizer.encode("hi")], 6))


def test_the_commands_take_it(run, gpt2, tmp_path):  # noqa: F811
    tokenizer, flags = Tokenizer(gpt2), ["--device", "cpu", "--cache-tokens", 64]
    sizes = ["--input-len", 4, "--output-len", 3, "--runs", 1]

    answer = run("generate", gpt2, "hi", "--raw", "--compiler", "none", "--max-new-tokens", 6, *flags)
    timed = run("bench", "latency", gpt2, "--dummy-weights", "--mode", "eager", *sizes, *flags)

    assert answer.out == tokenizer.decode(*stocks(gpt2, [tokenizer.encode("hi")], 6)) + "\n"
    assert not timed.status
    assert "median_decode_latency" in json.loads((tmp_path / "result.jsonl").read_text())


def test_calibrate_says_that_it_is_for_our_decoder(run, gpt2, tmp_path):  # noqa: F811
    (tmp_path / "text").write_text("hi")

    refused = run("calibrate", gpt2, "text")

    assert refused.status == 1
    assert "graphcomp's own decoder" in refused.err
