"""The layout of a block's shared memory. Kernels are told the offsets, and work out none."""

from typing import NamedTuple

from cuqmv._arrays import ceil_div
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Launch
from cuqmv._runtime.structs import Int, Struct, constant, twin

BARRIER_PAIR_BYTES = constant("kBarrierPairBytes", 16)
_RESERVED_BYTES = 1024  # What the system keeps for each block.
_MARGIN_BYTES = 128  # The unit in which the GPU hands out shared memory.


@twin()
class PipelineLayout(Struct):
    start: Int
    stage_stride: Int
    size: Int
    barriers: Int
    barriers_size: Int


class Pipeline(NamedTuple):
    stages: int
    stage_stride: int
    start: int
    barriers: int

    @property
    def layout(self) -> PipelineLayout:
        return PipelineLayout(
            start=self.start,
            stage_stride=self.stage_stride,
            size=self.stages * self.stage_stride,
            barriers=self.barriers,
            barriers_size=self.stages * BARRIER_PAIR_BYTES,
        )


class SharedMemory:
    """Hands out offsets. The barriers of all `stages` stages come first, and then the buffers."""

    def __init__(self, stages: int) -> None:
        self._next_barrier = 0
        self._end = self._first_free = self.size = stages * BARRIER_PAIR_BYTES

    def take(self, size: int, alignment: int = 128) -> int:
        start = ceil_div(self._end, alignment) * alignment
        self._end = start + size
        self.size = max(self.size, self._end)
        return start

    def pipeline(self, stages: int, stage_bytes: int, alignment: int = 128) -> Pipeline:
        stride, barriers = ceil_div(stage_bytes, alignment) * alignment, self._next_barrier
        self._next_barrier += stages * BARRIER_PAIR_BYTES
        return Pipeline(stages, stride, self.take(stages * stride, alignment), barriers)

    def start_again(self) -> None:
        """Later buffers reuse the memory of the earlier ones, but not that of the barriers."""
        self._end = self._first_free


def shared_budget(facts: Facts, resident: int) -> int:
    """The shared memory of each of `resident` blocks on an SM. With two, each gets just under half,
    so that a block of sole_shared_bytes fits beside it."""
    return facts.shared_bytes if resident == 1 else _half(facts) - _MARGIN_BYTES


def sole_shared_bytes(facts: Facts) -> int:
    """Just over half of an SM's shared memory, so that no SM can take two such blocks."""
    return _half(facts) + _MARGIN_BYTES


def on_every_sm(launch: Launch, facts: Facts) -> Launch:
    """Adds idle blocks, and gives each block half of an SM, so that no SM gets two blocks of the
    next kernel: see hold_room. A launch that needs more than that stays as it is."""
    half = shared_budget(facts, 2)
    if not facts.uses_pdl or launch.blocks > facts.processors or launch.shared_bytes > half:
        return launch
    return launch._replace(
        blocks=facts.processors, shared_bytes=half, sole_shared_bytes=sole_shared_bytes(facts)
    )


def _half(facts: Facts) -> int:
    return (facts.shared_bytes + _RESERVED_BYTES) // 2 - _RESERVED_BYTES
