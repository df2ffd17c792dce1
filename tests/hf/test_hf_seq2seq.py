"""Encoder-decoders under `hf.optimize` generate what stock does."""

import functools
import shutil
import subprocess
import wave
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers

import graphcomp
from graphcomp import GraphcompWarning
from graphcomp.hf import _seq2seq
from tests.hf.families import DEVICE, VOCABULARY, assert_same_logits, assert_same_tokens, cache_of, prompts

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
HALVES = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
HEADS = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
BART = HALVES | HEADS | {"d_model": 64, "init_std": 0.2, "bos_token_id": 1}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 40}
FAMILIES = {
    "t5": {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4, "initializer_factor": 3.0},
    "bart": BART | {"max_position_embeddings": 40},
    "whisper": BART | WHISPER | {"suppress_tokens": None, "begin_suppress_tokens": None},
}


def build(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TOKENS | FAMILIES[family])
    auto = (
        transformers.AutoModelForSpeechSeq2Seq if family == "whisper" else transformers.AutoModelForSeq2SeqLM
    )
    model = auto.from_config(config).to(DEVICE).eval()
    # T5 does not scale its scores. With these large weights, float32's rounding would move a logit by 0.01.
    for name, weight in model.named_parameters():
        weight.data /= 16 if name.endswith("Attention.q.weight") else 1
    return model


@functools.cache
def twins(family, **options):
    stock = build(family)
    return graphcomp.hf.optimize(deepcopy(stock), **{"compiler": "eager", "mode": "full"} | options), stock


def inputs(family, *lengths):
    if family != "whisper":
        return prompts(*lengths)
    generator = torch.Generator().manual_seed(lengths[0])
    return {"input_features": torch.randn(len(lengths), 8, 20, generator=generator).to(DEVICE)}


@pytest.mark.parametrize("family", FAMILIES)
def test_requests_of_any_length_decode_in_our_loop_and_share_its_graphs(family):
    ours, stock = twins(family)
    assert_same_tokens(ours, stock, **inputs(family, 7, 4), min_new_tokens=8)
    before = graphcomp.stats(ours)
    assert_same_tokens(ours, stock, **inputs(family, 9, 2), min_new_tokens=8)
    after = graphcomp.stats(ours)
    assert after.replays - before.replays >= 7 and not after.stock_loops
    assert after.graphs - before.graphs == (family == "whisper")  # whose encoder has seen this shape before
    assert_same_logits(ours, stock, **inputs(family, 3, 5))


@pytest.mark.parametrize("family", FAMILIES)
def test_beams_samples_and_suppressed_tokens(family):
    ours, stock = twins(family)
    given = inputs(family, 7, 4)
    first = assert_same_tokens(ours, stock, **given, num_beams=3)[0, -7:].tolist()
    assert_same_tokens(ours, stock, **given, do_sample=True, temperature=1.5, top_k=20)
    suppressed = {"suppress_tokens": first[2:4], "begin_suppress_tokens": list(range(3, 300))}
    assert_same_tokens(ours, stock, **given, **suppressed)


def test_a_padded_prompt_and_a_cache_that_outgrows_its_buffers(monkeypatch):
    monkeypatch.setattr(_seq2seq, "_LEAST_CAPACITY", 8)
    ours, stock = twins("t5")
    prompt = {f"decoder_{name}": tensor for name, tensor in prompts(3, 2).items()}
    assert_same_logits(ours, stock, **prompts(7, 4), **prompt, max_new_tokens=16, min_new_tokens=16)


def test_whisper_counts_the_positions_of_a_padded_prompt_itself():
    prompt = {f"decoder_{name}": tensor for name, tensor in prompts(4, 2).items()}
    ours, stock = twins("whisper")
    assert_same_tokens(ours, stock, **inputs("whisper", 7, 4), **prompt)
    assert not any("position" in reason for reason in graphcomp.stats(ours).stock_loops)


def test_a_returned_cache_is_stocks_even_after_an_early_end_and_a_later_request():
    ours, stock = twins("t5")
    end = stock.generate(**prompts(7), max_new_tokens=4)[0, -1].item()
    results = [
        model.generate(**prompts(7), max_new_tokens=8, eos_token_id=end, return_dict_in_generate=True)
        for model in (ours, stock)
    ]
    ours.generate(**prompts(5), max_new_tokens=4)
    assert type(results[0]) is type(results[1])
    torch.testing.assert_close(
        *([[x for x in layer if x is not None] for layer in cache_of(r)] for r in results),
        rtol=1e-4,
        atol=1e-4,
    )


@torch.no_grad()
def test_a_loop_of_your_own_may_reorder_crop_and_shrink_its_cache():
    def loop(model):
        given = prompts(7, 4, 5)
        encoded, mask = model.get_encoder()(**given), given["attention_mask"]
        rows, cache, logits = torch.arange(3, device=DEVICE), {}, []
        for step, order in enumerate(([0, 1, 2], [2, 0, 1], [0, 0, 2], [1, 0, 2], [2, 1], [0, 1])):
            hidden = transformers.modeling_outputs.BaseModelOutput(encoded[0][rows])
            result = model(
                decoder_input_ids=rows[:, None] + step,
                encoder_outputs=hidden,
                attention_mask=mask[rows],
                **cache,
            )
            cache = {name: result[name] for name in ("cache", "past_key_values") if name in result}
            cache_of(result).reorder_cache(torch.tensor(order, device=DEVICE))
            cache_of(result).crop(-1) if step == 3 else None
            rows = rows[order]
            logits.append(result.logits)
        return logits

    ours, stock = twins("t5")
    with pytest.warns(GraphcompWarning, match="only for steps of one token") as warned:
        torch.testing.assert_close(loop(ours), loop(stock), rtol=1e-4, atol=1e-4)
    assert sum(each.category is GraphcompWarning for each in warned) == 1


def test_a_hook_inside_the_decoder_runs_stock():
    ours, stock = twins("bart")
    hooks = [model.lm_head.register_forward_hook(lambda module, args, out: -out) for model in (ours, stock)]
    with hooks[0], hooks[1], pytest.warns(GraphcompWarning, match="its Linear has a hook"):
        assert_same_tokens(ours, stock, **prompts(7, 4))


@pytest.mark.parametrize("setting", [{"use_cache": False}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_steps_of_several_tokens_do_not_run_stock_in_silence(setting):
    ours = graphcomp.hf.optimize(build("bart"), compiler="eager", strict=True)
    with pytest.raises(graphcomp.GraphcompError, match="only for steps of one token"):
        ours.generate(**prompts(7), **setting, max_new_tokens=20, min_new_tokens=20)


def test_generating_up_to_the_last_position():
    ours, stock = twins("bart")
    assert_same_tokens(ours, stock, **prompts(7, 4), max_new_tokens=40, min_new_tokens=40)


def test_a_copy_with_adapters_under_inference_mode_and_then_not():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(build("bart"), config).eval()
    ours = deepcopy(graphcomp.hf.optimize(deepcopy(stock), compiler="eager", mode="full"))
    with torch.inference_mode():
        assert_same_tokens(ours, stock, **prompts(7, 4))
    assert_same_tokens(ours, stock, **prompts(5, 4))
    assert graphcomp.stats(ours).graphs == 1


@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to speak")
def test_the_trained_whisper_transcribes_long_audio_with_timestamps(tmp_path):
    text = "The quick brown fox jumps over the lazy dog."
    subprocess.run(["espeak-ng", "-s", "150", "-w", tmp_path / "speech.wav", text], check=True)
    with wave.open(str(tmp_path / "speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        times = np.arange(0, len(samples), file.getframerate() / 16000)
    speech = np.interp(times, np.arange(len(samples)), samples)
    audio = np.concatenate([speech, np.zeros(28 * 16000), speech])

    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny").to(DEVICE)
    ours = graphcomp.hf.optimize(deepcopy(stock), compiler="eager", strict=True)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    given = processor(audio, sampling_rate=16000, return_tensors="pt", **whole).to(DEVICE)
    settings = {"return_timestamps": True, "condition_on_prev_tokens": True, "max_new_tokens": 24}
    tokens = assert_same_tokens(ours, stock, **given, **settings)
    assert "quick brown fox" in processor.decode(tokens[0]) and not graphcomp.stats(ours).stock_loops
