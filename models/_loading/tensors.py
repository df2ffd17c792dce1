"""Read the tensors of a checkpoint by name, whichever of the known naming schemes its files use.

Files are memory-mapped, so only the slices that are copied get read. Few are open at once, which lets the
system drop the pages that have been read.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from graphcomp._errors import GraphcompError
from graphcomp.models._extras import require
from graphcomp.models._loading.config import DTYPES
from graphcomp.models._loading.files import PICKLE, shards

FLOATS = tuple(DTYPES.values())

Item = TypeVar("Item")

_DTYPES = {  # by their names in a header
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")  # as transformers 5 holds experts in memory


class Spec(NamedTuple):
    """A tensor that the files must hold."""

    name: str
    shape: tuple[int, ...]  # a lone number, `()`, comes in any shape
    dtypes: Collection[torch.dtype] = FLOATS


class _Entry(NamedTuple):
    path: Path
    key: str
    order: int
    shape: tuple[int, ...]
    dtype: torch.dtype | str
    within: tuple[int | slice, ...] = ()  # picks one matrix from a stack


class Tensors:
    """With `as_stored`, names stay as the files have them. Otherwise they are those of our decoder."""

    def __init__(self, folder: Path, *, as_stored: bool = False) -> None:
        self._folder, self._open = folder, functools.lru_cache(2)(_open)
        self._entries: dict[str, _Entry] = {}
        for path in shards(folder):
            file = self._open(path)
            for key in file.offset_keys():
                shape, dtype = (header := file.get_slice(key)).get_shape(), header.get_dtype()
                entry = _Entry(path, key, len(self._entries), tuple(shape), _DTYPES.get(dtype, dtype))
                if as_stored:
                    self._entries[key] = entry
                elif not key.endswith("rotary_emb.inv_freq"):  # old files hold this derived table
                    self._add(entry)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def rename(self, name: str, new_name: str) -> None:
        self._entries[new_name] = self._entries.pop(name)

    def order(self, name: str) -> int:
        """Reading in this order goes through each file from its start to its end."""
        return self._entries[name].order

    def is_floating(self, name: str) -> bool:
        return name in self and self._entries[name].dtype in (*FLOATS, torch.float64)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def spelling(self, module: str) -> str:
        """What the files call a quantised module."""
        names = (f"{module}.{end}" for end in ("qweight", "weight_packed", "weight"))
        return next((self._entries[name].key.rpartition(".")[0] for name in names if name in self), module)

    def expect(self, names: Iterable[str]) -> None:
        """Refuse files that hold any tensor but these, or lack one."""
        wanted = set(names)
        for name in self._entries:
            if name not in wanted:
                raise self.unexpected(name)
        if missing := wanted - self._entries.keys():
            raise self.lacking(missing)

    def check(self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS) -> None:
        """Refuse a tensor that is missing or not as it should be. This reads only its header."""
        if (entry := self._entries.get(name)) is None:
            raise self.lacking([name])
        if entry.dtype not in dtypes:
            raise GraphcompError(
                f"{self.source(name)} is stored as {entry.dtype}, but config.json implies "
                f"{' or '.join(map(str, dtypes))}. Check its quantization_config."
            )
        if entry.shape != shape and (shape or set(entry.shape) != {1}):
            raise GraphcompError(
                f"{self.source(name)} has shape {list(entry.shape)}, but config.json implies {list(shape)}. "
                "Check that the two belong to the same model."
            )

    def read(self, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS) -> Tensor:
        self.check(name, shape, dtypes)
        return self.mapped(name).reshape(shape)

    def mapped(self, name: str) -> Tensor:
        """Unchecked. Its bytes are read when they are used."""
        entry = self._entries[name]
        return self._open(entry.path).get_tensor(entry.key)[entry.within]  # type: ignore[no-any-return]

    def unexpected(self, name: str) -> GraphcompError:
        return GraphcompError(
            f"{self._entries[name].path} holds {self._entries[name].key}, for which config.json describes no "
            "place. Check that the two belong to the same model."
        )

    def lacking(self, names: Collection[str]) -> GraphcompError:
        count = f" ({len(names)} tensors in all)" if len(names) > 1 else ""
        return GraphcompError(
            f"The checkpoint in {self._folder} lacks {min(names)}{count}. "
            "Fetch it again, and check that config.json belongs to it."
        )

    def source(self, name: str) -> str:
        return f"{self._entries[name].path}: {self._entries[name].key}"

    def _add(self, entry: _Entry) -> None:
        name, shape = ".".join(_MIXTRAL.get(word, word) for word in entry.key.split(".")), entry.shape
        if not (stack := _STACKED.fullmatch(name)) or len(shape) != 3:
            self._entries[name] = entry
            return
        parts, half = {"down": slice(None)}, shape[1] // 2
        if stack[2] == "gate_up":
            parts = {"gate": slice(half), "up": slice(half, None)}
        for expert in range(shape[0]):
            for part, rows in parts.items():
                self._entries[f"{stack[1]}.{expert}.{part}_proj.weight"] = entry._replace(
                    within=(expert, rows), shape=(len(range(shape[1])[rows]), shape[2])
                )


class Pickled(Tensors):
    """The older format, in which most draft heads are published. Nothing but tensors is unpickled."""

    def __init__(self, folder: Path) -> None:
        path = folder / PICKLE
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            headers = {key: (tuple(Tensor.size(tensor)), tensor.dtype) for key, tensor in stored.items()}
        except Exception as error:  # unpickling can fail in any way
            raise GraphcompError(
                f"{path} is damaged, or holds more than named tensors ({type(error).__name__}). "
                "Fetch it again, or save it as model.safetensors."
            ) from None
        self._folder, self._open = folder, lambda _: SimpleNamespace(get_tensor=stored.get)  # type: ignore[assignment]
        keys = (key for key in stored if not key.endswith("rotary_emb.inv_freq"))
        self._entries = {key: _Entry(path, key, order, *headers[key]) for order, key in enumerate(keys)}


def with_progress(items: Sequence[Item], label: str) -> Iterable[Item]:
    """A bar appears on a terminal if this takes over a second, unless the hub's bars are turned off."""
    bar = require("huggingface_hub.utils").tqdm
    return bar(items, desc=label, disable=None, delay=1, leave=False)  # type: ignore[no-any-return]


def _open(path: Path) -> Any:
    safetensors = require("safetensors")
    try:
        return safetensors.safe_open(path, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise GraphcompError(f"{path} is missing, cut short or damaged ({error}). Fetch it again.") from None
