"""The storage of a quantised weight. Its layout is private: numbers go in and come out plain."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._checks import whole_number
from graphcomp.custom_ops._quantized import formats
from graphcomp.custom_ops._quantized.formats import DTYPES, TINY, Packed, WeightFormat, schemes_where

_CHUNK = 1 << 24  # elements quantised at a time, which bounds the float32 temporaries


class QuantizedWeight(nn.Module):
    """A logical `[N, K]` or `[experts, N, K]` weight, uninitialised until its rows are filled.

    With `static_input`, activations are divided by `input_scale`, which the caller sets, and not by a scale
    worked out for each token.
    """

    values: Tensor
    scales: Tensor
    offsets: Tensor | None
    input_scale: Tensor | None

    def __init__(
        self,
        shape: Sequence[int],
        scheme: str,
        *,
        group_size: int | None = None,
        static_input: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        format = formats.format_named(scheme)
        self.shape = tuple(whole_number("Each size of a quantised weight", size) for size in shape)
        *rows, depth = self.shape
        group_size = format.group_sizes[0] if group_size is None else group_size
        if group_size not in format.group_sizes:
            known = " or ".join(str(size or "None (whole rows)") for size in format.group_sizes)
            raise GraphcompError(f"The group size of {scheme} must be {known}, got {group_size!r}.")
        if group_size and depth % group_size:
            other = "a group size of 64, or " if depth % 64 == 0 else ""
            ungrouped = schemes_where(lambda each: None in each.group_sizes)
            raise GraphcompError(
                f"The group size of {scheme}, {group_size}, does not divide a layer's {depth} input "
                f"channels. Use {other}{ungrouped} with no groups."
            )
        if static_input and format.activations is None:
            raise GraphcompError(
                f"{scheme} does not quantise activations, so it takes no static input scale."
            )
        self.scheme, self.group_size = scheme, group_size or depth
        groups = depth // self.group_size
        values = torch.empty(*rows, depth * format.bits // 8, dtype=torch.int8, device=device)
        formats.check_device(format, values.device)
        self.register_buffer("values", values)
        self.register_buffer("scales", values.new_empty(*rows, groups, dtype=format.scale_dtype))
        self.register_buffer("offsets", torch.empty_like(self.scales) if format.has_offsets else None)
        self.register_buffer(
            "input_scale", values.new_empty(1, dtype=torch.float32) if static_input else None
        )

    @property
    def format(self) -> WeightFormat:
        return formats.FORMATS[self.scheme]  # looked up, because a pickle holds the name alone

    @property
    def packed(self) -> Packed:
        return Packed(self.values, self.scales, self.offsets, self.input_scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedWeight":
        """Follow a model to another device, but not to another dtype, which would round the scales."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(moved, recurse)

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, {self.scheme}"

    @torch.no_grad()
    def quantize_(self, weight: Tensor, start: int = 0, expert: int | None = None) -> None:
        """Fill the rows from `start` with floats `[rows, K]`, each rounded to the nearest number."""
        format, step = self.format, max(1, _CHUNK // self.shape[-1])
        self._rows(weight, start, expert)
        for at in range(0, len(weight), step):
            groups = weight[at : at + step].to(self.values.device).float().unflatten(1, (-1, self.group_size))
            low, high = groups.aminmax(dim=2, keepdim=True)
            if not (high - low).isfinite().all():
                raise GraphcompError(
                    "This weight holds numbers that are not finite, so it has no scale. Mend them first."
                )
            offsets = None
            if format.has_offsets:
                # The range takes in zero, so that an offset is a small whole number.
                low, high = low.clamp_max(0), high.clamp_min(0)
                scales = (high - low).clamp_min(TINY) / 255
                offsets = (low / scales).round() + 128
                numbers = ((groups / scales).round() - offsets).clamp(-128, 127)
            elif format.bits == 4:
                # A scale may be negative, which gives the longer end of [-8, 7] to the larger extreme.
                scales = torch.maximum(torch.maximum(high, -low) / 8, torch.minimum(high, -low) / 7)
                scales = scales.clamp_min(TINY) * torch.where(high > -low, -1, 1)
                numbers = (groups / scales).round().clamp(-8, 7)
            else:
                numbers, scales = formats.quantize_rows(groups, format.numbers)
            offsets = None if offsets is None else offsets[..., 0]
            self.fill_(
                numbers.flatten(1).to(DTYPES[format.numbers]), scales[..., 0], offsets, start + at, expert
            )

    @torch.no_grad()
    def fill_(
        self,
        numbers: Tensor,
        scales: Tensor,
        offsets: Tensor | None = None,
        start: int = 0,
        expert: int | None = None,
    ) -> None:
        """Fill the rows from `start` with `(numbers + offsets) * scales`.

        `numbers` is `[rows, K]`: e4m3 or int8, and within [-8, 7] for 4 bits. `scales` and `offsets`
        broadcast to `[rows, K / group_size]`.
        """
        format, rows = self.format, self._rows(numbers, start, expert)
        if numbers.dtype != DTYPES[format.numbers]:
            raise GraphcompError(
                f"{self.scheme} weights must be {DTYPES[format.numbers]}, got {numbers.dtype}."
            )
        if offsets is not None and self.offsets is None:
            others = schemes_where(lambda each: each.has_offsets)
            raise GraphcompError(f"{self.scheme} weights are symmetric. Only {others} takes offsets.")
        wanted = self.scales[rows].shape
        for given in (scales, offsets) if offsets is not None else (scales,):
            pairs = zip(given.shape[::-1], wanted[::-1], strict=False)
            if given.dim() > 2 or any(size not in (1, full) for size, full in pairs):
                raise GraphcompError(
                    f"Scales and offsets must broadcast to {list(wanted)}, got {list(given.shape)}."
                )
        numbers = numbers.to(self.values.device)
        if format.bits == 4:
            if ((numbers < -8) | (numbers > 7)).any():
                raise GraphcompError(
                    f"{self.scheme} weights must lie in [-8, 7], got {numbers.min():d} to {numbers.max():d}."
                )
            numbers = formats.pack(numbers, self.group_size)
        self.values[rows] = numbers.view(torch.int8)
        self.scales[rows].copy_(scales)
        if self.offsets is not None:
            self.offsets[rows].copy_(torch.zeros(()) if offsets is None else offsets)

    def dequantize(self, expert: int | None = None) -> Tensor:
        """The whole weight, or one expert's, in float32."""
        packed = self.packed if expert is None else self.packed.of_expert(expert)
        return formats.dequantize(packed, self.format)

    def _rows(self, given: Tensor, start: int, expert: int | None) -> tuple[int | slice, ...]:
        *experts, count, depth = self.shape
        fits = given.dim() == 2 and given.shape[1] == depth and 0 <= start <= count - len(given)
        if not fits or (expert not in range(experts[0]) if experts else expert is not None):
            place = f"row {start}" if expert is None else f"row {start} of expert {expert}"
            raise GraphcompError(
                f"A {list(self.shape)} weight has no room for {list(given.shape)} at {place}."
            )
        rows = slice(start, start + len(given))
        return (rows,) if expert is None else (expert, rows)
