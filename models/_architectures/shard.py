"""Tensor parallelism: which part of a model one rank holds, and how the ranks agree.

Every rank runs the same steps on the same requests. Each holds a slice of the heads, of the MLP's channels or
the experts, and of the vocabulary, and the partial results are all-reduced. That gives every rank the same
bits, so they all sample the same tokens with no further communication.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from graphcomp._errors import GraphcompError
from graphcomp._torch import collectives


@dataclass(frozen=True)
class Shard:
    rank: int
    ranks: int
    group: str

    @classmethod
    def of_this_process(cls) -> "Shard":
        if not dist.is_available() or not dist.is_initialized():
            raise GraphcompError(
                "tensor_parallel needs a process group. Start the script with torchrun, and call "
                "torch.distributed.init_process_group() first."
            )
        return cls(dist.get_rank(), dist.get_world_size(), collectives.default_group())

    def span(self, count: int, width: int = 1) -> slice:
        """This rank's share of `count` items of `width` channels. Shares differ by one item at most."""
        return slice(count * self.rank // self.ranks * width, count * (self.rank + 1) // self.ranks * width)

    def size(self, count: int) -> int:
        span = self.span(count)
        return span.stop - span.start


WHOLE = Shard(0, 1, "")


def least(numbers: list[int], device: torch.device) -> list[int]:
    """Of each number, the least that any rank has."""
    values = torch.tensor(numbers, dtype=torch.int64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MIN)
    return values.tolist()
