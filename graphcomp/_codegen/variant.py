"""A variant is one compiled form of a piece, and serves every size that meets its condition.

Fusion adds a condition on the token count, so a piece is compiled once for each choice of kernels, and never
for a bucket.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import fx

from graphcomp._codegen.fused_calls import FusedCall
from graphcomp._reason import Reason
from graphcomp._splitting.code import Code
from graphcomp._splitting.program import Piece
from graphcomp._tracing.shapes import Sizes


class FusionPass(Protocol):
    """What the compiler needs of the fusion pass, which lives in `custom_ops` and cannot be imported here."""

    def applies(self, device: torch.device) -> bool: ...

    def rules_out(self, piece: Piece, sizes: Sizes) -> str | None:
        """A condition, true at `sizes`, under which nothing would fuse. It spares lowering the piece."""

    def prepare(self, module: fx.GraphModule, piece: Piece, symbols: Any, sizes: Sizes) -> None:
        """The part of fusion that must see the ops that write in place. `rewrite` must follow."""

    def rewrite(self, module: fx.GraphModule, piece: Piece, symbols: Any, sizes: Sizes) -> Counter[str]:
        """Fuse `module` in place, and count the fusions by name. Choose by size with `symbols.decide`."""


@dataclass(frozen=True)
class Variant:
    condition: str
    code: Code
    fusions: Counter[str] = field(default_factory=Counter)
    aligned: bool = False  # whether the code assumes aligned inputs
    failure: Reason | None = None  # why it runs op by op, if it should not have to
    calls: tuple[FusedCall, ...] = ()
