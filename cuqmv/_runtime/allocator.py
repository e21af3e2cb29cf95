"""The GPU memory of weights: closely packed, and never given away while any stream may read it.

CuPy's pool would hand a dropped weight's memory out again at once, whereas cuMemFree first waits
for the GPU. But cuMemAlloc rounds up to whole pages, which nearly doubles some weights. Those come
from a pool of the driver's, and each has one byte from cuMemAlloc, whose freeing does the waiting.
"""

from typing import Any

from cuda.bindings import driver

from cuqmv._runtime.driver import call, create_pool, despite_capture

_PAGE_BYTES = 2 << 20
_SMALL_BYTES = 32 << 10  # Up to here cuMemAlloc itself fills a page well.


class WeightMemory:
    """For one GPU, whose context must be current in every call."""

    def __init__(self, index: int) -> None:
        self._pool = create_pool(index, kept_bytes=0)

    def allocate(self, size: int, stream: int) -> list[Any]:
        """The blocks for free(), of which the last is the memory, in the order of `stream`."""
        if size <= _SMALL_BYTES or -size % _PAGE_BYTES <= size // 64:
            return [call(driver.cuMemAlloc, size)]
        guard = call(driver.cuMemAlloc, 1)
        try:
            return [guard, call(driver.cuMemAllocFromPoolAsync, size, self._pool, stream)]
        except MemoryError:
            self.free([guard])
            raise

    def free(self, blocks: list[Any]) -> None:
        with despite_capture():
            for block in blocks:
                call(driver.cuMemFree, block)
            call(driver.cuMemPoolTrimTo, self._pool, 0)
