"""A matvec block's time. docs/architecture.md says how the constants are fitted."""

from typing import NamedTuple

from cuqmv._arrays import ceil_div
from cuqmv._formats.format import Format
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan.work import overlapped, shifts


class Block(NamedTuple):
    """The busiest of a launch."""

    format: Format
    rows: int
    strips: int
    columns: int
    consumers: int
    weight_slots: int
    x_slots: int
    x_slot_bytes: int
    is_split: bool
    is_routed: bool
    scatters: bool  # If so, all of x is there before the first round.
    overlaps: bool
    takes_turns: bool  # If so, it sets itself up while the kernel before it runs.

    @property
    def rounds(self) -> int:
        return ceil_div(self.strips * self.columns, self.consumers)

    @property
    def fetched_bytes(self) -> int:
        return self.columns * (self.strips * tile_bytes(self.format) + self.x_slot_bytes)

    @property
    def x_laps(self) -> float:
        """Of x's ring, or 0 if no slot is used twice."""
        return self.columns / self.x_slots if self.x_slots < self.columns else 0


class Times(NamedTuple):
    waiting: float
    working: float  # Blocks that share an SM can wait together, but not work.


def times(block: Block, reading: float) -> Times:
    """`reading` is the time in which the memory could bring the weights of one wave."""
    return _one_octet(block, reading) if block.rows <= 8 else _two_octets(block, reading)


def _one_octet(b: Block, reading: float) -> Times:
    # A round takes one tile's latency, and each tile its share of the SM's instruction slots.
    share = 40 + 0.34 * b.rows * b.format.tile_groups * shifts(b.format)
    multiplying = b.rounds * (290 + 4 * share) + b.strips * b.columns * share
    if b.weight_slots < b.rounds:  # Too few bytes in flight leave the memory idle.
        reading *= 1 + 2750 / (tile_bytes(b.format) * b.consumers * (b.weight_slots - 1))
    busy = overlapped(multiplying, reading, max(b.fetched_bytes / 38, 2200 * b.x_laps))

    splitting = 90 if b.takes_turns else 250 if b.overlaps else 1000
    setting_up = 60 + (110 if b.is_routed else 290) * b.consumers
    start = (0 if b.takes_turns else setting_up) + splitting * b.is_split
    # The fewer strips share a column of x, the more often a warp has to wait for one.
    stalls = (22 + 1.3 * b.rows) * b.columns / b.strips
    return Times(start + stalls, busy + b.strips * (51 if b.is_split else 27))


def _two_octets(b: Block, reading: float) -> Times:
    """Rounds are long and x takes much of the room, so that either ring can be the limit."""
    multiplying = b.rounds * (150 + 220 * shifts(b.format)) + 82 * b.strips * b.columns
    # A slot of weights is filled, and then held for a round.
    cycling = (1350 * b.rounds + multiplying) / b.weight_slots if b.weight_slots < b.rounds else 0
    busy = overlapped(multiplying, reading, cycling, b.fetched_bytes / 51, 2000 * b.x_laps)

    splitting = 75 if b.takes_turns else 575 if b.overlaps else 915
    start = (0 if b.takes_turns else 170 * b.consumers) + splitting * b.is_split
    stalls = 0 if b.scatters else 40 * b.columns / b.strips
    return Times(start + stalls, busy + 120 * b.strips)
