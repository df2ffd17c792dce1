"""Save all the state that a call can reach, so that its side effects can be undone.

The walk starts at the function, its arguments, the forward context and the split ops. It follows attributes,
containers, closures, and the globals that the user's functions name.
"""

import collections
import contextlib
import functools
import random
import sys
import types
from typing import Any

import torch
from torch import Tensor, nn

from graphcomp import _context, _lines, _split_op, _tree
from graphcomp._errors import GraphcompError
from graphcomp._observers import ObservedCall
from graphcomp._torch import core
from graphcomp._tracing.shapes import Layout

MAX_WEIGHT_BYTES = 1 << 30  # more weights than this are taken to be read-only
MAX_STATE_BYTES = 16 << 30
MAX_OBJECTS = 1_000_000

_ABSENT = object()


class TooMuchState(GraphcompError):
    """The call cannot be run without a trace of it being left."""


class SavedState(contextlib.AbstractContextManager["SavedState"]):
    """Leaving a `with` block puts back what was saved when this was made. It can be entered again."""

    def __init__(self, call: ObservedCall, saves_weights: bool = True) -> None:
        self._mappings: list[tuple[Any, dict[Any, Any]]] = []  # dicts, and objects by their attributes
        self._collections: list[tuple[Any, list[Any]]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self.tensors: dict[Tensor, Tensor] = {}  # each with an alias that keeps its layout

        ops = [(op.function, op.capturable) for op in _split_op.registered.values()]
        pending, seen = [call.function, call.args, call.kwargs, _context.current.get(), ops], {}
        while pending:
            if id(value := pending.pop()) not in seen:
                seen[id(value)] = value
                pending += self._visit(value)
            if len(seen) > MAX_OBJECTS:
                raise TooMuchState(f"The call reaches over {MAX_OBJECTS:,} objects. Try a part of the model.")
        self._memory = [(memory, memory.to("cpu", copy=True)) for memory in self._storages(saves_weights)]
        if torch.cuda.is_initialized():
            self._generators += [(each, each.get_state()) for each in torch.cuda.default_generators]
        self._generators.append((torch.default_generator, torch.get_rng_state()))
        self._random = random.getstate()

    def _visit(self, value: Any) -> list[Any]:
        """Save one value, and give those that it leads to."""
        if isinstance(value, Tensor):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta:
                self.tensors[value] = value.detach()
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, list | set | collections.deque):
            self._collections.append((value, list(value)))
            return list(value)
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, types.FunctionType):
            return [*(value.__closure__ or ()), value.__defaults__, *self._named_by(value)]
        elif isinstance(value, type):
            methods = [member for member in vars(value).values() if isinstance(member, types.FunctionType)]
            return [] if _is_standard(value) or value is nn.Module else [*methods, *value.__bases__]
        elif _has_state(value):
            self._mappings.append((value, dict(_contents(value))))
            return [*_contents(value).values(), type(value)]
        return []

    def _named_by(self, function: types.FunctionType) -> list[Any]:
        file, scope = function.__code__.co_filename, function.__globals__
        if _lines.is_library(file) or "site-packages" in file:  # whose globals are registries and caches
            return []
        names = [name for name in function.__code__.co_names if name in scope]
        self._globals += [(scope, name, scope[name]) for name in names]
        return [scope[name] for name in names]

    def _storages(self, saves_weights: bool) -> list[Tensor]:
        weights: dict[int, Tensor] = {}
        state: dict[int, Tensor] = {}
        for tensor in self.tensors:
            whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            (weights if isinstance(tensor, nn.Parameter) else state)[core.storage_id(tensor)] = whole
        state = {key: memory for key, memory in state.items() if key not in weights}
        if (size := sum(map(len, state.values()))) > MAX_STATE_BYTES:
            raise TooMuchState(
                f"The call can change {size / 2**30:.0f} GiB of tensors, and at most {MAX_STATE_BYTES >> 30} "
                "GiB are saved to undo that. Use a smaller KV cache."
            )
        are_few = saves_weights and sum(map(len, weights.values())) <= MAX_WEIGHT_BYTES
        return [*state.values(), *(weights.values() if are_few else ())]

    def has_changed(self, target: Any, attribute: str | None) -> bool:
        """Whether an object that was saved, or one attribute of it, is different now. None is the globals."""
        if target is None:
            return any(name == attribute and scope.get(name) is not old for scope, name, old in self._globals)
        for holder, old in self._mappings:
            if target is holder or target is getattr(holder, "__dict__", None):
                now = _contents(holder)
                names = {attribute} if attribute else now.keys() | old.keys()
                return any(now.get(name, _ABSENT) is not old.get(name, _ABSENT) for name in names)
        return any(target is holder and not _same(holder, old) for holder, old in self._collections)

    def __exit__(self, *exception: object) -> None:
        for holder, contents in self._mappings:
            now = _contents(holder)
            if list(now) != list(contents) or not _same(now.values(), contents.values()):
                _set_contents(holder, contents)
        for holder, items in self._collections:
            if not _same(holder, items):
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(items)
        for scope, name, value in self._globals:
            scope[name] = value
        for tensor, alias in self.tensors.items():
            if (tensor.data_ptr(), Layout.of(tensor)) != (alias.data_ptr(), Layout.of(alias)):
                tensor.data = alias
        with torch.inference_mode():
            for memory, saved in self._memory:
                # Weights may be mapped from a file, where a needless write costs a page.
                if memory.is_cuda or not same_bytes(memory, saved):
                    memory.copy_(saved)
        for generator, state in self._generators:
            generator.set_state(state)
        random.setstate(self._random)


def same_bytes(first: Tensor, second: Tensor) -> bool:
    unit = torch.uint8 if len(first) % 8 else torch.int64  # wider is faster
    return torch.equal(first.view(unit), second.view(unit))


def _same(first: Any, second: Any) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _is_standard(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in sys.stdlib_module_names


def _has_state(value: Any) -> bool:
    if isinstance(value, dict | nn.Module | types.CellType | types.SimpleNamespace):
        return True
    return not _is_standard(type(value)) and _tree.is_container(value)


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        return {} if holder == types.CellType() else {"cell_contents": holder.cell_contents}
    return holder if isinstance(holder, dict) else _tree.attributes_of(holder)


def _set_contents(holder: Any, contents: dict[Any, Any]) -> None:
    if isinstance(holder, dict) or hasattr(holder, "__dict__"):
        _contents(holder).clear()
        for key, value in contents.items():
            _contents(holder)[key] = value
    else:
        for name, value in contents.items():
            object.__setattr__(holder, name, value)
