"""Record a run as a tape, a list of calls that stands in for a CUDA graph on other devices.

Like a graph, a tape is bound to the memory that it saw, runs no Python of the caller's, and overwrites its
outputs on each replay. So the rest of the runtime is the same, and can be tested, without a GPU.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from graphcomp._runtime.copy_nodes import CopyNodes
from graphcomp._runtime.eager_call import EagerCall, OpSite
from graphcomp._runtime.recorder import unowned
from graphcomp._splitting.code import Function
from graphcomp._splitting.program import Slot


class TapeRecorder:
    executes = True
    nodes: CopyNodes | None = None
    pool = None

    def __init__(self, bound: Sequence[Tensor]) -> None:
        """A tape is replayed only for calls with these `bound` addresses, so it need not keep them alive."""
        self._bound = dict(zip(map(id, bound), unowned(bound, "cpu", keeps=None), strict=True))
        self._calls: list[tuple[Callable[[list[Any], int], Any], list[Any], list[int]]] = []
        self._slots = WeakIdKeyDictionary()
        self._numbers = itertools.count()

    def recording(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def launch(self, function: Function, args: list[Any], run: Function) -> Any:
        return self._note(lambda values, tokens: function(values), args, lambda: run(args))

    def eager(self, site: OpSite, leaves: list[Any], run: Callable[[], list[Tensor]]) -> list[Tensor]:
        call = EagerCall(site)

        def replay(values: list[Any], tokens: int) -> list[Tensor]:
            outputs = [layout.empty() for layout in site.results]
            call.bind(values, outputs, tokens)()
            return outputs

        return self._note(replay, leaves, run)

    def copy_in_graph(self, *_: Any) -> bool:
        return False

    def finish(self, outputs: Sequence[Tensor]) -> tuple[list[Callable[[int], Any]], list[Tensor]]:
        calls, sources = self._calls, list(map(self._bind, outputs))
        with torch.inference_mode(False):
            buffers = [output.detach().clone() for output in outputs]
        last_use = {
            arg.index: at for at, (_, args, _) in enumerate(calls) for arg in args if isinstance(arg, Slot)
        }
        last_use |= {source.index: len(calls) for source in sources if isinstance(source, Slot)}

        def replay(tokens: int) -> None:
            values: dict[int, Tensor] = {}
            for at, (function, args, slots) in enumerate(calls):
                results = function(
                    [values[arg.index] if isinstance(arg, Slot) else arg for arg in args], tokens
                )
                values.update(zip(slots, _tensors(results), strict=True))
                values = {slot: value for slot, value in values.items() if last_use.get(slot, at) > at}
            for buffer, source in zip(buffers, sources, strict=True):
                buffer.copy_(values[source.index] if isinstance(source, Slot) else source)

        return [replay], buffers

    def _note(
        self, function: Callable[[list[Any], int], Any], args: list[Any], run: Callable[[], Any]
    ) -> Any:
        bound = list(map(self._bind, args))
        results, slots = run(), []
        for result in _tensors(results):
            self._slots[result] = slot = next(self._numbers)
            slots.append(slot)
        self._calls.append((function, bound, slots))
        return results

    def _bind(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value in self._slots:
            return Slot(self._slots[value])
        return self._bound.get(id(value), value).detach()


def _tensors(results: Any) -> list[Tensor]:
    items = results if isinstance(results, tuple | list) else [results]
    return [item for item in items if isinstance(item, Tensor)]
