"""The names, signatures, options and flags that the docs of release 0.1.0 show. More may be added."""

import inspect
import operator
import re

import pytest
import torch
from torch import nn

import graphcomp
from graphcomp.custom_ops import Attention, Batch, Experts, KVCache, QuantizedLinear
from graphcomp.models import Completion, Engine, Token

EAGER = {"compiler": None, "mode": "none"}
SAMPLING = (
    "max_new_tokens=128, temperature=0, top_k=..., top_p=..., seed=..., stop=..., logprobs=False, "
    "ignore_eos=False"
)
SWAP = (
    "top_k_tokens, seq_lens, req_pool_indices, num_real_reqs, *, miss_src=..., miss_dst=..., miss_count=..."
)
BACKEND = "custom_ops.AttentionBackend"
WEIGHT = "weight"  # that of a QuantizedLinear, whose class has no public name

# `...` is a default whose value the docs leave open.
SIGNATURES = {
    "compile": "target=..., **options",
    "split_op": "name, *, mutates=(), fake=None, capturable=False",
    "forward_context": "**fields",
    "get_forward_context": "required=True",
    "warmup": "target, args, kwargs=None",
    "reset": "target",
    "stats": "target",
    "explain": "target, args, kwargs=None, **options",
    "verify": "target, args, kwargs=None, **options",
    "hf.optimize": "model, **options",
    "hf.restore": "model",
    "models.Engine.from_pretrained": "name_or_dir, **options",
    "models.Engine.generate": f"self, prompts, *, {SAMPLING}",
    "models.Engine.stream": f"self, prompts, *, {SAMPLING}",
    "models.Engine.score": "self, text",
    "models.Engine.warmup": "self",
    "models.Engine.stats": "self",
    "models.Engine.clear_prefix_cache": "self",
    "custom_ops.Attention": "layer_id, heads, kv_heads, head_size, *, value_size=..., scale=..., window=..., "
    "logit_cap=...",
    "custom_ops.Attention.forward": "self, q, k, v, save_kv_cache=True",
    "custom_ops.block_attention": "layer, qkv, positions, rotary, *, interleaved=False, q_norm=None, "
    "k_norm=None, eps=1e-5, norm_first=False, fused=True",
    "custom_ops.KVCache": "layers, blocks, *, block_size=64, dtype=torch.float32, kv_dtype=None, "
    "device='cpu'",
    "custom_ops.KVCache.allocate": "self, count",
    "custom_ops.KVCache.free": "self, blocks",
    "custom_ops.KVCache.block_bytes": "layers, *, block_size=..., dtype=...",
    "custom_ops.KVCache.tensors": "self, layer_id",
    "custom_ops.KVCache.scales": "self, layer_id",
    "custom_ops.KVCache.set_scales": "self, layer_id, *, key_scale, value_scale, key_zero=..., "
    "value_zero=...",
    "custom_ops.HostKVCache": "layers, blocks, *, block_size=64, dtype=torch.float32, device='cpu'",
    "custom_ops.Batch": "block_tables, cached, new, *, prefill=False",
    "custom_ops.default_backend": "cache",
    "custom_ops.TorchBackend": "cache",
    "custom_ops.TritonBackend": "cache",
    f"{BACKEND}.prepare": "self, batch",
    f"{BACKEND}.forward": "self, q, k, v, output, layer, batch, save_kv_cache",
    f"{BACKEND}.forward_block": "self, q, k, v, rope, output, layer, batch",
    f"{BACKEND}.graph_key": "self, batch",
    f"{BACKEND}.prepare_graph": "self, batch, padded_tokens",
    "custom_ops.DoubleSparsityBackend": "cache, channels, *, heavy_tokens=..., threshold=..., "
    "device_share=..., dense=...",
    "custom_ops.DoubleSparsityBackend.refresh": "self",
    "custom_ops.HotBuffers": "*, host_cache, device_cache, host_cache_locs, device_buffer_tokens, "
    "device_buffer_locs, scratch_locs, page_size=64",
    "custom_ops.HotBuffers.swap_speculative": f"self, {SWAP}",
    "custom_ops.HotBuffers.swap_decode": f"self, {SWAP}",
    "custom_ops.copy_misses": "host_cache, device_cache, miss_src, miss_dst, miss_count",
    "custom_ops.sample": "logits, temperature, top_k, top_p, seed, position, *, out=None",
    "custom_ops.route": "logits, top_k, *, renormalize=True",
    "custom_ops.Experts": "experts, hidden_size, intermediate_size, *, first_expert=0, "
    "routed_scaling_factor=1, scheme=..., group_size=..., static_input=..., device=..., dtype=...",
    "custom_ops.Experts.forward": "self, x, topk_weights, topk_ids",
    "custom_ops.QuantizedLinear": "in_features, out_features, bias=True, *, scheme, group_size=..., "
    "static_input=..., device=..., dtype=...",
    "custom_ops.QuantizedLinear.from_linear": "linear, scheme, *, group_size=...",
    f"{WEIGHT}.quantize_": "floats, /, start=0, *, expert=...",
    f"{WEIGHT}.fill_": "numbers, scales, offsets=None, start=0, *, expert=...",
    f"{WEIGHT}.dequantize": "",
}


def signature_of(name):
    owner = QuantizedLinear(64, 32, scheme="w8a8") if name.startswith(WEIGHT) else graphcomp
    return inspect.signature(operator.attrgetter(name)(owner))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_documented_call_still_fits(name):
    now, then = signature_of(name), inspect.signature(eval(f"lambda {SIGNATURES[name]}: None"))
    named = [each for each in then.parameters.values() if each.kind != each.VAR_KEYWORD]
    only_placed = [each.name for each in named if each.kind == each.POSITIONAL_ONLY]
    placed = [each.name for each in named if each.kind == each.POSITIONAL_OR_KEYWORD]
    keywords = {each.name: each for each in named if each.name not in only_placed}

    now.bind(*only_placed, **keywords)
    now.bind(*only_placed, **{key: each for key, each in keywords.items() if each.default is each.empty})
    by_position = now.bind_partial(*only_placed, *placed).arguments
    assert [by_position.get(key) for key in placed] == placed
    for key, each in keywords.items():
        if key in now.parameters and each.default not in (each.empty, ...):
            assert now.parameters[key].default == each.default, key


def test_the_attention_op_takes_the_documented_arguments():
    hidden = torch.zeros(1, 8, device="meta")[:, None]
    named = {"q": hidden, "k": hidden, "v": hidden, "output": hidden, "save_kv_cache": True, "layer_id": 0}
    assert torch.ops.graphcomp.unified_attention_with_output(**named) is None
    assert torch.ops.graphcomp.unified_attention_with_output(*named.values()) is None


def test_errors_and_warnings_have_one_base_each():
    assert issubclass(graphcomp.GraphcompError, Exception) and issubclass(graphcomp.GraphcompWarning, Warning)


def prints(x):
    print("here")
    return x


def test_results_have_the_documented_attributes(checkpoint):
    engine, quantized = Engine.from_pretrained(checkpoint, device="cpu", **EAGER), {"static_input": True}
    with torch.no_grad():
        report = graphcomp.explain(prints, (torch.ones(2),))
    (completion,), (token,) = engine.generate(["a"], max_new_tokens=1), engine.stream("a", max_new_tokens=1)
    attributes = [
        (report, "ok findings"),
        (report.findings[0], "kind file line code module cause fix"),
        (engine, "model device dtype max_length tokens_per_round"),
        (completion, "token_ids text logprobs finish_reason"),
        (token, "index token_id text logprob finish_reason"),
        (
            graphcomp.stats(graphcomp.compile(prints)),
            "traces retraces pieces compiled fused fusions cache_hits misses graphs replays fallbacks",
        ),
        (KVCache([Attention(0, 1, 1, 8)], 1), "free_blocks layers blocks block_size dtype kv_dtype device"),
        (Batch([[0]], [0], [1]), "tokens"),
        (Experts(1, 64, 64, scheme="w8a8", **quantized), "w13.input_scale w2.input_scale"),
        (QuantizedLinear(64, 32, scheme="w8a8", **quantized), "weight.input_scale"),
    ]
    for value, names in attributes:
        operator.attrgetter(*names.split())(value)
    assert {"body", "head", "decode"} <= engine.stats().keys()
    assert isinstance(completion, Completion) and isinstance(token, Token)


OPTIONS = {
    "dynamic": [{"input": 0}, {"input": {0: "tokens", 1: "width"}}],
    "split_ops": [["aten::cumsum"]],
    "compiler": ["inductor", "eager", None],
    "mode": ["auto", "full", "piecewise", "none"],
    "capture_sizes": [[1, 8], (4,)],
    "padding": ["auto", "assume", "never"],
    "passes": [[lambda module: module]],
    "cache_dir": ["cache"],
    **{name: [True, False] for name in ("fusion", "copy_outputs", "frozen", "strict")},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_compile_takes_a_documented_option(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for value in OPTIONS[name]:
        module = nn.Linear(2, 2)
        assert graphcomp.compile(module, **{name: value}) is module


@pytest.mark.parametrize("scheme", ["w8a16", "w8a8", "w4a8", "fp8"])
def test_layers_take_a_documented_scheme(scheme):
    linear = nn.Linear(128, 32)
    weight = QuantizedLinear.from_linear(linear, scheme).weight.dequantize()
    assert (weight - linear.weight).norm() < 0.1 * linear.weight.norm()
    assert Experts(1, 128, 128, scheme=scheme).w2.quantize_


# Those that name a file are in test_released_files.py.
ENGINE_KEYWORDS = [
    "dtype=torch.bfloat16, dummy_weights=True, max_length=64, cache_tokens=128, max_batch=2, prefill_chunk=8",
    "dtype='float32', attention='torch', prefix_cache=True, tensor_parallel=False, frozen=False",
    "quantize='w8a16', group_size=64, block_attention='spliced'",
    "quantize='w8a8', block_attention='fused'",
    "quantize='w4a8', kv_dtype='int8', kv_zero_points=True",
    "attention='double-sparsity', ds_heavy_token_num=4, ds_heavy_channel_num=2, ds_heavy_channel_type='k', "
    "ds_sparse_decode_threshold=4, kv_offload=True, kv_device_share=0.5",
    "draft=checkpoint, draft_steps=2, draft_width=2, draft_nodes=4, draft_threshold_single=1, "
    "draft_threshold_acc=1",
]


@pytest.mark.parametrize("keywords", ENGINE_KEYWORDS, ids=lambda keywords: keywords.partition(",")[0])
def test_the_engine_takes_documented_keywords(checkpoint, keywords):
    engine = Engine.from_pretrained(checkpoint, device="cpu", **EAGER, **eval(f"dict({keywords})"))
    settings = {"temperature": 0.5, "top_k": 8, "top_p": 0.9, "seed": 1, "stop": ["never"], "logprobs": True}
    tokens = engine.stream([[1, 2, 3, 4, 5]], max_new_tokens=3, ignore_eos=True, **settings)
    assert [token.finish_reason for token in tokens] == [None, None, "length"]


LOADING = "--device --dtype --dummy-weights"
ENGINE = f"""{LOADING} --max-length --cache-tokens --prefill-chunk --attention --prefix-cache --quantize
    --group-size --kv-dtype --kv-scales --kv-zero-points --block-attention --ds-heavy-token-num
    --ds-heavy-channel-num --ds-heavy-channel-type --ds-sparse-decode-threshold --ds-channel-config-path
    --kv-offload --kv-device-share --draft --draft-steps --draft-width --draft-nodes --draft-threshold-single
    --draft-threshold-acc"""
COMPILER = "--compiler=inductor|eager|none --mode=auto|full|piecewise|none --no-fusion"
SWEEP = "--batch-size=1 --input-len=1024 --output-len=16 --run-name --result-filename=result.jsonl"

# After `=` come a flag's default or its choices, which its help must show.
FLAGS = {
    "generate": f"""{ENGINE} {COMPILER} --max-new-tokens=256 --temperature=0 --top-k --top-p --seed --stop
        --raw""",
    "serve": f"""{ENGINE} {COMPILER} --max-batch --host=127.0.0.1 --port=30000 --api-key
        --served-model-name --max-requests=4096""",
    "calibrate": f"""{LOADING} --scales=kv-scales.safetensors --channels=channels.json --tokens=32768
        --zero-points""",
    "explain": "--model --json --html --inductor --dump",
    "cache list": "--cache-dir",
    "cache clear": "--cache-dir",
    "bench latency": f"""{ENGINE} {SWEEP} --mode=eager|compiled|piecewise|full|auto|unfused --plot --runs=3
        --correctness-test --cut-len=4""",
    "bench server-latency": f"{ENGINE} {COMPILER} {SWEEP} --max-batch --base-url --skip-warmup",
    "bench serving": """--backend=sglang|sglang-native|sglang-oai|vllm|lmdeploy --base-url --host=127.0.0.1
        --port --model --tokenizer --dataset-name=sharegpt|random --dataset-path --sharegpt-output-len
        --random-input-len=1024 --random-output-len=1024 --random-range-ratio=0 --num-prompts=1000 --seed=1
        --request-rate --max-concurrency --disable-stream --disable-ignore-eos --extra-request-body
        --output-file=result.jsonl""",
    "bench startup": "--dummy-weights --result-filename",
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_command_has_its_documented_flags(command, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "500")  # so that a flag and its help share a line
    shown = re.sub(r"\x1b\[[\d;]*m", "", command(*name.split(), "--help"))
    rows = [re.findall(r"\d+(?=\.0\])|[\w.-]+", row) for row in shown.splitlines()]
    for documented in FLAGS[name].split():
        flag, *values = re.split("[=|]", documented)
        assert any(flag in row[:2] and set(values) <= set(row) for row in rows), documented
