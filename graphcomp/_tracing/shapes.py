"""Tensor layouts whose sizes may be expressions over `s`, the sizes of a call. `s[0]` counts its tokens."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Size = int | str
Sizes = tuple[int, ...]

TOKENS = "s[0]"
_FACTOR = r"(?:\d+|s\[[1-9]\d*\])"
_MULTIPLE_OF_TOKENS = re.compile(rf"(?:{_FACTOR}\*)*s\[0\](?:\*{_FACTOR})*")


def evaluate(size: Any, sizes: Sequence[Any]) -> Any:
    """The value of an expression, for real or symbolic `sizes`."""
    return _compiled(size)(sizes) if isinstance(size, str) else size


@functools.lru_cache(maxsize=4096)
def _compiled(expr: str) -> Callable[[Sequence[Any]], Any]:
    def fold(pair: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        return lambda *values: functools.reduce(pair, values)

    scope = {"math": math, "torch": torch, "max": fold(torch.sym_max), "min": fold(torch.sym_min)}
    return eval(f"lambda s: {expr}", scope)


def varies(size: Any) -> bool:
    """Whether a size depends on the token count."""
    return isinstance(size, str) and TOKENS in size


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def matches(self, shape: Sequence[int], stride: Sequence[int]) -> bool:
        """Equal sizes, and equal strides wherever a stride is used."""
        return self.shape == tuple(shape) and all(
            size <= 1 or ours == theirs for size, ours, theirs in zip(shape, self.stride, stride, strict=True)
        )

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        steps = zip(self.shape, self.stride, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    @property
    def overlaps(self) -> bool:
        """Whether two indices might share an element."""
        reach = 1
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1:
                if stride < reach:
                    return True
                reach += (size - 1) * stride
        return False


@dataclass(frozen=True)
class Spec:
    """A layout for every call of a trace."""

    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor, expr: Callable[[Any], Size]) -> "Spec":
        return cls(
            tuple(map(expr, tensor.shape)), tuple(map(expr, tensor.stride())), tensor.dtype, tensor.device
        )

    def at(self, sizes: Sequence[Any]) -> Layout:
        shape = tuple(evaluate(size, sizes) for size in self.shape)
        return Layout(shape, tuple(evaluate(size, sizes) for size in self.stride), self.dtype, self.device)

    @functools.cached_property
    def token_dim(self) -> int | None:
        return next((dim for dim, size in enumerate(self.shape) if varies(size)), None)

    @property
    def is_rows(self) -> bool:
        """Whether fewer tokens only shorten one dimension, in proportion."""
        sizes = [size for size in self.shape if varies(size)]
        return len(sizes) <= 1 and all(_MULTIPLE_OF_TOKENS.fullmatch(str(size)) for size in sizes)
