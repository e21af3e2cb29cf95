"""The cost model of a matvec, which predicts the time of one block."""

from typing import NamedTuple

from cuqmv._arrays import ceil_div
from cuqmv._formats.format import Format
from cuqmv._formats.tables import FloatTable
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan.costs import Costs, FewRowsCosts, ManyRowsCosts, at_once


class Block(NamedTuple):
    """The busiest block of a launch."""

    format: Format
    rows: int
    strips: int
    k_tiles: int
    consumers: int
    weight_stages: int
    x_stages: int
    x_stage_bytes: int
    is_split: bool
    is_routed: bool
    x_is_resident: bool  # If so, all of x is there before the first round.
    uses_pdl: bool
    takes_turns: bool  # If so, it sets itself up while the kernel before it runs.

    @property
    def rounds(self) -> int:
        return ceil_div(self.strips * self.k_tiles, self.consumers)

    @property
    def fetched_bytes(self) -> int:
        return self.k_tiles * (self.strips * tile_bytes(self.format) + self.x_stage_bytes)

    @property
    def x_phases(self) -> float:
        """The trips round the pipeline of x, or 0 if no stage is used twice."""
        return self.k_tiles / self.x_stages if self.x_stages < self.k_tiles else 0


class Times(NamedTuple):
    waiting: float
    working: float  # Blocks on one SM overlap their waiting, but not their working.


def times(block: Block, reading: float, costs: Costs) -> Times:
    """`reading` is the time in which the memory could bring the weights of one wave."""
    if block.rows <= 8:
        return _few_rows(block, reading, costs.few_rows)
    return _many_rows(block, reading, costs.many_rows)


def decoding_share(format: Format, c: FewRowsCosts) -> float:
    if isinstance(format.table, FloatTable):
        return c.float_table_share
    return c.table_share if format.table else 1


def _few_rows(b: Block, reading: float, c: FewRowsCosts) -> Times:
    # A round takes one tile's latency, and each tile its share of the SM's instruction slots.
    tile = c.tile_ns + (c.shift_ns * b.rows * b.format.tile_groups if b.format.has_shift else 0)
    tile *= decoding_share(b.format, c)
    multiplying = b.rounds * (c.round_ns + c.round_tiles * tile) + b.strips * b.k_tiles * tile
    if b.weight_stages < b.rounds:  # Too few bytes in flight leave the memory idle.
        in_flight = tile_bytes(b.format) * b.consumers * (b.weight_stages - 1)
        reading *= 1 + c.in_flight_bytes / in_flight
    fetching = max(b.fetched_bytes / c.sm_bytes_per_ns, c.x_phase_ns * b.x_phases)
    finishing = b.strips * (c.split_strip_ns if b.is_split else c.strip_ns)

    setting_up = c.start_ns + (c.routed_consumer_ns if b.is_routed else c.consumer_ns) * b.consumers
    # The fewer strips share a k tile of x, the more often a warp has to wait for one.
    stalls = (c.x_stall_ns + c.x_stall_row_ns * b.rows) * b.k_tiles / b.strips
    waiting = (0 if b.takes_turns else setting_up) + _splitting(b, c) + stalls
    return Times(waiting, at_once(multiplying, reading, fetching) + finishing)


def _many_rows(b: Block, reading: float, c: ManyRowsCosts) -> Times:
    """Rounds are long and x takes much of the room, so that either pipeline can be the limit."""
    round_ns = c.round_ns + (c.shift_round_ns if b.format.has_shift else 0)
    multiplying = b.rounds * round_ns + c.tile_ns * b.strips * b.k_tiles
    # A stage of weights is filled, and then held for a round.
    refills = b.weight_stages < b.rounds
    cycling = (c.refill_ns * b.rounds + multiplying) / b.weight_stages if refills else 0
    fetching = b.fetched_bytes / c.sm_bytes_per_ns
    busy = at_once(multiplying, reading, cycling, fetching, c.x_phase_ns * b.x_phases)

    stalls = 0 if b.x_is_resident else c.x_stall_ns * b.k_tiles / b.strips
    waiting = (0 if b.takes_turns else c.consumer_ns * b.consumers) + _splitting(b, c) + stalls
    return Times(waiting, busy + c.strip_ns * b.strips)


def _splitting(b: Block, c: FewRowsCosts | ManyRowsCosts) -> float:
    if not b.is_split:
        return 0
    return (
        c.split_in_turn_ns if b.takes_turns else c.split_with_pdl_ns if b.uses_pdl else c.split_ns
    )
