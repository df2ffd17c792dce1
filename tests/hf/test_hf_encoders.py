"""Encoders under `hf.optimize` give stock's outputs, at padded positions too."""

import logging
from copy import deepcopy

import pytest
import torch
import transformers

import graphcomp
from graphcomp import GraphcompWarning
from tests.hf.families import DEVICE, VOCABULARY

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 40,
    "initializer_range": 0.1,
    "pad_token_id": 1,
}
SPECIAL = {f"{name}_token_id": 2 for name in ("bos", "eos", "cls", "sep")}
FLATTENED = {
    "bert": {},
    "roberta": {},
    "distilbert": {"hidden_dim": 64},
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2, **SPECIAL},
}
AS_WRITTEN = {
    "mpnet": {},  # it has attention of its own
    "roformer": {"embedding_size": 64},  # it takes a cache, and says only in its config that it is no decoder
    "esm": {"token_dropout": True, "mask_token_id": 5},  # a row's mask tokens scale all its others
}


def build(family="bert", auto=transformers.AutoModel, attention=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SHAPE | (FLATTENED | AS_WRITTEN).get(family, {}) | settings
    )
    return auto.from_config(config, attn_implementation=attention).to(DEVICE).eval()


def twins(stock, **options):
    return graphcomp.hf.optimize(deepcopy(stock), **{"compiler": "eager", "mode": "full"} | options), stock


def batch(count, length, side="right"):
    mask = torch.arange(length) < torch.randint(1, length + 1, (count, 1))
    mask = (mask if side == "right" else mask.flip(1)).long()
    ids = torch.randint(2, VOCABULARY, (count, length)).masked_fill(mask == 0, 1)
    ids[0, -1] = 5
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


@torch.no_grad()
def assert_same(ours, stock, calls=1, **given):
    expected = stock(**given)
    for _ in range(calls):
        result = ours(**given)
        assert type(result) is type(expected)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FLATTENED)
def test_every_shape_and_padding_side_with_as_many_tokens_shares_a_graph(family):
    ours, stock = twins(build(family), strict=True)
    for given in (batch(2, 16), batch(5, 5, "left"), batch(1, 27), batch(15, 2), batch(2, 13, "left")):
        assert_same(ours, stock, **given)
    stats = graphcomp.stats(ours)
    assert stats.graphs == 1 and stats.replays >= 3


@pytest.mark.parametrize("family", AS_WRITTEN)
def test_a_model_that_could_tell_keeps_its_layout_and_is_compiled(family):
    ours, stock = twins(build(family), strict=True)
    for given in (batch(3, 7), batch(2, 9, "left")):
        assert_same(ours, stock, calls=3, **given)
    assert graphcomp.stats(ours).replays >= 2


def test_a_task_head_its_loss_and_every_form_of_call():
    ours, stock = twins(build(auto=transformers.AutoModelForTokenClassification), strict=True)
    given = batch(3, 7)
    assert_same(ours, stock, **given, token_type_ids=given["input_ids"] % 2, labels=given["input_ids"] % 2)
    assert_same(ours.bert, stock.bert, input_ids=given["input_ids"].t(), return_dict=False)
    assert_same(ours, stock, **given, position_ids=given["attention_mask"].cumsum(1))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_position_that_sees_no_token_gets_what_stock_gives_it(attention):
    ours, stock = twins(build("modernbert", attention=attention, num_hidden_layers=2), strict=True)
    given = batch(3, 20)
    given["attention_mask"][1:, 2:] = given["attention_mask"][2] = 0
    assert_same(ours, stock, calls=3, **given)


def test_a_hook_added_later_sees_stocks_layout(monkeypatch):
    logged = []
    monkeypatch.setattr(
        logging.getLogger("graphcomp"), "info", lambda form, *args: logged.append(form % args)
    )
    ours, stock = twins(build(num_hidden_layers=1), strict=True)
    assert_same(ours, stock, calls=2, **batch(3, 7))
    for model in (ours, stock):
        model.embeddings.register_forward_hook(lambda module, args, out: out - out.mean(1, keepdim=True))
    assert_same(ours, stock, calls=2, **batch(3, 7))
    assert sum("keeps its [batch, length]" in line and "has a hook" in line for line in logged) == 1


def test_hidden_states_and_gradients_run_stock_and_later_calls_do_not():
    ours, stock = twins(build(num_hidden_layers=1))
    with pytest.warns(GraphcompWarning, match="sets output_hidden_states"):
        assert_same(ours, stock, **batch(3, 7), output_hidden_states=True)
    with pytest.warns(GraphcompWarning, match="gradients are needed"):
        assert ours(**batch(3, 7)).last_hidden_state.requires_grad
    for given in (batch(3, 7), batch(7, 3), batch(2, 11)):
        assert_same(ours, stock, **given)
    assert graphcomp.stats(ours).replays >= 1


@torch.no_grad()
def test_a_sequence_that_is_too_long_raises_as_in_stock():
    ours, _ = twins(build(num_hidden_layers=1))
    with pytest.raises(RuntimeError, match="size"):
        ours(**batch(1, 41))


def test_a_module_that_holds_an_encoder_is_optimised_copied_and_restored():
    stock = build(num_hidden_layers=1)
    holder = graphcomp.hf.optimize(torch.nn.Sequential(deepcopy(stock)), compiler="eager", mode="full")
    for each in (holder, deepcopy(holder)):
        assert_same(each[0], stock, calls=3, **batch(3, 7))
        assert graphcomp.stats(each).replays >= 1
    assert "forward" not in vars(graphcomp.hf.restore(holder)[0])


def test_an_encoder_decoder_that_classifies_is_compiled_whole():
    shape = {"decoder_layers": 1, "encoder_layers": 1, "decoder_attention_heads": 2, "eos_token_id": 5}
    shape |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    ours, stock = twins(build("bart", transformers.AutoModelForSequenceClassification, **shape), strict=True)
    given = batch(2, 7)
    given["input_ids"][given["input_ids"] == 5], given["input_ids"][:, 0] = 6, 5
    if torch.__version__ < "2.14":  # its Dynamo stops where transformers copies a config to make a cache
        given["use_cache"] = False
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(ours(**given).logits, stock(**given).logits)
    assert graphcomp.stats(ours).replays >= 1


def double_the_output(layer):
    layer.output.dense.register_forward_hook(lambda module, args, out: 2 * out)


def replace_a_weight(layer):
    layer.output.dense.weight = torch.nn.Parameter(2 * layer.output.dense.weight)


def change_a_setting(layer):
    layer.output.LayerNorm.eps = 1.0


@pytest.mark.parametrize("change", [double_the_output, replace_a_weight, change_a_setting])
def test_the_call_after_a_change_to_the_last_layer_honours_it(change):
    ours, stock = twins(build(), strict=True)
    assert_same(ours, stock, calls=4, **batch(3, 7))
    for model in (ours, stock):
        change(model.encoder.layer[-1])
    assert_same(ours, stock, **batch(3, 7))


def test_an_id_that_only_a_new_embedding_has_never_reaches_the_old_graph():
    ours, stock = twins(build(), strict=True)
    given = batch(3, 7)
    assert_same(ours, stock, calls=4, **given)
    larger = torch.nn.Embedding(2 * VOCABULARY, 64, device=DEVICE)
    for model in (ours, stock):
        model.set_input_embeddings(larger)
    assert_same(ours, stock, **given | {"input_ids": given["input_ids"] + VOCABULARY})
