"""What a request returns does not depend on how it was scheduled."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from graphcomp import GraphcompError
from graphcomp.models import Engine
from graphcomp.models._engine.request import Request
from graphcomp.models._engine.settings import Settings
from graphcomp.models._text import Tokenizer, Transcript
from tests.models import checkpoints
from tests.models.checkpoints import all_pages_are_free, token_ids

PROMPTS = checkpoints.prompts(1, 5, 64, 90, 17)
PLAIN = {"max_new_tokens": 12, "ignore_eos": True}
SAMPLED = {**PLAIN, "temperature": 0.9, "seed": 5}


def alone(engine, prompts=PROMPTS, **settings):
    return [engine.generate([prompt], **settings)[0].token_ids for prompt in prompts]


def streamed(tokens, count):
    tokens = list(tokens)
    return [[token for token in tokens if token.index == index] for index in range(count)]


@pytest.mark.parametrize("settings", [PLAIN, SAMPLED, {**SAMPLED, "top_k": 20, "top_p": 0.8}])
@pytest.mark.parametrize(
    "options",
    [
        {"prefill_chunk": 7},
        {"max_batch": 2},
        {"cache_tokens": 128},
        {"mode": "full", "capture_sizes": (4, 8, 64), "prefill_chunk": 48},
        {"mode": "piecewise", "capture_sizes": (3,)},
    ],
    ids=str,
)
def test_a_batch_equals_its_prompts_run_alone(options, settings, engine, load):
    expected, batched = alone(engine, **settings), load(**options)

    assert token_ids(batched.generate(PROMPTS, **settings)) == expected
    by_prompt = streamed(batched.stream(PROMPTS, **settings), len(PROMPTS))
    assert [[token.token_id for token in tokens] for tokens in by_prompt] == expected
    assert all_pages_are_free(batched)


arrivals = st.lists(
    st.tuples(
        st.sampled_from(PROMPTS),
        st.builds(
            Settings,
            max_new_tokens=st.integers(1, 8),
            temperature=st.sampled_from([0.0, 1.0]),
            top_k=st.sampled_from([0, 3]),
            seed=st.integers(0, 3),
            stop_ids=st.sampled_from([frozenset(), frozenset(range(0, 256, 4))]),
            logprobs=st.booleans(),
        ),
        st.integers(0, 3),  # steps until the next arrival
        st.none() | st.integers(0, 5),  # which request to cancel then
    ),
    min_size=1,
    max_size=6,
)


def test_requests_that_come_and_go_do_not_disturb_each_other(tiny):
    solo = Engine.from_pretrained(tiny, device="cpu", **checkpoints.EAGER)
    engine = Engine.from_pretrained(
        tiny, device="cpu", compiler=None, mode="full", cache_tokens=192, max_batch=3, prefill_chunk=40
    )
    scheduler = engine._scheduler

    @given(arrivals, st.booleans())
    def check(arrivals, mix):
        requests = []
        for prompt, settings, steps, victim in arrivals:
            requests += engine._requests([prompt], settings)
            scheduler.submit(requests[-1])
            for _ in range(steps):
                scheduler.step(mix=mix)
            if victim is not None:
                scheduler.cancel(requests[victim % len(requests)])
        while scheduler.busy:
            scheduler.step(mix=mix)

        assert all_pages_are_free(engine)
        for request in requests:
            [expected] = solo._requests([request.prompt], request.settings)
            solo._complete([expected])
            kept = None if request.finish_reason else len(request.token_ids)
            assert request.done
            assert request.token_ids == expected.token_ids[:kept]
            assert request.logprobs == pytest.approx(expected.logprobs[:kept], abs=1e-3)

    check()


def test_a_seed_names_a_sample_and_no_seed_varies(engine):
    def sample(**settings):
        return engine.generate(PROMPTS[:1], **SAMPLED | {"temperature": 5.0} | settings)[0].token_ids

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample(seed=None) != sample(seed=None)
    assert sample(top_k=1) == sample(top_p=1e-6) == sample(temperature=0)


def test_a_stop_token_ends_one_request_and_spares_the_rest(engine):
    full = alone(engine, **PLAIN)
    stop = full[2][3]

    completions = engine.generate(PROMPTS, stop=[stop], logprobs=True, **PLAIN)

    assert token_ids(completions) == [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in full]
    assert [each.finish_reason for each in completions] == [
        "stop" if stop in ids else "length" for ids in full
    ]
    assert all(len(each.logprobs) == len(each.token_ids) for each in completions)


def test_end_tokens_come_from_the_generation_config(engine, load, copy):
    [full] = alone(engine, PROMPTS[:1], **PLAIN)
    (copy / "generation_config.json").write_text(f'{{"eos_token_id": [256, {full[2]}]}}')

    assert alone(load(copy), PROMPTS[:1], max_new_tokens=12) == [full[: full.index(full[2]) + 1]]
    assert alone(load(copy), PROMPTS[:1], **PLAIN) == [full]


def test_text_ends_before_a_stop_string(engine, tiny):
    settings = {"max_new_tokens": 40, "ignore_eos": True}
    [full] = engine.generate(["héllo"], **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    assert full.text == tokenizer.decode(full.token_ids, skip_special_tokens=True)
    stop = next(full.text[i : i + 2] for i in range(3, 40) if full.text[i : i + 2].isascii())

    [stopped] = engine.generate(["héllo"], stop=stop, **settings)
    tokens = list(engine.stream("héllo", stop=stop, **settings))

    assert stopped.text == "".join(token.text for token in tokens) == full.text[: full.text.index(stop)]
    assert [token.finish_reason for token in tokens] == [None] * (len(stopped.token_ids) - 1) + ["stop"]
    assert len(stopped.token_ids) < 40


def test_streamed_text_splits_no_character_and_leaks_no_stop(tiny):
    tokenizer = Tokenizer(tiny)
    tokenizer.load()

    @given(st.text("ab é🙂", max_size=12), st.text("ab🙂", min_size=1, max_size=3))
    def check(text, stop):
        ids, transcript = tokenizer.encode(text), Transcript(tokenizer, [stop])
        for end in range(1, len(ids) + 1):
            transcript.read(ids, end, final=end == len(ids))
            assert text.split(stop)[0].startswith(transcript.text)
        assert transcript.text == text.split(stop)[0]

    check()


def test_a_request_ends_at_max_length(load):
    [completion] = load(max_length=20).generate(checkpoints.prompts(17), **PLAIN)

    assert (len(completion.token_ids), completion.finish_reason) == (3, "length")


@pytest.mark.parametrize("options", [{}, {"prefill_chunk": 16, "max_batch": 4, "mode": "full"}], ids=str)
def test_scores_equal_transformers(options, load, tiny):
    engine, ids = load(**options), torch.tensor(PROMPTS[3])
    logprobs = checkpoints.reference(tiny)(ids[None]).logits[0, :-1].log_softmax(-1)

    assert engine.score(PROMPTS[3]) == pytest.approx(
        logprobs.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-3
    )
    assert engine.score(PROMPTS[0]) == []
    assert len(engine.score("four")) == 3
    assert all_pages_are_free(engine)


def test_a_stream_does_no_work_for_prompts_that_wait(load, monkeypatch):
    class Counted(Request):
        looks = 0

        def __getattribute__(self, name):
            Counted.looks += 1
            return super().__getattribute__(name)

    def looks(count):
        tokens = engine.stream([[1]] * count, **PLAIN)
        next(tokens)
        Counted.looks = 0
        next(tokens)
        return Counted.looks

    monkeypatch.setattr("graphcomp.models._engine.engine.Request", Counted)
    engine = load(max_batch=1)

    assert looks(200) == looks(2) > 0


def test_an_abandoned_stream_frees_its_pages(engine):
    expected = alone(engine, **PLAIN)
    tokens = engine.stream(PROMPTS, **PLAIN)
    next(tokens)
    assert not all_pages_are_free(engine)

    del tokens

    assert all_pages_are_free(engine)
    assert token_ids(engine.generate(PROMPTS, **PLAIN)) == expected


@pytest.mark.parametrize("call", [1, 2, 5, 12])
@pytest.mark.parametrize(
    ("failure", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (torch.OutOfMemoryError, GraphcompError)]
)
def test_a_failed_step_leaves_the_engine_usable(failure, seen, call, engine):
    expected, calls = alone(engine, **PLAIN), iter(range(1, 100))

    def fail(*_):
        if next(calls) == call:
            raise failure

    with engine.model.body.layers[1].register_forward_hook(fail), pytest.raises(seen):
        engine.generate(PROMPTS, **PLAIN)

    assert all_pages_are_free(engine)
    assert token_ids(engine.generate(PROMPTS, **PLAIN)) == expected


def test_a_stream_learns_that_another_call_failed_its_step(engine):
    tokens = engine.stream(PROMPTS[:1], **PLAIN)
    next(tokens)

    with engine.model.head.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        engine.generate(PROMPTS, **PLAIN)

    with pytest.raises(GraphcompError, match="ZeroDivisionError"):
        list(tokens)


def test_threads_share_an_engine(engine):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda prompt: engine.generate([prompt], **SAMPLED)[0], PROMPTS)

    assert token_ids(results) == alone(engine, **SAMPLED)


def test_weights_can_be_updated_in_place(load, tmp_path):
    with torch.inference_mode():
        engine = load(compiler="eager", mode="full", cache_dir=tmp_path / "cache")
    other = load(checkpoints.write(tmp_path), dummy_weights=True)
    before = alone(engine, **PLAIN)

    engine.model.load_state_dict(other.model.state_dict())

    assert alone(engine, **PLAIN) == alone(other, **PLAIN) != before
    assert engine.stats()["body"].traces == 1


def test_an_engine_that_is_not_frozen_sees_a_replaced_weight(engine, load):
    compiled = load(compiler="eager", mode="full", frozen=False)
    before = alone(compiled, **PLAIN)

    for each in (engine, compiled):
        down = each.model.body.layers[1].down
        down.weight = torch.nn.Parameter(-down.weight, requires_grad=False)

    assert alone(compiled, **PLAIN) == alone(engine, **PLAIN) != before


@pytest.mark.parametrize("mode", ["full", "piecewise"])
def test_warmup_leaves_nothing_to_capture_and_disturbs_no_stream(mode, engine, load):
    def graphs():
        return [part.graphs for part in warmed.stats().values()]

    warmed = load(compiler="eager", mode=mode, capture_sizes=(1, 2, 8, 64), prefill_chunk=64)
    tokens = warmed.stream(PROMPTS[1:2], **PLAIN)
    first = next(tokens)

    warmed.warmup()
    captured = graphs()

    assert [[token.token_id for token in (first, *tokens)]] == alone(engine, PROMPTS[1:2], **PLAIN)
    for _ in range(3):
        warmed.generate(PROMPTS, **SAMPLED, top_k=5)
    assert graphs() == captured
    assert all(captured)


def test_a_deleted_engine_frees_its_weights(load):
    engine = load(compiler="eager", mode="full")
    completions = engine.generate(PROMPTS, **PLAIN)
    weight = weakref.ref(engine.model.body.layers[0].qkv.weight)

    del engine
    gc.collect()

    assert weight() is None
    assert completions[0].text


def test_running_on_token_ids_imports_neither_transformers_nor_dynamo(tiny):
    code = f"""
import sys
from graphcomp.models import Engine
for dummy in (True, False):
    engine = Engine.from_pretrained({str(tiny)!r}, device="cpu", dummy_weights=dummy, **{checkpoints.EAGER})
    engine.generate([[1, 2, 3]], max_new_tokens=2)
print(sorted({{"transformers", "torch._dynamo"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_hook_added_between_calls_is_honoured(tiny):
    engine = Engine.from_pretrained(tiny, compiler="eager", mode="full")
    for _ in range(2):
        [before] = engine.generate([[5, 6, 7]], max_new_tokens=6, ignore_eos=True)

    engine.model.head.output.register_forward_hook(lambda module, args, logits: logits * 0)
    [after] = engine.generate([[5, 6, 7]], max_new_tokens=6, ignore_eos=True)

    assert any(before.token_ids) and after.token_ids == [0] * 6
