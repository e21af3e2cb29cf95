"""Helpers for code that is written once for NumPy and CuPy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = Any  # A NumPy or a CuPy array.
AnyArray = TypeVar("AnyArray")  # Of any library. Results have the type of the array that leads.
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)

# The types of activations, results and scales, by their names in kernels_cu/common/numbers.cuh.
_NUMBERS = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


@cache
def named_dtype(name: Any) -> DType:
    """ml_dtypes can take most of a second to import, so that waits until bfloat16 is needed."""
    if name == "bfloat16":
        import ml_dtypes

        name = ml_dtypes.bfloat16
    dtype: DType = np.dtype(name)
    return dtype


@cache
def number(dtype: DType) -> str | None:
    return _NUMBERS.get(dtype.name) if dtype.isnative else None


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def namespace(array: Array) -> Any:
    return sys.modules["cupy"] if is_cupy(array) else np


def to_numpy(array: Array) -> Array:
    return array.get() if is_cupy(array) else np.asarray(array)


def all_true(mask: Array) -> bool:
    """Of a mask that is not empty. CuPy's own all() takes seconds to compile, and min() none."""
    return bool(mask.view(np.uint8).min())


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or number(dtype) == "BF16"


def check_number(dtype: Any, name: str) -> DType:
    """`dtype` as a NumPy dtype that kernels take, or a TypeError."""
    try:
        checked: DType = named_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except TypeError:
        raise TypeError(f"{name} is {dtype!r}, which is not a NumPy dtype") from None
    if not number(checked):
        raise TypeError(f"{name} is {checked}; it must be float16, bfloat16 or float32")
    return checked


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


_MOST_SLICE, _LEAST_SLICE = 1 << 25, 1 << 16  # Elements, on a GPU.
_TEMPORARY_BYTES = 32  # For each element of a slice. Quantizing takes up to 25.
_gpu_slice = ContextVar("gpu_slice", default=_MOST_SLICE)


@contextmanager
def temporaries_within(size: float) -> Iterator[None]:
    """Makes row_slices() cut so finely that a GPU's temporaries take about so many bytes."""
    token = _gpu_slice.set(min(max(int(size) // _TEMPORARY_BYTES, _LEAST_SLICE), _MOST_SLICE))
    try:
        yield
    finally:
        _gpu_slice.reset(token)


def row_slices(rows: int, length: int, xp: Any) -> Iterator[slice]:
    """Cut `rows` rows of `length` elements into pieces that keep temporaries small.

    On the CPU a piece stays in cache; on the GPU it is large enough to hide the launches.
    """
    step = max((1 << 20 if xp is np else _gpu_slice.get()) // length, 1)
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def file_bytes(array: Array) -> memoryview:
    """A host array as files hold it: row by row, in the machine's byte order."""
    native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    return np.ascontiguousarray(native).reshape(-1).view(np.uint8).data
