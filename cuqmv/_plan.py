"""Planning: pure functions from a problem and a GPU's facts to a way to launch it."""

from collections.abc import Iterator
from dataclasses import dataclass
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
    blocks: int
    consumers: int
    weight_slots: int
    x_slots: int
    rounds_of_overlap: int

    @cached_property
    def launch(self) -> Launch:
        work = self.work
        kernel = matvec_kernel(work.format, work.dtype, work.tokens, self.hopper)
        return Launch(kernel, self.blocks, 32 * (self.consumers + 2), self._layout[0], self.overlap)

    @cached_property
    def schedule(self) -> tuple[int, ...]:
        """The fields of MatvecArguments that follow the problem."""
        return *self._layout[1], *divmod(self.work.strips, self.blocks), self.rounds_of_overlap

    @cached_property
    def _layout(self) -> tuple[int, tuple[int, ...]]:
        work, memory = self.work, SharedMemory()
        weights = memory.ring(self.weight_slots, self.consumers * tile_bytes(work.format))
        x = memory.ring(self.x_slots, _x_slot_bytes(work))
        zeros_at = memory.take(_x_slot_bytes(work) if _folds(work) > 1 else 0)
        shares = {work.strips // self.blocks, ceil_div(work.strips, self.blocks)}
        sum_slots = max(ceil_div(self.consumers, strips) * strips for strips in shares)
        sums_at = memory.take(sum_slots * _sum_slot_bytes(work))
        return memory.size, (*weights, *x, zeros_at, sums_at, memory.size)


Plan = MatvecPlan


def matvec_kernel(format: Format, dtype: DType, tokens: int, hopper: bool) -> Kernel:
    folds = _folds(Work(format, dtype, tokens, 0, 0))
    card = "Hopper" if hopper else "Ampere"
    name = f"matvec<{format.cuda}, {NUMBERS[dtype]}, {_bucket(tokens)}, {folds}, {card}, Linear>"
    return Kernel("matvec.cuh", name)


@lru_cache(maxsize=4096)
def choose(work: Work, facts: Facts) -> Plan:
    return next(matvec_plans(work, facts))


def matvec_plans(work: Work, facts: Facts) -> Iterator[MatvecPlan]:
    """Plans that fit, the best first."""
    half = (facts.shared_bytes - _RESERVED_SHARED_BYTES) // 2
    for consumers, budget, fewest_slots in (
        (8, half, 3),
        (8, half, 2),
        (8, facts.shared_bytes, 2),
        (16, facts.shared_bytes, 2),
        (4, facts.shared_bytes, 2),
    ):
        plan = fit_matvec(work, facts, consumers, budget, fewest_slots)
        if plan:
            yield plan


def fit_matvec(
    work: Work,
    facts: Facts,
    consumers: int,
    budget: int,
    fewest_slots: int = 2,
    x_rounds: float = 2,
    rounds_of_overlap: int = 1 << 20,
) -> MatvecPlan | None:
    """The deepest rings within `budget` bytes of shared memory."""
    hopper = facts.capability >= 90
    waves = ceil_div(work.strips * _sum_slot_bytes(work), facts.processors * _SUMS_BYTES)
    blocks = min(work.strips, waves * facts.processors)
    columns = ceil_div(work.k, TILE_K)
    rounds = ceil_div(ceil_div(work.strips, blocks) * columns, consumers)
    round_columns = ceil_div(consumers, work.strips // blocks)
    wanted = max(int(x_rounds * round_columns) + 1, 8192 // _x_slot_bytes(work))

    def plan(weight_slots: int, x_slots: int) -> MatvecPlan:
        overlap = hopper and facts.overlap
        return MatvecPlan(
            work, hopper, overlap, blocks, consumers, weight_slots, x_slots, rounds_of_overlap
        )

    for x_slots in range(min(wanted, columns), min(round_columns, columns) - 1, -1):
        spare = budget - plan(0, x_slots).launch.shared_bytes - 128
        slots = min(rounds, spare // (consumers * tile_bytes(work.format) + 128))
        if slots >= min(rounds, fewest_slots):
            return plan(slots, x_slots)
    return None


def _bucket(tokens: int) -> int:
    return next(bucket for bucket in TOKEN_BUCKETS if bucket >= tokens)


def _rows(work: Work) -> int:
    return _bucket(work.tokens) * terms(work.dtype)


def _folds(work: Work) -> int:
    """See kernels_cu/matvec_tile.cuh. With few groups there is too little to save."""
    return max(8 // _rows(work), 1) if work.format.tile_groups >= 8 else 1


def _x_slot_bytes(work: Work) -> int:
    folds = _folds(work)
    return (8 if folds > 1 else _rows(work)) * (2 * TILE_K // folds + 16)


def _sum_slot_bytes(work: Work) -> int:
    return 512 * ceil_div(_rows(work), 8)
