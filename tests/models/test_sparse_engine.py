"""Double Sparsity and the host cache through the Engine, and the channel file."""

import gc
import json
import random

import pytest
import torch
import transformers

from graphcomp import GraphcompError
from graphcomp.models._architectures.shard import Shard
from graphcomp.models._engine import sparse as sparse_options
from graphcomp.models._loading.calibration import measure_bundled
from graphcomp.models._loading.calibration_files import digest, encode_channels
from graphcomp.models._loading.config import read_config
from tests.models import checkpoints
from tests.models.checkpoints import prompts, token_ids

SPARSE = {
    "attention": "double-sparsity",
    "ds_heavy_channel_num": 6,
    "ds_heavy_token_num": 12,
    "ds_sparse_decode_threshold": 44,
}
PLAIN = {"max_new_tokens": 10, "ignore_eos": True}


def rankings(layers=3, heads=4, kv_heads=2, size=32):
    """As a file for SGLang has them."""
    shuffled = random.Random(0).sample
    return {
        f"model.layers.{layer}.self_attn.{kind}_proj": [shuffled(range(size), size) for _ in range(rows)]
        for layer in range(layers)
        for kind, rows in (("q", heads), ("k", kv_heads), ("qk", heads))
    }


@pytest.fixture
def channel_file(tmp_path):
    (path := tmp_path / "channels.json").write_text(json.dumps(rankings()))
    return path


@pytest.fixture
def sparse(load, channel_file):
    return lambda *folder, **options: load(
        *folder, **SPARSE | {"ds_channel_config_path": channel_file} | options
    )


def defined_tokens(folder, kind, prompt):
    """Greedy tokens from transformers, with the definition of Double Sparsity as its attention."""

    def attention(module, q, k, v, mask, scaling, **_):
        length, rows = k.shape[2], rankings()[f"model.layers.{module.layer_idx}.self_attn.{kind}_proj"]
        visible = torch.ones(4, length, length, dtype=torch.bool).tril()
        for head in range(2):
            group, own = (
                slice(2 * head, 2 * head + 2),
                [rows[head]] if kind == "k" else rows[2 * head : 2 * head + 2],
            )
            best = sorted(range(32), key=lambda channel, own=own: sum(row.index(channel) for row in own))[:6]
            for position in range(max(len(prompt), 43), length):
                scores = (q[0, group, position][:, best] @ k[0, head, : position + 1, best].T).amax(0)
                visible[group, position] = torch.isin(torch.arange(length), scores.topk(12).indices)
        result = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        return result.transpose(1, 2), None

    transformers.AttentionInterface.register("defined_sparsity", attention)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="defined_sparsity")
    ids = list(prompt)
    for _ in range(PLAIN["max_new_tokens"]):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("kind", ["k", "qk"])
def test_tokens_follow_the_definition_across_the_switch(kind, sparse, engine, tiny):
    prompt = prompts(40)
    (tokens,) = token_ids(sparse(ds_heavy_channel_type=kind).generate(prompt, **PLAIN))
    (dense,) = token_ids(engine.generate(prompt, **PLAIN))
    assert tokens == defined_tokens(tiny, kind, prompt[0])
    assert tokens[:4] == dense[:4] and tokens != dense


def test_a_prompts_last_chunk_is_dense_even_if_it_has_one_token(sparse, engine):
    chunked, (text,) = sparse(prefill_chunk=64), prompts(66)
    assert chunked.score(text) == pytest.approx(engine.score(text), abs=1e-4)
    ours, dense = (
        each.generate([text[:65]], max_new_tokens=1, logprobs=True)[0] for each in (chunked, engine)
    )
    assert ours.logprobs == pytest.approx(dense.logprobs, abs=1e-4)


def mixed_traffic(engine):
    """Requests join and leave, and later ones take over the blocks of earlier ones."""
    texts = prompts(150, 38, 70, 5, 150, 61)
    stop = {**PLAIN, "stop": list(range(0, 256, 16))}
    streamed = [(token.index, token.token_id) for token in engine.stream(texts, **stop)]
    return sorted(streamed, key=lambda each: each[0]), token_ids(engine.generate(texts[::-1], **PLAIN))


@pytest.mark.parametrize("options", [{}, {"mode": "full"}, {"mode": "piecewise"}, {"prefix_cache": True}])
def test_offload_changes_no_token(options, sparse):
    shared = {
        "cache_tokens": 640,
        "max_batch": 3,
        "prefill_chunk": 64,
        "prefix_cache": "prefix_cache" in options,
    }
    engine = sparse(kv_offload=True, **shared | options)
    assert mixed_traffic(engine) == mixed_traffic(sparse(**shared))
    assert bool(engine.stats()["decode"].replays) == ("mode" in options)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["full", "piecewise"])
@pytest.mark.parametrize("offload", [False, True])
def test_gpu_tokens_equal_the_cpus(offload, mode, sparse):
    shared = {"cache_tokens": 640, "max_batch": 3, "prefill_chunk": 64}
    expected = mixed_traffic(sparse(**shared))
    engine = sparse(device="cuda", compiler="inductor", mode=mode, strict=True, kv_offload=offload, **shared)
    for _ in range(2):
        assert mixed_traffic(engine) == expected
        engine.warmup()
    assert engine.stats()["decode"].replays


@pytest.mark.gpu
def test_a_long_request_gets_the_same_bits_from_a_quarter_of_the_memory(load, tmp_path):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    checkpoints.write(tmp_path, num_hidden_layers=6, max_position_embeddings=32_768, **heads)
    options = {"device": "cuda", "dtype": "bfloat16", "mode": "full", "cache_tokens": 32_768}
    sparse = {"attention": "double-sparsity", "ds_heavy_token_num": 2048, "ds_heavy_channel_num": 8}
    engines, taken = [], []
    for offload in (False, False, True):  # the first also pays for the libraries' workspaces
        gc.collect()
        before = torch.cuda.memory_allocated()
        engines.append(load(tmp_path, dummy_weights=True, kv_offload=offload, **options, **sparse))
        weights = sum(
            each.nbytes for each in (*engines[-1].model.parameters(), engines[-1].model.body.rotary)
        )
        taken.append(torch.cuda.memory_allocated() - before - weights - 6 * 32_768 * 8 * 8 * 2)  # and labels
    assert 0 < taken[2] <= taken[1] / 4

    texts = prompts(32_700, 4090, 9000)
    plain, host = (each.generate(texts, logprobs=True, **PLAIN) for each in engines[1:])
    assert [(each.token_ids, each.logprobs) for each in host] == [
        (each.token_ids, each.logprobs) for each in plain
    ]


def test_without_a_file_the_engine_calibrates_as_the_command_does(sparse, tiny, copy, channel_file):
    own = sparse(ds_channel_config_path=None)
    statistics = measure_bundled(own.model, own._tokenizer, False)
    channel_file.write_bytes(encode_channels(statistics, "tiny", digest(read_config(tiny), tiny, False)))
    assert token_ids(sparse().generate(prompts(60), **PLAIN)) == token_ids(own.generate(prompts(60), **PLAIN))

    checkpoints.edit_config(copy, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    with pytest.raises(GraphcompError, match="made for another model: 'tiny'"):
        sparse(copy)


@pytest.mark.parametrize("kind", ["k", "qk"])
def test_a_rank_takes_the_rows_of_its_own_heads(kind, tiny, channel_file):
    config = read_config(tiny)
    whole, second = (
        sparse_options.merged(
            sparse_options.read_rankings(channel_file, kind, each, tiny, False), each.held(2)
        )
        for each in (config, config.sharded(Shard(1, 2, "")))
    )
    assert torch.equal(second, whole[:, 1:])


FIRST = "model.layers.0.self_attn.qk_proj"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (rankings(layers=2), "model's 3 layers.* has 2 of that kind.* model.layers.2"),
        (rankings(layers=4), "model's 3 layers.* has 4 of that kind.* model.layers.3"),
        (rankings(heads=8), "must have 4 rows .* but it has 8 rows"),
        (rankings(size=64), "channels 0 to 31 once, but row 0 has 64 channels"),
        (rankings() | {FIRST: [[0] * 32] * 4}, r"row 0 is \[0, 0"),
        (rankings() | {FIRST: [[float(each) for each in range(32)]] * 4}, r"row 0 is \[0.0"),
        (rankings() | {FIRST: "all"}, "it is 'all'"),
        (rankings() | {"graphcomp": {"version": 2}}, "version 2 is not supported"),
        ([], "must be a JSON object"),
    ],
)
def test_a_wrong_file_is_refused_with_what_was_expected(content, message, sparse, channel_file):
    channel_file.write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(GraphcompError, match=message):
        sparse()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": None}, "ds_channel_config_path needs sparse attention"),
        ({"ds_heavy_channel_num": 33}, "ds_heavy_channel_num .* 32"),
        ({"ds_heavy_token_num": 0}, "ds_heavy_token_num"),
        ({"ds_heavy_channel_type": "v"}, "'q', 'k' or 'qk', got 'v'"),
        ({"ds_channel_config_path": "absent.json"}, "none at 'absent.json'"),
        ({"kv_device_share": 0.5}, "Add kv_offload=True"),
        ({"kv_offload": True, "kv_device_share": 1.5}, "at most 1, got 1.5"),
        ({"kv_dtype": "int8"}, "kv_dtype cannot be combined with double-sparsity"),
        ({"draft": "any"}, "draft cannot be combined with double-sparsity"),
    ],
)
def test_wrong_options_are_refused(options, message, sparse):
    with pytest.raises(GraphcompError, match=message):
        sparse(**options)


def test_offload_needs_sparse_attention(load):
    with pytest.raises(GraphcompError, match="kv_offload needs sparse attention"):
        load(kv_offload=True)


def test_a_sliding_window_is_refused(sparse, copy):
    checkpoints.edit_config(
        copy, model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=16
    )
    with pytest.raises(GraphcompError, match="sliding window"):
        sparse(copy)


def test_a_cache_that_the_host_cannot_hold_is_refused(sparse, monkeypatch):
    monkeypatch.setattr(sparse_options, "available", lambda device: 2**19)
    with pytest.raises(GraphcompError, match=r"Too little host memory.* 640 tokens"):
        sparse(kv_offload=True, cache_tokens=640)
