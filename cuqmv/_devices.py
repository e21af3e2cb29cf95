"""Devices: the CPU, and what the rest of the library asks of a GPU."""

import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import Array, Shape, ceil_div, is_cupy, to_numpy
from cuqmv._source import Kernel


class NoGpuError(RuntimeError):
    """A GPU was asked for, and none can be used."""


class Facts(NamedTuple):
    """What the planner knows of a GPU."""

    capability: int  # 90 for sm_90.
    processors: int
    # How many clusters of 2, 3 and more blocks fit, with one block to an SM and with two. It
    # depends on which SMs of the chip are enabled.
    clusters: tuple[tuple[int, ...], ...]
    shared_bytes: int  # The most that one block may have.
    overlap: bool  # Whether a kernel may start before the one ahead of it ends.
    wgmma: bool  # Whether the card has it, and NVRTC can compile it.

    def room(self, cluster: int, resident: int = 1) -> int:
        """How many clusters of this size fit at once, with so many blocks to an SM."""
        if cluster == 1:
            return self.processors * resident
        return self.clusters[resident - 1][cluster - 2] if self.capability >= 90 else 0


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

    def upload(self, array: Array) -> Array:
        """An array of any device, on this one."""
        if self.holds(array):
            return array
        host = to_numpy(array)
        with self.current():
            return self.xp.asarray(host)


class Gpu(Device, ABC):
    """All work goes to the caller's current stream."""

    facts: Facts

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def compile(self, kernel: Kernel) -> object:
        """Compile and load a kernel, unless that has been done."""

    @abstractmethod
    def launch(self, launch: Launch, arguments: bytes) -> None:
        """Every kernel takes a single struct, and `arguments` is its bytes."""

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
        from cuqmv import _cuda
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


def device_of(array: Array, name: str) -> Device:
    if isinstance(array, np.ndarray):
        return CPU
    if is_cupy(array):
        return find_gpu(array.device.id)
    raise TypeError(f"{name} is a {type(array).__name__}; it must be a NumPy or CuPy array")


def check_held(device: Device, array: Array, name: str, owner: str = "the weight") -> None:
    """Raise unless `array` is an array on the device of `owner`."""
    if device.holds(array):
        return
    found = device_of(array, name)
    if device is CPU:
        mend = f"copy it with {name}.get()"
    else:
        mend = f"copy it to {device.name} with cupy.asarray({name})"
    if owner == "the weight":
        mend += f", or move the weight with w.to({found.name!r})"
    raise ValueError(f"{name} is on {found.name} but {owner} is on {device.name}; {mend}")
