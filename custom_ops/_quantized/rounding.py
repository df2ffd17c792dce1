"""Round floating weights to a format, with no calibration data."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from graphcomp.custom_ops._quantized.formats import DTYPES, E2M1, TINY, WeightFormat, quantize_rows

# Shares of a group's range to try. Clipping its extremes a little buys finer steps for all the rest.
_SHARES = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.82)
_E2M1_SHARES = (1.0, 0.9, 1.15, 1.3, 1.5)  # Its top step is the coarsest, so a wider range can be better too.


class Rounded(NamedTuple):
    numbers: Tensor  # [rows, groups, group size]
    scales: Tensor  # [rows, groups, 1]
    offsets: Tensor | None = None  # likewise
    global_scale: Tensor | None = None  # [rows, 1, 1]


def rounded(groups: Tensor, format: WeightFormat) -> Rounded:
    """Float32 `[rows, groups, group size]` as `QuantizedWeight.fill_` takes them."""
    if format.numbers == "e2m1":
        return _e2m1(groups, format)
    low, high = groups.aminmax(dim=2, keepdim=True)
    if format.has_offsets:  # The range takes in zero, so that an offset is a small whole number.
        return _with_offsets(groups, low.clamp_max(0), high.clamp_min(0), format)
    if (
        format.bits == 4
    ):  # A scale may be negative, which gives the longer end of [-8, 7] to the larger extreme.
        scales = torch.maximum(torch.maximum(high, -low) / 8, torch.minimum(high, -low) / 7)
        scales = scales.clamp_min(TINY) * torch.where(high > -low, -1, 1)
        return Rounded((groups / scales).round().clamp(-8, 7).to(torch.int8), scales)
    numbers, scales = quantize_rows(groups, format.numbers)
    return Rounded(numbers.to(DTYPES[format.numbers]), scales)


def _with_offsets(groups: Tensor, low: Tensor, high: Tensor, format: WeightFormat) -> Rounded:
    half = 2 ** (format.bits - 1)

    def fitted(share: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        scales = ((high - low) * share / (2 * half - 1)).clamp_min(TINY / 255)
        offsets = (low * share / scales).round().clamp_min(1 - 2 * half) + half
        return (groups / scales).round_().sub_(offsets).clamp_(-half, half - 1), scales, offsets

    def restored(share: float) -> Tensor:
        numbers, scales, offsets = fitted(share)
        return numbers.add_(offsets).mul_(scales)

    numbers, scales, offsets = fitted(_best_share(groups, restored, _SHARES) if format.bits == 4 else 1.0)
    return Rounded(numbers.to(torch.int8), scales, offsets)


def _e2m1(groups: Tensor, format: WeightFormat) -> Rounded:
    sizes, magnitudes = groups.new_tensor(E2M1[:8]), groups.abs()
    peaks, row_scales = magnitudes.amax(2, keepdim=True), None
    if format.has_row_scales:  # leaves the groups' scales room for the widest share
        row_scales = peaks.amax(1, keepdim=True).clamp_min(TINY) / (6 * 256)
        magnitudes, peaks = magnitudes / row_scales, peaks / row_scales

    def fitted(share: Tensor | float) -> tuple[Tensor, Tensor]:
        scales = (peaks * share / 6).clamp_min(2.0**-9 if format.has_row_scales else TINY)
        scales = scales.to(format.scale_dtype).float()
        return torch.bucketize(magnitudes / scales, (sizes[1:] + sizes[:-1]) / 2), scales

    def restored(share: float) -> Tensor:
        codes, scales = fitted(share)
        return sizes[codes] * scales

    codes, scales = fitted(_best_share(magnitudes, restored, _E2M1_SHARES))
    return Rounded((codes + 8 * (groups < 0)).to(torch.uint8), scales, None, row_scales)


def _best_share(groups: Tensor, restored: Callable[[float], Tensor], shares: tuple[float, ...]) -> Tensor:
    """For each group, the share with the least error. Cubing it spares large weights, which matter most."""
    errors = [restored(share).sub_(groups).abs_().pow_(3).sum(2, keepdim=True) for share in shares]
    return groups.new_tensor(shares)[torch.stack(errors).min(0).indices]
