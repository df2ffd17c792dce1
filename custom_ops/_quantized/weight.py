"""The storage of a quantised weight. Its layout is private: numbers go in and come out plain."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graphcomp._errors import GraphcompError
from graphcomp.custom_ops._checks import whole_number
from graphcomp.custom_ops._quantized import formats, lossless
from graphcomp.custom_ops._quantized.formats import DTYPES, Packed, WeightFormat, schemes_where
from graphcomp.custom_ops._quantized.rounding import rounded

_CHUNK = 1 << 24  # elements quantised at a time, which bounds the float32 temporaries


class QuantizedWeight(nn.Module):
    """A logical `[N, K]` or `[experts, N, K]` weight, uninitialised until its rows are filled.

    With `static_input`, activations are divided by `input_scale`, which the caller sets, and not by a scale
    worked out for each token. With `reordered`, a group's columns need not be neighbours. They are stored as
    neighbours all the same, so the input's channels must be taken in `order`.
    """

    values: Tensor
    scales: Tensor
    offsets: Tensor | None
    input_scale: Tensor | None
    _is_ordered = False  # some rows have been stored in `order`

    def __init__(
        self,
        shape: Sequence[int],
        scheme: str,
        *,
        group_size: int | None = None,
        static_input: bool = False,
        reordered: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        format = formats.format_named(scheme, static_input)
        self.shape = tuple(whole_number("Each size of a quantised weight", size) for size in shape)
        *rows, depth = self.shape
        group_size = format.group_sizes[0] if group_size is None else group_size
        if group_size == depth and None in format.group_sizes:
            group_size = None
        if group_size not in format.group_sizes:
            known = " or ".join(str(size or "None (whole rows)") for size in format.group_sizes)
            raise GraphcompError(f"The group size of {scheme} must be {known}, got {group_size!r}.")
        if group_size and depth % group_size:
            other = next(
                (f"a group size of {n}, or " for n in format.group_sizes if n and depth % n == 0), ""
            )
            ungrouped = schemes_where(lambda each: None in each.group_sizes)
            raise GraphcompError(
                f"The group size of {scheme}, {group_size}, does not divide a layer's {depth} input "
                f"channels. Use {other}{ungrouped} with no groups."
            )
        if format.is_lossless and (depth % 4 or depth > lossless.MAX_DEPTH or reordered):
            raise GraphcompError(
                f"{scheme} takes up to {lossless.MAX_DEPTH} input channels, in order and in multiples of 4, "
                f"got {depth}. Leave this layer floating."
            )
        if depth * format.bits % 8:
            raise GraphcompError(f"{scheme} needs an even number of input channels, got {depth}.")
        if reordered and len(rows) > 1:
            raise GraphcompError("The input channels of experts cannot be reordered.")
        if static_input and format.activations is None:
            raise GraphcompError(
                f"{scheme} does not quantise activations, so it takes no static input scale."
            )
        self._scheme, self.group_size = format.name, group_size or depth
        groups = format.scales_in_row(depth, self.group_size)
        values = torch.empty(*rows, depth * format.bits // 8, dtype=torch.int8, device=device)
        formats.check_device(format, values.device)
        self.register_buffer("values", values)
        scale_dtype = format.scale_dtype if format.scales == "float" else torch.int8
        self.register_buffer("scales", values.new_zeros(*rows, groups, dtype=scale_dtype))
        offsets = None
        if format.has_offsets and not format.has_joined_offsets:
            offsets = values.new_empty(*rows, groups, dtype=torch.float32)
        if format.has_row_scales:
            offsets = values.new_empty(*rows, 1, dtype=torch.float32)
        if format.is_lossless:
            offsets = values.new_zeros(*rows, lossless.slots_for(depth), dtype=torch.int32)
            self.register_load_state_dict_pre_hook(_fit_lists)
        self.register_buffer("offsets", offsets)
        if reordered:
            self.register_buffer("column_order", values.new_empty(depth, dtype=torch.int32))
        self.register_buffer(
            "input_scale", values.new_empty(1, dtype=torch.float32) if static_input else None
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if scheme := state.pop("scheme", None):  # saved by release 0.1.0, whose "fp8" quantised activations
            state["_scheme"] = "fp8a8" if scheme == "fp8" else scheme
        super().__setstate__(state)

    @property
    def scheme(self) -> str:
        return self._scheme

    @property
    def format(self) -> WeightFormat:
        return formats.FORMATS[self.scheme]  # looked up, because a pickle holds the name alone

    @property
    def order(self) -> Tensor | None:
        """The input channel that each stored column meets, if they are reordered."""
        return getattr(self, "column_order", None)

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
        """Fill the rows from `start` with floats `[rows, K]`, rounded unless the scheme is lossless."""
        step = max(1, _CHUNK // self.shape[-1])
        self._rows(weight, start, expert)
        for at in range(0, len(weight), step):
            if self.format.is_lossless:
                self._pack(weight[at : at + step].to(self.values.device), start + at, expert)
                continue
            floats = weight[at : at + step].to(self.values.device).float().contiguous()
            groups = floats.unflatten(1, (-1, self.group_size))
            low, high = groups.aminmax(dim=2)
            if not (high - low).isfinite().all():
                raise GraphcompError(
                    "This weight holds numbers that are not finite, so it has no scale. Mend them first."
                )
            numbers, scales, *rest = rounded(groups, self.format)
            offsets, overall = (None if each is None else each[..., 0] for each in rest)
            self.fill_(numbers.flatten(1), scales[..., 0], offsets, start + at, expert, global_scale=overall)

    @torch.no_grad()
    def fill_(
        self,
        numbers: Tensor,
        scales: Tensor,
        offsets: Tensor | None = None,
        start: int = 0,
        expert: int | None = None,
        *,
        global_scale: Tensor | None = None,
        group_index: Tensor | None = None,
    ) -> None:
        """Fill the rows from `start` with `(numbers + offsets) * scales * global_scale`.

        Args:
            numbers: `[rows, K]`: e4m3, int8 (within [-8, 7] for 4 bits), or the uint8 codes of e2m1.
            scales: They broadcast to `[rows, K / group_size]`. Powers of two may be uint8: exponent + 127.
            offsets: Likewise.
            global_scale: It broadcasts to `[rows, 1]`.
            group_index: `[K]`: the group of each column, for a `reordered` weight.
        """
        format, rows = self.format, self._rows(numbers, start, expert)
        if format.is_lossless:
            raise GraphcompError(f"{self.scheme} weights have no scales. Fill them with quantize_.")
        if offsets is not None and not format.has_offsets:
            others = schemes_where(lambda each: each.has_offsets)
            raise GraphcompError(f"{self.scheme} weights are symmetric. Only {others} takes offsets.")
        if global_scale is not None and not format.has_row_scales:
            raise GraphcompError(f"{self.scheme} takes no global scale. Multiply the scales by it.")
        held = self.scales[rows][:, : self.shape[-1] // self.group_size]
        wanted = held.shape
        for given, shape in ((scales, wanted), (offsets, wanted), (global_scale, (wanted[0], 1))):
            sizes = () if given is None else given.shape
            pairs = zip(sizes[::-1], shape[::-1], strict=False)
            if len(sizes) > 2 or any(size not in (1, full) for size, full in pairs):
                raise GraphcompError(
                    f"Scales and offsets must broadcast to {list(shape)}, got {list(sizes)}."
                )
        if format.scales == "e8m0" and scales.dtype == torch.uint8:
            scales = scales.view(format.scale_dtype)
        scales = self._narrowed("scales", scales, format.scale_dtype)
        if format.has_joined_offsets:
            offsets = self._narrowed("offsets", torch.zeros(()) if offsets is None else offsets, torch.int8)
            if (offsets.float().abs() > 16).any():  # kernels add them in 16-bit floats
                raise GraphcompError(f"The offsets of {self.scheme} must lie in [-16, 16].")
            scales = formats.join_offsets(scales, offsets.to(scales.device))
        numbers = self._checked(numbers.to(self.values.device))
        if self.order is not None or group_index is not None:
            numbers = numbers[:, self._order_of(group_index, is_whole=len(numbers) == self.shape[0])]
        self.values[rows] = formats.pack(numbers, format, self.group_size)
        self.scales[rows] = 0  # kernels multiply by the padding too, and `to_empty` leaves anything there
        held.copy_(scales.view(self.scales.dtype))
        if self.offsets is not None:
            given, neutral = (global_scale, 1.0) if format.has_row_scales else (offsets, 0.0)
            self.offsets[rows].copy_(torch.tensor(neutral) if given is None else given)

    def dequantize(self, expert: int | None = None) -> Tensor:
        """The whole weight, or one expert's, in float32."""
        packed = self.packed if expert is None else self.packed.part(expert)
        weight = formats.dequantize(packed, self.format)
        return weight if self.order is None else weight[:, self.order.argsort()]

    def _pack(self, floats: Tensor, start: int, expert: int | None) -> None:
        """Lengthen every row's list if one of these needs it."""
        narrow, rows = floats.bfloat16(), self._rows(floats, start, expert)
        if floats.dtype != narrow.dtype and not ((narrow == floats) | floats.isnan()).all():
            raise GraphcompError(
                f"{self.scheme} holds bfloat16 numbers, which would round these {floats.dtype} weights. "
                "Use the model in bfloat16, or leave it floating."
            )
        self.values[rows], self.scales[rows], lists = lossless.pack(narrow)
        held: Any = self.offsets
        if (lacking := lists.shape[1] - held.shape[-1]) > 0:
            self.offsets = held = F.pad(held, (0, lacking))
        held[rows] = F.pad(lists, (0, held.shape[-1] - lists.shape[1]))

    def _checked(self, numbers: Tensor) -> Tensor:
        """The numbers, with e4m3 as its bits."""
        kind = self.format.numbers
        if numbers.dtype != DTYPES[kind]:
            raise GraphcompError(f"{self.scheme} weights must be {DTYPES[kind]}, got {numbers.dtype}.")
        if kind == "e4m3":
            numbers = numbers.view(torch.int8)
            if (numbers & 127 == 127).any():
                raise GraphcompError(f"These {self.scheme} weights hold NaN. Mend them first.")
        elif self.format.bits == 4:
            least, most = (-8, 7) if kind == "int4" else (0, 15)
            if ((numbers < least) | (numbers > most)).any():
                raise GraphcompError(
                    f"{self.scheme} weights must lie in [{least}, {most}], "
                    f"got {numbers.min():d} to {numbers.max():d}."
                )
        return numbers

    def _narrowed(self, name: str, given: Tensor, dtype: torch.dtype) -> Tensor:
        """Scales or offsets as they are stored. A type of 8 bits must hold them exactly."""
        narrow = given.to(dtype)
        if dtype != torch.float32:
            fits = narrow.float() == given.float() if dtype.itemsize == 1 else narrow.isfinite()
            if not fits.all():
                misfit = given.float()[~fits][0].item()
                raise GraphcompError(f"The {name} of {self.scheme} must fit {dtype}, got {misfit}.")
        return narrow

    def _order_of(self, group_index: Tensor | None, is_whole: bool) -> Tensor:
        """Set `order`, which all rows share."""
        if self.order is None:
            raise GraphcompError("A group_index needs a weight that was made with reordered=True.")
        in_order = torch.arange(self.shape[-1], device=self.order.device) // self.group_size
        groups, order = (in_order if group_index is None else group_index.to(in_order)).sort(stable=True)
        if not torch.equal(groups, in_order):
            raise GraphcompError(
                f"A group_index must put {self.group_size} of the {len(in_order)} columns in each group."
            )
        if self._is_ordered and not is_whole and not torch.equal(self.order.long(), order):
            raise GraphcompError("The rows of one weight must all have the same group_index.")
        self._is_ordered = True
        return self.order.copy_(order)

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


def _fit_lists(weight: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Before a state dict is loaded: the length of a lossless weight's lists depends on its numbers."""
    if (lists := state.get(f"{prefix}offsets")) is not None and lists.shape != weight.offsets.shape:
        weight.offsets = weight.offsets.new_zeros(*weight.shape[:-1], lists.shape[-1])
