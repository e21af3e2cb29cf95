"""Memory that lives as long as a graph that a caller captures: scratch, results and weights.

An array library's pool would hand a freed block out again while the graph still uses it. Nodes
that allocate and free would stand between the kernels, and keep them from overlapping.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from cuda.bindings import driver

from cuqmv._runtime.driver import call, despite_capture
from cuqmv._runtime.graphs import find_capture
from cuqmv._runtime.holding import Holder

_LEAST_BYTES = 256 << 10
_POLLING_SECONDS = 0.1  # Graphs live long, so the holder looks seldom.
_libc = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
_libc.calloc.restype = ctypes.POINTER(ctypes.c_int64)


class _Graph:
    """What one graph keeps. It is `done`, as an event would be, once the graph is gone."""

    def __init__(self, graph: Any) -> None:
        self.arrays: dict[int, Any] = {}  # By their ids.
        self.scratch: list[tuple[int, int, int]] = []  # A stream, a size and an address.
        self._dropped_at = _flag_when_dropped(graph)
        weakref.finalize(self, _free, self.scratch, self._dropped_at).atexit = False

    @property
    def done(self) -> bool:
        return bool(self._dropped_at[0])


class GraphMemory:
    """The GPU's context must be current in every call."""

    def __init__(self, current: Callable[[], AbstractContextManager[Any]]) -> None:
        self._graphs: weakref.WeakValueDictionary[int, _Graph] = weakref.WeakValueDictionary()
        self._holder, self._lock = Holder(current, _POLLING_SECONDS), threading.RLock()

    def keep(self, arrays: Iterable[Any], stream: int) -> None:
        self._find(stream).arrays.update((id(array), array) for array in arrays)

    def take_scratch(self, size: int, stream: int) -> int:
        """The calls on one stream of a graph follow one another, so they share a block."""
        blocks = self._find(stream).scratch
        for own_stream, own_size, address in blocks:
            if own_stream == stream and own_size >= size:
                return address
        size = max(size, _LEAST_BYTES)
        with despite_capture():
            address = int(call(driver.cuMemAlloc, size))
        blocks.append((stream, size, address))
        return address

    def collect(self) -> None:
        """Frees at once what belonged to graphs that are gone."""
        with despite_capture():
            self._holder.let_go()

    def _find(self, stream: int) -> _Graph:
        number, graph = find_capture(stream)
        with self._lock:
            if (found := self._graphs.get(number)) is None:
                self.collect()
                with despite_capture():
                    found = self._graphs[number] = _Graph(graph)
                self._holder.hold((), found)
            return found


def _free(scratch: list[tuple[int, int, int]], flag: Any) -> None:
    with despite_capture():
        for _, _, address in scratch:
            call(driver.cuMemFree, address)
    _libc.free(flag)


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
