"""Bad input gets a GraphcompError that names the cause, and leaves the Engine usable."""

import json
import sys

import huggingface_hub
import pytest
import safetensors.torch
import torch

from graphcomp import GraphcompError
from tests.models import checkpoints


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([""], "Prompt 0 is empty"),
        ([[1], []], "Prompt 1 is empty"),
        ([[1] * 512], "512 tokens, and the limit is 511"),
        (["x" * 600], "600 tokens"),
        (["x" * 10**7], "10,000,000 characters"),
        ([[1, 264]], "vocabulary .* 0 to 263, got 264"),
        ([[-1]], "got -1"),
        ([[1.0]], "got 1.0"),
        ([[True]], "got True"),
        ([1, 2, 3], r"looks like \[\[1, 2, 3\]\]"),
        ([b"bytes"], "a string or a list of token ids"),
        (["\udcff"], "not valid Unicode"),
        (None, "prompts must be a list"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_prompt_is_refused(prompts, message, engine):
    for call in (engine.generate, engine.stream):
        with pytest.raises(GraphcompError, match=message):
            call(prompts)

    assert len(engine.generate(torch.tensor([[1, 2]]), max_new_tokens=2)[0].token_ids) == 2
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 0),
        ("max_new_tokens", 2.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_k", 0),
        ("top_p", 0),
        ("top_p", 1.5),
        ("seed", 2**64),
        ("stop", ""),
        ("stop", [264]),
        ("stop", [None]),
        ("stop", ["x"] * 2000),
        ("logprobs", 5),
        ("ignore_eos", "no"),
    ],
    ids=lambda value: repr(value)[:16],
)
def test_a_bad_setting_is_refused_by_name(name, value, engine):
    with pytest.raises(GraphcompError, match=name):
        engine.generate([[1]], **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "fastest"}, "mode must be one of"),
        ({"fuson": False}, "Did you mean 'fusion'"),
        ({"dynamic": {"x": 0}}, "Leave out dynamic"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"dtype": "int8"}, "dtype must be"),
        ({"dtype": torch.float64}, "dtype must be"),
        ({"attention": "flash"}, "attention must be"),
        ({"max_length": 513}, "max_length .* 2 to 512"),
        ({"max_length": 200, "cache_tokens": 100}, "cache_tokens .* from 200"),
        ({"max_batch": 0}, "max_batch"),
        ({"prefill_chunk": -1}, "prefill_chunk"),
        ({"cache_tokens": 2**39}, "GiB"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused(options, message, load):
    with pytest.raises(GraphcompError, match=message):
        load(**options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bloom"}, "model_type 'bloom' is not supported. graphcomp runs the causal LMs"),
        ({"model_type": "gpt2"}, "lacks the tensor"),
        ({"model_type": None}, "model_type must be"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config: quant_method 'hqq'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "factor must be a positive number, but it is missing"),
        ({"rope_parameters": None, "rope_theta": None}, "rope_theta must be a positive number"),
        ({"hidden_size": "128"}, "hidden_size must be a whole number"),
        ({"num_key_value_heads": 3}, "a divisor"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* 1 to 1,024"),
        ({"hidden_size": 2**22, "intermediate_size": 2**22}, "Too little memory on cpu"),
        ({"num_hidden_layers": 4}, "lacks model.layers.3"),
        ({"num_hidden_layers": 2}, "holds model.layers.2"),
        ({"intermediate_size": 96}, r"has shape \[128, 192\], but config.json implies \[128, 96\]"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_unsupported_or_mismatched_config_is_refused(changes, message, load, copy):
    checkpoints.edit_config(copy, **changes)

    with pytest.raises(GraphcompError, match=message):
        load(copy)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
)
@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_a_cut_file_is_refused(name, share, load, copy):
    content = (copy / name).read_bytes()
    (copy / name).write_bytes(content[: int(share * len(content))])

    with pytest.raises(GraphcompError, match=f"{name.split('.')[0]}.*again"):
        load(copy).generate(["text"])


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(name, load, copy):
    (copy / name).unlink()

    with pytest.raises(GraphcompError, match=name):
        load(copy).generate(["text"])


def test_shards_must_exist_and_lie_in_the_folder(load, tmp_path):
    index = checkpoints.write(tmp_path, shard_size="200KB") / "model.safetensors.index.json"
    shard = next(tmp_path.glob("model-00002*"))
    shard.unlink()
    with pytest.raises(GraphcompError, match=shard.name):
        load(tmp_path)

    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "../other.safetensors"}}))
    with pytest.raises(GraphcompError, match="in the same folder"):
        load(tmp_path)


def test_integer_weights_are_refused(load, copy):
    tensors = safetensors.torch.load((copy / "model.safetensors").read_bytes())
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    safetensors.torch.save_file(tensors, copy / "model.safetensors")

    with pytest.raises(GraphcompError, match=r"lm_head\.weight is stored as torch\.int8"):
        load(copy)


def test_an_unknown_model_is_refused(load, tiny, monkeypatch):
    def not_found(*args, **kwargs):
        raise OSError("404 Client Error.\n\nRepository Not Found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", not_found)

    with pytest.raises(GraphcompError, match=r"'nobody/nothing' is not a folder.*404"):
        load("nobody/nothing")
    with pytest.raises(GraphcompError, match="There is no folder"):
        load(tiny / "absent")
    with pytest.raises(GraphcompError, match="is a file"):
        load(tiny / "config.json")


@pytest.mark.parametrize("module", ["safetensors", "transformers"])
def test_a_missing_extra_is_named(module, load, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(GraphcompError, match=rf"{module}.*pip install 'graphcomp\[hf\]'"):
        load().generate(["text"])
