"""Dry-run the fusion pass on a piece, to report what would fuse on a GPU and what nearly would."""

import math
from collections import Counter
from typing import Any
from unittest.mock import patch

import torch
from torch import fx

from graphcomp import _lines
from graphcomp._codegen.compile import Compilation
from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._splitting.program import Piece
from graphcomp._torch import core, dynamo
from graphcomp._tracing.shapes import Sizes
from graphcomp.custom_ops._fusion import op
from graphcomp.custom_ops._fusion.kernels import tiles
from graphcomp.custom_ops._fusion.patterns.misses import misses
from graphcomp.custom_ops._fusion.patterns.views import Views
from graphcomp.custom_ops._moe.fusion_pass import MixtureFusion


class _DryRun(MixtureFusion):
    def __init__(self) -> None:
        self.unfused: list[Reason] = []

    def rewrite(self, module: fx.GraphModule, piece: Piece, symbols: Any, sizes: Sizes) -> Counter[str]:
        fusions = super().rewrite(module, piece, symbols, sizes)
        found = misses(module.graph, Views(symbols))
        reasons = (Reason(Kind.UNFUSED, cause, place=_lines.of_node(node)) for node, cause in found)
        self.unfused = list(dict.fromkeys(reasons))
        return fusions


def of(piece: Piece, condition: str, sizes: Sizes, options: Options) -> tuple[dict[str, int], list[Reason]]:
    fusion = _DryRun()
    with (
        dynamo.lock,  # under which alone the compiler fuses, so it never meets these patches
        patch.object(op, "compile_ahead", lambda *args: None),
        patch.object(tiles, "MAX_INTERPRETED", math.inf),
        torch.inference_mode(False),
        torch.no_grad(),
        core.only_autocast(()),
    ):
        variant, _ = Compilation(sizes, condition, options, fusion).rewrite(piece)
    return dict(variant.fusions), fusion.unfused
