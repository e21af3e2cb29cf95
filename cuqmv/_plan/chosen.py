"""Plans for a layer of experts with few tokens: see kernels_cu/matvec/chosen.cuh."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from statistics import fmean
from typing import ClassVar, NamedTuple, Self

from cuqmv._arrays import ceil_div, number
from cuqmv._formats.fields import TILE_K
from cuqmv._formats.format import STRIP_CHANNELS
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import matvec, registers
from cuqmv._plan.costs import COSTS, reading_time
from cuqmv._plan.divisor import Divisor, divisor
from cuqmv._plan.matvec_costs import decoding_share
from cuqmv._plan.shared_memory import PipelineLayout, SharedMemory, shared_budget, sole_shared_bytes
from cuqmv._plan.work import Store, Work, log2, product_kernel
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Launch
from cuqmv._runtime.structs import Int, Struct, constant, twin

MOST_ROWS = 8
_MOST_CHOICES = constant("kMostChoices", 32)
_MOST_HIDDEN_ROWS = constant("kMostChosenRows", 128)
_CHOOSERS_BYTES = constant("sizeof(Choosers)", 8)
_SLOT_BYTES = constant("sizeof(Slot)", 16)
_TASK_BYTES, _USE_BYTES = constant("sizeof(DownTask)", 8), constant("sizeof(TaskUse)", 4)
_FRAGMENT_BYTES = constant("sizeof(SumFragment)", 16)

# Each is (consumer warps, blocks on an SM).
_BLOCKS = (8, 2), (6, 2), (4, 2), (16, 1), (12, 1), (8, 1), (4, 1), (2, 1)
_MOST_STAGES, _MOST_X_STAGES, _MOST_PIECES = 12, 8, 8
_X_BYTES = 24 << 10  # Down gets more than two stages of x only if they fit into this.
_IN_FLIGHT_NS = 1400  # The loads in flight cover this much of the memory's time.

# These times are an H100's.
_REFILL_NS = 1500  # From a stage's release until it is full again.
_SPLIT_NS = 300  # The two blocks of a cluster take this long to add up their sums.
_WHOLE_SM_NS = 3500  # A block that leaves no room for another costs this much lost overlap.


@twin()
class ChosenSchedule(Struct):
    weights: PipelineLayout
    x: PipelineLayout
    sums: PipelineLayout
    meeting: PipelineLayout
    listing: PipelineLayout
    source_at: Int
    slots_at: Int
    tasks_at: Int
    choosers_at: Int
    zeros_at: Int
    cleared_at: Int
    end: Int
    blocks: Int
    strips: Int
    pieces: Divisor
    choices: Divisor
    rounds_in_flight: Int
    split_bits: Int


class _Buffers(NamedTuple):
    """What the two kernels lay out differently. A pipeline is its stages, and the bytes of each."""

    x: tuple[int, int]
    sums: tuple[int, int]
    source_bytes: int
    task_bytes: int = 0
    meeting_bytes: int = 0


@dataclass(frozen=True)
class ChosenPlan(ABC):
    ROUND_NS: ClassVar[float]  # The fixed part of a round.

    work: Work = field(repr=False)  # Its tokens are those of x, and it has no experts.
    facts: Facts = field(repr=False)
    experts: int
    choices: int
    consumers: int
    resident: int  # An SM holds this many blocks. With two, the second is for the next kernel.
    pieces: int
    splits: int = 1  # A cluster has this many blocks, which split K.
    stages: int = 0  # The pipeline of weights has this many.

    @property
    def rows(self) -> int:
        """Those of the hidden values. There are at most as many slots."""
        return self.work.tokens * self.choices

    @property
    def takes_turns(self) -> bool:
        return self.resident > 1

    @cached_property
    def launch(self) -> Launch:
        is_tight = matvec.count_rows(self.work) == MOST_ROWS  # Or these kernels would spill.
        header, job = self._job(matvec.cuda_tile(self.work, 1, is_tight))
        return Launch(
            product_kernel(header, _most_warps(self.work, self.facts), [job]),
            blocks=self._clusters * self.splits,
            threads=32 * (self.consumers + matvec.PRODUCERS),
            # Two blocks of unequal sizes could leave a hole in shared memory that fits neither.
            shared_bytes=shared_budget(self.facts, self.resident),
            pdl=self.facts.uses_pdl,
            cluster=self.splits,
            sole_shared_bytes=sole_shared_bytes(self.facts) if self.takes_turns else 0,
        )

    @cached_property
    def schedule(self) -> ChosenSchedule:
        work, own = self.work, self._buffers()
        memory = SharedMemory(self.stages + own.x[0] + own.sums[0] + 2)
        schedule = ChosenSchedule(
            weights=memory.pipeline(self.stages, self._stage_bytes).layout,
            meeting=memory.pipeline(1, own.meeting_bytes).layout,
            listing=memory.pipeline(1, 0).layout,
            slots_at=memory.take((1 + self.rows) * _SLOT_BYTES),
            tasks_at=memory.take(own.task_bytes),
            x=memory.pipeline(*own.x).layout,
            zeros_at=memory.take(matvec.zeros_bytes(work)),
            source_at=memory.take(own.source_bytes),
            choosers_at=memory.take(self.experts * _CHOOSERS_BYTES),
            sums=memory.pipeline(*own.sums).layout,
            end=memory.take(0),
            blocks=self._clusters * self.splits,
            strips=work.strips // work.joined,
            pieces=divisor(self.pieces),
            choices=divisor(self.choices),
            rounds_in_flight=self._rounds_in_flight,
            split_bits=log2(self.splits),
        )
        schedule.cleared_at = schedule.x.start if work.norms else schedule.zeros_at
        return schedule

    def deepest(self) -> Self | None:
        """This plan with as many stages as fit, if there are two."""
        spare = shared_budget(self.facts, self.resident)
        spare -= replace(self, stages=_MOST_STAGES).schedule.end
        stages = min(_MOST_STAGES + spare // self._stage_bytes, _MOST_STAGES)
        return replace(self, stages=stages) if stages > 1 else None

    def with_tokens(self, tokens: int) -> Self:
        """A plan for fewer tokens that keeps the pieces, and so the order of the sums."""
        plan = replace(self, work=matvec.with_fewer_tokens(self.work, tokens)).deepest()
        assert plan, "fewer rows need no more shared memory"
        return plan

    def cost(self) -> float:
        """The time for each slot, as a mean over likely numbers of slots."""
        likely = self.experts * (1 - max(1 - self.choices / self.experts, 0) ** self.work.tokens)
        counts = [max(math.floor(0.9 * likely), 1), math.ceil(likely)]
        if self.work.is_invariant:  # Most such calls have one token.
            counts += [min(self.choices, self.experts)] * 2
        return fmean(self._time(slots) / slots for slots in counts)

    def _time(self, slots: int) -> float:
        c = COSTS.few_rows
        tile = c.grouped_tile_ns * decoding_share(self.work.format, c)
        # The busiest of an SM's four schedulers sets the pace.
        round_ns = self.ROUND_NS + (2 + 4 * ceil_div(self.consumers, 4)) * tile
        multiplying = self._rounds(slots) * max(round_ns, (_REFILL_NS + round_ns) / self.stages)
        reading = reading_time(slots * self.work.matrix_bytes, self.facts)
        first_x = self._buffers().x[1] / c.sm_bytes_per_ns
        lost = _WHOLE_SM_NS if self.facts.uses_pdl and not self.takes_turns else 0
        return max(multiplying, reading) + first_x + lost + _SPLIT_NS * (self.splits - 1)

    @property
    def _clusters(self) -> int:
        return self.facts.room(self.splits)

    @property
    def _stage_bytes(self) -> int:
        return ceil_div(self.consumers * tile_bytes(self.work.format), 128) * 128

    @property
    def _rounds_in_flight(self) -> int:
        size = _IN_FLIGHT_NS * self.facts.peak_bytes_per_ns / self.facts.processors
        return min(max(round(size / self._stage_bytes), 2), self.stages)

    @property
    def _piece_tiles(self) -> int:
        return ceil_div(self.work.k_tiles, self.pieces * self.splits)

    @abstractmethod
    def _job(self, tile: str) -> tuple[str, str]:
        """The kernel's header, and its job."""

    @abstractmethod
    def _buffers(self) -> _Buffers: ...

    @abstractmethod
    def _rounds(self, slots: int) -> int:
        """Those of the busiest block."""


class GateUpPlan(ChosenPlan):
    ROUND_NS = 80

    def _job(self, tile: str) -> tuple[str, str]:
        source = "XNormed<false>" if self.work.norms else "XWhole"
        job = f"ChosenGateUp<{tile}, {source}, {number(self.work.dtype)}, {self.facts.card}>"
        return "matvec/chosen_gate_up.cuh", job

    def _buffers(self) -> _Buffers:
        return _Buffers(
            x=(self.work.k_tiles, matvec.x_stage_bytes(self.work)),
            sums=(2, 32 * self.consumers * _FRAGMENT_BYTES),
            source_bytes=matvec.norm_bytes(self.work, self.consumers),
        )

    def _rounds(self, slots: int) -> int:
        return ceil_div(slots * self.work.strips // 2, self.facts.processors) * self._piece_tiles


@dataclass(frozen=True)
class DownPlan(ChosenPlan):
    ROUND_NS = 200

    x_room: int = 0  # The bytes of the pipeline of x, which fewer tokens cut into more stages.

    def _job(self, tile: str) -> tuple[str, str]:
        result = number(self.work.result or self.work.dtype)
        return "matvec/chosen_down.cuh", f"ChosenDown<{tile}, {result}, {self.facts.card}>"

    def _buffers(self) -> _Buffers:
        work, padded_rows = self.work, self.work.tokens * ceil_div(self.choices, 4) * 4
        x_bytes = _down_x_bytes(work, self.choices, self.pieces)
        outputs = self._slot_tasks // self.pieces * work.tokens * STRIP_CHANNELS
        return _Buffers(
            x=(min(self.x_room // x_bytes, self._piece_tiles, _MOST_X_STAGES), x_bytes),
            sums=(1, self._slot_tasks * padded_rows * 4 * STRIP_CHANNELS),
            source_bytes=8 * padded_rows,
            task_bytes=self.rows * self._slot_tasks * (_TASK_BYTES + work.tokens * _USE_BYTES),
            meeting_bytes=(self.splits - 1) * outputs * _FRAGMENT_BYTES,
        )

    def _rounds(self, slots: int) -> int:
        return ceil_div(slots * self._slot_tasks, self.consumers) * self._piece_tiles

    @property
    def _slot_tasks(self) -> int:
        """The busiest block has so many tasks for each slot."""
        return ceil_div(self.work.strips, self._clusters) * self.pieces


@lru_cache(maxsize=1024)
def choose(work: Work, experts: int, choices: int, facts: Facts) -> ChosenPlan | None:
    """The plan for gate and up if the store is gated, and else for down, or None if none fits."""
    if work.tokens * work.terms > MOST_ROWS:
        return None
    if choices > _MOST_CHOICES or work.tokens * choices > _MOST_HIDDEN_ROWS:
        return None
    if work.norms and work.k % 8:  # XNormed takes only rows of whole pieces.
        return None
    fitting = filter(None, (plan.deepest() for plan in _plans(work, experts, choices, facts)))
    ranked = sorted(fitting, key=ChosenPlan.cost)
    return ranked[min(facts.override.rank, len(ranked) - 1)] if ranked else None


def _plans(work: Work, experts: int, choices: int, facts: Facts) -> Iterator[ChosenPlan]:
    for consumers, resident in _BLOCKS:
        warps = (consumers + matvec.PRODUCERS) * resident
        if warps > _most_warps(work, facts) or (resident > 1 and not facts.uses_pdl):
            continue
        common = work, facts, experts, choices, consumers, resident
        if work.store is Store.GATED:
            yield GateUpPlan(*common, pieces=consumers // 2)
            continue
        for pieces, splits in itertools.product(range(1, _MOST_PIECES + 1), (1, 2)):
            if pieces * splits <= work.k_tiles and facts.room(splits):
                size = _down_x_bytes(work, choices, pieces)
                yield DownPlan(*common, pieces, splits, x_room=max(_X_BYTES // size, 2) * size)


def _down_x_bytes(work: Work, choices: int, pieces: int) -> int:
    return pieces * choices * work.tokens * work.terms * 2 * TILE_K


def _most_warps(work: Work, facts: Facts) -> int:
    return registers.matvec_warps(work, matvec.count_rows(work), facts)
