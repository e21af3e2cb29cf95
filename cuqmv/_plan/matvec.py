"""Plans for kernels_cu/matvec/matvec.cuh."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from cuqmv._arrays import DType, ceil_div, number
from cuqmv._formats.format import NO_OFFSET, TILE_K, Fixed, Floats, Format, Stepped
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import matvec_costs
from cuqmv._plan.work import (
    MEMORY_BYTES_PER_NS,
    SharedMemory,
    Work,
    card,
    has_heavy_fields,
    log2,
    overlaps,
    pack_integers,
    product_kernel,
    shared_budget,
    terms,
)
from cuqmv._runtime.device import Facts, Launch
from cuqmv._runtime.jit import Kernel

_TOKEN_BUCKETS = (1, 2, 3, 4, 8, 16)
_PRODUCERS = 2
_SUMS_BYTES = 20 << 10  # More than this would crowd out the rings.
_X_ROUNDS = 3  # x queues behind the weights, so it too must be asked for well ahead.


@dataclass(frozen=True)
class MatvecPlan:
    work: Work = field(repr=False)
    facts: Facts = field(repr=False)
    clusters: int  # For each batch.
    splits: int  # The blocks of a cluster.
    consumers: int
    resident: int  # Blocks to an SM. With two, the next kernel's fits beside this one's.
    weight_slots: int
    x_slots: int

    @property
    def blocks(self) -> int:
        return _batches(self.work) * self.clusters * self.splits

    @property
    def takes_turns(self) -> bool:
        return _takes_turns(self.work, self.facts, self.resident)

    @cached_property
    def launch(self) -> Launch:
        # Two blocks of unequal sizes could leave a hole in shared memory that fits neither.
        shared = shared_budget(self.facts, self.resident) if self.takes_turns else self._layout[0]
        return Launch(
            self.kernel([self.work]),
            blocks=self.blocks + self._spare_blocks,
            threads=32 * (self.consumers + _PRODUCERS),
            shared_bytes=shared,
            overlap=overlaps(self.facts),
            cluster=self.splits,
        )

    @cached_property
    def schedule(self) -> bytes:
        """The fields of MatvecArguments that follow the problem."""
        shares = divmod(self.work.strips // self.work.joined, self.clusters)
        return pack_integers(
            *self._layout[1], self.blocks, self.clusters, *shares, log2(self.splits)
        )

    def kernel(self, works: Sequence[Work]) -> Kernel:
        return kernel(works, self.facts)

    def divided(self, works: Sequence[Work]) -> "list[MatvecPlan | None]":
        """Plans with the same blocks for the segments of this work, which get clusters by need."""
        clusters = [1] * len(works)

        def load(i: int) -> tuple[bool, int]:
            strips = ceil_div(works[i].strips, clusters[i])
            return strips > 1, strips * tile_bytes(works[i].format)

        for _ in range(self.clusters - len(works)):
            clusters[max(range(len(works)), key=load)] += 1
        return [
            _fit(work, self.facts, count, self.splits, self.consumers, self.resident)
            for work, count in zip(works, clusters, strict=True)
        ]

    def cost_of(self, segments: Sequence[Any]) -> float:
        """Of the plans that divided() gave, which run side by side."""
        return float(max(segment.cost() for segment in segments))

    def cost(self) -> float:
        work, rows = self.work, _rows(self.work)
        block = matvec_costs.Block(
            work.format,
            rows,
            strips=_shares(work, self.clusters)[1],
            columns=ceil_div(work.columns, self.splits),
            consumers=self.consumers,
            weight_slots=self.weight_slots,
            x_slots=self.x_slots,
            x_slot_bytes=_x_slot_bytes(work),
            is_split=self.splits > 1,
            is_routed=work.experts > 0,
            scatters=work.scatters,
            overlaps=overlaps(self.facts),
            takes_turns=self.takes_turns,
        )
        waves = ceil_div(self.blocks, self.facts.processors)
        read = _batches(work) * work.strips * work.columns * tile_bytes(work.format)
        waiting, working = matvec_costs.times(block, read / waves / MEMORY_BYTES_PER_NS)
        if work.experts and self.resident > 1:  # With no turns to take, two waves run at once.
            return ceil_div(waves, self.resident) * waiting + 0.97 * waves * working
        cost = waves * (waiting + working)
        # One that takes no turns frees SMs one by one, and a neighbour that does piles up on them.
        is_odd_one = _may_take_turns(work, self.facts) and not self.takes_turns and rows <= 8
        return 2 * cost if is_odd_one else cost

    @property
    def _spare_blocks(self) -> int:
        """For the SMs that equal batches leave over. See hold_room in the kernels."""
        if not (self.work.experts and overlaps(self.facts)):
            return 0
        return max(self.facts.room(self.splits) * self.splits - self.blocks, 0)

    @cached_property
    def _layout(self) -> tuple[int, tuple[int, ...]]:
        work = self.work
        memory = SharedMemory(self.weight_slots + self.x_slots + 1 + work.scatters)
        shares = _shares(work, self.clusters)
        weights = memory.ring(self.weight_slots, self.consumers * tile_bytes(work.format))
        # A block finishes half of the results, from its own sums and those of its neighbour.
        results = ceil_div(shares[1] // work.joined, 2) * (self.splits - 1)
        inbox = memory.ring(1, 2 * results * work.joined * _sum_slot_bytes(work))
        x = memory.ring(self.x_slots, _x_slot_bytes(work))
        scattered = memory.ring(int(work.scatters), 0)
        zeros_at = memory.take(_x_slot_bytes(work) if _folds(work.format, _rows(work)) > 1 else 0)
        sum_slots = max(ceil_div(self.consumers, strips) * strips for strips in shares)
        sums_at = memory.take(sum_slots * _sum_slot_bytes(work))
        return memory.size, (
            *weights,
            *x,
            *inbox,
            *scattered,
            zeros_at,
            sums_at,
            memory.size,
            x[0] if work.scatters else zeros_at,
        )


def most_tokens(dtype: DType) -> int:
    return _TOKEN_BUCKETS[-1] // terms(dtype)


def kernel(works: Sequence[Work], facts: Facts) -> Kernel:
    jobs = [
        f"Matvec<{w.format.cuda}, {number(w.dtype)}, {_bucket(w)}, {_folds(w.format, _rows(w))}, "
        f"{card(facts)}, {w.cuda_epilogue}>"
        for w in works
    ]
    warps = min(_most_warps(work, facts) for work in works)
    return product_kernel("matvec/matvec.cuh", warps, jobs)


def plans(work: Work, facts: Facts) -> Iterator[MatvecPlan]:
    # Larger clusters leave too many SMs idle.
    sizes = (1, 2) if work.columns > 1 and facts.room(2) else (1,)
    # Consumers, and blocks to an SM.
    most_warps = _most_warps(work, facts)
    blocks = [(8, 1), (12, 1), (16, 1)]
    if _may_take_turns(work, facts) or work.experts:
        blocks.insert(0, (8 if most_warps >= 20 else 4, 2))
    if facts.shared_bytes < 200 << 10:
        blocks += [(4, 1), (2, 1)]
    for splits, (consumers, resident) in itertools.product(sizes, blocks):
        if (consumers + _PRODUCERS) * resident > most_warps:
            continue
        # Whole waves of blocks, as few as leave room for each block's sums.
        wave, batches = facts.room(splits), _batches(work)
        fewest = ceil_div(work.strips * _sum_slot_bytes(work), _SUMS_BYTES)
        clusters = ceil_div(fewest * batches, wave) * wave // batches
        if not _takes_turns(
            work, facts, resident
        ):  # See hold_room in kernels_cu/pipeline/turns.cuh.
            clusters = min(clusters, work.strips // work.joined)
        if plan := _fit(work, facts, clusters, splits, consumers, resident):
            yield plan


def _most_warps(work: Work, facts: Facts) -> int:
    """On an SM. With 20, 16 and 12 warps, a thread has 96, 128 and 168 registers."""
    if facts.capability != 90 or has_heavy_fields(work.format):
        return 12
    if _rows(work) <= 8:
        return 20
    return 12 if work.joined > 1 and _has_float_zero(work.format) else 16


def _has_float_zero(format: Format) -> bool:
    """Whether the zero is a float, or has to be joined with an offset in one."""
    if format.offsets == NO_OFFSET:
        return isinstance(format.zeros, Floats | Stepped)
    return format.zeros != Fixed(0)


def _fit(
    work: Work, facts: Facts, clusters: int, splits: int, consumers: int, resident: int
) -> MatvecPlan | None:
    """The deepest rings that fit."""
    budget, columns = shared_budget(facts, resident), ceil_div(work.columns, splits)
    fewest_strips, strips = _shares(work, clusters)
    rounds = ceil_div(strips * columns, consumers)
    # The kernel needs a slot of x for each column of a round.
    fewest_x = columns if work.scatters else ceil_div(consumers, fewest_strips)

    most = min(rounds, budget // (consumers * tile_bytes(work.format)))
    for slots in range(most, min(rounds, 2) - 1, -1):
        x_slots = max(ceil_div(min(slots, _X_ROUNDS) * consumers, strips) + 1, fewest_x)
        plan = MatvecPlan(
            work, facts, clusters, splits, consumers, resident, slots, min(x_slots, columns)
        )
        spare = budget - plan._layout[0]
        if spare >= 0:
            # Every slot costs time to set up, and 32 are plenty.
            more = min(max(spare - 128, 0) // (_x_slot_bytes(work) + 16), max(32 - x_slots, 0))
            return replace(plan, x_slots=min(x_slots + more, columns))
    return None


def _may_take_turns(work: Work, facts: Facts) -> bool:
    """A routed kernel cannot fetch ahead. With act-order, a kernel in
    between breaks the chain, and many tokens of x leave too little of half an SM for the ring."""
    hindered = work.experts or work.reordered or (work.scatters and work.tokens > 4)
    return overlaps(facts) and not hindered


def _takes_turns(work: Work, facts: Facts, resident: int) -> bool:
    return resident > 1 and _may_take_turns(work, facts)


def _batches(work: Work) -> int:
    """With experts, each token is a batch of its own."""
    return work.tokens if work.experts else 1


def _shares(work: Work, clusters: int) -> tuple[int, int]:
    """The fewest and the most strips of a cluster that has any."""
    results = work.strips // work.joined
    return max(results // clusters, 1) * work.joined, ceil_div(results, clusters) * work.joined


def _bucket(work: Work) -> int:
    return next(bucket for bucket in _TOKEN_BUCKETS if bucket * _batches(work) >= work.tokens)


def _rows(work: Work) -> int:
    return _bucket(work) * terms(work.dtype)


def _folds(format: Format, rows: int) -> int:
    """See kernels_cu/matvec/tile.cuh. With few groups there is too little to save."""
    return max(8 // rows, 1) if format.tile_groups >= 8 else 1


def _x_slot_bytes(work: Work) -> int:
    return _rows(work) * 2 * TILE_K


def _sum_slot_bytes(work: Work) -> int:
    return 512 * ceil_div(_rows(work), 8)
