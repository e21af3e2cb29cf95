"""Planning: pure functions from a problem and a GPU's facts to a way to launch it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from cuqmv._arrays import FLOAT32, NUMBERS, DType, ceil_div
from cuqmv._devices import Facts, Launch
from cuqmv._formats import TILE_K, Format
from cuqmv._layout import tile_bytes
from cuqmv._source import Kernel

MATVEC_ROWS = 16
TOKEN_BUCKETS = (1, 2, 3, 4, 8, 16)

_RESERVED_SHARED_BYTES = 1024  # What the system keeps for each block.
_BARRIER_BYTES = 16
_SUMS_BYTES = 20 << 10  # More than this would crowd out the ring.


class Work(NamedTuple):
    format: Format
    dtype: DType
    tokens: int
    strips: int
    k: int


def terms(dtype: DType) -> int:
    """The rows of 16-bit operands that stand for one token."""
    return 2 if dtype == FLOAT32 else 1


class SharedMemory:
    """Lays out a block's shared memory. Kernels are told the offsets."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int, alignment: int = 128) -> int:
        start = ceil_div(self.size, alignment) * alignment
        self.size = start + size
        return start

    def ring(self, slots: int, slot_bytes: int, alignment: int = 128) -> tuple[int, int, int]:
        """The fields of RingLayout in kernels_cu/ring.cuh."""
        stride = ceil_div(slot_bytes + _BARRIER_BYTES, alignment) * alignment
        self.size += _BARRIER_BYTES
        return self.take(slots * stride - _BARRIER_BYTES, alignment), stride, slots * stride


@dataclass(frozen=True)
class MatvecPlan:
    """See kernels_cu/matvec.cuh."""

    work: Work
    hopper: bool
    overlap: bool
    clusters: int
    splits: int  # The blocks of a cluster.
    consumers: int
    weight_slots: int
    x_slots: int

    @cached_property
    def launch(self) -> Launch:
        work = self.work
        kernel = matvec_kernel(work.format, work.dtype, work.tokens, self.hopper)
        blocks, threads = self.clusters * self.splits, 32 * (self.consumers + 2)
        return Launch(kernel, blocks, threads, self._layout[0], self.overlap, self.splits)

    @cached_property
    def schedule(self) -> tuple[int, ...]:
        """The fields of MatvecArguments that follow the problem."""
        split_bits = self.splits.bit_length() - 1
        return *self._layout[1], *divmod(self.work.strips, self.clusters), split_bits

    @cached_property
    def _layout(self) -> tuple[int, tuple[int, ...]]:
        work, memory = self.work, SharedMemory()
        weights = memory.ring(self.weight_slots, self.consumers * tile_bytes(work.format))
        x = memory.ring(self.x_slots, _x_slot_bytes(work))
        zeros_at = memory.take(_x_slot_bytes(work) if _folds(work) > 1 else 0)
        shares = work.strips // self.clusters, ceil_div(work.strips, self.clusters)
        sum_slots = max(ceil_div(self.consumers, strips) * strips for strips in shares)
        sums_at = memory.take(sum_slots * _sum_slot_bytes(work))
        sums_end = memory.size
        inbox = memory.ring(1, shares[1] * _bucket(work.tokens) * 64 if self.splits > 1 else 0)
        return memory.size, (*weights, *x, *inbox, zeros_at, sums_at, sums_end)


Plan = MatvecPlan


def matvec_kernel(format: Format, dtype: DType, tokens: int, hopper: bool) -> Kernel:
    folds = _folds(Work(format, dtype, tokens, 0, 0))
    card = "Hopper" if hopper else "Ampere"
    name = f"matvec<{format.cuda}, {NUMBERS[dtype]}, {_bucket(tokens)}, {folds}, {card}, Linear>"
    return Kernel("matvec.cuh", name)


def kernels(format: Format, dtype: DType, max_tokens: int, facts: Facts) -> list[Kernel]:
    """All that `choose` can ask for, for any shape."""
    most = min(_bucket(min(max_tokens, MATVEC_ROWS)), MATVEC_ROWS // terms(dtype))
    hopper = facts.capability >= 90
    return [
        matvec_kernel(format, dtype, tokens, hopper) for tokens in TOKEN_BUCKETS if tokens <= most
    ]


@lru_cache(maxsize=4096)
def choose(work: Work, facts: Facts) -> Plan:
    return next(matvec_plans(work, facts))


def matvec_plans(work: Work, facts: Facts) -> Iterator[MatvecPlan]:
    """Plans that fit, the best first."""
    half = (facts.shared_bytes - _RESERVED_SHARED_BYTES) // 2
    for consumers, budget in (
        (8, half),
        (12, facts.shared_bytes),
        (8, facts.shared_bytes),
        (4, facts.shared_bytes),
    ):
        plan = fit_matvec(work, facts, consumers, budget)
        if plan:
            yield plan


def fit_matvec(
    work: Work, facts: Facts, consumers: int, budget: int, splits: int = 1, x_rounds: float = 3
) -> MatvecPlan | None:
    """The deepest rings within `budget` bytes of shared memory."""
    hopper = facts.capability >= 90
    if splits > (ceil_div(work.k, TILE_K) if hopper else 1):
        return None
    wave = facts.processors // splits
    waves = ceil_div(work.strips * _sum_slot_bytes(work), wave * _SUMS_BYTES)
    clusters = min(work.strips, waves * wave)
    columns = ceil_div(work.k, TILE_K * splits)
    rounds = ceil_div(ceil_div(work.strips, clusters) * columns, consumers)
    round_columns = consumers / (work.strips // clusters)

    most = min(rounds, budget // (consumers * tile_bytes(work.format)))
    for slots in range(most, min(rounds, 2) - 1, -1):
        x_slots = min(
            math.ceil(
                max(
                    min(slots, x_rounds) * consumers / ceil_div(work.strips, clusters),
                    round_columns,
                )
            )
            + 1,
            columns,
        )
        plan = MatvecPlan(
            work, hopper, hopper and facts.overlap, clusters, splits, consumers, slots, x_slots
        )
        spare = budget - plan.launch.shared_bytes
        if spare >= 0:
            more = spare // (_x_slot_bytes(work) + 128)
            return replace(plan, x_slots=max(min(x_slots + more, columns, 32), x_slots))
    return None


def _bucket(tokens: int) -> int:
    return next(bucket for bucket in TOKEN_BUCKETS if bucket >= tokens)


def _rows(work: Work) -> int:
    return _bucket(work.tokens) * terms(work.dtype)


def _folds(work: Work) -> int:
    """See kernels_cu/matvec_tile.cuh. With few groups there is too little to save."""
    return max(8 // _rows(work), 1) if work.format.tile_groups >= 8 else 1


def _x_slot_bytes(work: Work) -> int:
    return _rows(work) * 2 * TILE_K


def _sum_slot_bytes(work: Work) -> int:
    return 512 * ceil_div(_rows(work), 8)
