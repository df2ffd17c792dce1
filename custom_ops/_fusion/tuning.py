"""With `GRAPHCOMP_TUNE=1`, time other tiles on this GPU, and keep the winners in the compile cache."""

import os
import statistics

import torch

from graphcomp._cache import facts
from graphcomp._cache.store import in_use, store_at
from graphcomp._compiler import binaries
from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._fusion import run, tiles
from graphcomp.custom_ops._fusion.layer import Form, Operands
from graphcomp.custom_ops._fusion.tiles import Shape, Tiles

MARGIN = 0.9  # a kernel is timed alone, so it must win clearly over tiles that were chosen in a chain
_RUNS = 15
_FLUSH_BYTES = 1 << 28  # several times any L2 cache

_tuned: dict[Shape, Tiles] = {}


def tiles_for(operands: Operands, form: Form) -> Tiles:
    shape = Shape.of(operands, form)
    if os.environ.get("GRAPHCOMP_TUNE", "0") in ("", "0") or shape.device.type != "cuda":
        return tiles.choose(shape)
    if shape not in _tuned:
        store, known = (
            in_use.store or store_at(),
            facts.software() | facts.hardware(shape.device) | {"shape": repr(shape)},
        )
        stored = next((value for _, value in store.load("tuned tiles", known)), None)
        if stored is None:
            if torch.cuda.is_current_stream_capturing():
                return tiles.choose(shape)
            store.save("tuned tiles", known, None, stored := _best(operands, form, shape))
        _tuned[shape] = stored
    return _tuned[shape]


def _best(operands: Operands, form: Form, shape: Shape) -> Tiles:
    candidates = tiles.candidates(shape)
    with binaries.compiling_ahead():
        for candidate in candidates:
            run.run(operands, form, candidate)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=shape.device)

    def milliseconds(candidate: Tiles) -> float:
        events = [(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in range(_RUNS)]
        for start, end in events:
            flush.zero_()  # which also keeps the GPU busy while the host launches
            start.record()
            try:
                run.run(operands, form, candidate)
            except GraphcompError:  # these tiles need more shared memory than there is
                return float("inf")
            end.record()
        end.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events)

    times = [
        milliseconds(candidate) * (MARGIN if index == 0 else 1) for index, candidate in enumerate(candidates)
    ]
    return candidates[times.index(min(times))]
