"""On a GPU, quantised checkpoints compile, replay, and give what transformers does."""

import pytest
import torch

from graphcomp.custom_ops._quantized.linear import QuantizedLinear
from graphcomp.models._loading import checkpoint
from tests.models import checkpoints, quantised
from tests.models.checkpoints import token_ids
from tests.models.quantised import FAMILIES

pytestmark = pytest.mark.gpu

PROMPTS = checkpoints.prompts(1, 5, 40)
PLAIN = {"max_new_tokens": 12, "ignore_eos": True}
COMPILED = {"device": "cuda", "compiler": "inductor", "mode": "full", "strict": True, "cache_tokens": 1024}


@pytest.fixture
def source(tmp_path):
    return checkpoints.write(tmp_path / "source", "Qwen3Moe", **FAMILIES["Qwen3Moe"])


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_an_int8_mixture_gives_what_its_numbers_do_in_transformers(scheme, source, load):
    engine = load(source, quantize=scheme, **COMPILED)
    model = quantised.round_activations(quantised.with_weights_of(engine, source), scheme)

    quantised.assert_same_scores(engine.score, model)
    first, *later = (token_ids(engine.generate(PROMPTS, **PLAIN)) for _ in range(3))
    assert later == [first, first] and engine.stats()["decode"].replays


@pytest.mark.parametrize("scheme", ["w4a8", "w4afp8"])
def test_an_fp8_mixture_is_within_its_rounding_of_transformers(scheme, source, load, tmp_path):
    """FP8 tensor cores add with about 14 bits, which tips some of the next layer's activations in every
    prompt. So the yardstick is what rounding activations costs at all. Misplaced scales cost far more."""
    if scheme == "w4afp8":
        model = quantised.write_w4afp8(source, tmp_path / "w4afp8")
        engine = load(tmp_path / "w4afp8", **COMPILED)
        quantised.assert_same_weights(engine, model)
    else:
        engine = load(source, quantize=scheme, **COMPILED)
        model = quantised.round_activations(quantised.with_weights_of(engine, source), scheme)

    expected, unrounded = (
        torch.stack([quantised.scores(each, prompt) for prompt in quantised.PROMPTS])
        for each in (model, quantised.with_weights_of(engine, source))
    )
    ours = torch.tensor([engine.score(prompt) for prompt in quantised.PROMPTS])
    assert (ours - expected).abs().mean() < (unrounded - expected).abs().mean()
    *_, earlier, later = (token_ids(engine.generate(PROMPTS, **PLAIN)) for _ in range(4))
    assert earlier == later and engine.stats()["decode"].replays


@pytest.mark.parametrize("scheme", ["w4a8", "w4afp8"])
def test_each_fp8_product_is_close_on_the_inputs_that_it_got(scheme, source, load, tmp_path):
    """Given the same inputs, nothing is tipped, and only the tensor cores' sums differ."""
    options, errors = {"device": "cuda", "cache_tokens": 1024}, []
    if scheme == "w4afp8":
        quantised.write_w4afp8(source, tmp_path / "w4afp8")
        engine = load(tmp_path / "w4afp8", **options)
    else:
        engine = load(source, quantize=scheme, **options)

    def compare(linear, inputs, output):
        expected = quantised.fp8_rows(inputs[0].cpu()) @ linear.weight.dequantize().cpu().T
        errors.append(((output.cpu() - expected).norm() / expected.norm()).item())

    for module in engine.model.modules():
        if isinstance(module, QuantizedLinear):
            module.register_forward_hook(compare)
    engine.score(PROMPTS[-1])

    assert len(errors) == 6 and max(errors) < 2e-3, errors


@pytest.mark.parametrize("preset", ["W8A16", "W4A8"])
def test_packed_words_unpack_on_the_device(preset, load, tmp_path):
    pytest.importorskip("compressed_tensors")
    source = checkpoints.write(tmp_path / "source", **FAMILIES["Llama"])
    group = quantised.group(preset, symmetric=preset == "W4A8")
    model = quantised.compress(quantised.separated(source), tmp_path / "packed", group)

    quantised.assert_same_weights(load(tmp_path / "packed", device="cuda", cache_tokens=1024), model)


def test_the_floating_weights_are_never_all_held(load, copy):
    checkpoints.edit_config(copy, hidden_size=1024, intermediate_size=2048, num_hidden_layers=48)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    engine = load(copy, device="cuda", dtype="bfloat16", dummy_weights=True, quantize="w4a8", cache_tokens=64)

    floating = 2 * 48 * 3 * 1024 * 2048
    assert checkpoint.weight_bytes(engine.model, engine.dtype) < 0.3 * floating
    assert torch.cuda.max_memory_allocated() - before < 0.55 * floating
