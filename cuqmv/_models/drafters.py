"""The drafters, which guess the tokens that a step will check. A wrong guess only costs time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from cuqmv._arrays import FLOAT32, Array
from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.look_up import KEPT_TOKENS, LookUp
from cuqmv._models.layers.mtp import MtpLayer
from cuqmv._models.layers.network import Network
from cuqmv._models.memory import STEP_TOKENS, Memory, Room
from cuqmv._models.passes import Pass
from cuqmv._models.sampler import Filters, Sampler
from cuqmv._models.state import SLOTS


class Drafter(ABC):
    """It follows the text: it reads each prompt with the model, and then what each step accepts.

    Both methods run on the input in `memory`. `hidden` is the model's residual stream after its
    last block, with a row for each row of that input.
    """

    lag = 0  # It puts a token at so many positions before the model does.
    most_rows = STEP_TOKENS  # It needs only so many of the last tokens that a step has given.
    is_default = True  # Whether it drafts without being asked to.
    can_catch_up = True  # Whether it can read tokens later, without `hidden`.
    common_tokens: int | None = None  # It drafts faster if it may choose among only so many ids.

    def __init__(self, memory: Memory, vocabulary: int) -> None:
        self.memory, self.vocabulary = memory, vocabulary

    @abstractmethod
    def read(self, hidden: Array) -> Iterator[Operation]:
        """Takes in its input."""

    @abstractmethod
    def draft(
        self, hidden: Array, count: int, among: int, sampler: Sampler, filters: Filters
    ) -> Iterator[Operation]:
        """Takes in its input, and writes the first `count` drafts, which have ids below `among`."""


class TextLookUp(Drafter):
    """It guesses that the text goes on as it did the last time that it ended the same way."""

    is_default = False

    def __init__(self, vocabulary: int, room: Room) -> None:
        super().__init__(Memory([], room), vocabulary)
        self._texts = room.device.empty((SLOTS, KEPT_TOKENS), np.int32)

    def read(self, hidden: Array) -> Iterator[Operation]:
        yield self._look_up(len(hidden), self._texts[0, :0])

    def draft(
        self, hidden: Array, count: int, among: int, sampler: Sampler, filters: Filters
    ) -> Iterator[Operation]:
        yield self._look_up(len(hidden), sampler.drafts[:count])

    def _look_up(self, rows: int, drafts: Array) -> LookUp:
        starts, seats, ids = self.memory.input.of(1, rows)
        return LookUp(starts=starts, seats=seats, ids=ids, state=(self._texts,), results=(drafts,))


class _SamplingDrafter(Drafter):
    """It samples one draft after another, from logits of its own."""

    def __init__(self, memory: Memory, vocabulary: int) -> None:
        super().__init__(memory, vocabulary)
        self._logits = memory.device.empty((1, vocabulary), FLOAT32)

    @abstractmethod
    def _predict(self, p: Pass, hidden: Array | None, logits: Array) -> None:
        """The logits are those of the pass's last row. `hidden` is None if that is a draft."""

    def draft(
        self, hidden: Array, count: int, among: int, sampler: Sampler, filters: Filters
    ) -> Iterator[Operation]:
        for index, rows in enumerate([len(hidden)] + [1] * (count - 1)):
            p = Pass(self.memory, rows, is_tentative=index > 0)
            self._predict(p, None if index else hidden, logits := self._logits[:, :among])
            yield from p.operations
            input = self.memory.input.of(1, rows)
            yield from sampler.draft(logits, input, filters, index, self.lag)


class DraftModel(_SamplingDrafter):
    """A smaller model with the same vocabulary."""

    most_rows = 2  # It has already run every accepted draft but perhaps the last.

    def __init__(self, network: Network, room: Room) -> None:
        super().__init__(Memory(network.states, room), network.vocabulary)
        self._network = network

    def read(self, hidden: Array) -> Iterator[Operation]:
        self._network(p := Pass(self.memory, len(hidden)))
        yield from p.operations

    def _predict(self, p: Pass, hidden: Array | None, logits: Array) -> None:
        self._network.logits(p, self._network(p)[-1:], logits)


class MtpHead(_SamplingDrafter):
    """The model's own head for multi-token prediction."""

    lag = 1
    can_catch_up = False

    def __init__(self, layer: MtpLayer, room: Room, lender: Memory) -> None:
        super().__init__(Memory(layer.states, room, lender), layer.vocabulary)
        self._layer, self.common_tokens = layer, layer.common_tokens

    def read(self, hidden: Array) -> Iterator[Operation]:
        self._layer.read(p := Pass(self.memory, len(hidden)), hidden)
        yield from p.operations

    def _predict(self, p: Pass, hidden: Array | None, logits: Array) -> None:
        self._layer.predict(p, hidden, logits)
