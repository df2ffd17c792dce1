"""Count the tokens that `draft="lookup"` gains with a trained model, when it edits and when it writes freely.

Usage: python benchmarks/lookup_acceptance.py [MODEL] [--max-new-tokens 192]

It decodes greedily in float32, one prompt at a time, and checks the tokens against plain decoding.
"""

import argparse

from graphcomp.models import Engine

CODE = '''def summarise(path):
    """Print the number of lines, words and characters in a file."""
    with open(path, encoding="utf-8") as file:
        data = file.read()
    lines = data.splitlines()
    words = data.split()
    longest = max(words, key=len, default="")
    print(f"{path}: {len(lines)} lines, {len(words)} words, {len(data)} characters")
    print(f"The longest word is {longest!r}.")
    return len(words)
'''
TASKS = {
    "editing": f"```python\n{CODE}```\n\nRewrite this function with type hints.",
    "free writing": "Write a short story about a lighthouse keeper.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=192)
    args = parser.parse_args()

    options = {"dtype": "float32", "compiler": None, "mode": "none", "max_length": 512, "max_batch": 1}
    plain, engine = (Engine.from_pretrained(args.model, draft=draft, **options) for draft in (None, "lookup"))
    rows: list[int] = []
    engine.model.head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    for task, text in TASKS.items():
        prompts = [plain._tokenizer.encode_chat([{"role": "user", "content": text}])]
        rows.clear()
        answer, expected = (
            e.generate(prompts, max_new_tokens=args.max_new_tokens)[0] for e in (engine, plain)
        )

        # The first token comes from the prompt's pass. One pass may be launched after the last token's.
        tokens, steps = len(answer.token_ids) - 1, rows[1:].count(1)
        rounds = len(rows) - 1 - steps
        print(
            f"{task}: {tokens} tokens from {rounds} rounds and {steps} plain steps: "
            f"{tokens / (rounds + steps):.2f} a pass, {(tokens - steps) / max(rounds, 1):.2f} a round; "
            f"equal to plain decoding: {answer == expected}\n{answer.text}\n"
        )


if __name__ == "__main__":
    main()
