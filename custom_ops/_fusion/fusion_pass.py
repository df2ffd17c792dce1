"""The fusion pass, as the compiler calls it on each piece."""

from collections import Counter
from typing import Any

import torch
from torch import fx

from graphcomp._codegen.launch import has_kernels, interpreted
from graphcomp._splitting.program import Piece
from graphcomp.custom_ops._fusion import op  # noqa: F401 (cached pieces and QuantizedLinear need it registered)
from graphcomp.custom_ops._fusion.kernels import tiles


class Fusion:
    def applies(self, device: torch.device) -> bool:
        return has_kernels(device) or (device.type == "cpu" and interpreted())

    def rules_out(self, piece: Piece, sizes: tuple[int, ...]) -> str | None:
        """A condition on the sizes under which nothing in `piece` fuses, or None if something may."""
        if "graphcomp::_quantized_linear" in piece.ops:
            return None
        if piece.ops.isdisjoint(("mm", "addmm", "bmm")) and not _may_attend(piece):
            return "True"
        is_gpu = any(spec.device.type == "cuda" for spec in piece.inputs)
        return f"s[0] > {tiles.MAX_ROWS}" if is_gpu and sizes[0] > tiles.MAX_ROWS else None

    def prepare(self, module: fx.GraphModule, piece: Piece, symbols: Any, sizes: tuple[int, ...]) -> None:
        if _may_attend(piece):
            from graphcomp.custom_ops._fusion.patterns.rewrite import prepare  # it loads sympy

            prepare(module, symbols, sizes)

    def rewrite(
        self, module: fx.GraphModule, piece: Piece, symbols: Any, sizes: tuple[int, ...]
    ) -> Counter[str]:
        from graphcomp.custom_ops._fusion.patterns.rewrite import rewrite  # it loads sympy

        return rewrite(module, piece, symbols, sizes)


def _may_attend(piece: Piece) -> bool:
    return any(name.startswith("_scaled_dot_product") or name.endswith("_softmax") for name in piece.ops)
