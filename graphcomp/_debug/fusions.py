"""Dry-run the fusion pass on a piece, to report what would fuse on a GPU and what nearly would."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import fx

from graphcomp import _lines
from graphcomp._codegen.compile import Compilation
from graphcomp._options import Options
from graphcomp._reason import Kind, Reason
from graphcomp._splitting import effects
from graphcomp._splitting.program import Piece
from graphcomp._torch import core, dynamo
from graphcomp._tracing.shapes import Sizes
from graphcomp.custom_ops._fusion import op
from graphcomp.custom_ops._fusion.fusion_pass import Fusion
from graphcomp.custom_ops._fusion.kernels import tiles

_LEFT_OVER = {
    **dict.fromkeys(("rsqrt", "_fused_rms_norm", "native_layer_norm"), "a norm feeds no fused linear layer"),
    **{name: f"`{name}` follows no fused linear layer" for name in ("silu", "gelu", "relu")},
}


class _DryRun(Fusion):
    def __init__(self) -> None:
        self.unfused: list[Reason] = []

    def rewrite(self, module: fx.GraphModule, piece: Piece, symbols: Any, sizes: Sizes) -> Counter[str]:
        fusions = super().rewrite(module, piece, symbols, sizes)
        self.unfused = list(dict.fromkeys(_left_over(module, sizes[0])))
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


def _left_over(module: fx.GraphModule, tokens: int) -> Iterator[Reason]:
    for node in effects.ops_in(module):
        name = effects.name_of(node)
        if name in ("mm", "addmm"):
            weight = effects.value_of(node.args[-1])
            if all(isinstance(size, int) for size in weight.shape):
                cause = f"linear {weight.shape[0]} -> {weight.shape[1]}: {_obstacle(weight, tokens)}"
                yield Reason(Kind.UNFUSED, cause, place=_lines.of_node(node))
        elif name in _LEFT_OVER:
            yield Reason(Kind.UNFUSED, _LEFT_OVER[name], place=_lines.of_node(node))


def _obstacle(weight: torch.Tensor, tokens: int) -> str:
    depth, width = weight.shape
    if depth % tiles.DEPTH_STEP or width % tiles.COLUMN_STEP:
        return f"the sizes must be multiples of {tiles.DEPTH_STEP} and {tiles.COLUMN_STEP}"
    if not tiles.fits(weight):
        return f"the kernels do not take this {weight.dtype} weight"
    if tokens > (most := tiles.most_rows(weight.device, weight.dtype)):
        return f"the kernels take up to {most} rows"
    return "it needs a stored, contiguous [out, in] weight and few, contiguous rows"
