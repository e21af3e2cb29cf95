"""The steps of some operations, with addresses in their holes, ready to launch."""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cuqmv._arrays import Array
from cuqmv._backends.gpu.layouts import Placement, describe
from cuqmv._backends.gpu.prepare import prepare
from cuqmv._backends.gpu.steps import TURNSTILES, Steps
from cuqmv._backends.operations.base import Operation
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.jit import Launch
from cuqmv._runtime.structs import Struct

_printed: set[str] = set()


class Planned(NamedTuple):
    """An operation's steps, and the addresses of those of its slots that never change."""

    steps: Steps
    addresses: dict[str, int]


def plan(operation: Operation, gpu: Gpu) -> Planned:
    """For an operation whose arrays all stay where they are, which leaves only scratch memory open.

    The arrays must be aligned, and a result may overlap only an input that is REUSABLE.
    """
    arrays = operation.arrays | resident_arrays(operation)
    return Planned(prepare(describe(operation), Placement(), gpu.facts), locate(arrays, gpu))


def resident_arrays(operation: Operation) -> dict[str, Array]:
    """The library's own arrays, by slot."""
    arrays = {f"state {i}": array for i, array in enumerate(operation.state)}
    for i, w in enumerate(operation.weights):
        arrays |= {f"tiles {i}": w.tiles, f"tables {i}": w.tables}
    return arrays


def locate(arrays: dict[str, Array | None], gpu: Gpu) -> dict[str, int]:
    found = {slot: gpu.address(array) for slot, array in arrays.items() if array is not None}
    return found | {TURNSTILES: gpu.turnstiles}


class Program:
    """Launches with arguments of their own. It belongs to one thread, and keeps no array alive."""

    def __init__(self, gpu: Gpu, planned: Iterable[Planned], open_slots: Sequence[str]) -> None:
        self._gpu = gpu
        self.launches: list[tuple[Launch, Struct]] = []
        self._holes, self._tensor_maps = [], []
        for steps, addresses in planned:
            _print_plans(steps)
            for step in steps.steps:
                arguments = type(step.arguments).from_buffer_copy(step.arguments)
                data = memoryview(arguments).cast("B")
                words = data.cast("Q")
                for at, slot, offset in step.holes:
                    if slot in addresses:
                        words[at // 8] = addresses[slot] + offset
                    else:
                        self._holes.append((words, at // 8, open_slots.index(slot), offset))
                for (at, slot, offset), stride, shape, box_rows in step.tensor_maps:
                    place, matrix = data[at : at + 128], (stride, shape, box_rows)
                    if slot in addresses:
                        place[:] = gpu.tensor_map(addresses[slot] + offset, *matrix)
                    else:
                        self._tensor_maps.append((place, open_slots.index(slot), offset, matrix))
                self.launches.append((step.launch, arguments))

    def fill(self, addresses: Sequence[int]) -> None:
        """Gives the open slots their addresses, for the launches from now on."""
        for words, index, slot, offset in self._holes:
            words[index] = addresses[slot] + offset
        for place, slot, offset, matrix in self._tensor_maps:
            place[:] = self._gpu.tensor_map(addresses[slot] + offset, *matrix)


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
