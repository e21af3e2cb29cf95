"""Arrays and weights without their addresses: all that decides the launches of a call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from cuqmv._arrays import Array, DType, Shape
from cuqmv._backends.operations.base import Operation
from cuqmv._formats.format import Format

_Operation = TypeVar("_Operation", bound=Operation)


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # In bytes.
    dtype: DType

    @classmethod
    def of(cls, array: Array) -> "Layout":
        return cls(array.shape, array.strides, array.dtype)

    @classmethod
    def contiguous(cls, shape: Shape, dtype: DType) -> "Layout":
        strides = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        return cls(shape, tuple(strides), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_axes(self) -> list[tuple[int, int]]:
        return merged_axes(self.shape[:-1], self.strides[:-1])

    @property
    def extent(self) -> tuple[int, int]:
        """Where its memory starts and ends, from its address."""
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        start, last = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        return start, last + self.dtype.itemsize


class WeightLayout(NamedTuple):
    format: Format
    shape: Shape  # As it is stored.
    k: int  # That of x. An act-order weight may store more columns.
    order: int | None  # Equal for the weights of a call that have the same act-order.

    @property
    def has_experts(self) -> bool:
        return len(self.shape) == 3


class Placement(NamedTuple):
    """The little that a call's addresses decide."""

    misaligned: frozenset[str] = frozenset()  # Among the slots of Operation.ALIGNED.
    overlaps: frozenset[tuple[str, str]] = frozenset()  # An output, and an input that it may spoil.


def describe(op: _Operation) -> _Operation:
    """The same record with layouts in place of its views and its tiled weights."""
    return op.with_inputs(
        lambda array, _: Layout.of(array),
        weights=describe_weights(op.weights),
        results=tuple(map(Layout.of, op.results)),
        state=tuple(array is not None for array in op.state),
    )


def describe_weights(weights: Sequence[Any]) -> tuple[WeightLayout, ...]:
    orders = [w.order for w in weights]
    return tuple(
        WeightLayout(w.format, w.shape, w.k, orders.index(w.order) if w.order else None)
        for w in weights
    )


def merged_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Size and stride of each axis, innermost first, merged where they can be."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = size * axes[-1][0], axes[-1][1]
        elif size != 1:
            axes.append((size, stride))
    return axes
