"""Scratch memory for calls that are captured into a graph, which lives as long as that graph.

An array library's pool would hand a freed block out again while the graph still uses it. Nodes
that allocate and free would stand between the kernels, and keep them from overlapping.
"""

import ctypes
import os
import threading
from typing import Any, NamedTuple

from cuda.bindings import driver

from cuqmv._runtime.driver import call, despite_capture
from cuqmv._runtime.graphs import find_capture

_LEAST_BYTES = 256 << 10
_libc = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
_libc.calloc.restype = ctypes.POINTER(ctypes.c_int64)


class _Block(NamedTuple):
    owner: tuple[int, int]  # A capture's number, and a stream.
    address: int
    size: int
    dropped_at: Any  # In C's memory, which outlives Python's. It is 0 until the graph is gone.


class GraphScratch:
    """The GPU's context must be current in every call."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._lock = threading.RLock()

    def take(self, size: int, stream: int) -> int:
        """The calls on one stream of a graph follow one another, so they share a block."""
        number, graph = find_capture(stream)
        with self._lock:
            for block in self._blocks:
                if block.owner == (number, stream) and block.size >= size:
                    return block.address
            self.collect()
            size = max(size, _LEAST_BYTES)
            with despite_capture():
                address = int(call(driver.cuMemAlloc, size))
                flag = _flag_when_dropped(graph)
            self._blocks.append(_Block((number, stream), address, size, flag))
            return address

    def collect(self) -> None:
        """Frees the blocks of graphs that are gone."""
        with self._lock, despite_capture():
            for block in [block for block in self._blocks if block.dropped_at[0]]:
                self._blocks.remove(block)
                call(driver.cuMemFree, block.address)
                _libc.free(block.dropped_at)


def _flag_when_dropped(graph: Any) -> Any:
    """The driver calls a destructor once the graph, its copies and their launches are all gone.

    That happens on a thread of its own, maybe while Python exits, and it must call no CUDA. So the
    destructor is C's time(), which writes a number other than 0 where its argument points.
    """
    flag = _libc.calloc(1, 8)
    destructor = driver.CUhostFn(ctypes.cast(_libc.time, ctypes.c_void_p).value)
    kept = call(
        driver.cuUserObjectCreate,
        *(ctypes.addressof(flag.contents), destructor, 1),
        int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
    )
    move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    call(driver.cuGraphRetainUserObject, graph, kept, 1, move)
    return flag
