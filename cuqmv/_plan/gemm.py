"""Plans for kernels_cu/gemm/gemm.cuh."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from cuqmv._arrays import ceil_div, number
from cuqmv._formats.format import TILE_K
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import registers, traits
from cuqmv._plan.costs import COSTS, Costs, GemmCosts, at_once, reading_time
from cuqmv._plan.shared_memory import Pipeline, PipelineLayout, SharedMemory
from cuqmv._plan.work import Work, log2, product_kernel
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Int, Struct, constant, twin

X_ROW_BYTES = constant("kXRowBytes", 128)  # In a stage.
_PRODUCERS = constant("kGemmProducers", 4)
_PIECE_ROWS = 8 * constant("kPieceN8s", 4)
_PIECE_BYTES = 64 * _PIECE_ROWS  # Of one strip's sums.
_MMA_WARPS = 12

# Stages of weights and of x, the best first. One of weights lasts as long as four of x.
_DEPTHS = ((8, 32), (6, 24), (4, 16), (3, 12), (4, 8), (3, 8), (2, 8), (4, 4), (3, 4), (2, 4))
_MMA_DEPTHS = ((4, 16), (4, 12), (3, 12), (3, 8), (2, 8), (2, 6), (2, 4), (1, 4))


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
    block_splits: Int
    warp_split_bits: Int
    share: Int
    reads_once: Int


class Tiling(NamedTuple):
    """What one kernel is compiled for."""

    rows: int  # Of x, in a block.
    warp_strips: int = 1


class OutputTiles(NamedTuple):
    """Those of a last, short wave are cut into slices, so that more SMs share them."""

    whole: int
    total: int
    slices: int
    slice_strips: int


class _Memory(NamedTuple):
    x: Pipeline
    weights: Pipeline
    reduction: Pipeline
    size: int


_WGMMA_TILINGS = [Tiling(rows) for rows in range(32, 257, 32)]
_WGMMA_TILINGS_OF_EXPERTS = [Tiling(rows) for rows in (32, 64, 96, 128, 144)]  # More would spill.
_MMA_TILINGS = [Tiling(32), Tiling(64), Tiling(96), Tiling(32, 2), Tiling(64, 2)]


@dataclass(frozen=True)
class GemmPlan:
    work: Work = field(repr=False)
    facts: Facts = field(repr=False)
    tiling: Tiling
    consumers: int
    warp_splits: int  # Split-K: the warps that share a strip,
    block_splits: int  # and the blocks of a cluster.
    weight_stages: int
    x_stages: int

    handicap = 1.0  # It does the next kernel no harm that its cost leaves out.

    @property
    def block_strips(self) -> int:
        return self.consumers // self.warp_splits * self.tiling.warp_strips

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
        return self.tile_tokens * self.work.terms if _x_by_tma(self.work, self.facts) else 0

    @cached_property
    def output_tiles(self) -> OutputTiles:
        count, warpgroups = self.strip_tiles * self.token_tiles, self.consumers // 4
        last_wave = count % self._room
        if self._share or self.work.experts or not 0 < last_wave < count:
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
        clusters = tiles if self._share else min(tiles, self._room)
        return Launch(
            self.kernel([self.work]),
            blocks=clusters * self.block_splits,
            threads=32 * (self.consumers + _PRODUCERS),
            shared_bytes=self.memory.size,
            pdl=self.facts.uses_pdl,
            cluster=self.block_splits,
        )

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
            block_splits=self.block_splits,
            warp_split_bits=log2(self.warp_splits),
            share=self._share,
            reads_once=self._expected_token_tiles < 1.5 * self._matrices,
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
        block = self.consumers, self.warp_splits, self.block_splits
        return [_fit(work, self.facts, self.tiling, *block) for work in works]

    def cost(self, costs: Costs = COSTS) -> float:
        work, c = self.work, costs.gemm
        tiles = self.strip_tiles * math.ceil(self._expected_token_tiles)
        waves, k_tiles = ceil_div(tiles, self._room), ceil_div(work.k_tiles, self.block_splits)
        # With wgmma, warps that split K have k tiles of their own.
        side_by_side = self.warp_splits if _uses_wgmma(work, self.facts) else 1
        steps = ceil_div(k_tiles, side_by_side)

        multiplying = self.block_strips * side_by_side * steps * self._weight_tile_time(c)
        x_bytes = 2 * TILE_K * self.tile_tokens * work.terms
        fetched = k_tiles * (self.block_strips * tile_bytes(work.format) + x_bytes)
        reading = reading_time(self._matrices * work.matrix_bytes, self.facts) / waves
        busy = at_once(multiplying, fetched / self._bytes_per_ns(tiles, c), reading)
        busy += c.k_tile_ns * k_tiles
        if self.weight_stages == side_by_side:  # A warp waits while its only stage is filled again.
            busy += c.refill_ns * (steps - 1)

        # Fewer warps are less efficient, so a slice does not save all of its share.
        saved = c.slice_saving * (1 - self.output_tiles.slice_strips / self.block_strips)
        return (waves - saved) * (busy + self._finishing_time(c)) + self._handover_time(tiles, c)

    def _weight_tile_time(self, c: GemmCosts) -> float:
        """An SM's time for one tile. While wgmma runs, other instructions go at half speed."""
        work, rows, warp_strips = self.work, self._used_rows, self.tiling.warp_strips
        instructions = traits.dequantizing_instructions(work, c)
        latency = c.half_speed_warps_squared
        if _is_bare(work, self.tiling, self.facts):
            instructions, latency = traits.bare_instructions(work, rows, c), c.bare_warps_squared
        slowdown = (1 + latency / self.consumers**2) * (c.routed_share if work.experts else 1)
        dequantizing = c.instruction_ns * instructions * slowdown
        if _uses_wgmma(work, self.facts):
            return max(c.wgmma_row_ns * rows, dequantizing + c.wgmma_stolen_row_ns * rows)
        return dequantizing + (c.mma_row_ns + c.mma_load_row_ns / warp_strips) * rows * work.terms

    def _bytes_per_ns(self, tiles: int, c: GemmCosts) -> float:
        """Into one SM. Threads are their own limit, whereas TMA shares that of L2."""
        if not self.facts.is_hopper_or_later:
            return c.cp_async_bytes_per_ns
        busy_processors = min(tiles, self._room) * self.block_splits
        return c.tma_bytes_per_ns * self.facts.processors / busy_processors

    def _finishing_time(self, c: GemmCosts) -> float:
        """What an output tile costs besides its main loop."""
        results = self.block_strips * self._used_rows
        if not self._share:
            return c.store_ns * results
        each = c.reduced_ns - c.local_saving_ns / self.block_splits
        time = c.reduction_ns + results * self.warp_splits * each
        return time if self.facts.uses_pdl else time + c.cluster_block_ns * (self.block_splits - 1)

    def _handover_time(self, tiles: int, c: GemmCosts) -> float:
        """A next kernel like this one fetches its first weights early, as far as it finds room."""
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
        """A short batch takes a smaller main loop, and those are mostly 16 rows apart."""
        if not self.work.experts:
            return self.tiling.rows
        mean = self.work.tokens * self.work.terms / self.work.expected_batches
        rows = max(mean + 8, 16 if self.tiling.rows <= 64 else 32)
        return min(rows if rows <= 64 else max(rows, self.tiling.rows - 16), self.tiling.rows)

    @property
    def _room(self) -> int:
        """The clusters that the GPU holds at once."""
        return self.facts.room(self.block_splits)

    @property
    def _sources(self) -> int:
        """The sums that make one result."""
        return self.block_splits * self.warp_splits

    @property
    def _share(self) -> int:
        """The pieces in each block's reduction, or 0 if sums need not meet."""
        if self._sources == 1:
            return 0
        pieces = self.block_strips * self.tiling.rows // _PIECE_ROWS
        return ceil_div(pieces, self.block_splits)


def tilings(work: Work, facts: Facts) -> list[Tiling]:
    """Those that are worth weighing for this many tokens or fewer."""
    if _uses_wgmma(work, facts):
        fitting = _WGMMA_TILINGS_OF_EXPERTS if work.experts else _WGMMA_TILINGS
    else:
        fitting = [t for t in _MMA_TILINGS if registers.mma_sums_fit(work, *t, facts)]
    if work.experts:  # Warps that cannot split K need a stage with a tile for each of them.
        fitting = [t for t in fitting if _may_split(work, t) or _fit(work, facts, t, 8, 1, 1)]
    if work.batch_tokens:
        return [t for t in fitting if t.rows == work.batch_tokens * work.terms]
    return [t for t in fitting if t.rows < work.tokens * work.terms + _PIECE_ROWS]


def kernel(works: Sequence[Work], tiling: Tiling, facts: Facts) -> Kernel:
    warps = min(_most_warps(w._replace(mixed=len(works) > 1), tiling, facts) for w in works)
    uses_wgmma = _uses_wgmma(works[0], facts)

    def job(work: Work) -> str:
        in_pairs = str(traits.in_pairs(work)).lower()
        weights = f"Dequantizer<{work.format.cuda}, {number(work.dtype)}, {in_pairs}>"
        if work.format.is_float:
            weights = f"FloatConverter<{work.format.cuda}, {number(work.dtype)}>"
        loop = f"MmaLoop<{weights}, {tiling.rows}, {tiling.warp_strips}>"
        if uses_wgmma:
            taken, left = registers.WGMMA_SHARES[warps]
            steps = registers.wgmma_steps(work.format, tiling.rows, taken)
            loop = f"WgmmaLoop<{weights}, {tiling.rows}, {taken}, {left}, {steps}>"
            if _is_bare(work, tiling, facts):
                types = f"{work.format.cuda}, {number(work.dtype)}"
                loop = f"BareLoop<{types}, {tiling.rows}, {taken}, {left}>"
        source = "XByTma" if _x_by_tma(work, facts) else "XByThreads"
        if _gathers(work):
            source = "XGathered"
        return f"Gemm<{loop}, {source}, {work.cuda_routing_and_store}, {facts.card}>"

    return product_kernel("gemm/gemm.cuh", warps, map(job, works), needs_sm_90a=uses_wgmma)


def plans(work: Work, facts: Facts) -> Iterator[GemmPlan]:
    # Consumers, and those of them that share a strip.
    blocks = [
        (8, 1),
        (8, 2),
        *([(12, 1), (16, 1)] if _uses_wgmma(work, facts) else [(8, 4)]),
    ]
    sizes = [size for size in range(1, min(work.k_tiles, 8) + 1) if facts.room(size)]
    for tiling, (consumers, warp_splits) in itertools.product(tilings(work, facts), blocks):
        if consumers + _PRODUCERS > _most_warps(work, tiling, facts):
            continue
        for size in sizes:
            if warp_splits * size > 1 and not _may_split(work, tiling):
                break
            if work.splits not in (None, (warp_splits, size)):
                continue
            if plan := _fit(work, facts, tiling, consumers, warp_splits, size):
                yield plan
                if plan.strip_tiles * plan.token_tiles * size > 2 * facts.processors:
                    break  # There is already work enough for every SM.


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
    """The deepest pipelines that fit, and that the warps which split K share out evenly."""
    if _uses_wgmma(work, facts):
        depths = [(w, x) for w, x in _DEPTHS if w % warp_splits == x // 4 % warp_splits == 0]
    else:
        depths = [(w, x) for w, x in _MMA_DEPTHS if x % warp_splits == 0]
    for depth in depths:
        plan = GemmPlan(work, facts, tiling, consumers, warp_splits, block_splits, *depth)
        if plan.memory.size <= facts.shared_bytes:
            return depth
    return None


def _may_split(work: Work, tiling: Tiling) -> bool:
    """The kernel's kMaySplit: large batches of experts leave no registers for split-K."""
    return not work.experts or tiling.rows <= 64


def _uses_wgmma(work: Work, facts: Facts) -> bool:
    return facts.wgmma and facts.capability == 90 and work.terms == 1


def _is_bare(work: Work, tiling: Tiling, facts: Facts) -> bool:
    if not (_uses_wgmma(work, facts) and traits.can_be_bare(work)):
        return False
    return tiling.rows <= (64 if work.format.tile_groups < 8 else 32)


def _x_by_tma(work: Work, facts: Facts) -> bool:
    return facts.is_hopper_or_later and not _gathers(work)


def _gathers(work: Work) -> bool:
    return work.experts > 0 and work.gathers


def _most_warps(work: Work, tiling: Tiling, facts: Facts) -> int:
    if not _uses_wgmma(work, facts):
        return _MMA_WARPS
    if tiling.rows > 32 and _is_bare(work, tiling, facts) and (work.experts or work.mixed):
        return 16  # It holds its sums twice.
    return registers.wgmma_warps(work, tiling.rows)
