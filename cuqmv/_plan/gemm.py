"""Plans for kernels_cu/gemm/gemm.cuh."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from cuqmv._arrays import ceil_div, number
from cuqmv._formats.format import NO_OFFSET, Fixed, Format, Integers
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan.work import (
    MEMORY_BYTES_PER_NS,
    SharedMemory,
    Work,
    card,
    field_bytes,
    has_heavy_fields,
    log2,
    overlapped,
    overlaps,
    pack_integers,
    product_kernel,
    shifts,
    terms,
)
from cuqmv._runtime.device import Facts, Launch
from cuqmv._runtime.jit import Kernel

_PRODUCERS = 4
_PIECE_ROWS, _PIECE_BYTES = 32, 2048  # Of one strip's sums.

# Slots of weights and of x, the best first. One of weights lasts as long as four of x.
_DEPTHS = ((8, 32), (6, 24), (4, 16), (3, 12), (4, 8), (3, 8), (2, 8), (4, 4), (3, 4), (2, 4))
_MMA_DEPTHS = ((4, 16), (4, 12), (3, 12), (3, 8), (2, 8), (2, 6), (2, 5), (2, 4), (2, 3), (1, 4))


class Tiling(NamedTuple):
    """What one kernel is compiled for."""

    rows: int  # Of x, in a block.
    warp_strips: int = 1


class Places(NamedTuple):
    """Those of a last, short wave are cut into parts, so that more SMs share them."""

    whole: int
    total: int
    parts: int
    part_strips: int


_WGMMA_TILINGS = [Tiling(rows) for rows in range(32, 257, 32)]
_MMA_TILINGS = [Tiling(32), Tiling(64), Tiling(96), Tiling(64, 2)]

# By the warps that an SM may hold: a wgmma consumer's registers, once the producers have given
# theirs away. Routed ones have none to spare.
_DONATED_REGISTERS = {20: 112, 16: 160, 12: 232}


@dataclass(frozen=True)
class GemmPlan:
    work: Work = field(repr=False)
    facts: Facts = field(repr=False)
    tiling: Tiling
    consumers: int
    ways: int  # The warps that share a strip.
    splits: int  # The blocks of a cluster.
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
    def box_rows(self) -> int:
        """The rows of x that one copy brings, or 0 if threads copy them."""
        by_boxes = self.facts.capability >= 90 and not self.work.experts
        return self.tile_tokens * terms(self.work.dtype) * by_boxes

    @cached_property
    def launch(self) -> Launch:
        places = self._places.total
        clusters = places if self._share else min(places, self._room)
        return Launch(
            self.kernel([self.work]),
            blocks=clusters * self.splits,
            threads=32 * (self.consumers + _PRODUCERS),
            shared_bytes=self._layout[0],
            overlap=overlaps(self.facts),
            cluster=self.splits,
        )

    @cached_property
    def schedule(self) -> bytes:
        """The fields of GemmArguments that follow the problem."""
        blocks = self.launch.blocks
        return pack_integers(
            *(*self._layout[1], blocks, blocks // self.splits, self.work.strips, *self.tiles),
            *(*self._places, self.tile_tokens, self.splits, log2(self.ways), self._share),
            self.consumers,
        )

    def kernel(self, works: Sequence[Work]) -> Kernel:
        return kernel(works, self.tiling, self.facts)

    def divided(self, works: Sequence[Work]) -> "list[GemmPlan | None]":
        """Plans with the same blocks for the segments of this work."""
        block = self.consumers, self.ways, self.splits
        return [_fit(work, self.facts, self.tiling, *block) for work in works]

    def cost_of(self, segments: Sequence[object]) -> float:
        """Of the plans that divided() gave, which share this one's waves."""
        return self.cost()

    def cost(self) -> float:
        work, token_tiles, tokens = self.work, self.tiles[1], self.tile_tokens
        if work.experts:  # Expect even routing, in which most experts are near the mean.
            mean = work.tokens / work.experts
            tokens = math.ceil(mean + math.sqrt(mean))
            token_tiles = min(work.experts, work.tokens) * ceil_div(tokens, self.tile_tokens)
        places, tile = self.tiles[0] * token_tiles, tile_bytes(work.format)
        waves, columns = ceil_div(places, self._room), ceil_div(work.columns, self.splits)
        # With wgmma, each way has tiles of its own.
        own_ways = self.ways if _uses_wgmma(work, self.facts) else 1
        steps = ceil_div(columns, own_ways)

        multiplying = self.block_strips * own_ways * steps * self._tile_time()
        x_bytes = 512 * min(self.tiling.rows, tokens * terms(work.dtype))
        arriving = columns * (self.block_strips * tile + x_bytes) / self._bytes_per_ns(places)
        matrices = min(work.experts, token_tiles) or 1
        reading = matrices * work.strips * work.columns * tile / MEMORY_BYTES_PER_NS / waves
        busy = overlapped(multiplying, arriving, reading) + 73 * columns
        if self.weight_slots == own_ways:  # A warp waits while its only slot is filled again.
            busy += 610 * (steps - 1)

        # Fewer warps are less efficient, so a part does not save all of its share.
        saved = 0.735 * (1 - self._places.part_strips / self.block_strips)
        return (waves - saved) * (busy + self._place_time()) + self._handover_time(places)

    def _tile_time(self) -> float:
        """An SM's time for one tile. While wgmma runs, other instructions go at half speed."""
        work, (rows, warp_strips) = self.work, self.tiling
        dequantizing = 0.164 * _instructions(work.format) * (1 + 11.4 / self.consumers**2)
        if _uses_wgmma(work, self.facts):
            return max(1.02 * rows, dequantizing + 0.56 * rows)
        return dequantizing + (1.5 + 0.7 / warp_strips) * rows * terms(work.dtype)

    def _bytes_per_ns(self, places: int) -> float:
        """Into one SM. Threads are their own limit; copy engines share that of L2."""
        if card(self.facts) == "Ampere":
            return 34
        return 125 * self.facts.processors / (min(places, self._room) * self.splits)

    def _place_time(self) -> float:
        """What a place costs besides its main loop. With an inbox, it has a block to itself."""
        results = self.block_strips * self.tiling.rows
        if not self._share:
            return 1.2 * results
        time = 690 + results * self.ways * (2.9 - 2 / self.splits)
        return time if overlaps(self.facts) else time + 345 * (self.splits - 1)

    def _handover_time(self, places: int) -> float:
        """A next kernel like this one fetches its first weights early, as far as it finds room."""
        late = min(2 - self._room / places, 1)
        return 380 + 1280 * late if overlaps(self.facts) and late > 0 else 0

    @property
    def _room(self) -> int:
        """The clusters that the GPU holds at once."""
        return self.facts.room(self.splits)

    @property
    def _places(self) -> Places:
        places, warpgroups = math.prod(self.tiles), self.consumers // 4
        last_wave = places % self._room
        if self._share or self.work.experts or not 0 < last_wave < places:
            return Places(places, places, 1, self.block_strips)
        part_warpgroups = ceil_div(warpgroups, self._room // last_wave)
        parts = ceil_div(warpgroups, part_warpgroups)
        part_strips = self.block_strips // warpgroups * part_warpgroups
        return Places(places - last_wave, places + last_wave * (parts - 1), parts, part_strips)

    @property
    def _share(self) -> int:
        """The pieces in each block's inbox, or 0 if sums need not meet."""
        if self.splits * self.ways * self.work.joined == 1:
            return 0
        pieces = self.block_strips // self.work.joined * self.tiling.rows // _PIECE_ROWS
        return ceil_div(pieces, self.splits)

    @cached_property
    def _layout(self) -> tuple[int, tuple[int, ...]]:
        memory = SharedMemory(self.weight_slots + self.x_slots + 1)
        x = memory.ring(self.x_slots, 128 * self.tiling.rows, alignment=1024)
        weights = memory.ring(self.weight_slots, self.block_strips * tile_bytes(self.work.format))
        memory.start_again()
        sources = self.splits * self.ways * self.work.joined
        inbox = memory.ring(1, self._share * sources * _PIECE_BYTES)
        return memory.size, (*weights, *x, *inbox)


def tilings(work: Work, facts: Facts) -> list[Tiling]:
    """Those that are worth weighing for this many tokens or fewer."""
    # Totals for a second term, many scales, or routed rows take registers that large tiles need.
    if _uses_wgmma(work, facts):
        listed, most = _WGMMA_TILINGS, 128 if work.experts else 256
    elif terms(work.dtype) > 1:
        listed, most = _MMA_TILINGS, 64
    else:
        # Of the cards before Blackwell, sm_86 and sm_89 need the most registers for the same code.
        tight = facts.capability >= 100 or (facts.capability in (86, 89) and shifts(work.format))
        tight = tight or field_bytes(work.format) >= 512
        crowded = tight or is_bulky(work.format) or work.experts or work.mixed
        listed, most = _MMA_TILINGS, 96 if crowded else 128
    rows = work.tokens * terms(work.dtype)
    return [t for t in listed if t.rows * t.warp_strips <= most and t.rows < rows + 32]


def kernel(works: Sequence[Work], tiling: Tiling, facts: Facts) -> Kernel:
    warps = min(_most_warps(w._replace(mixed=len(works) > 1), tiling, facts) for w in works)
    loop, last = "MmaLoop", tiling.warp_strips
    if _uses_wgmma(works[0], facts):
        loop, last = "WgmmaLoop", 0 if works[0].experts else _DONATED_REGISTERS[warps]
    jobs = [
        f"Gemm<{loop}<{w.format.cuda}, {number(w.dtype)}, {tiling.rows}, {last}>, "
        f"{card(facts)}, {w.cuda_epilogue}>"
        for w in works
    ]
    return product_kernel("gemm/gemm.cuh", warps, jobs)


def plans(work: Work, facts: Facts) -> Iterator[GemmPlan]:
    # Consumers, and ways.
    blocks = [(8, 1), (8, 2), *([(12, 1), (16, 1)] if _uses_wgmma(work, facts) else [(8, 4)])]
    sizes = [size for size in range(1, min(work.columns, 8) + 1) if facts.room(size)]
    for tiling, (consumers, ways) in itertools.product(tilings(work, facts), blocks):
        if consumers + _PRODUCERS > _most_warps(work, tiling, facts):
            continue
        for splits in sizes:
            plan = _fit(work, facts, tiling, consumers, ways, splits)
            if plan:
                yield plan
                if math.prod(plan.tiles) * splits > 2 * facts.processors:
                    break  # There is already work enough for every SM.


def _fit(
    work: Work, facts: Facts, tiling: Tiling, consumers: int, ways: int, splits: int
) -> GemmPlan | None:
    depth = _deepest(work._replace(tokens=0, strips=0, k=0), facts, tiling, consumers, ways, splits)
    return depth and GemmPlan(work, facts, tiling, consumers, ways, splits, *depth)


@cache
def _deepest(
    work: Work, facts: Facts, tiling: Tiling, consumers: int, ways: int, splits: int
) -> tuple[int, int] | None:
    """The deepest rings that fit, and that the ways share out evenly."""
    if _uses_wgmma(work, facts):
        depths = [(w, x) for w, x in _DEPTHS if w % ways == x // 4 % ways == 0]
    else:
        depths = [(w, x) for w, x in _MMA_DEPTHS if x % ways == 0]
    for depth in depths:
        plan = GemmPlan(work, facts, tiling, consumers, ways, splits, *depth)
        if plan._layout[0] <= facts.shared_bytes:
            return depth
    return None


def _uses_wgmma(work: Work, facts: Facts) -> bool:
    return facts.wgmma and facts.capability == 90 and terms(work.dtype) == 1


def _in_pairs(format: Format) -> bool:
    """See kernels_cu/gemm/weights.cuh."""
    return isinstance(format.zeros, Fixed | Integers) and format.offsets == NO_OFFSET


def _instructions(format: Format) -> int:
    """Of a warp, for one tile."""
    return (425 if _in_pairs(format) else 565) + 75 * (format.bits > 4) + 7 * format.tile_groups


def is_bulky(format: Format) -> bool:
    """Whether dequantizing takes more registers than usual."""
    is_rich = shifts(format) or field_bytes(format) >= 512
    return has_heavy_fields(format) or (format.tile_groups > 8 and is_rich)


def _most_warps(work: Work, tiling: Tiling, facts: Facts) -> int:
    """On an SM. With 20, 16 and 12 warps, a thread starts with 96, 128 and 168 registers."""
    if not _uses_wgmma(work, facts):
        return 12
    rows = tiling.rows + 32 * (is_bulky(work.format) or work.mixed) + 128 * bool(work.experts)
    return 20 if rows <= 128 else 16 if rows <= 192 else 12
