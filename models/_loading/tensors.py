"""Read the tensors of a checkpoint by name, whichever of the known naming schemes its files use.

Files are memory-mapped, so only the slices that are copied get read. Few are open at once, which lets the
system drop the pages that have been read.
"""

import functools
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.models._extras import require
from graphcomp.models._loading.config import DTYPES
from graphcomp.models._loading.files import PICKLE, shards

FLOATS = tuple(DTYPES.values())

_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")  # as transformers 5 holds experts in memory


class _Entry(NamedTuple):
    path: Path
    key: str
    order: int
    is_floating: bool
    within: tuple[int | slice, ...] = ()  # picks one matrix from a stack


class Tensors:
    def __init__(self, folder: Path) -> None:
        self._folder, self._open = folder, functools.lru_cache(2)(_open)
        self._entries: dict[str, _Entry] = {}
        for path in shards(folder):
            file = self._open(path)
            for key in file.offset_keys():
                if not key.endswith("rotary_emb.inv_freq"):  # old files hold this derived table
                    self._add(path, key, file.get_slice(key))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def rename(self, name: str, new_name: str) -> None:
        self._entries[new_name] = self._entries.pop(name)

    def order(self, name: str) -> int:
        """Reading in this order goes through each file from its start to its end."""
        return self._entries[name].order

    def is_floating(self, name: str) -> bool:
        return name in self and self._entries[name].is_floating

    def spelling(self, module: str) -> str:
        """What the files call a quantised module."""
        entry = self._entries.get(f"{module}.weight_scale") or self._entries.get(f"{module}.weight")
        return entry.key.rpartition(".")[0] if entry else module

    def expect(self, names: Iterable[str]) -> None:
        """Refuse files that hold any tensor but these, or lack one."""
        wanted = set(names)
        for name, entry in self._entries.items():
            if name not in wanted:
                raise GraphcompError(
                    f"{entry.path} holds {entry.key}, for which config.json describes no place. "
                    "Check that the two belong to the same model."
                )
        if missing := wanted - self._entries.keys():
            raise GraphcompError(
                f"The checkpoint in {self._folder} lacks {min(missing)} ({len(missing)} tensors in all). "
                "Fetch it again, and check that config.json belongs to it."
            )

    def read(self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        entry = self._entries[name]
        tensor = self._open(entry.path).get_tensor(entry.key)[entry.within]
        if tensor.shape != shape and (shape or tensor.numel() != 1):  # a lone number comes in any shape
            raise GraphcompError(
                f"{self.source(name)} has shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                "Check that the two belong to the same model."
            )
        if tensor.dtype not in dtypes:
            raise GraphcompError(
                f"{self.source(name)} is stored as {tensor.dtype}, but config.json implies "
                f"{' or '.join(map(str, dtypes))}. Check its quantization_config."
            )
        return tensor.reshape(shape)

    def source(self, name: str) -> str:
        return f"{self._entries[name].path}: {self._entries[name].key}"

    def _add(self, path: Path, key: str, header: Any) -> None:
        name, shape = ".".join(_MIXTRAL.get(word, word) for word in key.split(".")), header.get_shape()
        entry = _Entry(path, key, len(self._entries), header.get_dtype() in ("F32", "F16", "BF16"))
        if not (stack := _STACKED.fullmatch(name)) or len(shape) != 3:
            self._entries[name] = entry
            return
        parts, half = {"down": slice(None)}, shape[1] // 2
        if stack[2] == "gate_up":
            parts = {"gate": slice(half), "up": slice(half, None)}
        for expert in range(shape[0]):
            for part, rows in parts.items():
                self._entries[f"{stack[1]}.{expert}.{part}_proj.weight"] = entry._replace(
                    within=(expert, rows)
                )


class Pickled(Tensors):
    """The older format, in which most draft heads are published. Nothing but tensors is unpickled."""

    def __init__(self, folder: Path) -> None:
        path = folder / PICKLE
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            is_floating = {key: torch.is_floating_point(tensor) for key, tensor in stored.items()}
        except Exception as error:  # unpickling can fail in any way
            raise GraphcompError(
                f"{path} is damaged, or holds more than named tensors ({type(error).__name__}). "
                "Fetch it again, or save it as model.safetensors."
            ) from None
        self._folder, self._open = folder, lambda _: SimpleNamespace(get_tensor=stored.get)  # type: ignore[assignment]
        keys = (key for key in stored if not key.endswith("rotary_emb.inv_freq"))
        self._entries = {key: _Entry(path, key, order, is_floating[key]) for order, key in enumerate(keys)}


def _open(path: Path) -> Any:
    safetensors = require("safetensors")
    try:
        return safetensors.safe_open(path, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise GraphcompError(f"{path} is missing, cut short or damaged ({error}). Fetch it again.") from None
