"""The recurrent state of a batch's rows, a slot for each.

A slot is an object, as a page is, so it goes back to the pool once nothing refers to it. A step never writes
a slot that is still needed: it reads that one and writes a fresh one. That is how beams part ways, and how a
step can be taken back.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphcomp.models._architectures.hf.parts import Unserved
from graphcomp.models._engine.pool import PagePool


class Slot:
    __slots__ = ("_pool", "index")

    def __init__(self, pool: PagePool) -> None:
        self._pool, self.index = pool, pool.take_slot()

    def __del__(self) -> None:
        self._pool.give_back_slot(self.index)


class RowSlots:
    def __init__(self, pool: PagePool, count: int) -> None:
        self._pool = pool
        self._slots = self._planned = self._take(count)
        self._previous: list[Slot] = []

    def plan(self, new: Sequence[int], undoable: bool) -> tuple[list[int], list[int]]:
        """The slots that a step reads, and those that it writes, which count only after `commit`."""
        self._previous, self._planned, uses = [], list(self._slots), Counter(self._slots)
        moving = [row for row, slot in enumerate(self._slots) if new[row] and (undoable or uses[slot] > 1)]
        for row, slot in zip(moving, self._take(len(moving)), strict=True):
            self._planned[row] = slot
        return _indices(self._slots), _indices(self._planned)

    def commit(self, undoable: bool) -> None:
        self._previous, self._slots = self._slots if undoable else [], self._planned

    def take_back(self) -> None:
        """Undo the last step, which was `undoable`."""
        self._slots = self._planned = self._previous

    def select(self, rows: Sequence[int]) -> None:
        self._slots = self._planned = [self._slots[row] for row in rows]
        self._previous = []

    def read(self, layers: Mapping[int, Any], lengths: Sequence[int], columns: int) -> None:
        """Fill the empty `layers` of a stock cache. `lengths` are the rows' `columns` less their padding."""
        slots: Any = self._pool.slots
        with torch.inference_mode(False):  # stock updates these tensors in place, in whichever mode
            for index, ours in slots.layers.items():
                layer, (windows, memories) = layers[index], slots.read(index, _indices(self._slots), lengths)
                layer.update_conv_state(windows.to(self._pool.cache.dtype), conv_kernel_size=ours.width)
                if ours.heads:
                    layer.update_recurrent_state(memories)
                if hasattr(layer, "cumulative_length_linear"):  # newer versions count the columns
                    layer.cumulative_length_linear.fill_(columns)

    def write(self, layers: Mapping[int, Any], lengths: Sequence[int]) -> None:
        """The reverse of `read`. Raises `Unserved`."""
        slots: Any = self._pool.slots
        for index, ours in slots.layers.items():
            states = layers[index].conv_states[0], layers[index].recurrent_states[0]
            wanted = [
                ((len(lengths), *shape), slots.storage.device) if all(shape) else None
                for shape in ours.shapes
            ]
            if [None if each is None else (each.shape, each.device) for each in states] != wanted:
                raise Unserved("the cache does not fit this model")
            slots.write(index, _indices(self._slots), lengths, *states)

    def _take(self, count: int) -> list[Slot]:
        if count > self._pool.free_slots:
            self._pool.grow_slots(count)
        return [Slot(self._pool) for _ in range(count)]


def _indices(slots: Sequence[Slot]) -> list[int]:
    return [slot.index for slot in slots]
