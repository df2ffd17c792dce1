"""Quantised weights, from `quantize=` and from checkpoints, give what their numbers stand for."""

import fnmatch
import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch

from graphcomp import GraphcompError, GraphcompWarning
from graphcomp._cli.bench import measure
from graphcomp.custom_ops._quantized import formats
from graphcomp.models._architectures.shard import Shard
from graphcomp.models._engine import memory
from graphcomp.models._loading import checkpoint
from graphcomp.models._loading.config import read_config
from graphcomp.models._loading.quantization import WeightOptions
from tests.models import checkpoints, quantised
from tests.models.quantised import assert_same_scores, assert_same_weights, compress, group, separated

CPU = torch.device("cpu")
PER_ROW = {"strategy": "channel", "group_size": None}
COMPRESSED = {  # the scheme that we run, the library's preset, and changes to it
    "w8a8": ("w8a8", "W8A8", {}),
    "w8a16-groups": ("w8a16", "W8A16", {}),
    "w8a16-groups-zero-points": ("w8a16", "W8A16", {"symmetric": False, "group_size": 64}),
    "w8a16-rows": ("w8a16", "W8A16", PER_ROW),
    "w8a16-rows-zero-points": ("w8a16", "W8A16", {"symmetric": False, **PER_ROW}),
    "w8a16-unpacked": ("w8a16", "W8A16", {"symmetric": False, "format": "int-quantized", **PER_ROW}),
    "w4a8": ("w4a8", "W4A8", {}),
    "w4a8-fp8": ("w4a8", "W4AFP8", {}),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {
        family: checkpoints.write(tmp_path_factory.mktemp(family), family, **settings)
        for family, settings in quantised.FAMILIES.items()
    }


@pytest.fixture(scope="module")
def written(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("w4a8")
    compress(separated(sources["Llama"]), folder, group("W4A8"))
    return folder


@pytest.fixture
def w4a8(written, tmp_path):
    return shutil.copytree(written, tmp_path / "copy")


def held(engine):
    """The scheme of each quantised weight, by its path within the layers."""
    return {
        path.removeprefix("body.layers.").removesuffix(".weight"): module.scheme
        for path, module in engine.model.named_modules()
        if hasattr(module, "packed")
    }


def shard(folder, rank, ranks=2, **options):
    config = read_config(folder).sharded(Shard(rank, ranks, "unused"))
    return checkpoint.build(WeightOptions(**options).applied(config, folder, CPU))


@pytest.mark.parametrize("family", quantised.FAMILIES)
@pytest.mark.parametrize(("scheme", "error"), [("w8a8", 0.01), ("w8a16", 0.01), ("w4a8", 0.12)])
def test_quantize_rounds_the_layers_and_runs_them(family, scheme, error, sources, load):
    engine, model = load(sources[family], quantize=scheme), separated(sources[family])

    for ours, theirs in quantised.pairs(engine.model, model):
        original = torch.cat([each.weight for each in theirs])
        assert 0 < (ours - original).norm() < error * original.norm()
    assert set(held(engine).values()) == {scheme} and len(held(engine)) == 8
    rounded = quantised.with_weights_of(engine, sources[family])
    assert_same_scores(engine.score, quantised.round_activations(rounded, scheme))


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a8"])
def test_dummy_weights_are_the_floating_ones_rounded(scheme, sources, load):
    plain, rounded = (
        load(sources["Qwen3Moe"], dummy_weights=True, quantize=each).model for each in (None, scheme)
    )

    for name, weight in plain.named_parameters():
        owner, _, kind = name.rpartition(".")
        ours = getattr(rounded.get_submodule(owner), kind)
        if isinstance(ours, torch.Tensor):
            assert torch.equal(ours, weight)
        else:
            assert (ours.dequantize() - weight).norm() < 0.12 * weight.norm()


@pytest.mark.parametrize(
    ("family", "name"),
    [("Qwen3Moe", name) for name in COMPRESSED]
    + [(family, name) for family in ("Llama", "Mixtral") for name in ("w8a8", "w8a16-groups", "w4a8")],
)
def test_a_compressed_tensors_checkpoint(family, name, sources, load, tmp_path):
    scheme, preset, changes = COMPRESSED[name]
    model = compress(separated(sources[family]), tmp_path, group(preset, **changes))

    engine = load(tmp_path)

    assert set(held(engine).values()) == {scheme} and len(held(engine)) == 8
    assert_same_weights(engine, model)
    assert_same_scores(engine.score, quantised.round_activations(model, scheme))


def test_targets_and_ignore_choose_each_module_s_scheme(sources, load, tmp_path):
    groups = [group("W8A8"), group("W4A8", "re:.*(gate|up)_proj$"), group("W8A16", "re:.*o_proj")]
    groups.append(group("W8A8", "model.layers.1.self_attn.o_proj"))
    ignore = ["lm_head", r"re:model\.layers\.0\..*down"]
    model = compress(separated(sources["Llama"]), tmp_path, *groups, ignore=ignore)
    expected = {"0.qkv": "w8a8", "0.output": "w8a16", "0.gate_up": "w4a8"}
    expected |= {"1.qkv": "w8a8", "1.output": "w8a8", "1.gate_up": "w4a8", "1.down": "w8a8"}

    assert_same_weights(load(tmp_path), model)
    assert held(load(tmp_path)) == held(load(tmp_path, dummy_weights=True)) == expected

    # The library writes its own list of names, but people also write the expressions that they gave it.
    declared = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    checkpoints.edit_config(tmp_path, quantization_config=declared | {"ignore": ignore})
    assert held(load(tmp_path)) == held(load(tmp_path, dummy_weights=True)) == expected


def test_stacked_experts_that_the_library_skips_stay_floating(sources, load, tmp_path):
    model = compress(checkpoints.reference(sources["Mixtral"]), tmp_path, group("W8A16"))

    engine = load(tmp_path)

    assert set(held(engine)) == {"0.qkv", "0.output", "1.qkv", "1.output"}
    assert_same_scores(engine.score, model)


def test_a_quantised_head_and_embedding_are_held_floating(sources, load, tmp_path):
    model = compress(separated(sources["Llama"]), tmp_path, group("W8A16", "Linear", "Embedding"), ignore=())

    engine = load(tmp_path)

    assert torch.equal(engine.model.head.output.weight, model.lm_head.weight)
    assert torch.equal(engine.model.body.embedding.weight, model.model.embed_tokens.weight)


def test_parts_of_one_product_that_differ_are_held_floating(sources, load, tmp_path):
    ignore = ["lm_head", "model.layers.0.self_attn.k_proj"]
    model = compress(separated(sources["Llama"]), tmp_path, group("W8A16", symmetric=False), ignore=ignore)

    with pytest.warns(GraphcompWarning, match="k_proj are quantised differently"):
        engine = load(tmp_path)

    assert "0.qkv" not in held(engine) and "1.qkv" in held(engine)
    assert_same_weights(engine, model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("Qwen3Moe", {}), ("Qwen3Moe", {"beside": True}), ("Mixtral", {"static": False}), ("Llama", {})],
    ids=str,
)
def test_a_w4afp8_checkpoint(family, settings, sources, load, tmp_path):
    model = quantised.write_w4afp8(sources[family], tmp_path, **settings)

    engine = load(tmp_path)

    assert len(held(engine)) == 8
    assert all(scheme == ("w4a8" if "experts" in path else "fp8a8") for path, scheme in held(engine).items())
    assert_same_weights(engine, model)
    assert_same_scores(engine.score, model)


def test_w4afp8_may_leave_modules_floating(sources, load, tmp_path):
    declared = {"quant_method": "w4afp8", "ignored_layers": ["*.self_attn", "model.layers.0.mlp.down_proj"]}
    shutil.copy(sources["Qwen3Moe"] / "config.json", tmp_path)
    checkpoints.edit_config(tmp_path, quantization_config=declared)

    engine = load(tmp_path, dummy_weights=True)

    assert held(engine) == {"0.gate_up": "fp8a8", "1.experts.w13": "w4a8", "1.experts.w2": "w4a8"}


def test_the_hub_supplies_the_declaration_and_a_file_of_scales(sources, load, tmp_path, monkeypatch):
    remote, local = tmp_path / "remote", tmp_path / "local"
    model = quantised.write_w4afp8(sources["Mixtral"], remote, beside=True)
    tensors = safetensors.torch.load((remote / "model.safetensors").read_bytes())
    (remote / "model.safetensors").unlink()
    files = {
        name: "scales.safetensors" if "input_scale" in name else "model-1.safetensors" for name in tensors
    }
    for file in set(files.values()):
        safetensors.torch.save_file(
            {name: tensors[name] for name in files if files[name] == file}, remote / file
        )
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    def download(name, allow_patterns, tqdm_class):
        local.mkdir(exist_ok=True)
        for path in remote.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, local)
        return local

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)

    assert_same_scores(load("someone/model").score, model)


def test_fp8_blocks_may_be_ragged(tiny, load, tmp_path):
    model = quantised.write_w4afp8(tiny, tmp_path)  # 192 channels are one block and a half

    assert_same_weights(load(tmp_path), model)


def test_quantised_layers_trace_once_and_replay(sources, load, tmp_path):
    quantised.write_w4afp8(sources["Qwen3Moe"], tmp_path)
    prompts, settings = checkpoints.prompts(5, 2, 3), {"max_new_tokens": 6, "ignore_eos": True}
    engine = load(tmp_path, compiler="eager", mode="full", strict=True)

    tokens = checkpoints.token_ids(engine.generate(prompts, **settings))

    assert tokens == checkpoints.token_ids(load(tmp_path).generate(prompts, **settings))
    assert engine.stats()["body"].traces == 1 and engine.stats()["decode"].replays > 0


def test_ranks_hold_their_shares_of_a_checkpoint_s_numbers(sources, load, tmp_path):
    compress(separated(sources["Qwen3Moe"]), tmp_path, group("W8A16", symmetric=False))
    ranks = [shard(tmp_path, rank) for rank in range(2)]
    for model in ranks:
        checkpoint.materialise(model, CPU, torch.float32, 8)
        checkpoint.load(model, tmp_path)
    whole = load(tmp_path).model

    # Each rank has half of the output's only group, and one or two of the three experts.
    for path, dim in {
        "0.output.weight": 1,
        "0.down.weight": 1,
        "1.experts.w13": 0,
        "1.experts.w2": 0,
    }.items():
        *shares, expected = (each.body.layers.get_submodule(path).dequantize() for each in (*ranks, whole))
        assert torch.equal(torch.cat(shares, dim), expected)


def test_a_cut_between_ranks_that_splits_a_group_is_refused(sources, tiny):
    with pytest.raises(
        GraphcompError, match=r"a rank's 64 of the 128 input channels of .*o_proj.*group_size=64"
    ):
        shard(sources["Mixtral"], 0, quantize="w4a8")
    with pytest.raises(GraphcompError, match=r"a rank's 96 of the 192 .*fewer ranks"):
        shard(tiny, 0, quantize="w4a8", group_size=64)


def test_memory_is_planned_for_the_bytes_that_are_held(sources, load, monkeypatch):
    def size(model):
        return sum(tensor.nbytes for tensor in model.state_dict().values())

    plain, engine = (load(sources["Mixtral"], quantize=each) for each in (None, "w4a8"))
    cache = 64 * engine.model.config.kv_bytes(torch.float32)
    assert size(engine.model) < size(plain.model) / 4

    monkeypatch.setattr(memory, "available", lambda device: size(engine.model) + cache)
    load(sources["Mixtral"], quantize="w4a8", cache_tokens=64)
    monkeypatch.setattr(memory, "available", lambda device: size(engine.model) + cache - 1)
    with pytest.raises(GraphcompError, match="Too little memory"):
        load(sources["Mixtral"], quantize="w4a8", cache_tokens=64)


def test_the_floor_counts_quantised_bytes_and_the_chosen_experts(sources, load):
    engine = load(sources["Mixtral"], quantize="w8a8")
    state = engine.model.state_dict()
    everything = sum(tensor.nbytes for name, tensor in state.items() if "embedding" not in name)
    experts = sum(tensor.nbytes for name, tensor in state.items() if "experts" in name)

    assert measure.step_bytes(engine.model.config, torch.float32, 1, 0) == everything - experts // 3
    assert measure.step_bytes(engine.model.config, torch.float32, 100, 0) == everything


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "nvfp4"}, "quantize must be one of w8a8, .*, got 'nvfp4'"),
        ({"quantize": True}, "got True"),
        (
            {"quantize": "w4a8"},
            r"w4a8, 128, does not divide the 192 input channels of .*down_proj.*group_size=64",
        ),
        ({"quantize": "w4a8", "group_size": 48}, "group_size must be 128 or 64, got 48"),
        ({"quantize": "w8a8", "group_size": 64}, "group_size needs quantize to be w8a16 or w4a8"),
        ({"group_size": 64}, "group_size needs"),
    ],
    ids=str,
)
def test_a_bad_quantize_option_is_refused(options, message, load):
    with pytest.raises(GraphcompError, match=message):
        load(**options)


def test_a_quantised_checkpoint_is_not_quantised_again(written, load):
    assert held(load(written, quantize="w4a8")) == held(load(written))
    with pytest.raises(GraphcompError, match=r"quantised already \(w4a8 in groups of 128\)"):
        load(written, quantize="w8a8")


def test_a_gpu_without_fp8_is_refused(written, sources, monkeypatch):
    monkeypatch.setattr(formats, "has_kernels", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    gpu, plain = torch.device("cuda", 0), read_config(sources["Llama"])

    WeightOptions(quantize="w8a8").applied(plain, None, gpu)
    for config, options in ((plain, WeightOptions(quantize="w4a8")), (read_config(written), WeightOptions())):
        with pytest.raises(GraphcompError, match="w4a8 needs FP8, which A100"):
            options.applied(config, written, gpu)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("quant_method", "hqq", "quant_method 'hqq' is not supported"),
        ("quant_method", None, "quant_method must be one of awq, compressed-tensors"),
        ("kv_cache_scheme", {"num_bits": 8}, "kv_cache_scheme"),
        ("transform_config", {"config_groups": {}}, "transform_config"),
        ("sparsity_config", {"format": "sparse-24-bitmask"}, "sparse-24-bitmask"),
        ("config_groups", {}, "config_groups must be"),
        ("ignore", "lm_head", "ignore must be a list of strings"),
        ("ignore", ["re:("], "no regular expression"),
        ("ignore", ["re:.*"], "holds model.layers.0.*describes no place"),
        ("group format", "marlin-24", "'marlin-24' is not supported"),
        ("group output_activations", {"num_bits": 8}, "output_activations"),
        ("group weights num_bits", 3, "W3A8 is not supported"),
        ("group weights type", "float", "format 'pack-quantized' is not supported"),
        ("group weights strategy", "block", "strategy 'block' is not supported"),
        ("group weights group_size", 96, "group_size 96 is not supported"),
        ("group weights group_size", 128.0, "group_size must be a whole number"),
        ("group weights group_size", 64, r"weight_scale has shape \[\d+, \d\], but"),
        ("group weights symmetric", False, "symmetric False is not supported"),
        ("group weights actorder", "group", "lacks .*weight_g_idx"),
        ("group input_activations dynamic", False, "dynamic False is not supported"),
        ("group input_activations num_bits", 4, "num_bits 4 is not supported"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_an_unknown_scheme_is_refused_by_name(path, value, message, w4a8, load):
    declared = section = json.loads((w4a8 / "config.json").read_text())["quantization_config"]
    *keys, last = path.replace("group ", "config_groups group_0 ").split()
    for key in keys:
        section = section[key]
    section[last] = value
    checkpoints.edit_config(w4a8, quantization_config=declared)

    with pytest.raises(GraphcompError, match=message):
        load(w4a8)


def test_a_checkpoint_s_group_size_must_divide(w4a8, load):
    checkpoints.edit_config(w4a8, intermediate_size=160)

    with pytest.raises(GraphcompError, match="128, does not divide the 160 input channels"):
        load(w4a8)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_algo": "NVFP4"}, "quant_algo 'NVFP4' is not supported"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "NVFP4"}}}, "NVFP4 in x"),
    ],
)
def test_nvfp4_is_refused(declared, message, copy, load):
    (copy / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))

    with pytest.raises(GraphcompError, match=message):
        load(copy)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("1.w2.input_scale", None, r"lacks .*experts\.1\..*input_scale"),
        ("1.up_proj.weight_scale_inv", None, r"lacks .*experts\.1\.up_proj\.weight_scale_inv"),
        ("1.up_proj.weight_scale_inv", lambda scales: scales / 0, "holds a NaN or an infinity"),
        ("1.up_proj.weight", lambda numbers: numbers.int(), r"is stored as torch\.int32"),
    ],
)
def test_damaged_quantised_tensors_are_refused(name, change, message, sources, load, tmp_path):
    quantised.write_w4afp8(sources["Qwen3Moe"], tmp_path)
    tensors = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    tensor = tensors.pop(name := f"model.layers.1.mlp.experts.{name}")
    safetensors.torch.save_file(
        tensors | ({name: change(tensor)} if change else {}), tmp_path / "model.safetensors"
    )

    with pytest.raises(GraphcompError, match=message):
        load(tmp_path)
