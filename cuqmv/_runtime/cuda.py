"""A real GPU: CuPy compiles and holds arrays, and the driver launches."""

import ctypes
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import cupy
import cupyx
import numpy as np
from cuda.bindings import driver

from cuqmv._arrays import Array, DType, Shape
from cuqmv._backends.gpu.tiled import TILE
from cuqmv._runtime import jit as _source
from cuqmv._runtime.allocator import WeightMemory
from cuqmv._runtime.device import TURNSTILES_SHAPE, Facts, Gpu, Launch, NoGpuError
from cuqmv._runtime.driver import call, configure, create_pool, despite_capture, encode_tensor_map
from cuqmv._runtime.jit import Kernel

_OLDEST_CAPABILITY = 80
_PIECE_BYTES = 512 << 10  # Files are read fastest into buffers that stay in the CPU's cache.
# Below this the scratch pool keeps its memory: taking it back from the driver costs 150 us.
_SCRATCH_KEPT_BYTES = 256 << 20

_current_index = cupy.cuda.runtime.getDevice
_current_stream = cupy.cuda.get_current_stream
_launch_kernel = driver.cuLaunchKernelEx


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
        return _open(index)


def _as_cupy_stream(stream: int) -> Any:
    if not stream:
        return cupy.cuda.Stream.null
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))


class _Owner:
    """Memory is freed when this is."""


class _ThreadState(threading.local):
    """What a launch writes to. The driver reads it with the GIL released."""

    def __init__(self) -> None:
        self.arguments = ctypes.create_string_buffer(4096)
        self.argument_list = ctypes.c_void_p(ctypes.addressof(self.arguments))
        self.argument_list_address = ctypes.addressof(self.argument_list)
        self.launches: dict[Launch, tuple[Any, Any]] = {}
        self.has_context = False


class CudaGpu(Gpu):
    xp = cupy

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        device = cupy.cuda.Device(index)
        capability = int(device.compute_capability)
        if capability < _OLDEST_CAPABILITY:
            raise NoGpuError(
                f"{self.name} is an sm_{capability} card; cuqmv needs sm_{_OLDEST_CAPABILITY} "
                "(Ampere) or later, or device='cpu'"
            )
        if os.environ.get("CUQMV_PRE_HOPPER") == "1":
            capability = _OLDEST_CAPABILITY
        self._shared_limit = device.attributes["MaxSharedMemoryPerBlockOptin"]
        # Graphs do not keep modules alive, so none is ever dropped.
        self._kernels: dict[Kernel, Any] = {}
        self._thread = _ThreadState()
        self._held: deque[tuple[Any, Sequence[Array]]] = deque()
        self._pinned: deque[tuple[Array, Any]] = deque()
        self._holding, self._receiving = threading.Lock(), threading.Lock()
        with self.current():
            self._bind_context()
            self._memory, self._pool = WeightMemory(index), create_pool(index, _SCRATCH_KEPT_BYTES)
            self._turnstiles = self.lasting(TURNSTILES_SHAPE)
            self._turnstiles.data.memset_async(0, self._turnstiles.nbytes)
        self.synchronize()
        self.turnstiles = self.address(self._turnstiles)
        self.facts = Facts(
            capability,
            processors=device.attributes["MultiProcessorCount"],
            clusters=self._count_clusters() if capability >= 90 else (),
            shared_bytes=self._shared_limit,
            overlap=os.environ.get("CUQMV_PDL") != "0",
            # An older NVRTC refuses a second -arch, and CuPy has given the first.
            wgmma=capability == 90 and cupy.cuda.nvrtc.getVersion() >= (12, 9),
        )

    def holds(self, array: object) -> bool:
        return isinstance(array, cupy.ndarray) and array.data.device_id == self.index

    def current(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self.index)  # type: ignore[no-any-return]

    def empty(self, shape: Shape, dtype: np.typing.DTypeLike) -> Array:
        if _current_index() == self.index:
            return cupy.ndarray(shape, dtype)
        return super().empty(shape, dtype)

    def address(self, array: Array) -> int:
        return array.data.ptr  # type: ignore[no-any-return]

    def receive(self, size: int, fill: Callable[[Array], None]) -> Array:
        # Through a few pinned buffers, so that reading overlaps copying and the host holds little.
        data = self.empty((size,), np.uint8)
        with self.current(), self._receiving:
            if not self._pinned:
                self._pinned += (
                    (cupyx.empty_pinned(_PIECE_BYTES, np.uint8), cupy.cuda.Event())
                    for _ in range(4)
                )
            for start in range(0, size, _PIECE_BYTES):
                self._pinned.rotate()
                buffer, copied = self._pinned[0]
                copied.synchronize()
                piece = buffer[: size - start]
                fill(piece)
                (data.data + start).copy_from_host_async(piece.ctypes.data, len(piece))
                copied.record()
        return data

    def compile(self, kernel: Kernel) -> Any:
        if kernel not in self._kernels:
            with self.current(), despite_capture():
                module = cupy.RawModule(
                    code=_source.read(kernel.header),
                    options=kernel.options,
                    name_expressions=[kernel.name],
                )
                function = module.get_function(kernel.name)
                # Set once and to the limit, so that launches on other threads cannot disagree.
                function.max_dynamic_shared_size_bytes = self._shared_limit
            # Threads that race here all go on with the first one's.
            self._kernels.setdefault(kernel, function)
        return driver.CUfunction(self._kernels[kernel].kernel.ptr)

    def launch(self, launch: Launch, arguments: bytes) -> None:
        if _current_index() != self.index:
            with self.current():
                return self.launch(launch, arguments)
        thread = self._thread
        prepared = thread.launches.get(launch)
        if prepared is None:
            self._bind_context()
            if len(thread.launches) > 4096:
                thread.launches.clear()
            prepared = thread.launches[launch] = configure(launch), self.compile(launch.kernel)
        config, function = prepared
        config.hStream = self.stream()
        thread.arguments.raw = arguments
        call(driver.cuLaunchKernelEx, config, function, thread.argument_list_address, 0)

    def bind(self, launch: Launch, arguments: Any) -> Callable[[int], None]:
        return _BoundLaunch(self, launch, arguments).run

    def stream(self) -> int:
        return _current_stream(self.index).ptr  # type: ignore[no-any-return]

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        with self.current():
            if stream == self.stream():
                yield
            else:
                with _as_cupy_stream(stream):
                    yield

    def wait_for(self, stream: int) -> None:
        current = _current_stream(self.index)
        # A graph cannot wait for work outside it.
        if stream != current.ptr and not current.is_capturing():
            event = cupy.cuda.Event(disable_timing=True)
            event.record(_as_cupy_stream(stream))
            current.wait_event(event)

    def hold(self, arrays: Sequence[Array]) -> None:
        stream = _current_stream(self.index)
        if not arrays or stream.is_capturing():
            return
        with self._holding, despite_capture():
            while self._held and self._held[0][0].done:
                self._held.popleft()
            if not stream.done:
                self._held.append((stream.record(), arrays))

    def wrap(self, address: int, shape: Shape, dtype: DType, strides: Shape, owner: Any) -> Array:
        if 0 in shape:
            return self.empty(shape, dtype)
        size = sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) + dtype.itemsize
        memory = cupy.cuda.UnownedMemory(address, size, owner, self.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    def lasting(self, shape: Shape) -> Array:
        with self.current():
            self._bind_context()
            try:
                blocks = self._memory.allocate(math.prod(shape), self.stream())
            except MemoryError:
                cupy.get_default_memory_pool().free_all_blocks()
                blocks = self._memory.allocate(math.prod(shape), self.stream())
        owner = _Owner()
        weakref.finalize(owner, self._free, blocks).atexit = False
        return self.wrap(int(blocks[-1]), shape, np.dtype(np.uint8), (shape[1], 1), owner)

    def _free(self, blocks: list[Any]) -> None:
        with self.current():
            self._bind_context()
            self._memory.free(blocks)

    @contextmanager
    def scratch(self, size: int) -> Iterator[int]:
        # CuPy's pool would hand a freed block out again while a captured graph still uses it.
        # A capture of this stream records the driver's; one of another stream would refuse it.
        with self.current(), despite_capture():
            self._bind_context()
            stream = self.stream()
            memory = call(driver.cuMemAllocFromPoolAsync, size, self._pool, stream)
            try:
                yield int(memory)
            finally:
                call(driver.cuMemFreeAsync, memory, stream)

    def tensor_map(self, address: int, stride: int, shape: Shape, box_rows: int) -> bytes:
        self._bind_context()
        return encode_tensor_map(address, stride, shape, box_rows)

    def synchronize(self) -> None:
        with self.current():
            cupy.cuda.get_current_stream().synchronize()

    def _bind_context(self) -> None:
        """The runtime gives a new thread its context by itself; the driver does not."""
        if not self._thread.has_context:
            with self.current():
                call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, self.index))
            self._thread.has_context = True

    def _count_clusters(self) -> tuple[int, ...]:
        """Any kernel will do, with so much shared memory that each block needs a whole SM."""
        with self.current():
            count = partial(call, driver.cuOccupancyMaxActiveClusters, self.compile(TILE))
            launches = (
                Launch(TILE, size, 32, self._shared_limit, cluster=size) for size in range(2, 9)
            )
            return tuple(int(count(configure(launch))) for launch in launches)


class _BoundLaunch:
    """A launch with all but its stream settled. The caller keeps `arguments` alive."""

    def __init__(self, gpu: CudaGpu, launch: Launch, arguments: Any) -> None:
        self.gpu, self.config, self.stream = gpu, configure(launch), 0
        self.pointers = ctypes.c_void_p(ctypes.addressof(arguments))
        self.parameters = (
            self.config,
            gpu.compile(launch.kernel),
            ctypes.addressof(self.pointers),
            0,
        )

    def run(self, stream: int) -> None:
        if stream != self.stream:
            self.config.hStream = self.stream = stream
        if _current_index() != self.gpu.index or _launch_kernel(*self.parameters)[0]:
            # Another GPU is current, or this is a new thread with the identity of an old one.
            with self.gpu.current():
                self.gpu._bind_context()
                call(_launch_kernel, *self.parameters)


_opening = threading.Lock()
_open = cache(CudaGpu)
