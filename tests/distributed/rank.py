"""One of two ranks. It prints what it saw, and then the second dies while the first asks for more."""

import json
import os
import sys

import torch.distributed as dist

import graphcomp
from graphcomp.models import Engine
from tests.models import checkpoints

folder, store, rank = sys.argv[1:]
dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
prompts, shared = checkpoints.prompts(9, 2), {"device": "cpu", "tensor_parallel": True}

engine = Engine.from_pretrained(folder, **shared, mode="full", compiler="eager", strict=True)
dummy = Engine.from_pretrained(folder, **shared, dummy_weights=True, **checkpoints.EAGER)
seen = {
    "tokens": checkpoints.token_ids(engine.generate(prompts, max_new_tokens=8)),
    "dummy": checkpoints.token_ids(dummy.generate(prompts, max_new_tokens=8)),
    "sampled": checkpoints.token_ids(engine.generate(prompts, max_new_tokens=8, temperature=2.0)),
    "weights": sum(weight.numel() for weight in engine.model.parameters()),
    "traces": engine.stats()["body"].traces,
    "misses": engine.stats()["body"].misses,
    "replays": engine.stats()["decode"].replays,
}
try:
    engine.generate([[int(rank)]])
except graphcomp.GraphcompError as error:
    seen["disagreement"] = str(error)
print(json.dumps(seen), flush=True)

for index, _ in enumerate(engine.stream(prompts, max_new_tokens=64, ignore_eos=True)):
    if rank == "1" and index == 4:
        os._exit(9)
