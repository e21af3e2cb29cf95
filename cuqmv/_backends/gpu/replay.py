"""Calls that repeat. Checking, planning and packing take longer than a small kernel runs, so a
weight keeps its launches. A later call whose arrays differ only in address patches those in.

A call's arrays are numbered by slots: x, a bias for each part, the residual, and the results.
"""

import ctypes
from collections.abc import Hashable, Sequence
from threading import get_ident
from typing import Any, NamedTuple, TypeAlias

from cuqmv._arrays import Array, Shape
from cuqmv._backends.gpu.staging import extent
from cuqmv._interop.frameworks import BY_TYPE, Framework
from cuqmv._runtime.device import Gpu, Launch

_MOST_KEPT = 64  # By one weight. Prompts come in every length.


class Box(NamedTuple):
    """A tensor map of x among the arguments, and what it takes to make another."""

    at: int
    stride: int
    shape: Shape
    rows: int


class Recording(NamedTuple):
    launch: Launch
    arguments: bytes
    holes: Sequence[tuple[int, int]]  # Where an address lies in the arguments, and its slot.
    boxes: Sequence[Box]


class _Replay:
    """It belongs to one thread, since the driver reads its arguments with the GIL released."""

    def __init__(
        self,
        recording: Recording,
        gpu: Gpu,
        framework: Framework,
        given: Sequence[Any],
        views: Sequence[Array | None],
        results: int,
    ) -> None:
        self.gpu, self.framework, self.facts = gpu, framework, gpu.facts
        buffer = ctypes.create_string_buffer(recording.arguments, len(recording.arguments))
        self.bytes = memoryview(buffer).cast("B")
        self.words = self.bytes.cast("Q")
        self.holes = [(at // 8, slot) for at, slot in recording.holes if views[slot] is not None]
        self.boxes, self.launch = recording.boxes, gpu.bind(recording.launch, buffer)

        first = len(views) - results
        self.results = [(first + i, y.shape) for i, y in enumerate(views[first:]) if y is not None]
        self.clashes = [
            (out, slot, *_clash(views[out], view, may_be_same=slot == first - 1))
            for out in range(first, len(views))
            for slot, view in enumerate(views[:first])
            if given[out] is not None and view is not None
        ]

    def run(self, arrays: Sequence[Any], addresses: list[int]) -> list[Any] | None:
        gpu, framework, words = self.gpu, self.framework, self.words
        if addresses[0] % 16 or gpu.facts is not self.facts:
            return None
        for out, slot, low, high, allowed in self.clashes:
            if low < (distance := addresses[out] - addresses[slot]) < high and distance != allowed:
                return None
        results = []
        for slot, shape in self.results:
            y = arrays[slot]
            if y is None:
                y, addresses[slot] = framework.allocate(gpu, arrays[0], shape)
            results.append(y)
        for word, slot in self.holes:
            words[word] = addresses[slot]
        for at, stride, shape, rows in self.boxes:
            self.bytes[at : at + 128] = gpu.tensor_map(addresses[0], stride, shape, rows)
        self.launch(framework.stream(gpu))
        return results


Replays: TypeAlias = dict[Hashable, _Replay]


def replay(replays: Replays, operation: str, arrays: Sequence[Any]) -> list[Any] | None:
    """The results, or None if this call has to go the long way."""
    if not replays:
        return None
    key, addresses = _describe(operation, arrays)
    found = replays.get(key)
    return None if found is None else found.run(arrays, addresses)


def keep(
    replays: Replays,
    operation: str,
    recording: Recording,
    gpu: Gpu,
    arrays: Sequence[Any],
    views: Sequence[Array | None],
    results: int,
) -> None:
    if len(replays) >= _MOST_KEPT:
        replays.clear()
    key, _ = _describe(operation, arrays)
    replays[key] = _Replay(recording, gpu, BY_TYPE[type(arrays[0])], arrays, views, results)


def _describe(operation: str, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
    key: Any = operation, get_ident()
    addresses = [0] * len(arrays)
    for slot, array in enumerate(arrays):
        if array is not None:
            framework = BY_TYPE.get(type(array))
            if framework is None:
                return None, addresses
            layout, addresses[slot] = framework.describe(array)
            key += slot, layout
    return key, addresses


def _clash(out: Array, array: Array, may_be_same: bool) -> tuple[int, int, int | None]:
    """The open range of distances at which they may overlap, and the one that does no harm."""
    (out_start, out_end), (start, end) = extent(out), extent(array)
    same = may_be_same and (out.strides, out.dtype) == (array.strides, array.dtype)
    return start - out_end, end - out_start, 0 if same else None
