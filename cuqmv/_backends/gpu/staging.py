"""Arrays on a GPU seen as rows of tokens, and the staging of those that kernels cannot take."""

import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from cuqmv._arrays import FLOAT32, Array, DType, ceil_div
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.jit import Kernel

_MAX_AXES = 31
_WALK = struct.Struct(f"Qq{2 * _MAX_AXES}q")
_STAGING_ARGUMENTS = struct.Struct("Q5q")
_SPLIT = Kernel("utility/staging.cuh", "split")


class Rows(NamedTuple):
    """Evenly spaced rows. Strides are in bytes."""

    address: int
    token_stride: int
    element_stride: int


def merged_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Size and stride of each axis, innermost first, merged where they can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = size * axes[-1][0], axes[-1][1]
        elif size != 1:
            axes.append((size, stride))
    return axes


def extent(array: Array) -> tuple[int, int]:
    """Where its memory starts and ends, from its address."""
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + array.itemsize


def pack_walk(address: int, axes: list[tuple[int, int]]) -> bytes:
    """Strided, in kernels_cu/common/strided.cuh."""
    padded = axes + [(0, 0)] * (_MAX_AXES - len(axes))
    return _WALK.pack(address, len(axes), *(number for axis in padded for number in axis))


def staging_kernels(dtype: DType) -> list[Kernel]:
    return [_copy_kernel(dtype), _SPLIT] if dtype == FLOAT32 else [_copy_kernel(dtype)]


class Stage(ExitStack):
    """Gives each array of a call as Rows, in scratch memory if it must.

    Results that went to scratch memory are copied to their arrays when the context ends.
    """

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.used_scratch = False
        self._read_in_place: list[Array] = []

    def scratch(self, size: int) -> int:
        self.used_scratch = True
        return self.enter_context(self.gpu.scratch(size))

    def reads(self, array: Array) -> None:
        self._read_in_place.append(array)

    def operands(self, x: Array, padded: bool = False) -> Rows:
        """16-bit rows, one after another, that can be copied 16 bytes at a time.

        If they are `padded`, that includes their last bytes.
        """
        rows, k = self._in_place(x), x.shape[-1]
        if (
            rows
            and x.itemsize == rows.element_stride == 2
            and (rows.address | rows.token_stride) % 16 == 0
            and (rows.token_stride >= 2 * k or x.size == k)
            and not (padded and k % 8)
        ):
            self.reads(x)
            return rows
        stride = ceil_div(k, 8) * 16
        rows = Rows(self.scratch(x.nbytes // (2 * k) * stride), stride, 2)
        self._copy(_SPLIT if x.dtype == FLOAT32 else _copy_kernel(x.dtype), x, rows)
        return rows

    def addend(self, array: Array, out: Array | None) -> Rows:
        """It may be `out` itself, since one thread reads an element and then writes it."""
        rows = self._in_place(array)
        if not rows:
            rows = self._plain_rows(array)
            self._copy(_copy_kernel(array.dtype), array, rows)
        elif out is None or (rows, array.dtype) != (self._in_place(out), out.dtype):
            self.reads(array)
        return rows

    def result(self, y: Array, is_new: bool) -> Rows:
        """Call this after the inputs have been given."""
        rows = self._in_place(y)
        if rows and (is_new or not self._may_overlap_input(y)):
            return rows
        plain = self._plain_rows(y)

        def copy_back(failure: object, *_: object) -> None:
            if failure is None:
                self._copy(_copy_kernel(y.dtype), y, plain, to_array=True)

        self.push(copy_back)
        return plain

    def _in_place(self, array: Array) -> Rows | None:
        """None if the rows are not evenly spaced."""
        axes = merged_axes(array.shape[:-1], array.strides[:-1])
        if len(axes) > 1:
            return None
        return Rows(self.gpu.address(array), axes[0][1] if axes else 0, array.strides[-1])

    def _plain_rows(self, like: Array) -> Rows:
        return Rows(self.scratch(like.nbytes), like.shape[-1] * like.itemsize, like.itemsize)

    def _copy(self, kernel: Kernel, array: Array, rows: Rows, to_array: bool = False) -> None:
        length = array.shape[-1]
        walk = pack_walk(self.gpu.address(array), merged_axes(array.shape[:-1], array.strides[:-1]))
        arguments = _STAGING_ARGUMENTS.pack(
            rows.address,
            rows.token_stride,
            array.strides[-1],
            array.size // length,
            length,
            to_array,
        )
        self.gpu.launch_threads(kernel, array.size, walk + arguments)

    def _may_overlap_input(self, array: Array) -> bool:
        start, end = self._extent(array)
        return any(
            low < end and start < high for low, high in map(self._extent, self._read_in_place)
        )

    def _extent(self, array: Array) -> tuple[int, int]:
        address, (start, end) = self.gpu.address(array), extent(array)
        return address + start, address + end


def _copy_kernel(dtype: DType) -> Kernel:
    return Kernel("utility/staging.cuh", f"copy<u{8 * dtype.itemsize}>")
