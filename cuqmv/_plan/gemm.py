"""Plans for kernels_cu/gemm/gemm.cuh."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from cuqmv._arrays import ceil_div, number
from cuqmv._formats.format import NO_OFFSET, TILE_K, Fixed, Integers
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import registers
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
_MMA_DEPTHS = ((4, 16), (4, 12), (3, 12), (3, 8), (2, 8), (2, 6), (2, 5), (2, 4), (2, 3), (1, 4))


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
    consumers: Int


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
_MMA_TILINGS = [Tiling(32), Tiling(64), Tiling(96), Tiling(64, 2)]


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
        work, most = self.work, self.tiling.rows // self.work.terms
        if work.experts:  # Each expert, and the ids out of range, may end in a short tile.
            return min(work.tokens // most + work.experts + 1, work.tokens)
        return ceil_div(work.tokens, most)

    @property
    def tile_tokens(self) -> int:
        if self.work.experts:
            return self.tiling.rows // self.work.terms
        return ceil_div(self.work.tokens, self.token_tiles)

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
            consumers=self.consumers,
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
        work, c, token_tiles, tokens = self.work, costs.gemm, self.token_tiles, self.tile_tokens
        if work.experts:  # Expect even routing, in which most experts are near the mean.
            mean = work.tokens / work.experts
            tokens = math.ceil(mean + math.sqrt(mean))
            token_tiles = min(work.experts, work.tokens) * ceil_div(tokens, self.tile_tokens)
        tiles = self.strip_tiles * token_tiles
        waves, k_tiles = ceil_div(tiles, self._room), ceil_div(work.k_tiles, self.block_splits)
        # With wgmma, warps that split K have k tiles of their own.
        side_by_side = self.warp_splits if _uses_wgmma(work, self.facts) else 1
        steps = ceil_div(k_tiles, side_by_side)

        multiplying = self.block_strips * side_by_side * steps * self._weight_tile_time(c)
        x_bytes = 2 * TILE_K * min(self.tiling.rows, tokens * work.terms)
        fetched = k_tiles * (self.block_strips * tile_bytes(work.format) + x_bytes)
        matrices = min(work.experts, token_tiles) or 1
        reading = reading_time(matrices * work.matrix_bytes, self.facts) / waves
        busy = at_once(multiplying, fetched / self._bytes_per_ns(tiles, c), reading)
        busy += c.k_tile_ns * k_tiles
        if self.weight_stages == side_by_side:  # A warp waits while its only stage is filled again.
            busy += c.refill_ns * (steps - 1)

        # Fewer warps are less efficient, so a slice does not save all of its share.
        saved = c.slice_saving * (1 - self.output_tiles.slice_strips / self.block_strips)
        return (waves - saved) * (busy + self._finishing_time(c)) + self._handover_time(tiles, c)

    def _weight_tile_time(self, c: GemmCosts) -> float:
        """An SM's time for one tile. While wgmma runs, other instructions go at half speed."""
        work, (rows, warp_strips) = self.work, self.tiling
        instructions = c.pairs_instructions if _in_pairs(work) else c.floats_instructions
        instructions += c.wide_instructions if work.format.bits > 4 else 0
        instructions += c.group_instructions * work.format.tile_groups
        instructions = c.float_format_instructions if work.format.is_float else instructions
        slowdown = 1 + c.half_speed_warps_squared / self.consumers**2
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
        results = self.block_strips * self.tiling.rows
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
    def _room(self) -> int:
        """The clusters that the GPU holds at once."""
        return self.facts.room(self.block_splits)

    @property
    def _sources(self) -> int:
        """The sums that make one result."""
        return self.block_splits * self.warp_splits * self.work.joined

    @property
    def _share(self) -> int:
        """The pieces in each block's reduction, or 0 if sums need not meet."""
        if self._sources == 1:
            return 0
        pieces = self.block_strips // self.work.joined * self.tiling.rows // _PIECE_ROWS
        return ceil_div(pieces, self.block_splits)


def tilings(work: Work, facts: Facts) -> list[Tiling]:
    """Those that are worth weighing for this many tokens or fewer."""
    if _uses_wgmma(work, facts):
        listed, most = _WGMMA_TILINGS, registers.most_wgmma_rows(work)
    else:
        listed, most = _MMA_TILINGS, registers.most_mma_rows(work, facts)
    rows = work.tokens * work.terms
    return [t for t in listed if t.rows * t.warp_strips <= most and t.rows < rows + _PIECE_ROWS]


def kernel(works: Sequence[Work], tiling: Tiling, facts: Facts) -> Kernel:
    warps = min(_most_warps(w._replace(mixed=len(works) > 1), tiling, facts) for w in works)
    uses_wgmma = _uses_wgmma(works[0], facts)

    def job(work: Work) -> str:
        in_pairs = str(_in_pairs(work)).lower()
        weights = f"Dequantizer<{work.format.cuda}, {number(work.dtype)}, {in_pairs}>"
        if work.format.is_float:
            weights = f"FloatConverter<{work.format.cuda}, {number(work.dtype)}>"
        loop = f"MmaLoop<{weights}, {tiling.rows}, {tiling.warp_strips}>"
        if uses_wgmma:
            taken = 0 if work.experts else registers.DONATED_REGISTERS[warps]
            steps = registers.wgmma_steps(work.format, tiling.rows, taken)
            loop = f"WgmmaLoop<{weights}, {tiling.rows}, {taken}, {steps}>"
        source = "XByTma" if _x_by_tma(work, facts) else "XByThreads"
        return f"Gemm<{loop}, {source}, {work.cuda_routing_and_store}, {facts.card}>"

    return product_kernel("gemm/gemm.cuh", warps, map(job, works), needs_sm_90a=uses_wgmma)


def plans(work: Work, facts: Facts) -> Iterator[GemmPlan]:
    # Consumers, and those of them that share a strip.
    blocks = [(8, 1), (8, 2), *([(12, 1), (16, 1)] if _uses_wgmma(work, facts) else [(8, 4)])]
    sizes = [size for size in range(1, min(work.k_tiles, 8) + 1) if facts.room(size)]
    for tiling, (consumers, warp_splits) in itertools.product(tilings(work, facts), blocks):
        if consumers + _PRODUCERS > _most_warps(work, tiling, facts):
            continue
        for size in sizes:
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


def _uses_wgmma(work: Work, facts: Facts) -> bool:
    return facts.wgmma and facts.capability == 90 and work.terms == 1


def _x_by_tma(work: Work, facts: Facts) -> bool:
    return facts.is_hopper_or_later and not work.experts


def _in_pairs(work: Work) -> bool:
    """Whether weights are worked out in 16 bits. See kernels_cu/gemm/weights.cuh."""
    is_integer = isinstance(work.format.zeros, Fixed | Integers)
    return is_integer and work.format.offsets == NO_OFFSET and work.terms == 1


def _most_warps(work: Work, tiling: Tiling, facts: Facts) -> int:
    return registers.wgmma_warps(work, tiling.rows) if _uses_wgmma(work, facts) else _MMA_WARPS
