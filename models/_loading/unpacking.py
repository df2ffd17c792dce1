"""Turn a quantised weight's tensors, in any of the files' layouts, into plain numbers and their scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._quantized.formats import E2M1, FORMATS
from graphcomp.custom_ops._quantized.weight import QuantizedWeight
from graphcomp.models._loading.layouts import Stored
from graphcomp.models._loading.tensors import Spec, Tensors

_ROWS = 4096  # dequantised at a time, which bounds the float32 temporaries of a head
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight rows lies


class Unpacked(NamedTuple):
    """A checkpoint's `[N, K]` weight, which is `(numbers + offsets) * scales * global_scale`."""

    numbers: Tensor  # [N, K]: int8, e4m3, or the uint8 codes of e2m1
    scales: Tensor  # float32 [N, groups]
    offsets: Tensor | None  # like the scales
    global_scale: Tensor | None
    group_size: int  # the last group may be shorter
    order: Tensor | None  # the columns, group by group, if that is not how they lie

    def floats(self, dtype: torch.dtype) -> Tensor:
        numbers, groups = self.numbers, self._group_index(self.group_size)
        weight = numbers.new_empty(numbers.shape, dtype=dtype)
        scales = self.scales if self.global_scale is None else self.scales * self.global_scale
        for start in range(0, len(weight), _ROWS):
            part = numbers[rows := slice(start, start + _ROWS)]
            part = scales.new_tensor(E2M1)[part.int()] if part.dtype == torch.uint8 else part.float()
            if self.offsets is not None:
                part += self.offsets[rows, groups]
            weight[rows] = part * scales[rows, groups]
        return weight

    def fill(
        self, weight: QuantizedWeight, start: int, expert: int | None, cut: tuple[slice, ...] = ()
    ) -> None:
        """Store the part `cut`, or all. The weight's groups may be smaller than the files'."""
        rows, columns = cut or (slice(None), slice(0, self.numbers.shape[1]))
        groups = [at // self.group_size for at in range(columns.start, columns.stop, weight.group_size)]
        weight.fill_(
            self.numbers[rows, columns],
            self.scales[rows, groups],
            None if self.offsets is None else self.offsets[rows, groups],
            start,
            expert,
            global_scale=self.global_scale,
            group_index=None if self.order is None else self._group_index(weight.group_size),
        )

    def _group_index(self, size: int) -> Tensor:
        if self.order is None:
            return torch.arange(self.numbers.shape[1], device=self.numbers.device) // size
        return self.order.argsort().to(self.numbers.device) // size


def unpack(tensors: Tensors, stored: Stored, device: torch.device, expert: int | None = None) -> Unpacked:
    """`expert` picks one of a stack. The packed bytes go to the device first, where unpacking is quick."""
    (rows, columns), encoding, specs = stored.shape[-2:], stored.encoding, stored.specs(tensors)
    layout, bits = encoding.layout, FORMATS[encoding.scheme].bits

    def read(role: str) -> Tensor:
        return tensors.read(*specs[role])[... if expert is None else expert].to(device)

    numbers, scales, zeros = read("numbers"), read("scales"), read("zeros") if "zeros" in specs else None
    if layout == "awq" and zeros is not None:
        numbers, zeros = (
            _from_words(words, bits).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
            for words in (numbers, zeros)
        )
        scales = scales.T
    elif layout in ("gptq", "gptq_v2") and zeros is not None:
        if layout == "gptq":  # one was taken from each zero point, and a 0 borrowed from its neighbour
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        numbers, zeros, scales = _from_words(numbers.T, bits), _from_words(zeros, bits).T, scales.T
        if not encoding.zero_points and zeros[:rows].any():
            raise GraphcompError(
                f"{tensors.source(specs['zeros'].name)} is off centre, though the checkpoint says that it is "
                f"symmetric. Check sym and checkpoint_format ({layout!r}) in its quantization_config."
            )
    elif layout == "words":
        numbers, zeros = _from_words(numbers, bits), None if zeros is None else _from_words(zeros.T, bits).T
    elif layout == "nibbles":  # two's complement
        numbers = _nibbles(numbers.view(torch.uint8)).view(torch.int8) << 4 >> 4
    elif layout != "plain":
        numbers = _nibbles(numbers.flatten(1))

    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    scales = _finite(scales.float(), tensors, specs["scales"].name).view(*scales.shape or (1, 1))
    return Unpacked(
        numbers[:rows, :columns],
        scales.repeat_interleave(encoding.group_rows or rows, dim=0)[:rows],
        None if zeros is None else -zeros[:rows].float(),
        _finite(1 / read("divisor").float(), tensors, specs["divisor"].name) if "divisor" in specs else None,
        stored.group_size,
        column_order(tensors, stored),
    )


def column_order(tensors: Tensors, stored: Stored) -> Tensor | None:
    """The columns group by group, or `None` if they lie so. The tensor decides, whatever is declared."""
    if (spec := stored.specs(tensors).get("group_index")) is None:
        return None
    columns = torch.arange(stored.shape[-1], device="cpu")
    groups, order = tensors.read(*spec).long().sort(stable=True)
    if not torch.equal(groups, columns // stored.group_size):
        raise GraphcompError(
            f"{tensors.source(spec.name)} does not put {stored.group_size} input channels in each group. "
            "Check group_size in the checkpoint's quantization_config."
        )
    return None if torch.equal(order, columns) else order


def input_scale(tensors: Tensors, experts: list[str]) -> float:
    """One for a whole product: the largest that any of its experts stores, on whichever rank."""
    names = [f"{module}.input_scale" for module in experts]
    if (scale := max(_finite(tensors.read(name, ()), tensors, name).item() for name in names)) <= 0:
        raise GraphcompError(f"{tensors.source(names[0])} and its like are not positive. Calibrate again.")
    return scale


def idle_bias(tensors: Tensors, stored: Stored) -> list[Spec]:
    """For a layer that has no bias: AutoGPTQ stores one all the same, full of zeros."""
    spec = Spec(f"{stored.module}.bias", stored.shape[:1])
    is_idle = stored.encoding.layout == "gptq" and spec.name in tensors and not tensors.read(*spec).any()
    return [spec] if is_idle else []


def _finite(scales: Tensor, tensors: Tensors, name: str) -> Tensor:
    if not scales.isfinite().all():
        raise GraphcompError(f"{tensors.source(name)} holds a NaN or an infinity. Quantise the model again.")
    return scales


def _from_words(words: Tensor, bits: int) -> Tensor:
    """Each int32 holds several numbers of a row, the first in the lowest bits, each raised to be unsigned."""
    fields = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return ((_nibbles(fields) if bits == 4 else fields) - (1 << bits - 1)).view(torch.int8)


def _nibbles(pairs: Tensor) -> Tensor:
    """The even column is in the low bits."""
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(1)
