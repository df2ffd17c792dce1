"""Counters by which the programs of a split product find the last among them. A kernel leaves them at zero.

Kernels on one stream take turns, so each stream has its own. They are made ahead and kept for good: made
under capture they would need zeroing in every replay.
"""

import torch
from torch import Tensor

from graphcomp._torch import core

MAX_STREAMS = 128
MAX_TILES = 1024

_tables: dict[torch.device, tuple[Tensor, dict[int, Tensor]]] = {}


def set_up(device: torch.device) -> None:
    if device.type == "cuda" and device not in _tables and not torch.cuda.is_current_stream_capturing():
        with torch.inference_mode(False):
            table = torch.zeros((MAX_STREAMS, MAX_TILES), dtype=torch.int32, device=device)
        torch.cuda.current_stream(device).synchronize()  # other streams will count on the zeros
        _tables[device] = table, {}


def counters(like: Tensor) -> Tensor:
    """Those of the current stream on a tensor's device."""
    if like.device in _tables and not core.is_fake(like):
        (table, by_stream), stream = _tables[like.device], core.raw_stream(like.device.index)
        if stream in by_stream:
            return by_stream[stream]
        if len(by_stream) < MAX_STREAMS:
            return by_stream.setdefault(stream, table[len(by_stream)])
    return like.new_zeros(MAX_TILES, dtype=torch.int32)
