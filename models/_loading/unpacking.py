"""Turn a quantised weight's tensors, in any of the files' layouts, into plain numbers and their scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._quantized.formats import DTYPES, FORMATS
from graphcomp.models._architectures.quantized import Encoding
from graphcomp.models._loading.formats import FP8_BLOCK
from graphcomp.models._loading.places import Placement
from graphcomp.models._loading.tensors import Tensors


class Unpacked(NamedTuple):
    """A checkpoint's `[N, K]` weight, which is `(numbers + offsets) * scales`."""

    numbers: Tensor  # int8 or e4m3 [N, K]
    scales: Tensor  # float32 [N, groups]
    offsets: Tensor | None  # like the scales
    group_size: int  # the last group may be shorter

    def floats(self) -> Tensor:
        weight = self.numbers.float()
        for at, group in enumerate(weight.split(self.group_size, dim=1)):
            if self.offsets is not None:
                group += self.offsets[:, at, None]
            group *= self.scales[:, at, None]
        return weight

    def part(self, cut: tuple[slice, ...], group_size: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Some numbers, with a scale and an offset for every `group_size` of their columns."""
        rows, columns = cut
        groups = [column // self.group_size for column in range(columns.start, columns.stop, group_size)]
        offsets = None if self.offsets is None else self.offsets[rows, groups]
        return self.numbers[rows, columns], self.scales[rows, groups], offsets


def unpack(tensors: Tensors, place: Placement, encoding: Encoding, device: torch.device) -> Unpacked:
    """The packed bytes go to the device first, where unpacking is quick."""
    (rows, columns), format, layout = place.shape, FORMATS[encoding.scheme], encoding.layout
    values, scale_name = (f"{place.module}.{name}" for name in encoding.tensors[:2])
    group_size = encoding.group_size or columns
    groups = -(-columns // group_size)

    if layout == "words":
        words = tensors.read(values, (rows, -(-columns * format.bits // 32)), [torch.int32])
        numbers = _from_words(words.to(device), format.bits, columns)
    elif layout == "nibbles":  # two's complement, the even column in the low bits
        pairs = (
            tensors.read(values, (rows, columns // 2), [torch.int8, torch.uint8]).view(torch.int8).to(device)
        )
        numbers = torch.stack((pairs << 4 >> 4, pairs >> 4), dim=-1).flatten(1)
    else:
        numbers = tensors.read(values, place.shape, [DTYPES[format.numbers]]).to(device)

    block = FP8_BLOCK if layout == "blocks" else 1
    scales = _finite(tensors, scale_name, (-(-rows // block), groups)).to(device)
    scales = scales.repeat_interleave(block, dim=0)[:rows]

    offsets, name = None, f"{place.module}.weight_zero_point"
    if encoding.zero_points and layout == "words":  # these are packed down the rows
        words = tensors.read(name, (-(-rows * format.bits // 32), groups), [torch.int32])
        offsets = -_from_words(words.T, format.bits, rows).T.to(scales)
    elif encoding.zero_points:
        offsets = -tensors.read(name, (rows, groups), [torch.int8, torch.int32, torch.int64]).to(scales)
    return Unpacked(numbers, scales, offsets, group_size)


def input_scale(tensors: Tensors, experts: list[Placement]) -> float:
    """One for a whole product: the largest that any of its experts stores, on whichever rank."""
    names = [f"{place.module}.input_scale" for place in experts]
    if (scale := max(_finite(tensors, name, ()).item() for name in names)) <= 0:
        raise GraphcompError(f"{tensors.source(names[0])} and its like are not positive. Calibrate again.")
    return scale


def _finite(tensors: Tensors, name: str, shape: tuple[int, ...]) -> Tensor:
    scales = tensors.read(name, shape).float()
    if not scales.isfinite().all():
        raise GraphcompError(f"{tensors.source(name)} holds a NaN or an infinity. Quantise the model again.")
    return scales


def _from_words(words: Tensor, bits: int, count: int) -> Tensor:
    """Each int32 holds several numbers, the first in the lowest bits, each raised to be unsigned."""
    fields = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), dim=-1).flatten(1)
    return (fields[:, :count] - (1 << bits - 1)).view(torch.int8)
