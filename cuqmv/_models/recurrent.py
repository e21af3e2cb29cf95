"""The state of delta nets, which has one size however long the text is."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from cuqmv._arrays import Array
from cuqmv._interop.memory import making_room
from cuqmv._models.state import SLOTS, Store
from cuqmv._plan.delta import DeltaLayout
from cuqmv._runtime.device import Device
from cuqmv._runtime.queue import Queue


@dataclass(frozen=True, eq=False)
class DeltaState:
    """One layer's matrices, and the latest inputs of its convolution."""

    layout: DeltaLayout

    @property
    def kind(self) -> Hashable:
        return DeltaState

    def make_store(self, alike: Any, context: int, device: Device, queue: Queue) -> Store:
        return DeltaStore(alike, device, queue)


class DeltaStore:
    """A slot has one allocation for all layers, and another for a snapshot if it keeps one.

    Going back within the latest steps needs nothing from the store: see Delta. Beyond them, a
    sequence can only return to its snapshot, or start again.
    """

    def __init__(self, states: Sequence[DeltaState], device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        *starts, self._bytes = accumulate((s.layout.memory.itemsize for s in states), initial=0)
        self._offsets = device.empty((SLOTS,), np.int64)
        self._base = self._new_memory()  # The offsets count from this one.
        self._free = [self._base]
        self._current: dict[int, Array] = {}
        self._kept: dict[int, tuple[int, Array]] = {}  # A position, and the memory as it was there.
        self.arrays = {
            state: (self._base[start:], self._offsets)
            for state, start in zip(states, starts, strict=True)
        }

    def reserve(self, slot: int, start: int, end: int) -> None:
        if slot in self._kept and start < self._kept[slot][0]:
            self._drop_snapshot(slot)  # The text that it stands for is being replaced.
        if slot not in self._current:
            self._current[slot] = memory = self._take_memory()
            offset = self._device.address(memory) - self._device.address(self._base)
            self._queue.write(self._offsets[slot:], np.array([offset], np.int64))

    def keep(self, slot: int, position: int) -> None:
        self._drop_snapshot(slot)
        if position:
            self._kept[slot] = position, self._take_memory()
            self._queue.copy(self._kept[slot][1], self._current[slot])

    def can_resume(self, slot: int, position: int) -> bool:
        return position == 0 or (slot in self._kept and position == self._kept[slot][0])

    def resume(self, slot: int, position: int) -> None:
        if position:
            self._queue.copy(self._current[slot], self._kept[slot][1])

    def release(self, slot: int) -> None:
        self._drop_snapshot(slot)
        if slot in self._current:
            self._free.append(self._current.pop(slot))

    def _drop_snapshot(self, slot: int) -> None:
        if slot in self._kept:
            self._free.append(self._kept.pop(slot)[1])

    def _take_memory(self) -> Array:
        return self._free.pop() if self._free else self._new_memory()

    @making_room
    def _new_memory(self) -> Array:
        return self._device.empty((self._bytes,), np.uint8)
