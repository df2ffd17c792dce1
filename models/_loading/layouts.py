"""The tensors in which each layout stores a quantised `[N, K]` weight: their names, shapes and types.

This reads only the files' headers, so a checkpoint is refused before any weight is read.
"""

from typing import NamedTuple

import torch

from graphcomp.custom_ops._quantized.formats import DTYPES, FORMATS
from graphcomp.models._architectures.quantized import Encoding
from graphcomp.models._loading.tensors import FLOATS, Spec, Tensors

NUMBERS = ".qweight", ".weight_packed", ".weight", "_blocks"  # how the name of a weight's numbers may end

_WORDS, _BYTES, _INDICES = (torch.int32,), (torch.uint8,), (torch.int32, torch.int64)
_SCALES = {"nvfp4": (torch.float8_e4m3fn,), "mxfp4": _BYTES, "fp8": (*FLOATS, torch.float8_e8m0fnu)}
# Only the static experts of w4afp8 use one. Elsewhere activations stay floating, or find their own scales.
_INPUT_SCALES = "input_scale", "input_global_scale", "activation_scale"


class Stored(NamedTuple):
    """One quantised weight of a checkpoint."""

    module: str  # how the names of its tensors begin
    shape: tuple[int, ...]  # [N, K], or [experts, N, K] in a stacked layout
    encoding: Encoding

    @property
    def group_size(self) -> int:
        return self.encoding.group_size or self.shape[-1]

    def specs(self, tensors: Tensors) -> dict[str, Spec]:
        """Its tensors by their roles, the numbers first. Those that are optional are here if they exist."""
        needed, optional = self._tensors(tensors)
        specs = {
            role: Spec(self.module + end, shape, dtypes)
            for role, (end, shape, dtypes) in (needed | optional).items()
        }
        return {role: spec for role, spec in specs.items() if role in needed or spec.name in tensors}

    def _tensors(self, tensors: Tensors) -> tuple[dict[str, Spec], dict[str, Spec]]:
        (*experts, n, k), encoding = self.shape, self.encoding
        layout, format, groups = encoding.layout, FORMATS[encoding.scheme], _up(k, self.group_size)
        per_word, index = 32 // format.bits, Spec(".g_idx", (k,), _INDICES)
        if layout == "stacked_fp4":
            numbers = Spec("_blocks", (*experts, n, groups, 16), _BYTES)
            return {"numbers": numbers, "scales": Spec("_scales", (*experts, n, groups), _BYTES)}, {}
        if layout in ("awq", "gptq", "gptq_v2"):
            shape = (k, _up(n, per_word)) if layout == "awq" else (_up(k, per_word), n)
            return {
                "numbers": Spec(".qweight", shape, _WORDS),
                "scales": Spec(".scales", (groups, n)),
                "zeros": Spec(".qzeros", (groups, _up(n, per_word)), _WORDS),
            }, {} if layout == "awq" else {"group_index": index}

        # Despite its name, a `weight_scale_inv` multiplies like any other scale.
        is_inverse = f"{self.module}.weight_scale_inv" in tensors or (
            encoding.scheme in ("fp8a8", "fp8") and f"{self.module}.weight_scale" not in tensors
        )
        scales = Spec(
            ".weight_scale_inv" if is_inverse or layout == "nibbles" else ".weight_scale",
            (_up(n, encoding.group_rows), groups) if encoding.group_rows else (),
            _SCALES.get(encoding.scheme, FLOATS),
        )
        numbers = {
            "plain": Spec(".weight", (n, k), (DTYPES[format.numbers],)),
            "nibbles": Spec(".weight", (n, k // 2), (torch.int8, torch.uint8)),
            "words": Spec(".weight_packed", (n, _up(k, per_word)), _WORDS),
            "fp4": Spec(".weight_packed", (n, k // 2), _BYTES),
        }[layout]
        needed = {"numbers": numbers, "scales": scales}
        if encoding.scheme == "nvfp4":
            needed["divisor"] = Spec(".weight_global_scale", ())
        if encoding.zero_points and layout == "words":  # these are packed down the rows
            needed["zeros"] = Spec(".weight_zero_point", (_up(n, per_word), groups), _WORDS)
        elif encoding.zero_points:
            needed["zeros"] = Spec(".weight_zero_point", (n, groups), (torch.int8, *_INDICES))
        if encoding.reordered:
            needed["group_index"] = index._replace(name=".weight_g_idx")
        if layout == "words":
            return needed, {"shape": Spec(".weight_shape", (2,), _INDICES)}
        has_input_scales = layout == "nibbles" or not format.numbers.startswith("int")
        return needed, {name: Spec(f".{name}", ()) for name in _INPUT_SCALES if has_input_scales}


def shape_of(numbers: tuple[int, ...], encoding: Encoding) -> tuple[int, ...]:
    """That of a weight, from the shape in which its numbers are stored."""
    rows, columns, *_ = *numbers, 1, 1  # any other rank is refused when the tensors are checked
    per_word = 32 // FORMATS[encoding.scheme].bits
    if encoding.layout == "awq":
        return columns * per_word, rows
    if encoding.layout in ("gptq", "gptq_v2"):
        return columns, rows * per_word
    return rows, columns * {"plain": 1, "words": per_word}.get(encoding.layout, 2)


def _up(count: int, size: int) -> int:
    return -(-count // size)
