"""The queue of a real GPU."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import cupy
import cupyx
import numpy as np

from cuqmv._arrays import Array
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
        weakref.finalize(self, _drain, self._stream, self._mailboxes).atexit = False

    def active(self) -> AbstractContextManager[Any]:
        return self._gpu.on_stream(self._stream.ptr)

    def write(self, array: Array, values: Array) -> None:
        # The driver has copied pageable memory by the time that this returns.
        array.data.copy_from_host_async(values.ctypes.data, values.nbytes, self._stream)

    def mailbox(self, size: int) -> Array:
        self._mailboxes.append(cupyx.zeros_pinned(size, np.int32))
        return self._mailboxes[-1]

    def capture(self, work: Work) -> Work:
        stream = self._stream
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
        return lambda: graph.launch(stream)

    def mark(self) -> Work:
        event = cupy.cuda.Event(disable_timing=True)
        event.record(self._stream)
        wait: Work = event.synchronize
        return wait


def _drain(stream: Any, mailboxes: list[Array]) -> None:
    stream.synchronize()
    mailboxes.clear()
