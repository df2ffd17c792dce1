"""Compare tensors, allowing only for the difference that rounding explains.

A fixed tolerance gives false alarms or misses real errors. So the reference runs again in float64, and how
far that moves each row sets the tolerance there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphcomp._torch import core

NOISE_FACTOR = 8  # times the reference's own rounding error
LAST_PLACES = 4
LEAST_RELATIVE = 1e-5  # fast float32 transcendentals are good to about this

Function = Callable[[list[Any]], Sequence[Tensor]]


def difference(
    found: Tensor, expected: Tensor, other: Tensor | None = None, deep: bool = False
) -> str | None:
    """How `found` is wrong, if it is. `other` is a second right answer.

    Elements on which the right answers disagree altogether have no one value, and are passed over. `deep`
    is for a whole model, through which rounding grows.
    """
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype} {list(found.shape)}, and should be {expected.dtype} {list(expected.shape)}"
    other = expected if other is None or other.shape != expected.shape else other
    if not expected.numel():
        return None
    if expected.is_complex():
        return difference(*(torch.view_as_real(t.resolve_conj()) for t in (found, expected, other)), deep)  # type: ignore[call-arg, arg-type]
    if not expected.is_floating_point():
        count = int(((found != expected) & (other == expected)).sum())
        return f"differs in {count} of {expected.numel()} elements" if count else None

    eps = torch.finfo(expected.dtype).eps
    relative = eps**0.5 if deep else max(LAST_PLACES * eps, LEAST_RELATIVE)
    found, expected, other = (torch.atleast_2d(tensor).double() for tensor in (found, expected, other))
    is_finite = expected.isfinite() & other.isfinite()
    size, noise = (torch.where(is_finite, value, 0).abs() for value in (expected, expected - other))
    noise = noise.amax(-1, keepdim=True).clamp(min=noise.square().mean().sqrt())
    allowed = NOISE_FACTOR * noise + relative * (size + size.square().mean(-1, keepdim=True).sqrt())
    error = (found - expected).abs()
    is_wrong = (is_finite & ~(error <= allowed)) | ((expected == other) & ~is_finite & (found != expected))
    if not is_wrong.any():
        return None
    worst = torch.where(is_wrong, error.nan_to_num(torch.inf), -1).argmax()
    return (
        f"differs in {int(is_wrong.sum())} of {expected.numel()} elements, by up to "
        f"{error.flatten()[worst]:.3g} where rounding explains {allowed.flatten()[worst]:.3g}"
    )


def on_copies(
    function: Function, args: list[Any], written: Sequence[int], blank: float, wide: bool = False
) -> list[Tensor]:
    """A piece's results and then the arguments that it writes, with `args` untouched.

    What it leaves uninitialised is `blank`, so that two runs can be made to disagree there.
    """
    changed = {core.storage_id(args[index]) for index in written}
    copies: dict[tuple[int, torch.dtype], Tensor] = {}

    def widened(value: Any) -> Any:
        return torch.float64 if wide and isinstance(value, torch.dtype) and value.is_floating_point else value

    def copy(value: Any) -> Any:
        # Whole buffers are copied, so that strides and shared memory stay as the piece's views expect.
        if not isinstance(value, Tensor):
            return value
        if core.storage_id(value) not in changed and widened(value.dtype) == value.dtype:
            return value
        if (key := (core.storage_id(value), value.dtype)) not in copies:
            whole = value.as_strided((value.untyped_storage().nbytes() // value.itemsize,), (1,), 0)
            copies[key] = whole.to(widened(value.dtype), copy=True)
        return copies[key].as_strided(value.shape, value.stride(), value.storage_offset())

    def run(op: Any, values: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if core.op_name(op) == "aten::_assert_tensor_metadata":
            return None
        result = op(*map(widened, values), **{name: widened(value) for name, value in named.items()})
        if op.namespace == "aten" and "empty" in core.op_name(op):
            result.fill_(blank if result.is_floating_point() else blank != 0)
        return result

    given = list(map(copy, args))
    with core.DispatchMode(run):
        return [*function(list(given)), *(given[index] for index in written)]
