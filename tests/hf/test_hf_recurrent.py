"""Hybrid models, whose recurrent layers keep a slot of state for each row or request."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import graphcomp
from graphcomp.models import Engine
from graphcomp.models._architectures.hf.adapter import TransformersLM
from tests.hf.families import (
    DEVICE,
    SHAPE,
    assert_same_logits,
    assert_same_tokens,
    build,
    cache_of,
    prompts,
    twins,
)

DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS["shared_expert_intermediate_size"] = 64
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS,
    "qwen3_next": DELTA | EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
WITH_CACHE = {"max_new_tokens": 4, "return_dict_in_generate": True}


def hybrid(family="qwen3_5_text", **settings):
    return with_long_memory(build(family, **HYBRIDS[family] | settings))


def with_long_memory(model):
    """As initialised, a state fades within a token or two, which would hide a wrong one."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(-4)
            elif name.endswith((".bias", "linear_attn.norm.weight")):
                weight.normal_()
    return model


@pytest.fixture(scope="module")
def pair():
    return twins(hybrid(), compiler=None)


def keyword(output):
    return "cache" if "cache" in output else "past_key_values"


def states(cache):
    layer = cache.layers[0]
    return layer.conv_states[0], layer.recurrent_states[0], cache.layers[1].keys, int(cache.get_seq_length())


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_gives_the_stock_logits_on_the_fast_path(family):
    ours, stock = twins(hybrid(family), strict=True, compiler=None if "3_5" in family else "eager")

    assert_same_logits(ours, stock, **prompts(9, 1, 3))
    stats = graphcomp.stats(ours)
    assert (stats.fallbacks, stats.stock_loops) == (0, {})
    assert stats.replays > 0
    assert not any("forward" in vars(module) for module in ours.model.layers.modules())


def test_a_hybrid_decodes_fast_after_an_image():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_5",
        text_config=SHAPE | DELTA,
        vision_config=vision | {"out_hidden_size": 64, "num_position_embeddings": 16},
        image_token_id=9,
    )
    stock = with_long_memory(transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).eval())
    ours, _ = twins(stock, compiler=None)
    ids = torch.tensor([[5, 9, 9, 9, 9, 6, 7]])
    image = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == 9).long()}
    image |= {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}

    assert_same_logits(ours, stock, **prompts(7, 4))
    assert graphcomp.stats(ours).fallbacks == 0
    with pytest.warns(graphcomp.GraphcompWarning, match="the call sets"):
        assert_same_logits(ours, stock, **{name: tensor.to(DEVICE) for name, tensor in image.items()})
    assert (graphcomp.stats(ours).fallbacks, graphcomp.stats(ours).stock_loops) == (1, {})


def test_serving_a_hybrid_asks_for_no_other_package(monkeypatch):
    logger, records = logging.getLogger("transformers.integrations.hub_kernels"), []
    monkeypatch.setattr(logger, "warning_once", logger.warning)
    monkeypatch.setattr(logger, "callHandlers", records.append)

    twins(hybrid(), compiler=None)[0].generate(**prompts(3), max_new_tokens=2)
    assert not records


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"prefill_chunk_size": 4}])
def test_beams_and_chunked_prompts_give_the_stock_tokens(pair, settings):
    before = graphcomp.stats(pair[0]).fallbacks
    assert_same_tokens(*pair, **prompts(10, 7, 2), **settings)
    assert graphcomp.stats(pair[0]).fallbacks == before


@pytest.mark.parametrize("looks", [False, True])
def test_the_cache_holds_no_step_past_the_end(pair, looks):
    batch = prompts(6)
    end = pair[1].generate(**batch, max_new_tokens=3)[0, -1].item()
    name, caches = keyword(pair[1].generate(**batch, **WITH_CACHE)), []

    class Streamer:
        def put(self, tokens):
            return looks and caches[-1].layers

        def end(self):
            pass

    for model in pair:
        caches.append(transformers.DynamicCache(config=model.config))
        model.generate(**batch, **{name: caches[-1]}, max_new_tokens=8, eos_token_id=end, streamer=Streamer())
    torch.testing.assert_close(*map(states, caches), rtol=1e-4, atol=1e-4)


def test_a_cache_goes_on_in_either_model(pair):
    before, batch = graphcomp.stats(pair[0]).fallbacks, prompts(7, 2)

    def two_turns(first, second):
        output = first.generate(**batch, **WITH_CACHE)
        ids = torch.cat((output.sequences, prompts(3, 3)["input_ids"]), dim=1)
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, 7), value=1)
        given = {"attention_mask": mask, keyword(output): cache_of(output), "output_logits": True}
        return second.generate(ids, **given, **WITH_CACHE).logits

    ours, stock = pair
    expected = two_turns(stock, stock)
    for models in ((ours, ours), (ours, stock), (stock, ours)):
        torch.testing.assert_close(two_turns(*models), expected, rtol=1e-4, atol=1e-4)
    assert graphcomp.stats(ours).fallbacks == before


def test_cropping_is_refused_and_leaves_the_cache_as_it_was(pair):
    caches = [cache_of(model.generate(**prompts(5), **WITH_CACHE)) for model in pair]

    with pytest.raises(graphcomp.GraphcompError, match="crop cannot"):
        caches[0].crop(-1)
    torch.testing.assert_close(*map(states, caches), rtol=1e-4, atol=1e-4)


def test_padding_that_reaches_the_state_is_computed():
    ours, stock = twins(hybrid("lfm2", conv_bias=True), strict=True)

    assert_same_logits(ours, stock, **prompts(6, 1))
    assert graphcomp.stats(ours).stock_loops == {}


def test_a_batch_padded_on_either_side_leaves_the_stock_logits_and_state(pair):
    batch = prompts(6, 4, 6)
    batch["attention_mask"][2, 3:] = 0

    with torch.no_grad():
        for inputs in (batch, prompts(6, 6, 6)) * 3:  # as many tokens, which must not share a graph
            outputs = [model(**inputs) for model in pair]
            results = [(output.logits, *states(cache_of(output))) for output in outputs]
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert graphcomp.stats(pair[0]).fallbacks == 0


def test_a_hook_on_the_gated_norm_is_run():
    ours, stock = twins(hybrid(), mode="none")
    for model in (ours, stock):
        model.model.layers[0].linear_attn.norm.register_forward_hook(lambda module, args, out: out * 3)

    assert_same_logits(ours, stock, **prompts(1), max_new_tokens=3)
    assert graphcomp.stats(ours).fallbacks == 0


def test_another_thread_meets_the_stock_layer():
    model, hidden = hybrid(), torch.randn(1, 3, 64, device=DEVICE)
    layer = model.model.layers[0].linear_attn
    expected = layer(hidden)

    with TransformersLM(model).switched(), graphcomp.forward_context(), ThreadPoolExecutor() as pool:
        assert torch.equal(pool.submit(layer, hidden).result(), expected)


@pytest.mark.parametrize("family", HYBRIDS)
def test_requests_join_and_leave_the_engine(family, tmp_path):
    stock = hybrid(family)
    stock.save_pretrained(tmp_path)
    options = {"max_batch": 3, "prefill_chunk": 8, "compiler": None, "mode": "none", "max_length": 24}
    engine = Engine.from_pretrained(tmp_path, device=DEVICE, dtype="float32", **options)
    requests = [prompts(length)["input_ids"] for length in (21, 1, 6, 22, 2)]

    streamed = [[] for _ in requests]
    for token in engine.stream([ids[0].tolist() for ids in requests], max_new_tokens=5):
        streamed[token.index].append(token.token_id)
    for ids, tokens in zip(requests, streamed, strict=True):
        count = min(5, 24 - ids.shape[1])
        assert tokens == stock.generate(ids, max_new_tokens=count)[0, -count:].tolist()


def test_an_engine_step_is_one_graph(tmp_path):
    stock = hybrid()
    stock.save_pretrained(tmp_path)
    options = {
        "attention": "triton",
        "compiler": None,
        "mode": "full",
        "capture_sizes": (4, 16),
        "strict": True,
    }
    engine = Engine.from_pretrained(tmp_path, device=DEVICE, dtype="float32", max_batch=4, **options)
    requests = [prompts(length)["input_ids"] for length in (5, 1)]

    completions = engine.generate([ids[0].tolist() for ids in requests], max_new_tokens=5)
    for ids, completion in zip(requests, completions, strict=True):
        assert completion.token_ids == stock.generate(ids, max_new_tokens=5)[0, -5:].tolist()
    assert engine.stats()["decode"].graphs == 1


def test_abandoned_requests_free_their_slots_and_a_warmup_touches_none(tmp_path):
    stock = hybrid()
    stock.save_pretrained(tmp_path)
    options = {"attention": "triton", "compiler": None, "mode": "full", "capture_sizes": (4,)}
    engine = Engine.from_pretrained(tmp_path, device=DEVICE, dtype="float32", max_batch=1, **options)
    ids, tokens = prompts(4)["input_ids"], []

    abandoned = engine.stream([[9, 8, 7]], max_new_tokens=9)
    next(abandoned)
    abandoned.close()
    for token in engine.stream(ids.tolist(), max_new_tokens=5):
        tokens.append(token.token_id)
        if len(tokens) == 2:
            engine.warmup()
    assert tokens == stock.generate(ids, max_new_tokens=5)[0, -5:].tolist()


@pytest.mark.parametrize("feature", [{"prefix_cache": True}, {"draft": "."}])
def test_the_engine_refuses_features_that_need_earlier_state(feature, tmp_path):
    hybrid("lfm2").save_pretrained(tmp_path)

    with pytest.raises(graphcomp.GraphcompError, match=next(iter(feature))):
        Engine.from_pretrained(tmp_path, **feature)
