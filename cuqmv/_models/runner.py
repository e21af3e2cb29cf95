"""Carrying out a decoder's operations on a device."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from cuqmv._backends import cpu
from cuqmv._backends.call import Call
from cuqmv._backends.gpu.program import Ready, ready_launches
from cuqmv._models.architectures.base import Progress
from cuqmv._models.attention import Attend, attend_on_cpu
from cuqmv._models.attention_launches import attention_launches
from cuqmv._models.sampling import Pick, pick_launches, pick_on_cpu
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.jit import Kernel
from cuqmv._runtime.queue import Queue, Work

Operation: TypeAlias = Call | Attend | Pick


class CpuRunner:
    def run(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            if isinstance(operation, Attend):
                attend_on_cpu(operation)
            elif isinstance(operation, Pick):
                pick_on_cpu(operation)
            else:
                cpu.run(operation)

    def capture(self, operations: Iterable[Operation]) -> Work:
        kept = list(operations)
        return lambda: self.run(kept)


class GpuRunner:
    """Its queue must be active."""

    def __init__(self, gpu: Gpu, queue: Queue, progress: Progress) -> None:
        self._gpu, self._queue, self._progress = gpu, queue, progress
        self._compiled: set[Kernel] = set()
        self._scratches = [gpu.empty((1 << 20,), np.uint8)]  # Graphs may still use the older ones.

    def run(self, operations: Iterable[Operation]) -> None:
        """Each launch is prepared while the GPU works on those before it."""
        launches = self._launches(operations)
        for ready in launches:
            is_new = ready.launch.kernel not in self._compiled
            for each in self._compile([ready, *launches]) if is_new else [ready]:
                self._gpu.bind(*each)(self._gpu.stream())

    def capture(self, operations: Iterable[Operation]) -> Work:
        gpu = self._gpu
        bound = [gpu.bind(*each) for each in self._compile(list(self._launches(operations)))]
        return self._queue.capture(lambda: [launch(gpu.stream()) for launch in bound])

    def _launches(self, operations: Iterable[Operation]) -> Iterator[Ready]:
        for operation in operations:
            if isinstance(operation, Attend):
                yield from attention_launches(operation, self._gpu, self._scratch)
            elif isinstance(operation, Pick):
                yield from pick_launches(operation, self._gpu)
            else:
                yield from ready_launches(operation, self._gpu, self._scratch)

    def _compile(self, launches: list[Ready]) -> list[Ready]:
        new = {each.launch.kernel for each in launches} - self._compiled
        if new:
            self._progress("Compiling", 0, len(new))
        with ThreadPoolExecutor() as pool:
            for done, _ in enumerate(pool.map(self._gpu.compile, new), 1):
                self._progress("Compiling", done, len(new))
        self._compiled |= new
        return launches

    def _scratch(self, size: int) -> int:
        """Memory that is an operation's own until the next one starts."""
        if size > len(self._scratches[-1]):
            size = max(size, 2 * len(self._scratches[-1]))
            self._scratches.append(self._gpu.empty((size,), np.uint8))
        return self._gpu.address(self._scratches[-1])
