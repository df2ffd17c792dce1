"""What happens to q and k between their projection and attention: a norm, then RoPE. With its reference.

A norm needs a whole head, which many programs of the projection's kernel compute. So this step has one small
kernel of its own. It also takes the RoPE of heads that lie apart, as where q, k and v alternate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from graphcomp.custom_ops._fusion.layer import normalise, rotate


@dataclass(frozen=True, kw_only=True)
class HeadsConfig:
    starts: tuple[int, ...]  # for each input, the column of its first head
    counts: tuple[int, ...]  # and how many heads it has
    head_size: int
    head_stride: int  # columns from one head to the next
    interleaved: bool = False
    norm: str = ""  # "rms" or "layer"
    is_across_heads: bool = False  # one norm over all of an input's heads, not one for each
    eps: float = 0.0
    gain_offset: float = 0.0
    prefetch: bool = False  # read `HeadsOperands.stored` early: no kernel in flight can write them


class HeadsOperands(NamedTuple):
    inputs: list[Tensor]  # [rows, columns] each
    gains: Sequence[Tensor]  # one for each input, as long as what is normalised; or none at all
    shifts: Sequence[Tensor]
    tables: Sequence[Tensor]  # as for a fused layer

    @property
    def stored(self) -> list[Tensor]:
        return [*self.gains, *self.shifts]


def empty_outputs(operands: HeadsOperands, config: HeadsConfig) -> list[Tensor]:
    x = operands.inputs[0]
    return [x.new_empty((x.shape[0], count * config.head_size)) for count in config.counts]


def reference(operands: HeadsOperands, config: HeadsConfig) -> list[Tensor]:
    """The outputs, computed in float32."""
    outputs = empty_outputs(operands, config)
    for i, (x, start, count) in enumerate(zip(operands.inputs, config.starts, config.counts, strict=True)):
        heads = x[:, start:].unfold(1, config.head_size, config.head_stride)[:, :count].float()
        if config.norm:
            gain, shift = (vectors[i] if vectors else None for vectors in (operands.gains, operands.shifts))
            rows = heads.flatten(1) if config.is_across_heads else heads
            heads = normalise(rows, gain, shift, config.norm, config.eps, config.gain_offset).view(
                heads.shape
            )
        outputs[i].copy_(rotate(heads, operands.tables, config.interleaved).flatten(1))
    return outputs
