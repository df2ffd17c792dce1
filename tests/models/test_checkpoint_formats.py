"""Each format that people download gives its dequantised twin's tokens, in the Engine and in transformers."""

import copy
import json
import pickle

import pytest
import torch

import graphcomp.hf
from graphcomp import GraphcompError, GraphcompWarning
from graphcomp.custom_ops import QuantizedLinear
from graphcomp.models import Engine
from graphcomp.models._architectures.shard import Shard
from graphcomp.models._loading import checkpoint, plan
from graphcomp.models._loading.config import read_config
from graphcomp.models._loading.quantization import WeightOptions
from tests.models import checkpoints, quantised, writers
from tests.models.quantised import compress, group, separated
from tests.models.writers import awq, fp8, gptq

CPU = {"device": "cpu", **checkpoints.EAGER}
(PROMPT,) = checkpoints.prompts(5)
BLOCKS = {"weight_block_size": [128, 128]}
SMALL = {"num_hidden_layers": 1, "intermediate_size": 256}
EXPERTS = {"num_experts_per_tok": 2, **SMALL}
FAMILIES = {
    "Llama": {"attention_bias": True, **SMALL},
    "Qwen3Moe": {"num_experts": 3, "moe_intermediate_size": 128, **EXPERTS},
    "Mixtral": {"num_local_experts": 3, **EXPERTS},
    # Our own decoder runs none of these.
    "Gemma2": {"attn_logit_softcapping": None, **SMALL},
    "Qwen2Moe": {
        "num_experts": 3,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        **EXPERTS,
    },
    "GptOss": {"num_local_experts": 3, **EXPERTS, "intermediate_size": 64},
    "GPT2": {"num_hidden_layers": 1},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folders = {}

    def source(family):
        if family not in folders:
            folders[family] = checkpoints.write(tmp_path_factory.mktemp(family), family, **FAMILIES[family])
        return folders[family]

    return source


def engine_of(folder, **options):
    return Engine.from_pretrained(folder, cache_tokens=128, **CPU | options)


def model_of(folder, **options):
    return graphcomp.hf.from_pretrained(folder, **CPU | options)


LOADERS = pytest.mark.parametrize("loader", [engine_of, model_of])


def schemes(model):
    return [each.scheme for each in model.modules() if hasattr(each, "packed")]


def generate(model):
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=4, do_sample=False)[
        0, len(PROMPT) :
    ].tolist()


def assert_twins(folder, twin, **options):
    """Gives the schemes in which the weights are held."""
    engine, model = engine_of(folder, **options), model_of(folder, **options)
    tokens, _ = checkpoints.greedy(twin, PROMPT, 4)
    scores = quantised.scores(twin, PROMPT)

    assert checkpoints.token_ids(engine.generate([PROMPT], max_new_tokens=4)) == [tokens]
    assert generate(model) == tokens
    torch.testing.assert_close(torch.tensor(engine.score(PROMPT)), scores, atol=1e-3, rtol=0)
    torch.testing.assert_close(quantised.scores(model, PROMPT), scores, atol=1e-3, rtol=0)
    assert set(schemes(engine.model)) == set(schemes(model))
    return schemes(model)


@pytest.mark.parametrize(
    ("family", "packer", "settings", "scheme"),
    [
        ("Llama", awq, {}, "w4a16"),
        ("Qwen3Moe", awq, {"group_size": -1}, "w4a16"),
        ("Qwen2Moe", awq, {"group_size": 64, "declared": {"version": "GEMM"}}, "w4a16"),
        ("Llama", gptq, {"group_size": 32, "desc_act": True}, "w4a16"),
        ("Llama", gptq, {"group_size": -1, "sym": True}, "w4a16"),
        ("Llama", gptq, {"bits": 8, "group_size": 32, "desc_act": True}, "w8a16"),
        ("Gemma2", gptq, {"bits": 8, "checkpoint_format": "gptq_v2"}, "w8a16"),
        ("Qwen3Moe", gptq, {"checkpoint_format": "gptq_v2"}, "w4a16"),
        ("Llama", fp8, {"activation_scheme": "static"}, "fp8"),
        ("Qwen3Moe", fp8, BLOCKS, "fp8"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_awq_gptq_and_fp8(family, packer, settings, scheme, source, tmp_path):
    twin = writers.write(separated(source(family)), tmp_path, packer, **settings)

    assert assert_twins(tmp_path, twin) == [scheme] * {"Qwen3Moe": 6, "Qwen2Moe": 9}.get(family, 7)


@pytest.mark.parametrize(
    ("family", "preset", "changes", "scheme"),
    [
        ("Llama", "W4A16", {}, "w4a16"),
        ("Qwen3Moe", "W4A16_ASYM", {"group_size": 32}, "w4a16"),
        ("Llama", "FP8", {}, "fp8"),
        ("Qwen3Moe", "FP8_DYNAMIC", {}, "fp8"),
        ("Gemma2", "FP8_BLOCK", {}, "fp8"),
        ("Qwen3Moe", "NVFP4", {}, "nvfp4"),
        ("Llama", "MXFP4A16", {}, "mxfp4"),
    ],
    ids=str,
)
def test_compressed_tensors(family, preset, changes, scheme, source, tmp_path):
    twin = compress(separated(source(family)), tmp_path, group(preset, **changes))

    assert set(assert_twins(tmp_path, twin)) == {scheme}


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_fp8_blocks_may_be_ragged_both_ways(scale_fmt, tiny, tmp_path):
    twin = writers.write(separated(tiny), tmp_path, fp8, **BLOCKS, scale_fmt=scale_fmt)  # 192 channels

    assert set(assert_twins(tmp_path, twin)) == {"fp8"}


def test_mixtral_s_own_names(source, tmp_path):
    twin = writers.write(
        separated(source("Mixtral")), tmp_path, awq, declared={"modules_to_not_convert": ["gate"]}
    )

    def rename(tensors):
        words = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
        for name in list(tensors):
            tensors[".".join(words.get(word, word) for word in name.split("."))] = tensors.pop(name)

    writers.edit_tensors(tmp_path, rename)

    assert assert_twins(tmp_path, twin) == ["w4a16"] * 6


def test_compressed_tensors_with_reordered_channels(source, tmp_path):
    """The library no longer writes these, so its files are reordered here."""
    twin = compress(separated(source("Llama")), tmp_path, group("W4A16", group_size=32), shard_size="1GB")

    def reorder(tensors):
        for name, module in quantised.projections(twin).items():
            scales, columns = tensors[f"{name}.weight_scale"], torch.arange(module.in_features)
            tensors[f"{name}.weight_g_idx"] = index = (columns % scales.shape[1]).int()
            module.weight.data *= scales[:, index] / scales[:, columns // 32]

    writers.edit_tensors(tmp_path, reorder)
    declared = writers.declaration(tmp_path)
    declared["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    checkpoints.edit_config(tmp_path, quantization_config=declared)

    assert assert_twins(tmp_path, twin) == ["w4a16"] * 7


def test_mxfp4_experts(source, tmp_path):
    twin = writers.write_mxfp4(checkpoints.reference(source("GptOss")), tmp_path)

    assert assert_twins(tmp_path, twin) == ["mxfp4"] * 2
    assert schemes(engine_of(tmp_path, dummy_weights=True).model) == ["mxfp4"] * 2


def test_a_quantised_model_traces_once_and_replays(source, tmp_path):
    twin = writers.write_mxfp4(checkpoints.reference(source("GptOss")), tmp_path)
    engine = engine_of(tmp_path, compiler="eager", mode="full", strict=True)

    (completion,) = engine.generate([PROMPT], max_new_tokens=6)

    assert completion.token_ids == checkpoints.greedy(twin, PROMPT, 6)[0]
    assert engine.stats()["body"].traces == 1 and engine.stats()["decode"].replays > 0


@pytest.mark.parametrize(
    ("family", "scheme", "count"), [("Qwen2Moe", "w4a16", 9), ("GptOss", "fp8", 6), ("GPT2", "w8a16", 4)]
)
def test_quantize_rounds_any_family_s_layers(family, scheme, count, source):
    options = {"quantize": scheme, "group_size": 64}
    model, twin = model_of(source(family), **options), checkpoints.reference(source(family))
    for name, weight in twin.named_parameters():
        owner, _, end = name.rpartition(".")
        if hasattr(ours := getattr(model.get_submodule(owner), end), "packed"):
            is_transposed = family == "GPT2" or (family == "GptOss" and weight.dim() == 3)
            rounded = ours.dequantize().mT if is_transposed else ours.dequantize()
            assert 0 < (rounded - weight).norm() < 0.12 * weight.norm()
            weight.data = rounded.contiguous()

    assert assert_twins(source(family), twin, **options) == [scheme] * count


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_the_default_groups_shrink_to_divide_a_layer(family, tmp_path):
    checkpoints.write(tmp_path, family, **FAMILIES[family] | {"intermediate_size": 192})
    model = engine_of(tmp_path, quantize="w4a16").model

    sizes = {(each.shape[1], each.group_size) for each in model.modules() if hasattr(each, "packed")}
    assert (192, 64) in sizes and (128, 128) in sizes
    with pytest.raises(GraphcompError, match="Pass group_size=64"):
        engine_of(tmp_path, quantize="w4a16", group_size=128)


@pytest.mark.parametrize("family", ["GptOss", "Gemma2", "GPT2"])
def test_random_weights_are_the_same_each_time(family, source):
    first, second = (engine_of(source(family), dummy_weights=True, quantize="w8a16") for _ in range(2))

    assert len(set(first.score(PROMPT))) > 1 and first.score(PROMPT) == second.score(PROMPT)
    assert set(schemes(first.model)) == {"w8a16"}


def test_awq_s_scaled_activations_are_refused(tmp_path):
    source = checkpoints.write(tmp_path / "source", "Starcoder2", **SMALL)
    writers.write(checkpoints.reference(source), tmp_path, awq)
    writers.edit_tensors(tmp_path, lambda t: t.update({"model.layers.0.mlp.act.scales": torch.rand(256)}))

    with pytest.raises(GraphcompError, match=r"act\.scales scales an activation"):
        model_of(tmp_path)


def test_transformers_never_holds_the_floating_weights(source, tmp_path, monkeypatch):
    writers.write(separated(source("Qwen3Moe")), tmp_path, awq)
    quantize, sizes = plan.Plan.quantize, []

    def spy(self, model):
        sizes.extend(w.untyped_storage().nbytes() for name, w in model.named_parameters() if "_proj" in name)
        quantize(self, model)

    monkeypatch.setattr(plan.Plan, "quantize", spy)

    assert isinstance(model_of(tmp_path).model.layers[0].self_attn.q_proj, QuantizedLinear)
    assert sizes == [4] * 6


def test_a_multimodal_checkpoint_s_old_names_and_its_quantised_tower(tmp_path):
    import transformers

    sizes = {"hidden_size": 128, "num_attention_heads": 2, **SMALL}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=264, **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=14, patch_size=14, **sizes),
    )
    twin = writers.write(transformers.LlavaForConditionalGeneration(config).eval(), tmp_path, awq)

    def rename(tensors):
        for name in list(tensors):
            old = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
            tensors[old.replace("lm_head", "language_model.lm_head")] = tensors.pop(name)

    writers.edit_tensors(tmp_path, rename)

    assert assert_twins(tmp_path, twin) == ["w4a16"] * 7
    torch.testing.assert_close(
        model_of(tmp_path).model.vision_tower.state_dict(), twin.model.vision_tower.state_dict()
    )


@pytest.mark.parametrize(
    ("packer", "file", "declared"),
    [
        (gptq, "quantize_config.json", {"bits": 4, "group_size": 64}),
        (awq, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_the_declaration_may_be_in_a_file_of_its_own(packer, file, declared, source, tmp_path):
    twin = writers.write(separated(source("Llama")), tmp_path, packer, group_size=64)
    checkpoints.edit_config(tmp_path, without=["quantization_config"])
    (tmp_path / file).write_text(json.dumps(declared))

    assert assert_twins(tmp_path, twin) == ["w4a16"] * 7


def test_gptq_s_dynamic_rules_and_idle_biases(source, tmp_path):
    def gptq(name, rows, columns):
        tensors, weight = writers.gptq(name, rows, columns, **{"bits": 8} if "down" in name else {})
        return tensors | ({"bias": torch.zeros(rows)} if "mlp" in name else {}), weight

    rules = {r"-:.*o_proj": {}, r"+:.*\.down_": {"bits": 8}}
    twin = writers.write(
        separated(source("Llama")), tmp_path, gptq, skip="o_proj", declared={"dynamic": rules}
    )

    assert assert_twins(tmp_path, twin) == ["w4a16"] * 5 + ["w8a16"]
    assert schemes(engine_of(tmp_path, dummy_weights=True).model) == ["w4a16", "w4a16", "w8a16"]


def test_modules_to_not_convert_name_whole_parts_of_a_name(source, tmp_path):
    declared = {"modules_to_not_convert": ["gate", "self_attn"]}
    twin = writers.write(separated(source("Qwen3Moe")), tmp_path, awq, skip="self_attn", declared=declared)

    assert assert_twins(tmp_path, twin) == ["w4a16"] * 2
    assert schemes(engine_of(tmp_path, dummy_weights=True).model) == ["w4a16"] * 2


def test_q_k_and_v_with_different_orders(source, tmp_path):
    twin = writers.write(separated(source("Llama")), tmp_path, gptq, group_size=32, desc_act="each")

    with pytest.warns(GraphcompWarning, match="v_proj are quantised differently"):
        engine = engine_of(tmp_path)

    quantised.assert_same_weights(engine, twin)
    assert generate(model_of(tmp_path)) == checkpoints.greedy(twin, PROMPT, 4)[0]


def test_experts_that_are_quantised_in_part_are_held_floating(source, tmp_path):
    twin = writers.write(separated(source("Qwen2Moe")), tmp_path, awq, skip="experts.1.up_proj")

    with pytest.warns(GraphcompWarning, match="experts are quantised differently"):
        assert len(assert_twins(tmp_path, twin)) == 7


def test_reordered_channels_are_not_cut_between_ranks(source, tmp_path):
    writers.write(separated(source("Llama")), tmp_path, gptq, group_size=32, desc_act=True)
    config = read_config(tmp_path).sharded(Shard(0, 2, "unused"))

    with pytest.raises(GraphcompError, match="o_proj has reordered input channels"):
        WeightOptions().applied(config, tmp_path, torch.device("cpu"))


def test_a_quantised_model_can_be_copied_and_restored_but_not_saved(source, tmp_path):
    model = model_of(source("Qwen3Moe"), quantize="w4a16")
    tokens = generate(model)

    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), graphcomp.hf.restore(model)):
        assert generate(each) == tokens
        for part in (each, each.model):
            with pytest.raises(GraphcompError, match="save_pretrained cannot write"):
                part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_floating_model_is_optimised_and_can_be_saved(source, tmp_path):
    model = model_of(source("Gemma2"))
    model.save_pretrained(tmp_path)

    assert generate(model) == checkpoints.greedy(checkpoints.reference(tmp_path), PROMPT, 4)[0]
    assert not graphcomp.stats(model).fallbacks


def test_a_model_with_another_package_s_quantised_modules_stays_right(source, tmp_path):
    compress(separated(source("Llama")), tmp_path, group("W8A8"))
    used, fresh = checkpoints.reference(tmp_path), checkpoints.reference(tmp_path)
    expected = generate(used)  # the library unpacks the weights in the first call

    for model in (used, fresh):
        with pytest.warns(GraphcompWarning, match="runs as stock"):
            assert generate(graphcomp.hf.optimize(model, **checkpoints.EAGER)) == expected


@pytest.fixture
def unread(monkeypatch):
    for module in (checkpoint, plan):
        monkeypatch.setattr(module, "unpack", lambda *args: pytest.fail("a weight was read"))


@LOADERS
@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'gemv' is not supported"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point False is not supported"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3 is not supported"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin' is not supported"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*": {"bits": 2}}}, "bits 2 is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"\[1, 32\] is not supported"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_variant_that_we_do_not_run_is_refused_by_name(loader, declared, message, source, tmp_path):
    (tmp_path / "config.json").write_bytes((source("Llama") / "config.json").read_bytes())
    checkpoints.edit_config(tmp_path, quantization_config=declared)

    with pytest.raises(GraphcompError, match=message):
        loader(tmp_path)


UP = "model.layers.0.mlp.experts.1.up_proj"


@LOADERS
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.qzeros"), r"lacks .*up_proj\.qzeros"),
        (lambda t: [t.pop(name) for name in list(t) if UP in name], r"lacks .*expert(s\.| )1"),
        (lambda t: t.pop("model.norm.weight"), r"lacks .*model\.norm\.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), r"norm\.weight has shape \[3\]"),
        (lambda t: t.update({f"{UP}.scales": t[f"{UP}.scales"][:1]}), r"scales has shape \[1, 128\]"),
        (lambda t: t.update({f"{UP}.bias": torch.ones(128)}), r"holds .*up_proj\.bias"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"].char()}), "lm_head"),
        (lambda t: t[f"{UP}.g_idx"].zero_(), "does not put 64 input channels in each group"),
        (lambda t: t.update({f"{UP}.g_idx": t[f"{UP}.g_idx"].flip(0)}), "which experts cannot have"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_bad_tensors_are_refused_before_any_is_read(loader, change, message, source, tmp_path, unread):
    writers.write(separated(source("Qwen3Moe")), tmp_path, gptq, group_size=64)
    writers.edit_tensors(tmp_path, change)

    with pytest.raises(GraphcompError, match=message):
        loader(tmp_path)


@LOADERS
def test_zero_points_of_the_other_convention_are_noticed(loader, source, tmp_path):
    settings = {"sym": True, "checkpoint_format": "gptq_v2", "declared": {"checkpoint_format": "gptq"}}
    writers.write(separated(source("Llama")), tmp_path, gptq, **settings)

    with pytest.raises(GraphcompError, match="is off centre"):
        loader(tmp_path)


@LOADERS
def test_quantised_numbers_that_nothing_declares_are_refused(loader, source, tmp_path):
    writers.write(separated(source("Gemma2")), tmp_path, fp8, **BLOCKS)
    checkpoints.edit_config(tmp_path, without=["quantization_config"])

    with pytest.raises(GraphcompError, match=r"_proj\.weight"):
        loader(tmp_path)
