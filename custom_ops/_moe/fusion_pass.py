"""The fusion pass with mixtures added. They go first, since they take over the linear layers beside them."""

from collections import Counter
from typing import Any

from torch import fx

from graphcomp._splitting.program import Piece
from graphcomp.custom_ops._fusion.fusion_pass import Fusion
from graphcomp.custom_ops._moe import fused  # noqa: F401 (cached pieces need its ops registered)


class MixtureFusion(Fusion):
    def rules_out(self, piece: Piece, sizes: tuple[int, ...]) -> str | None:
        return None if _has_experts(piece) else super().rules_out(piece, sizes)

    def rewrite(
        self, module: fx.GraphModule, piece: Piece, symbols: Any, sizes: tuple[int, ...]
    ) -> Counter[str]:
        from graphcomp.custom_ops._moe.patterns import rewrite  # it loads sympy

        mixtures = rewrite(module, piece, symbols, sizes) if _has_experts(piece) else Counter()
        return mixtures + super().rewrite(module, piece, symbols, sizes)


def _has_experts(piece: Piece) -> bool:
    return "ops.graphcomp.expert" in piece.code.source
