"""Perplexity by teacher-forced decode through the KV cache, with any Engine options.

    python benchmarks/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct
    python benchmarks/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt --set kv_dtype=int8

`Engine.score` would not do: it only prefills, and prefill is dense and starts from unquantised keys. Here
every scored token is a decode row. The text is cut into `--rows` stretches, and each is decoded as a request
whose prompt is all the text before it. The requests run side by side and share the blocks of one prefill.
With `--rows 1`, all but the first `--context` tokens are decoded in turn.

The default text is Python's own language reference, from `pydoc_data.topics`.
"""

import argparse
import ast
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

import graphcomp
from graphcomp.custom_ops import Batch, DoubleSparsityBackend
from graphcomp.models import Engine
from graphcomp.models._engine.pool import PAGE_TOKENS
from graphcomp.models._engine.sampler import log_probabilities

PREFILL_CHUNK = 1024


@torch.inference_mode()
def decoded_scores(engine: Engine, ids: list[int], context: int, rows: int) -> Tensor:
    """The log-probability of each token of `ids[context + 1 :]`. Stretches are whole blocks."""
    model, backend = engine.model, engine._scheduler.runner.pool.backend
    text, cache = torch.tensor(ids, device=engine.device), backend.cache
    steps = (len(ids) - 1 - context) // rows
    starts = range(context, len(ids) - 1, steps)

    def hidden(batch: Batch, positions: Tensor) -> Tensor:
        with graphcomp.forward_context(batch=batch, attention=backend):
            return model.body(text[positions], positions)

    prompt = cache.allocate(starts[-1] // PAGE_TOKENS)
    for at in range(0, starts[-1], PREFILL_CHUNK):
        positions = torch.arange(at, min(at + PREFILL_CHUNK, starts[-1]), device=engine.device)
        hidden(Batch([prompt], [at], [len(positions)]), positions)

    tables = [prompt[: start // PAGE_TOKENS] + cache.allocate(steps // PAGE_TOKENS) for start in starts]
    scores = []
    for step in range(steps):
        cached = [start + step for start in starts]
        positions = torch.tensor(cached, device=engine.device)
        batch = Batch(tables, cached, [1] * rows)
        if isinstance(backend, DoubleSparsityBackend) and not backend._plan(batch)[0].sparse:
            raise SystemExit("Decode is dense. Raise --context, or lower ds_sparse_decode_threshold.")
        logits = model.head(hidden(batch, positions))
        scores.append(log_probabilities(logits, text[positions + 1], True)[0])
    cache.free({block for table in tables for block in table})
    return torch.stack(scores, 1).flatten()


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("textfile", nargs="?", type=Path, help="UTF-8 text that calibration has not seen")
    parser.add_argument("--tokens", type=int, default=4096, help="how many are scored")
    parser.add_argument("--context", type=int, default=512, help="tokens before the first scored one")
    parser.add_argument("--rows", type=int, default=32, help="requests that decode side by side")
    parser.add_argument("--set", type=setting, nargs="+", default=[], metavar="NAME=VALUE", help="options")
    args = parser.parse_args()
    if min(args.tokens, args.context, args.rows) < 1:
        parser.error("--tokens, --context and --rows must be positive")
    if args.context % PAGE_TOKENS or args.tokens % (args.rows * PAGE_TOKENS):
        parser.error(f"--context, and --tokens divided by --rows, must be multiples of {PAGE_TOKENS}")

    length = args.context + args.tokens
    options = {"compiler": None, "mode": "none", "max_length": length, "cache_tokens": length + args.tokens}
    engine = Engine.from_pretrained(args.model, **options | dict(args.set))
    text = (
        args.textfile.read_text("utf-8-sig") if args.textfile else "\n".join(dict.fromkeys(topics.values()))
    )
    ids = engine._tokenizer.encode(text)[: length + 1]
    if len(ids) <= length:
        parser.error(f"the text has {len(ids):,} tokens, and {length + 1:,} are needed")

    scores = decoded_scores(engine, ids, args.context, args.rows)
    backend = type(engine._scheduler.runner.pool.backend).__name__
    print(f"{engine.device}, {engine.dtype}, {backend}, {dict(args.set)}")
    print(f"perplexity {math.exp(-scores.mean()):.4f} on {len(scores):,} tokens after {args.context:,}")


if __name__ == "__main__":
    main()
