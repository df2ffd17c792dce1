"""`quantize="lossless"` gives the floating model's answers, in the Engine and in transformers."""

import pytest
import torch

import graphcomp.hf
from graphcomp import GraphcompError
from graphcomp.models import Engine
from tests.models import checkpoints, writers
from tests.models.test_checkpoint_formats import FAMILIES, PROMPT, assert_twins, engine_of, model_of, schemes


def write(folder, family, dtype=torch.bfloat16, **changes):
    return checkpoints.write(folder, family, dtype=dtype, **FAMILIES[family] | changes)


@pytest.mark.parametrize(
    ("family", "is_tied", "count"),
    [
        ("Llama", False, 8),
        ("Qwen3Moe", True, 6),
        ("GptOss", False, 7),
        ("Qwen2Moe", False, 10),
        ("GPT2", True, 4),
    ],
)
def test_layers_experts_and_an_untied_head_are_packed(family, is_tied, count, tmp_path):
    twin = checkpoints.reference(write(tmp_path, family, tie_word_embeddings=is_tied))

    assert assert_twins(tmp_path, twin, quantize="lossless") == ["lossless"] * count


@pytest.mark.parametrize(("family", "count"), [("Llama", 7), ("Qwen3Moe", 5), ("GptOss", 5)])
def test_a_layer_that_would_not_shrink_stays_as_it_is(family, count, tmp_path):
    def spread(tensors):
        name = next(name for name in tensors if "down_proj" in name and "bias" not in name)
        tensors[name] *= 2.0 ** -torch.randint(90, tensors[name].shape)

    writers.edit_tensors(write(tmp_path, family, tie_word_embeddings=False), spread)

    assert len(assert_twins(tmp_path, checkpoints.reference(tmp_path), quantize="lossless")) == count


@pytest.mark.parametrize("loader", [engine_of, model_of])
def test_a_model_of_another_dtype_is_refused(loader, tmp_path):
    write(tmp_path, "Llama", torch.float32)

    with pytest.raises(GraphcompError, match=r"would round these torch\.float32 weights"):
        loader(tmp_path, quantize="lossless")
    with pytest.raises(GraphcompError, match="the model is float16"):
        loader(tmp_path, quantize="lossless", dtype="float16")
    assert loader(tmp_path, quantize="lossless", dtype="bfloat16")


def test_random_weights_are_those_of_the_floating_model(tmp_path):
    write(tmp_path, "Llama", tie_word_embeddings=False)
    plain, packed = (
        engine_of(tmp_path, dummy_weights=True, dtype="bfloat16", quantize=scheme).model
        for scheme in (None, "lossless")
    )

    assert schemes(packed) == ["lossless"] * 5
    assert torch.equal(packed.head.output.weight.dequantize(), plain.head.output.weight.float())


def test_a_packed_head_is_not_resized(tmp_path):
    model = model_of(write(tmp_path, "Llama", tie_word_embeddings=False), quantize="lossless")

    with pytest.raises(GraphcompError, match="cannot resize this model's head"):
        model.resize_token_embeddings(300)


def test_a_weight_is_updated_between_calls_even_if_its_lists_grow(tmp_path):
    write(tmp_path, "Llama")
    plain, packed = (
        engine_of(tmp_path),
        engine_of(tmp_path, quantize="lossless", compiler="eager", mode="full"),
    )
    old, layer = plain.model.body.layers[0].down.weight, packed.model.body.layers[0].down
    for _ in range(3):  # to record the graphs
        packed.score(PROMPT)

    old[:, :30] *= 2.0**-40
    layer.weight.quantize_(old)

    assert packed.score(PROMPT) == pytest.approx(plain.score(PROMPT), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
@torch.no_grad()
def test_logits_are_as_near_to_float32_as_the_floating_model_s(family, tmp_path):
    twin, ids = checkpoints.reference(write(tmp_path, family)), torch.tensor(checkpoints.prompts(*[48] * 8))
    expected, errors = twin(ids).logits, []
    for scheme in (None, "lossless"):
        model = graphcomp.hf.from_pretrained(tmp_path, device="cuda", quantize=scheme, strict=True)
        logits = torch.cat([model(row[None].cuda(), use_cache=False).logits for row in ids])
        errors.append((logits.float().cpu() - expected).norm(dim=-1).median())  # rounding tips a few routers

    assert errors[1] <= 1.05 * errors[0]
    engine = Engine.from_pretrained(
        tmp_path, device="cuda", quantize="lossless", cache_tokens=256, strict=True
    )
    *_, earlier, later = (engine.generate([PROMPT], max_new_tokens=8, ignore_eos=True) for _ in range(3))
    assert earlier[0].token_ids == later[0].token_ids and engine.stats()["decode"].replays
