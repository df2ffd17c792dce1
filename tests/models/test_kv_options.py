"""The Engine with an int8 cache and with block attention, and the calibration behind the first."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from graphcomp import GraphcompError, GraphcompWarning
from graphcomp._cli import main
from graphcomp.models._architectures.decoder import rotate
from graphcomp.models._architectures.shard import Shard
from graphcomp.models._loading import calibration
from graphcomp.models._loading.calibration_files import digest, read_scales
from graphcomp.models._loading.config import read_config
from tests.models import checkpoints

PROMPTS = checkpoints.prompts(70, 9, 1)
TEXT = "".join(f"Line {number}: the café opens at {number % 12}.\n" for number in range(40))


def cache_of(engine):
    return engine._scheduler.runner.cache


def scales_of(engine):
    return torch.stack([torch.stack(cache_of(engine).scales(layer)) for layer in range(3)])


def calibrate(model, folder, content=None, *flags):
    folder.mkdir(exist_ok=True)
    (folder / "text").write_bytes(TEXT.encode() if content is None else content)
    outputs = ["--scales", folder / "scales", "--channels", folder / "channels"]
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, ["calibrate", model, folder / "text", "--device", "cpu", *outputs, *flags])))
    return ended.value.code


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    assert calibrate(tiny, folder, None, "--zero-points") == 0
    return folder


@pytest.mark.parametrize("source", ["bundled", "bundled with zero points", "file"])
def test_int8_stays_near_the_exact_cache(load, files, source):
    options = {"kv_scales": files / "scales"} if source == "file" else {"kv_zero_points": "zero" in source}
    ids = load()._tokenizer.encode(TEXT[:200])
    exact, engine = load(prefill_chunk=8), load(prefill_chunk=8, kv_dtype="int8", **options)
    assert cache_of(engine).tensors(0)[0].dtype == torch.int8
    assert scales_of(engine)[:, :, :, 1].any() == (source != "bundled")
    error = (torch.tensor(engine.score(ids)) - torch.tensor(exact.score(ids))).abs()
    assert error[:8].max() == 0  # the first chunk has no prefix
    assert 0 < error.mean() < 0.1


def test_scales_depend_on_neither_requests_nor_max_length(load):
    engine = load(kv_dtype="int8")
    before = scales_of(engine)
    engine.generate(PROMPTS, max_new_tokens=2)
    assert torch.equal(before, scales_of(engine))
    assert torch.equal(before, scales_of(load(kv_dtype="int8", max_length=8)))


def test_a_shared_int8_prefix_reads_like_a_chunk_of_ones_own(load):
    plain, sharing = (load(kv_dtype="int8", prefill_chunk=64, prefix_cache=on) for on in (False, True))
    sharing.generate([PROMPTS[0][:65]], max_new_tokens=1)
    assert cache_of(sharing).free_blocks == cache_of(sharing).blocks - 1  # the shared block is kept
    (ours,), (theirs,) = (
        each.generate(PROMPTS[:1], max_new_tokens=4, logprobs=True) for each in (sharing, plain)
    )
    assert (ours.token_ids, ours.logprobs) == (theirs.token_ids, theirs.logprobs)


def test_without_a_tokenizer_real_weights_get_a_warning(load, copy):
    (copy / "tokenizer.json").unlink()
    checkpoints.edit_config(copy, max_position_embeddings=100)
    with pytest.warns(GraphcompWarning, match="random tokens"):
        load(copy, kv_dtype="int8")
    engine = load(copy, kv_dtype="int8", dummy_weights=True)
    assert len(engine.generate(PROMPTS, max_new_tokens=2, ignore_eos=True)[0].token_ids) == 2


def test_the_range_of_a_key_covers_every_position_and_no_more():
    torch.manual_seed(0)
    k, sweep = torch.randn(5, 1, 8), torch.tensor([9.0, 4.0, 1.0, 0.01])
    angles = torch.linspace(0, 1, 2000)[:, None, None, None] * sweep
    highest = rotate(k, angles.cos(), angles.sin()).amax(0)
    torch.testing.assert_close(calibration._highest_when_rotated(k, sweep), highest, atol=1e-4, rtol=0)


def test_statistics_match_what_transformers_computes(load, tmp_path):
    folder = checkpoints.write(tmp_path, "Mistral", sliding_window=16)
    ours = calibration.measure(load(folder).model, PROMPTS[:2])
    model, seen = checkpoints.reference(folder), {"q": [], "k": [], "v": []}
    for kind, found in seen.items():
        projection = getattr(model.model.layers[2].self_attn, f"{kind}_proj")
        projection.register_forward_hook(lambda _, __, result, found=found: found.append(result.detach()))
    for prompt in PROMPTS[:2]:
        model(torch.tensor([prompt]))
    q, k, v = (torch.cat(found, 1).unflatten(2, (-1, 32)) for found in seen.values())
    angles = model.model.rotary_emb(q, torch.cat([torch.arange(70), torch.arange(9)])[None])
    turned_q, turned_k = transformers.models.llama.modeling_llama.apply_rotary_pos_emb(q, k, *angles, 2)

    for kind, each in {"q": q, "k": k, "qk": turned_q * turned_k.repeat_interleave(2, 2)}.items():
        importance = each[0].abs().sum(0)
        torch.testing.assert_close(ours.importance[kind][2], importance, rtol=1e-4, atol=0)
        assert torch.equal(ours.rankings(kind)[2, :, 0], importance.argmax(-1))
    torch.testing.assert_close(
        (ours.low[2, 1], ours.high[2, 1]), tuple(v[0].aminmax(dim=0)), rtol=0, atol=1e-4
    )


def test_the_channel_file_is_in_sglangs_format(files):
    channels = json.loads((files / "channels").read_text())
    assert channels.pop("graphcomp")["version"] == 1 and len(channels) == 9
    for layer in range(3):
        for kind, heads in (("q", 4), ("k", 2), ("qk", 4)):
            rows = channels[f"model.layers.{layer}.self_attn.{kind}_proj"]
            assert [sorted(row) for row in rows] == [list(range(32))] * heads


def test_a_text_saved_on_windows_gives_the_same_files(tiny, files, tmp_path):
    assert calibrate(tiny, tmp_path, TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "--zero-points") == 0
    assert (tmp_path / "channels").read_bytes() == (files / "channels").read_bytes()
    torch.testing.assert_close(*(safetensors.torch.load_file(each / "scales") for each in (tmp_path, files)))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"Too short.", [], "at least 1,024 tokens, but the text has 10"),
        (TEXT.encode("utf-16"), [], "not UTF-8"),
        (None, ["--tokens", "5"], "--tokens must be"),
        (None, ["--scales", "no/such/folder"], "Cannot write no/such/folder"),
        (None, ["--scales", "text"], "three files"),
    ],
    ids=["short", "utf-16", "tokens", "folder", "overwrite"],
)
def test_the_command_refuses(tiny, tmp_path, capsys, monkeypatch, content, flags, message):
    monkeypatch.chdir(tmp_path)
    assert calibrate(tiny, tmp_path, content, *flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "channels").exists()


def test_a_file_serves_its_model_in_any_dtype_and_on_any_rank(load, tiny, files):
    whole = scales_of(load(kv_dtype="int8", kv_scales=str(files / "scales"), dtype="bfloat16"))
    config = read_config(tiny).sharded(Shard(1, 2, ""))
    part = read_scales(files / "scales", config, digest(config, tiny, dummy_weights=False))
    assert torch.equal(part["value_zero"], whole[:, 1, 1, 1])


def test_a_file_for_another_model_is_refused_before_its_weights_are_loaded(load, copy, files, monkeypatch):
    monkeypatch.delattr("graphcomp.models._loading.checkpoint.load")
    weights = safetensors.torch.load_file(copy / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"] *= 1.01
    safetensors.torch.save_file({name: each.clone() for name, each in weights.items()}, copy / "tuned")
    shutil.move(copy / "tuned", copy / "model.safetensors")
    with pytest.raises(GraphcompError, match="made for another model"):
        load(copy, kv_dtype="int8", kv_scales=files / "scales")


@pytest.mark.parametrize(
    ("change", "version", "message"),
    [
        (lambda scale: scale[:2], "1", r"is torch.float32 \[2, 64\], but .* needs torch.float32 \[3, 64\]"),
        (torch.Tensor.half, "1", "key_scale is torch.float16"),
        (torch.neg, "1", "a scale positive"),
        (lambda scale: None, "1", "must hold"),
        (torch.clone, "2", "version 1, but gives .* version 2"),
    ],
)
def test_a_wrong_file_is_refused(load, files, tmp_path, change, version, message):
    with safetensors.safe_open(files / "scales", "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
    if (changed := change(tensors.pop("key_scale"))) is not None:
        tensors["key_scale"] = changed
    safetensors.torch.save_file(tensors, tmp_path / "scales", metadata | {"version": version})
    with pytest.raises(GraphcompError, match=message):
        load(kv_dtype="int8", kv_scales=tmp_path / "scales")


def test_wrong_options_are_refused(load, files):
    for options, message in [
        ({"kv_dtype": "fp8"}, "kv_dtype must be 'int8'"),
        ({"block_attention": True}, "block_attention must be"),
        ({"kv_zero_points": True}, "Add kv_dtype='int8'"),
        ({"kv_dtype": "int8", "kv_scales": files / "absent"}, "there is none at"),
        ({"kv_dtype": "int8", "kv_scales": files / "channels"}, "Cannot read KV scales"),
        ({"kv_dtype": "int8", "kv_scales": files / "scales", "kv_zero_points": True}, "Leave out"),
    ]:
        with pytest.raises(GraphcompError, match=message):
            load(**options)


@pytest.mark.parametrize("kind", ["fused", "spliced"])
def test_block_attention_replays_the_same_tokens_from_three_pieces(load, tmp_path, kind):
    folder = checkpoints.write(tmp_path, "Qwen3")
    engine = load(folder, block_attention=kind, compiler="eager", mode="full", strict=True)
    ours, theirs = (
        each.generate(PROMPTS, max_new_tokens=5, logprobs=True) for each in (engine, load(folder))
    )
    assert checkpoints.token_ids(ours) == checkpoints.token_ids(theirs)
    torch.testing.assert_close(ours[0].logprobs, theirs[0].logprobs, atol=1e-4, rtol=0)
    assert engine.stats()["body"].compiled <= 3 and engine.stats()["decode"].replays > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{"kv_dtype": "int8"}, {"block_attention": "spliced"}, {"kv_dtype": "int8", "block_attention": "fused"}],
    ids=["int8", "spliced", "int8 fused"],
)
def test_graphs_on_a_gpu_agree_with_the_cpu(load, tmp_path, options):
    folder = checkpoints.write_tokenizer(checkpoints.write(tmp_path, "Qwen3"))
    compiled = {"compiler": "inductor", "mode": "full", "strict": True}
    engine = load(folder, device="cuda", dtype="float16", prefill_chunk=32, **compiled, **options)
    results = engine.generate(PROMPTS, max_new_tokens=20, logprobs=True, ignore_eos=True)
    exact = load(folder)
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = torch.tensor(exact.score(prompt + result.token_ids)[-20:])
        assert (torch.tensor(result.logprobs) - expected).abs().mean() < (
            0.1 if "kv_dtype" in options else 0.02
        )
    assert engine.stats()["decode"].replays > 10
