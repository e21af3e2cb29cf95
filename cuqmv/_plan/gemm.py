"""Plans for kernels_cu/gemm/gemm.cuh."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from cuqmv._arrays import ceil_div
from cuqmv._formats.fields import TILE_K
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import traits
from cuqmv._plan.costs import COSTS, Costs, GemmCosts, at_once, reading_time
from cuqmv._plan.divisor import Divisor, divisor
from cuqmv._plan.gemm_kernels import (
    Tiling,
    adding_kernel,
    all_tilings,
    can_share_kernel,
    is_bare,
    is_factored,
    kernel,
    may_leave_sums,
    may_split,
    most_warps,
    uses_wgmma,
    x_by_tma,
)
from cuqmv._plan.shared_memory import Pipeline, PipelineLayout, SharedMemory
from cuqmv._plan.work import Work, log2
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Int, Struct, constant, twin

X_ROW_BYTES = constant("kXRowBytes", 128)  # A row of x takes this much of a stage.
_PRODUCERS = constant("kGemmProducers", 4)
_PIECE_ROWS = 8 * constant("kPieceN8s", 4)
_PIECE_BYTES = 64 * _PIECE_ROWS  # A piece is _PIECE_ROWS rows of one strip's sums.
_ADDING_WARPS = constant("kAddingWarps", 4)

# The pipeline depths to try, as (stages of weights, stages of x), the best first. A stage of
# weights covers as much of K as four stages of x.
_DEPTHS = [(8, 32), (6, 24), (8, 16), (6, 16), (4, 16), (3, 12), (4, 8), (3, 8), (2, 8)]
_DEPTHS += [(4, 4), (3, 4), (2, 4)]


@twin()
class GemmSchedule(Struct):
    weights: PipelineLayout
    x: PipelineLayout
    reduction: PipelineLayout
    blocks: Int
    clusters: Int
    strips: Int
    strip_tiles: Int
    token_tiles: Int
    whole_tiles: Int
    tiles: Int
    slices: Int
    slice_strips: Int
    tile_tokens: Int
    block_splits: Divisor
    warp_split_bits: Int
    split_warps: Divisor
    share: Divisor
    reads_once: Int
    run: Int
    k_tiles: Divisor


class OutputTiles(NamedTuple):
    """The output tiles of a short last wave are cut into slices, so that more SMs share them."""

    whole: int
    total: int
    slices: int
    slice_strips: int


class _Memory(NamedTuple):
    x: Pipeline
    weights: Pipeline
    reduction: Pipeline
    size: int


@dataclass(frozen=True)
class GemmPlan:
    work: Work = field(repr=False)
    facts: Facts = field(repr=False)
    tiling: Tiling
    consumers: int
    warp_splits: int  # This many warps split the K of a strip.
    block_splits: int  # This many blocks split the K of an output tile.
    weight_stages: int
    x_stages: int

    handicap = 1.0  # cost() already includes a GEMM's delay to the next kernel.

    @property
    def block_strips(self) -> int:
        return self.consumers // self.warp_splits * self.tiling.warp_strips

    @property
    def streams(self) -> bool:
        return self.tiling.streams

    @property
    def splits(self) -> tuple[int, ...]:
        """All that decides the order of the sums."""
        return self.warp_splits, self.block_splits, self.block_strips if self.streams else 0

    @property
    def run(self) -> int:
        """The k tiles of each block with stream-K, or else 0."""
        return ceil_div(self.strip_tiles * self.work.k_tiles, self._room) if self.streams else 0

    @property
    def strip_tiles(self) -> int:
        return ceil_div(self.work.strips, self.block_strips)

    @property
    def token_tiles(self) -> int:
        if self.work.experts:
            return self.work.most_batches
        return ceil_div(self.work.tokens, self.tiling.rows // self.work.terms)

    @property
    def tile_tokens(self) -> int:
        return self.work.batch_tokens or ceil_div(self.work.tokens, self.token_tiles)

    @property
    def box_rows(self) -> int:
        """The rows of x that TMA brings at once, or 0 if threads copy them."""
        return self.tile_tokens * self.work.terms if x_by_tma(self.work, self.facts) else 0

    @cached_property
    def output_tiles(self) -> OutputTiles:
        count, warpgroups = self.strip_tiles * self.token_tiles, self.consumers // 4
        last_wave = count % self._room
        if self._sources > 1 or self.streams or self.work.experts or not 0 < last_wave < count:
            return OutputTiles(count, count, 1, self.block_strips)
        slice_warpgroups = ceil_div(warpgroups, self._room // last_wave)
        slices = ceil_div(warpgroups, slice_warpgroups)
        slice_strips = self.block_strips // warpgroups * slice_warpgroups
        return OutputTiles(
            count - last_wave, count + last_wave * (slices - 1), slices, slice_strips
        )

    @cached_property
    def launch(self) -> Launch:
        tiles = self.output_tiles.total
        clusters = tiles if self._sources > 1 else min(tiles, self._room)
        if self.streams:
            clusters = ceil_div(tiles * self.work.k_tiles, self.run)
        return Launch(
            self.kernel([self.work]),
            blocks=clusters * self.block_splits,
            threads=32 * (self.consumers + _PRODUCERS),
            shared_bytes=self.memory.size,
            pdl=self.facts.uses_pdl,
            cluster=1 if self.leaves_sums else self.block_splits,
        )

    @property
    def leaves_sums(self) -> bool:
        """Whether split-K goes through scratch memory: see kernels_cu/gemm/partial_sums.cuh."""
        return self.block_splits > 1 and may_leave_sums(self.work, self.facts)

    @property
    def strip_pieces(self) -> int:
        return self.tiling.rows // _PIECE_ROWS

    @property
    def partial_bytes(self) -> int:
        return self.block_splits * self._pieces * _PIECE_BYTES if self.leaves_sums else 0

    @property
    def handed_bytes(self) -> int:
        return self.launch.blocks * self.block_strips * self.strip_pieces * _PIECE_BYTES

    @property
    def adding_launch(self) -> Launch:
        blocks = ceil_div(self._pieces, _ADDING_WARPS)
        return Launch(adding_kernel(self.work), blocks, 32 * _ADDING_WARPS)

    @property
    def schedule(self) -> GemmSchedule:
        return GemmSchedule(
            weights=self.memory.weights.layout,
            x=self.memory.x.layout,
            reduction=self.memory.reduction.layout,
            blocks=self.launch.blocks,
            clusters=self.launch.blocks // self.block_splits,
            strips=self.work.strips,
            strip_tiles=self.strip_tiles,
            token_tiles=self.token_tiles,
            whole_tiles=self.output_tiles.whole,
            tiles=self.output_tiles.total,
            slices=self.output_tiles.slices,
            slice_strips=self.output_tiles.slice_strips,
            tile_tokens=self.tile_tokens,
            block_splits=divisor(self.block_splits),
            warp_split_bits=log2(self.warp_splits),
            split_warps=divisor(self.consumers // self.warp_splits),
            share=divisor(self._share),
            reads_once=self._expected_token_tiles < 1.5 * self._matrices,
            run=self.run,
            k_tiles=divisor(self.work.k_tiles),
        )

    @cached_property
    def memory(self) -> _Memory:
        memory = SharedMemory(self.weight_stages + self.x_stages + 1)
        x = memory.pipeline(self.x_stages, X_ROW_BYTES * self.tiling.rows, alignment=1024)
        stage_bytes = self.block_strips * tile_bytes(self.work.format)
        weights = memory.pipeline(self.weight_stages, stage_bytes)
        memory.start_again()
        reduction = memory.pipeline(1, self._share * self._sources * _PIECE_BYTES)
        return _Memory(x, weights, reduction, memory.size)

    def kernel(self, works: Sequence[Work]) -> Kernel:
        return kernel(works, self.tiling, self.facts)

    def divided(self, works: Sequence[Work]) -> "list[GemmPlan | None]":
        """Plans with the same blocks for the segments of this work."""
        if not can_share_kernel(works, self.facts):
            return [None] * len(works)
        block = self.consumers, self.warp_splits, self.block_splits
        return [_fit(work, self.facts, self.tiling, *block) for work in works]

    def cost(self, costs: Costs = COSTS) -> float:
        work, c = self.work, costs.gemm
        tiles = self.strip_tiles * math.ceil(self._expected_token_tiles)
        # Fewer warps are less efficient, so a slice does not save all of its share.
        saved = c.slice_saving * (1 - self.output_tiles.slice_strips / self.block_strips)
        waves = ceil_div(tiles, self._room) - saved
        k_tiles = ceil_div(work.k_tiles, self.block_splits)
        if self.streams:
            tiles, waves, k_tiles = self.launch.blocks, 1, self.run
        steps = ceil_div(k_tiles, self.warp_splits)

        multiplying = self.block_strips * self.warp_splits * steps * self._weight_tile_time(c)
        x_bytes = 2 * TILE_K * self.tile_tokens * work.terms
        fetched = k_tiles * (self.block_strips * tile_bytes(work.format) + x_bytes)
        reading = reading_time(self._matrices * work.matrix_bytes, self.facts) / waves
        busy = at_once(multiplying, fetched / self._bytes_per_ns(tiles, c), reading)
        busy += c.k_tile_ns * k_tiles
        if self.weight_stages == self.warp_splits:  # A warp waits while its only stage is refilled.
            busy += c.refill_ns * (steps - 1)
        starting = c.new_block_ns * (waves - 1) if self._sources > 1 else 0
        return waves * (busy + self._finishing_time(c)) + starting + self._handover_time(tiles, c)

    def _weight_tile_time(self, c: GemmCosts) -> float:
        """An SM's time for one tile. While wgmma runs, other instructions go at half speed."""
        work, rows, warp_strips = self.work, self._used_rows, self.tiling.warp_strips
        instructions = traits.dequantizing_instructions(work, c)
        latency = c.half_speed_warps_squared
        if is_factored(work, self.tiling):
            instructions = traits.factored_instructions(work, rows, c)
        if is_bare(work, self.tiling, self.facts):
            instructions, latency = traits.bare_instructions(work, rows, c), c.bare_warps_squared
        slowdown = (1 + latency / self.consumers**2) * (c.routed_share if work.experts else 1)
        dequantizing = c.instruction_ns * instructions * slowdown
        if uses_wgmma(work, self.facts):
            rows *= work.terms  # Each term of the weights takes a wgmma of its own.
            return max(c.wgmma_row_ns * rows, dequantizing + c.wgmma_stolen_row_ns * rows)
        return dequantizing + (c.mma_row_ns + c.mma_load_row_ns / warp_strips) * rows * work.terms

    def _bytes_per_ns(self, tiles: int, c: GemmCosts) -> float:
        """The bandwidth into one SM. cp.async has a limit for each SM, whereas with TMA the busy
        SMs share the bandwidth of L2."""
        if not self.facts.is_hopper_or_later:
            return c.cp_async_bytes_per_ns
        busy_processors = min(tiles, self._room) * self.block_splits
        return c.tma_bytes_per_ns * self.facts.processors / busy_processors

    def _finishing_time(self, c: GemmCosts) -> float:
        """What an output tile costs besides its main loop."""
        results = self.block_strips * self._used_rows
        if self.leaves_sums:
            return c.adding_ns + c.partial_ns * results
        if self.streams:
            stored = self.run / self.work.k_tiles
            return c.stream_k_ns + results * (c.store_ns * stored + c.handed_ns)
        if not self._share:
            return c.store_ns * results
        each = c.reduced_ns - c.local_saving_ns / self.block_splits
        time = c.reduction_ns + results * self.warp_splits * each
        return time if self.facts.uses_pdl else time + c.cluster_block_ns * (self.block_splits - 1)

    def _handover_time(self, tiles: int, c: GemmCosts) -> float:
        """The delay to a similar next kernel, whose blocks start early only on SMs that are
        free."""
        late = min(2 - self._room / tiles, 1)
        return c.handover_ns + c.late_ns * late if self.facts.uses_pdl and late > 0 else 0

    @property
    def _expected_token_tiles(self) -> float:
        return self.work.expected_batches if self.work.experts else self.token_tiles

    @property
    def _matrices(self) -> float:
        return self.work.expected_experts if self.work.experts else 1

    @property
    def _used_rows(self) -> float:
        """The mean rows of the main loop. An expert's short batch takes a smaller loop, and the
        loops' sizes are mostly 16 rows apart."""
        if not self.work.experts:
            return self.tiling.rows
        mean = self.work.tokens * self.work.terms / self.work.expected_batches
        rows = max(mean + 8, 16 if self.tiling.rows <= 64 else 32)
        return min(rows if rows <= 64 else max(rows, self.tiling.rows - 16), self.tiling.rows)

    @property
    def _room(self) -> int:
        return _room(self.work, self.facts, self.block_splits)

    @property
    def _pieces(self) -> int:
        return self.token_tiles * self.work.strips * self.strip_pieces

    @property
    def _sources(self) -> int:
        """The number of partial sums that make one result."""
        return self.block_splits * self.warp_splits

    @property
    def _share(self) -> int:
        """The pieces in each block's reduction, or 0 if there is no reduction."""
        if self._sources == 1 or self.leaves_sums:
            return 0
        return ceil_div(self.block_strips * self.strip_pieces, self.block_splits)


def tilings(work: Work, facts: Facts) -> list[Tiling]:
    """The tilings worth considering for this many tokens or fewer."""
    fitting = all_tilings(work, facts)
    if work.experts:  # The smallest block must have room for its stages.
        block = min(_blocks(work, facts))
        fitting = [t for t in fitting if may_split(work, t) or _fit(work, facts, t, *block, 1)]
    if work.batch_tokens:
        return [t for t in fitting if t.rows == work.batch_tokens * work.terms]
    return [t for t in fitting if t.rows < work.tokens * work.terms + _PIECE_ROWS]


def _blocks(work: Work, facts: Facts) -> list[tuple[int, int]]:
    """The blocks to try, as (consumer warps, warps that split the K of a strip)."""
    if uses_wgmma(work, facts):
        return [(8, 1), (8, 2), (12, 1), (16, 1), (16, 2), (16, 4)]
    return [(8, 1), (4, 1)]


def plans(work: Work, facts: Facts) -> list[GemmPlan]:
    return [p for p in _plans(work, facts) if not work.bound or p.splits == work.bound.splits]


def _plans(work: Work, facts: Facts) -> Iterator[GemmPlan]:
    blocks = _blocks(work, facts)
    sizes = [size for size in range(1, min(work.k_tiles, 8) + 1) if _room(work, facts, size)]
    for tiling, (consumers, warp_splits) in itertools.product(tilings(work, facts), blocks):
        if consumers + _PRODUCERS > most_warps(work, tiling, facts):
            continue
        for size in sizes:
            if warp_splits * size > 1 and not may_split(work, tiling):
                break
            if plan := _fit(work, facts, tiling, consumers, warp_splits, size):
                if not plan.streams or _can_stream(plan):
                    yield plan
                if (
                    not work.bound
                    and plan.strip_tiles * plan.token_tiles * size > 2 * facts.processors
                ):
                    break  # There is already work enough for every SM.


def _can_stream(plan: GemmPlan) -> bool:
    """With fewer output tiles than SMs, split-K within a cluster is faster."""
    waves, rest = divmod(plan.strip_tiles, plan.facts.processors)
    return plan.token_tiles == 1 and waves > 0 and rest > 0


def _fit(
    work: Work, facts: Facts, tiling: Tiling, consumers: int, warp_splits: int, block_splits: int
) -> GemmPlan | None:
    block = consumers, warp_splits, block_splits
    depth = _deepest(work._replace(tokens=0, strips=0, k=0), facts, tiling, *block)
    return depth and GemmPlan(work, facts, tiling, *block, *depth)


@cache
def _deepest(
    work: Work, facts: Facts, tiling: Tiling, consumers: int, warp_splits: int, block_splits: int
) -> tuple[int, int] | None:
    """The deepest pipelines that fit, and whose k tiles divide evenly among split-K's warps."""
    depths = [(w, x) for w, x in _DEPTHS if w % warp_splits == x // 4 % warp_splits == 0]
    for depth in depths if uses_wgmma(work, facts) else [*depths, (1, 4)]:
        plan = GemmPlan(work, facts, tiling, consumers, warp_splits, block_splits, *depth)
        if plan.memory.size <= facts.shared_bytes:
            return depth
    return None


def _room(work: Work, facts: Facts, block_splits: int) -> int:
    """The output tiles that the GPU works on at once."""
    if may_leave_sums(work, facts):
        return facts.processors // block_splits
    return facts.room(block_splits)
