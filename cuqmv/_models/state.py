"""What layers remember of each sequence, and how that goes back."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from cuqmv._arrays import Array, ceil_div
from cuqmv._backends.pages import CacheArrays, page_bytes
from cuqmv._interop.memory import making_room
from cuqmv._plan.attention import PAGE_TOKENS, CacheLayout
from cuqmv._runtime.device import Device
from cuqmv._runtime.queue import Queue

SLOTS = 64  # The sequences that a model holds at once. An empty slot takes next to no memory.


class Store(Protocol):
    """The memory of some layers' states, for every slot. The model's queue must be active."""

    def reserve(self, slot: int, start: int, end: int) -> None:
        """Makes room for a pass over these positions. It replaces all from `start` on."""

    def can_resume(self, slot: int, position: int) -> bool:
        """Whether the slot can go back to this position, which it has passed."""

    def release(self, slot: int) -> None:
        """Forgets the slot's sequence."""


class State(Protocol):
    """What one layer declares. States of one `kind` share a store."""

    @property
    def kind(self) -> Hashable: ...

    def make_store(self, alike: Any, context: int, device: Device, queue: Queue) -> Store: ...


def make_stores(
    states: Iterable[State], context: int, device: Device, queue: Queue
) -> dict[Hashable, Any]:
    groups: dict[Hashable, list[State]] = {}
    for state in states:
        groups.setdefault(state.kind, []).append(state)
    return {kind: own[0].make_store(own, context, device, queue) for kind, own in groups.items()}


@dataclass(frozen=True, eq=False)
class KvState:
    """One layer's cache of keys and values. Two layers with the same sizes have two caches."""

    kv_heads: int
    head_size: int
    window: int | None  # It counts the token itself. With None, a token sees all before it.

    @property
    def kind(self) -> Hashable:
        return KvState, self.window

    def make_store(self, alike: Any, context: int, device: Device, queue: Queue) -> Store:
        return KvPages(alike, context, device, queue)


class KvPages:
    """The caches of layers with one window. A page has 256 positions of each, one after another.

    A sequence takes pages as it grows. It goes back by overwriting, so it can go back to any
    position whose window its pages still hold.
    """

    def __init__(self, states: Sequence[KvState], context: int, device: Device, queue: Queue):
        self._device, self._queue, window = device, queue, min(states[0].window or context, context)
        layouts = [CacheLayout(context, s.kv_heads, s.head_size, window) for s in states]
        *starts, self._page_bytes = accumulate((page_bytes(c, device) for c in layouts), initial=0)
        self._layout = layouts[0]
        self._offsets = device.empty((SLOTS, self._layout.context_pages), np.int64)
        self._first_page = self._new_page()  # The table counts from this one.
        self._free = [self._first_page]
        self._pages: list[list[Array]] = [[] for _ in range(SLOTS)]
        self._entered, self._oldest = [0] * SLOTS, [0] * SLOTS  # Table entries, and a position.
        self.caches = {
            state: (layout, CacheArrays(self._first_page[start:], self._offsets))
            for state, layout, start in zip(states, layouts, starts, strict=True)
        }

    def reserve(self, slot: int, start: int, end: int) -> None:
        pages, ring, needed = self._pages[slot], self._layout.ring_pages, ceil_div(end, PAGE_TOKENS)
        if (entered := self._entered[slot]) < needed:
            while len(pages) < min(needed, ring):
                pages.append(self._free.pop() if self._free else self._new_page())
            addresses = [self._device.address(pages[i % ring]) for i in range(entered, needed)]
            offsets = np.array(addresses, np.int64) - self._device.address(self._first_page)
            self._queue.write(self._offsets[slot, entered:], offsets)
            self._entered[slot] = needed
        self._oldest[slot] = self._layout.oldest_after(self._oldest[slot], start, end)

    def can_resume(self, slot: int, position: int) -> bool:
        return self._layout.can_resume(self._oldest[slot], position)

    def release(self, slot: int) -> None:
        self._free += self._pages[slot]
        self._pages[slot], self._entered[slot], self._oldest[slot] = [], 0, 0

    @making_room
    def _new_page(self) -> Array:
        return self._device.empty((self._page_bytes,), np.uint8)
