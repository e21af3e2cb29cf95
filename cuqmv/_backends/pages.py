"""The arrays of a paged cache of keys and values, and how the CPU reads and writes them."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array
from cuqmv._plan.attention import PAGE_TOKENS, CacheLayout
from cuqmv._runtime.device import Device, Gpu


class CacheArrays(NamedTuple):
    """One layer's cache: see PageTable in kernels_cu/attention/cache.cuh."""

    base: Array  # Only its address counts. The pages may lie in other allocations.
    offsets: Array  # int64 of (slots, pages): the bytes from `base` to each page.
    oldest: Array | None = None  # int32 for each slot, if the operation is to guard a ring.


def page_bytes(layout: CacheLayout, device: Device) -> int:
    """On the CPU a page is float32 of (2, kv_heads, positions, size): keys, and then values."""
    if isinstance(device, Gpu):
        return layout.kv_heads * layout.head_tiles * layout.tile_bytes
    return 4 * 2 * layout.kv_heads * layout.page_tokens * layout.head_size


class HostCache:
    """One slot of a cache on the CPU."""

    def __init__(self, layout: CacheLayout, arrays: CacheArrays, slot: int) -> None:
        self._layout, self._arrays, self._slot = layout, arrays, slot

    def check_start(self, start: int, tokens: int) -> None:
        layout, oldest = self._layout, self._arrays.oldest
        if not 0 <= start <= layout.context - tokens:
            raise ValueError(
                f"starts holds {start}, for {tokens} tokens in a context of {layout.context}; "
                "a start is -1, or else 0 or more with all of its tokens within the context"
            )
        if oldest is not None and not layout.can_resume(int(oldest[self._slot]), start):
            raise ValueError(
                f"starts holds {start}, but sequence {self._slot} has a window of {layout.window} "
                f"and has dropped the keys before position {oldest[self._slot]}; "
                "go back by at most 16 tokens, or start again from 0"
            )

    def write(self, start: int, keys: Array, values: Array) -> None:
        """`keys` and `values` are (tokens, kv_heads, size)."""
        new, end = np.stack([keys, values.astype(np.float32)]).swapaxes(1, 2), start + len(keys)
        for position, stored in self._runs(start, end):
            stored[...] = new[:, :, position - start :][:, :, : stored.shape[2]]
        if (oldest := self._arrays.oldest) is not None:
            oldest[self._slot] = self._layout.oldest_after(int(oldest[self._slot]), start, end)

    def read(self, start: int, end: int) -> Array:
        """A copy, of (2, kv_heads, positions, size)."""
        return np.concatenate([stored for _, stored in self._runs(start, end)], axis=2)

    def _runs(self, start: int, end: int) -> Iterator[tuple[int, Array]]:
        """For each page that has some of these positions: the first of them, and their memory."""
        layout, (base, offsets, _) = self._layout, self._arrays
        shape = 2, layout.kv_heads, layout.page_tokens, layout.head_size
        for first in range(start - start % PAGE_TOKENS, end, PAGE_TOKENS):
            address = base.ctypes.data + int(offsets[self._slot, first // PAGE_TOKENS])
            page = np.ctypeslib.as_array(ctypes.cast(address, _FLOATS), shape)
            yield max(start, first), page[:, :, max(start - first, 0) : end - first]


_FLOATS = ctypes.POINTER(ctypes.c_float)
