"""Under torchrun, join the other ranks for the length of a command. Only the first rank prints."""

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from graphcomp._cli import common
from graphcomp._errors import GraphcompError


@contextlib.contextmanager
def joined(device: str | None) -> Iterator[dict[str, Any]]:
    """Gives the Engine's keywords for this rank: none, in a process that runs alone."""
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield {}
        return
    place = _place(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dist.init_process_group("gloo" if place == "cpu" else "nccl")
    common.results.quiet = common.messages.quiet = dist.get_rank() > 0
    try:
        yield {"device": place, "tensor_parallel": True}
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise GraphcompError(
                f"Rank {dist.get_rank()} lost touch with another rank, whose output should say why: {error}"
            ) from None
        raise
    finally:
        common.results.quiet = common.messages.quiet = False
    gc.collect()  # NCCL waits for the graphs that hold its collectives to be freed
    dist.destroy_process_group()


def _place(device: str) -> str:
    if device == "cpu":
        return device
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if device != "cuda" or index >= count:
        raise GraphcompError(
            f"Under torchrun each rank takes a GPU of its own, and local rank {index} finds {count}, with "
            f"device {device!r}. Pass --device cuda with fewer ranks, or --device cpu."
        )
    torch.cuda.set_device(index)
    return f"cuda:{index}"
