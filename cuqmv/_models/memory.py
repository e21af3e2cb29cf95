"""The arrays that all passes of one network share: its input, its buffers and its states."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array, DType
from cuqmv._models.state import State, make_stores
from cuqmv._plan.attention import INVARIANT_TOKENS
from cuqmv._runtime.device import Device, Gpu
from cuqmv._runtime.queue import Queue

CHUNK_TOKENS = 1024  # The most in one pass. It bounds the memory, and fills the GEMM.
STEP_TOKENS = INVARIANT_TOKENS  # The most of one sequence in a step: a token and its drafts.

# On a GPU a pass is padded to one of these sizes, each of which is one graph. Above 32 they follow
# the GEMM's tiles, so the padding costs little.
_SIZES = 1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, *range(256, CHUNK_TOKENS + 1, 128)


@dataclass(frozen=True)
class Room:
    """Where a model runs, and how much it holds at once."""

    device: Device
    queue: Queue
    context: int
    sequences: int  # The most in a step.

    @property
    def sizes(self) -> Sequence[int]:
        """The rows that a pass may have."""
        sizes = _SIZES if isinstance(self.device, Gpu) else range(1, CHUNK_TOKENS + 1)
        return sizes[: bisect_left(sizes, min(self.context, CHUNK_TOKENS)) + 1]

    def padded(self, rows: int) -> int:
        return _SIZES[bisect_left(_SIZES, rows)] if isinstance(self.device, Gpu) else rows


class PassInput(NamedTuple):
    """See Attend for the first two. Padding comes first, so a sequence's last row is a token."""

    starts: Array
    seats: Array
    ids: Array


class Seat(NamedTuple):
    """One sequence's part of a pass."""

    slot: int
    start: int
    ids: Sequence[int]


IDLE = Seat(0, -1, ())


class Input:
    """What a pass runs on. It is one array, so that one copy fills it."""

    def __init__(self, room: Room, rows: int) -> None:
        self._queue, self._sequences = room.queue, room.sequences
        self._array = room.device.empty((3 * room.sequences + rows,), np.int32)

    def of(self, sequences: int, tokens: int) -> PassInput:
        return self._split(self._array, sequences, tokens)

    def write(self, seats: Sequence[Seat], tokens: int) -> None:
        values = np.zeros(3 * self._sequences + len(seats) * tokens, np.int32)
        starts, places, ids = self._split(values, len(seats), tokens)
        for index, (slot, start, own) in enumerate(seats):
            starts[index], places[index] = start, (slot, tokens - len(own))
            ids[(index + 1) * tokens - len(own) :][: len(own)] = own
        self._queue.write(self._array, values)

    def _split(self, array: Array, sequences: int, tokens: int) -> PassInput:
        most = self._sequences
        seats = array[most:][: 2 * sequences].reshape(sequences, 2)
        return PassInput(array[:sequences], seats, array[3 * most :][: sequences * tokens])


class Memory:
    def __init__(self, states: Iterable[State], room: Room, lender: "Memory | None" = None) -> None:
        """With a `lender`, the two share the buffers that have the same name."""
        self.device, self.sequences = room.device, room.sequences
        self.step_rows = max(room.sequences, STEP_TOKENS)
        self.rows = max(room.sizes[-1], self.step_rows)  # The most in a pass.
        self.input = Input(room, self.rows)
        self.stores = make_stores(states, room.context, room.device, room.queue)
        self._made: dict[Hashable, Array] = lender._made if lender else {}

    def buffer(self, name: str, width: int, dtype: DType) -> Array:
        """(rows, width). Layers of all widths share it, so it has its final size only once each
        layer has been in a pass."""
        key, size = (name, dtype), self.rows * width
        if len(self._made.get(key, ())) < size:
            self._made[key] = self.device.empty((size,), dtype)
        return self._made[key][:size].reshape(self.rows, width)

    def once(self, key: Hashable, make: Callable[[], Array]) -> Array:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]
