"""The cache that users give to `attention`."""

from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from cuqmv._arrays import Array, ceil_div
from cuqmv._backends.gpu.replay import Replays
from cuqmv._backends.pages import CacheArrays, page_bytes
from cuqmv._interop.memory import making_room
from cuqmv._ops.checks import check_count
from cuqmv._plan.attention import MOST_HEAD, CacheLayout
from cuqmv._runtime.device import Device, Gpu
from cuqmv._runtime.lookup import DeviceLike, resolve
from cuqmv._weights.weight import OPERAND_MAKERS

_MOST_BYTES = 1 << 40


class CacheMemory:
    """The inside of a KvCache: one row of bytes, with the page table, `oldest`, and the pages.

    It holds no address, so a copy of the bytes is a copy of the cache.
    """

    def __init__(self, layout: CacheLayout, sequences: int, device: Device, data: Array) -> None:
        self.layout, self.sequences, self.device, self.data = layout, sequences, device, data
        table_end, row = 8 * sequences * layout.context_pages, data[0]
        offsets = row[:table_end].view(np.int64).reshape(sequences, -1)
        oldest = row[table_end:][: 4 * sequences].view(np.int32) if layout.is_ring else None
        self.arrays = CacheArrays(row[_header_bytes(layout, sequences) :], offsets, oldest)
        self.replays: Replays = {}

    @cached_property
    def tensor(self) -> Any:
        """torch.compile's view of `data`. It makes itself, for the reason that a weight's does."""
        return OPERAND_MAKERS["torch cache"](self)


class KvCache:
    """The keys and values of one attention layer, for `sequences` texts of up to `context` tokens.

    `head_size` is even, and at most 512. With a `window`, a token sees only so many positions, its
    own included, and the cache holds little more than those. `device` is that of `load`. All of the
    memory is taken at once, so that calls can be captured.
    """

    def __init__(
        self,
        sequences: int,
        context: int,
        kv_heads: int,
        head_size: int,
        *,
        window: int | None = None,
        device: DeviceLike = None,
    ) -> None:
        sequences, context = check_count(sequences, "sequences"), check_count(context, "context")
        kv_heads, size = check_count(kv_heads, "kv_heads"), check_count(head_size, "head_size")
        if context > 1 << 30:
            raise ValueError(f"context is {context}; it must be at most 2**30")
        if size % 2 or size > MOST_HEAD:
            raise ValueError(f"head_size is {size}; it must be even, and at most {MOST_HEAD}")
        self._window = None if window is None else check_count(window, "window")
        layout = CacheLayout(context, kv_heads, size, min(self._window or context, context))
        self._memory = _allocate(layout, sequences, resolve(device))

    @property
    def sequences(self) -> int:
        return self._memory.sequences

    @property
    def context(self) -> int:
        return self._memory.layout.context

    @property
    def kv_heads(self) -> int:
        return self._memory.layout.kv_heads

    @property
    def head_size(self) -> int:
        return self._memory.layout.head_size

    @property
    def window(self) -> int | None:
        return self._window

    @property
    def device(self) -> str:
        return self._memory.device.name

    @property
    def nbytes(self) -> int:
        return int(self._memory.data.nbytes)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KvCache cannot be pickled or copied, since its layout is private")

    def __repr__(self) -> str:
        sizes = f"{self.sequences}, {self.context}, {self.kv_heads}, {self.head_size}"
        return f"KvCache({sizes}, window={self.window}, device={self.device!r})"


def memory_of(cache: KvCache) -> CacheMemory:
    return cache._memory


def _header_bytes(layout: CacheLayout, sequences: int) -> int:
    return ceil_div(sequences * (8 * layout.context_pages + 4), 256) * 256


@making_room
def _allocate(layout: CacheLayout, sequences: int, device: Device) -> CacheMemory:
    page = page_bytes(layout, device)
    size = _header_bytes(layout, sequences) + sequences * layout.ring_pages * page
    if size > _MOST_BYTES:
        raise MemoryError(f"the cache would take {size} bytes; the limit is 2**40")
    with device.current():
        if isinstance(device, Gpu):
            (data := device.allocate_weight((1, size))).fill(0)
        else:
            data = np.zeros((1, size), np.uint8)
        memory = CacheMemory(layout, sequences, device, data)
        in_ring = np.arange(layout.context_pages) % layout.ring_pages
        pages = np.add.outer(np.arange(sequences) * layout.ring_pages, in_ring)
        memory.arrays.offsets[...] = device.upload(np.int64(pages * page))
    if isinstance(device, Gpu):
        device.synchronize()  # The cache may be used on any stream.
    return memory
