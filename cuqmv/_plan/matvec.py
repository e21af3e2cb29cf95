"""Plans for kernels_cu/matvec.cuh."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from cuqmv._arrays import NUMBERS, DType, ceil_div
from cuqmv._devices import Facts, Launch
from cuqmv._formats import TILE_K, Format
from cuqmv._layout import tile_bytes
from cuqmv._plan.work import (
    L2_BYTES_PER_NS,
    MEMORY_BYTES_PER_NS,
    SharedMemory,
    Work,
    card,
    cluster_sizes,
    has_heavy_fields,
    log2,
    overlaps,
    pack_integers,
    shared_budget,
    terms,
    usable_processors,
)
from cuqmv._source import Kernel

_TOKEN_BUCKETS = (1, 2, 3, 4, 8, 16)
_PRODUCERS = 2
# Consumers, and blocks to an SM. The smallest are for cards with little shared memory.
_BLOCKS = ((8, 2), (8, 1), (12, 1), (16, 1), (4, 1), (2, 1))
_SUMS_BYTES = 20 << 10  # More than this would crowd out the rings.
_X_ROUNDS = 3  # x queues behind the weights, so it too must be asked for well ahead.


@dataclass(frozen=True)
class MatvecPlan:
    work: Work = field(repr=False)
    facts: Facts = field(repr=False)
    clusters: int
    splits: int  # The blocks of a cluster.
    consumers: int
    resident: int  # Blocks to an SM. With two, the next kernel's fits beside this one's.
    weight_slots: int
    x_slots: int

    @cached_property
    def launch(self) -> Launch:
        work = self.work
        return Launch(
            kernel(work.format, work.dtype, work.tokens, self.facts),
            blocks=self.clusters * self.splits,
            threads=32 * (self.consumers + _PRODUCERS),
            shared_bytes=self._layout[0],
            overlap=overlaps(self.facts),
            cluster=self.splits,
        )

    @cached_property
    def schedule(self) -> bytes:
        """The fields of MatvecArguments that follow the problem."""
        shares = divmod(self.work.strips, self.clusters)
        return pack_integers(*self._layout[1], *shares, log2(self.splits))

    def cost(self) -> float:
        work, rows, tile = self.work, _rows(self.work), tile_bytes(self.work.format)
        strips, columns = ceil_div(work.strips, self.clusters), ceil_div(work.columns, self.splits)
        blocks = self.clusters * self.splits
        waves = ceil_div(blocks, self.facts.processors)
        rounds = ceil_div(strips * columns, self.consumers)

        # A warp's tile takes a fixed latency, and its share of the SM's instruction slots.
        share = (23 + 4.5 * work.format.bits) * (1 + rows / 20) * (1 + work.format.tile_groups / 64)
        multiplying = rounds * (200 + max(self.consumers, 6) * share)
        reading = strips * columns * tile * blocks / waves / MEMORY_BYTES_PER_NS
        if self.weight_slots < rounds:  # Too few bytes in flight leave the memory idle.
            reading *= 1 + 4000 / (tile * self.consumers * (self.weight_slots - 1))
        arriving = columns * (strips * tile + _x_slot_bytes(work)) / L2_BYTES_PER_NS
        if self.x_slots < columns:
            arriving = max(arriving, 1500 * columns / self.x_slots)
        busy = sum(time**4 for time in (multiplying, reading, arriving)) ** 0.25

        # A kernel that shares the SM with the one before it has part of its weights already.
        hidden = self.resident > 1 and overlaps(self.facts)
        start = 1500 * (1 - self.weight_slots / rounds if hidden else 1)
        return float(waves * (busy + start + 1500 + 400 * (self.splits > 1)))

    @cached_property
    def _layout(self) -> tuple[int, tuple[int, ...]]:
        work, memory = self.work, SharedMemory()
        shares = work.strips // self.clusters, ceil_div(work.strips, self.clusters)
        weights = memory.ring(self.weight_slots, self.consumers * tile_bytes(work.format))
        x = memory.ring(self.x_slots, _x_slot_bytes(work))
        inbox = memory.ring(1, shares[1] * _bucket(work.tokens) * 64 if self.splits > 1 else 0)
        zeros_at = memory.take(_x_slot_bytes(work) if _folds(work.format, _rows(work)) > 1 else 0)
        sum_slots = max(ceil_div(self.consumers, strips) * strips for strips in shares)
        sums_at = memory.take(sum_slots * _sum_slot_bytes(work))
        return memory.size, (*weights, *x, *inbox, zeros_at, sums_at, memory.size)


def most_tokens(dtype: DType) -> int:
    return _TOKEN_BUCKETS[-1] // terms(dtype)


def kernel(format: Format, dtype: DType, tokens: int, facts: Facts) -> Kernel:
    bucket = _bucket(tokens)
    rows = bucket * terms(dtype)
    name = f"matvec<{format.cuda}, {NUMBERS[dtype]}, {bucket}, {_folds(format, rows)}, "
    return Kernel("matvec.cuh", f"{name}{card(facts)}, Linear, {_most_warps(format, rows, facts)}>")


def plans(work: Work, facts: Facts) -> Iterator[MatvecPlan]:
    most_warps = _most_warps(work.format, _rows(work), facts)
    for (consumers, resident), splits in itertools.product(
        _BLOCKS, cluster_sizes(facts, work.columns)
    ):
        if (consumers + _PRODUCERS) * resident <= most_warps:
            plan = _fit(work, facts, consumers, resident, splits)
            if plan:
                yield plan


def _most_warps(format: Format, rows: int, facts: Facts) -> int:
    """On an SM. With 20, 16 and 12 warps, a thread has 96, 128 and 168 registers."""
    if facts.capability != 90 or has_heavy_fields(format):
        return 12
    return 20 if rows <= 8 else 16


def _fit(work: Work, facts: Facts, consumers: int, resident: int, splits: int) -> MatvecPlan | None:
    """The deepest rings that fit."""
    budget, wave = shared_budget(facts, resident), usable_processors(facts, splits) // splits
    waves = ceil_div(work.strips * _sum_slot_bytes(work), wave * _SUMS_BYTES)
    clusters = min(work.strips, waves * wave)
    columns, strips = ceil_div(work.columns, splits), ceil_div(work.strips, clusters)
    rounds = ceil_div(strips * columns, consumers)
    # The kernel needs a slot of x for each column of a round.
    fewest_x = ceil_div(consumers, work.strips // clusters)

    most = min(rounds, budget // (consumers * tile_bytes(work.format)))
    for slots in range(most, min(rounds, 2) - 1, -1):
        x_slots = max(ceil_div(min(slots, _X_ROUNDS) * consumers, strips) + 1, fewest_x)
        plan = MatvecPlan(
            work, facts, clusters, splits, consumers, resident, slots, min(x_slots, columns)
        )
        spare = budget - plan._layout[0]
        if spare >= 0:
            # Every slot costs time to set up, and 32 are plenty.
            more = min(spare // (_x_slot_bytes(work) + 128), max(32 - x_slots, 0))
            return replace(plan, x_slots=min(x_slots + more, columns))
    return None


def _bucket(tokens: int) -> int:
    return next(bucket for bucket in _TOKEN_BUCKETS if bucket >= tokens)


def _rows(work: Work) -> int:
    return _bucket(work.tokens) * terms(work.dtype)


def _folds(format: Format, rows: int) -> int:
    """See kernels_cu/matvec_tile.cuh. With few groups there is too little to save."""
    return max(8 // rows, 1) if format.tile_groups >= 8 else 1


def _x_slot_bytes(work: Work) -> int:
    return _rows(work) * 2 * TILE_K


def _sum_slot_bytes(work: Work) -> int:
    return 512 * ceil_div(_rows(work), 8)
