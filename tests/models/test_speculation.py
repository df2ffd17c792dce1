"""With a drafter the Engine gives the tokens that it gives without, in fewer steps."""

import collections
import itertools
import shutil

import pytest
import torch

from graphcomp import GraphcompError
from graphcomp.custom_ops import sample
from graphcomp.custom_ops._drafting.drafting import Draft
from graphcomp.custom_ops._drafting.verifying import relax
from graphcomp.models import Engine
from graphcomp.models._engine.settings import Settings
from graphcomp.models._engine.speculation import rounds
from tests.models import checkpoints
from tests.models.checkpoints import all_pages_are_free, edit_config, token_ids
from tests.models.eagle_heads import Head

# So few tokens that even a random head is often right.
TOKENS = 12
SIZES = {"vocab_size": TOKENS, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "eos_token_id": 0}
PROMPTS = [[token % TOKENS for token in prompt] for prompt in checkpoints.prompts(1, 5, 60, 70, 17)]
PLAIN = {"max_new_tokens": 12, "ignore_eos": True}
SAMPLED = {**PLAIN, "temperature": 1.5, "seed": 5}
KINDS = ["model", "eagle", "eagle3"]
TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("target"), **SIZES, num_hidden_layers=8)


@pytest.fixture(scope="module")
def heads(target):
    model = checkpoints.reference(target)
    return {
        "eagle": Head(model, 1, num_hidden_layers=2, attention_bias=True),
        "eagle3": Head(model, 3, draft_vocab_size=9, rope_theta=500.0),
        "narrow eagle3": Head(model, 3, hidden_size=32, num_key_value_heads=1),
        "windowed eagle3 with no output layer": Head(model, 3, has_output=False, sliding_window=5),
    }


@pytest.fixture(scope="module")
def drafts(heads, tmp_path_factory):
    root = tmp_path_factory.mktemp("drafts")
    files = {
        "eagle": "pytorch_model.bin",
        "eagle3": "pytorch_model.bin",
        "narrow eagle3": "model.safetensors",
        "windowed eagle3 with no output layer": "model.safetensors",
    }
    sizes = SIZES | {"hidden_size": 32, "num_key_value_heads": 1, "num_hidden_layers": 2}
    model = checkpoints.write(root / "model", "Qwen3", **sizes)
    return {kind: heads[kind].save(root / kind, file) for kind, file in files.items()} | {"model": model}


@pytest.fixture(scope="module")
def expected(target):
    engine = Engine.from_pretrained(target, device="cpu", **checkpoints.EAGER)
    filtered = {**SAMPLED, "top_k": 8, "top_p": 0.9, "logprobs": True}
    requests = ({**PLAIN, "logprobs": True}, SAMPLED, {**filtered, "ignore_eos": False, "stop": [7]})
    return [(request, engine.generate(PROMPTS, **request)) for request in requests]


def check(engine, request, expected):
    completions = engine.generate(PROMPTS, **request)
    assert token_ids(completions) == token_ids(expected)
    for ours, theirs in zip(completions, expected, strict=True):
        assert ours.finish_reason == theirs.finish_reason
        assert ours.logprobs == (theirs.logprobs and pytest.approx(theirs.logprobs, abs=1e-3))


def streamed(engine, request):
    tokens = list(engine.stream(PROMPTS, **request))
    return [[token.token_id for token in tokens if token.index == index] for index in range(len(PROMPTS))]


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_equal_plain_decoding(kind, load, target, drafts, expected):
    engine = load(target, draft=drafts[kind], prefill_chunk=32, max_batch=4)
    assert engine.tokens_per_round is None

    check(engine, *expected[0])
    check(engine, *expected[2])
    assert streamed(engine, SAMPLED) == token_ids(expected[1][1])

    assert engine.tokens_per_round > 1.2
    assert engine.score(PROMPTS[3]) == pytest.approx(load(target).score(PROMPTS[3]), abs=1e-4)
    assert all_pages_are_free(engine)


@pytest.mark.parametrize("kind", [*KINDS, "narrow eagle3", "windowed eagle3 with no output layer"])
def test_every_candidate_has_the_odds_that_transformers_modules_give(
    kind, load, target, drafts, heads, monkeypatch
):
    """Verification would hide a drafter that computes the wrong thing, so this looks at its proposals."""
    grown, best = [], Draft.best

    def spy(draft, count, lengths):
        grown.append((int(lengths), [part[0].tolist() for part in draft.candidates]))
        return best(draft, count, lengths)

    def log_odds(ids, path):
        if kind in heads:
            return heads[kind].log_odds(ids, path)
        return model(torch.tensor([ids + path])).logits[0, -1].log_softmax(-1).detach()

    monkeypatch.setattr(Draft, "best", spy)
    model, prompt = checkpoints.reference(drafts["model"]), PROMPTS[4]
    engine = load(target, draft=drafts[kind], draft_steps=3, draft_width=3, draft_nodes=22, prefill_chunk=7)
    ids = prompt + engine.generate([prompt], **SAMPLED)[0].token_ids

    starts = [length for length, _ in grown]
    after_a_path = next(at for at in range(1, len(starts)) if starts[at] - starts[at - 1] > 1)
    for length, (tokens, scores, parents) in (grown[0], grown[after_a_path]):
        paths = [[]]
        for first in range(1, len(tokens), 3):
            parent, children = parents[first], slice(first, first + 3)
            likeliest = log_odds(ids[: length + 1], paths[parent]).topk(3)
            assert tokens[children] == likeliest.indices.tolist()
            assert scores[children] == pytest.approx((scores[parent] + likeliest.values).tolist(), abs=1e-3)
            paths += [[*paths[parent], token] for token in tokens[children]]


@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({"use_sliding_window": False}, None),
        ({"layer_types": ["full_attention"] * 8}, None),
        ({"use_sliding_window": True, "max_window_layers": 28, "layer_types": ["sliding_attention"]}, 8),
    ],
)
def test_a_head_s_config_says_whether_its_window_applies(settings, window, load, target, heads, tmp_path):
    edit_config(heads["eagle3"].save(tmp_path), sliding_window=8, **settings)

    assert load(target, draft=tmp_path)._scheduler.runner.cache.layers[8].window == window


def test_a_model_that_drafts_for_itself_gets_every_step_accepted(load, target):
    engine = load(target, draft=target, draft_width=1, draft_steps=3, prefix_cache=True)

    for _ in range(2):  # the second time, both models find most of the prompt in the cache
        engine.generate(PROMPTS[2:4], max_new_tokens=13, ignore_eos=True)

    assert engine.tokens_per_round == 4


@pytest.mark.parametrize(
    ("kind", "compiler", "mode"),
    [("eagle3", "eager", "full"), ("model", None, "piecewise"), ("eagle", None, "full")],
)
def test_a_round_is_one_recording(kind, compiler, mode, load, target, drafts, expected):
    options = {"compiler": compiler, "mode": mode, "capture_sizes": (2,), "strict": True}
    engine = load(target, draft=drafts[kind], draft_steps=2, draft_nodes=6, max_batch=6, **options)
    if compiler:
        engine.warmup()
        assert engine.stats()["decode"].graphs == 6  # two sizes, three ways to choose

    assert token_ids(engine.generate(PROMPTS, **PLAIN)) == token_ids(expected[0][1])
    check(engine, *expected[1])

    stats = engine.stats()
    assert stats["decode"].replays > 2
    if compiler:
        assert (stats["decode"].graphs, stats["body"].traces, stats["draft"].traces) == (6, 1, 1)
        assert stats["body"].compiled <= 3


@pytest.mark.parametrize(
    ("family", "settings"), [("Mistral", {"sliding_window": 6}), ("Mixtral", {"num_local_experts": 4})]
)
def test_other_families_draft_and_verify(family, settings, load, tmp_path):
    folder = checkpoints.write(tmp_path, family, **SIZES, num_hidden_layers=2, **settings)
    engine = load(folder, draft=folder, draft_steps=3, mode="full", capture_sizes=(8,), max_batch=8)

    check(engine, SAMPLED, load(folder).generate(PROMPTS, **SAMPLED))


def test_answers_and_abandoned_streams_leave_a_prefix_cache_that_can_be_trusted(load, target, drafts):
    plain, engine = load(target), load(target, draft=drafts["eagle3"], prefix_cache=True)
    first, second = PROMPTS[2][:56], PROMPTS[2][4:]  # each answer fills the first page
    request = {**SAMPLED, "logprobs": True}

    answered = first + engine.generate([first], **request)[0].token_ids
    stream = engine.stream([second], **request | {"max_new_tokens": 50})
    abandoned = second + [token.token_id for token in itertools.islice(stream, 11)]
    stream.close()  # with a round in flight

    prompts = [answered, abandoned]
    assert engine._scheduler.pages.free_pages - engine._scheduler.runner.cache.free_blocks == 2
    for ours, theirs in zip(*(each.generate(prompts, **request) for each in (engine, plain)), strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_quantised_model_gives_its_own_tokens(device, load, target, drafts):
    options = {"device": device, "quantize": "w8a16"}
    expected = load(target, **options).generate(PROMPTS, **PLAIN)

    check(load(target, draft=drafts["eagle3"], **options), PLAIN, expected)


def test_requests_end_at_max_length_in_a_cache_with_no_room_to_spare(load, target):
    engine = load(target, draft=target, draft_width=1, cache_tokens=64)
    prompts = [PROMPTS[2][:count] for count in (engine.max_length - 1, 40, 41, 42, 43)]

    assert engine.max_length == 64 - 4 - 5
    assert token_ids(engine.generate(prompts, ignore_eos=True)) == token_ids(
        load(target, max_length=engine.max_length).generate(prompts, ignore_eos=True)
    )


def test_a_stop_string_inside_a_path_ends_the_text(load, tiny):
    plain = load()
    text = plain.generate(["abc"], **PLAIN)[0].text
    request = {**PLAIN, "stop": next(letter for letter in text[2:] if letter.isascii())}
    engine = load(draft=tiny)

    assert (
        "".join(token.text for token in engine.stream("abc", **request))
        == plain.generate("abc", **request)[0].text
    )
    assert engine.generate("abc", **request) == plain.generate("abc", **request)


def misfit(engine, target, samples=800):
    """Pearson's statistic for pairs of new tokens, in standard deviations above its mean."""
    prompt, heat, sequences = [3], 1.5, torch.cartesian_prod(*[torch.arange(TOKENS)] * 3)
    read = torch.cat((torch.tensor(prompt).expand(len(sequences), 1), sequences[:, :2]), 1)
    logits = checkpoints.reference(target).requires_grad_(False)(read).logits
    expected = samples * (logits / heat).softmax(-1).gather(2, sequences[:, :, None]).prod(1)

    request = {"max_new_tokens": 3, "temperature": heat, "ignore_eos": True}
    requests = [
        engine._requests([prompt], Settings.parse(**request, seed=seed))[0] for seed in range(samples)
    ]
    engine._complete(requests)
    seen = collections.Counter(tuple(each.token_ids) for each in requests)
    table = torch.stack((torch.tensor([seen[tuple(each)] for each in sequences.tolist()]), expected[:, 0]))

    distances = []
    for left_out in (1, 3):
        pairs = table.view(2, TOKENS, TOKENS, TOKENS).sum(left_out).flatten(1)
        is_common = pairs[1] >= 5
        counts, means = torch.cat((pairs[:, is_common], pairs[:, ~is_common].sum(1, keepdim=True)), 1)
        freedom = len(means) - 1
        distances.append((((counts - means) ** 2 / means).sum().item() - freedom) / (2 * freedom) ** 0.5)
    return max(distances)


def resample_from_every_token(tree, choices, logits, sampling, thresholds):
    """A broken rule: where no child is accepted, it leaves the rejected ones in the distribution."""
    parents = tree.parents.clamp(min=0)
    is_chosen = (tree.parents >= 0) & (tree.tokens == choices.view(parents.shape).gather(1, parents))
    accepts = torch.zeros_like(parents).scatter_add(1, parents, is_chosen.long()).flatten() > 0
    return torch.where(accepts, choices, sample(logits, *sampling._replace(seed=~sampling.seed)))


# No token reaches a threshold of 0.999, which only makes the round apply the rule in full.
@pytest.mark.parametrize(
    ("options", "rule", "fits"),
    [
        ({}, relax, True),
        ({"draft_threshold_single": 0.999}, relax, True),
        ({"draft_threshold_single": 0.999}, resample_from_every_token, False),
        ({"draft_threshold_acc": 0.5}, relax, False),
    ],
)
def test_samples_follow_the_target_unless_the_rule_is_changed(options, rule, fits, load, drafts, monkeypatch):
    monkeypatch.setattr(rounds, "relax", rule)
    small, shape = drafts["model"], {"draft_steps": 2, "draft_width": 2, "draft_nodes": 4}
    engine = load(
        small, draft=small, **shape, **options, draft_max_batch=1024, max_batch=1024, prefill_chunk=4096
    )

    distance = misfit(engine, small)

    assert engine.tokens_per_round > 1.1
    assert distance < 3 if fits else distance > 6


def test_dummy_weights_need_only_the_configs(load, target, drafts, tmp_path):
    shutil.copy(drafts["eagle3"] / "config.json", tmp_path)
    engine, plain = (load(target, dummy_weights=True, **draft) for draft in ({"draft": tmp_path}, {}))

    check(engine, PLAIN, plain.generate(PROMPTS, **PLAIN))


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_one_tokenizer_may_be_padded_to_two_sizes(padded, load, tiny, tmp_path):
    wide = checkpoints.write_tokenizer(checkpoints.write(tmp_path, vocab_size=600, num_hidden_layers=1))
    target, draft = (wide, tiny) if padded == "target" else (tiny, wide)

    check(load(target, draft=draft, draft_steps=2), PLAIN, load(target).generate(PROMPTS, **PLAIN))


def test_a_pickled_head_is_fetched_from_the_hub(load, target, drafts, tmp_path, monkeypatch):
    def download(name, allow_patterns, **settings):
        for pattern in allow_patterns:
            for path in drafts["eagle3"].glob(pattern):
                shutil.copy(path, tmp_path)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)

    assert "draft head" in load(target, draft="someone/head").stats()


@pytest.mark.hub
def test_smollm2_135m_drafts_for_360m(load):
    prompt = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
    name, sizes = "HuggingFaceTB/SmolLM2-360M-Instruct", {"max_length": 64, "max_batch": 1}
    expected = load(name, **sizes).generate(prompt, max_new_tokens=10)
    engine = load(name, draft=checkpoints.SMOLLM2, **sizes)

    assert engine.generate(prompt, max_new_tokens=10) == expected
    assert engine.dtype == torch.float32 and engine.tokens_per_round >= 2


def pickle_weights(folder):
    torch.save({}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def edit_tensors(folder, edit):
    tensors = torch.load(folder / "pytorch_model.bin")
    edit(tensors)
    torch.save(tensors, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        ("model", lambda at: edit_config(at, vocab_size=13), "its vocab_size is 13, and this model's is 12"),
        ("model", lambda at: edit_config(at, model_type="gpt2"), "model_type 'gpt2' is not supported"),
        ("eagle", lambda at: edit_config(at, hidden_size=128), "for a model whose hidden_size is 128"),
        ("eagle3", lambda at: edit_config(at, vocab_size=99), "for a model whose vocab_size is 99"),
        ("eagle3", lambda at: edit_config(at, draft_vocab_size=8), r"lm_head.weight has shape \[9, 64\]"),
        ("eagle3", lambda at: edit_config(at, norm_before_residual=True), "norm_before_residual is not supp"),
        ("eagle3", lambda at: edit_config(at, eagle_config={TAPS: [1, 15, 28]}), r"layers \[2, 16, 29\]"),
        ("eagle3", lambda at: edit_tensors(at, lambda all: all.pop("d2t")), "has no d2t"),
        ("eagle3", lambda at: edit_tensors(at, lambda all: all["d2t"].add_(9)), "d2t leads outside"),
        ("eagle3", lambda at: edit_tensors(at, lambda all: all.pop("norm.weight")), "lacks norm.weight"),
        ("eagle", lambda at: edit_tensors(at, lambda all: all.update(x=torch.ones(1))), "holds x, for which"),
        ("eagle", lambda at: edit_tensors(at, lambda all: all.update(x=print)), "more than named tensors"),
        ("eagle", lambda at: (at / "pytorch_model.bin").write_text("cut"), "pytorch_model.bin is damaged"),
        ("model", pickle_weights, "holds neither model.safetensors"),
        ("eagle", shutil.rmtree, "There is no folder"),
    ],
)
def test_a_misfit_is_refused_before_any_load(
    kind, spoil, message, load, target, drafts, tmp_path, monkeypatch
):
    spoil(folder := shutil.copytree(drafts[kind], tmp_path / "draft"))
    monkeypatch.delattr("graphcomp.models._loading.checkpoint.materialise")

    with pytest.raises(GraphcompError, match=message):
        load(target, draft=folder)


def test_a_drafter_with_another_tokenizer_is_refused(load, copy):
    path = copy / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"aa":'))

    with pytest.raises(GraphcompError, match=f"{copy} does not share this model's vocabulary"):
        load(draft=copy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": None, "draft_steps": 3}, "draft_steps needs a drafter"),
        ({"draft": 3}, "draft must be a folder"),
        ({"draft_steps": 0}, "draft_steps must be a whole number from 1 to 16"),
        ({"draft_nodes": 129}, "draft_nodes must be a whole number from 2 to 128"),
        ({"draft_width": 13}, "has only 12 tokens"),
        ({"draft_threshold_acc": float("nan")}, "draft_threshold_acc must be from 0 to 1"),
        ({"kv_dtype": "int8"}, "draft cannot be combined with kv_dtype"),
        ({"max_length": 64, "cache_tokens": 64}, "cache_tokens must be a whole number from 84"),
    ],
)
def test_bad_options_are_refused(options, message, load, target):
    with pytest.raises(GraphcompError, match=message):
        load(target, **{"draft": target} | options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("eagle3", {}),
        ("model", {"compiler": "eager", "mode": "piecewise"}),
        ("eagle", {"compiler": "eager", "draft_threshold_single": 0.999}),
        ("eagle", {"compiler": "eager", "attention": "torch"}),
    ],
)
def test_on_a_gpu_tokens_equal_plain_decoding_on_the_cpu(kind, options, target, drafts, expected):
    engine = Engine.from_pretrained(target, draft=drafts[kind], max_batch=4, strict=True, **options)

    for request, completions in expected:
        for _ in range(3):  # uncaptured, capturing, replaying
            check(engine, request, completions)
    assert streamed(engine, SAMPLED) == token_ids(expected[1][1])

    assert engine.tokens_per_round > 1.2
    assert engine.stats()["decode"].replays


@pytest.mark.gpu
def test_after_warmup_a_round_is_one_replay_and_one_wait(target, expected, monkeypatch):
    options = {"draft_width": 1, "compiler": "eager", "max_batch": 6, "capture_sizes": (1, 8, 256)}
    engine = Engine.from_pretrained(target, draft=target, strict=True, **options)
    engine.warmup()
    waits, synchronize = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(synchronize(event)))

    torch.cuda.set_sync_debug_mode("error")  # which refuses any other wait
    try:
        completions = engine.generate(PROMPTS, max_new_tokens=11, ignore_eos=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert token_ids(completions) == [each.token_ids[:11] for each in expected[0][1]]
    assert engine.tokens_per_round == 5
    # The prompts, and two rounds. A third was launched before the second was read.
    assert (len(waits), engine.stats()["decode"].replays) == (3, 3)


@pytest.mark.gpu
def test_bfloat16_rounds_are_about_as_accurate_as_plain_steps(load, tmp_path):
    checkpoints.write(tmp_path, dtype=torch.bfloat16)
    exact, prompts = load(tmp_path), checkpoints.prompts(5, 290)

    def error(engine):
        """Engines may pick different tokens, so each is compared with float32 on its own."""
        completions = engine.generate(prompts, max_new_tokens=150, ignore_eos=True, logprobs=True)
        scores = [
            exact.score(p + each.token_ids)[-150:] for p, each in zip(prompts, completions, strict=True)
        ]
        return (torch.tensor([each.logprobs for each in completions]) - torch.tensor(scores)).abs().mean()

    engine = Engine.from_pretrained(tmp_path, draft=tmp_path, strict=True)

    assert error(engine) < 1.5 * error(load(tmp_path, device="cuda"))
    assert engine.dtype == torch.bfloat16 and engine.tokens_per_round > 2
