"""The first token of a new prompt and of a repeated one, with the prefix cache, on random weights.

python benchmarks/prefix.py benchmarks/shapes/llama-3.1-8b
"""

import argparse
import statistics

from graphcomp._cli.bench import measure
from graphcomp.models import Engine

WARM_UPS, RUNS = 3, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--input-len", type=int, default=4096)
    args = parser.parse_args()
    engine = Engine.from_pretrained(
        args.model, dummy_weights=True, prefix_cache=True, cache_tokens=2 * args.input_len
    )

    def first_token(prompt: list[int]) -> float:
        return measure.seconds(lambda: engine.generate([prompt], max_new_tokens=1))

    prompts = measure.random_prompts(engine._model.vocab_size, WARM_UPS + RUNS, args.input_len)
    pairs = [(first_token(prompt), first_token(prompt)) for prompt in prompts][WARM_UPS:]
    new, repeated = map(statistics.median, zip(*pairs, strict=True))
    print(f"new: {1e3 * new:.1f} ms; repeated: {1e3 * repeated:.1f} ms; {new / repeated:.1f} times sooner")


if __name__ == "__main__":
    main()
