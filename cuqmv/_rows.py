"""Arrays on a GPU seen as rows of tokens, and the staging of those that kernels cannot take."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from cuqmv._arrays import NUMBERS, Array, DType
from cuqmv._devices import Gpu
from cuqmv._source import Kernel

_MAX_AXES = 31
_STAGING_ARGUMENTS = struct.Struct(f"2Q5q{2 * _MAX_AXES}q")


class Rows(NamedTuple):
    """Evenly spaced rows. Strides are in bytes."""

    address: int
    token_stride: int
    element_stride: int


def leading_axes(array: Array) -> list[tuple[int, int]]:
    """Size and stride of all axes but the last, innermost first, merged where they can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(array.shape[-2::-1], array.strides[-2::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = size * axes[-1][0], axes[-1][1]
        elif size != 1:
            axes.append((size, stride))
    return axes


def as_rows(gpu: Gpu, array: Array) -> Rows | None:
    """None if the rows are not evenly spaced."""
    axes = leading_axes(array)
    if len(axes) > 1:
        return None
    return Rows(gpu.address(array), axes[0][1] if axes else 0, array.strides[-1])


def is_operand(rows: Rows) -> bool:
    """Whether the products can copy these rows 16 bytes at a time."""
    return rows.element_stride == 2 and (rows.address | rows.token_stride) % 16 == 0


def may_overlap(gpu: Gpu, array: Array, others: Sequence[Array]) -> bool:
    start, end = _extent(gpu, array)
    return any(low < end and start < high for low, high in (_extent(gpu, a) for a in others))


def staging_kernel(name: str, dtype: DType) -> Kernel:
    return Kernel("staging.cuh", f"{name}<{NUMBERS[dtype]}>")


def stage(gpu: Gpu, array: Array, rows: Rows) -> None:
    """Copy x into rows of 16-bit operands."""
    _copy("stage", gpu, array, rows)


def unstage(gpu: Gpu, rows: Rows, array: Array) -> None:
    """Copy contiguous rows of results into `array`."""
    _copy("unstage", gpu, array, rows)


def _copy(name: str, gpu: Gpu, array: Array, rows: Rows) -> None:
    axes, length = leading_axes(array), array.shape[-1]
    arguments = _STAGING_ARGUMENTS.pack(
        *(gpu.address(array), rows.address, rows.token_stride, array.strides[-1]),
        *(array.size // length, length, len(axes)),
        *(number for axis in axes for number in axis),
        *(0, 0) * (_MAX_AXES - len(axes)),
    )
    gpu.launch_threads(staging_kernel(name, array.dtype), array.size, arguments)


def _extent(gpu: Gpu, array: Array) -> tuple[int, int]:
    start = end = gpu.address(array)
    for size, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            start += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return start, end + array.itemsize
