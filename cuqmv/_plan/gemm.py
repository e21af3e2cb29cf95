"""Plans for kernels_cu/gemm.cuh."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from cuqmv._arrays import NUMBERS, DType, ceil_div
from cuqmv._devices import Facts, Launch
from cuqmv._formats import Format
from cuqmv._layout import tile_bytes
from cuqmv._plan.work import (
    L2_BYTES_PER_NS,
    SharedMemory,
    Work,
    card,
    cluster_sizes,
    has_heavy_fields,
    log2,
    overlaps,
    pack_integers,
    product_kernel,
    shared_budget,
    terms,
    usable_processors,
)
from cuqmv._source import Kernel

_PRODUCERS = 4
_FRAGMENTS_BYTES = 16 * (32 + 4)  # A warp's sums of one strip and 8 rows, in the inbox.

# Slots of weights and of x, the best first. One of weights lasts as long as four of x.
_DEPTHS = ((4, 16), (4, 12), (3, 12), (3, 8), (2, 8), (2, 6), (2, 5), (2, 4), (2, 3), (1, 4))


class Tiling(NamedTuple):
    """What one kernel is compiled for."""

    rows: int  # Of x, in a block.
    warp_strips: int


_WGMMA_TILINGS = [Tiling(rows, 1) for rows in (32, 64, 96, 128, 160)]
_WGMMA_TILINGS += [Tiling(rows, 2) for rows in (96, 128, 160)]
_MMA_TILINGS = [Tiling(32, 1), Tiling(64, 1), Tiling(96, 1), Tiling(64, 2)]


@dataclass(frozen=True)
class GemmPlan:
    work: Work = field(repr=False)
    facts: Facts = field(repr=False)
    tiling: Tiling
    consumers: int
    ways: int  # The warps that share a strip.
    splits: int  # The blocks of a cluster.
    resident: int  # Blocks to an SM.
    weight_slots: int
    x_slots: int

    @property
    def block_strips(self) -> int:
        return self.consumers // self.ways * self.tiling.warp_strips

    @property
    def tiles(self) -> tuple[int, int]:
        """Along the strips, and along the tokens."""
        work, most = self.work, self.tiling.rows // terms(self.work.dtype)
        if work.experts:  # Each expert, and the ids out of range, may end in a part of a tile.
            token_tiles = min(work.tokens // most + work.experts + 1, work.tokens)
        else:
            token_tiles = ceil_div(work.tokens, most)
        return ceil_div(work.strips, self.block_strips), token_tiles

    @property
    def tile_tokens(self) -> int:
        if self.work.experts:
            return self.tiling.rows // terms(self.work.dtype)
        return ceil_div(self.work.tokens, self.tiles[1])

    @cached_property
    def launch(self) -> Launch:
        return Launch(
            kernel([self.work], self.tiling, self.facts),
            blocks=self.tiles[0] * self.tiles[1] * self.splits,
            threads=32 * (self.consumers + _PRODUCERS),
            shared_bytes=self._layout[0],
            overlap=overlaps(self.facts),
            cluster=self.splits,
        )

    @cached_property
    def schedule(self) -> bytes:
        """The fields of GemmArguments that follow the problem."""
        shares = self.launch.blocks, self.work.strips, *self.tiles, self.tile_tokens
        return pack_integers(*self._layout[1], *shares, log2(self.splits), log2(self.ways))

    def divided(self, works: Sequence[Work]) -> "list[GemmPlan | None]":
        """Plans with the same blocks for the segments of this work."""
        block = self.consumers, self.ways, self.resident, self.splits
        return [_fit(work, self.facts, self.tiling, *block) for work in works]

    def cost(self) -> float:
        work, rows, strips = self.work, self.tiling.rows, self.block_strips
        token_tiles, tokens = self.tiles[1], work.tokens
        if work.experts:  # Expect even routing, in which most experts are near the mean.
            mean = work.tokens / work.experts
            tokens = math.ceil(mean + math.sqrt(mean))
            token_tiles = min(work.experts, work.tokens) * ceil_div(tokens, self.tile_tokens)
        blocks, tile = self.tiles[0] * token_tiles * self.splits, tile_bytes(work.format)
        turns = ceil_div(blocks, usable_processors(self.facts, self.splits))
        together = min(turns, self.resident)

        # One column of a block. Dequantizing and multiplying overlap, but not fully.
        dequantizing = strips * 125 * (1 + 4 / (self.consumers * together))
        multiplying = (
            strips
            * rows
            * terms(work.dtype)
            * (1.15 if _uses_wgmma(work.dtype, self.facts) else 2.3)
        )
        x_bytes = 512 * min(rows, tokens * terms(work.dtype))
        arriving = (strips * tile + x_bytes) / L2_BYTES_PER_NS
        column = sum(time**4 for time in (dequantizing, multiplying, arriving)) ** 0.25
        if self.weight_slots == 1:
            column += 1500

        ending = strips * rows * self.ways * (1.6 if self.splits > 1 else 0.8)
        block = ceil_div(work.columns, self.splits) * column + ending + 3000 / together
        return float(turns * block)

    @cached_property
    def _layout(self) -> tuple[int, tuple[int, ...]]:
        rows, warp_strips = self.tiling
        memory = SharedMemory(self.weight_slots + self.x_slots + 1)
        x = memory.ring(self.x_slots, 128 * rows, alignment=1024)
        weights = memory.ring(self.weight_slots, self.block_strips * tile_bytes(self.work.format))
        memory.start_again()
        inbox = memory.ring(1, self.consumers * warp_strips * rows // 8 * _FRAGMENTS_BYTES)
        return memory.size, (*weights, *x, *inbox)


def tilings(work: Work, facts: Facts) -> list[Tiling]:
    """Those that are worth weighing for this many tokens or fewer."""
    listed = _WGMMA_TILINGS if _uses_wgmma(work.dtype, facts) else _MMA_TILINGS
    # A second term and its totals, or many scales, take the registers that larger tiles need.
    if terms(work.dtype) > 1:
        listed = [tiling for tiling in listed if tiling.rows * tiling.warp_strips <= 64]
    elif has_heavy_fields(work.format) and not _uses_wgmma(work.dtype, facts):
        listed = [tiling for tiling in listed if tiling.rows * tiling.warp_strips <= 96]
    if work.experts:  # Their producers keep a register for each row, and have none to give away.
        listed = [tiling for tiling in listed if tiling.warp_strips == 1]
    return [tiling for tiling in listed if tiling.rows < work.tokens * terms(work.dtype) + 32]


def kernel(works: Sequence[Work], tiling: Tiling, facts: Facts) -> Kernel:
    loop = "WgmmaLoop" if _uses_wgmma(works[0].dtype, facts) else "MmaLoop"
    jobs = [
        f"Gemm<{loop}<{w.format.cuda}, {NUMBERS[w.dtype]}, {tiling.rows}, {tiling.warp_strips}>, "
        f"{card(facts)}, {w.cuda_epilogue}>"
        for w in works
    ]
    warps = min(_most_warps(work.format, work.dtype, tiling, facts) for work in works)
    return product_kernel("gemm.cuh", warps, jobs)


def plans(work: Work, facts: Facts) -> Iterator[GemmPlan]:
    for tiling in tilings(work, facts):
        # Consumers, ways, and blocks to an SM.
        blocks = [(8, 1, 1)]
        if not _uses_wgmma(work.dtype, facts):
            blocks += [(8, 2, 1), (8, 4, 1)]
        elif _most_warps(work.format, work.dtype, tiling, facts) == 24:
            blocks += [(4, 1, 3), (8, 1, 2), (12, 1, 1), (16, 1, 1)]
        for block, splits in itertools.product(blocks, cluster_sizes(facts, work.columns)):
            plan = _fit(work, facts, tiling, *block, splits)
            if plan:
                yield plan


def _fit(
    work: Work, facts: Facts, tiling: Tiling, consumers: int, ways: int, resident: int, splits: int
) -> GemmPlan | None:
    """The deepest rings that fit."""
    for weight_slots, x_slots in _DEPTHS:
        plan = GemmPlan(
            work, facts, tiling, consumers, ways, splits, resident, weight_slots, x_slots
        )
        if x_slots % ways == 0 and plan._layout[0] <= shared_budget(facts, resident):
            return plan
    return None


def _uses_wgmma(dtype: DType, facts: Facts) -> bool:
    return facts.wgmma and facts.capability == 90 and terms(dtype) == 1


def _most_warps(format: Format, dtype: DType, tiling: Tiling, facts: Facts) -> int:
    """On an SM. With 24, each thread has 80 registers, and with 12 it has 168."""
    light = tiling.rows <= 64 and not has_heavy_fields(format)
    return 24 if light and _uses_wgmma(dtype, facts) else 12
