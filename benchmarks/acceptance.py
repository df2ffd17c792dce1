"""Count the tokens that a trained drafter gains a round, and check them against plain decoding in float32.

Usage: python benchmarks/acceptance.py [MODEL DRAFT] [--max-new-tokens 48]
"""

import argparse

from graphcomp.models import Engine

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Write a short story about a lighthouse keeper.",
    "A train travels 120 km in 2 hours. How far does it go in 5 hours? Explain.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("draft", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()

    options = {"dtype": "float32", "compiler": None, "mode": "none", "max_length": 512, "max_batch": 4}
    plain = Engine.from_pretrained(args.model, **options)
    prompts = [plain._tokenizer.encode_chat([{"role": "user", "content": text}]) for text in QUESTIONS]
    expected = plain.generate(prompts, max_new_tokens=args.max_new_tokens)
    del plain
    engine = Engine.from_pretrained(args.model, draft=args.draft, **options)
    completions = engine.generate(prompts, max_new_tokens=args.max_new_tokens)

    equal = sum(ours == theirs for ours, theirs in zip(completions, expected, strict=True))
    print(f"{equal} of {len(prompts)} greedy answers equal plain decoding's (target: all)")
    tokens = sum(len(each.token_ids) for each in completions)
    print(f"{engine.tokens_per_round:.2f} tokens a round over {tokens} tokens (target: at least 2)")


if __name__ == "__main__":
    main()
