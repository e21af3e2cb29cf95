"""Carrying out a decoder's passes on a device."""

import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np

from cuqmv._backends.gpu.program import Planned, Program, plan
from cuqmv._backends.gpu.steps import SCRATCH
from cuqmv._backends.operations.base import Operation
from cuqmv._interop.memory import making_room
from cuqmv._models.architectures.base import Progress
from cuqmv._models.decoder import Decoder, PassKind
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.jit import Kernel
from cuqmv._runtime.queue import Work

# Planning holds the GIL, and would starve a decode loop. So the background plans only once the
# model has been quiet for so long.
_QUIET_SECONDS = 0.25
_BACKGROUND_COMPILERS = min(max((os.cpu_count() or 1) // 2, 1), 8)


class Runner:
    """The CPU's, and the base of a GPU's."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def prepare(self, kind: PassKind) -> Work:
        """A function that runs the pass."""
        return lambda: self.run(self._decoder.operations(kind))

    def run(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            operation.run_on_cpu()

    def prepare_later(self, kinds: Sequence[PassKind]) -> None:
        """Has these passes ready before they are needed, if there is time."""


class GpuRunner(Runner):
    """Each kind of pass is planned once, and then replayed as a graph. The queue must be active."""

    def __init__(self, decoder: Decoder, gpu: Gpu, progress: Progress) -> None:
        super().__init__(decoder)
        self._gpu, self._queue, self._progress = gpu, decoder.room.queue, progress
        self._graphs: dict[PassKind, Work] = {}
        self._compiled: set[Kernel] = set()
        self._scratches = [gpu.empty((1 << 20,), np.uint8)]  # Graphs may still use the older ones.
        self._growing, self._last_used = threading.Lock(), time.monotonic()

    def prepare(self, kind: PassKind) -> Work:
        self._last_used = time.monotonic()
        if kind not in self._graphs:
            self._add_graph(kind, self._compile(self._plan(self._decoder.operations(kind))))
        return self._graphs[kind]

    def run(self, operations: Iterable[Operation]) -> None:
        for each in self._program(self._compile(self._plan(operations))).launches:
            self._gpu.launch(*each)

    def prepare_later(self, kinds: Sequence[PassKind]) -> None:
        arguments = weakref.ref(self), self._gpu, kinds
        threading.Thread(target=_prepare_in_background, args=arguments, name="cuqmv").start()

    def _plan(self, operations: Iterable[Operation]) -> list[Planned]:
        return [plan(operation, self._gpu) for operation in operations]

    def _compile(self, planned: list[Planned]) -> list[Planned]:
        self._last_used = math.inf  # A caller is waiting, so the background must not start.
        try:
            if new := set(_kernels(planned)) - self._compiled:
                self._progress("Compiling", 0, len(new))
                with ThreadPoolExecutor() as pool:
                    for done, _ in enumerate(pool.map(self._gpu.compile, new), 1):
                        self._progress("Compiling", done, len(new))
                self._compiled |= new
        finally:
            self._last_used = time.monotonic()
        return planned

    def _add_graph(self, kind: PassKind, planned: list[Planned]) -> None:
        graph = self._gpu.chain(self._program(planned).launches)
        self._graphs.setdefault(kind, partial(graph, self._gpu.stream()))

    def _program(self, planned: list[Planned]) -> Program:
        """All operations share one block of scratch memory, since they follow one another."""
        program = Program(self._gpu, planned, [SCRATCH])
        program.fill([self._scratch(max(each.steps.scratch_bytes for each in planned))])
        return program

    @making_room
    def _scratch(self, size: int) -> int:
        with self._growing:
            if size > len(self._scratches[-1]):
                size = max(size, 2 * len(self._scratches[-1]))
                self._scratches.append(self._gpu.empty((size,), np.uint8))
            return self._gpu.address(self._scratches[-1])


def _kernels(planned: Iterable[Planned]) -> Iterable[Kernel]:
    return (step.launch.kernel for each in planned for step in each.steps.steps)


def _prepare_in_background(
    find: Callable[[], GpuRunner | None], gpu: Gpu, kinds: Sequence[PassKind]
) -> None:
    """It holds the runner only for moments, and ends early if the model or the program has."""
    plans: dict[PassKind, list[Planned]] = {}

    def is_wanted() -> bool:
        return find() is not None and threading.main_thread().is_alive()

    def when_quiet(job: Callable[[GpuRunner, PassKind], None], kind: PassKind) -> None:
        while is_wanted() and (runner := find()):
            if time.monotonic() - runner._last_used > _QUIET_SECONDS:
                with runner._queue.active():
                    return job(runner, kind)
            del runner
            time.sleep(_QUIET_SECONDS / 5)

    def add_plan(runner: GpuRunner, kind: PassKind) -> None:
        plans[kind] = runner._plan(runner._decoder.operations(kind))

    def add_graph(runner: GpuRunner, kind: PassKind) -> None:
        runner._compiled |= set(_kernels(plans[kind]))
        if kind not in runner._graphs:
            runner._add_graph(kind, plans[kind])

    def compile_some() -> None:
        with suppress(IndexError, MemoryError):  # The first says that no kernel is left.
            while is_wanted():
                gpu.compile(waiting.popleft())

    for kind in kinds:
        when_quiet(add_plan, kind)
    waiting = deque(dict.fromkeys(kernel for each in plans.values() for kernel in _kernels(each)))
    # A ThreadPoolExecutor would keep the program from ending until all of its jobs were done.
    compilers = [threading.Thread(target=compile_some) for _ in range(_BACKGROUND_COMPILERS - 1)]
    with suppress(RuntimeError):  # Python refuses new threads once the program has ended.
        for thread in compilers:
            thread.start()
    compile_some()
    for thread in filter(threading.Thread.is_alive, compilers):
        thread.join()
    with suppress(MemoryError):  # A prompt that needs that memory will say so itself.
        for kind in plans:
            when_quiet(add_graph, kind)
