"""Direct calls, caches, and what `optimize` leaves as it was."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import copy as shallow_copy
from copy import deepcopy

import pytest
import torch
import transformers
from families import assert_same_tokens, build, cache_of, prompts, twins

import graphcomp


@pytest.fixture(scope="module")
def models():
    return twins()


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_close(ours, stock):
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)


def pages_in_use(model):
    pool = model._graphcomp_parts.runner().pool
    return pool.cache.blocks - pool.free_pages


def test_the_loss_and_a_tuple_result_are_stocks(models):
    ids = prompts(6, 6)["input_ids"]
    ours, stock = (model(ids, labels=ids, return_dict=False) for model in models)

    assert_close(ours[:2], stock[:2])
    assert len(ours) == len(stock)


def test_a_callers_cache_is_updated_and_can_be_read_and_copied(models):
    ids, results = prompts(70)["input_ids"], []
    for model in models:
        cache = transformers.DynamicCache()
        model(ids[:, :66], past_key_values=cache)
        copied = deepcopy(cache)
        logits = [model(ids[:, 66:], past_key_values=each).logits for each in (cache, copied)]
        results.append((logits, cache.get_seq_length(), cache.layers[1].keys, copied.layers[0].values))

    assert_close(*results)


def test_pages_are_freed_with_their_cache_and_survive_growth():
    ours, stock = twins()
    ids = prompts(9)["input_ids"]
    early = cache_of(ours(ids[:, :8]))
    large = ours(prompts(*[2] * 80)["input_ids"])
    assert pages_in_use(ours) == 81

    assert_close(ours(ids[:, 8:], past_key_values=early).logits, stock(ids).logits[:, 8:])
    del early, large
    ours.generate(**prompts(3), max_new_tokens=2)
    assert pages_in_use(ours) == 0

    graphcomp.reset(ours)
    assert ours._graphcomp_parts.runner().pool.cache.blocks < 81


def test_a_stock_call_can_continue_our_cache(models):
    ids, results = prompts(8)["input_ids"], []
    with pytest.warns(graphcomp.GraphcompWarning, match="output_hidden_states"):
        for model in twins():
            cache = cache_of(model(ids[:, :4]))
            states = model(ids[:, 4:6], past_key_values=cache, output_hidden_states=True).hidden_states
            results.append((states, model(ids[:, 6:], past_key_values=cache).logits))

    assert_close(*results)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_has_stocks_loss_logits_and_cache(implementation, side):
    stock = build("gemma3_text")
    stock.set_attn_implementation(implementation)
    batch = {name: tensor if side == "left" else tensor.flip(1) for name, tensor in prompts(7, 3).items()}
    ids, mask, results = batch["input_ids"], batch["attention_mask"], []

    for model in twins(stock, compiler=None, strict=True):
        first = model(**batch, labels=ids.masked_fill(mask == 0, -100))
        longer = torch.nn.functional.pad(mask, (0, 1), value=1)
        second = model(ids[:, 3:4], attention_mask=longer, past_key_values=cache_of(first))
        results.append((first.loss, first.logits, second.logits))
    assert_close(*results)


def test_sequences_packed_into_a_row_run_stock(models):
    ids = prompts(6)["input_ids"]
    packed = {"input_ids": ids, "position_ids": torch.arange(6).to(ids)[None] % 3, "use_cache": False}

    with pytest.warns(graphcomp.GraphcompWarning, match="packs"):
        assert_close(*(model(**packed).logits for model in models))


def test_padding_that_the_cache_has_dropped_cannot_be_uncovered(models):
    output = models[0].generate(**prompts(6, 3), max_new_tokens=2, return_dict_in_generate=True)

    with pytest.raises(graphcomp.GraphcompError, match="uncovers"):
        models[0](output.sequences[:, -1:], past_key_values=cache_of(output))


def test_gradients_are_stocks():
    ours, stock = twins()
    ids = prompts(5)["input_ids"]

    with torch.enable_grad(), pytest.warns(graphcomp.GraphcompWarning, match="gradients"):
        for model in (ours, stock):
            model(ids, labels=ids).loss.backward()
    assert_close(ours.model.embed_tokens.weight.grad, stock.model.embed_tokens.weight.grad)


def test_the_model_can_change_dtype():
    ours, stock = twins(build().bfloat16(), compiler=None)
    ours.generate(**prompts(4), max_new_tokens=2)

    assert_same_tokens(ours.float(), stock.float(), **prompts(4))


def test_threads_get_their_own_tokens(models):
    def run(model, length):
        return model.generate(**prompts(length), max_new_tokens=12).tolist()

    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(run, [models[0]] * 3, (2, 3, 4)))
    assert together == [run(models[1], length) for length in (2, 3, 4)]


def test_copies_and_checkpoints_are_ordinary(models, tmp_path):
    ours, stock = models
    ours.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")

    for path in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / path.name).read_bytes() == path.read_bytes()
    for copy in (deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        copy.model.norm.weight.neg_()
        assert_close(copy(**prompts(3)).logits, -stock(**prompts(3)).logits)
        assert "generate" not in vars(graphcomp.hf.restore(copy))


def test_optimising_a_shallow_copy_is_refused_and_leaves_the_original_optimised(models):
    with pytest.raises(graphcomp.GraphcompError, match="shallow copy"):
        graphcomp.hf.optimize(shallow_copy(models[0]))
    assert "generate" in vars(models[0])


def test_a_shallow_copy_generates_with_its_own_settings(models):
    ours, stock = map(shallow_copy, models)
    ours.generation_config = stock.generation_config = deepcopy(stock.generation_config)
    stock.generation_config.max_new_tokens = 2

    assert torch.equal(ours.generate(**prompts(3)), stock.generate(**prompts(3)))


def test_restore_keeps_a_wrapper_that_was_added_later():
    ours, stock = twins(compiler=None)
    inner = ours.generate
    ours.generate = lambda **settings: inner(**settings)[:, -1]

    last = graphcomp.hf.restore(ours).generate(**prompts(3), max_new_tokens=2)
    assert last == stock.generate(**prompts(3), max_new_tokens=2)[:, -1]
    assert "forward" not in vars(ours.model)


def test_restore_leaves_no_trace_and_caches_stay_usable():
    ours, stock = twins(build("mixtral"), compiler=None)
    ids = prompts(6)["input_ids"]
    cache = cache_of(ours(ids[:, :4]))

    assert graphcomp.hf.restore(ours) is ours
    assert [set(vars(module)) for module in ours.modules()] == [set(vars(each)) for each in stock.modules()]
    assert_close(ours(ids[:, 4:], past_key_values=cache).logits, stock(ids).logits[:, 4:])


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (torch.nn.Identity, {}, "takes a transformers model"),
        (build, {"dynamic": {"input_ids": 1}}, "dynamic"),
        (build, {"fusoin": False}, "fusion"),
    ],
)
def test_bad_arguments_are_refused(make, options, cause):
    with pytest.raises(graphcomp.GraphcompError, match=cause):
        graphcomp.hf.optimize(make(), **options)
