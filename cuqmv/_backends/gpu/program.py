"""Running a call's steps: putting addresses into their holes, and launching."""

import os
import sys
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeAlias

from cuqmv._backends.call import Call
from cuqmv._backends.gpu.layouts import Layout, Placement, describe
from cuqmv._backends.gpu.prepare import prepare
from cuqmv._backends.gpu.steps import SCRATCH, TURNSTILES, Steps
from cuqmv._runtime.device import Gpu, Scratch
from cuqmv._runtime.jit import Launch
from cuqmv._runtime.structs import Struct

ScratchAllocator: TypeAlias = Callable[[int], Callable[[], Scratch]]  # By the size.

_USUAL = Placement()
_WIDE = "x", "gain", "router"  # They are read 16 bytes at a time.
_printed: set[str] = set()


class Program:
    """A call on these weights, for arrays of these layouts at any addresses.

    It belongs to one thread. It keeps no array alive, not even a weight's.
    """

    def __init__(
        self, gpu: Gpu, call: Call, given: Collection[str], allocator: ScratchAllocator
    ) -> None:
        """`given` names the outputs that the caller brings. The others overlap nothing."""
        self.gpu = gpu
        self.facts, self._call, self._allocator = self.gpu.facts, describe(call), allocator
        self._constants, layouts = _constants(gpu, call), self._call.arrays
        self._slots = list(layouts)
        self._wide_reads = [self._slots.index(name) for name in _WIDE if layouts.get(name)]
        # One thread reads a residual and then writes it. A mixture is done with x by then.
        reusable = ("residual", "x") if call.mix is not None else ("residual",)
        self._clashes = [
            (self._slots.index(out), index, *_clash(layouts[out], layout, name in reusable))
            for out in given
            for index, (name, layout) in enumerate(self._call.inputs.items())
            if layout
        ]
        self._bound: dict[Placement, _BoundSteps] = {}

    def run(self, addresses: list[int], stream: int) -> None:
        """`addresses` are in the order of Call.arrays."""
        placement = _USUAL
        for slot in self._wide_reads:
            if addresses[slot] % 16:
                placement = Placement(placement.misaligned | {self._slots[slot]})
        for out, source, low, high, harmless in self._clashes:
            if (
                low < (distance := addresses[out] - addresses[source]) < high
                and distance != harmless
            ):
                pair = self._slots[out], self._slots[source]
                placement = placement._replace(overlaps=placement.overlaps | {pair})
        (self._bound.get(placement) or self._bind(placement)).run(addresses, stream)

    def _bind(self, placement: Placement) -> "_BoundSteps":
        steps = prepare(self._call, placement, self.facts)
        _print_plans(steps)
        bound = _BoundSteps(
            self.gpu, steps, [*self._slots, SCRATCH], self._constants, self._allocator
        )
        return self._bound.setdefault(placement, bound)


class _BoundSteps:
    """Steps with arguments of their own, in which only the addresses of `slots` are still open."""

    def __init__(
        self,
        gpu: Gpu,
        steps: Steps,
        slots: list[str],
        constants: dict[str, int],
        allocator: ScratchAllocator,
    ) -> None:
        self._gpu, self._scratch_bytes = gpu, steps.scratch_bytes
        self._allocate = allocator(steps.scratch_bytes) if steps.scratch_bytes else None
        self._holes, self._tensor_maps, self._launches = [], [], []
        for step in steps.steps:
            arguments = type(step.arguments).from_buffer_copy(step.arguments)
            data = memoryview(arguments).cast("B")
            words = data.cast("Q")
            for at, slot, offset in step.holes:
                if slot in constants:
                    words[at // 8] = constants[slot] + offset
                else:
                    self._holes.append((words, at // 8, slots.index(slot), offset))
            for (at, slot, offset), stride, shape, box_rows in step.tensor_maps:
                matrix = stride, shape, box_rows
                self._tensor_maps.append((data[at : at + 128], slots.index(slot), offset, matrix))
            self._launches.append(gpu.bind(step.launch, arguments))

    def run(self, addresses: list[int], stream: int) -> None:
        scratch = None
        if self._allocate:
            scratch = self._gpu.take_scratch(self._scratch_bytes, stream, self._allocate)
            addresses = [*addresses, scratch[1]]
        try:
            for words, index, slot, offset in self._holes:
                words[index] = addresses[slot] + offset
            for data, slot, offset, matrix in self._tensor_maps:
                data[:] = self._gpu.tensor_map(addresses[slot] + offset, *matrix)
            for launch in self._launches:
                launch(stream)
        finally:
            if scratch:
                self._gpu.return_scratch(scratch)


class Ready(NamedTuple):
    """A launch whose arguments hold real addresses."""

    launch: Launch
    arguments: Struct


def ready_launches(call: Call, gpu: Gpu, scratch: Callable[[int], int]) -> Iterator[Ready]:
    """For a call of the library's own, whose arrays stay where they are.

    They must be aligned, and a result may overlap only a residual or a mixture's x that is the same
    array. `scratch` gives the address of so many bytes.
    """
    steps = prepare(describe(call), _USUAL, gpu.facts)
    _print_plans(steps)
    addresses = {slot: gpu.address(a) for slot, a in call.arrays.items() if a is not None}
    addresses |= _constants(gpu, call) | {SCRATCH: scratch(steps.scratch_bytes)}
    for step in steps.steps:
        arguments = type(step.arguments).from_buffer_copy(step.arguments)
        data = memoryview(arguments).cast("B")
        for at, slot, offset in step.holes:
            data.cast("Q")[at // 8] = addresses[slot] + offset
        for (at, slot, offset), stride, shape, box_rows in step.tensor_maps:
            data[at : at + 128] = gpu.tensor_map(addresses[slot] + offset, stride, shape, box_rows)
        yield Ready(step.launch, arguments)


def _constants(gpu: Gpu, call: Call) -> dict[str, int]:
    """The addresses that depend only on the weights."""
    constants = {TURNSTILES: gpu.turnstiles}
    for i, w in enumerate(call.weights):
        constants |= {f"tiles {i}": gpu.address(w.tiles), f"tables {i}": gpu.address(w.tables)}
    return constants


def _clash(out: Layout, source: Layout, is_reusable: bool) -> tuple[int, int, int | None]:
    """The open range of distances at which they may overlap, and the one that does no harm."""
    (out_start, out_end), (start, end) = out.extent, source.extent
    return start - out_end, end - out_start, 0 if is_reusable and out == source else None


def _print_plans(steps: Steps) -> None:
    if os.environ.get("CUQMV_PRINT_PLANS") != "1":
        return
    for plan in (plan for step in steps.steps for plan in step.plans):
        work, launch = plan.work, plan.launch
        line = (
            f"cuqmv: {work.format.name}, {work.dtype} x, M = {work.tokens}, {work.strips} strips, "
            f"K = {work.k}, {work.cuda_routing_and_store}: {plan}, {launch.blocks} blocks of "
            f"{launch.threads} threads and {launch.shared_bytes} bytes, cost {plan.cost():.0f} ns"
        )
        if line not in _printed:
            _printed.add(line)
            print(line, file=sys.stderr)
