"""One of two ranks. It prints what each of some checkpoints gives."""

import json
import sys

import torch.distributed as dist

from graphcomp.models import Engine

work, store, rank = sys.argv[1:]
dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
(prompts, cases), seen = json.loads(work), []
for folder, options in cases:
    engine = Engine.from_pretrained(folder, device="cpu", tensor_parallel=True, compiler=None, **options)
    tokens = [each.token_ids for each in engine.generate(prompts[:2], max_new_tokens=6, ignore_eos=True)]
    seen.append({"tokens": tokens, "scores": [engine.score(prompt) for prompt in prompts]})
print(json.dumps(seen), flush=True)
