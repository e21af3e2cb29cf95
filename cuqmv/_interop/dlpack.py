"""Arrays in and out through DLPack, bfloat16 included.

NumPy's DLPack knows no bfloat16. So such an array crosses as uint16: the type in its capsule is
changed on the way.
"""

import ctypes
from typing import Any

import numpy as np

from cuqmv._arrays import Array, named_dtype, number

CPU_TYPES = (1, 3)  # kDLCPU and kDLCUDAHost
GPU_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged

_UINT16, _BFLOAT16 = bytes([1, 16]), bytes([4, 16])
_TYPE_AT = {b"dltensor": 20, b"dltensor_versioned": 52}  # By the capsule's name.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Retyped:
    """A producer that says `new` where its array says `old`."""

    def __init__(self, array: Any, old: bytes, new: bytes) -> None:
        self._array, self._old, self._new = array, old, new
        self.changed = False

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        at = _capsule_pointer(capsule, name) + _TYPE_AT[name]
        if ctypes.string_at(at, 2) == self._old:
            ctypes.memmove(at, self._new, 2)
            self.changed = True
        return capsule


def view(array: Any, xp: Any) -> Array:
    """The same memory as an array of `xp`. On a GPU the current stream waits until it is ready."""
    producer = _Retyped(array, _BFLOAT16, _UINT16)
    result = xp.from_dlpack(producer)
    return result.view(named_dtype("bfloat16")) if producer.changed else result


def offer(array: Array) -> Any:
    """A NumPy or CuPy array, as any library's from_dlpack can take it."""
    if number(array.dtype) != "BF16":
        return array
    return _Retyped(array.view(np.uint16), _UINT16, _BFLOAT16)
