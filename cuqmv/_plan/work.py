"""What both planners start from."""

import struct
from typing import NamedTuple

from cuqmv._arrays import FLOAT32, DType, ceil_div
from cuqmv._devices import Facts
from cuqmv._formats import TILE_K, Format

_BARRIER_BYTES = 16
_RESERVED_BYTES = 1024  # The shared memory that the system keeps for each block.


class Work(NamedTuple):
    format: Format
    dtype: DType
    tokens: int
    strips: int
    k: int

    @property
    def columns(self) -> int:
        return ceil_div(self.k, TILE_K)


def terms(dtype: DType) -> int:
    """The rows of 16-bit operands that stand for one token."""
    return 2 if dtype == FLOAT32 else 1


def card(facts: Facts) -> str:
    """The struct in kernels_cu/cards.cuh."""
    return "Hopper" if facts.capability >= 90 else "Ampere"


def overlaps(facts: Facts) -> bool:
    return facts.overlap and facts.capability >= 90


def cluster_sizes(facts: Facts, columns: int) -> list[int]:
    return [size for size in (1, 2, 4) if size <= (columns if facts.capability >= 90 else 1)]


def shared_budget(facts: Facts, resident: int) -> int:
    """The shared memory for each of this many blocks on an SM."""
    return (facts.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES


def log2(power: int) -> int:
    return power.bit_length() - 1


def pack_integers(*values: int) -> bytes:
    return struct.pack(f"{len(values)}i", *values)


class SharedMemory:
    """Lays out a block's shared memory. Kernels are told the offsets."""

    def __init__(self, start: int = 0) -> None:
        self.size = start

    def take(self, size: int, alignment: int = 128) -> int:
        start = ceil_div(self.size, alignment) * alignment
        self.size = start + size
        return start

    def ring(self, slots: int, slot_bytes: int, alignment: int = 128) -> tuple[int, int, int]:
        """The fields of RingLayout in kernels_cu/ring.cuh."""
        stride = ceil_div(slot_bytes + _BARRIER_BYTES, alignment) * alignment
        self.size += _BARRIER_BYTES
        return self.take(slots * stride - _BARRIER_BYTES, alignment), stride, slots * stride
