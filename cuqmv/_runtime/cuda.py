"""A real GPU: CuPy compiles and holds arrays, and the driver launches."""

import ctypes
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import cupy
import cupyx
import numpy as np
from cuda.bindings import driver

from cuqmv._arrays import Array, DType, Shape
from cuqmv._runtime import graphs, imitation, jit
from cuqmv._runtime.allocator import WeightMemory
from cuqmv._runtime.device import SPIN, TURNSTILES_SHAPE, Gpu, NoGpuError, Scratch, SpinArguments
from cuqmv._runtime.driver import (
    attribute,
    call,
    check,
    configure,
    despite_capture,
    encode_tensor_map,
)
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.graph_memory import GraphMemory
from cuqmv._runtime.holding import Holder
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.stream_queue import StreamQueue
from cuqmv._runtime.structs import Struct

_OLDEST_CAPABILITY = 80
_PIECE_BYTES = 512 << 10  # Files are read fastest into buffers that stay in the CPU's cache.
_USUAL_PEAK_BYTES_PER_NS = 1000  # For a device that does not say.
_BORROWING_SECONDS = 0.001  # Between two looks at the arrays that queued work has borrowed.
_PROBE_CYCLES = 5_000_000  # Far longer than a cuMemFree takes that does not wait.

_current_index = cupy.cuda.runtime.getDevice
_current_context = cupy.cuda.driver.ctxGetCurrent
_current_stream = cupy.cuda.get_current_stream
_is_capturing = cupy.cuda.runtime.streamIsCapturing
_launch_kernel = driver.cuLaunchKernelEx

OPEN: dict[int, Gpu] = {}
_opening = threading.Lock()


def find(index: int | None) -> Gpu:
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise NoGpuError(
            f"found no NVIDIA driver or no GPU ({error}); "
            "check that nvidia-smi works and that the installed CuPy fits its CUDA version"
        ) from error
    if index is None:
        index = _current_index()
    if index >= count:
        raise ValueError(f"device is 'cuda:{index}', but the last GPU here is 'cuda:{count - 1}'")
    with _opening:
        if index not in OPEN:
            OPEN[index] = CudaGpu(index)
        return OPEN[index]


def _as_cupy_stream(stream: int) -> Any:
    if not stream:
        return cupy.cuda.Stream.null
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


def _captures(stream: int) -> bool:
    """The default stream cannot, and asking it is an error while a blocking stream does."""
    return bool(stream and _is_capturing(stream))


def _record(stream: int) -> Any:
    event = cupy.cuda.Event(disable_timing=True)
    cupy.cuda.runtime.eventRecord(event.ptr, stream)
    return event


def _order(first: int, then: int) -> None:
    event = _record(first)
    cupy.cuda.runtime.streamWaitEvent(then, event.ptr)


class _Owner:
    """Memory is freed when this is."""


class CudaGpu(Gpu):
    xp = cupy

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        capability = int(cupy.cuda.Device(index).compute_capability)
        if capability < _OLDEST_CAPABILITY:
            raise NoGpuError(
                f"{self.name} is an sm_{capability} card; cuqmv needs sm_{_OLDEST_CAPABILITY} "
                "(Ampere) or later, or device='cpu'"
            )
        self._context = int(call(driver.cuDevicePrimaryCtxRetain, index))
        self._shared_limit = attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        # The clock is in kHz, the bus is in bits, and each cycle moves data twice.
        peak = (
            attribute(index, "MEMORY_CLOCK_RATE")
            * attribute(index, "GLOBAL_MEMORY_BUS_WIDTH")
            / 4e6
        )
        self.facts = Facts(
            capability,
            processors=attribute(index, "MULTIPROCESSOR_COUNT"),
            clusters=(),
            shared_bytes=self._shared_limit,
            peak_bytes_per_ns=peak or _USUAL_PEAK_BYTES_PER_NS,
            pdl=os.environ.get("CUQMV_PDL") != "0",
            # An older NVRTC refuses a second -arch, and CuPy has given the first.
            wgmma=capability == 90 and cupy.cuda.nvrtc.getVersion() >= (12, 9),
        )
        # Graphs do not keep modules alive, so none is ever dropped.
        self._kernels: dict[tuple[Kernel, tuple[str, ...]], Any] = {}
        self._compiling: dict[tuple[Kernel, tuple[str, ...]], threading.Lock] = {}
        self._pinned: deque[tuple[Array, Any]] = deque()
        self._receiving, self._holder = threading.Lock(), Holder(self.current, _BORROWING_SECONDS)
        with self.current():
            self._weights = WeightMemory(index, self._free_waits())
            self._graph_memory = GraphMemory(self.current)
            self._turnstiles = self.allocate_weight(TURNSTILES_SHAPE)
            self._turnstiles.data.memset_async(0, self._turnstiles.nbytes)
            self.synchronize()
            if self.facts.is_hopper_or_later:
                clusters = tuple(map(self._count_clusters, range(2, 9)))
                self.facts = self.facts._replace(clusters=clusters)
        self.turnstiles = self.address(self._turnstiles)
        self.facts = imitation.as_asked(self.facts)
        self._shared_limit = self.facts.shared_bytes  # A launch above it fails, as on that card.

    # ---- Contexts and streams

    def is_current(self) -> bool:
        return bool(_current_context() == self._context)

    @contextmanager
    def current(self) -> Iterator[None]:
        # Not CuPy's Device: going back with cudaSetDevice would replace a context of the caller's
        # own, and would create one on a GPU that it had never used.
        before = _current_context()
        if not before and _current_index() == self.index:
            # A new thread. CuPy gives each its context only once, so this one has to stay.
            call(driver.cuCtxSetCurrent, before := self._context)
        if before == self._context:
            yield
            return
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    def stream(self) -> int:
        return _current_stream(self.index).ptr  # type: ignore[no-any-return]

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        with self.current():
            before = _current_stream(self.index)
            if stream == before.ptr:
                yield
                return
            _as_cupy_stream(stream).use()  # Leaving a `with` block would undo the caller's use().
            try:
                yield
            finally:
                before.use()

    @contextmanager
    def borrowing(
        self, stream: int, homes: Collection[int], arrays: Sequence[Any]
    ) -> Iterator[None]:
        if _captures(stream):  # A graph is ordered with nothing outside it.
            yield
            return
        homes = [home for home in homes if not _captures(home)]
        for home in homes:
            _order(home, then=stream)
        try:
            yield
        finally:
            for home in homes:
                _order(stream, then=home)
            self._holder.hold(arrays, _record(stream))

    def synchronize(self) -> None:
        with self.current():
            _current_stream(self.index).synchronize()

    def is_capturing(self, stream: int) -> bool:
        return _captures(stream)

    def despite_capture(self) -> despite_capture:
        return despite_capture()

    def keep_for_graph(self, arrays: Sequence[Any], stream: int) -> None:
        self._graph_memory.keep(arrays, stream)

    def queue(self) -> StreamQueue:
        return StreamQueue(self)

    # ---- Memory

    def holds(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray) and array.data.device_id == self.index

    def address(self, array: Array) -> int:
        if isinstance(array, np.ndarray):  # It is pinned, so a kernel can use the same address.
            return array.ctypes.data
        return array.data.ptr  # type: ignore[no-any-return]

    def receive(self, size: int, fill: Callable[[Array], None]) -> Array:
        # Through a few pinned buffers, so that reading overlaps copying and the host holds little.
        with self.current(), self._receiving:
            data = cupy.empty(size, np.uint8)
            if not self._pinned:
                self._pinned += [
                    (cupyx.empty_pinned(_PIECE_BYTES, np.uint8), cupy.cuda.Event())
                    for _ in range(4)
                ]
            for start in range(0, size, _PIECE_BYTES):
                self._pinned.rotate()
                buffer, copied = self._pinned[0]
                copied.synchronize()
                piece = buffer[: size - start]
                fill(piece)
                (data.data + start).copy_from_host_async(piece.ctypes.data, len(piece))
                copied.record()
        return data

    def wrap(self, address: int, shape: Shape, dtype: DType, strides: Shape, owner: Any) -> Array:
        if 0 in shape:
            return self.empty(shape, dtype)
        size = sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + dtype.itemsize
        memory = cupy.cuda.UnownedMemory(address, size, owner, self.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    def allocate_weight(self, shape: Shape) -> Array:
        with self.current():
            blocks = self._weights.allocate(math.prod(shape), self.stream())
        owner = _Owner()
        weakref.finalize(owner, self._drop, blocks).atexit = False
        return self.wrap(int(blocks[-1]), shape, np.dtype(np.uint8), (shape[1], 1), owner)

    def _drop(self, blocks: list[Any]) -> None:
        with self.current():
            self._weights.drop(blocks)

    def take_scratch(
        self, size: int, stream: int, allocate: Callable[[], Scratch] | None
    ) -> Scratch:
        if not allocate:
            return None, self._graph_memory.take_scratch(size, stream)
        with despite_capture():  # The library may have to ask the driver for more.
            return allocate()

    def free_idle_memory(self) -> None:
        with self.current(), despite_capture():
            self._graph_memory.collect()
            self._weights.collect()
            cupy.get_default_memory_pool().free_all_blocks()

    # ---- Kernels

    def compile(self, kernel: Kernel) -> Any:
        key = kernel, self.facts.macros
        if key not in self._kernels:
            with self._compiling.setdefault(key, threading.Lock()):  # One thread does the work.
                if key not in self._kernels:
                    self._kernels[key] = self._load(*key)
        return driver.CUfunction(self._kernels[key].kernel.ptr)

    def _load(self, kernel: Kernel, macros: tuple[str, ...]) -> Any:
        with self.current(), despite_capture():
            module = cupy.RawModule(
                code=jit.read(kernel.header),
                options=kernel.options + macros,
                name_expressions=[kernel.name],
            )
            function = module.get_function(kernel.name)
            # Set once and to the limit, so that launches on other threads cannot disagree.
            function.max_dynamic_shared_size_bytes = self._shared_limit
            # An SM has to be idle to change this, so kernels that overlap must agree on it.
            function.preferred_shared_memory_carveout = 100
        return function

    def bind(self, launch: Launch, arguments: Struct) -> Callable[[int], None]:
        return _BoundLaunch(self.compile(launch.kernel), launch, arguments).run

    def chain(self, launches: Sequence[tuple[Launch, Struct]]) -> Callable[[int], None]:
        return graphs.Graph((self.compile(each.kernel), each, a) for each, a in launches).launch

    def tensor_map(self, address: int, stride: int, shape: Shape, box_rows: int) -> bytes:
        return encode_tensor_map(address, stride, shape, box_rows)

    # ---- What the driver has to be asked

    def _count_clusters(self, size: int) -> int:
        """With so much shared memory that each block needs a whole SM. A refusal means none."""
        config = configure(Launch(SPIN, size, 32, self._shared_limit, cluster=size))
        error, count = driver.cuOccupancyMaxActiveClusters(self.compile(SPIN), config)
        return 0 if error else int(count)

    def _free_waits(self) -> bool:
        """Whether cuMemFree waits for a kernel on another stream. See WeightMemory."""
        stream, block = cupy.cuda.Stream(non_blocking=True), call(driver.cuMemAlloc, 1)
        self.bind(Launch(SPIN, 1, 32), SpinArguments(cycles=_PROBE_CYCLES))(stream.ptr)
        call(driver.cuMemFree, block)
        return bool(stream.done)


class _BoundLaunch:
    """A launch with all but its stream settled."""

    def __init__(self, function: Any, launch: Launch, arguments: Struct) -> None:
        self._launch, self._arguments, self._stream = launch, arguments, 0
        self._config = configure(launch)
        self._pointers = ctypes.c_void_p(ctypes.addressof(arguments))
        self._parameters = self._config, function, ctypes.addressof(self._pointers), 0

    def run(self, stream: int) -> None:
        if stream and self._launch.pdl and _is_capturing(stream):
            graphs.capture(self._launch, stream, partial(self._run_as, stream))
            return
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        if error := _launch_kernel(*self._parameters)[0]:
            check(error, _launch_kernel)

    def _run_as(self, stream: int, launch: Launch) -> None:
        config = configure(launch)
        config.hStream = stream
        call(_launch_kernel, config, *self._parameters[1:])
