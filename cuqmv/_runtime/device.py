"""Devices: the CPU, and what the rest of the library asks of a GPU."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import Array, DType, Shape, ceil_div, to_numpy
from cuqmv._runtime.jit import Kernel


class NoGpuError(RuntimeError):
    """A GPU was asked for, and none can be used."""


class Facts(NamedTuple):
    """What the planner knows of a GPU."""

    capability: int  # 90 for sm_90.
    processors: int
    clusters: tuple[int, ...]  # How many of 2, 3 and more SMs. It differs from chip to chip.
    shared_bytes: int  # The most that one block may have.
    overlap: bool  # Whether a kernel may start before the one ahead of it ends.
    wgmma: bool  # Whether the card has it, and NVRTC can compile it.

    def room(self, cluster: int) -> int:
        """How many clusters of this size fit at once, with one block to an SM."""
        if cluster == 1:
            return self.processors
        return self.clusters[cluster - 2] if self.capability >= 90 else 0


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int = 0
    overlap: bool = False
    cluster: int = 1


class Device:
    """The CPU, and the base of GPUs."""

    name = "cpu"
    xp: Any = np

    def holds(self, array: object) -> bool:
        return isinstance(array, np.ndarray)

    def current(self) -> AbstractContextManager[Any]:
        """A context in which `xp` works on this device."""
        return nullcontext()

    def empty(self, shape: Shape, dtype: np.typing.DTypeLike) -> Array:
        with self.current():
            return self.xp.empty(shape, dtype)

    def address(self, array: Array) -> int:
        return array.ctypes.data  # type: ignore[no-any-return]

    def receive(self, size: int, fill: Callable[[Array], None]) -> Array:
        """An array of bytes. `fill` is given NumPy buffers for one piece after another."""
        data = np.empty(size, np.uint8)
        fill(data)
        return data

    def upload(self, array: Array) -> Array:
        """An array of any device, on this one."""
        if self.holds(array):
            return array
        host = to_numpy(array)
        with self.current():
            return self.xp.asarray(host)


TURNSTILES_SHAPE = 256, 128  # Their count, and the bytes of each.


class Gpu(Device, ABC):
    """All work goes to the current stream."""

    index: int
    facts: Facts
    turnstiles: int  # The address of those in kernels_cu/pipeline/turns.cuh.

    @abstractmethod
    def stream(self) -> int: ...

    @abstractmethod
    def on_stream(self, stream: int) -> AbstractContextManager[Any]:
        """A context in which this GPU and this stream are the current ones."""

    @abstractmethod
    def wait_for(self, stream: int) -> None:
        """Later work starts after all that another stream has now."""

    @abstractmethod
    def hold(self, arrays: Sequence[Array]) -> None:
        """Keep these alive until the work so far is done."""

    @abstractmethod
    def wrap(self, address: int, shape: Shape, dtype: DType, strides: Shape, owner: Any) -> Array:
        """An array of memory that `owner` keeps."""

    @abstractmethod
    def lasting(self, shape: Shape) -> Array:
        """Bytes that nothing else gets while work on any stream still reads them."""

    @abstractmethod
    def compile(self, kernel: Kernel) -> object:
        """Compile and load a kernel, unless that has been done."""

    @abstractmethod
    def launch(self, launch: Launch, arguments: bytes) -> None:
        """Every kernel takes a single struct, and `arguments` is its bytes."""

    @abstractmethod
    def bind(self, launch: Launch, arguments: Any) -> Callable[[int], None]:
        """A function that launches on a stream, with what a ctypes buffer holds at that time."""

    @abstractmethod
    def scratch(self, size: int) -> AbstractContextManager[int]:
        """The address of memory for the kernels launched inside the context."""

    @abstractmethod
    def tensor_map(self, address: int, stride: int, shape: Shape, box_rows: int) -> bytes:
        """Describes a 16-bit matrix, for copies of `box_rows` by 64 in the 128-byte swizzle."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def launch_threads(self, kernel: Kernel, threads: int, arguments: bytes) -> None:
        """Launch at least this many threads, which do not work together."""
        self.launch(Launch(kernel, ceil_div(threads, 128), 128), arguments)


CPU = Device()


def find_gpu(index: int | None = None) -> Gpu:
    """The GPU of this number, or the current one."""
    try:
        from cuqmv._runtime import cuda as _cuda
    except ImportError as error:
        raise NoGpuError(
            f"GPU work needs CuPy and cuda-bindings, but importing them failed ({error}); "
            "install cuqmv with the extra that fits the driver, cuqmv[cuda12] or cuqmv[cuda13]"
        ) from error
    return _cuda.find(index)


def resolve(device: str | Device | None) -> Device:
    if isinstance(device, Device):
        return device
    if device is None:
        try:
            return find_gpu()
        except NoGpuError:
            return CPU
    rule = "it must be 'cpu', 'cuda' or a numbered GPU such as 'cuda:1'"
    if not isinstance(device, str):
        raise TypeError(f"device is {device!r}; {rule}")
    if device == "cpu":
        return CPU
    if not re.fullmatch(r"cuda(:[0-9]+)?", device):
        raise ValueError(f"device is {device!r}; {rule}")
    return find_gpu(int(device[5:]) if ":" in device else None)
