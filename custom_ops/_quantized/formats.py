"""The weight formats, and what each computes in plain torch.

Users choose a format by its name, the *scheme*. The names appear in `FORMATS` alone: kernels, fusion, experts
and loaders ask the `WeightFormat` about its fields.

A dynamic activation scale belongs to one token, so neither padding nor a neighbour can change a row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._codegen.launch import has_kernels
from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._quantized import lossless

# The types that hold unpacked numbers. Those of e2m1 are held as their codes, which index `E2M1`.
DTYPES = {"int4": torch.int8, "int8": torch.int8, "e4m3": torch.float8_e4m3fn, "e2m1": torch.uint8}
E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
TINY = 1e-10  # stands in for the largest magnitude of a row of zeros


@dataclass(frozen=True)
class WeightFormat:
    """How a weight is stored and multiplied. Kernels get it whole, as a compile-time constant."""

    name: str
    numbers: str  # the type of the weights: from `DTYPES`, or "bfloat16" as `lossless.py` packs it
    activations: str | None  # what each token is quantised to; None leaves it floating
    group_sizes: tuple[int | None, ...]  # columns that may share a scale, the default first; None is a row
    has_offsets: bool = False  # negated zero points, one beside each scale
    scale_dtype: torch.dtype = torch.float32  # one of 8 bits is stored as int8, which every GPU can load
    has_row_scales: bool = False  # a float32 for each row multiplies the scales of its groups
    at_load: bool = True  # `quantize=` offers it

    def __post_init__(self) -> None:
        least = 16 if self.numbers == "e2m1" else 32
        if any(size and (size < least or size & size - 1) for size in self.group_sizes):
            raise ValueError(
                f"The kernels take groups of {self.numbers} that are powers of two from {least}."
            )

    @property
    def bits(self) -> int:
        return {"int4": 4, "e2m1": 4, "bfloat16": 12}.get(self.numbers, 8)

    @property
    def is_lossless(self) -> bool:
        return self.numbers == "bfloat16"

    @property
    def scales(self) -> str:
        return {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}.get(self.scale_dtype, "float")

    @property
    def is_decoded(self) -> bool:
        """Whether tensor cores get the weights as floats that are scaled already."""
        return self.activations is None and self.numbers != "int8" and not self.is_lossless

    @property
    def prepares_input(self) -> bool:
        """Whether a kernel must quantise or reorder several rows of input before the product reads them."""
        return not self.is_decoded and not self.is_lossless

    @property
    def has_joined_offsets(self) -> bool:
        """Whether each offset lies inside its scale. See `join_offsets`."""
        return self.has_offsets and self.is_decoded

    @property
    def product(self) -> str:
        """What the kernels multiply. Formats that agree in this share their code and their tiles."""
        return f"{self.numbers} x {self.activations or 'float'}"

    def sums_by_group(self, group_size: int, depth: int) -> bool:
        """Whether a product adds up each group apart. FP8 tensor cores are too coarse for a long sum."""
        return (group_size < depth and not self.is_decoded) or self.activations == "e4m3"

    def holds_row(self, depth: int, dtype: torch.dtype) -> bool:
        """Whether one row needs no tensor cores. `one_row.py` holds it whole, and would round float32."""
        if self.is_lossless:
            return True
        most = 16384 if self.numbers == "e4m3" else 32768
        is_exact = self.activations is not None or dtype != torch.float32
        return depth <= most and is_exact and self.product != "e4m3 x e4m3"

    def multiplies_in_float32(self, dtype: torch.dtype) -> bool:
        """Whether tensor cores would round floating activations of this type, or the weights to it."""
        return (
            dtype != torch.bfloat16 if self.is_lossless else dtype == torch.float32 and not self.activations
        )

    def run(self, group_size: int) -> int:
        """The columns that `pack` takes together."""
        return group_size if self.activations else 2

    def scales_in_row(self, depth: int, group_size: int) -> int:
        """Scales of one byte are padded to whole words: Triton fetches nothing smaller ahead of time."""
        groups = depth // group_size
        return groups if self.scales == "float" else -(-groups // 4) * 4

    def group_size_of(self, values: Tensor, scales: Tensor) -> int:
        """The columns that share a scale. Padded scales cannot tell, but their formats have only one size."""
        if self.scales != "float":
            return self.group_sizes[0] or 0
        return values.shape[-1] * 8 // self.bits // scales.shape[-1]

    def planes_run(self, group_size: int) -> int:
        """How many neighbouring columns `pack` reorders together, into the planes of `decoding.py`.

        Planes of 16 columns suit all tensor cores. Small groups of 4 bits get planes of 8, which suit only
        Hopper's, so that the 16 bytes that a thread of `one_row.py` loads span as few groups as they can.
        """
        return 64 if self.bits == 4 and group_size >= 64 else 32


FORMATS = {
    each.name: each
    for each in (
        WeightFormat("w8a8", "int8", "int8", (None,)),
        WeightFormat("w8a16", "int8", None, (None, 128, 64, 32), has_offsets=True),
        WeightFormat("w4a8", "int4", "e4m3", (128, 64)),
        WeightFormat("w4a16", "int4", None, (128, 64, 32, None), has_offsets=True),
        WeightFormat("fp8", "e4m3", None, (128, 64, None)),
        WeightFormat("fp8a8", "e4m3", "e4m3", (128, 64), at_load=False),
        WeightFormat(
            "nvfp4", "e2m1", None, (16,), False, torch.float8_e4m3fn, has_row_scales=True, at_load=False
        ),
        WeightFormat("mxfp4", "e2m1", None, (32,), False, torch.float8_e8m0fnu, at_load=False),
        WeightFormat("lossless", "bfloat16", None, (None,), scale_dtype=torch.int32),
    )
}


class Packed(NamedTuple):
    """The tensors of a logical `[..., N, K]` weight, which is `(unpacked values + offsets) * scales`.

    A lossless one has its headers in place of scales, and its lists in place of offsets.
    """

    values: Tensor  # int8 [..., N, K] or [..., N, K / 2], as `pack` makes it
    scales: Tensor  # [..., N, groups], with any padding
    offsets: Tensor | None  # like the scales, where the format has them apart; or its row scales, [..., N, 1]
    input_scale: Tensor | None  # float32 [1], where the activations' scale is static

    @property
    def offsets_per_row(self) -> int:
        return 1 if self.offsets is None else self.offsets.shape[-1]

    def part(self, index: int | slice) -> "Packed":
        """One expert, or some rows of a layer."""
        offsets = None if self.offsets is None else self.offsets[index]
        return Packed(self.values[index], self.scales[index], offsets, self.input_scale)


def format_named(scheme: str, static_input: bool = False) -> WeightFormat:
    if not isinstance(scheme, str) or scheme not in FORMATS:
        raise GraphcompError(f"Unknown quantisation scheme {scheme!r}. Use one of {', '.join(FORMATS)}.")
    return FORMATS["fp8a8" if scheme == "fp8" and static_input else scheme]


def schemes_where(test: Callable[[WeightFormat], object]) -> str:
    """The names of the formats that pass `test`, for a message that says what to use instead."""
    return " or ".join(name for name, each in FORMATS.items() if test(each))


def check_device(format: WeightFormat, device: torch.device) -> None:
    if format.activations == "e4m3" and has_kernels(device):
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < (8, 9):
            others = schemes_where(lambda each: each.activations != "e4m3")
            raise GraphcompError(
                f"{format.name} needs FP8, which {torch.cuda.get_device_name(device)} (compute capability "
                f"{major}.{minor}) lacks. Use {others}, or a GPU of capability 8.9 or more."
            )


def pack(numbers: Tensor, format: WeightFormat, group_size: int) -> Tensor:
    """Numbers as they are stored. Those of 4 bits go two to a byte, and integers among them plus 8.

    A run's first half lies in the low nibbles and its second in the high ones. Where a run is a group, one
    mask frees neighbouring columns, and a lone nibble, read as e4m3, is its own number over 512.
    """
    if format.is_decoded:
        numbers = _transposed(numbers, format.planes_run(group_size), (16 // format.bits, -1))
    if format.bits == 8:
        return numbers
    codes = (numbers + 8).to(torch.uint8) if format.numbers == "int4" else numbers
    low, high = codes.unflatten(-1, (-1, 2, format.run(group_size) // 2)).unbind(-2)
    return (low | high << 4).flatten(-2).view(torch.int8)


def unpack(weight: Packed, format: WeightFormat) -> Tensor:
    """The plain numbers `[..., N, K]`, in float32."""
    codes = weight.values
    group_size = format.group_size_of(codes, weight.scales)
    if format.bits == 4:
        runs = codes.unflatten(-1, (-1, format.run(group_size) // 2))
        codes = torch.cat((runs & 15, runs >> 4 & 15), -1).flatten(-2)
    if format.is_decoded:
        codes = _transposed(codes, format.planes_run(group_size), (-1, 16 // format.bits))
    if format.bits == 8:
        return codes.view(DTYPES[format.numbers]).float()
    if format.numbers == "int4":
        return (codes - 8).float()
    return torch.tensor(E2M1, dtype=torch.float32, device=codes.device)[codes.int()]


def _transposed(numbers: Tensor, run: int, shape: tuple[int, int]) -> Tensor:
    """Each run, as a matrix of this shape. No kernel takes a row that ends in part of a run."""
    if numbers.shape[-1] % run:
        return numbers
    return numbers.unflatten(-1, (-1, run)).unflatten(-1, shape).mT.flatten(-3)


def join_offsets(scales: Tensor, offsets: Tensor) -> Tensor:
    """float32 scales, each with its int8 offset in place of its last byte. 16-bit scales lose nothing.

    A product then loads one word for each group. Triton would fetch nothing smaller ahead of time.
    """
    return (scales.view(torch.int32) + 128 & -256 | offsets.int() & 255).view(torch.float32)


def dequantize(weight: Packed, format: WeightFormat) -> Tensor:
    """The weight that the numbers stand for, in float32."""
    if format.is_lossless:
        return lossless.unpack(*weight[:3]).float()  # type: ignore[arg-type]
    groups = unpack(weight, format).unflatten(-1, (-1, format.group_size_of(weight.values, weight.scales)))
    scales = weight.scales.view(format.scale_dtype)[..., : groups.shape[-2]].float()
    if format.has_joined_offsets:
        words = scales.view(torch.int32)
        scales = (words & -256).view(torch.float32)
        groups += words.to(torch.int8)[..., None]
    elif weight.offsets is not None and format.has_row_scales:
        scales = scales * weight.offsets
    elif weight.offsets is not None:
        groups += weight.offsets[..., None]
    return groups.mul_(scales[..., None]).flatten(-2)


def quantize_rows(x: Tensor, kind: str, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`x` as int8 or e4m3 numbers, held in float32, and their scale: the one given, or one for each row."""
    x, largest = x.float(), 448.0 if kind == "e4m3" else 127.0
    if scale is None:
        peak = x.abs().amax(-1, keepdim=True).clamp_min(TINY)
        scale = peak / torch.full_like(peak, largest)  # a GPU would multiply by a plain number's reciprocal
    numbers = (x / scale).clamp(-largest, largest)
    if kind == "e4m3":
        return numbers.to(DTYPES[kind]).float(), scale
    whole = numbers.trunc()
    return whole + ((numbers - whole) * 2).trunc(), scale  # halves go away from zero


def linear_reference(x: Tensor, weight: Packed, format: WeightFormat) -> Tensor:
    """`[..., K]` times an `[N, K]` weight, in float32."""
    with torch.autocast(x.device.type, enabled=False):
        if format.activations is None:
            return F.linear(x.float(), dequantize(weight, format))
        numbers, scale = quantize_rows(x, format.activations, weight.input_scale)
        if format.activations == "e4m3":
            return F.linear(numbers, dequantize(weight, format)) * scale
        return F.linear(numbers, weight.values.float()) * scale * weight.scales[:, 0]
