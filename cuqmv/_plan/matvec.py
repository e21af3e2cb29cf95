"""Plans for kernels_cu/matvec/matvec.cuh."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from cuqmv._arrays import DType, ceil_div, number
from cuqmv._formats.fields import TILE_K
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import matvec_costs, registers, traits
from cuqmv._plan.costs import COSTS, Costs, reading_time
from cuqmv._plan.shared_memory import (
    BARRIER_PAIR_BYTES,
    Pipeline,
    PipelineLayout,
    SharedMemory,
    shared_budget,
    sole_shared_bytes,
)
from cuqmv._plan.work import Work, XSource, log2, product_kernel, terms
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Int, Struct, constant, twin

_TOKEN_BUCKETS = (1, 2, 3, 4, 8, 16)
PRODUCERS = constant("kMatvecProducers", 2)
_SUMS_BYTES = 20 << 10  # More than this would crowd out the pipelines.
_X_ROUNDS = 3  # Loads of x queue behind the weights, so they too start this many rounds early.
_PLENTY_X_STAGES = 32  # Every stage costs time to set up.
_AMPLE_SHARED_BYTES = 200 << 10  # Cards with less than this try small blocks too.
_ODD_ONE_FACTOR = 2  # With this handicap, a plan without turns wins only by a wide margin.


@twin()
class MatvecSchedule(Struct):
    weights: PipelineLayout
    x: PipelineLayout
    reduction: PipelineLayout
    meeting: PipelineLayout
    source_at: Int
    zeros_at: Int
    sums_at: Int
    sums_end: Int
    cleared_at: Int
    blocks: Int
    clusters: Int
    share: Int
    clusters_with_one_more: Int
    split_bits: Int


class _Memory(NamedTuple):
    weights: Pipeline
    reduction: Pipeline
    x: Pipeline
    meeting: Pipeline
    source_at: int
    zeros_at: int
    sums_at: int
    size: int


@dataclass(frozen=True)
class MatvecPlan:
    work: Work = field(repr=False)
    facts: Facts = field(repr=False)
    clusters: int  # Each batch has this many.
    block_splits: int  # A cluster has this many blocks, which split K.
    consumers: int
    resident: int  # An SM holds this many blocks. With two, the second is for the next kernel.
    weight_stages: int
    x_stages: int

    @property
    def blocks(self) -> int:
        return _batches(self.work) * self.clusters * self.block_splits

    @property
    def takes_turns(self) -> bool:
        is_one_wave = not self.work.experts or self.blocks <= self.facts.processors
        return is_one_wave and _takes_turns(self.work, self.facts, self.resident)

    @cached_property
    def launch(self) -> Launch:
        # Two blocks of unequal sizes could leave a hole in shared memory that fits neither.
        shared = shared_budget(self.facts, self.resident) if self.takes_turns else self.memory.size
        if self.takes_turns and self.work.x_source is XSource.NORMED:
            # The norm's blocks stand on only some SMs, and no other may get two of this kernel's.
            shared = sole_shared_bytes(self.facts)
        return Launch(
            self.kernel([self.work]),
            blocks=self.blocks + self._spare_blocks,
            threads=32 * (self.consumers + PRODUCERS),
            shared_bytes=shared,
            pdl=self.facts.uses_pdl,
            cluster=self.block_splits,
            sole_shared_bytes=sole_shared_bytes(self.facts) if self.takes_turns else 0,
        )

    @property
    def schedule(self) -> MatvecSchedule:
        memory = self.memory
        share, with_one_more = divmod(self.work.strips // self.work.joined, self.clusters)
        return MatvecSchedule(
            weights=memory.weights.layout,
            x=memory.x.layout,
            reduction=memory.reduction.layout,
            meeting=memory.meeting.layout,
            source_at=memory.source_at,
            zeros_at=memory.zeros_at,
            sums_at=memory.sums_at,
            sums_end=memory.size,
            cleared_at=memory.x.start if _x_is_resident(self.work) else memory.zeros_at,
            blocks=self.blocks,
            clusters=self.clusters,
            share=share,
            clusters_with_one_more=with_one_more,
            split_bits=log2(self.block_splits),
        )

    @cached_property
    def memory(self) -> _Memory:
        work, shares = self.work, _shares(self.work, self.clusters)
        meetings = 1 if _x_is_resident(work) else 0
        memory = SharedMemory(self.weight_stages + self.x_stages + 1 + meetings)
        # A block finishes half of the results, from its own sums and those of its neighbour.
        results = ceil_div(shares[1] // work.joined, 2) * (self.block_splits - 1)
        sum_copies = max(ceil_div(self.consumers, strips) * strips for strips in shares)
        return _Memory(
            weights=memory.pipeline(self.weight_stages, self.consumers * tile_bytes(work.format)),
            reduction=memory.pipeline(1, 2 * results * work.joined * _strip_sums_bytes(work)),
            x=memory.pipeline(self.x_stages, x_stage_bytes(work)),
            meeting=memory.pipeline(meetings, 0),
            source_at=memory.take(norm_bytes(work, self.consumers)),
            zeros_at=memory.take(zeros_bytes(work)),
            sums_at=memory.take(sum_copies * _strip_sums_bytes(work)),
            size=memory.size,
        )

    def kernel(self, works: Sequence[Work]) -> Kernel:
        return kernel(works, self.facts)

    def divided(self, works: Sequence[Work]) -> "list[MatvecPlan | None]":
        """Plans with the same blocks for the segments of this work, which share its clusters in
        proportion to their bytes."""
        clusters = [1] * len(works)

        def load(i: int) -> tuple[bool, int]:
            strips = ceil_div(works[i].strips, clusters[i])
            return strips > 1, strips * tile_bytes(works[i].format)

        for _ in range(self.clusters - len(works)):
            clusters[max(range(len(works)), key=load)] += 1
        return [
            _fit(work, self.facts, count, self.block_splits, self.consumers, self.resident)
            for work, count in zip(works, clusters, strict=True)
        ]

    def with_tokens(self, tokens: int) -> "MatvecPlan":
        """A plan for fewer tokens that keeps the blocks and warps, and so the sums' order."""
        work = with_fewer_tokens(self.work, tokens)
        plan = _fit(
            work, self.facts, self.clusters, self.block_splits, self.consumers, self.resident
        )
        assert plan, "neither fewer rows nor more batches need more shared memory"
        return plan

    def norming_itself(self) -> "MatvecPlan | None":
        """A plan that gives the same bits with no kernel before it, if that is faster."""
        work = self.work._replace(x_source=XSource.PLAIN, norms=True)
        if self.work.x_source is not XSource.NORMED or not norms_itself(work):
            return None
        return _fit(
            work, self.facts, self.clusters, self.block_splits, self.consumers, self.resident
        )

    def cost(self, costs: Costs = COSTS) -> float:
        work, facts, rows = self.work, self.facts, count_rows(self.work)
        block = matvec_costs.Block(
            work.format,
            rows,
            strips=_shares(work, self.clusters)[1],
            k_tiles=ceil_div(work.k_tiles, self.block_splits),
            consumers=self.consumers,
            weight_stages=self.weight_stages,
            x_stages=self.x_stages,
            x_stage_bytes=x_stage_bytes(work),
            is_split=self.block_splits > 1,
            is_routed=work.experts > 0,
            x_is_resident=_x_is_resident(work),
            uses_pdl=facts.uses_pdl,
            takes_turns=self.takes_turns,
        )
        waves = ceil_div(self.blocks, facts.processors)
        reading = reading_time(_batches(work) * work.matrix_bytes / waves, facts)
        waiting, working = matvec_costs.times(block, reading, costs)
        if self.resident > 1 and not self.takes_turns:  # Two waves then run at once.
            paired = costs.few_rows.paired_share * waves * working
            return ceil_div(waves, self.resident) * waiting + paired
        return waves * (waiting + working)

    @property
    def handicap(self) -> float:
        """A factor on the cost of a plan that could take turns but does not. Such a kernel frees
        its SMs one by one, so the first free SMs each get two blocks of a next kernel that takes
        turns."""
        could = _may_take_turns(self.work, self.facts) and count_rows(self.work) <= 8
        # Such formats gain more from a whole SM.
        could &= not traits.is_slow_to_decode(self.work.format)
        return _ODD_ONE_FACTOR if could and not self.takes_turns else 1

    @property
    def _spare_blocks(self) -> int:
        """Idle blocks that occupy the SMs which the batches leave over: see hold_room."""
        if not (self.work.experts and self.facts.uses_pdl):
            return 0
        return max(self.facts.room(self.block_splits) * self.block_splits - self.blocks, 0)


def most_tokens(dtype: DType) -> int:
    return _TOKEN_BUCKETS[-1] // terms(dtype)


def most_normed_tokens(work: Work) -> int:
    """With more, a kernel that norms each token once is faster than every block norming them all.
    An act-order weight would need a second such kernel."""
    return 4 if _scatters(work) else 2


def with_fewer_tokens(work: Work, tokens: int) -> Work:
    """Its tiles give the same bits, as they do with any number of folds above one."""
    return work._replace(tokens=tokens, folds=1 if _folds(work) == 1 else None)


def norms_itself(work: Work) -> bool:
    """See kRagged in kernels_cu/product/norm.cuh for the limit on K."""
    is_whole = work.k % 8 == 0 or _scatters(work)
    return is_whole and (work.experts > 0 or work.tokens <= most_normed_tokens(work))


def cuda_tile(work: Work, segments: int, is_tight: bool = False) -> str:
    tokens = f"{_fewest_tokens(work)}, {_bucket(work)}"
    invariant = ", true" if work.is_invariant and not work.experts and _folds(work) > 1 else ""
    rows = f"MatvecRows<{number(work.dtype)}, {tokens}, {_folds(work)}{invariant}>"
    if work.format.is_float:
        return f"FloatTile<{work.format.cuda}, {rows}>"
    is_tight |= traits.is_tight(work, count_rows(work), _folds(work), segments)
    return f"MatvecTile<{work.format.cuda}, {rows}, {str(is_tight).lower()}>"


def kernel(works: Sequence[Work], facts: Facts) -> Kernel:
    def job(work: Work) -> str:
        tile = cuda_tile(work, len(works))
        source = "XScattered" if _scatters(work) else "XCopied"
        if work.defers_factors:
            source = "XDeferred"
        elif work.norms:
            source = f"XNormed<{str(_scatters(work)).lower()}>"
        return f"Matvec<{tile}, {source}, {work.cuda_routing_and_store}, {facts.card}>"

    mixed = len(works) > 1
    warps = min(
        registers.matvec_warps(w._replace(mixed=mixed), count_rows(w), facts) for w in works
    )
    return product_kernel("matvec/matvec.cuh", warps, map(job, works))


def plans(work: Work, facts: Facts) -> list[MatvecPlan]:
    # Each candidate is (consumer warps, blocks on an SM).
    blocks, small = [(8, 1), (12, 1), (16, 1)], [(4, 1), (2, 1)]
    if _may_take_turns(work, facts) or work.experts:
        has_room = (
            registers.matvec_warps(work, count_rows(work), facts) >= 20 and not work.format.is_float
        )
        blocks.insert(0, (8 if has_room else 4, 2))
    if facts.shared_bytes < _AMPLE_SHARED_BYTES:
        blocks += small
    found = list(_plans(work, facts, blocks))
    # With the largest tiles and many rows, only small blocks fit. A plan that keeps all of x in
    # shared memory needs no such fallback, since a kernel before it can prepare x instead.
    return found if found or _x_is_resident(work) else list(_plans(work, facts, [*small, (1, 1)]))


def _plans(work: Work, facts: Facts, blocks: Iterable[tuple[int, int]]) -> Iterator[MatvecPlan]:
    # Larger clusters leave too many SMs idle.
    sizes = (1, 2) if work.k_tiles > 1 and facts.room(2) else (1,)
    for splits, (consumers, resident) in itertools.product(sizes, blocks):
        if (consumers + PRODUCERS) * resident > registers.matvec_warps(
            work, count_rows(work), facts
        ):
            continue
        # The blocks form the fewest whole waves that leave room for each block's sums.
        wave, batches = facts.room(splits), _batches(work)
        fewest = ceil_div(work.strips * _strip_sums_bytes(work), _SUMS_BYTES)
        if fewest > wave and not work.experts:  # The kernel's own blocks then share the SMs.
            wave *= resident
        clusters = ceil_div(fewest * batches, wave) * wave // batches
        # A kernel that takes turns must have a block on every SM, even an idle one: see hold_room.
        # Experts get theirs from _spare_blocks.
        if work.experts or not _takes_turns(work, facts, resident):
            clusters = min(clusters, work.strips // work.joined)
        if plan := _fit(work, facts, clusters, splits, consumers, resident):
            yield plan


def _fit(
    work: Work, facts: Facts, clusters: int, splits: int, consumers: int, resident: int
) -> MatvecPlan | None:
    """The plan with the deepest pipelines that fit, or None."""
    budget, k_tiles = shared_budget(facts, resident), ceil_div(work.k_tiles, splits)
    fewest_strips, strips = _shares(work, clusters)
    rounds = ceil_div(strips * k_tiles, consumers)
    # The kernel needs a stage of x for each k tile of a round.
    fewest_x = k_tiles if _x_is_resident(work) else ceil_div(consumers, fewest_strips)

    most = min(rounds, budget // (consumers * tile_bytes(work.format)))
    for stages in range(most, min(rounds, 2) - 1, -1):
        x_stages = max(ceil_div(min(stages, _X_ROUNDS) * consumers, strips) + 1, fewest_x)
        plan = MatvecPlan(
            work, facts, clusters, splits, consumers, resident, stages, min(x_stages, k_tiles)
        )
        if (spare := budget - plan.memory.size) >= 0:
            # 128 bytes are held back, since more barriers can move the aligned stages that far.
            more = max(spare - 128, 0) // (x_stage_bytes(work) + BARRIER_PAIR_BYTES)
            more = min(more, max(_PLENTY_X_STAGES - x_stages, 0))
            return replace(plan, x_stages=min(x_stages + more, k_tiles))
    return None


def _scatters(work: Work) -> bool:
    return work.x_source is XSource.SCATTERED


def _x_is_resident(work: Work) -> bool:
    return work.norms or _scatters(work)


def _may_take_turns(work: Work, facts: Facts) -> bool:
    """See kernels_cu/pipeline/turns.cuh."""
    if work.x_source is XSource.PREPARED:  # The kernel that prepares x takes no turn.
        return False
    if (
        _x_is_resident(work) and count_rows(work) > 4
    ):  # All of x would leave too little of half an SM.
        return False
    return facts.uses_pdl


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


def _fewest_tokens(work: Work) -> int:
    """The fewest tokens that this work's kernel has to serve."""
    below = [bucket for bucket in _TOKEN_BUCKETS if bucket < _bucket(work)]
    return max(below, default=0) + 1


def count_rows(work: Work) -> int:
    return _bucket(work) * work.terms


def _folds(work: Work) -> int:
    """See kernels_cu/matvec/rows.cuh. With few groups there is too little to save."""
    if traits.has_stepped_tile(work.format) and count_rows(work) > 2:
        return work.folds or 1
    return work.folds or (max(8 // count_rows(work), 1) if work.format.tile_groups >= 8 else 1)


def x_stage_bytes(work: Work) -> int:
    return count_rows(work) * 2 * TILE_K


def zeros_bytes(work: Work) -> int:
    return x_stage_bytes(work) if _folds(work) > 1 else 0


def norm_bytes(work: Work, consumers: int) -> int:
    """A norm keeps its factors, and each warp's squares."""
    return 4 * (1 + consumers) * _bucket(work) if work.norms or work.defers_factors else 0


def _strip_sums_bytes(work: Work) -> int:
    return 512 * ceil_div(count_rows(work), 8)
