"""Devices: the CPU, and what the rest of the library asks of a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from cuqmv._arrays import Array, DType, Shape, to_numpy
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.queue import Queue
from cuqmv._runtime.structs import Int, Struct, constant, twin

TURNSTILES_SHAPE = constant("kTurnstiles", 256), constant("sizeof(Turnstile)", 128)
SPIN = Kernel("utility/spin.cuh", "spin")

Scratch: TypeAlias = tuple[Any, int]  # What keeps the memory, and its address.


@twin()
class SpinArguments(Struct):
    cycles: Int


class NoGpuError(RuntimeError):
    """A GPU was asked for, and none can be used."""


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
        """An array of this device or of the host, on this device."""
        if self.holds(array):
            return array
        with self.current():
            return self.xp.asarray(array)

    def download(self, array: Array) -> Array:
        """An array of this device, on the host."""
        with self.current():
            return to_numpy(array)

    def queue(self) -> Queue:
        """A new one."""
        return Queue()


class Gpu(Device, ABC):
    """A stream is its raw handle. Where a method takes one, the GPU must be current."""

    index: int
    facts: Facts
    turnstiles: int  # The address of those in kernels_cu/pipeline/turns.cuh.

    @abstractmethod
    def is_current(self) -> bool: ...

    @abstractmethod
    def stream(self) -> int:
        """CuPy's current one."""

    @abstractmethod
    def on_stream(self, stream: int) -> AbstractContextManager[Any]:
        """A context in which this GPU and this stream are the current ones."""

    @abstractmethod
    def borrowing(
        self, stream: int, homes: Collection[int], arrays: Sequence[Any]
    ) -> AbstractContextManager[Any]:
        """A context for work on `stream` with arrays that belong to the streams `homes`.

        The work comes after what those have now, and before what they get later. The arrays stay
        alive until it is done.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for CuPy's current stream."""

    def is_capturing(self, stream: int) -> bool:
        return False

    def despite_capture(self) -> AbstractContextManager[Any]:
        """A context in which an array library may ask the driver for memory during a capture."""
        return nullcontext()

    def keep_for_graph(self, arrays: Sequence[Any], stream: int) -> None:
        """Keeps the arrays alive as long as the graph that the stream is capturing."""

    @abstractmethod
    def wrap(self, address: int, shape: Shape, dtype: DType, strides: Shape, owner: Any) -> Array:
        """An array of memory that `owner` keeps."""

    @abstractmethod
    def allocate_weight(self, shape: Shape) -> Array:
        """Bytes that nothing else gets while work on any stream still reads them."""

    @abstractmethod
    def take_scratch(
        self, size: int, stream: int, allocate: Callable[[], Scratch] | None
    ) -> Scratch:
        """Memory for launches on the stream. `allocate` gives some from the caller's library.
        Without it, the memory belongs to the graph that the stream is capturing."""

    def return_scratch(self, scratch: Scratch) -> None:
        """After the launches. A real GPU's is freed with its last reference."""

    @abstractmethod
    def free_idle_memory(self) -> None: ...

    @abstractmethod
    def compile(self, kernel: Kernel) -> object:
        """Compile and load a kernel, unless that has been done."""

    @abstractmethod
    def bind(self, launch: Launch, arguments: Struct) -> Callable[[int], None]:
        """A function that launches on a stream, with what `arguments` holds at that time.

        Every kernel takes a single struct. The driver reads it with the GIL released, so only one
        thread may use the function.
        """

    def chain(self, launches: Sequence[tuple[Launch, Struct]]) -> Callable[[int], None]:
        """A function that makes all these launches on a stream. A real GPU makes a graph of them,
        with the arguments as they are now."""
        bound = [self.bind(*each) for each in launches]

        def run(stream: int) -> None:
            for launch in bound:
                launch(stream)

        return run

    @abstractmethod
    def tensor_map(self, address: int, stride: int, shape: Shape, box_rows: int) -> bytes:
        """A 16-bit matrix for TMA, with boxes of `box_rows` by 64 in the 128-byte swizzle."""

    def launch(self, launch: Launch, arguments: Struct) -> None:
        """Once, on CuPy's current stream."""
        with self.current():
            self.bind(launch, arguments)(self.stream())


CPU = Device()
