"""What both planners start from."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from cuqmv._arrays import FLOAT32, DType, ceil_div, number
from cuqmv._formats.format import NO_OFFSET, STRIP_CHANNELS, TILE_K, Fixed, Format
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._runtime.device import Facts
from cuqmv._runtime.jit import Kernel

_BARRIER_BYTES = 16
_RESERVED_BYTES = 1024  # The shared memory that the system keeps for each block.

# Costs are in nanoseconds on an H100. Only their order matters, so they serve other cards too.
MEMORY_BYTES_PER_NS = 3150


class Work(NamedTuple):
    format: Format
    dtype: DType
    tokens: int
    strips: int
    k: int
    epilogue: str = "Linear"  # A struct in kernels_cu/product/epilogues.cuh.
    result: DType | None = None  # If it is not x's dtype.
    experts: int = 0  # With experts, `tokens` counts the rows of the result, `strips` one expert's.
    scatters: bool = False  # Whether the matvec itself puts x into the weight's order.
    reordered: bool = False  # Whether a kernel just before it does.
    mixed: bool = False  # Whether it stands for several segments of one kernel.

    @property
    def joined(self) -> int:
        """The strips that make one result, and so must stay in one block."""
        return 2 if self.epilogue == "Glu" else 1

    @property
    def cuda_epilogue(self) -> str:
        return f"{self.epilogue}<{number(self.result or self.dtype)}>"

    @property
    def columns(self) -> int:
        return ceil_div(self.k, TILE_K)


def terms(dtype: DType) -> int:
    """The rows of 16-bit operands that stand for one token."""
    return 2 if dtype == FLOAT32 else 1


def card(facts: Facts) -> str:
    """The struct in kernels_cu/pipeline/cards.cuh."""
    return "Hopper" if facts.capability >= 90 else "Ampere"


def overlaps(facts: Facts) -> bool:
    return facts.overlap and facts.capability >= 90


def overlapped(*times: float) -> float:
    """Things that happen at once take a little longer than the slowest."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def shared_budget(facts: Facts, resident: int) -> int:
    """The shared memory for each of this many blocks on an SM."""
    return (facts.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES


def field_bytes(format: Format) -> int:
    """Of a tile."""
    return tile_bytes(format) - STRIP_CHANNELS * TILE_K * format.bits // 8


def has_heavy_fields(format: Format) -> bool:
    """Whether a tile's scales take so many registers that a kernel needs a larger share."""
    return field_bytes(format) > 512


def shifts(format: Format) -> bool:
    """Whether a group has more to it than a scale."""
    return not isinstance(format.zeros, Fixed) or format.offsets != NO_OFFSET


def log2(power: int) -> int:
    return power.bit_length() - 1


def pack_integers(*values: int) -> bytes:
    """With the padding that ends a kernel's arguments."""
    return struct.pack(f"{len(values)}i0q", *values)


def product_kernel(header: str, most_warps: int, jobs: Iterable[str]) -> Kernel:
    """See kernels_cu/product/entry.cuh."""
    return Kernel(header, f"product<{most_warps}, {', '.join(jobs)}>")


class SharedMemory:
    """Lays out a block's shared memory: first the barriers of `slots` slots, then the rest.

    Kernels are told the offsets.
    """

    def __init__(self, slots: int) -> None:
        self._next_barrier = 0
        self._end = self._first_free = self.size = slots * _BARRIER_BYTES

    def take(self, size: int, alignment: int = 128) -> int:
        start = ceil_div(self._end, alignment) * alignment
        self._end = start + size
        self.size = max(self.size, self._end)
        return start

    def ring(self, slots: int, slot_bytes: int, alignment: int = 128) -> tuple[int, ...]:
        """The fields of RingLayout in kernels_cu/pipeline/pipeline.cuh."""
        stride, barriers = ceil_div(slot_bytes, alignment) * alignment, self._next_barrier
        self._next_barrier += slots * _BARRIER_BYTES
        start = self.take(slots * stride, alignment)
        return start, stride, slots * stride, barriers, slots * _BARRIER_BYTES

    def start_again(self) -> None:
        """What is taken from now on overlies all but the barriers."""
        self._end = self._first_free
