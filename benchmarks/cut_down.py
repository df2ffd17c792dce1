"""Save the first layers and tokens of a trained model, as a small model with real weights.

python benchmarks/cut_down.py HuggingFaceTB/SmolLM2-135M-Instruct three-layers
"""

import argparse

import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=8192)
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, num_hidden_layers=args.layers)
    model.resize_token_embeddings(args.tokens)
    model.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
