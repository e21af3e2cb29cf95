"""What cuqmv needs of each array library. None of them is imported here."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from cuqmv._arrays import Array, DType, Shape, check_number, is_cupy, named_dtype
from cuqmv._interop import dlpack as _dlpack
from cuqmv._runtime.device import CPU, Device, Gpu, find_gpu

_PLAIN_DTYPES = "float16", "bfloat16", "float32", "int32", "int64"


class Framework:
    """Any DLPack producer. Its work goes on CuPy's current stream."""

    # Whether it frees memory in the order of the stream that its work goes on. Such a library also
    # has describe() and allocate(), and its calls can be replayed.
    direct = False

    def device(self, array: Any, name: str) -> Device:
        kind, index = _exported(name, array.__dlpack_device__)
        if kind in _dlpack.CPU_TYPES:
            return CPU
        if kind in _dlpack.GPU_TYPES:
            return find_gpu(index)
        raise ValueError(f"{name} is on DLPack device type {int(kind)}; it must be a CPU or CUDA")

    def view(self, array: Any, device: Device, name: str) -> Array:
        """The same memory, as a NumPy or CuPy array."""
        with device.current():
            return _exported(name, lambda: _dlpack.view(array, device.xp))

    def is_mutable(self, array: Any) -> bool:
        return _library(array) not in ("jax", "jaxlib")

    def adopt(self, result: Array, like: Any) -> Any:
        """A NumPy or CuPy array, as an array of the same library as `like`."""
        if hasattr(like, "__array_namespace__"):
            library = like.__array_namespace__()
        else:
            library = sys.modules.get(_library(like))
        convert = getattr(library, "from_dlpack", None)
        return convert(_dlpack.offer(result)) if convert else result

    def stream(self, gpu: Gpu) -> int:
        return gpu.stream()

    def how_to_move(self, name: str, device: Device) -> str:
        return f"move {name} to {device.name}"

    def describe(self, array: Any) -> tuple[Hashable, int]:
        """All that the checks of a call look at, and the address."""
        raise NotImplementedError

    def allocate(
        self, device: Device, like: Any, shape: Shape, dtype: DType | None = None
    ) -> tuple[Any, int]:
        """A new array on the device of `like` and by default of its dtype, and its address."""
        raise NotImplementedError


class _NumPy(Framework):
    direct = True

    def device(self, array: Any, name: str) -> Device:
        return CPU

    def view(self, array: Any, device: Device, name: str) -> Array:
        return array

    def adopt(self, result: Array, like: Any) -> Any:
        return result

    def how_to_move(self, name: str, device: Device) -> str:
        return f"copy it to {device.name} with cupy.asarray({name})"

    def describe(self, array: Any) -> tuple[Hashable, int]:
        layout = array.shape, array.strides, array.dtype, "cpu", array.flags.writeable
        return layout, array.ctypes.data

    def allocate(
        self, device: Device, like: Any, shape: Shape, dtype: DType | None = None
    ) -> tuple[Any, int]:
        array = device.empty(shape, like.dtype if dtype is None else dtype)
        return array, device.address(array)


class _CuPy(_NumPy):
    def device(self, array: Any, name: str) -> Device:
        return find_gpu(array.data.device_id)

    def how_to_move(self, name: str, device: Device) -> str:
        if device is CPU:
            return f"copy it with {name}.get()"
        return super().how_to_move(name, device)

    def describe(self, array: Any) -> tuple[Hashable, int]:
        data = array.data
        return (array.shape, array.strides, array.dtype, data.device_id), data.ptr

    def allocate(
        self, device: Device, like: Any, shape: Shape, dtype: DType | None = None
    ) -> tuple[Any, int]:
        array = device.empty(shape, like.dtype if dtype is None else dtype)
        return array, array.data.ptr


class _Torch(Framework):
    """Its work goes on its own current stream, and its results come from its own allocator."""

    direct = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        # The public way to the stream takes ten times as long.
        self._raw_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda i: torch.cuda.current_stream(i).cuda_stream,
        )

    def device(self, array: Any, name: str) -> Device:
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {array.device}; it must be on the CPU or on CUDA")
        return CPU if array.device.type == "cpu" else find_gpu(array.device.index)

    def view(self, array: Any, device: Device, name: str) -> Array:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, and cuqmv computes none; "
                f"call it under torch.no_grad(), or pass {name}.detach()"
            )
        if array.layout != self._torch.strided:
            raise TypeError(f"{name} has layout {array.layout}; it must be dense")
        # A lazily negated view has the wrong sign in memory.
        array = array.detach().resolve_neg()
        if not isinstance(device, Gpu) or _dtype_name(array.dtype) not in _PLAIN_DTYPES:
            return super().view(array, device, name)
        dtype = named_dtype(_dtype_name(array.dtype))
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return device.wrap(array.data_ptr(), tuple(array.shape), dtype, strides, owner=array)

    def is_mutable(self, array: Any) -> bool:
        return not array.is_neg()

    def stream(self, gpu: Gpu) -> int:
        return self._raw_stream(gpu.index)  # type: ignore[no-any-return]

    def how_to_move(self, name: str, device: Device) -> str:
        return f"copy it with {name}.to({device.name!r})"

    def describe(self, array: Any) -> tuple[Hashable, int]:
        if array.is_neg() or array.layout is not self._torch.strided:
            return object(), 0  # Equal to no other description.
        tracked = array.requires_grad and self._torch.is_grad_enabled()
        return (array.shape, array.stride(), array.dtype, array.device, tracked), array.data_ptr()

    def allocate(
        self, device: Device, like: Any, shape: Shape, dtype: DType | None = None
    ) -> tuple[Any, int]:
        array = (
            like.new_empty(shape)
            if dtype is None
            else like.new_empty(shape, dtype=getattr(self._torch, dtype.name))
        )
        return array, array.data_ptr()


DLPACK, NUMPY, CUPY = Framework(), _NumPy(), _CuPy()
BY_TYPE: dict[type, Framework] = {}  # Those seen so far.
_torch: dict[Any, _Torch] = {}


def framework_of(array: Any, name: str) -> Framework:
    kind, torch = type(array), sys.modules.get("torch")
    if kind in BY_TYPE:
        return BY_TYPE[kind]
    if isinstance(array, np.ndarray):
        return BY_TYPE.setdefault(kind, NUMPY)
    if is_cupy(array):
        return BY_TYPE.setdefault(kind, CUPY)
    if torch and isinstance(array, torch.Tensor):
        return BY_TYPE.setdefault(kind, _torch.setdefault(torch, _Torch(torch)))
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name} is a JAX tracer; inside jax.jit, call cuqmv.jax.linear")
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return DLPACK
    raise TypeError(
        f"{name} is a {kind.__name__}; it must be an array of NumPy, CuPy, PyTorch, JAX "
        "or another library with DLPack"
    )


def number_type(dtype: Any) -> DType:
    """A `dtype` argument, which may be torch's, as one of the three float types."""
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        dtype = _dtype_name(dtype)
    return check_number(dtype, "dtype")


def _dtype_name(torch_dtype: Any) -> str:
    return str(torch_dtype).removeprefix("torch.")


def _library(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def _exported(name: str, export: Any) -> Any:
    try:
        return export()
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
