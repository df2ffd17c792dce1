"""Two ranks that share experts, quantised weights or a calibrated cache give what one process does."""

import json

import pytest

from graphcomp.models import Engine
from tests.distributed.ranks import run_two
from tests.models import checkpoints, quantised

SPARSE = {"ds_heavy_channel_num": 8, "ds_heavy_token_num": 3, "ds_sparse_decode_threshold": 0}


@pytest.mark.slow
def test_two_ranks_give_one_process_s_scores(tmp_path):
    qwen, mixtral = (
        checkpoints.write(tmp_path / family, family, **quantised.FAMILIES[family])
        for family in ("Qwen3Moe", "Mixtral")
    )
    # Each rank scales its own share of a linear's input, but experts are whole. So only they are quantised.
    experts = quantised.group("W8A8", r"re:.*\.experts\.")
    quantised.compress(quantised.separated(mixtral), tmp_path / "w8a8", experts)
    cases = [
        (str(qwen), {}),
        (str(mixtral), {"dummy_weights": True}),
        (str(qwen), {"quantize": "w8a16", "group_size": 64}),
        (str(tmp_path / "w8a8"), {}),
        (str(qwen), {"kv_dtype": "int8", "prefix_cache": True, "dummy_weights": True}),
        (str(qwen), {"attention": "double-sparsity", "dummy_weights": True, **SPARSE}),
    ]
    prompts = quantised.PROMPTS
    (first, second), _ = run_two("mixture_rank.py", json.dumps([prompts, cases]), tmp_path / "store")

    assert first == second
    for (folder, options), seen in zip(cases, first, strict=True):
        alone = Engine.from_pretrained(folder, device="cpu", **options | checkpoints.EAGER)
        quantised.assert_mostly_close(seen["scores"], [alone.score(each) for each in prompts])
        if not folder.endswith("w8a8"):
            tokens = alone.generate(prompts[:2], max_new_tokens=6, ignore_eos=True)
            assert seen["tokens"] == checkpoints.token_ids(tokens)
