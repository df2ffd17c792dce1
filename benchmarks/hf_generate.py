"""Milliseconds a token through `model.generate`, for a transformers model under `graphcomp.hf.optimize`.

The batch is 1 and the weights are random. A token's time is that of a whole call, less that of a call for one
token, over the tokens between.
"""

import argparse
import functools
import json
from pathlib import Path

import torch
import transformers

import graphcomp
from graphcomp._cli.bench import measure

SHAPES = Path(__file__).parent / "shapes"
SETTINGS = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True},  # with transformers' default top_k of 50
    "sampled, top-p": {"do_sample": True, "temperature": 0.6, "top_p": 0.9},
    "greedy, repetition penalty (stock loop)": {"do_sample": False, "repetition_penalty": 1.1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder in benchmarks/shapes, or any that holds a config.json")
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = transformers.AutoConfig.from_pretrained(SHAPES / args.shape)
    with device:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        ids = torch.randint(config.vocab_size, (1, args.input_len))
    graphcomp.hf.optimize(model, strict=True)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}

    def generate(settings: dict[str, object], tokens: int) -> object:
        return model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, **settings).cpu()

    for name, settings in SETTINGS.items():
        call = functools.partial(generate, settings)
        warming = measure.seconds(measure.warm, call, args.output_len)
        times = measure.time_generate(call, args.output_len, args.runs)
        row = {"shape": args.shape, "settings": name, "warm_up_s": round(warming, 1)}
        row |= {f"{field}_ms": round(1e3 * seconds, 3) for field, seconds in times.items()}
        print(json.dumps(row | measure.machine(device)), flush=True)
    print(graphcomp.stats(model))


if __name__ == "__main__":
    main()
