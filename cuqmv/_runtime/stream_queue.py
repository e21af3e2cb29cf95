"""The queue of a real GPU."""

import weakref
from collections import deque
from contextlib import AbstractContextManager
from typing import Any

import cupy
import cupyx
import numpy as np

from cuqmv._arrays import Array, Shape
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.queue import Queue, Work


class StreamQueue(Queue):
    depth = 3

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        with gpu.current():
            self._stream = cupy.cuda.Stream(non_blocking=True)
        # CuPy would hand a mailbox out again, while work that is left over still writes to it.
        self._mailboxes: list[Array] = []
        self._sources: deque[tuple[Any, Array]] = deque()  # Of copies, each behind its event.
        weakref.finalize(self, _drain, self._stream, self._mailboxes, self._sources).atexit = False

    def active(self) -> AbstractContextManager[Any]:
        return self._gpu.on_stream(self._stream.ptr)

    def write(self, array: Array, values: Array) -> None:
        # CUDA does not promise to have read the source when an asynchronous copy returns.
        while self._sources and self._sources[0][0].done:
            self._sources.popleft()
        source = cupyx.empty_like_pinned(values)
        source[...] = values
        array.data.copy_from_host_async(source.ctypes.data, source.nbytes, self._stream)
        self._sources.append((self._record(), source))

    def copy(self, to: Array, source: Array) -> None:
        to.data.copy_from_device_async(source.data, source.nbytes, self._stream)

    def mailbox(self, shape: Shape) -> Array:
        self._mailboxes.append(cupyx.zeros_pinned(shape, np.int32))
        return self._mailboxes[-1]

    def mark(self) -> Work:
        wait: Work = self._record().synchronize
        return wait

    def _record(self) -> Any:
        event = cupy.cuda.Event(disable_timing=True)
        event.record(self._stream)
        return event


def _drain(stream: Any, *kept: object) -> None:
    """The finalizer's arguments, and so the memory in `kept`, live until the stream is idle."""
    stream.synchronize()
