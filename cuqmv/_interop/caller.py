"""The caller's side of a call: its arrays come in as views, and results go out in its own type."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from cuqmv._arrays import Array, DType, Shape, to_numpy
from cuqmv._interop.frameworks import CUPY, DLPACK, Framework, framework_of
from cuqmv._runtime.device import CPU, Device, Gpu, Scratch


class Caller(ExitStack):
    """Inside this context, work goes on the stream of the library that `lead` belongs to.

    All arrays must be on `device`, which is where `owner` is. It defaults to that of `lead`.
    """

    def __init__(
        self, lead: Any, name: str, device: Device | None = None, owner: str = "the weight"
    ) -> None:
        super().__init__()
        self.framework = framework_of(lead, name)
        self.device = device or self.framework.device(lead, name)
        self._lead, self._owner = lead, owner if device else name
        self._check_device(lead, name)
        self._originals: dict[int, Any] = {}  # By the id of a result's view.
        self._views: dict[int, tuple[Any, Array]] = {}  # By an array's id, with that array.
        self.guests: list[Framework] = []  # Other libraries with streams that have arrays here.

    def __enter__(self) -> "Caller":
        if isinstance(gpu := self.device, Gpu):
            self._cupys_stream = gpu.stream()
            self.enter_context(gpu.on_stream(stream := self.framework.stream(gpu)))
            if gpu.is_capturing(stream):
                self.enter_context(gpu.despite_capture())
        return self

    def view(self, array: Any, name: str) -> Array:
        """A NumPy or CuPy array of the same memory."""
        if id(array) not in self._views:
            self._views[id(array)] = array, self._new_view(array, name)
        return self._views[id(array)][1]

    def _new_view(self, array: Any, name: str) -> Array:
        framework = self._check_device(array, name)
        view = framework.view(array, self.device, name)
        if not isinstance(gpu := self.device, Gpu):
            return view
        stream = gpu.stream()
        if framework is DLPACK:  # DLPack has ordered it, but its library frees at any time.
            self.enter_context(gpu.borrowing(stream, (), [view]))
        elif framework is not self.framework:
            self.guests.append(framework)
            home = self._cupys_stream if gpu.holds(array) else framework.stream(gpu)
            if home != stream:
                self.enter_context(gpu.borrowing(stream, [home], [view]))
        return view

    def optional(self, array: Any, name: str) -> Array | None:
        return None if array is None else self.view(array, name)

    def result(self, out: Any, shape: Shape, dtype: DType) -> Array:
        """A view of `out` once it has been checked, or of a new array."""
        self.framework.check_not_traced()
        if out is None and not self.framework.direct:
            return self.device.empty(shape, dtype)
        if out is None:
            out = self.allocator(shape, dtype)()
            view = self.framework.view(out, self.device, "the result")
        else:
            view = self.view(out, "out")
            _check_out(out, view, shape, dtype)
        self._originals[id(view)] = out
        return view

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Any]:
        return self.framework.allocator(self.device, self._lead, shape, dtype)

    def scratch_allocator(self) -> Callable[[int], Callable[[], Scratch]]:
        """From a library that frees in the order of this call's stream. It keeps no array alive."""
        framework = self.framework if self.framework.direct else CUPY
        return partial(_scratch_allocator, framework, self.device)

    def owner_of(self, result: Array) -> Any:
        """The array whose library owns the memory of a view from result()."""
        return self._originals.get(id(result), result)

    def give(self, result: Array) -> Any:
        """What the caller gets for a view from result()."""
        if id(result) in self._originals:
            return self._originals[id(result)]
        return self.framework.adopt(result, self._lead)

    def _check_device(self, array: Any, name: str) -> Any:
        framework = framework_of(array, name)
        if not self.device.holds(array):
            found = framework.device(array, name)
            if found is not self.device:
                mend = framework.how_to_move(name, self.device)
                if self._owner == "the weight":
                    mend += f", or move the weight with w.to({found.name!r})"
                raise ValueError(
                    f"{name} is on {found.name} but {self._owner} is on {self.device.name}; {mend}"
                )
        return framework


def _scratch_allocator(framework: Framework, device: Device, size: int) -> Callable[[], Scratch]:
    allocate, address = (
        framework.allocator(device, None, (size,), np.dtype(np.uint8)),
        framework.address,
    )
    return lambda: (memory := allocate(), address(memory))


def on_host(array: Any, name: str) -> Array:
    """Any array, or what NumPy makes one of, as a NumPy array. Gradients are no concern here."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        return np.asarray(array)
    if getattr(array, "requires_grad", False):
        array = array.detach()
    with Caller(array, name) as caller:
        view = caller.view(array, name)
        return view if caller.device is CPU else to_numpy(view)


def _check_out(out: Any, view: Array, shape: Shape, dtype: DType) -> None:
    if not framework_of(out, "out").is_mutable(out):
        raise TypeError(f"out is a {type(out).__name__} that cannot be written; leave it out")
    if view.dtype != dtype:
        raise TypeError(f"out is {view.dtype}; it must have the result's dtype, {dtype}")
    if view.shape != shape:
        raise ValueError(f"out has shape {view.shape}; it must be {shape}")
    if view.size and any(n > 1 and not step for n, step in zip(shape, view.strides, strict=True)):
        raise ValueError(f"out has strides {view.strides}; each element needs its own memory")
    if not getattr(view.flags, "writeable", True):
        raise ValueError("out is read-only; it must be writable")
