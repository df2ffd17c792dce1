"""The Engine on several ranks. They are gloo processes on the loopback interface."""

import gc
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import graphcomp
from graphcomp.models import Engine
from tests.distributed.ranks import ENVIRONMENT, run_two
from tests.models import checkpoints


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three KV heads and an odd vocabulary divide unevenly, and a bias must be added only once."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96, "vocab_size": 265}
    settings = {"num_hidden_layers": 2, "attention_bias": True, "mlp_bias": True, **sizes}
    return checkpoints.write_tokenizer(checkpoints.write(tmp_path_factory.mktemp("model"), **settings))


@pytest.mark.slow
def test_two_ranks_give_one_process_s_tokens_and_notice_when_one_dies(folder, tmp_path, empty_cache):
    (first, second), exit_codes = run_two("rank.py", folder, tmp_path / "store")

    prompts = checkpoints.prompts(9, 2)
    for name, options in {"tokens": {}, "dummy": {"dummy_weights": True}}.items():
        engine = Engine.from_pretrained(folder, device="cpu", **checkpoints.EAGER, **options)
        assert (
            first[name] == second[name] == checkpoints.token_ids(engine.generate(prompts, max_new_tokens=8))
        )
    whole = sum(weight.numel() for weight in engine.model.parameters())
    assert first["weights"] < second["weights"] and first["weights"] + second["weights"] < 1.01 * whole
    assert first["sampled"] == second["sampled"]
    assert "different prompts" in first["disagreement"] and "different prompts" in second["disagreement"]
    assert first["traces"] == 1 and first["replays"] > 0
    assert not any("cannot be stored" in miss for miss in first["misses"])
    assert exit_codes == [1, 9]


@pytest.mark.slow
def test_torchrun_prints_one_answer(folder):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    flags = ["hi", "--raw", "--device", "cpu", "--compiler", "none", "--max-new-tokens", "12"]
    command = [sys.executable, "-m", *launcher, "-m", "graphcomp", "generate", folder, *flags]
    engine = Engine.from_pretrained(folder, device="cpu", **checkpoints.EAGER)

    result = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, timeout=600)

    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.decode() == engine.generate(["hi"], max_new_tokens=12)[0].text + "\n"


def test_it_needs_a_process_group(folder):
    with pytest.raises(graphcomp.GraphcompError, match="init_process_group"):
        Engine.from_pretrained(folder, tensor_parallel=True)


@pytest.mark.gpu
def test_nccl_collectives_are_captured_and_replayed(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    prompts, options = checkpoints.prompts(9, 2), {"device": "cuda", "dtype": "float32", "cache_tokens": 1024}
    alone = Engine.from_pretrained(folder, **options, **checkpoints.EAGER)
    expected = checkpoints.token_ids(alone.generate(prompts, max_new_tokens=16, ignore_eos=True))

    dist.init_process_group("nccl", init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        engine = Engine.from_pretrained(folder, **options, tensor_parallel=True, mode="full", strict=True)
        for _ in range(3):
            tokens = checkpoints.token_ids(engine.generate(prompts, max_new_tokens=16, ignore_eos=True))
            assert tokens == expected
        stats = engine.stats()
        assert stats["decode"].replays > 30 and stats["body"].replays > 0
    finally:
        engine = None
        gc.collect()
        torch.cuda.synchronize()
        dist.destroy_process_group()
