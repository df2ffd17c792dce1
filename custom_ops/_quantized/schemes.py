"""The quantisation schemes, and what each computes in plain torch.

A dynamic activation scale belongs to one token, so neither padding nor a neighbour can change a row.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphcomp._compiler.launch import has_kernels
from graphcomp._errors import GraphcompError

FP8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127.0, FP8: 448.0}
TINY = 1e-10  # stands in for the largest magnitude of a row of zeros


class Scheme(NamedTuple):
    bits: int  # of a weight
    weights: torch.dtype  # what a weight is once unpacked
    activations: torch.dtype | None  # None leaves them floating, and gives the weights offsets
    group_sizes: tuple[int | None, ...]  # columns that may share a scale, the default first; None is a row


SCHEMES = {
    "w8a8": Scheme(8, torch.int8, torch.int8, (None,)),
    "w8a16": Scheme(8, torch.int8, None, (None, 128, 64)),
    "w4a8": Scheme(4, torch.int8, FP8, (128, 64)),
    "fp8": Scheme(8, FP8, FP8, (128, 64)),
}


class Packed(NamedTuple):
    """The tensors of a logical `[..., N, K]` weight, which is `(unpacked values + offsets) * scales`."""

    values: Tensor  # int8 [..., N, K], which for "fp8" holds e4m3 bits; or [..., N, K / 2] as `pack` makes it
    scales: Tensor  # float32 [..., N, groups]
    offsets: Tensor | None  # like the scales, in "w8a16" alone
    input_scale: Tensor | None  # float32 [1], where the activations' scale is static


def scheme_named(name: str) -> Scheme:
    if not isinstance(name, str) or name not in SCHEMES:
        raise GraphcompError(f"Unknown quantisation scheme {name!r}. Use one of {', '.join(SCHEMES)}.")
    return SCHEMES[name]


def check_device(name: str, device: torch.device) -> None:
    if scheme_named(name).activations == FP8 and has_kernels(device):
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < (8, 9):
            raise GraphcompError(
                f"{name} needs FP8, which {torch.cuda.get_device_name(device)} (compute capability "
                f"{major}.{minor}) lacks. Use w8a8 or w8a16, or a GPU of capability 8.9 or more."
            )


def pack(numbers: Tensor, group_size: int) -> Tensor:
    """Numbers in [-8, 7], two to a byte, each plus 8.

    A group's first half lies in the low nibbles and its second in the high ones, so that one mask frees a
    run of neighbouring columns. Read as e4m3, a lone nibble is its own number over 512.
    """
    low, high = (numbers + 8).to(torch.uint8).unflatten(-1, (-1, 2, group_size // 2)).unbind(-2)
    return (low | high << 4).flatten(-2).view(torch.int8)


def unpack(weight: Packed, name: str) -> Tensor:
    """The plain numbers `[..., N, K]`, as int8 or e4m3."""
    if SCHEMES[name].bits == 8:
        return weight.values.view(SCHEMES[name].weights)
    groups = weight.values.unflatten(-1, (weight.scales.shape[-1], -1))
    return (torch.cat((groups & 15, groups >> 4 & 15), -1) - 8).flatten(-2)


def dequantize(weight: Packed, name: str) -> Tensor:
    """The weight that the numbers stand for, in float32."""
    groups = unpack(weight, name).float().unflatten(-1, (weight.scales.shape[-1], -1))
    if weight.offsets is not None:
        groups += weight.offsets[..., None]
    return groups.mul_(weight.scales[..., None]).flatten(-2)


def quantize_rows(x: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`x` as int8 or e4m3 numbers, held in float32, and their scale: the one given, or one for each row."""
    x, largest = x.float(), LARGEST[dtype]
    if scale is None:
        peak = x.abs().amax(-1, keepdim=True).clamp_min(TINY)
        scale = peak / torch.full_like(peak, largest)  # a GPU would multiply by a plain number's reciprocal
    numbers = (x / scale).clamp(-largest, largest)
    if dtype == FP8:
        return numbers.to(FP8).float(), scale
    whole = numbers.trunc()
    return whole + ((numbers - whole) * 2).trunc(), scale  # halves go away from zero


def linear_reference(x: Tensor, weight: Packed, name: str) -> Tensor:
    """`[..., K]` times an `[N, K]` weight, in float32."""
    dtype = SCHEMES[name].activations
    with torch.autocast(x.device.type, enabled=False):
        if dtype is None:
            return F.linear(x.float(), dequantize(weight, name))
        numbers, scale = quantize_rows(x, dtype, weight.input_scale)
        if dtype == FP8:
            return F.linear(numbers, dequantize(weight, name)) * scale
        return F.linear(numbers, weight.values.float()) * scale * weight.scales[:, 0]
