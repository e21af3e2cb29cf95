"""Plans for kernels_cu/matvec/grouped.cuh."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NoReturn

from cuqmv._arrays import ceil_div
from cuqmv._formats.fields import TILE_K
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import matvec, registers
from cuqmv._plan.costs import COSTS, Costs, at_once, reading_time
from cuqmv._plan.matvec_costs import decoding_share
from cuqmv._plan.shared_memory import Pipeline, PipelineLayout, SharedMemory, shared_budget
from cuqmv._plan.work import Work, product_kernel
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Int, Struct, twin

ROWS = 8  # A batch has up to this many rows of x.
_BLOCKS = (8, 2), (4, 2), (8, 1), (4, 1)  # Each is (consumer warps, blocks on an SM).
_MOST_STAGES = 12


@twin()
class GroupedSchedule(Struct):
    weights: PipelineLayout
    x: PipelineLayout
    blocks: Int
    strips: Int
    strip_tiles: Int


@dataclass(frozen=True)
class GroupedPlan:
    work: Work = field(repr=False)
    facts: Facts = field(repr=False)
    consumers: int
    resident: int  # Each SM holds this many blocks, all of this kernel.
    stages: int  # The pipeline of weights has this many.

    handicap = 1.0
    block_splits = 1

    @property
    def strip_tiles(self) -> int:
        return ceil_div(self.work.strips, self.consumers * self.work.joined)

    @cached_property
    def launch(self) -> Launch:
        tiles = self.work.most_batches * self.strip_tiles
        return Launch(
            self.kernel([self.work]),
            blocks=min(tiles, self.resident * self.facts.processors),
            threads=32 * (self.consumers + matvec.PRODUCERS),
            shared_bytes=self.memory[2],
            pdl=self.facts.uses_pdl,
        )

    @property
    def schedule(self) -> GroupedSchedule:
        return GroupedSchedule(
            weights=self.memory[0].layout,
            x=self.memory[1].layout,
            blocks=self.launch.blocks,
            strips=self.work.strips,
            strip_tiles=self.strip_tiles,
        )

    @cached_property
    def memory(self) -> tuple[Pipeline, Pipeline, int]:
        """The pipelines of weights and of x, which reach equally far ahead, and their size."""
        x_stages = ceil_div(self.stages, self.work.joined)
        x_stages += self.work.joined - 1  # Gate and up both read a stage before it is freed.
        memory = SharedMemory(self.stages + x_stages)
        weights = memory.pipeline(self.stages, self.consumers * tile_bytes(self.work.format))
        return weights, memory.pipeline(x_stages, ROWS * 2 * TILE_K), memory.size

    def kernel(self, works: Sequence[Work]) -> Kernel:
        (work,) = works
        return kernel(work, self.facts)

    def divided(self, works: Sequence[Work]) -> NoReturn:
        raise AssertionError("experts of each format get a launch of their own")

    def cost(self, costs: Costs = COSTS) -> float:
        work, facts, c = self.work, self.facts, costs.few_rows
        tiles = math.ceil(work.expected_batches) * self.strip_tiles
        steps, size = work.k_tiles * work.joined, tile_bytes(work.format)
        rounds = ceil_div(tiles, self.resident * facts.processors) * steps
        sm_tiles = ceil_div(tiles, facts.processors) * steps * self.consumers
        tile = c.grouped_tile_ns * decoding_share(work.format, c)
        multiplying = rounds * (c.round_ns + c.round_tiles * tile) + sm_tiles * tile
        in_flight = size * self.consumers * self.resident * (self.stages - 1)
        reading = reading_time(work.expected_experts * work.matrix_bytes, facts)
        reading *= 1 + c.in_flight_bytes / in_flight
        return c.grouped_start_ns + at_once(multiplying, reading)


def kernel(work: Work, facts: Facts) -> Kernel:
    tile = matvec.cuda_tile(work._replace(tokens=ROWS // work.terms, experts=0), 1)
    job = f"GroupedMatvec<{tile}, {work.cuda_routing_and_store}, {facts.card}>"
    return product_kernel("matvec/grouped.cuh", registers.grouped_warps(work, facts), [job])


def plans(work: Work, facts: Facts) -> Iterator[GroupedPlan]:
    for consumers, resident in _BLOCKS:
        if (consumers + matvec.PRODUCERS) * resident > registers.grouped_warps(work, facts):
            continue
        for stages in range(_MOST_STAGES, 1, -1):
            plan = GroupedPlan(work, facts, consumers, resident, stages)
            if plan.memory[2] <= shared_budget(facts, resident):
                yield plan
                break
