"""Files that release 0.1.0 wrote still open, and mean the same. Never make them again with later code.

All in files/ was made on a CPU by the code of commit 0071f55.

- `llama` is a random checkpoint from `tests.models.checkpoints.write`. The commands ran on a copy with
  that module's tokenizer.
- `kv-scales.safetensors` and `channels.json` are from `graphcomp calibrate llama TEXT --zero-points`, on the
  first 3,000 bytes of LICENSE. The tokens and log-probabilities below are what that commit made of them.
- `results/` has the lines of each `graphcomp bench` command, and of benchmarks/decode.py.
- The `.pt` files are from `torch.save`, with torch 2.11 and transformers 5.17, after calls. Each also holds
  an input and eager's result. The modules are those of saved_modules.py, with `dynamic={"x": 0}`,
  `compiler="eager"`, `mode="piecewise"`, `capture_sizes=(8,)` and `strict=True`; the decorated one has the
  last two from a `compile` of the instance. `optimized.pt` is a one-layer Llama, optimised with
  `compiler="eager"`, `mode="full"` and `strict=True`. `ops.pt` is a `WithOps`, compiled like the first,
  whose cache holds five tokens; its input and result are those of the next two. `quantised.pt` is a
  `Quantised`, compiled with `compiler="eager"`, with one token as its input. `engine-model.pt` is the
  `model` of an Engine on `llama`, with `quantize="w8a16"` and `compiler="eager"`.
"""

import copy
import json
import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import graphcomp
from graphcomp.custom_ops import Batch, KVCache, TorchBackend
from graphcomp.models import Engine

FILES = Path(__file__).parent / "files"
LLAMA = FILES / "llama"


def continuation(**keywords):
    engine = Engine.from_pretrained(LLAMA, device="cpu", compiler=None, mode="none", **keywords)
    return engine.generate([list(range(40, 72))], max_new_tokens=6, logprobs=True)[0]


def test_kv_scales_round_the_cache_as_they_did():
    """With no int8, or with scales made at load, the last is -4.22."""
    completion = continuation(kv_dtype="int8", kv_scales=FILES / "kv-scales.safetensors")
    assert completion.logprobs == pytest.approx(
        [-3.8397, -3.9215, -3.8768, -4.0872, -4.1837, -4.2416], abs=1e-3
    )


@pytest.mark.parametrize(
    ("ranking", "tokens"),
    [
        ("q", [193, 168, 227, 180, 33, 42]),
        ("k", [193, 153, 124, 227, 180, 63]),
        ("qk", [193, 153, 222, 124, 55, 231]),
    ],
)
def test_a_channel_file_selects_the_tokens_that_it_did(ranking, tokens):
    completion = continuation(
        attention="double-sparsity",
        ds_channel_config_path=FILES / "channels.json",
        ds_heavy_channel_type=ranking,
        ds_heavy_channel_num=2,
        ds_heavy_token_num=4,
        ds_sparse_decode_threshold=8,
    )
    assert completion.token_ids == tokens


@pytest.mark.parametrize("name", ["instance", "decorated", "method"])
def test_a_saved_module_is_still_compiled_with_its_options(name):
    saved = torch.load(FILES / f"{name}.pt", weights_only=False)
    compiled, x, y = saved["compiled"], saved["x"], saved["y"]
    with torch.no_grad():
        for tokens in (3, 5, 7):
            torch.testing.assert_close(compiled(x[:tokens]), y[:tokens])

    stats = graphcomp.stats(compiled)
    assert (stats.graphs, stats.fallbacks) == (1, 0) and stats.replays  # all in the one bucket
    with pytest.raises(graphcomp.GraphcompError, match="radient"):  # strict
        compiled(x)


@torch.no_grad()
def test_a_shallow_copy_of_a_saved_module_runs_itself():
    saved = torch.load(FILES / "instance.pt", weights_only=False)
    twin = copy.copy(saved["compiled"])
    vars(twin)["after"] = torch.zeros_like

    assert not twin(saved["x"]).any()


@torch.no_grad()
def test_a_saved_module_of_our_ops_goes_on_from_its_cache():
    saved = torch.load(FILES / "ops.pt", weights_only=False)
    model, x, y = saved["compiled"], saved["x"], saved["y"]
    for step in (0, 1, 1):  # the third call replays
        with graphcomp.forward_context(batch=Batch([[0, 1]], [5 + step], [1]), attention=model.backend):
            torch.testing.assert_close(model(x[step, None]), y[step, None])

    assert graphcomp.stats(model).replays and not graphcomp.stats(model).fallbacks
    assert (model.attention.scale, model.attention.window, model.attention.logit_cap) == (0.5, 4, 2.0)
    assert model.cache.free_blocks == 0 and model.backend.cache is model.cache
    assert all(each is getattr(graphcomp.custom_ops, each.__name__) for each in model.others)


def test_saved_quantised_layers_round_as_they_did():
    saved = torch.load(FILES / "quantised.pt", weights_only=False)

    for model in (saved["compiled"], pickle.loads(pickle.dumps(saved["compiled"]))):
        torch.testing.assert_close(model(saved["x"]), saved["y"])
        assert model.experts.scheme == model.linears[0].weight.scheme == "fp8a8"


def test_a_saved_model_of_the_engine_gives_its_logits():
    saved = torch.load(FILES / "engine-model.pt", weights_only=False)
    model, ids = saved["model"], saved["ids"]
    backend = TorchBackend(KVCache(model, 1))

    with graphcomp.forward_context(batch=Batch([[0]], [0], [len(ids)]), attention=backend):
        torch.testing.assert_close(model.head(model.body(ids, torch.arange(len(ids)))), saved["logits"])
    assert not graphcomp.stats(model.body).fallbacks


def test_an_old_module_is_found_by_a_process_that_has_imported_nothing():
    load = "import pickle; pickle.loads(b'cgraphcomp.custom_ops._sparse.offload\\nHostKVCache\\n.')"
    subprocess.run([sys.executable, "-c", load], cwd=FILES.parents[2], check=True)


@torch.no_grad()
def test_a_saved_transformers_model_is_still_optimised_with_its_options():
    saved = torch.load(FILES / "optimized.pt", weights_only=False)
    model, prompt, tokens = saved["model"], saved["prompt"], saved["tokens"]
    # Later versions of transformers need attributes that 5.17 did not save, with or without graphcomp.
    for old, new in zip(model.modules(), type(model)(model.config).modules(), strict=True):
        vars(old).update(vars(new) | vars(old))

    assert torch.equal(model.generate(prompt, max_new_tokens=8), tokens)
    assert graphcomp.stats(model).replays and not graphcomp.stats(model).fallbacks
    with pytest.raises(graphcomp.GraphcompError, match="training"):  # strict
        model.train()(prompt)
    graphcomp.hf.restore(model)
    model(prompt)
    assert torch.equal(model.eval().generate(prompt, max_new_tokens=8), tokens)


# The arguments that made a line, and the fields that they alone decide.
BENCHMARKS = {
    "latency": (
        "{llama} --device cpu --mode eager --input-len 8 --output-len 4 --runs 1 --result-filename",
        "run_name mode dtype batch_size input_len output_len",
    ),
    "server-latency": (
        "--base-url {server} --input-len 8 --output-len 4 --skip-warmup --result-filename",
        "run_name batch_size input_len output_len",
    ),
    "serving": (
        "--base-url {server} --tokenizer {checkpoint} --num-prompts 2 --random-input-len 8 "
        "--random-output-len 16 --random-range-ratio 1 --output-file",
        "backend dataset_name request_rate max_concurrency completed failed total_input_tokens "
        "total_output_tokens",
    ),
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_adds_a_line_like_the_old_one(name, command, checkpoint, request, monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    arguments, decided = BENCHMARKS[name]
    places = {"llama": LLAMA, "checkpoint": checkpoint}
    if "{server}" in arguments:
        places["server"] = request.getfixturevalue("server")
    original = FILES / "results" / f"{name}.jsonl"
    results = shutil.copy(original, tmp_path)
    command("bench", name, *(word.format(**places) for word in arguments.split()), results)

    old, new = map(json.loads, Path(results).read_text().splitlines())
    assert old == json.loads(original.read_text()) and old.keys() <= new.keys()
    for field in ["version", *decided.split()]:
        assert new[field] == old[field], field


def test_the_decode_plot_finds_its_lines_among_all_kinds(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    results, image = tmp_path / "result.jsonl", tmp_path / "decode.svg"
    results.write_text("".join(path.read_text() for path in sorted(FILES.glob("results/*.jsonl"))))
    monkeypatch.setattr(sys, "argv", ["plot_decode.py", str(results), str(image)])
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "plot_decode.py"), run_name="__main__")

    step = json.loads((FILES / "results" / "decode.jsonl").read_text())["generate_step_latency"]
    assert f"<!-- {1e3 * step:.2f} -->" in image.read_text()  # matplotlib notes each label beside its shapes
