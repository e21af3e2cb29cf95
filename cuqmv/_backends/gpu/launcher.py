"""Running one operation on the caller's arrays, wherever those lie at each call."""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeAlias

from cuqmv._backends.gpu.layouts import Layout, Placement, describe
from cuqmv._backends.gpu.prepare import prepare
from cuqmv._backends.gpu.program import Planned, Program, locate, resident_arrays
from cuqmv._backends.gpu.steps import SCRATCH
from cuqmv._backends.operations.base import Operation
from cuqmv._runtime.device import Gpu, Scratch

ScratchAllocator: TypeAlias = Callable[[int], Callable[[], Scratch]]  # It is given the size.

_USUAL = Placement()


class _Bound(NamedTuple):
    program: Program
    launches: list[Callable[[int], None]]
    scratch_bytes: int
    allocate: Callable[[], Scratch] | None


class Launcher:
    """An operation on these weights, for arrays of these layouts at any addresses.

    It has a program for each placement of those arrays. It belongs to one thread, and keeps no
    array alive, not even a weight's.
    """

    def __init__(
        self, gpu: Gpu, operation: Operation, given: Collection[str], allocator: ScratchAllocator
    ) -> None:
        """`given` names the outputs that the caller brings. The others overlap nothing."""
        self.gpu, self.facts = gpu, gpu.facts
        self._operation, self._allocator = describe(operation), allocator
        residents, layouts = resident_arrays(operation), self._operation.arrays
        self._constants = locate(residents, gpu)
        self._residents = [weakref.ref(a) for a in residents.values() if a is not None]
        self._slots = list(layouts)
        self._aligned = [self._slots.index(slot) for slot in operation.ALIGNED if layouts[slot]]
        self._clashes = [
            (self._slots.index(out), i, *_clash(layouts[out], layout, slot in operation.REUSABLE))
            for out in given
            for i, (slot, layout) in enumerate(self._operation.inputs.items())
            if layout
        ]
        self._bound: dict[Placement, _Bound] = {}

    def run(self, addresses: list[int], stream: int, is_captured: bool) -> None:
        """`addresses` are in the order of Operation.arrays. `is_captured` says whether the stream
        is capturing a graph."""
        placement = _USUAL
        for slot in self._aligned:
            if addresses[slot] % 16:
                placement = Placement(placement.misaligned | {self._slots[slot]})
        for out, source, low, high, harmless in self._clashes:
            if (
                low < (distance := addresses[out] - addresses[source]) < high
                and distance != harmless
            ):
                pair = self._slots[out], self._slots[source]
                placement = placement._replace(overlaps=placement.overlaps | {pair})
        program, launches, size, allocate = self._bound.get(placement) or self._bind(placement)
        scratch = None
        if allocate:
            scratch = self.gpu.take_scratch(size, stream, None if is_captured else allocate)
            addresses = [*addresses, scratch[1]]
        try:
            program.fill(addresses)
            for launch in launches:
                launch(stream)
        finally:
            if scratch:
                self.gpu.return_scratch(scratch)

    def keep_for_graph(self, arrays: Iterable[Any], stream: int) -> None:
        """The graph that the stream is capturing keeps the weights alive, and CuPy's arrays among
        these. torch's allocator looks after the tensors of its own graphs."""
        kept = [*(array() for array in self._residents), *filter(self.gpu.holds, arrays)]
        self.gpu.keep_for_graph(kept, stream)

    def _bind(self, placement: Placement) -> _Bound:
        steps = prepare(self._operation, placement, self.facts)
        program = Program(self.gpu, [Planned(steps, self._constants)], [*self._slots, SCRATCH])
        launches = [self.gpu.bind(*each) for each in program.launches]
        allocate = self._allocator(steps.scratch_bytes) if steps.scratch_bytes else None
        bound = _Bound(program, launches, steps.scratch_bytes, allocate)
        return self._bound.setdefault(placement, bound)


def _clash(out: Layout, source: Layout, is_reusable: bool) -> tuple[int, int, int | None]:
    """The open range of distances at which they may overlap, and the one that does no harm."""
    (out_start, out_end), (start, end) = out.extent, source.extent
    return start - out_end, end - out_start, 0 if is_reusable and out == source else None
