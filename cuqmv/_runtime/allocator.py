"""The GPU memory of weights, which no array library owns.

The GPU's context must be current in every call.
"""

from typing import Any

from cuda.bindings import driver

from cuqmv._runtime.driver import call, create_pool, despite_capture

_PAGE_BYTES = 2 << 20
_SMALL_BYTES = 32 << 10  # Up to here cuMemAlloc itself fills a page well.


class WeightMemory:
    """Closely packed, and never given away while any stream may read it.

    cuMemAlloc rounds up to whole pages, which nearly doubles some weights. Those come from a pool
    of the driver's, if the device has one with room.

    A weight can be dropped at any moment, while another thread captures a graph too, and
    cuCtxSynchronize would spoil that capture. cuMemFree of an ordinary block waits for the GPU and
    spoils nothing, so each pooled weight has one byte from cuMemAlloc to do its waiting. CUDA does
    not promise that wait. Unless the driver was seen to make it (`free_waits`), dropped memory is
    kept until collect().
    """

    def __init__(self, index: int, free_waits: bool) -> None:
        self._pool, self._free_waits = create_pool(index), free_waits
        self._dropped: list[list[Any]] = []

    def allocate(self, size: int, stream: int) -> list[Any]:
        """The blocks for drop(), of which the last is the memory, in the order of `stream`."""
        self.collect()
        fills_pages = size <= _SMALL_BYTES or -size % _PAGE_BYTES <= size // 64
        if self._pool is not None and not fills_pages:
            guard = call(driver.cuMemAlloc, 1)
            error, memory = driver.cuMemAllocFromPoolAsync(size, self._pool, stream)
            if not error:
                return [guard, memory]
            self._free([guard])
        return [call(driver.cuMemAlloc, size)]

    def drop(self, blocks: list[Any]) -> None:
        if self._free_waits:
            self._free(blocks)
        else:
            self._dropped.append(blocks)

    def collect(self) -> None:
        while self._dropped:
            blocks = self._dropped.pop()
            call(driver.cuCtxSynchronize)
            self._free(blocks)

    def _free(self, blocks: list[Any]) -> None:
        with despite_capture():
            for block in blocks:
                call(driver.cuMemFree, block)
            if self._pool is not None:
                call(driver.cuMemPoolTrimTo, self._pool, 0)
