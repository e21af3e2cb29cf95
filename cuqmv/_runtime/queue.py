"""Work that is done in order, while the host goes on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from cuqmv._arrays import Array, Shape

Work: TypeAlias = Callable[[], object]


class Queue:
    """This one does its work at once. A GPU's is a stream of its own."""

    depth = 1  # How many pieces of work to keep waiting, so that the device is never idle.

    def active(self) -> AbstractContextManager[Any]:
        """A context in which work goes here. The other methods need it."""
        return nullcontext()

    def write(self, array: Array, values: Array) -> None:
        """Puts a NumPy array's bytes at the start of a contiguous array of the device."""
        array.reshape(-1).view(np.uint8)[: values.nbytes] = values.reshape(-1).view(np.uint8)

    def copy(self, to: Array, source: Array) -> None:
        """Between contiguous arrays of the device, of one shape and type."""
        to[...] = source

    def mailbox(self, shape: Shape) -> Array:
        """A NumPy array of int32 that the device can write to."""
        return np.zeros(shape, np.int32)

    def mark(self) -> Work:
        """A function that waits for all work so far."""
        return lambda: None
