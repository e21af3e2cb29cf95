"""What cuqmv needs of each array library. None of them is imported here."""

import math
import sys
from collections.abc import Callable, Hashable
from functools import cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

from cuqmv._arrays import Array, DType, Shape, check_number, is_cupy, named_dtype
from cuqmv._interop import dlpack as _dlpack
from cuqmv._runtime.device import CPU, Device, Gpu
from cuqmv._runtime.lookup import find_gpu

if TYPE_CHECKING:
    import torch

FloatType: TypeAlias = Union["np.typing.DTypeLike", "torch.dtype"]

_PLAIN_DTYPES = "float16", "bfloat16", "float32", "int32", "int64"


class Framework:
    """Any DLPack producer. Its work goes on CuPy's current stream."""

    # Whether it frees memory in the order of the stream that its work goes on. Such a library also
    # has the members at the end of this class, and its calls can be replayed.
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

    def check_not_traced(self) -> None:
        """Raises if a tracer is watching, which would not see the kernels write the result."""

    address: Callable[[Any], int]

    def describe(self, array: Any) -> tuple[Hashable, int]:
        """All that the checks of a call look at, and the address."""
        raise NotImplementedError

    def allocator(self, device: Device, like: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
        """Makes new arrays of the type of `like`, if there is one, while the device is current."""
        raise NotImplementedError


class _NumPy(Framework):
    direct = True
    address = attrgetter("ctypes.data")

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

    def allocator(self, device: Device, like: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
        return partial(device.empty, shape, dtype)


class _CuPy(_NumPy):
    address = attrgetter("data.ptr")

    def device(self, array: Any, name: str) -> Device:
        return find_gpu(array.data.device_id)

    def how_to_move(self, name: str, device: Device) -> str:
        if device is CPU:
            return f"copy it with {name}.get()"
        return super().how_to_move(name, device)

    def describe(self, array: Any) -> tuple[Hashable, int]:
        data = array.data
        return (array.shape, array.strides, array.dtype, data.device_id), data.ptr

    def allocator(self, device: Device, like: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
        return partial(device.xp.ndarray, shape, dtype)


class _Torch(Framework):
    """Its work goes on its own current stream, and its results come from its own allocator.

    A call's time on the host is mostly torch's, so this uses the shortcuts that torch's compiler
    does. The public ways take several times as long.
    """

    direct = True

    def __init__(self, torch: Any) -> None:
        self._torch, self.address = torch, torch.Tensor.data_ptr
        self.plain_types = torch.Tensor, torch.nn.Parameter
        internals = torch._C
        self._raw_stream = getattr(
            internals,
            "_cuda_getCurrentRawStream",
            lambda i: torch.cuda.current_stream(i).cuda_stream,
        )
        self._is_tracing = internals._is_tracing
        self._count_modes = internals._len_torch_dispatch_stack
        self._has_function_mode = internals._is_torch_function_mode_enabled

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
        if array.numel() and not array.data_ptr():
            raise TypeError(f"{name} is a {type(array).__name__} with no memory of its own")
        dtype = named_dtype(_dtype_name(array.dtype))
        strides = tuple(stride * dtype.itemsize for stride in array.stride())
        return device.wrap(array.data_ptr(), tuple(array.shape), dtype, strides, owner=array)

    def is_mutable(self, array: Any) -> bool:
        return not array.is_neg()

    def is_traced(self) -> bool:
        """By torch.jit.trace, make_fx or fake tensors."""
        if self._is_tracing():
            return True
        if not (self._count_modes() or self._has_function_mode()):
            return False
        internals = self._torch._C
        keys = internals._TorchDispatchModeKey
        return (
            any(internals._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))
            or self._torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY) is not None
        )

    def check_not_traced(self) -> None:
        if self.is_traced():
            raise RuntimeError(
                "torch is tracing, and cannot see what cuqmv's functions compute; "
                "trace cuqmv.torch.Linear, or capture the call with torch.cuda.graph"
            )

    def stream(self, gpu: Gpu) -> int:
        return self._raw_stream(gpu.index)  # type: ignore[no-any-return]

    def how_to_move(self, name: str, device: Device) -> str:
        return f"copy it with {name}.to({device.name!r})"

    def describe(self, array: Any) -> tuple[Hashable, int]:
        if array.is_neg() or not array.is_cuda or not (address := array.data_ptr()):
            raise KeyError
        tracked = array.requires_grad and self._torch.is_grad_enabled()
        layout = array.shape, array.stride(), array.dtype, array.get_device(), tracked
        return layout, address

    def allocator(self, device: Device, like: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
        torch, own = self._torch, getattr(self._torch, dtype.name)
        if like is not None and type(like) not in self.plain_types:
            return partial(like.new_empty, shape, dtype=own)
        # The shortcut allocates on what torch takes for the current GPU.
        shortcut = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        if shortcut and device is not CPU and torch.cuda.device_count() == 1:
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            return partial(shortcut, shape, strides, own)
        return partial(torch.empty, shape, dtype=own, device=torch.device(device.name))


DLPACK, NUMPY, CUPY = Framework(), _NumPy(), _CuPy()
# For the types seen so far whose arrays can be used by their addresses alone. Each function raises
# KeyError for an array that cannot.
DESCRIBERS: dict[type, Callable[[Any], tuple[Hashable, int]]] = {}


@cache
def torch_framework() -> _Torch:
    framework = _Torch(sys.modules["torch"])
    DESCRIBERS.update(dict.fromkeys(framework.plain_types, framework.describe))
    return framework


def framework_of(array: Any, name: str) -> Framework:
    kind, torch = type(array), sys.modules.get("torch")
    if isinstance(array, np.ndarray) or is_cupy(array):
        framework = NUMPY if isinstance(array, np.ndarray) else CUPY
        DESCRIBERS[kind] = framework.describe
        return framework
    if torch and isinstance(array, torch.Tensor):
        return torch_framework()
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(f"{name} is a JAX tracer; inside jax.jit, call cuqmv.jax.linear")
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return DLPACK
    raise TypeError(
        f"{name} is a {kind.__name__}; it must be an array of NumPy, CuPy, PyTorch, JAX "
        "or another library with DLPack"
    )


def number_type(dtype: Any, name: str = "dtype") -> DType:
    """A `dtype` argument, which may be torch's, as one of the three float types."""
    torch = sys.modules.get("torch")
    if torch and isinstance(dtype, torch.dtype):
        dtype = _dtype_name(dtype)
    return check_number(dtype, name)


def _dtype_name(torch_dtype: Any) -> str:
    return str(torch_dtype).removeprefix("torch.")


def _library(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def _exported(name: str, export: Any) -> Any:
    try:
        return export()
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
