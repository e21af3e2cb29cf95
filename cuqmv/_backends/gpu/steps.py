"""What `prepare` gives: launches whose arguments name slots where they will hold addresses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cuqmv._arrays import Shape, ceil_div
from cuqmv._plan.choice import Plan
from cuqmv._runtime.jit import Launch
from cuqmv._runtime.structs import Struct, address_offsets

SCRATCH, TURNSTILES = "scratch", "turnstiles"

# Until a call runs, an address holds its slot's number in its top bits, and an offset below them.
_OFFSET_BITS = 48
_SCRATCH_ALIGNMENT = 256
_MOST_SCRATCH_BYTES = 1 << 39  # No GPU has so much, and a grid could not cover it.


class Hole(NamedTuple):
    """An address among a launch's arguments."""

    at: int  # In bytes.
    slot: str
    offset: int


class TensorMap(NamedTuple):
    """TMA's description of x among a launch's arguments. The driver makes it from the address."""

    x: Hole
    stride: int
    shape: Shape
    box_rows: int


class Step(NamedTuple):
    launch: Launch
    arguments: Struct  # Never changed, since many calls share it.
    holes: tuple[Hole, ...]
    tensor_maps: tuple[TensorMap, ...]
    plans: tuple[Plan, ...]  # One for each segment, if it is a product.


class Steps(NamedTuple):
    steps: tuple[Step, ...]
    scratch_bytes: int


class StepList:
    """Collects the steps of one call."""

    def __init__(self) -> None:
        self._slots: list[str] = []
        self._steps: list[Step] = []
        self._scratch_bytes = self._scratch_end = 0

    def address(self, slot: str) -> int:
        """It may be added to, like a real one."""
        if slot not in self._slots:
            self._slots.append(slot)
        return (self._slots.index(slot) + 1) << _OFFSET_BITS

    def scratch(self, size: int) -> int:
        start = ceil_div(self._scratch_end, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._scratch_end = start + size
        self._scratch_bytes = max(self._scratch_bytes, self._scratch_end)
        if self._scratch_bytes >= _MOST_SCRATCH_BYTES:
            raise MemoryError(f"the call needs {self._scratch_bytes} bytes of scratch memory")
        return self.address(SCRATCH) + start

    @contextmanager
    def lending_scratch(self) -> Iterator[None]:
        """Later steps may use again what is taken in this context."""
        end = self._scratch_end
        yield
        self._scratch_end = end

    def hole(self, at: int, address: int) -> Hole:
        number = round(address / (1 << _OFFSET_BITS))  # With a negative stride, it lies below.
        return Hole(at, self._slots[number - 1], address - (number << _OFFSET_BITS))

    def add(
        self,
        launch: Launch,
        arguments: Struct,
        tensor_maps: tuple[TensorMap, ...] = (),
        plans: tuple[Plan, ...] = (),
    ) -> None:
        words = memoryview(arguments).cast("B").cast("Q")
        offsets = address_offsets(type(arguments))
        holes = tuple(self.hole(at, words[at // 8]) for at in offsets if words[at // 8])
        self._steps.append(Step(launch, arguments, holes, tensor_maps, plans))

    def done(self) -> Steps:
        return Steps(tuple(self._steps), self._scratch_bytes)
