"""Decode speed on a CPU in float32, beside transformers' eager `generate`, on trained weights.

    python benchmarks/cpu.py

The contenders take turns in each round, so that a change in the machine's load falls on all of them.
"""

import argparse
import statistics

import torch
import transformers

from graphcomp._cli.bench import measure
from graphcomp.models import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input-len", type=int, default=128)
    parser.add_argument("--output-len", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    compiled = Engine.from_pretrained(args.model, device="cpu")
    eager = Engine.from_pretrained(args.model, device="cpu", compiler=None, mode="none")
    stock = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    stock.generation_config.eos_token_id = None
    ids = torch.tensor(measure.random_prompts(compiled._model.vocab_size, 1, args.input_len))
    contenders: dict[str, measure.Generate] = {
        "transformers, eager": lambda tokens: stock.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
        ),
        "graphcomp, eager": measure.generator(eager, 1, args.input_len),
        "graphcomp": measure.generator(compiled, 1, args.input_len),
    }

    for generate in contenders.values():
        measure.warm(generate, 8)
    steps: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.runs):
        for name, generate in contenders.items():
            steps[name].append(measure.time_generate(generate, args.output_len, 1)["generate_step_latency"])

    print(f"{args.model}, {', torch '.join(measure.machine(compiled.device).values())}")
    baseline = statistics.median(steps["transformers, eager"])
    for name, times in steps.items():
        step = statistics.median(times)
        spread = f"{1e3 * min(times):.1f} to {1e3 * max(times):.1f}"
        print(f"{name:20} {1e3 * step:6.1f} ms a token ({spread})  {baseline / step:.2f}x")


if __name__ == "__main__":
    main()
