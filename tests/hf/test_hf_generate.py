"""`generate` behaves as before, in our loop and in the stock one."""

from copy import deepcopy

import pytest
import tokenizers
import torch
import transformers
from families import (
    DEVICE,
    VOCABULARY,
    assert_same_logits,
    assert_same_tokens,
    build,
    cache_of,
    prompts,
    twins,
)

import graphcomp


@pytest.fixture(scope="module")
def shared():
    return twins(strict=True)


@pytest.fixture
def models(shared):
    """For tests that must stay in our loop. Leaving it gives no warning, and is only counted."""
    before = graphcomp.stats(shared[0]).stock_loops
    yield shared
    assert graphcomp.stats(shared[0]).stock_loops == before


class Collect(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


class StopAtTen(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids.new_full((len(input_ids),), input_ids.shape[1] >= 10).bool()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 1},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"do_sample": True, "top_k": 0, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 2},
        {"do_sample": True, "min_p": 0.1},
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], -1)]},
        {"stopping_criteria": [StopAtTen()]},
        {"prefill_chunk_size": 3},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"suppress_tokens": [3, 4], "forced_eos_token_id": 9, "sequence_bias": [[[5], 4.0]]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_settings_give_the_stock_tokens(shared, settings):
    before = sum(graphcomp.stats(shared[0]).stock_loops.values())

    assert_same_tokens(*shared, **prompts(7, 2), **settings)
    has_own_loop = "num_beams" in settings or "use_cache" in settings
    assert sum(graphcomp.stats(shared[0]).stock_loops.values()) - before == has_own_loop


def test_scores_and_logits_are_stocks(models):
    settings = {
        "do_sample": True,
        "top_k": 5,
        "temperature": 0.5,
        "repetition_penalty": 2.0,
        "max_new_tokens": 4,
    }
    settings |= {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    results = []
    for model in models:
        torch.manual_seed(0)
        output = model.generate(**prompts(5, 3), **settings)
        results.append((output.sequences, output.scores, output.logits))

    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_stop_strings_end_each_row(models):
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {f"<{i}>": i for i in range(VOCABULARY)} | {c: VOCABULARY + i for i, c in enumerate("abcdef")}, []
        )
    )
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokens = models[1].generate(**prompts(5, 3), max_new_tokens=8)
    stops = [f"<{tokens[0, 6]}>", f"<{tokens[1, 8]}>"]
    before = graphcomp.stats(models[0]).stock_loops

    tokens = assert_same_tokens(
        *models, **prompts(5, 3), stop_strings=stops, tokenizer=tokenizer, eos_token_id=1
    )
    assert tokens.shape[1] <= 9 and graphcomp.stats(models[0]).stock_loops == before


def test_a_users_processor_and_criterion_are_called_as_often_as_by_stock(models):
    def widths(model):
        seen = []

        class Criterion(StopAtTen):
            def __call__(self, input_ids, scores):
                seen.append(-input_ids.shape[1])
                return super().__call__(input_ids, scores)

        processor = lambda ids, scores: seen.append(ids.shape[1]) or scores  # noqa: E731
        model.generate(
            **prompts(7), max_new_tokens=9, logits_processor=[processor], stopping_criteria=[Criterion()]
        )
        return seen

    assert widths(models[0]) == widths(models[1])


def test_generation_resumes_after_a_streamer_raises(models):
    class Interrupt(Collect):
        def put(self, tokens):
            super().put(tokens)
            if len(self) == 4:
                raise KeyboardInterrupt

    results = []
    for model in models:
        torch.manual_seed(0)
        cache, streamer = transformers.DynamicCache(), Interrupt()
        with pytest.raises(KeyboardInterrupt):
            model.generate(
                **prompts(4), max_new_tokens=9, do_sample=True, streamer=streamer, past_key_values=cache
            )
        ids = torch.tensor([streamer[0][0] + [token for (token,) in streamer[1:]]], device=DEVICE)
        results.append(
            (cache.get_seq_length(), model.generate(ids, past_key_values=cache, max_new_tokens=4).tolist())
        )

    assert results[0][0] == 6 and results[0][1] == models[1].generate(ids, max_new_tokens=4).tolist()


@pytest.mark.parametrize("do_sample", [False, True])
def test_nan_logits_raise(do_sample):
    ours, _ = twins(compiler=None)
    ours.model.layers[0].mlp.down_proj.weight.data[0, 0] = torch.nan

    with pytest.raises(graphcomp.GraphcompError, match="NaN"):
        ours.generate(**prompts(3), max_new_tokens=4, do_sample=do_sample)


class PerRow(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.scales = inner, torch.tensor([1.0, -3.0], device=DEVICE)

    def forward(self, x):
        return self.inner(x) * self.scales[: len(x), None, None]


@pytest.mark.parametrize("kind", ["hook", "adapter"])
def test_code_inside_the_decoder_sees_the_batch_as_stock_has_it(kind):
    ours, stock = twins(build("mistral"))
    direction = 9 * torch.randn(64, device=DEVICE)
    for layer in (ours.model.layers[0], stock.model.layers[0]):
        if kind == "hook":
            layer.register_forward_hook(lambda module, args, h: torch.cat([h[:1] + direction, h[1:]]))
        else:
            layer.mlp = PerRow(layer.mlp)

    with pytest.warns(graphcomp.GraphcompWarning, match="must see a prompt"):
        assert_same_logits(ours, stock, **prompts(7, 6))
    stats = graphcomp.stats(ours)
    assert (stats.fallbacks, stats.stock_loops) == (1, {}) and stats.replays > 0


def negated_attention(module, query, key, value, mask, **settings):
    return torch.nn.functional.scaled_dot_product_attention(query, key, -value, enable_gqa=True).transpose(
        1, 2
    ), None


def hide_first_token(module, args, kwargs):
    kwargs["attention_mask"][..., -1, 0] = -1e9


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.set_attn_implementation("negated"), "'negated', is code of your own"),
        (
            lambda model: model.model.layers[0].register_forward_pre_hook(hide_first_token, with_kwargs=True),
            "see into",
        ),
        (
            lambda model: model.model.layers[0].self_attn.register_forward_hook(
                lambda m, x, y: (y[0] * y[1].max(), None)
            ),
            "see into",
        ),
        (
            lambda model: model.model.layers[0].mlp.register_forward_hook(lambda m, x, y: -y),
            "a replay would not",
        ),
        (lambda model: setattr(model.config, "is_causal", False), "not causal"),
    ],
)
def test_a_change_that_our_path_would_miss_runs_stock(change, cause):
    transformers.AttentionInterface.register("negated", negated_attention)
    ours, stock = twins(compiler=None)
    change(ours), change(stock)

    with pytest.warns(graphcomp.GraphcompWarning, match=cause):
        assert_same_logits(ours, stock, **prompts(4))


def test_autocast_is_served():
    ours, _ = twins(build().bfloat16(), compiler=None, strict=True)

    with torch.autocast(DEVICE, torch.bfloat16):
        inside = ours.generate(**prompts(5), max_new_tokens=4)
    assert inside.tolist() == ours.generate(**prompts(5), max_new_tokens=4).tolist()


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("min_new_tokens", [None, 4])
@pytest.mark.parametrize("lengths", [(5,), (5, 3)])
def test_rows_end_where_stock_ends_them(models, do_sample, min_new_tokens, lengths):
    settings = {**prompts(*lengths), "do_sample": do_sample}
    tokens = assert_same_tokens(*models, **settings)
    ends = [int(row[6 + 2 * index]) for index, row in enumerate(tokens)]

    assert_same_tokens(*models, **settings, eos_token_id=ends, min_new_tokens=min_new_tokens)


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.2}])
def test_a_streamer_gets_the_same_calls(models, settings):
    streams = [Collect(), Collect()]
    for model, streamer in zip(models, streams, strict=True):
        model.generate(**prompts(4), max_new_tokens=5, streamer=streamer, **settings)

    assert streams[0] == streams[1]


def test_a_later_call_replays_every_step(models):
    for _ in range(3):
        models[0].generate(**prompts(4), max_new_tokens=6)
    before = graphcomp.stats(models[0])
    models[0].generate(**prompts(4), max_new_tokens=6)
    after = graphcomp.stats(models[0])

    assert (after.graphs - before.graphs, after.replays - before.replays) == (0, 6)


def test_beams_cross_a_page_boundary(shared):
    assert_same_tokens(*shared, **prompts(62, 60), num_beams=3)


def test_embeddings_can_be_the_prompt(models):
    batch = prompts(6, 4)
    embeds = models[1].get_input_embeddings()(batch["input_ids"]).detach()

    assert_same_tokens(*models, inputs_embeds=embeds, attention_mask=batch["attention_mask"])


def test_drafted_tokens_can_be_taken_back(shared):
    ids = prompts(4)["input_ids"].repeat(1, 3)

    assert_same_tokens(*shared, input_ids=ids, prompt_lookup_num_tokens=3, repetition_penalty=0.8)
    assert_same_tokens(*shared, input_ids=ids, assistant_model=build(num_hidden_layers=1))


def test_a_cache_continues_after_an_end_of_sequence(models):
    end = int(models[1].generate(**prompts(5), max_new_tokens=3)[0, -1])
    results = []
    for model in models:
        first = model.generate(**prompts(5), max_new_tokens=9, eos_token_id=end, return_dict_in_generate=True)
        length, ids = cache_of(first).get_seq_length(), first.sequences.repeat(1, 2)
        mask = torch.ones_like(ids)
        second = model.generate(ids, attention_mask=mask, past_key_values=cache_of(first), max_new_tokens=4)
        results.append((length, second.tolist()))

    assert results[0] == results[1]


def test_a_setting_that_is_not_served_runs_stock():
    ours, stock = twins()

    with pytest.warns(graphcomp.GraphcompWarning, match="output_attentions") as warned:
        assert_same_tokens(ours, stock, **prompts(6, 2), output_attentions=True)
    assert sum(each.category is graphcomp.GraphcompWarning for each in warned) == 1


def test_a_decoder_with_a_forward_of_its_own_runs_stock():
    ours = build()
    ours.model.forward = ours.model.forward

    with pytest.warns(graphcomp.GraphcompWarning, match="replaced its forward"):
        assert_same_tokens(graphcomp.hf.optimize(ours, compiler=None), build(), **prompts(4))


def test_a_decoder_that_is_swapped_in_later_is_the_one_that_runs():
    ours, stock = twins(compiler=None)
    ours.model, stock.model = (build(num_hidden_layers=2, initializer_range=0.3).model for _ in range(2))

    assert_same_tokens(ours, stock, **prompts(4))
    assert "has been replaced" in next(iter(graphcomp.stats(ours).stock_loops))


def test_experts_can_be_replaced():
    ours, stock = twins(build("mixtral"), compiler=None)
    assert_same_tokens(ours, stock, **prompts(4))

    for model in (ours, stock):
        model.model.layers[0].mlp.experts = deepcopy(model.model.layers[1].mlp.experts)
        model.model.layers[0].mlp.experts.config = model.config
    assert_same_tokens(ours, stock, **prompts(4))


@pytest.mark.filterwarnings("ignore:.*must see a prompt")
def test_late_changes_are_honoured():
    ours, stock = twins(build("granite"))
    assert_same_tokens(ours, stock, **prompts(5), do_sample=True)

    for change in (
        lambda model: setattr(model.config, "logits_scaling", 0.1),
        lambda model: model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: -out),
        lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(model.lm_head.weight.flip(0))),
    ):
        change(ours), change(stock)
        assert_same_tokens(ours, stock, **prompts(5), do_sample=True)

    calls = []
    ours.lm_head.register_forward_hook(lambda *args: calls.append(None))
    ours.generate(**prompts(5), max_new_tokens=6)
    assert len(calls) == 6


def test_the_call_after_a_change_to_the_last_layer_honours_it():
    ours, stock = twins()
    for _ in range(3):
        assert_same_logits(ours, stock, **prompts(5), max_new_tokens=2)
    for model in (ours, stock):
        model.model.layers[-1].input_layernorm.variance_epsilon = 1.0
    assert_same_logits(ours, stock, **prompts(5), max_new_tokens=2)


def test_a_setting_in_the_models_config_is_refused_as_by_stock():
    ours, _ = twins()
    ours.config.top_k = 3
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        ours.generate(**prompts(5), max_new_tokens=1)


def test_a_peft_adapter_can_be_added_and_turned_off():
    peft = pytest.importorskip("peft")
    ours, stock = twins(strict=True)
    assert_same_tokens(ours, stock, **prompts(5))

    def adapted(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
        return peft.get_peft_model(model, config).eval()

    ours, stock = adapted(ours), adapted(stock)
    with_adapter = assert_same_tokens(ours, stock, **prompts(5))
    assert not graphcomp.stats(ours.get_base_model()).stock_loops
    with ours.disable_adapter(), stock.disable_adapter():
        assert not torch.equal(assert_same_tokens(ours, stock, **prompts(5)), with_adapter)
    assert_same_tokens(graphcomp.hf.optimize(ours, compiler=None, strict=True), stock, **prompts(5))
