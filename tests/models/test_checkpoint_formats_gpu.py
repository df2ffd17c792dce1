"""On a GPU, in bfloat16, each format is as near its dequantised twin as the twin's own rounding allows."""

import pytest
import torch

import graphcomp.hf
from graphcomp.models import Engine
from tests.models import checkpoints, quantised, writers
from tests.models.test_checkpoint_formats import BLOCKS, FAMILIES
from tests.models.writers import awq, fp8, gptq

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
COMPILED = {"device": DEVICE, "dtype": "bfloat16", "strict": True}
PROMPTS = checkpoints.prompts(*[48] * 8)


def errors(results, expected):
    """The median, since in a few tokens any rounding tips a router."""
    return (torch.stack(results).float().cpu() - expected).flatten(0, 1).norm(dim=-1).median()


@pytest.mark.parametrize(
    ("family", "packer", "settings"),
    [
        ("Llama", awq, {}),
        ("Llama", gptq, {"group_size": 32, "desc_act": True}),
        ("Qwen3Moe", gptq, {"bits": 8}),
        ("Qwen3Moe", fp8, BLOCKS),
        ("Qwen2Moe", awq, {"group_size": 64}),
        ("GptOss", None, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@torch.no_grad()
def test_logits_are_as_near_as_the_twin_s_own_in_bfloat16(family, packer, settings, tmp_path):
    source, folder = checkpoints.write(tmp_path / "source", family, **FAMILIES[family]), tmp_path / "packed"
    if packer:
        twin = writers.write(quantised.separated(source), folder, packer, **settings)
    else:
        twin = writers.write_mxfp4(checkpoints.reference(source), folder)
    model = graphcomp.hf.from_pretrained(folder, **COMPILED)
    engine = Engine.from_pretrained(folder, cache_tokens=1024, **COMPILED)

    def logits(each, device):
        return [each(torch.tensor([ids], device=device), use_cache=False).logits[0] for ids in PROMPTS]

    expected = torch.stack(logits(twin, "cpu"))
    expected_scores = torch.stack([quantised.scores(twin, ids) for ids in PROMPTS])
    own = errors(logits(twin.bfloat16(), "cpu"), expected)
    own_scores = torch.stack([quantised.scores(twin, ids) for ids in PROMPTS]).float()
    scores = torch.tensor([engine.score(ids) for ids in PROMPTS])

    assert errors(logits(model, DEVICE), expected) <= 1.25 * own
    assert (scores - expected_scores).abs().median() <= 1.25 * (own_scores - expected_scores).abs().median()
    *_, earlier, later = (engine.generate(PROMPTS[:1], max_new_tokens=8, ignore_eos=True) for _ in range(3))
    assert earlier[0].token_ids == later[0].token_ids and engine.stats()["decode"].replays


def test_only_the_quantised_model_has_to_fit(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 24}
    checkpoints.write(tmp_path, "Gemma2", dtype=torch.bfloat16, **sizes)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()

    graphcomp.hf.from_pretrained(tmp_path, device=DEVICE, quantize="w4a16", **checkpoints.EAGER)

    assert torch.cuda.max_memory_allocated() - before < 0.8 * (tmp_path / "model.safetensors").stat().st_size
