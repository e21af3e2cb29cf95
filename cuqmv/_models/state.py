"""What layers remember of each sequence, and how that goes back."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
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
        """Makes room for passes within these positions. None will go back to before `start`."""

    def keep(self, slot: int, position: int) -> None:
        """The slot is at this position, and may have to come back. Only the latest is kept."""

    def can_resume(self, slot: int, position: int) -> bool:
        """Whether the slot can go back to this position, which it has passed."""

    def resume(self, slot: int, position: int) -> None:
        """Goes back, and forgets all that came after."""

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


@dataclass
class _SlotPages:
    pages: dict[int, Array] = field(default_factory=dict)  # By their number in the text.
    live: range = range(0)  # Those that the next pass may use.
    kept: range = range(0)  # Those that the kept position sees.


class KvPages:
    """The caches of layers with one window. A page has 256 positions of each, one after another.

    A sequence takes pages as it grows, and gives back those that have left its window. It goes
    back by overwriting, so it can go back to any position whose window it still has.
    """

    def __init__(self, states: Sequence[KvState], context: int, device: Device, queue: Queue):
        self._device, self._queue, window = device, queue, min(states[0].window or context, context)
        layouts = [
            CacheLayout(context, s.kv_heads, s.head_size, window, has_ring=False) for s in states
        ]
        *starts, self._page_bytes = accumulate((page_bytes(c, device) for c in layouts), initial=0)
        self._layout = layouts[0]
        self._offsets = device.empty((SLOTS, self._layout.context_pages), np.int64)
        self._first_page = self._new_page()  # The table counts from this one.
        self._free = [self._first_page]
        self._slots = [_SlotPages() for _ in range(SLOTS)]
        self.caches = {
            state: (layout, CacheArrays(self._first_page[start:], self._offsets))
            for state, layout, start in zip(states, layouts, starts, strict=True)
        }

    def reserve(self, slot: int, start: int, end: int) -> None:
        own, wanted = self._slots[slot], self._seen(start, end)
        if wanted.start > own.live.start:
            self._narrow(own, range(wanted.start, own.live.stop), own.kept)
        if new := range(own.live.stop, wanted.stop):
            for number in new:
                if number not in own.pages:  # Memory may have run out in an earlier attempt.
                    own.pages[number] = self._free.pop() if self._free else self._new_page()
            addresses = [self._device.address(own.pages[number]) for number in new]
            offsets = np.array(addresses, np.int64) - self._device.address(self._first_page)
            self._queue.write(self._offsets[slot, new.start :], offsets)
            own.live = range(own.live.start, new.stop)

    def keep(self, slot: int, position: int) -> None:
        own = self._slots[slot]
        self._narrow(own, own.live, self._seen(position, position))

    def can_resume(self, slot: int, position: int) -> bool:
        return self._slots[slot].pages.keys() >= set(self._seen(position, position))

    def resume(self, slot: int, position: int) -> None:
        own = self._slots[slot]
        is_still_kept = own.kept.stop * PAGE_TOKENS <= position
        self._narrow(own, self._seen(position, position), own.kept if is_still_kept else range(0))

    def release(self, slot: int) -> None:
        self.resume(slot, 0)

    def _seen(self, start: int, end: int) -> range:
        """The pages that the tokens at these positions see."""
        return range(self._layout.first_seen(start) // PAGE_TOKENS, ceil_div(end, PAGE_TOKENS))

    def _narrow(self, own: _SlotPages, live: range, kept: range) -> None:
        """Passes in the queue may still use the other pages, but they precede any new use."""
        self._free += [own.pages.pop(n) for n in list(own.pages) if n not in live and n not in kept]
        own.live, own.kept = live, kept

    @making_room
    def _new_page(self) -> Array:
        return self._device.empty((self._page_bytes,), np.uint8)
