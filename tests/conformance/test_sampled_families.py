"""A sample of the conformance sweep: the families that people use most keep their path, and are right."""

import pytest

from graphcomp.models._architectures.hf.ops import PagedLayers
from tests.conformance import judge

# When a family moves to another path, move its name, and write docs/models.md again.
EXPECTED = {
    judge.FAST: """
        qwen3 gpt2 gemma3 gemma4 qwen2_5_vl qwen3_vl llava
        qwen3_moe mixtral gpt_oss glm4_moe llama4_text gemma4_text+experts
        qwen3_5_text qwen3_next lfm2
    """,
    judge.FAST_GENERATE: "deepseek_v3",
    judge.STOCK: "bamba",
}


@pytest.mark.parametrize(
    ("family", "verdict"),
    [(family, verdict) for verdict, names in EXPECTED.items() for family in names.split()],
)
def test_a_family_takes_its_path_and_matches_stock(family, verdict):
    result = judge.judge(family)
    assert result.verdict == verdict, f"{result.reason}\n{result.details}"


def test_the_sweep_notices_attention_that_is_one_percent_off(monkeypatch):
    attend = PagedLayers.attend
    monkeypatch.setattr(PagedLayers, "attend", lambda *args: 1.01 * attend(*args))
    assert judge.judge("llama").verdict == judge.WRONG
