"""The options of `compile`: frozen, checked once, and passed explicitly."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from graphcomp._errors import GraphcompError

Pass = Callable[[fx.GraphModule], fx.GraphModule | None]

# Past 32 tokens, padding adds at most half, and past 256 at most a quarter.
CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, *range(256, 1025, 64))
MAX_CAPTURE_SIZES = 1024

_CHOICES: dict[str, tuple[object, ...]] = {
    "compiler": ("inductor", "eager", None),
    "mode": ("auto", "full", "piecewise", "none"),
    "padding": ("auto", "assume", "never"),
    **dict.fromkeys(("fusion", "copy_outputs", "frozen", "strict"), (True, False)),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    dynamic: Mapping[str, int | Mapping[int, str]] | None = None
    split_ops: tuple[str, ...] = ()
    compiler: Literal["inductor", "eager"] | None = "inductor"
    mode: Literal["auto", "full", "piecewise", "none"] = "auto"
    capture_sizes: tuple[int, ...] = CAPTURE_SIZES
    padding: Literal["auto", "assume", "never"] = "auto"
    fusion: bool = True
    passes: tuple[Pass, ...] = ()
    copy_outputs: bool = True
    frozen: bool = False
    strict: bool = False
    cache_dir: str | os.PathLike[str] | None = None

    def uses_graphs(self, device: torch.device) -> bool:
        is_on = device.type == "cuda" if self.mode == "auto" else self.mode != "none"
        return is_on and bool(self.capture_sizes)

    @classmethod
    def parse(cls, given: Mapping[str, Any], others: Sequence[str] = ()) -> "Options":
        """Check what a user passed, and put it in normal form. `others` are the caller's own keywords."""
        known = [field.name for field in dataclasses.fields(cls)]
        options = dict(given)
        for name, value in given.items():
            if name not in known:
                known += others
                close = difflib.get_close_matches(name, known, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
                raise GraphcompError(f"Unknown option {name!r}. {hint}")
            if name in _CHOICES and value not in _CHOICES[name]:
                choices = ", ".join(map(repr, _CHOICES[name]))
                raise GraphcompError(f"{name} must be one of {choices}, got {value!r}.")
            if name in _LISTS:
                options[name] = _items(name, value)

        sizes = options["capture_sizes"] = tuple(sorted(set(options.get("capture_sizes", CAPTURE_SIZES))))
        if len(sizes) > MAX_CAPTURE_SIZES:
            raise GraphcompError(f"capture_sizes has {len(sizes)} sizes; the limit is {MAX_CAPTURE_SIZES}.")
        if not _is_dynamic(dynamic := options.get("dynamic")):
            raise GraphcompError(
                f"dynamic must look like {{'input_ids': 0}} or {{'x': {{0: 'batch', 1: 'length'}}}}, "
                f"got {dynamic!r}."
            )
        if not isinstance(folder := options.get("cache_dir"), str | os.PathLike | None):
            raise GraphcompError(f"cache_dir must be a path, got {folder!r}.")
        return cls(**options)


_LISTS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "capture_sizes": ("positive token counts", lambda size: type(size) is int and size > 0),
    "passes": ("functions that take an fx.GraphModule", callable),
    "split_ops": ("names like 'lib::op'", lambda op: isinstance(op, str) and re.fullmatch(r"\w+::\w+", op)),
}


def _items(name: str, value: object) -> tuple[Any, ...]:
    expected, valid = _LISTS[name]
    if isinstance(value, Iterable) and not isinstance(value, str):
        items = tuple(value)
        if all(map(valid, items)):
            return items
    raise GraphcompError(f"{name} must be a list of {expected}, got {value!r}.")


def _is_dynamic(dynamic: object) -> bool:
    def is_dims(dims: object) -> bool:
        if isinstance(dims, Mapping):
            return all(type(dim) is int and isinstance(name, str) for dim, name in dims.items())
        return type(dims) is int

    return dynamic is None or (isinstance(dynamic, Mapping) and all(map(is_dims, dynamic.values())))
