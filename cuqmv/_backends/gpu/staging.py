"""A call's arrays as evenly spaced rows, which is what products take. Awkward ones are copied."""

from collections.abc import Sequence
from typing import NamedTuple

from cuqmv._arrays import FLOAT32, DType, ceil_div, number
from cuqmv._backends.gpu.arguments import (
    NUMBER_TYPES,
    Addend,
    Axis,
    Norm,
    StagingArguments,
    Strided,
)
from cuqmv._backends.gpu.layouts import Layout, Placement, merged_axes
from cuqmv._backends.gpu.steps import StepList
from cuqmv._backends.operations.base import Operation
from cuqmv._plan.work import terms
from cuqmv._runtime.jit import Kernel, Launch

_SPLIT = Kernel("utility/staging.cuh", "split<F32>")


class Rows(NamedTuple):
    """Strides are in bytes."""

    address: int
    token_stride: int
    element_stride: int


def copying_kernel(dtype: DType) -> Kernel:
    return Kernel("utility/staging.cuh", f"copy<u{8 * dtype.itemsize}>")


def padded_rows(steps: StepList, count: int, length: int, itemsize: int) -> Rows:
    """In scratch memory. They can be read 8 values at a time, to their very end."""
    stride = _padded_bytes(length, itemsize)
    return Rows(steps.scratch(count * stride), stride, itemsize)


def _padded_bytes(length: int, itemsize: int) -> int:
    return ceil_div(length, 8) * 8 * itemsize


def strided(address: int, axes: Sequence[tuple[int, int]]) -> Strided:
    each = tuple(Axis(size=size, stride=stride) for size, stride in axes)
    return Strided(start=address, count=len(axes), axes=each)


class Staging:
    """Ask for the inputs first and then for the results, and call finish() after the products.

    With `tokens`, it gives only those rows of each array.
    """

    def __init__(
        self, op: Operation, placement: Placement, steps: StepList, tokens: range | None = None
    ) -> None:
        self._layouts: dict[str, Layout] = op.arrays
        self._placement, self._steps, self._tokens = placement, steps, tokens
        self._copied: set[str] = set()
        self._staged_results: dict[str, Rows] = {}

    def operands(self, padded: bool) -> Rows:
        """x as 16-bit rows that can be read 16 bytes at a time, to their very end if `padded`."""
        x = self._layouts["x"]
        if x.dtype != FLOAT32:
            return self.aligned("x", padded)
        self._copy("x", rows := self._for_terms(len(self._wanted("x")), x.shape[-1]), kernel=_SPLIT)
        return rows

    def split(self, values: Rows, count: int, length: int) -> Rows:
        """The operands of float32 rows in scratch memory."""
        rows, array = self._for_terms(count, length), [(count, values.token_stride)]
        self._add(_SPLIT, strided(values.address, array), 4, range(count), length, rows, False)
        return rows

    def aligned(self, slot: str, padded: bool = True) -> Rows:
        """Rows in their own type, one after another, that can be read 8 values at a time."""
        layout, rows = self._layouts[slot], self._in_place(slot)
        k, size = layout.shape[-1], layout.dtype.itemsize
        if rows and layout.rows == 1:  # TMA wants a stride even for one row.
            rows = rows._replace(token_stride=_padded_bytes(k, size))
        if (
            rows
            and slot not in self._placement.misaligned
            and rows.element_stride == size
            and rows.token_stride % 16 == 0
            and k * size <= rows.token_stride < 1 << 32  # See XGathered in the kernels.
            and not (padded and k % 8)
        ):
            return rows
        rows = padded_rows(self._steps, len(self._wanted(slot)), k, size)
        self._copy(slot, rows)
        return rows

    def rows(self, slot: str) -> Rows:
        """Evenly spaced, with any strides."""
        if not (rows := self._in_place(slot)):
            self._copy(slot, rows := self._in_scratch(slot))
        return rows

    def addend(self, slot: str) -> Addend:
        if (layout := self._layouts.get(slot)) is None:
            return Addend()
        rows = self.rows(slot)
        return Addend(
            data=rows.address,
            token_stride=rows.token_stride,
            channel_stride=rows.element_stride,
            type=NUMBER_TYPES[str(number(layout.dtype))],
        )

    def norm(self, eps: float, is_settled: bool) -> Norm:
        if (gain := self._layouts["gain"]) is None:
            return Norm()
        address, type = self.aligned("gain").address, NUMBER_TYPES[str(number(gain.dtype))]
        is_settled &= "gain" not in self._copied
        return Norm(gain=address, gain_type=type, k=gain.size, eps=eps, is_settled=is_settled)

    def result(self, slot: str) -> Rows:
        if (rows := self._in_place(slot)) and not self._spoils_an_input(slot):
            return rows
        return self._staged_results.setdefault(slot, self._in_scratch(slot))

    def contiguous_result(self, slot: str) -> int:
        """The address of rows with no gaps, aligned to 16 bytes."""
        layout = self._layouts[slot]
        is_dense = merged_axes(layout.shape, layout.strides) == [
            (layout.size, layout.dtype.itemsize)
        ]
        if is_dense and slot not in self._placement.misaligned and not self._spoils_an_input(slot):
            return self._steps.address(slot)
        return self._staged_results.setdefault(slot, self._in_scratch(slot)).address

    @property
    def has_copied(self) -> bool:
        return bool(self._copied)

    def finish(self) -> None:
        for slot, rows in self._staged_results.items():
            self._copy(slot, rows, to_array=True)

    def _spoils_an_input(self, slot: str) -> bool:
        overlapped = {source for out, source in self._placement.overlaps if out == slot}
        return bool(overlapped - self._copied)

    def _wanted(self, slot: str) -> range:
        return self._tokens or range(self._layouts[slot].rows)

    def _in_place(self, slot: str) -> Rows | None:
        """None if the rows are not evenly spaced."""
        layout = self._layouts[slot]
        if len(axes := layout.row_axes) > 1:
            return None
        stride = axes[0][1] if axes else 0
        address = self._steps.address(slot) + self._wanted(slot).start * stride
        return Rows(address, stride, layout.strides[-1])

    def _in_scratch(self, slot: str) -> Rows:
        layout = self._layouts[slot]
        size, stride = layout.dtype.itemsize, layout.shape[-1] * layout.dtype.itemsize
        return Rows(self._steps.scratch(len(self._wanted(slot)) * stride), stride, size)

    def _for_terms(self, count: int, length: int) -> Rows:
        return padded_rows(self._steps, count * terms(FLOAT32), length, 2)

    def _copy(
        self, slot: str, rows: Rows, to_array: bool = False, kernel: Kernel | None = None
    ) -> None:
        layout = self._layouts[slot]
        kernel = kernel or copying_kernel(layout.dtype)
        array, length = strided(self._steps.address(slot), layout.row_axes), layout.shape[-1]
        self._add(kernel, array, layout.strides[-1], self._wanted(slot), length, rows, to_array)
        self._copied.add(slot)

    def _add(
        self,
        kernel: Kernel,
        array: Strided,
        element_stride: int,
        tokens: range,
        length: int,
        rows: Rows,
        to_array: bool,
    ) -> None:
        arguments = StagingArguments(
            array=array,
            rows=rows.address,
            row_stride=rows.token_stride,
            element_stride=element_stride,
            first=tokens.start,
            tokens=len(tokens),
            length=length,
            to_array=to_array,
        )
        self._steps.add(Launch.of_threads(kernel, len(tokens) * length), arguments)
